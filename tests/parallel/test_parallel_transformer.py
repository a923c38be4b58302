"""The transformer on every kind of mesh, against one process: gradients, clipping, bytes, files."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import collab
from collab.parallel import (
    ColumnParallel,
    ExpertParallel,
    ParallelTransformer,
    Pipeline,
    RowParallel,
    Transformer,
    clip_grad_norm_,
)
from collab.training import DataParallel, ShardedDataParallel

SIZES = {"vocabulary": 22, "width": 12, "heads": 4, "layers": 2, "experts": 0, "tied": True}
SP = {"sequence_parallel": True}
INTERLEAVED = {"schedule": "interleaved", "chunks": 2, "layers": 4}
ON_FOUR = [
    {"dp": 2, "tp": 2, "zero": 3, **SP},
    {"tp": 2, "pp": 2, **SP, **INTERLEAVED},
    {"pp": 2, "dp": 2, "zero": 2},
    {"cp": 2, "ep": 2, "experts": 6, "attention": "zigzag", "zero": 1},
    {"ep": 2, "tp": 2, "experts": 2, "zero": 3, **SP},
]
ON_THREE = [
    {"tp": 3, "vocabulary": 21, "width": 15, "heads": 3, "tied": False},
    {"pp": 3, "layers": 3, "schedule": "zero-bubble", "microbatches": 5},
    {"cp": 3, "width": 15, "heads": 3, "attention": "ulysses"},
]
ON_EIGHT = [
    {"dp": 2, "tp": 2, "pp": 2},
    {"pp": 2, "dp": 2, "tp": 2, "zero": 3, "schedule": "zero-bubble", **SP},
    {"dp": 2, "cp": 2, "tp": 2, "attention": "zigzag", "zero": 1, **SP},
    {"dp": 2, "ep": 2, "pp": 2, "experts": 4, "zero": 2, **INTERLEAVED},
    {"ep": 2, "pp": 2, "tp": 2, "experts": 2, "schedule": "zero-bubble", "tied": False},
]


def build(comm, setting):
    """The whole model, this rank's part of it, and a batch."""
    sizes = {name: setting.get(name, default) for name, default in SIZES.items()}
    axes = {name: size for name, size in setting.items() if name in ("dp", "ep", "cp", "pp", "tp")}
    options = {name: value for name, value in setting.items() if name not in sizes | axes}
    torch.manual_seed(0)
    whole = Transformer(**sizes).double()
    for param in whole.parameters():
        param.data += 0.1 * torch.randn_like(param)  # or all norms would be alike
    model = ParallelTransformer(whole, comm.mesh(**axes), **{"microbatches": 2} | options)
    tokens, targets = torch.randint(sizes["vocabulary"], (2, 12, 12))
    targets[:7], targets[8, 3:] = -100, -100  # some ranks and micro-batches have none that count
    return whole, model, tokens, targets


def whole_step(whole, tokens, targets):
    loss = F.cross_entropy(whole(tokens).transpose(1, 2), targets)
    loss.backward()
    return loss.detach()


def check_training(comm, setting):
    whole, model, tokens, targets = build(comm, setting)
    optimizers = model.optimizers(torch.optim.SGD, lr=0.1, momentum=0.9)
    optimizers.append(torch.optim.SGD(whole.parameters(), lr=0.1, momentum=0.9))
    for batches, norm_type in [(1, 2), (2, float("inf"))]:  # the second step accumulates
        for _ in range(batches):
            tokens, targets = tokens.flip(0, 1), targets.flip(0)
            assert_close(model.step(tokens, targets).cpu(), whole_step(whole, tokens, targets))
        named = whole.named_parameters(remove_duplicate=False)
        assert_close(model.full_gradients(), {name: param.grad for name, param in named})
        norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.05, norm_type)
        assert norm > 0.05
        assert_close(clip_grad_norm_(model, 0.05, norm_type).cpu(), norm)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    torch.save(model.full_state_dict(), file := io.BytesIO())
    loaded = copy.deepcopy(whole)
    for param in loaded.parameters():
        param.data.zero_()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_close(loaded.state_dict(), whole.state_dict())
    with torch.no_grad():
        loss = model.step(tokens, targets)
    assert_close(loss.cpu(), whole_step(loaded, tokens, targets))


