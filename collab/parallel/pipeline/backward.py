"""One micro-batch's way back through a stage, whole or in two parts.

For y = x @ w, the gradient of x is one matrix product and that of w another. Only the first is
awaited by another rank. So B follows the graph only towards the stage's inputs, and notes what
arrives at each fork where a branch leaves for a weight. W later takes those branches.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

Reply = Callable[[Sequence[Tensor]], None]
Gradients = tuple[Tensor | None, ...]
Sides = dict[int, GradientEdge]  # the branches that leave a fork, by their place among its edges


class _Received(torch.autograd.Function):
    """The backward pass of a receive is a send.

    It happens inside backward(), so the stage before need not wait for a wrapper's allreduce.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor], reply: Reply) -> Any:
        ctx.reply = reply
        return tuple(x.detach() for x in (anchor, *tensors))

    @staticmethod
    def backward(ctx: Any, _: Tensor, *gradients: Tensor) -> tuple[None, None, None]:
        ctx.reply(gradients)
        return None, None, None


class Pass:
    """Holds a micro-batch's activations. Give `inputs` to the stage, and then set `outputs`.

    `reply` is called with the gradients of the received tensors that need one.
    """

    def __init__(self, received: list[Tensor], reply: Reply) -> None:
        self.outputs: Sequence[Tensor] = ()
        self.share: Tensor  # if the output is a loss, its weight in the batch's mean
        self._anchor = self._entry = torch.zeros((), requires_grad=True)
        self.inputs = received
        if wanting := [x for x in received if x.requires_grad]:
            # Every backward pass also starts at `_entry`, so it replies even if no input was used.
            self._entry, *tracked = _Received.apply(self._anchor, wanting, reply)
            self.inputs = [tracked.pop(0) if x.requires_grad else x for x in received]
        self._forks: list[tuple[Node, Sides, Gradients]] = []
        self._branches: list[tuple[GradientEdge, Tensor]] = []

    def _roots(self, gradients: list[Tensor] | None) -> tuple[list[Tensor], list[Tensor]]:
        """Without `gradients`, the output is a loss."""
        roots = [y for y in self.outputs if y.requires_grad]
        gradients = [self.share.to(y) for y in roots] if gradients is None else gradients
        return [*roots, self._entry], [*gradients, self._anchor.detach()]

    def backward(self, gradients: list[Tensor] | None) -> None:
        torch.autograd.backward(*self._roots(gradients))

    def backward_to_inputs(self, gradients: list[Tensor] | None) -> None:
        roots, gradients = self._roots(gradients)
        edges = [get_gradient_edge(root) for root in roots]
        parents = _parents([edge.node for edge in edges])
        path = _leading_to(edges[-1].node, parents)
        self._branches = [x for x in zip(edges, gradients, strict=True) if x[0].node not in path]
        ends: list[Any] = [self._anchor]
        with ExitStack() as hooks:
            for node in path - {edges[-1].node}:
                sides = {
                    i: GradientEdge(child, number)
                    for i, (child, number) in enumerate(node.next_functions)
                    if child is not None and child not in path
                }
                if sides:
                    hooks.enter_context(node.register_hook(partial(self._at_fork, node, sides)))
                    # To reach a branch that forks share, W would have to walk the path again.
                    ends += [edge for edge in sides.values() if len(parents[edge.node]) > 1]
            torch.autograd.grad(roots, ends, gradients, retain_graph=True, allow_unused=True)

    def _at_fork(self, node: Node, sides: Sides, given: Gradients, taken: Gradients) -> None:
        # torch's own operators skip what is not asked for. One written in Python computes all.
        self._keep(sides, given)
        skipped = {i: edge for i, edge in sides.items() if given[i] is None}
        if skipped and any(gradient is not None for gradient in taken):
            self._forks.append((node, skipped, taken))

    def _keep(self, sides: Sides, given: Gradients, _: Gradients = ()) -> None:
        self._branches += [(edge, g) for i, edge in sides.items() if (g := given[i]) is not None]

    def weight_gradients(self) -> None:
        """Run each fork again, now only for its branches."""
        while self._forks:
            node, sides, taken = self._forks.pop()
            starts = {GradientEdge(node, i): g for i, g in enumerate(taken) if g is not None}
            ends, gradients = list(sides.values()), list(starts.values())
            with (
                node.register_prehook(lambda _, taken=taken: taken),  # tensors' hooks count once
                node.register_hook(partial(self._keep, sides)),
            ):
                torch.autograd.grad(
                    list(starts), ends, gradients, retain_graph=True, allow_unused=True
                )

    def accumulate(self) -> None:
        """Take all branches to `.grad` in one pass, as the wrappers' hooks expect."""
        if self._branches:
            edges, gradients = zip(*self._branches, strict=True)
            torch.autograd.backward(edges, gradients)


def _parents(roots: list[Node]) -> dict[Node, list[Node]]:
    """For each node of the graph under `roots`, those that give it a gradient."""
    parents: dict[Node, list[Node]] = {root: [] for root in roots}
    unseen = list(parents)
    while unseen:
        node = unseen.pop()
        for child, _ in node.next_functions:
            if child is not None:
                if child not in parents:
                    unseen.append(child)
                parents.setdefault(child, []).append(node)
    return parents


def _leading_to(goal: Node, parents: dict[Node, list[Node]]) -> set[Node]:
    found, unseen = set(), [goal]
    while unseen:
        if (node := unseen.pop()) not in found:
            found.add(node)
            unseen += parents[node]
    return found
