"""Where a profile's engines run: its settings, and the checks that need nothing to be started."""

import ipaddress
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

import psutil

from collab.arguments import require_count
from collab.errors import ClusterError

VERSION = 1
LAUNCHERS = ("mpi", "slurm")
# As Slurm reads it: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S.
_TIME = re.compile(r"(\d+-)?\d+(:\d+){0,2}|UNLIMITED|INFINITE", re.ASCII)
_HOST = re.compile(r"\w[\w.-]*", re.ASCII)
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def _setting(kind: type, about: str, only: str | None = None) -> Any:
    metadata = {"kind": kind, "about": about, "only": only}
    if kind in (list, dict):
        return field(default_factory=kind, metadata=metadata)
    return field(default=None, metadata=metadata)


@dataclass(frozen=True)
class Nodes:
    """What `c.CollabNodes` holds in a profile. `about` becomes each setting's comment there."""

    launcher: str
    interface: str | None = _setting(
        str,
        "The network interface of this machine, or its address, on which the engines reach the "
        "controller. None keeps everything on loopback.",
    )
    hosts: list[str] = _setting(
        list, "Ranks are shared out evenly among these. Empty means this machine.", "mpi"
    )
    partition: str | None = _setting(str, "None is the site's default.", "slurm")
    account: str | None = _setting(str, "The account to charge.", "slurm")
    time: str | None = _setting(str, "The job's time limit, such as '1:30:00'.", "slurm")
    nodes: int | None = _setting(
        int, "None takes as many as gives each rank a GPU, or leaves it to Slurm.", "slurm"
    )
    gpus_per_node: int | None = _setting(int, "Each rank takes one GPU of its node.")
    cpus_per_rank: int | None = _setting(int, "Also sets each rank's number of threads.", "slurm")
    srun_mpi: str | None = _setting(
        str,
        "One of `srun --mpi=list`. None takes pmix for Open MPI and pmi2 for the others.",
        "slurm",
    )
    modules: list[str] = _setting(list, "Loaded in this order before the engines start.")
    env: dict[str, str] = _setting(dict, "Environment variables for the launcher and the engines.")
    options: list[str] = _setting(list, "Further arguments for sbatch or mpiexec, one word each.")

    @classmethod
    def from_config(cls, launcher: str, section: Mapping[str, Any]) -> Self:
        settings = dict(section)
        if (version := settings.pop("version", VERSION)) != VERSION:
            raise ValueError(
                f"this profile has version {version!r}, and this collab reads {VERSION}: "
                "upgrade collab, or write the profile again with `collab profile --force`"
            )
        known = [each.name for each in fields(cls)[1:]]
        if unknown := sorted(settings.keys() - set(known)):
            raise ValueError(f"c.CollabNodes has no {unknown[0]}; it has {', '.join(known)}")
        return cls(launcher, **{name: v for name, v in settings.items() if v is not None})

    def __post_init__(self) -> None:
        if self.launcher not in LAUNCHERS:
            raise ValueError(f"the launcher must be mpi or slurm, not {self.launcher!r}")
        for each in fields(self)[1:]:
            value, only = getattr(self, each.name), each.metadata["only"]
            _check_kind(each.name, value, each.metadata["kind"])
            if value and only not in (None, self.launcher):
                raise ValueError(f"{each.name} is for the launcher {only}, not {self.launcher}")
        if self.time is not None and not _TIME.fullmatch(self.time):
            raise ValueError(f"time must be like 30, 1:30:00 or 2-12, not {self.time!r}")
        for host in self.hosts:
            if not _HOST.fullmatch(host):
                raise ValueError(f"{host!r} is not a host's name or IPv4 address")
            if self.hosts.count(host) > 1:
                raise ValueError(f"hosts names {host} twice; each host gets its share of the ranks")
        for module in self.modules:
            if module.startswith("-"):
                raise ValueError(f"{module!r} is not the name of a module")
        for name in self.env:
            if not _VARIABLE.fullmatch(name):
                raise ValueError(f"{name!r} cannot be the name of an environment variable")
        self._check_interface()

    def _check_interface(self) -> None:
        if self.interface in ("*", "0.0.0.0", "::"):
            raise ValueError(
                f"interface {self.interface!r} would listen on every network: name the one that "
                f"the nodes are on. This machine has {_choices()}"
            )
        here = ("localhost", "127.0.0.1", socket.gethostname())
        if self.launcher == "slurm":
            # Only the user can know that Slurm's one node is this machine, and says so with `lo`.
            leaves = self.interface is None or (self.nodes or 1) > 1
        else:
            leaves = any(host not in here for host in self.hosts)
        if leaves and self.on_loopback:
            raise ValueError(
                "engines on other hosts cannot reach a controller on loopback: set the interface "
                f"on which they reach this machine (--interface). It has {_choices()}"
            )

    @property
    def on_loopback(self) -> bool:
        name = self.interface or "lo"
        return name == "lo" or is_loopback(dict(reversed(_addresses())).get(name, name))

    def address(self) -> str:
        """Where the controller listens, if it is started on this machine."""
        if self.on_loopback:
            return "127.0.0.1"
        for name, address in _addresses():
            if self.interface in (name, address):
                return address
        raise ClusterError(
            f"{socket.gethostname()} has no interface {self.interface!r} with an IPv4 address. "
            f"It has {_choices()}"
        )

    def usual_size(self) -> int:
        """A rank for each GPU, or else as many as the lessons use."""
        count = self.nodes or len(self.hosts) or 1
        return count * self.gpus_per_node if self.gpus_per_node else max(count, 4)

    def node_count(self, n: int) -> int | None:
        """How many nodes `n` ranks are spread over. None leaves it to Slurm."""
        count = len(self.hosts) or 1 if self.launcher == "mpi" or self.on_loopback else self.nodes
        if count is None:
            return -(-n // self.gpus_per_node) if self.gpus_per_node else None
        # NCCL lets ranks share a GPU only if all are on one host.
        if self.gpus_per_node and count > 1 and n > count * self.gpus_per_node:
            raise ValueError(
                f"{n} ranks need a GPU each, and the profile has {count} nodes with "
                f"{self.gpus_per_node}: start {count * self.gpus_per_node} at most"
            )
        return min(count, n)


def _check_kind(name: str, value: Any, kind: type) -> None:
    if value is None:
        return
    if kind is int:
        require_count(name, value)
        return
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a {kind.__name__}, not {value!r}")
    words = [value] if kind is str else list(value)  # type: ignore[call-overload]
    texts = list(value.values()) if isinstance(value, dict) else []
    for word in words + texts:
        if not (isinstance(word, str) and word.isprintable() and (word or word not in words)):
            raise ValueError(f"{name} takes text on one line, not {word!r}")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _addresses() -> list[tuple[str, str]]:
    """The name and IPv4 address of each interface of this machine."""
    return [
        (name, each.address)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET
    ]


def _choices() -> str:
    return ", ".join(f"{name} ({address})" for name, address in _addresses()) or "none"


def interface_towards(address: str) -> tuple[str, str] | None:
    """The name and address of the interface by which this host reaches `address`."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 1))  # only looks up the route
        except OSError:
            return None
        own = probe.getsockname()[0]
    return next((pair for pair in _addresses() if pair[1] == own), None)
