"""One graph on its way through the passes, and the schedule that comes out."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, GraphModule

from collab.errors import MismatchError
from collab.experimental import History, nodes, passes
from collab.experimental.history import Timing
from collab.experimental.nodes import Parameter
from collab.torch_private import backward_accumulates
from collab.training.graph import profiling
from collab.training.graph.options import Options
from collab.training.graph.profiling import Profile
from collab.training.graph.runtime import Executable, Execution
from collab.training.zero.gradients import AsTheyCome
from collab.training.zero.registry import Registry

SAME_GRAPH = (
    "The ranks of a compiled model must use the same options, and the same parameters in the "
    "same order. ShardedDataParallel at stage 2 lets their paths differ."
)


@dataclass
class Context:
    """What the graphs of one model share."""

    registry: Registry
    options: Options
    gradients: AsTheyCome
    is_profiling: bool = False
    histories: dict[str, History] = field(default_factory=dict)  # of the graphs that ran last
    # By the graph's communication alone. A rank that meets a new batch size traces again, and
    # has to arrive at the others' schedule without their help.
    profiles: dict[Hashable, tuple[Profile, list[Timing]]] = field(default_factory=dict)


class Program:
    """The passes that need no times run at once, and the others when the graph is first called."""

    def __init__(self, name: str, module: GraphModule, context: Context) -> None:
        self.name, self._module, self._context = name, module, context
        self._graph = nodes.copy_of(module.graph)
        self._history = History(name, self._graph)
        self._planned_by: Any = None
        self.kept: frozenset[str] = frozenset()
        self.gather_seconds: dict[Parameter, float] = {}

    def _apply(self, rewrite: Callable[..., None], *args: Any) -> None:
        rewrite(self._graph, *args)
        self._history.record(rewrite.__name__, self._graph)

    def _finish_basic_passes(self) -> None:
        self._basic = Executable(self.name, self._graph, self._module)
        steps = nodes.communication(self._graph)
        self._key = self.name, *(f"{node.target} {node.args[:1]}" for node in steps)

    def _run(self, inputs: list[Any], reduces: bool, also_planned_by: Any = None) -> Any:
        context, options = self._context, self._context.options
        is_timed = options.stage == 3 and (options.prefetch_bytes != 0 or options.keep_bytes > 0)
        if context.is_profiling or (is_timed and self._key not in context.profiles):
            measured = profiling.measure(self._basic, inputs, context.registry, options)
            context.profiles[self._key] = measured
        profile, timings = context.profiles.get(self._key) or (None, [])
        if self._planned_by != (profile, also_planned_by):
            self._plan(profile)
            self._planned_by = profile, also_planned_by
        self.history.profile = timings
        context.histories[self.name] = self.history
        gradients = context.gradients if reduces else None
        return Execution(context.registry, options, gradients)(self._planned, inputs)

    def _plan(self, profile: Profile | None) -> None:
        options, graph = self._context.options, nodes.copy_of(self._graph)
        self.history = self._history.branch()

        def apply(rewrite: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            rewrite(graph, *args, **kwargs)
            self.history.record(rewrite.__name__, graph)

        steps = nodes.communication(graph)
        for index, node in enumerate(steps):
            node.meta["clock"] = profile.clock[index] if profile else 0.0
        self._take_in(profile)
        if self.kept and _gathered_in(graph):
            apply(passes.keep_gathered, self.kept, is_backward=self.name == "backward")
        if options.prefetch_bytes != 0 and (gathered := _gathered_in(graph)):
            # Stage 2 has the memory anyway, and starts every gather at once.
            times = self.gather_seconds if options.stage == 3 else dict.fromkeys(gathered, 1e9)
            seconds = {parameter.name: each for parameter, each in times.items()}
            apply(passes.prefetch, seconds, self._prefetch_budget())
        if self.name == "backward" and options.free_activation_bytes is not None:
            apply(passes.free_activations, options.free_activation_bytes)
        self._planned = Executable(self.name, graph, self._module)

    def _take_in(self, profile: Profile | None) -> None:
        """Set `kept` and `gather_seconds`."""
        raise NotImplementedError

    def _prefetch_budget(self) -> int:
        options, sizes = self._context.options, [e.nbytes for e in self._context.registry.entries]
        if options.prefetch_bytes is not None:
            return options.prefetch_bytes
        return 2 * max(sizes) if options.stage == 3 else sum(sizes)


class Forward(Program):
    def __init__(
        self, module: GraphModule, context: Context, needed_again: frozenset[str] | None
    ) -> None:
        """`needed_again` are the parameters that backward reads; None if there is no backward."""
        super().__init__("forward", module, context)
        self._needed_again = needed_again
        self._apply(passes.gather_parameters)
        self._finish_basic_passes()

    def _take_in(self, profile: Profile | None) -> None:
        options, again = self._context.options, self._needed_again
        self.gather_seconds = profile.gather_seconds if profile else {}
        if options.stage == 2:
            self.kept = frozenset(entry.name for entry in self._context.registry.entries)
            return
        candidates = {
            parameter: seconds
            for parameter, seconds in self.gather_seconds.items()
            if parameter.name not in options.keep and (again is None or parameter.name in again)
        }
        self.kept = frozenset(options.keep) | passes.choose_kept(candidates, options.keep_bytes)

    def __call__(self, inputs: list[Any]) -> Any:
        return self._run(inputs, reduces=False)


class Backward(Program):
    def __init__(
        self,
        module: GraphModule,
        context: Context,
        forward: Forward,
        owners: Mapping[int, Parameter],
    ) -> None:
        super().__init__("backward", module, context)
        self._forward = forward
        self._apply(passes.reduce_gradients, owners)
        if context.options.stage == 3:
            self._apply(passes.gather_parameters)
        self._finish_basic_passes()

    def _take_in(self, profile: Profile | None) -> None:
        self.kept = self._forward.kept
        own = profile.gather_seconds if profile else {}
        self.gather_seconds = self._forward.gather_seconds | own

    def __call__(self, inputs: list[Any]) -> Any:
        registry, forward = self._context.registry, self._forward
        # False under `torch.autograd.grad`, which must leave the shards' gradients alone.
        accumulates = backward_accumulates()
        gradients = self._context.gradients
        try:
            gradients.follow_zero_grad()
            gradients.begin()
            return self._run(inputs, accumulates, (forward.kept, forward.gather_seconds))
        except BaseException as error:
            registry.abort()
            gradients.forget()
            if isinstance(error, MismatchError):
                error.add_note(SAME_GRAPH)
            raise
        finally:
            registry.hide_unusable()


def _gathered_in(graph: Graph) -> list[Parameter]:
    return [node.meta["about"] for node in graph.nodes if node.target is nodes.gather]
