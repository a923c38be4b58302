"""Stock DistributedDataParallel with collab's reducers."""

import copy
import os
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest
import torch
from data_parallel_support import Tripwire
from torch.nn.parallel import DistributedDataParallel
from training_support import calls_made, flat, same_on_all_ranks, through_a_file

import collab
from collab.compression import CompressedAllreduce, OneBit, PowerSGD, TopK
from collab.training import ddp_hook

#: Saved by four ranks after three steps in format 1, with the next gradients. Never remake it.
VERSION_1 = Path(__file__).with_name("hook_version_1.pt")


def wrapped(comm, reducer, width=24, dtype=torch.float32, **options):
    """Two layers of one size, which DDP puts in one bucket at first and then in one each."""
    collab.init_torch()
    torch.manual_seed(0)
    layers = [torch.nn.Linear(width, width, bias=False) for _ in range(2)]
    net = torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1]).to(comm.device, dtype)
    model = DistributedDataParallel(net, bucket_cap_mb=1e-5, **options)
    state, hook = ddp_hook(comm, reducer)
    model.register_comm_hook(state, hook)
    return model, state


def loss_of(model, rank, step):
    weight = next(model.parameters())
    generator = torch.Generator().manual_seed(100 * step + rank)
    return model(torch.randn(8, len(weight), generator=generator).to(weight)).square().mean()


def backward(model, rank, step):
    model.zero_grad()
    loss_of(model, rank, step).backward()
    return flat(param.grad for param in model.parameters())


def true_mean(model, comm, step):
    twin = copy.deepcopy(model.module)
    return sum(backward(twin, rank, step) for rank in range(comm.size)) / comm.size


def nothing_is_lost(comm, reducer, **options):
    model, state = wrapped(comm, reducer, **options)
    behind, worst = 0, 0
    for step in range(4):
        behind = behind + true_mean(model, comm, step) - backward(model, comm.rank, step)
        owed = comm.allreduce(flat(map(state.residual, model.parameters())), "mean")
        torch.testing.assert_close(owed, behind, atol=1e-6, rtol=0)
        assert same_on_all_ranks(comm, [param.grad for param in model.parameters()])
        worst = max(worst, behind.abs().max().item())
    assert len(state.state_dict()["buckets"]) == 2
    return worst, state.error_norms()[0], state.codec_seconds


@pytest.mark.parametrize(
    ("reducer", "options"),
    [
        ("1bit", {}),
        ("1bit", {"gradient_as_bucket_view": True, "find_unused_parameters": True}),
        (TopK(0.1), {}),
        (lambda comm: PowerSGD(comm, rank=2), {}),
    ],
)
def test_errors_follow_their_parameters_through_the_bucket_rebuild(cluster, reducer, options):
    worst, norm, seconds = cluster.run(nothing_is_lost, reducer, **options)[0]
    assert worst > 1e-3
    assert norm > 0
    assert seconds > 0


def test_the_exact_mean_is_ddps_own(cluster):
    worst, norm, _ = cluster.run(nothing_is_lost, "fp32")[0]
    assert worst < 1e-6
    assert norm == 0


@pytest.mark.gpu
@pytest.mark.parametrize("reducer", ["1bit", "powersgd"])
def test_the_hook_on_the_gpu(gpu_cluster, reducer):
    gpu_cluster.run(nothing_is_lost, reducer)


class OneStepLate:
    """A reducer of someone else's, with state that the hook cannot cut up."""

    def __init__(self, comm):
        self.comm, self.held = comm, 0

    def __call__(self, x):
        due, self.held = self.held, self.comm.allreduce(x.clone(), "mean")
        return x.zero_().add_(due)

    def state_dict(self):
        return {"held": self.held}

    def load_state_dict(self, state):
        self.held = state["held"]

    def reset(self):
        self.held = 0


