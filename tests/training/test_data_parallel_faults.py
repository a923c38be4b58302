"""Faults in the middle of a backward pass: explained, and with nothing left behind."""

import time

import pytest
import torch
from data_parallel_support import (
    backward_with,
    check_step,
    gradient,
    layers,
    out_of_memory,
    plain_loss,
    recovers,
    wrap,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import collab
from collab.compression import ExactMean
from collab.training import NaiveDataParallel

OWN = ["MemoryError: no room for this batch"] * 3
_KEPT = {}


class Running(ExactMean):
    """A reducer of someone else's, with state that every call changes in place."""

    def __init__(self, comm):
        super().__init__(comm)
        self.calls = torch.zeros(())

    def __call__(self, x):
        return super().__call__(x).add_(self.calls.add_(1))

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize("reducer", [None, "1bit", "randk", "powersgd", Running])
def test_a_caught_fault_on_one_rank_fails_on_all_and_changes_no_state(on_ranks, reducer):
    told = ["PeerError: the backward pass failed on rank 1, so no rank has the mean gradients"] * 3
    assert on_ranks(3, recovers, reducer, [1]) == [told, OWN, told]


def test_all_ranks_fail_at_different_places(cluster):
    assert cluster.run(recovers, "1bit", range(4)) == [OWN] * 4


def test_a_caught_fault_over_torch_distributed(cluster):
    def run(comm):
        collab.init_torch()
        return recovers(collab.from_torch(), "1bit", [2])

    assert [raised[0][:9] for raised in cluster.run(run)] == [
        *("PeerError", "PeerError", "MemoryErr", "PeerError")
    ]


@pytest.mark.gpu
def test_a_caught_fault_on_gpus(gpu_cluster):
    assert gpu_cluster.run(recovers, "1bit", [1])[1] == OWN


def start(comm):
    _KEPT.update(model=wrap(comm, reducer="1bit")[0], calm=wrap(comm, reducer="1bit")[0])
    carries_on(comm)


def carries_on(comm):
    assert torch.equal(*(gradient(model, comm.rank, 1) for model in _KEPT.values()))


def fails_in_backward(comm):
    backward_with(out_of_memory if comm.rank == 2 else lambda: None, _KEPT["model"], comm.rank, 9)


def fails_before_backward(comm):
    if comm.rank == 2:
        out_of_memory()
    gradient(_KEPT["model"], comm.rank, 9)


def fails_while_the_others_are_in_a_call_of_the_model(comm):
    backward_with(out_of_memory if comm.rank == 2 else comm.barrier, _KEPT["model"], comm.rank, 9)


@pytest.mark.parametrize(
    "fault",
    [fails_in_backward, fails_before_backward, fails_while_the_others_are_in_a_call_of_the_model],
)
def test_the_cell_names_the_cause_and_the_next_one_goes_on(cluster, fault):
    cluster.run(start)
    with pytest.raises(collab.RankError, match="no room for this batch") as caught:
        cluster.run(fault)
    assert caught.value.ranks == (2,)
    cluster.run(carries_on)


def takes_one_step_too_many(comm):
    if comm.rank == 0:
        gradient(_KEPT["model"], comm.rank, 9)
    comm.allreduce(1.0)


def is_interrupted(comm):
    from collab.communication.interrupts import shield

    def stall():
        if comm.rank == 1:
            time.sleep(0.2)
            shield.request()

    backward_with(stall, _KEPT["model"], comm.rank, 9)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [(takes_one_step_too_many, "wait for each other"), (is_interrupted, "KeyboardInterrupt")],
)
def test_an_uneven_step_count_or_an_interrupt_is_no_hang(cluster, mistake, words):
    cluster.run(start)
    with pytest.raises(collab.RankError, match=words):
        cluster.run(mistake)
    cluster.run(carries_on)


def test_an_overflow_in_one_bucket_leaves_the_errors_of_all(on_ranks):
    def run(comm):
        model, calm = (wrap(comm, reducer="1bit")[0] for _ in range(2))
        assert torch.equal(gradient(model, comm.rank, 0), gradient(calm, comm.rank, 0))
        bias = model.module[2].bias
        with bias.register_hook(lambda g: g * torch.inf if comm.rank == 1 else g):
            assert gradient(model, comm.rank, 9).isnan().any()
        assert torch.equal(gradient(model, comm.rank, 1), gradient(calm, comm.rank, 1))

    on_ranks(2, run)


def test_a_reducer_that_fails_on_one_rank(on_ranks):
    def run(comm):
        faults = [comm.rank == 0, False]

        class Fragile(ExactMean):
            def __call__(self, x):
                if faults and faults.pop():
                    raise ZeroDivisionError
                return super().__call__(x)

        model, alone = wrap(comm, reducer=Fragile)
        with pytest.raises(collab.PeerError if comm.rank else ZeroDivisionError):
            gradient(model, comm.rank, 0)
        check_step(comm, model, alone, 1)

    on_ranks(2, run)


def test_ranks_that_froze_different_layers_are_told(on_ranks):
    def run(comm):
        model, alone = wrap(comm)
        model.module[2 * comm.rank].requires_grad_(False)
        with pytest.raises(collab.MismatchError, match="6 trainable, layout"):
            gradient(model, comm.rank, 0)
        check_step(comm, model.requires_grad_(True), alone, 1)

    on_ranks(2, run)


def test_a_second_gradient_from_reentrant_checkpoints_is_refused(on_ranks):
    class Twice(nn.Sequential):
        def forward(self, x):
            x = checkpoint(self[1], self[0](x), use_reentrant=True)
            return checkpoint(self[1], x, use_reentrant=True)

    def run(comm):
        model, _ = wrap(comm, lambda: Twice(layers(1), layers(1)))
        with pytest.raises(RuntimeError, match=r"1\.0\.\w+ got a second .* use_reentrant=False"):
            plain_loss(model, comm.rank, 0).backward()

    on_ranks(2, run)


def test_the_naive_wrapper_lives_on_too(on_ranks):
    def run(comm):
        model, alone = wrap(comm, wrapper=NaiveDataParallel)
        with pytest.raises(MemoryError):
            backward_with(out_of_memory, model, comm.rank, 0)
        check_step(comm, model, alone, 1)

    on_ranks(2, run)


SCRIPT = """
    import torch
    import collab
    from collab.training import DataParallel

    comm = collab.world()
    net = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
    model = DataParallel(net, comm, bucket_bytes=300)
    model(torch.full((8,), 1.0 + 2 * comm.rank)).sum().backward()
    assert torch.allclose(net[0].weight.grad[:, 0], 2 * net[0].bias.grad)
    print("averaged", flush=True)
    if {fault} and comm.rank == 1:
        net[1].weight.register_hook(lambda gradient: 1 / 0)
    model(torch.ones(8)).sum().backward()
"""


@pytest.mark.slow
@pytest.mark.parametrize("fault", [False, True])
def test_a_plain_job_ends_either_way(mpiexec, fault):
    done = mpiexec(2, SCRIPT.format(fault=fault))
    assert done.stdout.count("averaged") == 2, done.stderr
    assert (done.returncode != 0) == fault
    assert ("[rank 1] ZeroDivisionError" in done.stderr) == fault
    told = "[rank 0] collab.errors.PeerError: the backward pass failed on rank 1"
    assert (told in done.stderr) == fault, done.stderr
