import math
import subprocess
import sys

import numpy as np
import pytest

from collab.errors import RankError
from collab.exercises import NAMES, Exercise, check, lessons, solution
from collab.exercises.values import difference, plain


def vectors(comm, seed):
    for length in (8, 24):
        yield comm.xp.asarray(np.random.default_rng([seed, comm.rank]).standard_normal(length))


def moments(comm, x):
    both = comm.allreduce(comm.xp.stack([x, x * x]), "mean")
    return {"mean": both[0], "more": (both[1] - both[0] ** 2, comm.size, "variance")}


MOMENTS = Exercise("moments", moments, vectors, hint="Average.", fewer_rounds="Use one call.")


def test_a_collective_costs_what_its_usual_algorithm_does(cluster):
    verdict = check(cluster, MOMENTS, moments)
    assert verdict, verdict
    assert verdict.costs == (
        (2, 64, 2, 2, 128, 128),
        (2, 192, 2, 2, 384, 384),
        (4, 64, 6, 6, 192, 192),
        (4, 192, 6, 6, 576, 576),
    )


def two_calls(comm, x):
    a, b = [comm.allreduce(y, "mean", async_op=True) for y in (x.copy(), x * x)]
    return {"mean": a.wait(), "more": [b.wait() - a.wait() ** 2, comm.size, "variance"]}


def gathers(comm, x):
    rows = comm.allgather(x)
    return {"mean": rows.mean(0), "more": (rows.var(0), comm.size, "variance")}


def round_the_log(comm, x):
    rows = np.array(comm._comm.mpi.allgather(x))
    return {"mean": rows.mean(0), "more": (rows.var(0), comm.size, "variance")}


