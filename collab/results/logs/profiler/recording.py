"""What one file says of its rank: the few events that a timeline needs."""

import math
from array import array
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from collab.results.logs.profiler import stream

# As an operator's inputs name them, and as NCCL's records do, in lower case.
_ITEM_BYTES = {
    name: size
    for size, names in {
        1: "bool,byte,char,signed char,unsigned char",
        2: "half,bfloat16,short,short int,uint16,short unsigned int",
        4: "float,int,uint32,unsigned int,complexhalf",
        8: "double,long,long int,long long,__int64,uint64,complexfloat,complex<float>",
        16: "complexdouble,complex<double>",
    }.items()
    for name in names.split(",")
}


class Slice(NamedTuple):
    """An event with a duration. Times are seconds after the file's base time."""

    name: str
    start: float
    end: float
    args: dict[str, Any]


class Group(NamedTuple):
    id: str
    name: str
    members: tuple[int, ...]


@dataclass
class Call:
    """One rank's part in a call."""

    op: str
    issued: float  # when the rank's code asked for it
    start: float
    end: float
    group: Group
    transport: str
    bytes: int = 0  # as nccl-tests counts them; 0 if unknown
    other: int | None = None  # the root or the peer, as a rank of the world
    sequence: int | None = None  # the group's own number for it
    shares: tuple[int, ...] = ()  # the bytes for each member, where they differ


@dataclass
class Recording:
    path: Path
    header: dict[str, Any] = field(default_factory=dict)
    start: float = math.inf
    end: float = -math.inf
    annotations: list[Slice] = field(default_factory=list)
    requests: list[Slice] = field(default_factory=list)  # torch's operators, c10d::allreduce_ ...
    gloo: list[Slice] = field(default_factory=list)
    nccl_records: list[Slice] = field(default_factory=list)
    nccl_kernels: list[Slice] = field(default_factory=list)
    # A kernel and its launch on the host share a number.
    launches: dict[int, float] = field(default_factory=dict)
    kernels: "array[float]" = field(default_factory=lambda: array("d"))  # number, start, end, ...
    problems: list[str] = field(default_factory=list)
    is_whole: bool = True

    @property
    def job(self) -> dict[str, Any]:
        return self.header.get("distributedInfo") or {}

    @property
    def base(self) -> float:
        """Seconds since 1970. Older traces count from then, and have none."""
        return int(self.header.get("baseTimeNanoseconds") or 0) / 1e9

    def add(self, event: dict[str, Any]) -> None:
        if event.get("ph") != "X" or "dur" not in event:
            return
        name, kind, args = event["name"], event.get("cat", "").lower(), event.get("args") or {}
        start = float(event["ts"]) / 1e6
        end = start + max(float(event["dur"]), 0) / 1e6
        if not math.isfinite(end):
            raise ValueError(f"{name} has no finite time")
        self.start, self.end = min(self.start, start), max(self.end, end)
        if kind == "kernel":
            self.kernels.extend((args.get("correlation", -1), start, end))
            if name.startswith(("nccl", "rccl")) or "Collective name" in args:
                self.nccl_kernels.append(Slice(name, start, end, args))
        elif kind in ("cuda_runtime", "cuda_driver", "runtime"):
            if "Launch" in name and "correlation" in args:
                self.launches[args["correlation"]] = start
        elif kind.startswith("gpu_") or name.startswith("nccl:"):
            pass  # these repeat what the host's annotations and NCCL's records say
        elif name == "record_param_comms":
            self.nccl_records.append(Slice(name, start, end, args))
        elif name.startswith(("gloo:", "c10d::")):
            kept = self.gloo if name.startswith("gloo:") else self.requests
            kept.append(Slice(name, start, end, args))
        elif kind == "user_annotation" or name.startswith("ProfilerStep#"):
            self.annotations.append(Slice(name, start, end, {}))


def read(path: Path) -> Recording:
    recording = Recording(path)
    try:
        for key, value in stream.entries(path):
            if key == stream.EVENTS:
                recording.add(value)
            else:
                recording.header[key] = value
    except stream.CutShort as error:
        recording.problems.append(f"{path.name}: {error}, so some of its events are missing")
        recording.is_whole = False
    return recording


def size_of(count: Any, dtype: Any) -> int:
    """In bytes. Zero for a type that is not known."""
    name = str(dtype).lower().removeprefix("c10::")
    return int(count or 0) * (1 if name.startswith("float8") else _ITEM_BYTES.get(name, 0))
