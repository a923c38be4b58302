"""Running a graph node by node, and giving the inserted nodes their effect."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from collab.experimental import nodes
from collab.torch_private import Operator
from collab.training.graph.options import Options
from collab.training.zero.gradients import AsTheyCome
from collab.training.zero.registry import Registry


class Executable:
    """A graph, with the values that each node is the last to need."""

    def __init__(self, name: str, graph: Graph, constants: GraphModule) -> None:
        self.name, self.graph, self.constants = name, graph, constants
        self.inputs = [node for node in graph.nodes if node.op == "placeholder"]
        self.steps: dict[Node, list[Node]] = {n: [] for n in graph.nodes if n.op != "placeholder"}
        self.computing = {
            node
            for node in self.steps
            if isinstance(node.target, Operator) and not nodes.is_view(node)
        }
        order = nodes.order_of(graph)
        for node in self.steps:
            self.steps[max(node.users, key=order.__getitem__, default=node)].append(node)


class Execution:
    """One run of a graph. Its inputs live until it ends, or until a `free` node."""

    def __init__(self, registry: Registry, options: Options, gradients: AsTheyCome | None) -> None:
        """Without `gradients` to hand them to, the parameters' gradients are dropped."""
        self.registry, self.options, self.gradients = registry, options, gradients
        self.entries = {entry.name: entry for entry in registry.entries}
        self._values: dict[Node, Any] = {}
        self._effects: dict[Any, Callable[..., Any]] = {
            target: getattr(self, target.__name__) for target in nodes.COMMUNICATION
        }

    @torch.no_grad()
    def __call__(self, executable: Executable, inputs: list[Any]) -> Any:
        """This empties `inputs`, so that the caller's list does not keep them alive."""
        self._bind(executable, inputs)
        *steps, (output, _) = executable.steps.items()
        # The log gets a span for each stretch of computation, so stalls show as gaps.
        with ExitStack() as stretch:
            is_computing = False
            for node, spent in steps:
                if node in executable.computing and not is_computing:
                    stretch.enter_context(self.span(executable))
                    is_computing = True
                elif node.target in nodes.COMMUNICATION:
                    stretch.close()
                    is_computing = False
                self._values[node] = self.run_node(node, executable)
                for each in spent:
                    del self._values[each]
        results = map_arg(output.args[0], self._values.__getitem__)
        self._values.clear()
        return results

    def _bind(self, executable: Executable, inputs: list[Any]) -> None:
        for node, value in zip(executable.inputs, inputs, strict=True):
            # Forward saves this alias, since the parameter itself is guarded between the graphs.
            self._values[node] = value.data if "parameter" in node.meta else value
        inputs.clear()

    def span(self, executable: Executable) -> Any:
        return self.registry.comm.log.span(executable.name)

    def run_node(self, node: Node, executable: Executable) -> Any:
        if node.op == "get_attr":
            return attrgetter(str(node.target))(executable.constants)
        if node.target is nodes.free:
            return self.free(node.all_input_nodes[0])
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        function: Any = self._effects.get(node.target, node.target)
        return function(*args, **kwargs)

    def gather(self, name: str) -> None:
        options = self.options
        with self._between(options.sync_before_allgather, options.sync_after_allgather):
            self.registry.start_gather([self.entries[name]])

    def wait(self, name: str) -> Tensor:
        return self.registry.wait(self.entries[name]).data

    def release(self, name: str) -> None:
        self.registry.release(self.entries[name])

    def reduce_grad(self, name: str, gradient: Tensor) -> None:
        entry, options = self.entries[name], self.options
        if (gradients := self.gradients) is None:
            return
        gradient = gradient.to_dense()
        if (held := entry.param.grad) is not None:
            entry.param.grad = held.add_(gradient)
        else:  # one that is to be added to needs memory of its own
            entry.param.grad = gradient if gradients.syncing else gradient.clone()
        if gradients.syncing:
            with self._between(options.sync_before_reduce, options.sync_after_reduce):
                gradients.arrived(entry)
                if options.sync_before_reduce or options.sync_after_reduce:
                    gradients.send_small()

    def end_backward(self) -> None:
        if self.gradients and self.gradients.syncing:
            self.gradients.finish()
        elif self.gradients:
            self.gradients.hold()

    def free(self, activation: Node) -> None:
        del self._values[activation]

    @contextmanager
    def _between(self, sync_before: bool, sync_after: bool) -> Iterator[None]:
        if sync_before:
            self.synchronize()
        yield
        if sync_after:
            self.synchronize()

    def synchronize(self) -> None:
        """Wait until nothing is under way: no gather, no reduction and no kernel."""
        self.registry.drain()
        self.registry.comm._shared.device.synchronize()
