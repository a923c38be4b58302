"""Schedules as data: their formulas, their spellings, and the check before anything runs."""

import json
import pickle
import random
import subprocess
import sys

import pytest

from collab.parallel.pipeline.schedules import Schedule, schedule


@pytest.mark.parametrize(
    ("name", "chunks", "duration", "held"),
    [
        ("gpipe", 1, 33, [8, 8, 8, 8]),
        ("1f1b", 1, 33, [4, 3, 2, 1]),
        ("interleaved", 2, 28.5, [11, 9, 7, 5]),
        ("zero-bubble", 1, 27, [4, 4, 4, 4]),
    ],
)
def test_four_ranks_and_eight_microbatches(name, chunks, duration, held):
    plan = schedule(name, 4, 8, chunks=chunks)
    assert (plan.duration(), plan.held(), plan.name) == (duration, held, name)
    assert (len(plan), plan.microbatches, plan.chunks) == (4, 8, chunks)


@pytest.mark.parametrize("p", [1, 2, 3, 5, 8])
def test_idle_time_and_activations_follow_the_formulas(p):
    f, b, w = 3, 5, 2
    for m in range(1, 18):
        assert schedule("gpipe", p, m).duration(f, b) == (m + p - 1) * (f + b)
        assert schedule("1f1b", p, m).duration(f, b) == (m + p - 1) * (f + b)
        assert schedule("1f1b", p, m).held() == [min(m, p - r) for r in range(p)]
        zero = schedule("zero-bubble", p, m)
        assert zero.held() == [min(m, p)] * p
        if m >= p:
            assert zero.duration(f, b, w) == m * (f + b) + (p - 1) * (f + b - 2 * w)
        for v in (1, 2, 3) if m % p == 0 else ():
            plan = schedule("interleaved", p, m, chunks=v)
            assert plan.duration(f, b) == pytest.approx((m + (p - 1) / v) * (f + b))
            assert plan.held()[0] == min(m * v, p * v + p - 1)


def test_a_slow_rank_and_slow_messages():
    plan = schedule("gpipe", 3, 4)
    assert plan.duration([1, 5, 1], [2, 10, 2]) == 4 * 15 + 2 * 3
    assert plan.duration(transfer=0.5) == plan.duration() + 2 * 2 * 0.5
    assert schedule("interleaved", 1, 2, chunks=2).duration(transfer=9) == 6


@pytest.mark.parametrize(
    "rows",
    [
        ["F0 F1 B0 B1", "f0, b0, f1, b1"],
        "rank 0: F0 F1 B0 B1\n\n  rank 1: F0 B0 F1 B1\n",
        {1: ["F0", "B0", "F1", "B1"], 0: ["F0", "F1", None, "B0", "B1"]},
        [["0F0", "0F1", "0B0", "0B1"], ["1F0", "1B0", "1F1", "1B1"]],
        [
            [("F", 0), ("forward", 1), ("backward", 0, 0), ["b", 1]],
            (f"{kind} {i}" for i in range(2) for kind in ("Forward", "backward")),
        ],
    ],
)
def test_spellings(rows):
    assert Schedule(rows) == schedule("1f1b", 2, 2)


@pytest.mark.parametrize("plan", [("interleaved", 2, 4, 3), ("zero-bubble", 3, 4, 1)])
def test_it_is_plain_data(plan):
    plan = schedule(*plan[:3], chunks=plan[3])
    assert Schedule(json.loads(json.dumps(plan))) == Schedule(repr(plan)) == plan
    assert pickle.loads(pickle.dumps(plan)).duration() == plan.duration()
    plan[0].remove(("F", 1, 0))
    plan[0].insert(0, "F1")
    assert plan.name is None
    assert plan.duration() > 0


