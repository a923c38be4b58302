"""Start each gather early enough to hide behind computation, as far as a memory budget allows."""

from bisect import bisect_right
from collections.abc import Mapping

from torch.fx import Graph, Node

from collab.experimental import nodes

# Times vary from step to step, and a gather that starts early costs only memory.
_MARGIN = 1.5


def prefetch(graph: Graph, transfer_seconds: Mapping[str, float], budget: int) -> None:
    """Move gathers up, so that at most `budget` bytes are ever gathered ahead of their turn.

    `transfer_seconds` is each parameter's time on the link. A communication node's
    `meta["clock"]` is the seconds of computation before it. Gathers keep their order and land
    only next to other communication nodes, so the result does not depend on the rest of the
    graph, which may differ a little from rank to rank.
    """
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        top = graph.call_function(tuple)  # one more place to land
    top.meta["clock"] = 0.0
    steps = [top, *nodes.communication(graph)]
    wanted = _latest_starts(steps, transfer_seconds)
    ahead = [0] * len(steps)  # bytes that have been prefetched while each step runs
    earliest, places = 0, {}
    for index, node in enumerate(steps):
        if node.target is not nodes.gather:
            continue
        size, place = node.meta["about"].bytes, index
        while place > max(wanted[node], earliest) and ahead[place - 1] + size <= budget:
            place -= 1
            ahead[place] += size
        if place < index:
            places[node] = place
        earliest = place if place < index else index + 1
    for node, place in places.items():
        # The steps that are about to move are no landmarks.
        next(step for step in steps[place:] if step not in places).prepend(node)
    graph.erase_node(top)


def _latest_starts(steps: list[Node], transfer_seconds: Mapping[str, float]) -> dict[Node, int]:
    """For each gather, the last step before which it can start and still arrive in time."""
    clock = [node.meta["clock"] for node in steps]

    def duration(node: Node) -> float:
        return _MARGIN * transfer_seconds.get(node.meta["about"].name, 0.0)

    reductions = [
        (at, at + duration(node))
        for at, node in zip(clock, steps, strict=True)
        if node.target is nodes.reduce_grad
    ]
    starts, link_taken_from = {}, float("inf")
    for needed, node in zip(reversed(clock), reversed(steps), strict=True):
        if node.target is not nodes.gather:
            continue
        # The link carries one thing at a time, so a gather has to fit in before the later ones.
        end = min(needed, link_taken_from)
        for begins, ends in reversed(reductions):
            if begins <= end and ends > end - duration(node):
                end = begins
        link_taken_from = end - duration(node)
        starts[node] = max(bisect_right(clock, link_taken_from) - 1, 0)
    return starts
