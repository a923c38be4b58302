"""The block-scaled 8-bit compressors."""

import numpy as np
import pytest
import torch
from compression_support import GPU, inputs, own, run
from numpy.testing import assert_allclose, assert_array_equal

from collab.compression import CompressedAllreduce, Float8, Int8, check_compressor
from collab.compression.compressor import to_host

__all__ = ["run"]
each_kind = pytest.mark.parametrize("kind", [Int8, Float8])


def round_trip(compressor, x):
    return compressor.decode(compressor.encode(x), x)


def test_float8_rounds_to_the_same_bytes_as_torch():
    levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
    halfway = (levels[1:] + levels[:-1]) / 2
    spread = 448 * 2 ** np.random.default_rng(0).uniform(-22, 0, 5000)
    x = np.concatenate([levels, halfway, spread, -levels, -halfway], dtype=np.float32)
    codes, peaks = Float8(block=x.size).encode(x)
    expected = (torch.from_numpy(x / 448) * 448).to(torch.float8_e4m3fn)
    assert peaks.tolist() == [448]
    assert_array_equal(codes, expected.view(torch.uint8))
    assert_allclose(round_trip(Float8(block=x.size), x), expected.float(), rtol=1e-6)


def test_the_errors_are_within_their_bounds():
    x = np.random.default_rng(0).standard_normal((40, 64), np.float32) ** 3
    peaks = abs(x).max(axis=1, keepdims=True)
    assert (abs(round_trip(Int8(64), x) - x) <= 1.0001 * peaks / 254).all()
    assert (abs(round_trip(Float8(64), x) - x) <= np.maximum(abs(x), peaks / 28672) / 16).all()


@each_kind
def test_an_outlier_spoils_only_its_own_block(kind):
    x = np.float32([1e9, 1, 2, 3, 1, 2, 3])
    assert_allclose(round_trip(kind(block=4), x), [1e9, 0, 0, 0, 1, 2, 3], rtol=0.05)


@each_kind
def test_zeros_and_both_ends_of_float32_come_back(kind):
    most = np.finfo(np.float32).max
    x = np.float32([0, 0, most, -most, 1e-45, 0, 0])
    with np.errstate(divide="raise", invalid="raise", over="raise"):
        assert_array_equal(round_trip(kind(block=2), x), x)
    assert round_trip(kind(), np.zeros((0, 3), np.float32)).shape == (0, 3)


@each_kind
def test_bytes_and_bad_blocks(kind):
    assert check_compressor(kind(block=64), np.arange(1000.0)).bytes == 1000 + 16 * 4
    assert check_compressor(kind(block=10**12)).bytes == 10_000 + 4
    for block in (0, 2.5, None):
        with pytest.raises(ValueError, match="block must be a whole number"):
            kind(block=block)


def miss(comm, kind):
    mean = CompressedAllreduce(comm, kind(block=16), error_feedback=False)(own(comm, (7, 19)))
    exact = inputs(comm, (7, 19)).mean(axis=0)
    return np.linalg.norm(to_host(mean) - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("ranks", [3, GPU])
def test_the_mean_of_ranks_with_unlike_scales(run, ranks):
    assert 0 < max(run(ranks, miss, Int8)) < 0.01 < max(run(ranks, miss, Float8)) < 0.05
