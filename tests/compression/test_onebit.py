"""The 1-bit allreduce: plain and fused, on the CPU and on a GPU."""

import inspect
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from compression_support import GPU, errors, history, inputs, own, run, same_bits
from numpy.testing import assert_allclose, assert_array_equal

from collab.communication.dtypes import from_float32, to_float32
from collab.compression import CompressedAllreduce, OneBit, onebit_allreduce
from collab.compression.compressor import to_host

__all__ = ["run"]
BOTH = pytest.mark.parametrize("fused", [True, False], ids=["fused", "plain"])


def replay(comm, calls, **options):
    reducer = CompressedAllreduce(comm, OneBit(), **options)
    calls = np.asarray(calls, np.float32)
    outputs = [to_host(reducer(comm.xp.array(call[comm.rank]))) for call in calls]
    return outputs, *errors(reducer)


@BOTH
@pytest.mark.parametrize("ranks", [2, 4, GPU])
def test_matches_deepspeed(run, ranks, fused):
    figures = json.loads(Path(__file__).with_name("deepspeed_allreduce.json").read_text())
    expected = figures["ranks"]["2" if ranks == "gpu" else str(ranks)]
    for rank, (outputs, worker, server) in enumerate(
        run(ranks, replay, expected["inputs"], fused=fused)
    ):
        assert_allclose(outputs, expected["outputs"], rtol=0, atol=1e-5)
        assert_allclose(worker, expected["worker_error"][rank], rtol=0, atol=1e-5)
        assert_allclose(server, expected["server_error"][rank], rtol=0, atol=1e-5)


@BOTH
@pytest.mark.parametrize("ranks", [2, GPU])
def test_worked_example(run, ranks, fused):
    x = [[1, -1, 1, -1, 0, 1, -1, 1, 3, -3, 1, 1, -1, -1, 2, 0], [2, 2, -2, -2] * 4]
    signs, scale = OneBit().encode(np.float32(x[0]))
    assert signs.tolist() == [173, 179]
    assert_allclose(scale, 1.43614, atol=1e-5)
    (y,), _, _ = run(ranks, replay, [x], fused=fused)[0]
    assert_allclose(y, np.repeat([1.36918, 0.66221], 8) * np.tile([1, 1, -1, -1], 4), atol=1e-5)


def test_scale_rules_and_blocks():
    x = np.float32([3, -4] * 4 + [-1, 7])
    assert_allclose(OneBit("rms").encode(x)[1], [np.sqrt(15)])
    assert_allclose(OneBit("mean").encode(x)[1], [3.6])
    blocks = OneBit("mean", block=8)
    assert blocks.decode(blocks.encode(x), x).tolist() == [3.5, -3.5] * 4 + [-4, 4]


def compare_with_plain(comm):
    shapes = [(), (1,), (7,), (3, 5), (8 * comm.size,), (8 * comm.size + 1,), (2, 3, 701)]
    onebits = [OneBit(), OneBit("mean"), OneBit(block=8), OneBit("mean", 48), OneBit(block=4096)]
    cases = [(shape, onebit, True) for shape in shapes for onebit in onebits]
    cases += [
        ((99,), onebit, mode) for onebit in onebits[::2] for mode in (False, "worker", "server")
    ]
    everything = []
    for shape, onebit, mode in cases:
        fused, plain = (
            CompressedAllreduce(comm, onebit, error_feedback=mode, fused=fused)
            for fused in (True, False)
        )
        got, expected = (history(comm, reducer, shape, range(3)) for reducer in (fused, plain))
        for left, right in zip(got, expected, strict=True):
            assert left.shape == right.shape
            assert_allclose(left, right, rtol=0, atol=1e-5, err_msg=f"{shape} {fused}")
        assert_allclose(fused.error_norms(), [np.linalg.norm(e) for e in got[-2:]], rtol=1e-5)
        everything += got[:-2]
    return everything


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, GPU])
def test_fused_equals_plain_and_all_ranks_get_the_same_bits(run, ranks):
    first, *others = run(ranks, compare_with_plain)
    assert all(same_bits(first, other) for other in others)


