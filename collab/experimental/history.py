"""What a graph looked like before and after each pass."""

from copy import copy
from typing import NamedTuple

from torch.fx import Graph

from collab.experimental.drawing import Drawing
from collab.experimental.outline import INPUT, Outline, outline_of, without_views

TRACED = "traced"


class Timing(NamedTuple):
    """One node on this rank, run with nothing else going on."""

    node: str
    seconds: float
    bytes: int  # that it allocated


class History:
    """One graph's passes. In a notebook, it draws the graph before the first and after the last."""

    def __init__(self, name: str, graph: Graph) -> None:
        self.name = name
        self.profile: list[Timing] = []
        self._outlines = {TRACED: outline_of(graph)}

    def record(self, name: str, graph: Graph) -> None:
        """Note what the pass `name` has made of the graph."""
        self._outlines[name] = outline_of(graph)

    def branch(self) -> "History":
        """A copy to which other passes can be added."""
        other = copy(self)
        other._outlines = dict(self._outlines)
        return other

    @property
    def passes(self) -> list[str]:
        """The passes that ran, in order."""
        return list(self._outlines)[1:]

    def steps(self, after: str | None = None) -> list[str]:
        """The nodes in order, without views: in the end, after a pass, or as `"traced"`."""
        rows = without_views(self._after(after or list(self._outlines)[-1]))
        return [row.label for row in rows if row.kind != INPUT]

    def draw(self, name: str | None = None, *, views: bool | None = None) -> Drawing:
        """The graph before and after the pass `name`, or before and after all of them.

        Views, such as transposes, are shown only if `views` is set or the pass is about them.
        """
        stages = list(self._outlines)
        if name is None:
            panels = {f"{self.name}, as traced": TRACED, "after all passes": stages[-1]}
        else:
            if name not in self.passes:
                raise self._no_such_pass(name)
            panels = {f"{self.name}, before": stages[stages.index(name) - 1], f"after {name}": name}
        if views is None:
            views = "recompute_views" in panels.values()
        simplify = tuple if views else without_views
        return Drawing({title: simplify(self._after(at)) for title, at in panels.items()}, True)

    def _after(self, name: str) -> Outline:
        if name not in self._outlines:
            raise self._no_such_pass(name)
        return self._outlines[name]

    def _no_such_pass(self, name: str) -> ValueError:
        ran = ", ".join(self.passes) or "none"
        return ValueError(f"no pass {name!r} ran on the {self.name} graph; those that did: {ran}")

    def _repr_svg_(self) -> str:
        return self.draw()._repr_svg_()

    def __repr__(self) -> str:
        return f"<History of the {self.name} graph: {', '.join(self._outlines)}>"
