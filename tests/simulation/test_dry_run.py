"""A dry run makes the calls of a real one, and its figures are those worked out by hand."""

import sys
from collections import Counter

import pytest

import collab
from collab.simulation import GPU, Machine, dry_run

slow = pytest.mark.slow
# Arithmetic at 1 GFLOP/s and free memory traffic, so that times can be worked out by hand.
TOY = GPU("toy", 1e9, 1e9, 1e30, matmul_efficiency=1, attention_efficiency=1)
LINK = Machine.from_link("1 MB/s", TOY)


def mlp(comm, width=300):
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = [nn.Linear(width, width) for _ in range(3)]
    return nn.Sequential(*layers, nn.LayerNorm(width)).to(comm.device)


def train(comm, model, optimizer=None, width=300, clip=False):
    import torch

    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model(torch.randn(8, width, device=comm.device)).square().mean().backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def data_parallel(comm):
    train(comm, collab.training.DataParallel(mlp(comm), comm, bucket_bytes="400 kB"))


def zero_1(comm):
    import torch

    model = collab.training.NaiveDataParallel(mlp(comm), comm)
    train(comm, model, collab.training.ShardedOptimizer(model.parameters(), comm, torch.optim.Adam))


def zero_2(comm):
    train(comm, collab.training.ShardedDataParallel(mlp(comm), comm, stage=2), clip=True)


def zero_3(comm):
    train(comm, collab.training.ShardedDataParallel(mlp(comm), comm, stage=3))


def tensor_and_data(comm):
    mesh, model = comm.mesh(dp=-1, tp=2), mlp(comm)
    model[0] = collab.parallel.ColumnParallel(model[0], mesh["tp"])
    model[1] = collab.parallel.RowParallel(model[1], mesh["tp"])
    train(comm, collab.training.DataParallel(model, mesh["dp"]))


def ring(comm):
    import torch

    q, k, v = (torch.randn(1, 2, 8, 4, device=comm.device, requires_grad=True) for _ in "qkv")
    collab.parallel.ring_attention(q, k, v, comm, causal=True).sum().backward()
    collab.parallel.ulysses_attention(*(x.repeat(1, 2, 1, 1) for x in (q, k, v)), comm)


def pipeline(comm):
    import torch

    mesh = comm.mesh(dp=-1, pp=2)
    stage = collab.training.DataParallel(mlp(comm)[: 1 + mesh["pp"].rank], mesh["dp"])
    line = collab.parallel.Pipeline(stage, mesh["pp"], microbatches=4)
    for _ in range(2):
        line.step(torch.randn(8, 300), torch.randn(8, 300), torch.nn.functional.mse_loss)


def transformer(comm):
    import torch

    from collab.parallel import ParallelTransformer, Transformer, clip_grad_norm_

    torch.manual_seed(0)
    whole, tokens = Transformer(32, 16, 2, 4, tied=True), torch.randint(32, (4, 8))
    model = ParallelTransformer(
        whole, comm.mesh(pp=2, tp=2), microbatches=2, schedule="interleaved", chunks=2
    )
    model.step(tokens, tokens)
    clip_grad_norm_(model, 1.0)


def diloco(comm):
    import torch

    model = mlp(comm)
    inner = torch.optim.AdamW(model.parameters())
    train(comm, model, collab.training.DiLoCo(inner, comm, every=2))


def stock_pipeline(comm):
    import torch
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    collab.init_torch("collab")
    stage = PipelineStage(mlp(comm), comm.rank, comm.size, torch.device("cpu"))
    x, line = torch.randn(8, 300), ScheduleGPipe(stage, 2, torch.nn.MSELoss())
    line.step(*[x][: comm.rank == 0], **({"target": x} if comm.rank == 3 else {}))


def stock_ddp(comm):
    from torch.nn.parallel import DistributedDataParallel

    collab.init_torch("collab")
    train(comm, DistributedDataParallel(mlp(comm), bucket_cap_mb=0.3))


def stock_fsdp(comm):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    collab.init_torch("collab")
    model, mesh = mlp(comm), init_device_mesh(comm.device, (comm.size,))
    for module in (*model[:3], model):
        fully_shard(module, mesh=mesh)
    train(comm, model, clip=True)


def really(comm, step):
    comm.log.clear()
    comm.log.start()
    try:
        step(comm)
    finally:
        comm.log.stop()
        if (dist := sys.modules["torch.distributed"]).is_initialized():
            dist.destroy_process_group()


def calls(table, rank):
    own = table[(table["rank"] == rank) & (table["op"] != "span")]
    return Counter(
        own[["op", "group_size", "mesh_axis", "bytes", "bytes_sent"]].itertuples(False, None)
    )


