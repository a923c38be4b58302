"""Which ports a call holds, and for how long. A replay and a dry run price calls alike."""

from collections.abc import Hashable, Iterable, Sequence

from collab.costs.network import Network
from collab.results.trace.playing import Transfer

Sides = Iterable[tuple[int, str]]  # ranks, each with its name for the call
_WAYS = {"send": ["out"], "recv": ["in"]}  # a collective holds both


def of_ranks(sides: Sides, crosses: bool, seconds: float) -> dict[Hashable, float]:
    """A rank has ports within its node, and others for a call that `crosses` between nodes."""
    if not seconds:  # a barrier does not queue behind data
        return {}
    return {
        (rank, way, crosses): seconds for rank, op in sides for way in _WAYS.get(op, ["out", "in"])
    }


def on_network(
    network: Network, op: str, size: float, members: Sequence[int], sides: Sides
) -> Transfer:
    """The ports are held while the bytes move, which is all of the time but the latency."""
    whole = network.seconds(op, size, members)
    latency = min(network.seconds(op, 0, members), whole)
    crosses = min(members) // network.gpus_per_node != max(members) // network.gpus_per_node
    return Transfer(latency, of_ranks(sides, crosses, whole - latency))
