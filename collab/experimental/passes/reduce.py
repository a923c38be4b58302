"""Reduce each gradient where it appears."""

from collections.abc import Mapping

from torch.fx import Graph, Node

from collab.experimental import nodes
from collab.experimental.nodes import Parameter


def reduce_gradients(backward: Graph, owners: Mapping[int, Parameter]) -> None:
    """`owners` says which of the graph's outputs are the gradients of which parameters.

    The graph then returns None for those, so a whole gradient lives only until it is reduced.
    """
    output = backward.output_node()
    results = list(output.args[0])  # type: ignore[arg-type]
    for index, parameter in owners.items():
        gradient = results[index]
        if not isinstance(gradient, Node):
            continue  # frozen, or without effect on the result
        _hoist_views(gradient)
        with backward.inserting_before(_first_place_after(gradient)):
            nodes.insert(backward, nodes.reduce_grad, parameter, gradient)
        results[index] = None
    output.args = (tuple(results),)
    with backward.inserting_before(output):
        backward.call_function(nodes.end_backward)


def _hoist_views(node: Node) -> None:
    """A gradient exists once it is computed, though autograd may transpose it only much later."""
    if nodes.is_view(node) and len(node.all_input_nodes) == 1:
        _hoist_views(source := node.all_input_nodes[0])
        if (place := _first_place_after(source)) is not node:
            place.prepend(node)


def _first_place_after(node: Node) -> Node:
    place = node.next
    while place.op == "placeholder":
        place = place.next
    return place
