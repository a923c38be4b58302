"""A graph as plain rows, which stay as they are while passes go on rewriting the graph."""

import operator
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from collab.experimental import nodes

INPUT, COMPUTE, VIEW, COLLECTIVE, OUTPUT = "input", "compute", "view", "collective", "output"


class Row(NamedTuple):
    name: str  # the node's, so the same before and after a pass
    kind: str  # one of the five above, or the name of an inserted node such as "gather"
    label: str
    inputs: tuple[str, ...]
    parameter: nodes.Parameter | None = None


Outline = tuple[Row, ...]


def outline_of(graph: Graph) -> Outline:
    """The nodes in the order in which they run, with each input just before its first use."""
    rows: dict[Node, Row] = {}
    for node in graph.nodes:
        if node.op in ("placeholder", "get_attr") or _is_size(node):
            continue
        sources = [source for source in node.all_input_nodes if not _is_size(source)]
        if node.op == "output":  # what forward saves would add a line from nearly every node
            sources = [source for source in sources if not _is_only_saved(source, node)]
        for source in sources:
            if source not in rows:
                parameter = source.meta.get("parameter")
                label = parameter.name if parameter else source.meta.get("label", source.name)
                rows[source] = Row(source.name, INPUT, label, (), parameter)
        inputs = tuple(source.name for source in sources)
        rows[node] = Row(node.name, *_describe(node, rows), inputs, node.meta.get("about"))
    return tuple(rows.values())


def without_views(outline: Outline) -> Outline:
    """Leave out transposes and the like, which move no data and are most of a graph."""
    bases: dict[str, str] = {}
    for row in outline:
        if row.kind == VIEW:
            bases[row.name] = bases.get(row.inputs[0], row.inputs[0])
    rows: dict[str, Row] = {}
    inputs = {row.name: row for row in outline if row.kind == INPUT}
    for row in outline:
        if row.kind not in (VIEW, INPUT):
            sources = tuple(dict.fromkeys(bases.get(name, name) for name in row.inputs))
            rows.update({name: inputs[name] for name in sources if name in inputs})
            rows[row.name] = row._replace(inputs=sources)
    return tuple(rows.values())


def _describe(node: Node, rows: dict[Node, Row]) -> tuple[str, str]:
    target: Any = node.target
    if node.op == "output":
        return OUTPUT, OUTPUT
    if target is nodes.free:
        return "free", f"free {rows[node.all_input_nodes[0]].label}"
    if target in nodes.COMMUNICATION:
        return target.__name__, " ".join([target.__name__, *map(str, node.args[:1])])
    if getattr(target, "namespace", None) == "collab":
        name, group = target.overloadpacket.__name__, str(node.args[1]).rpartition("#")[0]
        return (COMPUTE, node.name) if name == "replicate" else (COLLECTIVE, f"{name} {group}")
    is_part = target is operator.getitem
    return VIEW if is_part or nodes.is_view(node) else COMPUTE, node.name.lstrip("_")


def _is_size(node: Node) -> bool:
    return type(node.meta.get("val")).__name__ in ("SymInt", "SymFloat", "SymBool")


def _is_only_saved(source: Node, output: Node) -> bool:
    results: Any = output.args[0]
    return source not in results[: output.meta.get("results", len(results))]
