"""Free large activations at their last use."""

from torch.fx import Graph

from collab.experimental import nodes


def free_activations(backward: Graph, least_bytes: int) -> None:
    """Free each input of `least_bytes` or more as soon as nothing reads it any longer.

    The activations that forward saved are the backward graph's inputs, and like the arguments of
    any function they would live until it returns.
    """
    order = nodes.order_of(backward)
    large = [
        node
        for node in backward.find_nodes(op="placeholder")
        if "parameter" not in node.meta and nodes.bytes_of(node) >= max(least_bytes, 1)
    ]
    for activation, last in [(node, nodes.last_use(node, order)) for node in large]:
        if last.op not in ("placeholder", "output"):
            with backward.inserting_after(last):
                name = f"free_{activation.name}"
                backward.create_node("call_function", nodes.free, (activation,), name=name)
