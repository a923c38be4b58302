"""Each bug is planted in a small model, on a mesh of real ranks."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import collab
from collab import parallel
from collab.errors import RankError
from collab.parallel import check_gradients
from collab.parallel.gradients.causes import Reference, cause
from collab.parallel.gradients.pieces import Values, locate
from collab.training import DataParallel, ShardedDataParallel, allreduce, replicate

UP = ["1.weight", "1.bias"]
NORM = ["0.weight", "0.bias"]
EVERY = [*NORM, *UP, "3.weight", "3.bias", "4.weight", "4.bias"]


def made(device="cpu"):
    """The norms start alike, and so do the slices of the first bias."""
    torch.manual_seed(0)
    layers = nn.LayerNorm(6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6), nn.LayerNorm(6)
    nn.init.zeros_(layers[1].bias)
    return nn.Sequential(*layers).to(device), *torch.randn(2, 8, 6).to(device)


class ByHand(nn.Module):
    """As a learner writes it: other names, unequal parts, and one weight kept transposed."""

    def __init__(self, whole, tp, bug):
        super().__init__()
        self.tp, self.bug = tp, bug
        self.last, self.first = copy.deepcopy(whole[4]), copy.deepcopy(whole[0])
        mine = [slice(0, 3), slice(3, 7 if bug == "a feature is lost" else 8)][tp.rank]
        parts = whole[1].weight[mine], whole[1].bias[mine], whole[3].weight.T[mine], whole[3].bias
        self.a, self.b, self.c, self.d = (nn.Parameter(part.detach().clone()) for part in parts)

    def forward(self, x):
        x = self.first(x)
        x = x if self.bug == "no replicate" else replicate(x, self.tp)
        x = F.linear(x, self.a, self.b).tanh() @ self.c
        if self.bug == "comm.allreduce":
            x = self.tp.allreduce(x.detach())
        else:
            x = allreduce(x, self.tp, same_loss=self.bug != "backward sums")
        return self.last(x + self.d)


def on_a_mesh(comm, bug):
    whole, x, y = made()
    mesh = comm.mesh(dp=2, tp=2)
    dp, model = mesh["dp"], ByHand(whole, mesh["tp"], bug)
    if bug == "other weights" and comm.rank == 3:
        model.d.data += 1
    if bug == "ZeRO":
        model = ShardedDataParallel(model, dp, stage=3)

    def step(model):
        loss = F.mse_loss(model(x[dp.rank :: 2]), y[dp.rank :: 2])
        loss.backward()
        for param in [] if bug in ("ZeRO", "no allreduce") else model.parameters():
            if param.grad is not None:
                dp.allreduce(param.grad).div_({"no division": 1, "by all ranks": 4}.get(bug, 2))
        if bug == "one rank clips" and comm.rank == 2:
            model.d.grad.clamp_(-1e-3, 1e-3)
        return loss

    report = check_gradients(model, whole, mesh, step, lambda whole: F.mse_loss(whole(x), y))
    assert all(p.grad is None for m in (model, whole) for p in m.parameters())
    return report


@pytest.mark.parametrize(
    ("bug", "names", "words"),
    [
        (None, [], ""),
        ("ZeRO", [], ""),
        ("backward sums", [*NORM, *UP, "3.weight"], "2 times too large, the size of dp or of tp"),
        ("no replicate", NORM, "not summed over tp, and so different between replicas: the sum"),
        ("no allreduce", EVERY, "not summed over dp, and so different between replicas: the mean"),
        ("no division", EVERY, "summed twice, or never divided"),
        ("by all ranks", EVERY, "2 times too small, the size of dp or of tp: divided by the wrong"),
        ("one rank clips", ["3.bias"], "between replicas along dp and tp, and wrong on rank 2"),
        ("comm.allreduce", [*NORM, *UP, "3.weight"], "no gradient"),
    ],
)
def test_a_planted_bug_is_named_for_just_the_parameters_that_it_spoils(cluster, bug, names, words):
    report, *others = cluster.run(on_a_mesh, bug)
    assert others == [report] * 3
    assert (list(report.causes), bool(report), report.checked) == (names, not names, 8)
    assert all(words in each for each in report.causes.values()), report
    assert repr(report).startswith(f"✗ {len(names)} of 8" if names else "✓ All 8")
    assert ("The loss is right" in repr(report)) == bool(names)


def test_a_fault_of_the_forward_pass_is_told_from_one_of_backward(cluster):
    assert "The loss differs too" in repr(cluster.run(on_a_mesh, "a feature is lost")[0])
    report = cluster.run(on_a_mesh, "other weights")[0]
    assert report.causes["d"] == "its weights on rank 3 are no slice of the whole model's"


def test_replicas_that_start_apart_are_named(on_ranks):
    def work(comm):
        whole, x, y = made()
        model = copy.deepcopy(whole)
        model[3].bias.data += comm.rank
        return check_gradients(model, whole, comm, lambda model: F.mse_loss(model(x), y))

    report = on_ranks(2, work)[0]
    assert report.causes["3.bias"].startswith("different between replicas: its weights on rank 1")
    assert "mend those first" in repr(report)


def with_collabs_layers(comm, sum_norms=True):
    whole, x, y = made(comm.device)
    mesh = comm.mesh(dp=-1, tp=2)
    tp, dp = mesh["tp"], mesh["dp"]
    first, last = (
        parallel.SequenceParallel(norm, tp) if sum_norms else copy.deepcopy(norm)
        for norm in (whole[0], whole[4])
    )
    up = parallel.ColumnParallel(whole[1], tp, sequence_parallel=True)
    down = parallel.RowParallel(whole[3], tp, sequence_parallel=True)
    model = DataParallel(nn.Sequential(first, up, nn.Tanh(), down, last), dp)
    mine = [each.chunk(comm.size)[comm.rank] for each in (x, y)]
    return check_gradients(
        model,
        whole,
        mesh,
        lambda model: F.mse_loss(model(mine[0]), mine[1]) / tp.size,
        lambda whole: F.mse_loss(whole(x), y),
    )


def test_collabs_layers_pass_and_norms_that_see_only_their_tokens_do_not(cluster):
    assert all(cluster.run(with_collabs_layers))
    causes = cluster.run(with_collabs_layers, False)[0].causes
    assert list(causes) == [*NORM, "4.weight", "4.bias"]
    assert all(words.startswith("not summed over tp") for words in causes.values())


@pytest.mark.gpu
def test_on_the_gpu(gpu_cluster):
    assert all(gpu_cluster.run(with_collabs_layers))


@pytest.mark.parametrize("tied", [True, False])
def test_a_pipeline_must_sum_the_gradients_of_a_tied_weight(on_ranks, tied):
    def work(comm):
        _, x, y = made()
        whole = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)) for _ in "ab"))
        whole[1][0].weight = whole[0][0].weight
        stage = copy.deepcopy(whole[comm.rank])
        mesh, ties = comm.mesh(pp=2), stage[0].weight if tied else None
        pipeline = parallel.Pipeline(stage, mesh["pp"], microbatches=2, tied=ties)
        steps = lambda p: p.step(x, y, F.mse_loss), lambda whole: F.mse_loss(whole(x), y)
        return check_gradients(pipeline, whole, mesh["pp"], *steps).causes

    found = {name: words[:18] for name, words in on_ranks(2, work)[0].items()}
    assert found == ({} if tied else {"0.0.weight": "not summed over pp"})


def test_experts_that_are_not_divided_as_the_router_is_are_too_large(cluster):
    def work(comm):
        _, x, y = made()
        router, experts = nn.Linear(6, 4), nn.ModuleList(nn.Linear(6, 6) for _ in range(4))
        whole = nn.ModuleDict({"router": router, "experts": experts})
        mesh, own = comm.mesh(ep=4), copy.deepcopy(whole)
        layer = parallel.ExpertParallel(own.router, list(own.experts), mesh["ep"], top_k=4)

        def step(layer):
            F.mse_loss(layer(x[comm.rank :: 4]), y[comm.rank :: 4]).backward()
            for param in layer.router.parameters():
                comm.allreduce(param.grad, "mean")

        def whole_step(whole):
            outputs = torch.stack([expert(x) for expert in whole.experts], -1)
            return F.mse_loss((outputs * whole.router(x).softmax(-1)[:, None]).sum(-1), y)

        return check_gradients(layer, whole, mesh, step, whole_step).causes

    causes = cluster.run(work)[0]
    assert list(causes) == [f"experts.{n}.{kind}" for n in range(4) for kind in ("weight", "bias")]
    assert all(words.startswith("4 times too large, the size of ep") for words in causes.values())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_rounding_is_no_bug_and_a_factor_is_one_in_every_dtype(on_ranks, dtype):
    def work(comm, op):
        torch.manual_seed(0)
        whole = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True, dtype=dtype)
        x, y = torch.randn(2, 4, 5, 8, dtype=dtype)

        def step(model):
            F.mse_loss(model(x[comm.rank :: 2]), y[comm.rank :: 2]).backward()
            for param in model.parameters():
                comm.allreduce(param.grad, op)

        model = copy.deepcopy(whole)
        return check_gradients(model, whole, comm, step, lambda m: F.mse_loss(m(x), y))

    right, wrong = (on_ranks(2, work, op)[0] for op in ("mean", "sum"))
    assert right, right
    assert len(wrong.causes) == wrong.checked == 12, wrong
    assert {words[:17] for words in wrong.causes.values()} == {"2 times too large"}


@pytest.mark.slow
def test_torchs_own_tensor_parallelism_under_fsdp_passes(cluster):
    def work(comm):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel as tp

        whole, x, y = made()
        collab.init_torch("collab")
        try:
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
            plan = {"1": tp.ColwiseParallel(), "3": tp.RowwiseParallel()}
            model = tp.parallelize_module(copy.deepcopy(whole), mesh["tp"], plan)
            fully_shard(model, mesh=mesh["dp"])
            mine = slice(comm.rank // 2, None, 2)
            steps = lambda m: F.mse_loss(m(x[mine]), y[mine]), lambda m: F.mse_loss(m(x), y)
            comm.log.start()
            report = check_gradients(model, whole, comm, *steps)
            return report, {event.mesh_axis for event in comm.log.events}
        finally:
            comm.log.stop()
            comm.log.clear()
            torch.distributed.destroy_process_group()

    report, axes = cluster.run(work)[0]
    assert (bool(report), report.checked, axes) == (True, 8, {"dp", "tp"}), report


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("dropout", "Put both models in eval"),
        ("no whole_step", "other gradients on ranks 1-3 than on rank 0"),
        ("ignores its argument", "must run the model that it is given"),
        ("swapped", "its DataParallel is split among ranks"),
        ("a loss for a step", "step must be a function of the model, not Tensor"),
    ],
)
def test_a_check_that_could_tell_nothing_is_refused(cluster, mistake, words):
    def work(comm):
        whole, x, _ = made()
        whole.append(nn.Dropout(0.5 * (mistake == "dropout")))
        models = [DataParallel(copy.deepcopy(whole), comm), whole]
        step = {
            "no whole_step": lambda model: model(x[comm.rank]).pow(3).sum(),
            "ignores its argument": lambda _: models[0](x).pow(3).sum(),
            "a loss for a step": x.sum(),
        }.get(mistake, lambda model: model(x).pow(3).sum())
        check_gradients(*models[:: -1 if mistake == "swapped" else 1], comm, step)

    with pytest.raises(RankError, match=words):
        cluster.run(work)


RIGHT = np.random.default_rng(0).normal(size=12)
REFERENCE = Reference(RIGHT, RIGHT, 1e-4, 1e-7)


@pytest.mark.parametrize(
    ("gradient", "words"),
    [
        (RIGHT * 3, "3 times too large, the size of tp: summed twice"),
        (RIGHT * 6, "6 times too large, the size of dp times that of tp"),
        (RIGHT * 9, "9 times too large, the size of tp times that of tp"),
        (RIGHT / 2, "2 times too small, the size of dp: divided by the wrong size"),
        (RIGHT * 2 / 3, "divided by the wrong size, that of tp in place of dp's"),
        (RIGHT * 1.01, "1.01 times too large, which is no axis's size"),
        (-RIGHT, "a sign is wrong"),
        (RIGHT + 1, "by no constant factor"),
        (RIGHT * np.nan, "not finite on ranks 0-5"),
    ],
)
def test_a_factor_is_traced_to_the_sizes_of_the_axes(gradient, words):
    everyones = np.tile(gradient, (6, 1))
    assert words in cause(everyones, np.ones((6, 12), bool), REFERENCE, {"dp": 2, "tp": 3})


def test_a_part_that_no_rank_holds_does_not_pass():
    held = np.tile(np.arange(12) < 6, (2, 1))
    assert "no rank holds a part of it" in cause(RIGHT * held, held, REFERENCE, {"tp": 2})


def test_heads_of_a_fused_projection_are_found_with_their_bias_of_zeros():
    weight, rows = np.random.default_rng(1).normal(size=(12, 5)), [2, 3, 6, 7, 10, 11]
    references = {
        "qkv.weight": Reference(weight, weight.ravel(), 1e-4, 0),
        "qkv.bias": Reference(np.zeros(12), RIGHT, 1e-4, 0),
    }
    own = {"w": Values(weight[rows], weight[rows]), "b": Values(np.zeros(6), 2 * RIGHT[rows])}
    pieces, strays = locate(own, references)
    assert (pieces["qkv.bias"][0][0].tolist(), strays) == (rows, [])
    np.testing.assert_equal(weight.flat[pieces["qkv.weight"][0][0]], weight[rows].ravel())
