"""ZeRO with float32 master shards under a narrower dtype, and with 8-bit blocks on the wire."""

import copy
import math

import pytest
import torch
import zero_support as zero
from graph_support import chain, logged
from torch import nn
from torch.testing import assert_close

from collab.compression import Float8, Int8
from collab.training import ShardedDataParallel

BF16 = torch.bfloat16
EXACTLY = {"rtol": 0, "atol": 0, "check_device": False}
LAST_DIGIT = {"rtol": 0, "atol": 2**-23}  # of a float32 weight near 1
each_stage = pytest.mark.parametrize("stage", [2, 3])


def net(device="cpu"):
    """Sizes that 3 ranks do not divide, and a weight that travels alone even in 16 bits."""
    torch.manual_seed(0)
    layers = nn.Linear(7, 331), nn.LayerNorm(331), nn.Linear(331, 401), nn.Tanh(), nn.Linear(401, 2)
    return nn.Sequential(*layers).to(device)


def loss_of(model, rank, step, device, dtype=torch.float32):
    x = torch.randn(4, 7, generator=torch.Generator().manual_seed(10 * step + rank))
    return model(x.to(device, dtype)).float().square().mean()


def through(compressor, tensor, n):
    """`tensor`, after each of its n shards has been compressed by itself."""
    if compressor is None:
        return tensor
    flat = tensor.detach().float().cpu().flatten()
    rows = nn.functional.pad(flat, (0, -len(flat) % n)).view(n, -1).numpy()
    back = torch.cat([torch.tensor(compressor.decode(compressor.encode(r), r)) for r in rows])
    return back[: len(flat)].view(tensor.shape).to(tensor.device)


def against_definition(comm, stage, dtype, gather, scatter, **options):
    """Before every step, one process works out the gradient from the master weights."""
    n, device = comm.size, comm.device
    options |= {"compute_dtype": dtype, "gather_compressor": gather, "scatter_compressor": scatter}
    model = ShardedDataParallel(net(device), comm, stage=stage, **options)
    optimizer, masters = torch.optim.SGD(model.parameters(), 0.1), net().state_dict()
    for step in range(2):
        assert_close(model.full_state_dict(), masters, **LAST_DIGIT)
        masters, alone = model.full_state_dict(), net(device).to(dtype)
        alone.load_state_dict({name: through(gather, w, n) for name, w in masters.items()})
        losses = [loss_of(alone, rank, step, device, dtype) for rank in range(n)]
        each_rank = [torch.autograd.grad(loss, list(alone.parameters())) for loss in losses]
        for name, gradients in zip(masters, zip(*each_rank, strict=True), strict=True):
            mean = sum(through(scatter, gradient, n).float() for gradient in gradients) / n
            masters[name] -= 0.1 * (mean if scatter else mean.to(dtype).float()).cpu()
        optimizer.zero_grad()
        loss = loss_of(model, comm.rank, step, device)
        assert loss == losses[comm.rank]
        loss.backward()
        optimizer.step()
    assert {(p.dtype, p.grad.dtype) for p in model.parameters()} == {(torch.float32,) * 2}
    assert_close(model.full_state_dict(), masters, **LAST_DIGIT)
    model.close()


@each_stage
@pytest.mark.parametrize(
    "precision", [(BF16, None, None), (None, Int8(64), Float8(32)), (BF16, Float8(), Int8())]
)
def test_a_step_is_that_of_the_rounded_model_on_the_master_weights(on_ranks, stage, precision):
    on_ranks(3, against_definition, stage, *precision)


def test_through_symmetric_memory(on_ranks):
    on_ranks(2, against_definition, 3, torch.float16, Int8(), None, symmetric=True)


@pytest.mark.gpu
def test_on_a_gpu(gpu_cluster):
    gpu_cluster.run(against_definition, 3, BF16, Float8(), Int8())


def bytes_of_a_step(comm, stage, **options):
    model = ShardedDataParallel(chain(2, 256), comm, stage=stage, **options)
    optimizer, x = torch.optim.SGD(model.parameters()), torch.ones(2, 256, requires_grad=True)
    model(x).sum().backward()
    optimizer.step()
    sent = {}
    for event in logged(comm, lambda: model(x).sum().backward()):
        if event.op in ("allgather", "reduce_scatter", "alltoall"):
            sent[event.op] = sent.get(event.op, 0) + event.bytes_sent
    return sent


