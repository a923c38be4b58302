"""Each compressor's own behaviour, a learner's compressor, and the check that measures them."""

import numpy as np
import pytest
from compression_support import GPU, history, inputs, own, run
from numpy.testing import assert_allclose, assert_array_equal

from collab.compression import (
    METHODS,
    QSGD,
    BFloat16,
    CompressedAllreduce,
    ExactMean,
    Float16,
    OneBit,
    PowerSGD,
    RandomK,
    TopK,
    as_reducer,
    check_compressor,
)
from collab.compression.compressor import to_host

__all__ = ["run"]


class Int8:
    """As a learner would write it: no base class, and a bare scalar in the payload."""

    def encode(self, x, *, rng):
        step = abs(x).max() / 127 + 1e-30
        return (x / step).round().astype("int8"), step

    def decode(self, payload, like):
        levels, step = payload
        return levels * step


class BareSigns:
    """Its payload has no floats, and all of its bits can be ones."""

    def encode(self, x, *, rng):
        return (np.packbits(x >= 0),)

    def decode(self, payload, like):
        return np.unpackbits(payload[0])[: like.size] * 2.0 - 1


def round_trip(compressor, x, seed=0):
    return compressor.decode(compressor.encode(x, rng=np.random.default_rng(seed)), x)


@pytest.mark.parametrize(
    ("compressor", "size", "biased"),
    [
        (OneBit(), 125 + 4, True),
        (OneBit(block=64), 125 + 16 * 4, True),
        (Float16(), 2000, True),
        (BFloat16(), 2000, True),
        (TopK(0.05), 50 * 8, True),
        (RandomK(0.05), 50 * 4 + 4, True),
        (RandomK(0.05, unbiased=True), 50 * 4 + 4, False),
        (QSGD(2, block=4), 250 + 250 * 4, False),
        (QSGD(4), 500 + 8 * 4, False),
        (QSGD(8, block=5000), 1000 + 4, False),
        (TopK(1), 8000, False),
        (Int8(), 1004, True),
    ],
)
def test_true_bytes_and_bias(compressor, size, biased):
    x = np.random.default_rng(0).standard_normal((25, 40), np.float32)
    report = check_compressor(compressor, x)
    assert (report.bytes, report.biased) == (size, biased)
    miss = np.linalg.norm(round_trip(compressor, x) - x) / np.linalg.norm(x)
    assert_allclose(report.error, miss, rtol=0.25 if report.random else 1e-5)


def test_the_check_agrees_with_theory_and_shows_it():
    assert_allclose(check_compressor(OneBit("mean")).error, np.sqrt(1 - 2 / np.pi), rtol=0.02)
    report = check_compressor(RandomK(0.1))
    assert_allclose([report.error, report.bias], [np.sqrt(0.9), 0.9], rtol=0.01)
    assert "4,004 bytes" in repr(report) and "4,004 bytes" in report._repr_html_()
    assert "can diverge" in repr(check_compressor(RandomK(0.1, unbiased=True)))
    assert not any(check_compressor(QSGD(), np.float32([1, 3]), seed=s).biased for s in range(5))


def test_the_check_finds_a_small_bias_under_noise_and_a_division_by_zero():
    class Shrunk(QSGD):
        def decode(self, payload, like):
            return 0.95 * super().decode(payload, like)

    class Unguarded(Float16):
        def encode(self, x, *, rng):
            return (x / abs(x).max(),)

    report = check_compressor(Shrunk())
    assert report.biased and report.bias == pytest.approx(0.05, rel=0.1)
    assert "division by zero" in repr(check_compressor(Unguarded()))


