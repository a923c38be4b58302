"""Getting a forward and a backward graph out of torch.compile."""

from collections.abc import Callable, Mapping
from itertools import count
from types import FunctionType
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from collab.experimental import nodes
from collab.experimental.drawing import Drawing
from collab.experimental.nodes import Parameter
from collab.experimental.outline import outline_of, without_views
from collab.torch_private import dynamo

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]
_numbers = count()


def compile_whole(function: Callable[..., Any], backend: Backend) -> Callable[..., Any]:
    """`function` as one graph. A call that cannot be traced raises before any of it has run."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            raise RuntimeError("torch.compile is switched off in this process")
        return function(*args, **kwargs)

    # torch keeps at most eight graphs for a piece of code, and notes under its name which shapes
    # have varied. With a renamed copy, one model's history does not count against the next.
    code = call.__code__.replace(co_name=f"call_{next(_numbers)}")
    own = FunctionType(code, dict(globals()), closure=call.__closure__)
    return torch.compile(own, backend=backend, fullgraph=True)


def mark_inputs(graph: Graph, parameters: Mapping[int, Parameter]) -> None:
    """Say which placeholders are parameters, given their places among the backend's inputs."""
    for node in graph.find_nodes(op="placeholder"):
        description = node.meta.get("desc")
        if (parameter := parameters.get(getattr(description, "idx", -1))) is not None:
            node.meta["parameter"] = parameter
        node.meta["label"] = "gradient" if node.name.startswith("tangents") else "input"


def split(joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
    """Cut the joint graph into forward and backward."""
    forward, backward = dynamo().default_partition(joint, inputs, **options)
    forward.graph.output_node().meta["results"] = options["num_fwd_outputs"]
    made = {node.name: node for node in forward.graph.nodes}
    for node in backward.graph.find_nodes(op="placeholder"):
        if node.name in made and "parameter" not in node.meta:
            source = nodes.base_of(made[node.name])
            label = source.meta.get("label", source.name.lstrip("_"))
            if "parameter" in source.meta:
                label = source.meta["parameter"].name
            node.meta = {**node.meta, "label": f"saved {label}"}  # both halves shared the dict
    return forward, backward


def draw(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Drawing:
    """Call a function or module once, and draw its forward and backward graphs.

    Its collectives do run, so all their ranks must call this.
    """
    named = function.named_parameters() if isinstance(function, torch.nn.Module) else ()
    known = {id(tensor): Parameter(name, tensor.nbytes) for name, tensor in named}
    graphs: dict[str, Graph] = {}

    def backend(traced: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        parameters = {i: known[id(each)] for i, each in enumerate(inputs) if id(each) in known}

        def partition(joint: GraphModule, *rest: Any, **options: Any) -> Any:
            mark_inputs(joint.graph, parameters)
            forward, backward = split(joint, *rest, **options)
            graphs.update(forward=forward.graph, backward=backward.graph)
            return forward, backward

        def unchanged(module: GraphModule, _: Any) -> Any:
            if not graphs:
                mark_inputs(module.graph, parameters)
                graphs.update(forward=module.graph)
            return dynamo().make_boxed_func(module.forward)

        return dynamo().aot_autograd(fw_compiler=unchanged, partition_fn=partition)(traced, inputs)

    compile_whole(function, backend)(*args, **kwargs)
    if not graphs:
        raise ValueError("there is no graph to draw: the call did nothing with a tensor")
    return Drawing({name: without_views(outline_of(graph)) for name, graph in graphs.items()})
