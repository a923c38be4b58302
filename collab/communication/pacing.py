"""An emulated link: real transfers are not allowed to finish before the link would let them."""

import warnings
from collections.abc import Sequence

from collab.communication.traffic import Traffic
from collab.costs.links import Link
from collab.costs.units import format_seconds
from collab.errors import LinkWarning

# A transfer is late if it overruns by a quarter, and by more than scheduling alone explains.
_TOLERANCE = 0.25
_JITTER = 150e-6


class Pacer:
    """This rank's two ports, out and in. Each carries one message at a time, in order of arrival.

    Both ends book their own port, and a message arrives one latency after the later is done.
    """

    def __init__(self, link: Link) -> None:
        self.link = link
        self._free_at: dict[tuple[str, Link], float] = {}
        self._transfers = self._late = 0
        self._planned = self._overrun = 0.0

    def book(self, name: str, ranks: Sequence[int], traffic: Traffic, now: float) -> float:
        """Seconds from `now` until this rank's side of a call among `ranks` is through."""
        link = self.link.between(min(ranks), max(ranks))
        ports = [(port, link) for port in ("send", "recv") if name == port] or [
            ("send", link),
            ("recv", link),
        ]
        start = max(now, *(self._free_at.get(port, now) for port in ports))
        end = start + traffic.path_bytes / link.bandwidth
        self._free_at.update(dict.fromkeys(ports, end))
        return end - now + traffic.rounds * link.latency

    def observe(self, planned: float, real: float) -> None:
        if planned > 0:
            self._transfers += 1
            self._late += real > (1 + _TOLERANCE) * planned + _JITTER
            self._planned += planned
            self._overrun += max(real - planned, 0.0)

    @property
    def kept_up(self) -> bool:
        """False if most transfers, and their total, took clearly longer than the link allows."""
        return 2 * self._late <= self._transfers or self._overrun <= _TOLERANCE * self._planned

    def warn_if_behind(self) -> None:
        if not self.kept_up:
            warnings.warn(
                f"the link ({self.link}) is faster than this machine: transfers that should take "
                f"{format_seconds(self._planned)} took "
                f"{format_seconds(self._planned + self._overrun)}, so these times are the "
                "machine's and not the link's. Choose a slower link or larger messages.",
                LinkWarning,
                stacklevel=4,
            )
