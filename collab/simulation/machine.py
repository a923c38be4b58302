"""A cluster as GPUs and two levels of network: described, fitted, saved and drawn."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from collab.arguments import require_amount, require_count
from collab.costs.links import Link
from collab.costs.nccl import Tuning
from collab.costs.network import MOST_GPUS, Network, preset
from collab.files import require_replaceable, write_atomically
from collab.simulation.gpus import DRIVER_NAMES, GPU

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from collab.results.prediction import PredictionResult

FORMAT, VERSION = "collab-machine", 1
_NCCL = Tuning()


@dataclass(frozen=True, init=False, repr=False)
class Machine(Network):
    """Any number of nodes, each with `gpus_per_node` GPUs. Consecutive ranks fill a node.

    Every GPU has a link `within_node` to the others there. `network` is a node's port, all its
    NICs together, which its GPUs share. Links are given as to `comm.link`: "400 Gbit/s, 2 us".
    Calls cost what NCCL's model says under `tuning`; with `None`, what an emulated link takes.
    """

    gpu: GPU | None
    gpu_name: str = field(init=False)

    def __init__(
        self,
        gpu: GPU | str | None = None,
        *,
        gpus_per_node: int = 8,
        within_node: Link | str = "300 GB/s",
        network: Link | str,
        name: str = "a machine",
        tuning: Tuning | None = _NCCL,
        basis: str = "",
    ) -> None:
        if not isinstance(tuning, Tuning | None):
            raise TypeError(f"tuning must be a Tuning or None, not {tuning!r}")
        gpu = None if gpu is None else GPU.named(gpu)
        vars(self).update(
            gpu=gpu,
            gpu_name=gpu.name if gpu else "",
            gpus_per_node=require_count("gpus_per_node", gpus_per_node, most=MOST_GPUS),
            within_node=_one_level("within_node", within_node),
            network=_one_level("network", network),
            name=str(name),
            tuning=tuning,
            basis=str(basis),
        )

    @classmethod
    def named(cls, name: Machine | str) -> Machine:
        """A preset, such as "dgx-h100". A Machine is returned as it is."""
        if isinstance(name, Machine):
            return name
        its = preset(str(name))
        return cls(its.gpu_name, within_node=its.within_node, network=its.network, name=name)

    @classmethod
    def from_link(cls, link: Link | str, gpu: GPU | str | None = None) -> Machine:
        """The machine on which a call takes as long as it does, alone, under `comm.link(link)`."""
        link = Link.parse(link)
        between = replace(link, within_node=None, ranks_per_node=None)
        return cls(
            gpu,
            gpus_per_node=link.ranks_per_node or 1,
            within_node=link.within_node or between,
            network=between,
            name=f"a link of {link}",
            tuning=None,
        )

    @classmethod
    def fit(
        cls,
        measurements: Any,
        *,
        gpus_per_node: int,
        gpu: GPU | str | None = None,
        network: Link | str | None = None,
        name: str = "a fitted machine",
    ) -> Machine:
        """The machine that explains measured times best. It warns of what they cannot show.

        `measurements` are bandwidth results, paths of nccl-tests logs, or a DataFrame with
        `collective`, `world_size`, `bytes` and `seconds`. `gpu` defaults to the one they name.
        `network` is for measurements that never leave a node.
        """
        from collab.simulation.fit import fit
        from collab.simulation.measurements import tidy

        times, named = tidy(measurements, require_count("gpus_per_node", gpus_per_node))
        gpu = gpu or next((key for key, its in DRIVER_NAMES.items() if re.search(its, named)), None)
        blank = cls(gpu, gpus_per_node=gpus_per_node, network=network or "1 GB/s", name=name)
        return fit(blank, times, network_is_known=network is not None)

    def replace(self, **changes: Any) -> Machine:
        """The same machine but for some arguments: `replace(network="25 Gbit/s")`."""
        changes.setdefault("name", f"{self.name.removesuffix(', changed')}, changed")
        return replace(self, **changes)

    def save(self, path: str | PathLike[str]) -> Path:
        """Write a JSON file for `Machine.load`. It replaces an older machine, and no other file."""
        require_replaceable(path, "a saved machine", lambda found: found.get("format") == FORMAT)
        fields = asdict(self)
        del fields["gpu_name"]
        for name in ("within_node", "network"):
            fields[name] = {key: fields[name][key] for key in ("bandwidth", "latency")}
        text = json.dumps({"format": FORMAT, "version": VERSION, **fields}, indent=2, default=float)
        return write_atomically(path, f"{text}\n".encode())

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Machine:
        """Read a file that `save` wrote."""
        try:
            fields = json.loads(Path(path).expanduser().read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not a saved machine, or is damaged: {error}") from None
        if not isinstance(fields, dict) or fields.pop("format", None) != FORMAT:
            raise ValueError(f"{path} is not a machine saved by collab")
        if (version := fields.pop("version", None)) != VERSION:
            raise ValueError(
                f"{path} has format version {version!r}, and this collab reads version {VERSION}; "
                "if a newer one made it, upgrade"
            )
        try:
            fields["gpu"] = fields["gpu"] and GPU(**fields["gpu"])
            fields["tuning"] = fields["tuning"] and Tuning(**fields["tuning"])
            fields["network"] = Link(**fields["network"])
            fields["within_node"] = Link(**fields["within_node"], _in_bits=False)
            return cls(gpus_per_node=fields.pop("gpus_per_node"), **fields)
        except KeyError as error:
            raise ValueError(f"{path} is damaged: the entry {error} is missing") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None

    def compute_seconds(self, flops: float, nbytes: float = 0, dtype: object = "bfloat16") -> float:
        """The predicted time of a kernel that does `flops` and reads and writes `nbytes`."""
        require_amount("flops", flops, zero=True)
        require_amount("nbytes", nbytes, zero=True)
        return self.require_gpu().seconds(flops, nbytes, dtype)

    def require_gpu(self) -> GPU:
        """`gpu`, for what cannot be predicted from the network alone."""
        if self.gpu is None:
            raise ValueError(
                f"{self.name} has a network and no GPU, so it cannot price computation: "
                'use machine.replace(gpu="a100")'
            )
        return self.gpu

    def predict(
        self, collective: str, ranks: int | Iterable[int], sizes: Any = None
    ) -> PredictionResult:
        """Every candidate's time on one or several counts of ranks, from 1 KiB to 16 GiB."""
        from collab.simulation import predictions

        return predictions.sweep(self, collective, ranks, sizes)

    def plot(
        self, collective: str = "allreduce", ranks: int = 1024, ax: Axes | None = None
    ) -> Axes:
        """Draw each algorithm and protocol against message size, and which of them is chosen."""
        return self.predict(collective, ranks).plot(ax)

    def compare(self, measurements: Any) -> PredictionResult:
        """Measured times, given as to `fit`, each beside its prediction."""
        from collab.simulation import predictions

        return predictions.compare(self, measurements)

    def __repr__(self) -> str:
        return f"Machine: {self}. {self.accuracy}"


def _one_level(name: str, given: Link | str) -> Link:
    link = Link.parse(given)
    require_amount(f"the bandwidth of {name}", link.bandwidth)
    if link.within_node:
        raise ValueError(f"{name} is one link; for one with two levels use Machine.from_link")
    return link