def test_values():
    x = np.float32([1, -5, 0.5, 3, 1e6, 1 + 2**-8, 1 + 3 * 2**-8, 0])
    assert round_trip(TopK(3 / 8), x).tolist() == [0, -5, 0, 3, 1e6, 0, 0, 0]
    assert round_trip(Float16(), x).tolist() == [*x[:4], 65504, *x[5:]]
    assert round_trip(BFloat16(), x).tolist() == [*x[:4], 999424, 1, 1 + 2**-6, 0]
    kept = round_trip(RandomK(0.5), x + 9)
    assert np.count_nonzero(kept) == 4
    assert_array_equal(kept[kept != 0], (x + 9)[kept != 0])
    assert_allclose(round_trip(QSGD(), np.float32([2, -3, 6])), [2, -3, 6], rtol=1e-6)


@pytest.mark.parametrize("compressor", [OneBit(), Float16(), TopK(), RandomK(), QSGD()], ids=repr)
def test_a_compressor_used_alone_takes_empty_arrays_and_explains_other_kinds(compressor):
    assert round_trip(compressor, np.zeros((0, 3), np.float32)).shape == (0, 3)
    with pytest.raises(TypeError, match="NumPy and CuPy arrays, not on a list"):
        round_trip(compressor, [1.0])


def sent_by(comm, name):
    reducer, before = as_reducer(comm, name), comm.bytes_sent
    reducer(own(comm, (4096,)))
    return comm.bytes_sent - before


@pytest.mark.parametrize("ranks", [2, GPU])
def test_every_named_method_sends_its_packed_bytes(run, ranks):
    assert {name: run(ranks, sent_by, name)[0] for name in METHODS} == {
        "fp32": 4 * 4096,
        "1bit": 4096 // 8 + 8,
        "1bit-no-ef": 4096 // 8 + 8,
        "fp16": 2 * 4096,
        "bf16": 2 * 4096,
        "int8": 4096 + 16 * 4,
        "fp8": 4096 + 16 * 4,
        "topk": 41 * 8,
        "randk": 410 * 4 + 4,
        "qsgd": 4096 // 2 + 32 * 4,
        "powersgd": 2 * 64 * 4 * 4,
    }


def learners(comm, scheme):
    exact, misses = inputs(comm, (3, 7)).mean(axis=0), {}
    for mode in ("off", "worker", "server", "both", "ef21"):
        reducer = CompressedAllreduce(comm, Int8(), error_feedback=mode, scheme=scheme)
        outputs = history(comm, reducer, (3, 7), [0] * 10)[:-2]
        result = outputs[-1] if mode == "ef21" else np.mean(outputs, axis=0)
        misses[mode] = np.linalg.norm(result - exact) / np.linalg.norm(exact)
    return misses


@pytest.mark.parametrize("scheme", ["two-stage", "allgather"])
@pytest.mark.parametrize("ranks", [4, GPU])
def test_a_learners_compressor_works_in_every_scheme_and_mode(run, ranks, scheme):
    misses = run(ranks, learners, scheme)[0]
    assert 1e-3 < misses["off"] < 2e-2 and max(misses.values()) < 2e-2
    assert misses["both"] < misses["off"] / 4
    assert misses["ef21"] < 1e-6


def without_floats(comm):
    reducer = CompressedAllreduce(comm, BareSigns())
    assert (reducer(np.ones(32, np.float32)) == 1).all()
    assert np.isnan(reducer(np.full(32, np.nan if comm.rank else 1, np.float32))).all()


def test_a_payload_without_floats_still_reports_nan(on_ranks):
    on_ranks(2, without_floats)


def random_choices(comm, seed):
    reducer = CompressedAllreduce(comm, RandomK(0.1), error_feedback=False, seed=seed)
    return [np.flatnonzero(reducer(np.ones(100, np.float32))).tolist() for _ in range(2)]


def test_random_choices_differ_by_rank_call_and_seed(on_ranks):
    first, second = on_ranks(2, random_choices, 0)[0]
    assert len(first) > 10 and first != second
    assert first != on_ranks(2, random_choices, 1)[0][0]


def faulty(encode=None, decode=None):
    methods = {
        "encode": encode or (lambda self, x, *, rng: (x.copy(),)),
        "decode": decode or (lambda self, payload, like: like),
    }
    return type("Mine", (), methods)()