def check_bytes(comm, setting):
    """The formulas of docs/parallelism.md, for the second step."""
    whole, model, tokens, targets = build(comm, setting)
    d, e, c, p, t = (setting.get(axis, 1) for axis in ("dp", "ep", "cp", "pp", "tp"))
    stage = model.mesh.coordinates.get("pp", 0)
    first, last, blocks = stage == 0, stage == p - 1, whole.layers // p
    sequence, microbatches = setting.get("sequence_parallel", False), 2

    def allreduce(nbytes, n):
        return 2 * nbytes * (n - 1) / n

    per_token = tokens.numel() / (d * e * c) * 8
    a = per_token * whole.width
    norms = sequence * microbatches * (2 * blocks + last) * 2 * whole.width * 8
    tensor = allreduce((4 * blocks + first + last) * a + last * 3 * per_token + norms, t)
    pipeline = (2 - first - last) * (a / t if sequence else a)
    # With two experts, every token chooses both, which is even.
    experts = blocks * (4 * 2 * a * (e - 1) / e + microbatches * 4 * whole.experts * (e - 1))
    tied = setting.get("tied", p > 1) * (first or last) * whole.embedding.words.weight.nbytes / t
    ulysses = setting.get("attention") == "ulysses"
    context = (c > 1) * blocks * a / t * (8 * (c - 1) / c if ulysses else 2 * (3 * c - 2))
    zero, data = setting.get("zero", 0), allreduce(8, d * e * c)  # of the loss
    for name, param in model.named_parameters():
        n = d * c * (1 if ".experts." in name else e)
        nbytes = param.nbytes * (n if zero >= 2 else 1)
        is_forward_only = "words" in name or ("bias" in name and "norm" not in name)
        gathers = microbatches * (1 if is_forward_only else 2)
        data += allreduce(nbytes, n) * [1, 1.5, 1, (gathers + 1) / 2][zero]

    optimizers = model.optimizers(torch.optim.SGD, lr=0.1) if zero else []
    for _ in range(2):
        before = comm.bytes_sent
        model.step(tokens, targets)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    expected = tensor + pipeline + tied + context + experts + data
    checks = 200 if zero or e > 1 else 8  # by which the wrappers make sure that the ranks agree
    assert -8 <= (over := comm.bytes_sent - before - expected) <= checks, (setting, over)


@pytest.mark.parametrize("setting", ON_FOUR + ON_THREE, ids=lambda s: "-".join(s))
def test_it_trains_as_one_process_does(on_ranks, setting):
    on_ranks(4 if setting in ON_FOUR else 3, check_training, setting)


@pytest.mark.parametrize(
    "setting",
    [
        {"dp": 2, "tp": 2},
        {"pp": 2, "tp": 2, **SP},
        {"cp": 4},
        {"cp": 2, "tp": 2, "attention": "ulysses"},
        {"dp": 2, "ep": 2, "experts": 2},
        *({"dp": 2, "pp": 2, "tied": False, "zero": stage} for stage in (1, 2, 3)),
    ],
    ids=lambda s: "-".join(s),
)
def test_bytes_are_those_of_the_formulas(cluster, setting):
    cluster.run(check_bytes, setting)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_on_eight_ranks():
    with collab.start(8, "cpu", replace=True) as cluster:
        for setting in ON_EIGHT:
            cluster.run(check_training, setting)
        cluster.run(check_bytes, ON_EIGHT[0])


@pytest.mark.gpu
def test_on_gpus(gpu_cluster):
    for setting in [{"tp": 2, **SP}, {"pp": 2}, {"cp": 2, "zero": 3}, {"ep": 2, "experts": 2}]:
        gpu_cluster.run(check_training, setting)


def test_dropout_keeps_replicas_equal_and_ends_with_eval(on_ranks):
    def run(comm):
        torch.manual_seed(0)
        whole, (tokens, targets) = Transformer(8, 4, 2, 1, dropout=0.5), torch.randint(8, (2, 3, 4))
        model = ParallelTransformer(whole, comm.mesh(tp=2))
        torch.manual_seed(comm.rank)
        dropped = model.step(tokens, targets)
        gradient = model.full_gradients()["block0.attention_norm.weight"]
        plain = whole_step(whole.eval(), tokens, targets)
        assert_close(model.eval().step(tokens, targets), plain)
        assert dropped != plain
        return gradient.tolist()

    first, second = on_ranks(2, run)
    assert first == second