STEPS = [zero_1, zero_2, zero_3, tensor_and_data, ring, pipeline, transformer, diloco]
FOLLOWED = {ring: [0, 3], pipeline: [0, 1], transformer: [0, 2], stock_pipeline: [0, 1, 2, 3]}


@slow
@pytest.mark.parametrize("step", [data_parallel, *STEPS, stock_ddp, stock_fsdp, stock_pipeline])
def test_calls_and_bytes_are_those_of_a_real_run(cluster, step):
    cluster.run(really, step)
    real, dry = cluster.trace().table, dry_run(step, ranks=4, machine="dgx-h100").table
    cluster.run(lambda comm: comm.log.clear())
    assert sorted(set(dry["rank"])) == FOLLOWED.get(step, [0])
    for rank in set(dry["rank"]):
        assert calls(dry, rank) == calls(real, rank) != Counter()


def product_and_sum(comm, overlap):
    import torch

    a, b = torch.randn(1000, 500), torch.randn(500, 2000)
    gradient = torch.empty(250_000)
    with comm.log.span("step"):
        handle = comm.allreduce(gradient, async_op=True)
        if not overlap:
            handle.wait()
        a @ b
        handle.wait()


@pytest.mark.parametrize(("overlap", "seconds"), [(False, 3.5), (True, 2.0)])
def test_figures_by_hand(overlap, seconds, tmp_path):
    result = dry_run(lambda comm: product_and_sum(comm, overlap), ranks=4, machine=LINK)
    result = collab.load(result.save(tmp_path / "dry.json"))
    assert (result.flops, result.bytes_sent) == (2e9, 1.5e6)
    assert result.peak_bytes == 2e6 + 4e6 + 1e6 + 8e6
    assert result.step_seconds == pytest.approx(seconds)
    assert result.exposed_seconds == pytest.approx(seconds - 2)
    assert result.mfu == pytest.approx(2 / seconds)
    assert "predicted" in result.caption()


def attention(comm, recompute):
    import torch
    from torch.utils.checkpoint import checkpoint

    def attend(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, None, 0.1, True).square()

    x = torch.randn(1, 8, 100_000, 64, requires_grad=True)
    (checkpoint(attend, x, use_reentrant=False) if recompute else attend(x)).sum().backward()


@slow
@pytest.mark.parametrize(("recompute", "mfu"), [(False, 1), (True, 0.75)])
def test_attention_is_fused_and_recomputing_is_no_useful_work(recompute, mfu):
    result = dry_run(lambda comm: attention(comm, recompute), ranks=1, machine=LINK)
    assert result.flops == 6 * 8 * 100_000**2 * 64
    assert result.mfu == pytest.approx(mfu)
    assert result.peak_bytes < 2e9  # the scores would take 320 GB


def convolution(torch):
    torch.nn.Conv1d(3, 5, 2)(torch.randn(1, 3, 8)).sum().backward()
    return 2 * (2 * 3 * 5 * 2 * 7)  # the input needs no gradient


def lstm(torch):
    torch.nn.LSTM(3, 5)(torch.randn(7, 1, 3))
    return 7 * 2 * (3 + 5) * 4 * 5


def inference(torch):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.inference_mode():
        layer(torch.randn(1, 5, 8))
    return 2 * 5 * 8 * (4 * 8 + 2 * 16) + 2 * 2 * 5 * 5 * 8


@slow
@pytest.mark.parametrize("layer", [convolution, lstm, inference])
def test_the_flops_of_other_layers(layer):
    import torch

    by_hand = []
    result = dry_run(lambda comm: by_hand.append(layer(torch)), ranks=1, machine=LINK)
    assert [result.flops, result.exposed_seconds] == [*by_hand, 0]
    assert "No optimizer has marked a step's end" in repr(result)
    assert torch.backends.mkldnn.enabled


@slow
def test_hugging_faces_llama_with_a_long_batch():
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    def step(comm):
        with torch.device("meta"):
            model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, use_cache=False))
        model.to_empty(device=comm.device).model(torch.randint(9, (32, 8192)))

    per_token = 2 * 4096 * (4 * 4096 + 3 * 11008 + 8192)
    assert dry_run(step, ranks=1, machine=LINK).flops == pytest.approx(32 * 8192 * per_token)


@slow
def test_a_pipelines_plot_shows_each_task_once():
    legend = dry_run(pipeline, ranks=2, machine=LINK).plot().get_legend()
    labels = {text.get_text() for text in legend.get_texts()}
    assert labels & {"F", "B", "backward", "step"} == {"F", "B"}