def keeps_foreign_state(comm):
    model, _ = wrapped(comm, OneStepLate)
    backward(model, comm.rank, 0)
    for step in (1, 2):
        late = backward(model, comm.rank, step)
        torch.testing.assert_close(late, true_mean(model, comm, step - 1), atol=1e-6, rtol=0)


def test_a_reducer_of_ones_own_keeps_its_state_through_the_rebuild(cluster):
    cluster.run(keeps_foreign_state)


def bytes_of_powersgd(comm):
    collab.init_torch()
    model = DistributedDataParallel(torch.nn.Linear(200, 12))
    model.register_comm_hook(*ddp_hook(comm, "powersgd"))
    before = comm.bytes_sent
    for _ in range(3):
        model(torch.randn(5, 200)).sum().backward()
    return comm.bytes_sent - before


def test_powersgd_sees_the_real_matrices(cluster):
    floats = (200 + 12) * 4 + 12
    assert cluster.run(bytes_of_powersgd) == [3 * 2 * 3 * floats] * 4


def resumes(comm, reducer, dtype):
    model, state = wrapped(comm, reducer, dtype=getattr(torch, dtype))
    for step in range(3):
        backward(model, comm.rank, step)
    saved = through_a_file(state.state_dict())
    expected = [backward(model, comm.rank, step) for step in range(3, 6)]
    for again, its_state in (wrapped(comm, reducer, dtype=getattr(torch, dtype)), (model, state)):
        its_state.load_state_dict(saved)
        for step, gradients in enumerate(expected, start=3):
            assert torch.equal(backward(again, comm.rank, step), gradients)


@pytest.mark.parametrize(
    ("reducer", "dtype"), [("1bit", "bfloat16"), ("powersgd", "float32"), ("randk", "float32")]
)
def test_resuming_is_bit_identical_in_a_new_wrapper_or_the_same(cluster, reducer, dtype):
    cluster.run(resumes, reducer, dtype)


def loads_version_1(comm):
    stored = torch.load(VERSION_1, weights_only=True)
    model, state = wrapped(comm, "1bit", width=8)
    state.load_state_dict(stored[comm.rank]["hook"])
    backward(model, comm.rank, 3)
    for param, expected in zip(model.parameters(), stored[comm.rank]["next"], strict=True):
        torch.testing.assert_close(param.grad, expected)
    with pytest.warns(UserWarning, match="errors are reset to zero"):
        state.load_state_dict(stored[0]["hook"])
    assert state.error_norms() == (0, 0)
    backward(model, comm.rank, 4)

    other, state = wrapped(comm, "1bit", width=9)
    state.load_state_dict(stored[comm.rank]["hook"])
    with pytest.raises(ValueError, match="from another model"):
        backward(other, comm.rank, 0)


def test_a_version_1_state_loads_and_a_foreign_one_is_noticed(cluster):
    cluster.run(loads_version_1)


_KEPT = {}


def one_rank_fails(comm):
    model, _ = wrapped(comm, "fp32")
    _KEPT.update(model=model, seen=None)
    for step in range(2):
        backward(model, comm.rank, step)
    if comm.rank == 2:
        raise OSError("the data ran out")
    try:
        backward(model, comm.rank, 2)
    except BaseException as error:
        _KEPT["seen"] = type(error).__name__
        raise


def carries_on(comm):
    model = _KEPT.pop("model")
    torch.testing.assert_close(
        backward(model, comm.rank, 3), true_mean(model, comm, 3), atol=1e-6, rtol=0
    )
    return _KEPT.pop("seen")


def test_a_fault_passes_through_backward_intact_and_the_wrapper_lives_on(cluster):
    with pytest.raises(collab.RankError, match="the data ran out") as caught:
        cluster.run(one_rank_fails)
    assert caught.value.ranks == (2,)
    assert cluster.run(carries_on) == ["PeerError", "PeerError", None, "PeerError"]


