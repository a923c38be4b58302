"""An emulated link: real transfers are not allowed to finish before the link would let them."""

from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter

from collab.communication import source_lines
from collab.communication.link.nodes import NodePorts
from collab.costs.links import Link
from collab.costs.traffic import Traffic
from collab.errors import LinkWarning

# A transfer is late if it overruns by a quarter, and by more than scheduling alone explains.
_TOLERANCE = 0.25
_JITTER = 150e-6
_PORTS = ("send", "recv")


class Clock:
    """The link's time, which is real time. Tests put one in its place that they drive."""

    def at(self, moment: float) -> float:
        """Its reading at a moment of `perf_counter`."""
        return moment

    def until(self, reading: float) -> Iterator[float]:
        """Yields when to look again, for as long as `reading` is still to come."""
        while perf_counter() < reading:
            yield reading


clock = Clock()


class Pacer:
    """This rank's two ports, out and in. Each carries one message at a time, in order of arrival.

    Both ends book their own port, and a message arrives one latency after the later is done.
    A link within a node has ports of its own. What leaves a node must also pass its port and that
    of the other node, which it shares with the other ranks of `job`.
    """

    def __init__(self, link: Link, job: str = "") -> None:
        self.link = link
        self._nodes = NodePorts(job) if job and (link.ranks_per_node or 1) > 1 else None
        self._free_at: dict[tuple[str, Link], float] = {}
        self._planned = self._overrun = 0.0
        # Late ones count up and punctual ones down, so above zero means that most were late.
        self._late_transfers = self._late_bytes = 0

    def book(
        self,
        name: str,
        ranks: Sequence[int],
        traffic: Traffic,
        now: float,
        sends: Iterable[tuple[int, int]] = (),
    ) -> float:
        """Seconds from `now` until this rank's side of a call is through.

        This rank is the first of `ranks`. They and `sends` are numbered as in the world.
        """
        link = self.link.between(min(ranks), max(ranks))
        latency = traffic.rounds * link.latency
        if not traffic.path_bytes:
            return latency  # a barrier does not queue behind data
        ports = [(port, link) for port in ([name] if name in _PORTS else _PORTS)]
        start = max(now, *(self._free_at.get(port, now) for port in ports))
        end = start + traffic.path_bytes / link.bandwidth
        self._free_at.update(dict.fromkeys(ports, end))
        if self._nodes and (crossings := self.link.node_ports(ranks[0], sends)):
            end = max(end, self._nodes.book(crossings, now))
        return end - now + latency

    def leave(self) -> None:
        """The link's block has ended."""
        if self._nodes:
            self._nodes.leave()

    def observe(self, planned: float, real: float, size: int) -> None:
        """Note that moving `size` bytes took `real` seconds where the link allows `planned`."""
        if planned > 0:
            vote = 1 if real > (1 + _TOLERANCE) * planned + _JITTER else -1
            self._late_transfers += vote
            self._late_bytes += vote * size
            self._planned += planned
            self._overrun += max(real - planned, 0.0)

    @property
    def kept_up(self) -> bool:
        """False if most transfers or most bytes were late, and the total time clearly shows it."""
        mostly_late = self._late_transfers > 0 or self._late_bytes > 0
        return not mostly_late or self._overrun <= _TOLERANCE * self._planned

    def warn_if_behind(self) -> None:
        if self.kept_up:
            return
        source_lines.warn(  # the text is the same on every rank, so that a notebook shows it once
            f"the link ({self.link}) is faster than this machine, so these times are the "
            "machine's and not the link's. Choose a slower link or larger messages.",
            LinkWarning,
        )
