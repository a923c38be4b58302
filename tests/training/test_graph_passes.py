"""The passes on graphs built by hand, where every time and size is known, and their drawings."""

import random
from itertools import accumulate
from xml.etree import ElementTree

import pytest
import torch
from torch.fx import Graph

from collab.experimental import History, nodes, passes
from collab.experimental.nodes import Parameter

aten = torch.ops.aten


def weight(graph, name, size=100):
    node = graph.placeholder(f"w{len(graph.nodes)}")
    node.meta["parameter"] = Parameter(name, size)
    return node


def layers(sizes, names="abcdefgh"):
    graph = Graph()
    weights = [weight(graph, name, size) for name, size in zip(names, sizes, strict=False)]
    x = graph.placeholder("x")
    for each in weights:
        x = graph.call_function(aten.mm.default, (x, graph.call_function(aten.t.default, (each,))))
    graph.output((x,))
    return graph


def steps(graph):
    graph.lint()
    return ", ".join(History("forward", graph).steps()).replace("_default", "")


def prefetched(sizes, transfer, budget):
    """Each layer computes for one second."""
    graph, clock = layers(sizes), 0.0
    passes.gather_parameters(graph)
    for node in graph.nodes:
        node.meta["clock"] = clock
        clock += node.target is aten.mm.default
    passes.prefetch(graph, dict.fromkeys("abcdefgh", transfer), budget)
    graph.lint()
    return graph


def started_before_each_wait(graph):
    counts = accumulate(node.target is nodes.gather for node in graph.nodes)
    return [n for n, node in zip(counts, graph.nodes, strict=True) if node.target is nodes.wait]


def test_a_parameter_is_released_after_the_last_use_of_any_view():
    graph = Graph()
    tied, _, x = weight(graph, "tied"), weight(graph, "unused"), graph.placeholder("x")
    view = graph.call_function(aten.t.default, (tied,))
    x = graph.call_function(aten.add.Tensor, (x, tied))
    x = graph.call_function(aten.mm.default, (x, view))
    graph.output((graph.call_function(aten.relu.default, (x,)),))
    passes.gather_parameters(graph)
    assert steps(graph) == "gather tied, wait tied, add_tensor, mm, release tied, relu, output"


def test_a_gradient_is_reduced_as_soon_as_it_is_computed():
    graph = Graph()
    g, x = graph.placeholder("g"), graph.placeholder("x")
    gradient = graph.call_function(aten.mm.default, (g, x))
    of_input = graph.call_function(aten.relu.default, (g,))
    graph.output((graph.call_function(aten.t.default, (gradient,)), of_input, g, None))
    passes.reduce_gradients(graph, {i: Parameter(n, 4) for i, n in [(0, "w"), (2, "b"), (3, "c")]})
    assert steps(graph) == "reduce_grad b, mm, reduce_grad w, relu, end_backward, output"
    assert graph.output_node().args[0] == (None, of_input, None, None)


@pytest.mark.parametrize(
    ("transfer", "budget", "started"),
    [
        (0.0, 1000, [1, 2, 3, 4, 5]),  # nothing to hide
        (0.5, 1000, [2, 3, 4, 5, 5]),  # one layer hides a gather, so more memory is not taken
        (9.0, 1000, [5, 5, 5, 5, 5]),
        (9.0, 200, [3, 4, 5, 5, 5]),
        (9.0, 99, [1, 2, 3, 4, 5]),
    ],
)
def test_prefetch_follows_the_times_and_the_budget(transfer, budget, started):
    assert started_before_each_wait(prefetched([100] * 5, transfer, budget)) == started


@pytest.mark.parametrize("seed", range(30))
def test_prefetch_keeps_the_order_and_never_passes_the_budget(seed):
    chance = random.Random(seed)
    sizes, budget = [chance.randint(1, 100) for _ in range(8)], chance.randint(0, 250)
    graph = prefetched(sizes, chance.uniform(0, 3), budget)
    assert [n.args[0] for n in graph.nodes if n.target is nodes.gather] == list("abcdefgh")
    for turn, started in enumerate(started_before_each_wait(graph)):
        assert started > turn
        assert sum(sizes[turn + 1 : started]) <= budget


def test_the_parameters_that_cost_most_for_each_byte_are_kept():
    times = {Parameter("big", 100): 1.0, Parameter("dear", 50): 0.9, Parameter("bias", 2): 0.1}
    chosen = [passes.choose_kept(times, budget) for budget in (0, 2, 100, 152)]
    assert chosen == [set(), {"bias"}, {"bias", "dear"}, {"bias", "dear", "big"}]


def test_a_drawing_shows_both_sides_and_marks_what_changed():
    graph = layers([1024, 2048], ["a<&>", "b"])
    history = History("forward", graph)
    passes.gather_parameters(graph)
    history.record("gather_parameters", graph)
    svg = history.draw("gather_parameters")._repr_svg_()
    before, after = ElementTree.fromstring(svg).findall("{*}g")
    assert "a<&>" in before.itertext()
    assert {"gather a<&>", "wait b", "release b", "at most 2 KiB gathered"} < {*after.itertext()}
    assert [len(side.findall("{*}rect[@fill='#fff1b8']")) for side in (before, after)] == [2, 6]
    assert "t_default" not in svg
    assert "t_default" in history.draw(views=True)._repr_svg_()
    with pytest.raises(ValueError, match=r"no pass 'prefetch' ran.*: gather_parameters"):
        history.draw("prefetch")