def test_a_learners_own_model_is_clipped_by_its_whole_norm(cluster):
    def run(comm):
        torch.manual_seed(0)
        whole = nn.Sequential(nn.Linear(3, 6), nn.Linear(6, 3), nn.Linear(3, 3), nn.Tanh()).double()
        whole[2].bias.requires_grad = False
        x, y = torch.randn(2, 4, 3, dtype=torch.float64)
        mesh, own = comm.mesh(a=2, b=2), copy.deepcopy(whole)
        F.mse_loss(whole(x), y).backward()
        expected = nn.utils.get_total_norm(
            [p.grad for p in whole.parameters() if p.requires_grad], 3
        )

        def split():
            pair = ColumnParallel(own[0], mesh["b"]), RowParallel(own[1], mesh["b"])
            return nn.Sequential(*pair, *copy.deepcopy(own[2:]))

        for model in (
            DataParallel(split(), mesh["a"]),
            ShardedDataParallel(split(), mesh["a"], stage=3),
        ):
            F.mse_loss(model(x), y).backward()
            assert_close(clip_grad_norm_(model, 0.01, 3), expected)
            assert_close(clip_grad_norm_(model, 1, 3).item(), 0.01, atol=1e-6, rtol=0)

        stages = [split()[:3], nn.Tanh()]  # the last has no parameter
        pipeline = Pipeline(stages[mesh["a"].rank], mesh["a"], microbatches=2)
        pipeline.step(x, y, F.mse_loss)
        assert clip_grad_norm_(pipeline, 1, 3).item() == pytest.approx(expected.item())

        mixture = ExpertParallel(nn.Linear(1, 4), [nn.Linear(1, 1) for _ in range(4)], comm)
        for param in mixture.parameters():
            param.grad = torch.ones_like(param)
        assert clip_grad_norm_(mixture, 1, 1) == 8 + 4 * 2

        with pytest.raises(TypeError, match="not its parameters"):
            clip_grad_norm_(mixture.parameters(), 1)
        with pytest.raises(ValueError, match="not -1 and 2"):
            clip_grad_norm_(mixture, -1)

    cluster.run(run)


def test_it_is_split_without_any_values(on_ranks):
    def run(comm):
        with FakeTensorMode():
            model = ParallelTransformer(Transformer(2**15, 2**14, 8, 2), comm.mesh(pp=2))
        return sum(param.numel() for param in model.parameters()) // 2**28

    assert on_ranks(2, run) == [12 + 2] * 2


def test_what_does_not_fit_is_refused_on_all_ranks_with_the_numbers(cluster):
    def run(comm):
        for setting, words in [
            ({"tp": 4, "heads": 6}, "6 heads do not divide among 4 ranks of tp: 4 or 8"),
            ({"pp": 2, "tp": 2, "vocabulary": 21}, "21 words .* 2 ranks of tp: 20 or 22"),
            ({"dp": 2, "pp": 2, "chunks": 2, "layers": 6}, "6 blocks .* 4 stages"),
            ({"ep": 4, "experts": 6}, "6 experts .* 4 ranks of ep"),
            ({"ep": 4}, "no experts for the 4 ranks"),
            ({"cp": 4, "heads": 6, "attention": "ulysses"}, "6 heads .* 4 ranks of cp"),
            ({"dp": 4, "heads": 5}, "12 features .* 5 heads"),
            ({"dp": 4, "zero": 4}, "zero must be .* 0 to 3"),
        ]:
            with pytest.raises(ValueError, match=words):
                build(comm, setting)
        with pytest.raises(ValueError, match="not 'data'"):
            ParallelTransformer(Transformer(2, 2, 2, 2), comm.mesh(data=4))

        for setting, shape, words in [
            ({"dp": 2, "pp": 2}, (5, 4), "5 sequences .* 2 ranks: 4 or 6"),
            ({"dp": 2, "pp": 2}, (2, 4), "1 rows .* 2 micro-batches"),
            ({"cp": 2, "pp": 2, "attention": "zigzag"}, (2, 6), "6 tokens .* 4 equal chunks"),
            ({"tp": 2, "pp": 2, **SP}, (2, 5), "5 tokens .* 2 ranks"),
            ({"pp": 2, "tp": 2}, (4,), r"\(batch, tokens\)"),
        ]:
            model, batch = build(comm, setting)[1], torch.zeros(shape, dtype=torch.int64)
            with pytest.raises(ValueError, match=words):
                model.step(batch, batch)
        with pytest.raises(collab.MismatchError, match="the same on all ranks"):
            model.step(*torch.full((2, 2, 4), comm.rank))

    cluster.run(run)
