"""A network link as a latency and a bandwidth, and presets for common ones."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from numbers import Real

from collab.arguments import require_count
from collab.costs.units import format_bandwidth, format_seconds, parse_bandwidth, parse_seconds

# The nominal rate in one direction, and the order of a small MPI message's one-way latency.
PRESETS = {
    "ethernet-100m": ("100 Mbit/s", "100 us"),
    "ethernet-1g": ("1 Gbit/s", "50 us"),
    "ethernet-10g": ("10 Gbit/s", "20 us"),
    "ethernet-25g": ("25 Gbit/s", "15 us"),
    "ethernet-40g": ("40 Gbit/s", "15 us"),
    "ethernet-100g": ("100 Gbit/s", "10 us"),
    "ethernet-400g": ("400 Gbit/s", "5 us"),
    "infiniband-fdr": ("56 Gbit/s", "1.5 us"),
    "infiniband-edr": ("100 Gbit/s", "1 us"),
    "infiniband-hdr": ("200 Gbit/s", "1 us"),
    "infiniband-ndr": ("400 Gbit/s", "1 us"),
    "pcie-3": ("16 GB/s", "2 us"),
    "pcie-4": ("32 GB/s", "2 us"),
    "pcie-5": ("64 GB/s", "2 us"),
    "nvlink-3": ("300 GB/s", "2 us"),
    "nvlink-4": ("450 GB/s", "2 us"),
}


def _words(name: str) -> list[str]:
    return sorted(re.findall(r"[a-z]+|\d+", name.lower()))


@dataclass(frozen=True)
class Link:
    """What each rank can send, and also receive: bytes per second, after a latency in seconds.

    With `within_node`, each run of `ranks_per_node` consecutive ranks talks over that link, and
    shares one port of this one.
    """

    bandwidth: float
    latency: float = 0.0
    within_node: Link | None = None
    ranks_per_node: int | None = None
    _in_bits: bool = field(default=True, compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if not (isinstance(self.bandwidth, Real) and isinstance(self.latency, Real)):
            raise TypeError('Link takes numbers; for text use Link.parse("1 Gbit/s", "50 us")')
        if not self.bandwidth > 0:
            raise ValueError(f"a link's bandwidth must be above zero, not {self.bandwidth!r}")
        if not 0 <= float(self.latency) < math.inf:
            raise ValueError(f"a link's latency must be zero or more seconds, not {self.latency!r}")
        if (self.within_node is None) != (self.ranks_per_node is None):
            raise ValueError("within_node and ranks_per_node go together: give both or neither")
        if self.within_node is None:
            return
        if not isinstance(self.within_node, Link) or self.within_node.within_node is not None:
            raise ValueError("within_node must be a Link with no within_node of its own")
        require_count("ranks_per_node", self.ranks_per_node)

    @classmethod
    def parse(
        cls,
        spec: Link | str,
        latency: str | float | None = None,
        *,
        within_node: Link | str | None = None,
        ranks_per_node: int | None = None,
    ) -> Link:
        """A link from a rate ("1 Gbit/s"), a rate and latency ("1 Gbit/s, 50 us") or a preset.

        A bare rate has no latency. The other arguments override what `spec` says.
        """
        link = spec if isinstance(spec, Link) else cls._from_text(spec)
        return replace(
            link,
            latency=link.latency if latency is None else parse_seconds(latency),
            within_node=link.within_node if within_node is None else cls.parse(within_node),
            ranks_per_node=link.ranks_per_node if ranks_per_node is None else ranks_per_node,
        )

    @classmethod
    def _from_text(cls, spec: str) -> Link:
        text = str(spec)
        if nested := re.fullmatch(r"(.+) \((.+) within nodes of (\d+)\)", text):
            return cls.parse(nested[1], within_node=nested[2], ranks_per_node=int(nested[3]))
        rate, _, latency = text.partition(", ")
        for name, preset in PRESETS.items():
            if _words(name) == _words(rate):
                rate, latency = preset[0], latency or preset[1]
        try:
            bandwidth = parse_bandwidth(rate)
        except ValueError as error:
            raise ValueError(f"{error}. The presets are {', '.join(PRESETS)}") from None
        in_bytes = re.search(r"B(?!it|IT)|byte", rate)
        return cls(bandwidth, parse_seconds(latency or 0), _in_bits=not in_bytes)

    def between(self, rank: int, other: int) -> Link:
        """The link that carries messages between two ranks."""
        count = self.ranks_per_node
        if self.within_node and count and rank // count == other // count:
            return self.within_node
        return self

    def node_ports(self, rank: int, sends: Iterable[tuple[int, int]]) -> dict[str, float]:
        """The seconds for which a rank's (destination, bytes) hold the ports that nodes share."""
        held: dict[str, float] = {}
        if count := self.ranks_per_node:
            for destination, size in sends:
                if (here := rank // count) != (there := destination // count):
                    for port in (f"out of node {here}", f"into node {there}"):
                        held[port] = held.get(port, 0.0) + size / self.bandwidth
        return held

    def __str__(self) -> str:
        label = format_bandwidth(self.bandwidth, bits=self._in_bits)
        if self.latency:
            label += f", {format_seconds(self.latency)}"
        if self.within_node:
            label += f" ({self.within_node} within nodes of {self.ranks_per_node})"
        return label