MISTAKES = {
    "12 rounds, and 6 will do.\nHint: Use one call.": two_calls,
    "result['mean'] is 4 times what it should be.\nHint: Average.": (
        lambda comm, x: {**moments(comm, x), "mean": comm.allreduce(x)}
    ),
    "the result is None, not a dict": lambda comm, x: x.sort(),
    "out of step": lambda comm, x: comm.allreduce(x[comm.rank :]),
    "comm.mpi": lambda comm, x: comm.mpi.allreduce(x),
    "some way other than comm": round_the_log,
    "ZeroDivisionError": lambda comm, x: 1 / 0,
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_named(cluster, words):
    verdict = check(cluster, MOMENTS, MISTAKES[words])
    assert verdict.status == "failed" and words in repr(verdict), verdict


def test_targets_of_the_authors_own_and_banned_collectives(cluster):
    def judged(**options):
        return check(cluster, Exercise("moments", moments, vectors, ranks=4, **options), gathers)

    assert judged(rounds=3, bytes=math.inf)
    assert "192 bytes, and 128 will do" in judged(bytes=lambda comm, x: 2 * x.nbytes).summary
    assert "collective: allgather" in judged(allowed=["allreduce"]).summary
    assert "collective: comm.allgather" in judged(allowed=[]).summary


def test_subgroups_run_side_by_side_and_arguments_count_if_nothing_is_returned(cluster):
    def by_axes(comm, x):
        mesh = comm.mesh(a=2, b=2)
        mesh["a"].allreduce(x)
        handle = mesh["b"].sendrecv(
            x, 1 - mesh["b"].rank, out=x.copy(), source=1 - mesh["b"].rank, async_op=True
        )
        x += handle.wait()

    exercise = Exercise("sum", by_axes, vectors, ranks=[4])
    assert check(cluster, exercise, by_axes).costs[0] == (4, 64, 3, 3, 128, 128)
    assert "6 rounds, and 3" in check(cluster, exercise, lambda c, x: c.allreduce(x)).summary
    assert "afterwards, x at [0] is" in check(cluster, exercise, lambda c, x: x + 1).summary


def layers(comm, seed):
    import torch

    torch.manual_seed(seed + comm.rank)
    x = torch.randn(3, 4, device=comm.device, requires_grad=True)
    yield torch.nn.Linear(4, 2, device=comm.device), x


def row_parallel(backward_sums):
    def answer(comm, layer, x):
        import torch

        class Sum(torch.autograd.Function):
            @staticmethod
            def forward(ctx, y):
                return comm.allreduce(y.clone())

            @staticmethod
            def backward(ctx, dy):
                return comm.allreduce(dy.clone()) if backward_sums else dy

        return Sum.apply(layer(x))

    return answer


def judge_gradients(cluster):
    exercise = Exercise("row", row_parallel(False), layers, ranks=2, backward=True)
    assert check(cluster, exercise, row_parallel(False)).costs == ((2, 88, 2, 2, 24, 24),)
    summary = check(cluster, exercise, row_parallel(True)).summary
    assert "the gradient of layer['weight'] is 2 times what it should be" in summary

    def steps(answer, comm, layer, x):
        answer(comm, layer, x).sum().backward()

    exercise = Exercise("row", row_parallel(False), layers, ranks=2, call=steps)
    assert check(cluster, exercise, row_parallel(False))
    assert "gradient of layer['weight']" in check(cluster, exercise, row_parallel(True)).summary


def test_gradients_are_compared(cluster):
    judge_gradients(cluster)


@pytest.mark.gpu
def test_own_exercises_on_gpus(gpu_cluster):
    judge_gradients(gpu_cluster)
    assert "more ranks" in check(gpu_cluster, MOMENTS, moments).summary


def test_the_authors_mistakes_are_raised(cluster):
    for options, words in [
        ({"ranks": [1]}, "from 2 up"),
        ({"bytes": "1 kB"}, "bytes must be"),
        ({"allowed": ["all_gather"]}, "Did you mean 'allgather'"),
    ]:
        with pytest.raises(ValueError, match=words):
            Exercise("x", moments, vectors, **options)
    for exercise, kind, words in [
        (Exercise("x", moments, lambda comm, seed: []), ValueError, "one case or more"),
        (Exercise("x", lambda comm, x: object(), vectors), TypeError, "returns a object"),
        (Exercise("x", lambda comm, x: 1 / 0, vectors), RankError, "ZeroDivisionError"),
        (Exercise("x", moments, vectors, backward=True), ValueError, "no gradient reaches"),
        (Exercise("x", moments, vectors, ranks=8), ValueError, "needs 8 ranks"),
    ]:
        with pytest.raises(kind, match=words):
            check(cluster, exercise, moments)


@pytest.mark.parametrize(
    ("found", "expected", "words"),
    [
        ([np.ones(2), np.ones(2)], np.ones((2, 2)), None),
        (np.array([1, 2]), (1, 2), None),
        ([math.nan, -math.inf, 1.00001], np.array([math.nan, -math.inf, 1]), None),
        (np.array([1, math.nan]), np.ones(2), "x at [1] is nan, not 1"),
        (np.zeros(2), np.full(2, 1e-4), "x at [0] is 0, not 0.0001"),
        (100_001, 100_000, "x is 100001, not 100000"),
        (np.ones((2, 1)), np.ones(2), "x has shape (2, 1), not (2,)"),
        ([1], [1, 2], "x is a list of 1, not a list of 2"),
        ({"a": "b"}, {"a": "c"}, "x['a'] is 'b', not 'c'"),
        (print, 1.0, "x is a builtin_function_or_method, not a number"),
    ],
)
def test_how_two_values_differ(found, expected, words):
    assert difference(plain(found), plain(expected), 1e-4, "x") == words


@pytest.mark.slow
@pytest.mark.parametrize("name", lessons.modules())
def test_a_lessons_reference_passes_its_own_exercise(cluster, name):
    reference = lessons.find(name).reference
    assert name not in NAMES and reference.__name__ in solution(name)
    verdict = check(cluster, name, reference)
    assert verdict, verdict


def test_listing_the_lessons_exercises_loads_no_torch():
    code = "import sys, collab.exercises as e; e.lessons.modules(); exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
