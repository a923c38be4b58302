"""The laws that every compressed reducer obeys, whatever its compressor."""

import io
import warnings
from functools import partial

import numpy as np
import pytest
from compression_support import GPU, errors, history, inputs, own, run, same_bits
from numpy.testing import assert_allclose

from collab import CollectiveError, MismatchError
from collab.compression import (
    QSGD,
    BFloat16,
    CompressedAllreduce,
    ExactMean,
    Float16,
    OneBit,
    PowerSGD,
    RandomK,
    TopK,
)
from collab.compression.compressor import to_host

__all__ = ["run"]


def compressed(compressor, **options):
    return partial(CompressedAllreduce, compressor=compressor, **options)


CLASSIC = {
    "1bit": compressed(OneBit()),
    "1bit-plain": compressed(OneBit("mean"), fused=False),
    "1bit-blocks": compressed(OneBit(block=16)),
    "1bit-allgather": compressed(OneBit(), scheme="allgather"),
    "fp16": compressed(Float16()),
    "bf16": compressed(BFloat16()),
    "topk": compressed(TopK(0.2)),
    "topk-two-stage": compressed(TopK(0.2), scheme="two-stage"),
    "randk": compressed(RandomK(0.2)),
    "qsgd": compressed(QSGD(block=16)),
    "powersgd": partial(PowerSGD, rank=2),
}
ALL = CLASSIC | {"ef21": compressed(OneBit("mean"), error_feedback="ef21")}


def each(factories):
    return pytest.mark.parametrize("make", factories.values(), ids=factories)


def random_runs(comm, make):
    choices, runs = np.random.default_rng(comm.size), []
    for _ in range(4):
        shape = tuple(choices.integers(1, 14, size=choices.integers(4)).tolist())
        calls = choices.integers(1000, size=choices.integers(1, 7))
        owed = sum(inputs(comm, shape, call).mean(axis=0, dtype=np.float64) for call in calls)
        runs.append((owed, history(comm, make(comm), shape, calls)))
    return runs


@each(CLASSIC)
@pytest.mark.parametrize("ranks", [1, 3, 4, GPU])
def test_conservation(run, ranks, make):
    """The outputs plus what is still carried add up to the means of the inputs."""
    for runs in zip(*run(ranks, random_runs, make), strict=True):
        owed, (*outputs, _, _) = runs[0]
        assert all(same_bits(outputs, other[:-2]) for _, other in runs)
        worker = np.mean([other[-2] for _, other in runs], axis=0)
        server = np.concatenate([other[-1] for _, other in runs]).reshape(owed.shape)
        assert_allclose(np.sum(outputs, axis=0) + worker + server, owed, rtol=0, atol=5e-5)


def poisoned(comm, make):
    shape = (11, 12)
    expected = history(comm, make(comm), shape, [0])
    for bad, dtype in ((np.inf, "float32"), (np.nan, "float32"), (-np.inf, "float16")):
        reducer = make(comm)
        reducer(own(comm, shape))
        before = reducer.state_dict()["arrays"]
        x = own(comm, shape, 1).astype(dtype)
        if comm.rank == comm.size - 1:
            x[-1, -1] = bad
        with warnings.catch_warnings(action="error"):
            assert np.isnan(to_host(reducer(x.T.copy().T if np.isnan(bad) else x))).all()
        assert not reducer.last_call_finite
        assert same_bits(errors(reducer), expected[1:])
        assert reducer.state_dict()["arrays"] == before
        assert np.isfinite(to_host(reducer(own(comm, shape, 2)))).all()
        assert reducer.last_call_finite


@each(ALL)
@pytest.mark.parametrize("ranks", [3, GPU])
def test_a_non_finite_input_gives_nan_everywhere_and_harms_no_state(run, ranks, make):
    run(ranks, poisoned, make)


def degenerate(comm, make):
    empty, before = comm.xp.zeros((0, 3), np.float32), comm.bytes_sent
    reducer = make(comm)
    assert reducer(empty) is empty
    assert comm.bytes_sent == before
    assert reducer.error_norms() == (0, 0) and reducer.worker_error.shape == (0, 3)
    reducer = make(comm)
    assert not reducer(comm.xp.zeros((20, 20), np.float32)).any()
    assert reducer.error_norms() == (0, 0)


@each(ALL)
@pytest.mark.parametrize("ranks", [3, GPU])
def test_empty_and_all_zero_inputs(run, ranks, make):
    run(ranks, degenerate, make)


def resumed(comm, make):
    shape, reducer = (11, 12), make(comm, seed=5)
    start = history(comm, reducer, shape, range(3))
    state = reducer.state_dict()
    straight = history(comm, reducer, shape, range(3, 6))
    fresh = make(comm)
    fresh.load_state_dict(state)
    assert same_bits(history(comm, fresh, shape, range(3, 6)), straight)
    fresh.reset()
    assert same_bits(history(comm, fresh, shape, range(3)), start)
    return state