def wide(comm, wrap):
    import torch

    layers = [torch.nn.Linear(2**15, 2**15, bias=False) for _ in range(16)]
    model = wrap(torch.nn.Sequential(*layers), comm)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        model(torch.randn(1024, 2**15)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def fully_sharded(model, comm):
    from torch.distributed.fsdp import fully_shard

    return [fully_shard(module) for module in (*model, model)][-1]


@slow
@pytest.mark.parametrize(
    ("wrap", "layers"),
    [
        (lambda model, comm: collab.training.DataParallel(model, comm), (80, 84)),
        (lambda model, comm: collab.training.ShardedDataParallel(model, comm, stage=3), (2, 8)),
        (fully_sharded, (2, 8)),
    ],
    ids=["DataParallel", "ZeRO-3", "FSDP2"],
)
def test_17_billion_parameters_on_1024_ranks(wrap, layers):
    machine = Machine.named("dgx-h100").replace(network="800 Tbit/s", within_node="100 TB/s")
    result = dry_run(lambda comm: wide(comm, wrap), ranks=1024, machine=machine)
    assert result.flops == (3 * 16 - 1) * 2 * 1024 * 2**30
    assert layers[0] <= result.peak_bytes / 2**32 <= layers[1]  # Adam's step has 5 copies of each
    assert result.fits == (layers[1] == 8)
    calls = result.table[(result.table["op"] != "span")]
    calls = calls[calls["start"] >= result.meta["step"][0]]
    assert result.exposed_seconds < 0.5 * calls["seconds"].sum()  # the rest is overlapped


def test_100_000_ranks():
    result = dry_run(lambda comm: comm.allreduce(True, "min"), ranks=100_000, machine="dgx-h100")
    assert result.bytes_sent == 99_999


def branches(x):
    if x.sum() > 0:
        pass


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (branches, r"item\(\), if, or the like\n.*in branches: if x.sum\(\) > 0"),
        (lambda x: x.tolist(), r"tolist\(\)\n.*test_dry_run.py"),
        (lambda x: x.numpy(), r"numpy\(\)\n.*test_dry_run.py"),
        (lambda x: x[x > 0], r"index\(\)\n.*x\[x > 0\]"),
        (lambda x: x.new_zeros(2).long().copy_(x).tolist(), r"tolist\(\)"),
    ],
)
def test_a_step_that_needs_values_is_told_where_and_torch_is_left_as_it_was(use, words):
    import torch

    state = torch.get_rng_state()
    with pytest.raises(ValueError, match=f"depends on a tensor's values.*{words}"):
        dry_run(lambda comm: use(torch.randn(2)), ranks=8, machine="dgx-a100")
    assert not torch.distributed.is_initialized()
    assert torch.equal(state, torch.get_rng_state())
    assert torch.ones(2).add(1).tolist() == [2, 2]


def test_constants_keep_their_values_until_other_ranks_have_a_say():
    import torch

    def step(comm):
        assert (torch.arange(3.0) * 2).tolist() == [0, 2, 4]
        assert comm.allreduce(1) == 8
        comm.allreduce(torch.tensor([1.0])).item()

    with pytest.raises(ValueError, match=r"(?s)depends on a tensor's values.*\.item\(\)"):
        dry_run(step, ranks=8, machine="dgx-a100")


def test_a_model_from_outside_is_refused_and_unharmed():
    import torch

    model = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match="a model from outside fn"):
        dry_run(lambda comm: model(torch.randn(2)).sum().backward(), ranks=2, machine=LINK)
    assert model.weight.grad is None


@pytest.mark.parametrize(
    ("step", "options", "words"),
    [
        (print, {"ranks": 0}, "ranks must be"),
        (print, {"ranks": 10**9}, "ranks must be"),
        (print, {"machine": "dgx-h1000"}, "dgx-h100"),
        (print, {"machine": Machine.from_link("1 Gbit/s")}, "no GPU"),
        (lambda comm: comm.split(0), {}, "use comm.mesh"),
        (lambda comm: comm.recv(comm.xp.zeros(1), 1 - comm.rank), {}, "wait for ever"),
        (lambda comm: [comm.send(0, r) for r in range(1, 99)], {"ranks": 99}, "follows at most 64"),
        (lambda comm: sys.modules["torch"].empty(10**6, 10**6), {}, "larger than any GPU"),
        (lambda comm: None, {}, "it must take a step"),
        (lambda comm: comm.allreduce(comm.xp.empty(10**9, "uint8")), {}, "use torch.empty"),
        (lambda comm: collab.training.compile(mlp(comm), comm, stage=3), {}, "ShardedDataParallel"),
        (lambda comm: mlp(comm).to("cuda"), {}, r"comm.device.*\n.*to\("),
        (lambda comm: sys.modules["torch"].autocast("cuda"), {}, r"comm.device.*\n.*autocast\("),
    ],
)
def test_refusals(step, options, words):
    with pytest.raises(ValueError, match=words):
        dry_run(step, **{"ranks": 2, "machine": LINK, **options})
