"""Keep chosen parameters gathered from forward to backward, which saves their second gather."""

from collections.abc import Collection, Mapping

from torch.fx import Graph

from collab.experimental import nodes
from collab.experimental.nodes import Parameter


def choose_kept(gather_seconds: Mapping[Parameter, float], budget: int) -> set[str]:
    """Fill `budget` bytes with the parameters whose gathers cost the most time for each byte."""
    kept = set()
    for parameter in sorted(gather_seconds, key=lambda p: -gather_seconds[p] / max(p.bytes, 1)):
        if parameter.bytes <= budget:
            kept.add(parameter.name)
            budget -= parameter.bytes
    return kept


def keep_gathered(graph: Graph, kept: Collection[str], *, is_backward: bool) -> None:
    """Drop the releases of the `kept` parameters, and in backward their gathers too."""
    for node in nodes.communication(graph):
        is_needless = node.target is nodes.release or (is_backward and node.target is nodes.gather)
        if is_needless and node.args[0] in kept:
            graph.erase_node(node)