def first_bucket_arrives_in_mid_backward(comm):
    def wait_for_it():
        deadline = time.monotonic() + 30
        while not arrived() and time.monotonic() < deadline:
            time.sleep(0.005)
        counts.append(arrived())

    def arrived():
        return sum(event.op == "allgather" for event in comm.log.events)

    def held_back(comm):
        """It starts only once the backward pass has gone on, so a hook that blocks fails."""

        class HeldBack(CompressedAllreduce):
            def __call__(self, x):
                assert not armed or gone_on.wait(30)
                return super().__call__(x)

        return HeldBack(comm, OneBit())

    armed, gone_on, counts = False, threading.Event(), []
    model, _ = wrapped(comm, held_back)
    for step in range(2):
        backward(model, comm.rank, step)
    armed = True
    model.module[1].register_forward_pre_hook(
        lambda _, inputs: Tripwire.apply(inputs[0], lambda: (gone_on.set(), wait_for_it()))
    )
    with calls_made(comm):
        backward(model, comm.rank, 2)
    return counts


def test_the_hook_overlaps_with_the_backward_pass(cluster):
    assert cluster.run(first_bucket_arrives_in_mid_backward) == [[1]] * 4


def overflows(comm):
    model, calm = (wrapped(comm, "1bit")[0] for _ in range(2))
    for step in range(2):
        assert torch.equal(backward(model, comm.rank, step), backward(calm, comm.rank, step))
    with model.module[0].weight.register_hook(lambda g: g * torch.inf if comm.rank == 1 else g):
        assert backward(model, comm.rank, 9).isnan().any()
    assert torch.equal(backward(model, comm.rank, 2), backward(calm, comm.rank, 2))


def test_an_overflow_in_one_bucket_leaves_the_errors_of_all(cluster):
    cluster.run(overflows)


def runs_out_of_data(comm):
    model, _ = wrapped(comm, "fp32")
    with model.join():
        for step in range(2 if comm.rank else 3):
            mean = backward(model, comm.rank, step)
    if comm.rank == 0:
        own = backward(copy.deepcopy(model.module), 0, 2)
        torch.testing.assert_close(mean, own / comm.size, atol=1e-6, rtol=0)


def test_the_hook_serves_a_rank_that_has_joined(cluster):
    cluster.run(runs_out_of_data)


TORCHRUN_SCRIPT = """
    import sys
    import torch
    import torch.distributed as dist
    import collab
    from collab.training import DataParallel, OneBitAdam, ddp_hook

    dist.init_process_group("gloo")
    comm = collab.from_torch()
    for method in ("hook", "buckets", "optimizer"):
        torch.manual_seed(comm.rank)
        model = torch.nn.Linear(64, 1, bias=False)
        if method == "hook":
            model = torch.nn.parallel.DistributedDataParallel(model)
            model.register_comm_hook(*ddp_hook(comm, "1bit"))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        elif method == "buckets":
            model = DataParallel(model, comm, reducer="1bit")
            optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        else:
            optimizer = OneBitAdam(model.parameters(), comm, freeze_step=10, lr=0.05)
        for step in range(60):
            x, before = torch.randn(64, 64), comm.bytes_sent
            loss = (model(x)[:, 0] - x.sum(1)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        assert comm.bytes_sent - before == 2 * (4 + 4), comm.bytes_sent - before
        assert loss < 1, loss
        weights = comm.allgather(next(model.parameters()).detach())
        assert torch.equal(weights[0], weights[1])
    assert "mpi4py.MPI" not in sys.modules
    print("trained")
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_under_plain_torchrun(tmp_path, run_job, only_loopback):
    script = tmp_path / "train.py"
    script.write_text(textwrap.dedent(TORCHRUN_SCRIPT))
    # torchrun's store listens on every interface, so it gets a network with only loopback.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [
        *only_loopback,
        *torchrun,
        "--master-addr=127.0.0.1",
        "--master-port=29500",
        str(script),
    ]
    done = run_job(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("trained") == 2
