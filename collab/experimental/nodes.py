"""The nodes that the passes insert, and what the passes ask about a graph.

A parameter is a placeholder with `meta["parameter"]`. The functions below are only the nodes'
names: whoever runs the graph gives them their effect.
"""

import operator
from typing import Any, NamedTuple, NoReturn

import torch
from torch.fx import Graph, Node

from collab.torch_private import UNSAFE_VIEW, OperatorOverload, tree_leaves


class Parameter(NamedTuple):
    name: str
    bytes: int  # when gathered


def gather(name: str) -> Any:
    """Start to gather a parameter, unless it is here already."""
    _needs_runtime()


def wait(name: str) -> Any:
    """Wait for a gather. The node's value is the whole parameter."""
    _needs_runtime()


def release(name: str) -> Any:
    """Free a gathered parameter."""
    _needs_runtime()


def reduce_grad(name: str, gradient: torch.Tensor) -> Any:
    """Start to average a gradient into its shard."""
    _needs_runtime()


def end_backward() -> Any:
    """Wait for every reduction."""
    _needs_runtime()


def free(activation: torch.Tensor) -> Any:
    """Let go of one of the graph's inputs, which would otherwise live until the graph ends."""
    _needs_runtime()


def _needs_runtime() -> NoReturn:
    raise RuntimeError("this node runs only in a model from collab.training.compile")


COMMUNICATION = (gather, wait, release, reduce_grad, end_backward)


def communication(graph: Graph) -> list[Node]:
    """The nodes that move parameters and gradients, in order."""
    return [node for node in graph.nodes if node.target in COMMUNICATION]


def insert(graph: Graph, target: Any, parameter: Parameter, *args: Node) -> Node:
    """Add a node about `parameter` at the graph's insertion point."""
    name = f"{target.__name__}_{parameter.name}"
    node = graph.create_node("call_function", target, (parameter.name, *args), name=name)
    node.meta["about"] = parameter
    return node


def is_view(node: Node) -> bool:
    """Whether the node's value may share memory with its first argument."""
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    if node.target is UNSAFE_VIEW:  # its schema does not admit it
        return True
    return isinstance(node.target, OperatorOverload) and node.target.is_view


def base_of(node: Node) -> Node:
    """The node whose memory this one looks at."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def views_of(node: Node) -> list[Node]:
    """The node, and all that look at its memory."""
    found = [node]
    for each in found:
        found += [user for user in each.users if is_view(user) and user.args[0] is each]
    return found


def last_use(node: Node, order: dict[Node, int]) -> Node:
    """The last node to read this one's memory, directly or through a view."""
    readers = [user for view in views_of(node) for user in view.users]
    return max(readers, key=order.__getitem__, default=node)


def order_of(graph: Graph) -> dict[Node, int]:
    return {node: index for index, node in enumerate(graph.nodes)}


def bytes_of(node: Node) -> int:
    """The size of a node's value. A length that can vary counts as it was when traced."""
    tensors = [leaf for leaf in tree_leaves(node.meta.get("val")) if torch.is_tensor(leaf)]
    return sum(_as_traced(tensor.numel()) * tensor.element_size() for tensor in tensors)


def _as_traced(length: Any) -> int:
    return length if isinstance(length, int) else int(length.node.hint or 0)


def copy_of(graph: Graph) -> Graph:
    copy = Graph()
    copy.output(copy.graph_copy(graph, {})).meta = dict(graph.output_node().meta)
    return copy