FAULTS = {
    "depends on the values": faulty(lambda self, x, *, rng: (x[abs(x) > 1],)),
    "modifies its input": faulty(lambda self, x, *, rng: (np.sign(x, out=x),)),
    "x = x.copy": faulty(lambda self, x, *, rng: (np.clip(x, -50, 50, out=x),)),
    "tuple of arrays, not ndarray": faulty(lambda self, x, *, rng: x),
    "item 1 from Mine.encode is a tuple": faulty(lambda self, x, *, rng: (x, x.shape)),
    r"def encode\(self, x, \*, rng\)": faulty(lambda self, x: (x,)),
    r"like.shape.*float32 with shape \(2,\)": faulty(decode=lambda self, p, like: p[0][:2]),
    "returned None": faulty(decode=lambda self, p, like: None),
    "two answers": faulty(decode=lambda self, p, like: np.random.default_rng().random(like.size)),
}


def with_faults(comm):
    for message, compressor in FAULTS.items():
        x = np.arange(100, dtype=np.float32)
        with pytest.raises((TypeError, ValueError), match=message):
            CompressedAllreduce(comm, compressor)(x)
        assert x.tolist() == list(range(100))


def test_a_faulty_compressor_is_explained_by_the_reducer_and_by_the_check(on_ranks):
    on_ranks(1, with_faults)
    for message, compressor in FAULTS.items():
        with pytest.raises((TypeError, ValueError), match=message):
            check_compressor(compressor)


def low_rank(comm):
    """A bucket of a rank-2 matrix, a bias, an empty tensor and a rank-2 convolution kernel."""
    shapes, rng = [(20, 30), (20,), (0, 4), (10, 3, 3, 3)], np.random.default_rng(0)
    matrices = [rng.normal(size=(m, 2)) @ rng.normal(size=(2, n)) for m, n in ((20, 30), (10, 27))]
    mean = np.concatenate([matrices[0].ravel(), rng.normal(size=20), matrices[1].ravel()])
    mean[:60] = 0  # dead units
    noise = inputs(comm, mean.shape)
    reducer = as_reducer(comm, lambda comm: PowerSGD(comm, 2, error_feedback=False), shapes=shapes)
    reducer(comm.xp.zeros(mean.size, np.float32))  # must not leave it stuck
    before = comm.bytes_sent
    y = reducer(comm.xp.array(mean + noise[comm.rank] - noise.mean(axis=0), np.float32))
    assert_allclose(to_host(y), mean, atol=1e-4)
    return comm.bytes_sent - before


@pytest.mark.parametrize("ranks", [2, GPU])
def test_powersgd_recovers_a_low_rank_mean_of_each_matrix(run, ranks):
    assert run(ranks, low_rank) == [4 * (2 * (20 + 30) + 20 + 2 * (10 + 27))] * 2


def specs(comm):
    assert type(as_reducer(comm, None)) is type(as_reducer(comm, ExactMean)) is ExactMean
    assert as_reducer(comm, TopK(0.1)).scheme == "allgather"
    assert as_reducer(comm, "1bit-no-ef").error_feedback == "off"
    with pytest.raises(ValueError, match=r"no method '1-bit'.*powersgd.*Did you mean '1bit'"):
        as_reducer(comm, "1-bit")
    for spec, message in ((3, "not 3"), (ExactMean(comm), "already"), (repr, "not a reducer")):
        with pytest.raises(TypeError, match=message):
            as_reducer(comm, spec)
    with pytest.raises(ValueError, match="add up to 6 elements, but the array has 7"):
        PowerSGD(comm, shapes=[(2, 3)])(np.ones(7, np.float32))


def test_as_reducer(on_ranks):
    on_ranks(1, specs)


@pytest.mark.parametrize(
    ("make", "message"),
    [(lambda: TopK(10), "share"), (lambda: RandomK(0), "share"), (lambda: QSGD(3), "2, 4 or 8")],
)
def test_bad_settings(make, message):
    with pytest.raises(ValueError, match=message):
        make()