def test_torch_spells_stages_and_the_first_half_of_a_backward():
    assert Schedule(["0F0 2F0 2I0 0B0 2W0", "1F0 3F0 3B0 1B0"]) == Schedule(
        ["F0 F0.1 B0.1 B0 W0.1", "F0 F0.1 B0.1 B0"]
    )


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (["F0 F1 B0 B1", "F0 B0 F1"], "rank 1 is missing B1, the backward pass of micro-batch 1"),
        (["F0 B0 F0.1 B0.1", "F0 B0"], "rank 1 is missing F0.1, .* through chunk 1"),
        (["F1 B1"], "rank 0 is missing F0"),
        (["F0 B0 F999999999999"], "rank 0 is missing F1"),
        ([[], []], "rank 0 is missing F0"),
        (["F0 F0 B0"], "rank 0 runs F0 2 times"),
        (["B0 F0"], "runs B0 before F0"),
        (["F0 W0 B0"], "runs W0 before B0"),
        (["F0 I0"], "lacks W0"),
        (["F0 X0"], "'X0', which is no action"),
        ([[("F", -1)]], "whole number from 0"),
        ([[("F", 0.5)]], "whole number from 0"),
        (["1F0 1B0", "F0 B0"], "stage 1 is on another rank"),
        ([], "a list of actions for each rank"),
        ([3], "rank 0 needs a list"),
        ({1: "F0 B0"}, "ranks from 0 up"),
        (["F0.1 F0 B0.1 B0"], "deadlock"),
    ],
)
def test_mistakes_are_explained(rows, words):
    with pytest.raises(ValueError, match=words):
        Schedule(rows).validate()


def test_a_deadlock_names_only_the_ranks_of_its_cycle():
    with pytest.raises(ValueError, match="deadlock") as caught:
        Schedule(["F0 F1 B0 B1", "F0 B0 F1 B1", "F0 F1 B0 B1"]).duration()
    assert str(caught.value).splitlines()[1:] == [
        "  rank 1 waits at B0 for the gradient from rank 2's B0, but rank 2 is stuck at F1",
        "  rank 2 waits at F1 for the activation from rank 1's F1, but rank 1 is stuck at B0",
    ]


def test_the_check_refuses_just_the_schedules_whose_graph_has_a_cycle():
    from graphlib import CycleError, TopologicalSorter
    from itertools import pairwise

    generator, outcomes = random.Random(0), set()
    for _ in range(200):
        graph, rows = TopologicalSorter(), []
        for rank in range(3):
            order = generator.sample([0, 0, 1, 1], 4)
            rows.append([("B" if i in order[:at] else "F", i) for at, i in enumerate(order)])
            for first, second in pairwise(rows[-1]):
                graph.add((rank, second), (rank, first))
            for kind, i in rows[-1]:
                graph.add((rank, (kind, i)), (rank + (1 if kind == "B" else -1), (kind, i)))
        try:
            graph.prepare()
        except CycleError:
            outcomes.add("deadlock")
            with pytest.raises(ValueError, match="deadlock"):
                Schedule(rows).validate()
        else:
            outcomes.add("sound")
            Schedule(rows).validate()
    assert len(outcomes) == 2


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: schedule("1f1", 4, 8), "Did you mean '1f1b'"),
        (lambda: schedule("interleaved", 4, 6, chunks=2), "4 ranks do not divide 6"),
        (lambda: schedule("1f1b", 4, 8, chunks=2), "use 'interleaved'"),
        (lambda: schedule("gpipe", 0, 8), "ranks must be"),
        (lambda: schedule("gpipe", 4, 2.5), "microbatches must be"),
        (lambda: schedule("gpipe", 10**6, 10**6), "from 1 to 2,097,152"),
        (lambda: schedule("gpipe", 2, 2).duration(-1), "forward must be"),
        (lambda: schedule("gpipe", 2, 2).duration(1, [1, 2, 3]), "each of the 2 ranks"),
        (lambda: schedule("gpipe", 2, 2).duration(1, 2, 3), "a part of backward"),
        (lambda: schedule("gpipe", 2, 3).validate(2), "there are 2 micro-batches"),
    ],
)
def test_bad_arguments(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def test_planning_needs_neither_torch_nor_pandas():
    code = (
        "import sys; from collab.parallel import schedule; schedule('1f1b', 4, 8).duration();"
        "assert not {'torch', 'pandas', 'mpi4py'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
