"""Published reasons for error feedback, reproduced with the real reducers."""

import numpy as np
import pytest

from collab.compression import CompressedAllreduce, ExactMean, OneBit, TopK


class ScaledSign:
    """The published experiment's sign, which leaves a zero at zero. One bit cannot."""

    scheme = "allgather"

    def encode(self, x, *, rng):
        return np.sign(x).astype(np.int8), abs(x).mean()

    def decode(self, payload, like):
        signs, scale = payload
        return signs * scale


def held_out_loss(comm, seed, compressor, feedback=True):
    """The least-squares experiment of epfml/error-feedback-SGD. None is no compression."""
    rng = np.random.default_rng(seed)
    labels, rows = rng.choice([-1.0, 1.0], 200), np.zeros((200, 1200))
    rows[:, 0], rows[:, 1:3] = labels, 1
    for i, label in enumerate(labels):
        rows[i, 3 + 5 * i :][: 1 if label > 0 else 5] = 1
    train, test = np.split(rng.permutation(200), 2)
    if compressor is None:
        reducer, rate = ExactMean(comm), 0.5
    else:
        reducer, rate = CompressedAllreduce(comm, compressor, error_feedback=feedback), 10
    weights = np.zeros(1200)
    for _ in range(80):
        weights -= rate * reducer(rows[train].T @ (rows[train] @ weights - labels[train]) / 100)
    return np.mean((rows[test] @ weights - labels[test]) ** 2)


def test_sign_descent_generalises_only_with_feedback(on_ranks):
    def losses(compressor, feedback=True):
        runs = [on_ranks(1, held_out_loss, seed, compressor, feedback) for seed in range(5)]
        return np.ravel(runs)

    assert losses(None).max() < 0.002
    # Its authors report 0.7; a single split of 200 rows scatters widely around that.
    without = losses(ScaledSign(), feedback=False)
    assert without.mean() > 0.7 and without.min() > 0.5
    assert losses(ScaledSign()).max() < 0.01
    assert losses(OneBit("mean"), feedback=False).min() > 0.1
    assert losses(OneBit("mean")).max() < 0.002


def top_one(comm, feedback, steps):
    a = np.array([[-3.0, 2, 2], [2, -3, 2], [2, 2, -3]])
    reducer, x = CompressedAllreduce(comm, TopK(1 / 3), error_feedback=feedback), np.ones(3)
    for _ in range(steps):
        x -= 0.01 * reducer(2 * (a[comm.rank] @ x) * a[comm.rank] + x / 2)
    return x, np.mean((a @ x) ** 2) + x @ x / 4


def test_top_one_diverges_without_feedback(on_ranks):
    x, _ = on_ranks(3, top_one, False, 100)[0]
    np.testing.assert_allclose(x, (1 + 11 * 0.01 / 6) ** 100, rtol=1e-6)
    np.testing.assert_allclose(x, 6.15171187, rtol=1e-6)


@pytest.mark.parametrize("feedback", [True, "ef21"])
def test_top_one_converges_with_feedback(on_ranks, feedback):
    assert on_ranks(3, top_one, feedback, 2000)[0][1] < 1e-10
