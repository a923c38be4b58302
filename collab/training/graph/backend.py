"""The torch.compile backend: from a traced module to a forward and a backward program."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from collab.experimental import History, nodes, passes, tracing
from collab.experimental.nodes import Parameter
from collab.torch_private import dynamo
from collab.training.graph.program import Backward, Context, Forward


def build(traced: GraphModule, inputs: list[Any], context: Context) -> Callable[..., Any]:
    found = {index: context.registry.find(each) for index, each in enumerate(inputs)}
    parameters = {
        index: Parameter(entry.name, entry.nbytes)
        for index, entry in found.items()
        if entry and entry.param is inputs[index]
    }
    compiler = _Compiler(context, parameters)
    compiled = dynamo().aot_autograd(
        partition_fn=compiler.partition, fw_compiler=compiler.forward, bw_compiler=compiler.backward
    )(traced, inputs)
    joint = compiler.joint

    def run(*args: Any) -> Any:
        context.histories.clear()
        if joint:
            context.histories["joint"] = joint
        return compiled(*args)

    return run


class _Compiler:
    """torch calls these three in turn; without gradients, only `forward`."""

    def __init__(self, context: Context, parameters: dict[int, Parameter]) -> None:
        self._context, self._parameters = context, parameters
        self._needed_again: frozenset[str] | None = None
        self.joint: History | None = None

    def partition(self, joint: GraphModule, inputs: Any, **options: Any) -> Any:
        tracing.mark_inputs(joint.graph, self._parameters)
        self.joint = History("joint", joint.graph)
        passes.recompute_views(joint.graph)
        self.joint.record("recompute_views", joint.graph)
        forward, backward = tracing.split(joint, inputs, **options)
        saved = [node.meta.get("parameter") for node in backward.graph.find_nodes(op="placeholder")]
        self._needed_again = frozenset(parameter.name for parameter in saved if parameter)
        self._owners = {
            place: self._parameters[index]
            for place, about in enumerate(backward.graph.output_node().meta["desc"])
            if (index := _index(getattr(about, "grad_of", None))) in self._parameters
        }
        return forward, backward

    def forward(self, module: GraphModule, _: Any) -> Any:
        if self.joint is None:
            tracing.mark_inputs(module.graph, self._parameters)
        effects: Any = dynamo().TracingContext.get().fw_metadata
        # Nothing here overwrites a saved tensor, and the right to would rule out `retain_graph`.
        effects.bw_donated_idxs = []
        _refuse_changes_and_aliases(module.graph, effects)
        _copy_saved_views(module.graph)
        self._forward = Forward(module, self._context, self._needed_again)
        return _boxed(self._forward)

    def backward(self, module: GraphModule, _: Any) -> Any:
        return _boxed(Backward(module, self._context, self._forward, self._owners))


def _boxed(program: Callable[[list[Any]], Any]) -> Any:
    """Ask torch to hand over its only list of the inputs, so that they can be freed."""

    def call(inputs: list[Any]) -> Any:
        return program(inputs)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _index(description: Any) -> int:
    return getattr(description, "idx", -1)


def _refuse_changes_and_aliases(forward: Graph, effects: Any) -> None:
    """torch carries these out after the graph, by when the parameter has been released."""
    inputs = [node.meta.get("parameter") for node in forward.nodes if node.op == "placeholder"]
    for parameter, info in zip(inputs[len(effects.tokens) :], effects.input_info, strict=False):
        if parameter and (info.mutates_data or info.mutates_metadata):
            raise ValueError(f"forward changes {parameter.name} in place")
    output = forward.output_node()
    results: Any = output.args[0]
    for result in results[: output.meta.get("results", len(results))]:
        if parameter := _parameter_behind(result):
            raise ValueError(f"forward returns a view of {parameter.name}")


def _copy_saved_views(forward: Graph) -> None:
    """Activation checkpointing can leave a parameter's view among what forward saves."""
    output = forward.output_node()
    for view in output.all_input_nodes:
        if view.op != "placeholder" and _parameter_behind(view):
            with forward.inserting_after(view):
                copy = forward.call_function(torch.ops.aten.clone.default, (view,))
            output.replace_input_with(view, copy)


def _parameter_behind(value: Any) -> Parameter | None:
    is_node = isinstance(value, torch.fx.Node)
    return nodes.base_of(value).meta.get("parameter") if is_node else None
