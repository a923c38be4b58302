"""Make backward ask for parameters themselves, and not for views or casts that forward saved."""

import torch
from torch.fx import Graph, Node

from collab.experimental.nodes import is_view
from collab.torch_private import TO_COPY

# What torch's partitioner reads to decide which half a node belongs to.
_SIDE = "partitioner_tag"


def recompute_views(joint: Graph) -> None:
    """In the joint graph, give each user of a parameter's view a copy of its own, just before it.

    A linear layer saves `weight.t()` for backward, which would keep the gathered weight alive.
    """
    # A graph runs without autograd, where a detach only makes forward save a tensor twice.
    for node in joint.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.all_input_nodes[0], lambda user: user.op != "output")
        if not node.users:
            joint.erase_node(node)

    derived: dict[Node, None] = {}
    for node in joint.nodes:
        inputs = node.all_input_nodes
        is_cheap = is_view(node) or node.target is TO_COPY
        if is_cheap and inputs and (inputs[0] in derived or "parameter" in inputs[0].meta):
            derived[node] = None

    def remake(node: Node, user: Node) -> Node:
        if node not in derived:
            return node
        copy = joint.node_copy(node, lambda source: remake(source, user))
        copy.meta.pop(_SIDE, None)
        if _SIDE in user.meta:
            copy.meta[_SIDE] = user.meta[_SIDE]
        return copy

    for user in [node for node in joint.nodes if node not in derived and node.op != "output"]:
        for view in [node for node in user.all_input_nodes if node in derived]:
            with joint.inserting_before(user):
                user.replace_input_with(view, remake(view, user))
    for node in reversed(derived):
        if not node.users:
            joint.erase_node(node)
