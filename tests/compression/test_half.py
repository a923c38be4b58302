"""The fused float16 and bfloat16 means give the bits of the plain ones."""

import numpy as np
import pytest
from compression_support import own
from numpy.testing import assert_array_equal

from collab.compression import BFloat16, CompressedAllreduce, Float16

each_type = pytest.mark.parametrize("compressor", [Float16(), BFloat16()], ids=repr)


def both(comm, compressor):
    return [
        CompressedAllreduce(comm, compressor, error_feedback=False, fused=fused)
        for fused in (True, False)
    ]


def assert_same(comm, reducers, x):
    seen = []
    for reducer in reducers:
        before, mean = comm.bytes_sent, reducer(x.copy(order="K"))
        seen.append((mean.tobytes(), comm.bytes_sent - before, reducer.last_call_finite))
    assert seen[0] == seen[1]
    return mean


def shapes_and_bad_values(comm, compressor):
    for shape in [(1,), (7,), (8 * comm.size + 1,), (3, 701)]:
        reducers = both(comm, compressor)
        for call, bad in enumerate((None, np.inf, None, np.nan, None)):
            x = own(comm, shape, call) * np.float32(10.0 ** (2 * call - 4))
            if bad and comm.rank == comm.size - 1:
                x.flat[-1] = bad
            for kind in (x, np.asfortranarray(x), x.astype(np.float64)):
                assert np.isnan(assert_same(comm, reducers, kind)).all() == bool(bad)
        for reducer in reducers:  # owed once, though there is no feedback
            reducer.set_residual(np.ones(shape, np.float32))
        assert_array_equal(assert_same(comm, reducers, np.zeros(shape, np.float32)), 1)
        assert_array_equal(assert_same(comm, reducers, np.zeros(shape, np.float32)), 0)


@each_type
@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_any_shape_and_calls_after_a_non_finite_one(on_ranks, ranks, compressor):
    on_ranks(ranks, shapes_and_bad_values, compressor)


def roundings(comm, compressor):
    # Every float16 and bfloat16, every tie between two of them, and the neighbours of both.
    bits = (np.arange(2**20, dtype=np.uint32)[:, None] << 12) + np.uint32([0, 1, 0xFFF])
    x = np.tile(bits.view(np.float32).ravel(), 3)  # long enough to be written past the cache
    assert np.isfinite(assert_same(comm, both(comm, compressor), x[abs(x) < 3.38e38])).all()
    assert_same(comm, both(comm, compressor), np.float32([1, 3.4e38]))  # bfloat16 rounds to inf


@each_type
def test_every_rounding(on_ranks, compressor):
    on_ranks(1, roundings, compressor)


def sixteen_bit_input(comm, compressor):
    import torch

    for dtype in (torch.float16, torch.bfloat16):
        x = torch.tensor(own(comm, (999,))).to(dtype)
        fused, plain = (reducer(x.clone()) for reducer in both(comm, compressor))
        assert torch.equal(fused, plain)
        assert both(comm, compressor)[0](x / comm.rank).isnan().all()


@each_type
def test_16_bit_input(on_ranks, compressor):
    on_ranks(2, sixteen_bit_input, compressor)