@each(ALL)
@pytest.mark.parametrize("ranks", [3, GPU])
def test_resuming_and_resetting_repeat_every_bit(run, ranks, make):
    import torch

    state = run(ranks, resumed, make)[0]
    file = io.BytesIO()
    torch.save(state, file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == state


def foreign_states(comm, state):
    reducer = CompressedAllreduce(comm, OneBit(), fused=False)
    history(comm, reducer, (11, 12), [0])
    mine = reducer.state_dict()
    for change, message in (
        ({"version": 2}, "format version 2"),
        ({"rank": 1 - comm.rank}, "its own state_dict"),
        ({"reducer": "PowerSGD()"}, "saved by PowerSGD"),
        ({"shape": [5]}, "132 elements, not 5"),
    ):
        with pytest.raises(ValueError, match=message):
            reducer.load_state_dict(mine | change)
    assert reducer.state_dict() == mine
    with pytest.warns(UserWarning, match="saved with 3 ranks and there are now 2"):
        reducer.load_state_dict(state)
    assert reducer.error_norms() == (0, 0)


def test_foreign_states_are_refused_or_reset(on_ranks):
    on_ranks(2, foreign_states, on_ranks(3, resumed, CLASSIC["1bit"])[0])


def rebuilt(comm, make):
    """One buffer becomes two, as when DDP rebuilds its buckets."""
    whole, parts = make(comm), [make(comm), make(comm)]
    assert whole.residual() is None
    total = sum(to_host(whole(own(comm, (200,), call))) for call in range(2))
    x, owed = own(comm, (200,), 2), whole.residual()
    for part, piece in zip(parts, (slice(70), slice(70, None)), strict=True):
        part.set_residual(owed[piece])
        part(x[piece])
    left = np.concatenate([to_host(part.residual()) for part in parts])
    expected = sum(inputs(comm, (200,), call).mean(axis=0) for call in range(3))
    assert_allclose(total + to_host(x) + comm.allreduce(left, op="mean"), expected, atol=5e-5)


@each(CLASSIC)
@pytest.mark.parametrize("ranks", [3, GPU])
def test_a_residual_can_be_cut_up_without_losing_anything(run, ranks, make):
    run(ranks, rebuilt, make)


def feedback_modes(comm, compressor):
    kept = {}
    for mode in (False, "worker", "server", True):
        reducer = CompressedAllreduce(comm, compressor, error_feedback=mode, scheme="two-stage")
        first, second, *_ = history(comm, reducer, (64,), [0, 0])
        kept[mode] = (*(norm > 0 for norm in reducer.error_norms()), same_bits([first], [second]))
    return kept


@pytest.mark.parametrize("compressor", [OneBit(), TopK(0.25)], ids=repr)
def test_each_mode_keeps_only_its_own_errors(on_ranks, compressor):
    assert on_ranks(2, feedback_modes, compressor)[0] == {
        False: (False, False, True),
        "worker": (True, False, False),
        "server": (False, True, False),
        True: (True, True, False),
    }


def disagreeing(comm, case):
    odd = comm.rank == 1
    shape = {"length": (14 + odd,), "shape": (3, 5) if odd else (5, 3), "empty": (15 * odd,)}
    onebit = OneBit("mean" if odd and case == "settings" else "rms")
    x = np.ones(shape.get(case, 15), "float16" if odd and case == "dtype" else "float32")
    CompressedAllreduce(comm, onebit)(x)


@pytest.mark.parametrize("case", ["length", "shape", "empty", "dtype", "settings"])
def test_ranks_that_disagree_are_told_even_if_their_messages_are_alike(cluster, case):
    with pytest.raises(Exception, match="MismatchError") as caught:
        cluster.run(disagreeing, case)
    assert isinstance(caught.value.cause, MismatchError)


def abandoned(comm, make):
    """Rank 1 takes part in a call's first collective, and is elsewhere for its second."""
    reducer = make(comm)
    reducer(own(comm, (20, 20)))
    before = reducer.state_dict()
    calls = []

    class Stray:
        def __getattr__(self, name):
            if name in ("alltoall", "allgather", "allreduce"):
                calls.append(name)
                if len(calls) == 2 and comm.rank == 1:
                    comm.barrier()
            return getattr(comm, name)

    reducer = make(Stray())
    reducer.load_state_dict(before)
    with pytest.raises(CollectiveError):
        reducer(own(comm, (20, 20), 1))
    assert reducer.state_dict() == before


@each({name: ALL[name] for name in ("1bit", "1bit-plain", "qsgd", "ef21", "powersgd")})
def test_a_call_that_fails_half_way_commits_nothing(cluster, make):
    cluster.run(abandoned, make)


def misuse(comm):
    reducer = CompressedAllreduce(comm, OneBit())
    assert reducer.worker_error is None and reducer.codec_seconds == 0
    with pytest.raises(TypeError, match="floating-point arrays can be compressed, not int64"):
        reducer(np.arange(4))
    before = history(comm, reducer, (3, 5), [0])[1:]
    with pytest.raises(ValueError, match=r"shape \(3, 5\), but was given shape \(15,\)"):
        reducer(np.ones(15, np.float32))
    with pytest.raises(ValueError, match="read-only"):
        reducer.worker_error[0] = 1
    assert same_bits(errors(reducer), before) and reducer.codec_seconds > 0
    for options, message in (({"scheme": "ring"}, "allgather"), ({"error_feedback": "x"}, "ef21")):
        with pytest.raises(ValueError, match=message):
            CompressedAllreduce(comm, OneBit(), **options)
    with pytest.raises(TypeError, match=r"pass an instance of it, as in OneBit\("):
        CompressedAllreduce(comm, OneBit)


def test_misuse_is_explained(on_ranks):
    on_ranks(1, misuse)


def exact(comm):
    reducer = ExactMean(comm)
    reducer.load_state_dict(reducer.state_dict())
    x = own(comm, (3, 5))
    assert reducer(x) is x and reducer.last_call_finite
    assert_allclose(to_host(x), inputs(comm, (3, 5)).mean(axis=0), atol=1e-6)
    reducer(comm.xp.full(2, np.inf if comm.rank else 1, np.float32))
    assert not reducer.last_call_finite


@pytest.mark.parametrize("ranks", [3, GPU])
def test_exact_mean(run, ranks):
    run(ranks, exact)
