"""Row-sparse sums against the dense sum of the same rows."""

import numpy as np
import pytest
import torch

import collab
from collab.training import sparse_allreduce

ROWS = [[5, 1, 5, 5], [], [3, 1], [9]]  # duplicates, none at all, and unequal counts


def rows_of(rank, dtype, device="cpu"):
    indices = torch.tensor(ROWS[rank], dtype=torch.int64, device=device)
    values = torch.arange(len(indices) * 6, device=device).reshape(-1, 2, 3) + rank
    return indices, values.to(dtype)


def check_against_dense(comm):
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int64):
        expected = torch.zeros(10, 2, 3, dtype=dtype)
        for rank in range(comm.size):
            expected.index_add_(0, *rows_of(rank, dtype))
        given = rows_of(comm.rank, dtype, comm.device)
        indices, values = sparse_allreduce(*given, comm)
        assert indices.tolist() == sorted({row for rows in ROWS[: comm.size] for row in rows})
        torch.testing.assert_close(values.cpu(), expected[indices.cpu()], rtol=0, atol=0)
        torch.testing.assert_close(given, rows_of(comm.rank, dtype, comm.device))
    given = rows_of(comm.rank, torch.float32, comm.device)
    total, mean = (sparse_allreduce(*given, comm, op)[1] for op in ("sum", "mean"))
    torch.testing.assert_close(mean, total / comm.size)


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_it_is_the_dense_sum(on_ranks, n):
    on_ranks(n, check_against_dense)


@pytest.mark.gpu
def test_it_is_the_dense_sum_on_gpus(gpu_cluster):
    gpu_cluster.run(check_against_dense)


def test_indices_are_not_summed_and_numpy_stays_numpy(on_ranks):
    def run(comm):
        return sparse_allreduce(np.int32([1 + 2 * comm.rank]), np.float32([[1, 2]]), comm)

    for indices, values in on_ranks(2, run):
        np.testing.assert_array_equal(indices, np.int64([1, 3]), strict=True)
        np.testing.assert_array_equal(values, np.float32([[1, 2], [1, 2]]), strict=True)


def test_a_batch_of_indices_sends_each_row_once(cluster):
    def run(comm):
        before = comm.bytes_sent
        indices, values = sparse_allreduce(torch.full((8, 16), 7), torch.ones(8, 16, 4), comm)
        return indices.tolist(), values.tolist(), comm.bytes_sent - before

    assert cluster.run(run) == [([7], [[4 * 128.0] * 4], 3 * (8 + 16))] * 4


def test_no_rank_has_a_row(cluster):
    def run(comm):
        return [x.shape for x in sparse_allreduce(torch.tensor([]), torch.ones(0, 4), comm)]

    assert cluster.run(run) == [[(0,), (0, 4)]] * 4


def test_bad_input_is_named(on_ranks):
    def run(comm):
        one = torch.ones(1, 2)
        for arguments, kind, words in [
            ((torch.tensor([0.5]), one, comm), TypeError, "must be integers"),
            (([0], one, comm), TypeError, "indices must be a NumPy"),
            ((torch.tensor([0, 1]), one, comm), ValueError, "one row for each index"),
            ((torch.tensor([-1]), one, comm), ValueError, "-1 is not a row"),
            ((torch.tensor([0]), one, comm, "max"), ValueError, "'sum' or 'mean'"),
            ((torch.tensor([0]), one.long(), comm, "mean"), TypeError, "floating-point"),
            ((comm, torch.tensor([0]), one), TypeError, "third argument is the communicator"),
            (
                (torch.tensor([0]), torch.ones(1, 2 + comm.rank), comm),
                collab.MismatchError,
                "disagree on the shape",
            ),
        ]:
            with pytest.raises(kind, match=words):
                sparse_allreduce(*arguments)

    on_ranks(2, run)