@each_stage
def test_bytes(on_ranks, stage):
    values, gathers = 2 * 256 * 256 * 3 // 4, stage - 1
    assert on_ranks(4, bytes_of_a_step, stage, compute_dtype=BF16)[0] == {
        "allgather": gathers * 2 * values,
        "reduce_scatter": 2 * values,
    }
    blocks = {"gather_compressor": "int8", "scatter_compressor": Float8(block=64)}
    assert on_ranks(4, bytes_of_a_step, stage, **blocks)[0] == {
        "allgather": gathers * (values + 4 * values // 256),
        "alltoall": values + 4 * values // 64,
    }


def master_weights(comm, stage, **options):
    layer = nn.Linear(6, 1, bias=False)
    nn.init.ones_(layer.weight)
    model = ShardedDataParallel(layer, comm, stage=stage, **options)
    optimizer = torch.optim.SGD(model.parameters(), 2**-12)  # far below bfloat16's last digit
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(torch.ones(6)).sum()
        with model.gathered():  # between forward and backward, it does no harm
            pass
        loss.backward()
        optimizer.step()
    expected = torch.full((1, 6), 1 - 3 * 2**-12)
    with model.gathered() as plain, torch.no_grad():
        assert_close(plain.weight.data, expected, **EXACTLY)
        assert_close(model(torch.ones(6)), expected.sum(1))
        plain.weight[0, 0] = expected[0, 0] = 3.0001
    assert_close(model.full_state_dict()["weight"], expected, **EXACTLY)

    def write(layer, _):
        if comm.rank == 0:
            layer.weight.data[0, 5] = 0.5  # in the other rank's shard

    hook, expected[0, 5] = layer.register_forward_pre_hook(write), 0.5
    assert model(torch.ones(6)).dtype == options.get("compute_dtype", torch.float32)
    hook.remove()
    model.close()
    assert_close(layer.weight.data, expected, **EXACTLY)
    assert not layer._forward_pre_hooks


@each_stage
@pytest.mark.parametrize("options", [{"compute_dtype": BF16}, {"gather_compressor": "int8"}])
def test_master_weights_keep_their_digits_through_steps_writes_and_close(on_ranks, stage, options):
    on_ranks(2, master_weights, stage, **options)


def awkward(comm, stage):
    """Tied, frozen, unused, empty and 0-d parameters, a buffer, `no_sync` and a checkpoint."""
    options = {
        "compute_dtype": torch.float32,  # of a float64 model
        "gather_compressor": Int8(16),
        "scatter_compressor": Int8(16),
        "optimizer": lambda params: torch.optim.SGD(params, 0.003, momentum=0.5),
    }
    alone = zero.Trainer(comm, None, optimizer=options["optimizer"])
    sharded, resumed = (zero.Trainer(comm, stage, **options) for _ in range(2))
    start = alone.state()["model"]
    alone.train(2)
    sharded.train(1, parts=2, no_sync=True)
    resumed.load(sharded.state())
    for trainer in (sharded, resumed):
        trainer.train(1, parts=2, no_sync=True)
    zero.assert_same_state(sharded.state(), resumed.state(), tolerance=0)
    ours, theirs = sharded.state()["model"], alone.state()["model"]
    for name, weight in start.items():
        assert (ours[name] - theirs[name]).norm() <= 0.1 * (weight - theirs[name]).norm(), name


@each_stage
def test_an_awkward_model_trains_as_in_one_process_and_resumes_exactly(on_ranks, stage):
    on_ranks(2, awkward, stage)


def odd_cases(comm):
    narrow = nn.Sequential(nn.Linear(3, 4).to(BF16), nn.BatchNorm1d(4), nn.Linear(4, 1).to(BF16))
    nn.init.zeros_(narrow[2].weight)  # blocks of zeros, in the weights and in the gradients
    options = {"compute_dtype": BF16, "gather_compressor": "fp8", "scatter_compressor": "int8"}
    model = ShardedDataParallel(copy.deepcopy(narrow), comm, stage=3, **options)
    assert {shard.dtype for shard in model.parameters()} == {torch.float32}
    model(torch.randn(5, 3)).sum().backward()
    assert 0 < model.clip_grad_norm_(1) < math.inf

    (model(torch.randn(5, 3)).sum() * (math.inf if comm.rank else 1)).backward()
    assert model.clip_grad_norm_(1).isnan()

    for bad, message in (
        ({"compute_dtype": "bf16"}, "torch.bfloat16, .*not 'bf16'"),
        ({"compute_dtype": torch.float8_e4m3fn}, "pass gather_compressor"),
        ({"scatter_compressor": "1bit"}, "scatter_compressor must be .*no error feedback"),
        ({"gather_compressor": Int8}, r"Int8\(...\)"),
    ):
        with pytest.raises(ValueError, match=message):
            ShardedDataParallel(narrow, comm, stage=2, **bad)


def test_batch_norm_zeros_overflow_and_bad_settings(on_ranks):
    on_ranks(2, odd_cases)
