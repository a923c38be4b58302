"""How NCCL prices a collective (src/graph/tuning.cc in NCCL 2.30), and what a fit adds to that.

Each algorithm and protocol costs a latency plus bytes over a bandwidth, and the cheapest wins.
A ring takes a step for each rank but uses the whole link. A tree takes a step for each doubling
of the nodes, and gets less of the link. The protocol LL sends a flag with every word, so it needs
no fence and wastes half of the link; Simple waits on fences and wastes nothing; LL128 is between.
"""

from dataclasses import dataclass
from math import inf, log2
from typing import NamedTuple

from collab.arguments import require_amount
from collab.costs.links import Link

US, GB = 1e-6, 1e9
PROTOCOLS = ("LL", "LL128", "Simple")
SIMPLE = 2

# Microseconds under each protocol: to start, for a hop over NVLink, and for one over the network.
RING_LATENCY = ((6.6, 0.6, 2.7), (14.0, 1.9, 4.0), (8.4, 3.4, 14.0))
TREE_LATENCY = ((6.8, 0.6, 5.0), (14.0, 1.25, 8.5), (8.4, 4.0, 14.0))
# Tenths of its bandwidth that a tree reaches at 64 bytes, 128 bytes and so on: a message of middle
# size is too short to fill the tree's pipeline.
TREE_TENTHS = (
    (10, 10, 10, 10, 9, 8, 7, 7, 7, 7, 6, 5, 4, 4, 5, 6, 7, 8, 9, 10, 10, 10, 10),
    (10, 10, 10, 10, 10, 9, 8, 8, 8, 7, 6, 6, 6, 6, 6, 6, 8, 9, 9, 9, 9, 10, 10),
    (9, 9, 9, 9, 9, 9, 9, 8, 7, 6, 6, 5, 5, 5, 5, 6, 7, 8, 7, 7, 8, 9, 9, 10),
)
# The share of a link's nominal rate that NCCL counts on.
NVLINK_SHARE, NETWORK_SHARE = 0.8, 0.96
NVLINK_CHANNELS = 12


class Caps(NamedTuple):
    """GB/s that a GPU's kernels can drive on one node, on two, and on more."""

    ll: tuple[float, ...]  # in all; the others are for each channel
    ring_ll128: tuple[float, ...] = (inf,) * 3
    tree: tuple[float, ...] = (inf,) * 3
    tree_ll128: tuple[float, ...] = (inf,) * 3


CAPS = {
    "A100": Caps((87.7, 39, 20.4), (20,) * 3, (24, 23.6, 17.8), (20,) * 3),
    "H100": Caps((141, 39, 20.4), (36.7,) * 3, (38.7, 41.4, 36), (36.7, 36.7, 29)),
    "B200": Caps((282, 39, 20.4), (40,) * 3, (70, 42.8, 24), (55.6, 31.67, 20)),
}
ANY_GPU = Caps(CAPS["A100"].ll)


@dataclass(frozen=True)
class Tuning:
    """How a cluster departs from NCCL's model, besides its links. The defaults are NCCL's own."""

    start: float = 1.0  # times NCCL's figure for starting a call
    per_step: float = 1e-6  # seconds of the CPU thread that hands a ring's step to the network
    per_peer: float = 1e-6  # the same for each peer of an all-to-all
    # Seconds more that a network message of 1 KiB, 2 KiB and so on keeps its receiver waiting.
    # Past a few KiB it needs a handshake, and is no longer copied along with its header.
    delays: tuple[float, ...] = (0.0,)
    overlap: float = 0.0  # at 0, latency and transfer add up; at 1, the longer hides the shorter
    tree_share: float = 1.0  # of the bandwidth that NCCL expects of a tree
    direct_share: float = 1.0  # of the port, for sends and all-to-alls

    def __post_init__(self) -> None:
        object.__setattr__(self, "delays", tuple(self.delays) or (0.0,))
        for name in ("start", "per_step", "per_peer"):
            require_amount(name, getattr(self, name), zero=True)
        for delay in self.delays:
            require_amount("a delay", delay, zero=True)
        require_amount("overlap", self.overlap, zero=True, most=1)
        require_amount("tree_share", self.tree_share)
        require_amount("direct_share", self.direct_share)

    def delay(self, message: float) -> float:
        """`delays` at this many bytes."""
        return _by_doubling(self.delays, message / 1024)

    def together(self, latency: float, transfer: float) -> float:
        """The time of messages that follow each other, so that some wait while others move."""
        return latency + transfer - self.overlap * min(latency, transfer)


def _by_doubling(table: tuple[float, ...], multiple: float) -> float:
    """Read a table whose entries stand for 1, 2, 4 and so on: between them, and level beyond."""
    place = log2(multiple) if multiple > 1 else 0
    index = int(place)
    if index >= len(table) - 1:
        return table[-1]
    return table[index] + (place - index) * (table[index + 1] - table[index])