def long_vector(comm, size):
    results = []
    for fused, offset in ((True, 0), (True, 1), (False, 0)):
        reducer = CompressedAllreduce(comm, OneBit(), fused=fused)
        guarded = comm.xp.full(size + 16, 7, np.float32)
        x = guarded[8 + offset :][:size]
        for call in range(2):
            x[...] = own(comm, (size,), call)
            reducer(x)
        assert (guarded[: 8 + offset] == 7).all() and (guarded[8 + offset + size :] == 7).all()
        results.append([to_host(x), *errors(reducer)])
    assert same_bits(results[0], results[1])
    for got, expected in zip(results[0], results[2], strict=True):
        assert_allclose(got, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("ranks", [1, GPU])
def test_long_and_unaligned_vectors_repeat_exactly(run, ranks):
    # Long enough for the CPU to write past its cache, and for GPU threads to loop.
    run(ranks, long_vector, 2**23 + 2**20 + 5)


def on_both_devices(comm):
    device, host = (CompressedAllreduce(comm, OneBit()) for _ in range(2))
    moved = CompressedAllreduce(comm, OneBit())
    for call in range(4):
        x = own(comm, (100_003,), call)
        expected = host(x.get())
        assert_allclose(to_host(moved(x.get() if call % 2 else x.copy())), expected, atol=1e-5)
        assert_allclose(device(x).get(), expected, atol=1e-5)


@pytest.mark.gpu
def test_cuda_equals_numba_and_state_follows_the_input(gpu_cluster):
    gpu_cluster.run(on_both_devices)


def on_side_streams(comm):
    import torch

    reducer, oracle = (CompressedAllreduce(comm, OneBit()) for _ in range(2))
    for call in range(3):
        values = inputs(comm, (100_003,), call)[comm.rank]
        source, x = (
            torch.tensor(values, device=comm.device),
            torch.zeros(values.shape).to(comm.device),
        )
        torch.cuda.synchronize(comm.device)
        with torch.cuda.stream(torch.cuda.Stream(comm.device)):
            torch.cuda._sleep(50_000_000)
            got = reducer(x.copy_(source)).cpu()
        assert_allclose(got, oracle(values), atol=1e-5)
    assert reducer.codec_seconds > 0


@pytest.mark.gpu(needs="torch's streams")
def test_kernels_run_on_the_callers_stream(gpu_cluster):
    gpu_cluster.run(on_side_streams)


def traffic(comm, size, fused, block):
    reducer = CompressedAllreduce(comm, OneBit(block=block), fused=fused)
    comm.log.clear()
    comm.log.start()
    before = comm.bytes_sent
    try:
        reducer(own(comm, (size,)))
        return comm.bytes_sent - before, [
            event.label if event.op == "span" else event.op for event in comm.log.events
        ]
    finally:
        comm.log.stop()
        comm.log.clear()


@BOTH
@pytest.mark.parametrize(("block", "scales"), [(None, 1), (64, 6)])
def test_bytes_and_rounds(on_ranks, fused, block, scales):
    for sent, ops in on_ranks(3, traffic, 1000, fused, block):
        assert sent == 2 * (3 - 1) * (336 // 8 + 4 * scales)
        assert ops == ["encode", "alltoall", "server", "allgather", "decode"] + ["store"] * (
            not fused
        )


@BOTH
def test_padding_stays_out_of_scales_and_errors(on_ranks, fused):
    results = on_ranks(4, replay, np.ones((3, 4, 1)), fused=fused)
    for rank, (outputs, worker, server) in enumerate(results):
        assert_array_equal(outputs, [[1]] * 3)
        assert worker.tolist() == [0]
        assert server.tolist() == ([0] if rank == 0 else [])


@BOTH
@pytest.mark.parametrize("ranks", [2, GPU])
def test_zeros_and_extremes(run, ranks, fused):
    pattern = np.float32([1, -1] * 10)
    for size in (0, 1e-30, 1e30, 3e38):  # their squares are beyond float32
        (y,), worker, _ = run(ranks, replay, [[size * pattern] * 2], fused=fused)[0]
        assert_allclose(y, size * pattern, rtol=1e-6)
        assert not worker.any()
    x = np.float32([-0.0, 0.0, 2, -2] * 4)
    (y,), worker, _ = run(ranks, replay, [[x, x]], fused=fused)[0]
    assert np.sign(y).tolist() == [1, 1, 1, -1] * 4
    assert_allclose(y + worker, x, atol=1e-6)


def layouts(xp, values):
    """The same values in C order, Fortran order, reversed and with gaps."""
    spaced = xp.zeros((len(values), 2 * values.shape[1]), values.dtype)[:, ::2]
    spaced[...] = values
    return values.copy(), xp.asfortranarray(values), values[::-1].copy()[::-1], spaced


def other_types(comm, fused):
    for dtype in ("float32", "float16", "float64"):
        for size in (1, 1e-6, 5e3):  # float16's subnormal and largest numbers too
            oracle = CompressedAllreduce(comm, OneBit(), fused=False)
            reducers = [CompressedAllreduce(comm, OneBit(), fused=fused) for _ in range(4)]
            for call in range(2):
                values = (own(comm, (9, 13), call) * size).astype(dtype)
                expected = oracle(values.astype(np.float32)).astype(dtype)
                for reducer, x in zip(reducers, layouts(comm.xp, values), strict=True):
                    assert reducer(x) is x
                    assert_allclose(to_host(x), to_host(expected), rtol=1e-6)
                    assert same_bits(errors(reducer), errors(oracle))


@BOTH
@pytest.mark.parametrize("ranks", [2, GPU])
def test_every_dtype_and_layout_is_overwritten_and_has_float32_state(run, ranks, fused):
    run(ranks, other_types, fused)


def torch_tensors(comm, fused):
    import torch

    for dtype in (torch.float32, torch.bfloat16):
        for transposed in (False, True):
            reducer, oracle = (CompressedAllreduce(comm, OneBit(), fused=f) for f in (fused, False))
            for call in range(3):
                values = inputs(comm, (9, 13), call)[comm.rank]
                values[0, 0] = np.inf if call == 1 else 1
                x = torch.tensor(values).to(comm.device, dtype)
                x = x.T.contiguous().T if transposed else x
                expected = oracle(x.float().cpu().numpy().copy())
                if dtype == torch.bfloat16:
                    expected = to_float32(from_float32(expected, "bfloat16"), "bfloat16")
                version = x._version
                assert reducer(x) is x
                assert x._version > version
                assert_allclose(x.float().cpu(), expected, rtol=1e-6)


@BOTH
@pytest.mark.parametrize("ranks", [2, GPU])
def test_torch_tensors_and_bfloat16(run, ranks, fused):
    run(ranks, torch_tensors, fused)


def every_float16(comm):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = np.repeat(values[np.isfinite(values)], 8)
    reducer = CompressedAllreduce(comm, OneBit(block=8))
    assert_array_equal(to_host(reducer(comm.xp.array(x))), x)
    reducer.set_residual(comm.xp.full(x.size, 1e5, np.float32))
    assert (reducer(comm.xp.zeros(x.size, np.float16)) == 65504).all()


@pytest.mark.parametrize("ranks", [1, GPU])
def test_every_float16_survives_a_block_of_its_own_and_overshoot_saturates(run, ranks):
    run(ranks, every_float16)


def memory(comm, make):
    x = make(own(comm, (1024, 1024)))
    for dtype in ("float32", x.dtype.name):
        OneBit.warm_up(dtype, comm.device)
    if comm.device != "cpu":
        return device_memory(comm, x)
    tracemalloc.start()
    try:
        reducer = CompressedAllreduce(comm, OneBit())
        reducer(x)
        state = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        reducer(x)
        reducer.error_norms()
        return state, tracemalloc.get_traced_memory()[1] - state
    finally:
        tracemalloc.stop()


def device_memory(comm, x):
    pool = comm.xp.cuda.MemoryPool()
    with comm.xp.cuda.using_allocator(pool.malloc):
        reducer = CompressedAllreduce(comm, OneBit())
        reducer(x)
        state = pool.used_bytes()
        pool.free_all_blocks()
        reducer(x)
        reducer.error_norms()
        return state, pool.total_bytes() - state


@pytest.mark.parametrize("ranks", [1, 4, GPU])
@pytest.mark.parametrize(
    "make",
    [lambda x: x, lambda x: x.T, lambda x: x.astype("float16")],
    ids=["float32", "transposed", "float16"],
)
def test_state_is_bounded_and_later_calls_allocate_next_to_nothing(run, ranks, make):
    results = run(ranks, memory, make)
    for state, extra in results:
        assert 2 * 4 * 2**20 < state <= (2.25 + 2 / len(results)) * 4 * 2**20
        assert extra < 2**20 / 16  # half of one message


def test_the_plain_version_fits_on_a_screen():
    assert len(inspect.getsource(onebit_allreduce).splitlines()) <= 35


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"scale": "max"}, "'rms' or 'mean'"), ({"block": 12}, "multiple of 8"), ({"block": 0}, "8")],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        OneBit(**settings)