class Group(NamedTuple):
    """The ranks of one call, and the links as they see them."""

    ranks: int
    nodes: int
    local: int  # ranks on a node
    within_node: Link
    port: float  # bytes per second of a node's port that fall to these ranks
    nic_latency: float
    caps: Caps
    tuning: Tuning

    @property
    def bandwidth(self) -> float:
        """Of the slowest link that a ring through these ranks crosses."""
        inside = NVLINK_SHARE * self.within_node.bandwidth
        if self.nodes == 1:
            return inside
        # Of a node's hops, one leaves through the port and spares NVLink.
        inside = inside * self.local / (self.local - 1) if self.local > 1 else inf
        return min(inside, NETWORK_SHARE * self.port)

    @property
    def channels(self) -> int:
        """The rings or trees that run side by side: across nodes, one through each GPU's NIC."""
        return self.local if self.nodes > 1 else NVLINK_CHANNELS

    def cap(self, by_nodes: tuple[float, ...]) -> float:
        return by_nodes[min(self.nodes, 3) - 1] * GB

    def latencies(self, table: tuple[float, ...], protocol: int) -> tuple[float, float, float]:
        """Seconds to start, for a hop within a node, and for a hop between nodes."""
        start, local, network = table
        return (
            start * US * self.tuning.start,
            local * US + self.within_node.latency,
            network * US + self.nic_latency * (2 if protocol == SIMPLE else 1),
        )


def ring(group: Group, size: float, protocol: int, laps: int = 1, whole: bool = False) -> float:
    """Pieces of `size` go round `laps` times. With `whole`, all of it goes down the ring once."""
    n, caps, tuning = group.ranks, group.caps, group.tuning
    start, local, network = group.latencies(RING_LATENCY[protocol], protocol)
    if group.local == 1:
        network = group.latencies(TREE_LATENCY[protocol], protocol)[2]
    if group.nodes > 1:  # at every step, some rank waits for the network, and so do all the rest
        local = max(local, tuning.per_step * (3 if protocol == SIMPLE else 1))
        local, network = local + tuning.delay(size / n), network + tuning.delay(size / n)
    latency = start + laps * ((n - group.nodes) * local + (group.nodes - 1) * network)
    if laps == 2 and protocol == SIMPLE and group.nodes > 1 and size >= 128 * n * group.channels:
        latency *= 1.4
    bus = (
        min(group.bandwidth / 2, group.cap(caps.ll)),
        min(0.92 * group.bandwidth, group.channels * group.cap(caps.ring_ll128)),
        group.bandwidth,
    )[protocol]
    return tuning.together(latency, (size if whole else laps * size * (n - 1) / n) / bus)


def tree(group: Group, size: float, protocol: int) -> float:
    """An allreduce: along a chain within each node, up a tree of the nodes, and back down."""
    caps, tuning = group.caps, group.tuning
    start, local, network = group.latencies(TREE_LATENCY[protocol], protocol)
    network += tuning.delay(size / group.channels)
    latency = start + 2 * ((group.local - 1) * local + int(log2(group.nodes)) * network)
    most = min(0.92 * group.bandwidth, group.channels * group.cap(caps.tree))
    payload = 15 / 16 if group.nodes > 1 else 7 / 9
    bus = (
        min(most / 3.8, group.cap(caps.ll)),
        min(most * payload, group.channels * group.cap(caps.tree_ll128)),
        most,
    )[protocol]
    filled = _by_doubling(TREE_TENTHS[protocol], size / 64) / 10
    # The first chunk must climb the tree and come down before any result flows: no overlap here.
    return latency + 2 * size / (bus * filled * tuning.tree_share)


def direct(group: Group, piece: float, near: int, far: int) -> float:
    """A rank sends `piece` bytes to each of `near` ranks on its node and `far` ranks on others.

    NCCL has no model of this, so it borrows the figures of the ring under LL.
    """
    tuning = group.tuning
    start, local, network = group.latencies(RING_LATENCY[0], 0)
    inside = local + near * piece / (NVLINK_SHARE * group.within_node.bandwidth)
    share = NETWORK_SHARE * tuning.direct_share * group.port / group.local
    outside = (
        network + tuning.delay(piece) + tuning.together(far * tuning.per_peer, far * piece / share)
    )
    return start + max(inside if near else 0, outside if far else 0)


def candidates(group: Group, collective: str, size: float) -> dict[str, float]:
    """The seconds of every way in which NCCL could make this call."""
    protocols = list(enumerate(PROTOCOLS))
    match collective:
        case "allreduce" | "barrier" | "split" | "close":
            rings = {f"ring {name}": ring(group, size, p, laps=2) for p, name in protocols}
            return rings | {f"tree {name}": tree(group, size, p) for p, name in protocols}
        case "allgather" | "allgatherv" | "reduce_scatter":
            return {f"ring {name}": ring(group, size, p) for p, name in protocols}
        case "broadcast" | "reduce":
            return {f"ring {name}": ring(group, size, p, whole=True) for p, name in protocols}
        case "send" | "recv" | "sendrecv":
            return {"direct": direct(group, size, group.nodes == 1, group.nodes > 1)}
        case _:  # an all-to-all, a gather or a scatter is a send for each peer
            near, far = group.local - 1, group.ranks - group.local
            return {"direct": direct(group, size / group.ranks, near, far)}
