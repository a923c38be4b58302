"""Pipelines on real ranks, against one process that runs the whole model on the whole batch."""

import copy
import weakref
from collections import Counter
from contextlib import ExitStack
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import collab
from collab.cluster.shipping import namespace
from collab.parallel import ColumnParallel, Pipeline, RowParallel, schedule
from collab.training import DataParallel, NaiveDataParallel, ShardedDataParallel

SCHEDULES = [("gpipe", 1), ("1f1b", 1), ("interleaved", 2), ("zero-bubble", 1)]
WIDTHS = [3, 5, 2, 7, 4, 6, 3, 5, 2]


def layers(count, device="cpu"):
    torch.manual_seed(0)
    sizes = pairwise(WIDTHS[: count + 1])
    stages = [nn.Sequential(nn.Linear(a, 4), nn.Tanh(), nn.Linear(4, b)) for a, b in sizes]
    return nn.ModuleList(stages).double().to(device)


def batch(rows, stages, device="cpu"):
    return (torch.randn(rows, WIDTHS[at]).double().to(device) for at in (0, stages))


def through(stages, x):
    for stage in stages:
        x = stage(*x) if isinstance(x, tuple) else stage(x)
    return x


def assert_same_gradients(ours, theirs):
    for (name, a), b in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert_close(a.grad, b.grad, msg=lambda text, name=name: f"{name}: {text}")


def check(comm, stages, x, y, loss=mse_loss, steps=2, **options):
    """The loss and this rank's gradients, which add up over the steps."""
    whole, mine = copy.deepcopy(stages), slice(comm.rank, None, comm.size)
    pipeline = Pipeline(list(stages)[mine], comm, **options)
    for _ in range(steps):
        expected = loss(through(whole, x), y)
        expected.backward()
        assert_close(pipeline.step(x, y, loss), expected.detach())
    assert_same_gradients(pipeline, nn.ModuleList(list(whole)[mine]))


def logged(comm, fn, *args):
    comm.log.clear()
    comm.log.start()
    try:
        fn(*args)
        return comm.log.events
    finally:
        comm.log.stop()
        comm.log.clear()


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_every_schedule_matches_one_process(on_ranks, n):
    def run(comm):
        for name, chunks in SCHEDULES:
            for m in (n, 2 * n) if chunks > 1 else (1, 2, 5):
                stages = layers(n * chunks)
                check(comm, stages, *batch(11, len(stages)), schedule=name, microbatches=m)

    on_ranks(n, run)


@pytest.mark.parametrize(
    "rows",
    [
        ["F0 F1 F2 B1 B0 B2", "F2 F0 B0 F1 B2 B1"],  # received in another order than sent
        ["F0 F1 F2 B0 B1 B2 W1", "F0 B0 F1 B1 F2 W0 B2"],  # only some are split
        [
            "F0 F1 F2 F0.1 F1.1 B0.1 F2.1 B1.1 B2.1 B2 W0.1 B1 B0 W2",
            "F1 F0 F0.1 B0.1 F2 F1.1 F2.1 B2.1 B1.1 B0 B1 B2 W1.1",
        ],
    ],
)
def test_a_learners_own_schedule(on_ranks, rows):
    def run(comm):
        stages = layers(4 if "." in rows[0] else 2)
        check(comm, stages, *batch(7, len(stages)), schedule=rows, microbatches=3)

    on_ranks(2, run)


class Fork(nn.Module):
    """Returns a float that is used, an integer mask, and a float that is not used."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        y = self.linear(x)
        return y, x > 0, y.mT[:2].mT * 2


class Join(nn.Module):
    """Uses one layer three times, through a checkpoint and under a hook."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.unused = nn.Linear(3, 3), nn.LayerNorm(3), nn.Linear(1, 1)
        self.norm.bias.requires_grad = False

    def forward(self, y, mask, _):
        y = self.linear(self.norm(self.linear(y * mask)) + y)
        y.register_hook(lambda gradient: gradient * 3)
        return checkpoint(self.linear, y.tanh(), use_reentrant=False) * self.linear.bias.exp()


@pytest.mark.parametrize("name", ["1f1b", "zero-bubble"])
def test_awkward_stages(on_ranks, name):
    def run(comm):
        torch.manual_seed(0)
        x, y = torch.randn(2, 7, 3).double()
        in_place = nn.ReLU(inplace=True)
        for stages in (
            [nn.Tanh(), nn.Linear(3, 3), in_place, nn.Identity()],
            [nn.Sequential(in_place, nn.Linear(3, 3)), Fork(), Join(), nn.Linear(3, 3)],
            [nn.Linear(3, 3).requires_grad_(False), nn.Tanh(), nn.Linear(3, 3), nn.Tanh()],
        ):
            stages = nn.ModuleList(stages).double()
            check(comm, stages, x.relu(), y, steps=1, schedule=name, microbatches=3)

    on_ranks(4, run)


def test_shapes_may_depend_on_the_data_and_only_the_ends_need_the_batch(on_ranks):
    class Trim(nn.Embedding):
        def forward(self, tokens, lengths):
            return super().forward(tokens[:, : lengths.max()])

    class Pool(nn.Linear):
        def forward(self, x):
            return super().forward(x.sum(1))

    def run(comm):
        torch.manual_seed(0)
        stages = nn.ModuleList([Trim(5, 3, padding_idx=0), nn.Identity(), Pool(3, 1)]).double()
        whole, y = copy.deepcopy(stages), torch.randn(3, 1).double()
        pipeline = Pipeline(stages[comm.rank], comm, microbatches=3)
        steps = [[1, 4, 2], [1, 4, 2], [3, 0, 2], [4, 2, 2], [4, 2, 2], [4, 2, 2]]
        for step, lengths in enumerate(torch.tensor(steps)):
            for model in (stages, whole):  # for one step, no gradient is wanted back
                model[0].requires_grad_(step != 4)
            x = torch.randint(1, 5, (3, 4)) * (torch.arange(4) < lengths[:, None]), lengths
            mse_loss(through(whole, x), y).backward()
            given = [(x, None, None), (None, None, None), (None, y, mse_loss)][comm.rank]
            before = comm.bytes_sent
            with comm.using(check=step != 3):
                pipeline.step(*given)
            assert_same_gradients(stages[comm.rank], whole[comm.rank])
            ways = [1, 1 + (step != 4), step != 4][comm.rank]
            assert comm.bytes_sent - before == ways * lengths.sum() * 3 * 8

    on_ranks(3, run)


def test_the_loss_is_the_mean_over_all_labels_that_count(on_ranks):
    def run(comm):
        x, _ = batch(8, 2)
        labels = torch.tensor([-100, -100, 1, -100, 0, 1, 1, 0])
        check(comm, layers(2), x, labels, cross_entropy, microbatches=4)

        def loss(output, targets):
            return cross_entropy(output, targets, ignore_index=0)

        stages, labels = layers(2), labels.clamp(min=0)
        pipeline = Pipeline(stages[comm.rank], comm, microbatches=4)
        with torch.no_grad():
            found = pipeline.step(x, labels, loss, count=torch.count_nonzero)
            assert_close(found, loss(through(stages, x), labels))
        assert all(param.grad is None for param in stages.parameters())

    on_ranks(2, run)


def language_model(count):
    torch.manual_seed(0)
    middle = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(count)]
    embedding, head = nn.Embedding(7, 4), nn.Linear(4, 7)
    head.weight = embedding.weight
    middle[0].insert(0, embedding)
    middle[-1].append(head)
    return nn.ModuleList(middle).double(), embedding.weight, *torch.randint(7, (2, 12))


@pytest.mark.parametrize("n", [1, 2, 4])
def test_tied_embeddings(on_ranks, n):
    def run(comm):
        for name, chunks in SCHEDULES:
            stages, weight, x, y = language_model(n * chunks)
            tied = weight if comm.rank in (0, n - 1) else None
            check(comm, stages, x, y, cross_entropy, schedule=name, microbatches=4, tied=tied)

    on_ranks(n, run)


def test_tied_copies_start_equal_and_need_a_partner(cluster):
    def run(comm):
        stage = nn.Linear(2, 2)
        nn.init.constant_(stage.weight, comm.rank)
        Pipeline(stage, comm, microbatches=1, tied={f"pair {comm.rank % 2}": stage.weight})
        with pytest.raises(ValueError, match="only rank 0 has a tied weight called 'weight'"):
            Pipeline(stage, comm, microbatches=1, tied=None if comm.rank else stage.weight)
        with pytest.raises(ValueError, match="not a parameter of this rank's stage"):
            Pipeline(stage, comm, microbatches=1, tied=torch.ones(2))
        return stage.weight.max().item()

    assert cluster.run(run) == [0, 1, 0, 1]


WRAPPERS = {
    "buckets": DataParallel,
    "naive": NaiveDataParallel,
    "zero 2": lambda module, comm: ShardedDataParallel(module, comm, stage=2),
    "zero 3": lambda module, comm: ShardedDataParallel(module, comm, stage=3),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_data_parallel_stages_reduce_once_a_step(cluster, wrapper):
    def run(comm):
        mesh = comm.mesh(dp=2, pp=2)
        dp, pp = mesh["dp"], mesh["pp"]
        for name, chunks in SCHEDULES:
            stages, weight, x, y = language_model(2 * chunks)
            whole = copy.deepcopy(stages)
            wrapped = [WRAPPERS[wrapper](stage, dp) for stage in stages[pp.rank :: 2]]
            pipeline = Pipeline(wrapped, pp, schedule=name, microbatches=4, tied=weight)
            own = x.chunk(2)[dp.rank], y.chunk(2)[dp.rank]
            for is_quiet, updates in [(False, False), (True, False), (False, True), (False, True)]:
                cross_entropy(through(whole, x), y).backward()
                with ExitStack() as stack:
                    for module in wrapped * is_quiet:
                        stack.enter_context(module.no_sync())
                    events = logged(comm, pipeline.step, *own, cross_entropy)
                for param in [*pipeline.parameters(), *whole.parameters()] * updates:
                    with torch.no_grad():
                        param -= 0.5 * param.grad
                    param.grad = None
            for ours, theirs in zip(wrapped, whole[pp.rank :: 2], strict=True):
                state = ours.full_state_dict() if "zero" in wrapper else ours.module.state_dict()
                assert_close(dict(state), dict(theirs.state_dict()))
            sums = ("reduce_scatter",) if "zero" in wrapper else ("allreduce",)
            reduced = sum(e.bytes for e in events if e.op in sums and "tied" not in e.group)
            size = sum(p.nbytes for p in whole[pp.rank :: 2].parameters())
            assert size <= reduced <= size + 8, name  # ZeRO pads the head's bias

    cluster.run(run)


@pytest.mark.parametrize("name", ["1f1b", "zero-bubble"])
def test_tensor_parallel_stages(cluster, name):
    def run(comm):
        mesh = comm.mesh(pp=2, tp=2)
        tp, pp = mesh["tp"], mesh["pp"]
        whole, (x, y) = layers(2), batch(5, 2)
        first, _, second = copy.deepcopy(whole[pp.rank])
        stage = nn.Sequential(ColumnParallel(first, tp), nn.Tanh(), RowParallel(second, tp))
        pipeline = Pipeline(stage, pp, schedule=name, microbatches=3)
        events = logged(comm, pipeline.step, x, y, mse_loss)
        mse_loss(through(whole, x), y).backward()
        first, _, second = whole[pp.rank]
        assert_close(stage[0].weight.grad, first.weight.grad.chunk(2)[tp.rank])
        assert_close(stage[2].weight.grad, second.weight.grad.chunk(2, 1)[tp.rank])
        assert_close(stage[2].bias.grad, second.bias.grad)
        return sum(event.op == "allreduce" for event in events)

    assert cluster.run(run) == [3, 3, 6, 6]  # the first stage's input needs no gradient


@pytest.mark.parametrize(("name", "chunks"), SCHEDULES)
def test_each_boundary_carries_the_batchs_activations_each_way(cluster, name, chunks):
    def run(comm):
        stages = layers(4 * chunks)
        pipeline = Pipeline(stages[comm.rank :: 4], comm, schedule=name, microbatches=8)
        before = comm.bytes_sent
        events = logged(comm, pipeline.step, *batch(19, len(stages)), mse_loss)
        spans = [event.label for event in events if event.op == "span"]
        assert spans == list(map(str, pipeline.schedule[comm.rank]))
        return comm.bytes_sent - before, sum(event.op == "send" for event in events)

    sent, messages = Counter(), Counter()
    for boundary in range(1, 4 * chunks):
        for rank in ((boundary - 1) % 4, boundary % 4):
            sent[rank] += 19 * WIDTHS[boundary] * 8
            messages[rank] += 8
    assert cluster.run(run) == [(sent[rank], messages[rank]) for rank in range(4)]


@pytest.mark.parametrize(("name", "chunks"), SCHEDULES)
def test_autograd_holds_as_many_activations_as_the_schedule_says(cluster, name, chunks):
    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor

    def run(comm):
        alive, most = weakref.WeakSet(), []

        def pack(tensor):
            alive.add(saved := Saved(tensor.detach()))
            most.append(len(alive))
            return saved

        class Stage(nn.Linear):
            def forward(self, x):
                with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.tensor):
                    y = (x + self.bias).tanh()  # which saves one tensor
                return super().forward(y)

        stages = [Stage(2, 2) for _ in range(chunks)]
        Pipeline(stages, comm, schedule=name, microbatches=8).step(*torch.ones(2, 8, 2), mse_loss)
        assert not alive
        return max(most)

    assert cluster.run(run) == schedule(name, 4, 8, chunks=chunks).held()


def test_b_and_w_share_the_products_of_a_backward_pass(on_ranks):
    def run(comm):
        from torch.profiler import profile

        from collab.parallel.pipeline.backward import Pass

        def products(fn, *args):
            with profile() as seen:
                fn(*args)
            return sum(event.name == "aten::mm" for event in seen.events())

        stage, replies = layers(1)[0], []
        now = Pass([torch.ones(2, 3).double().requires_grad_()], replies.append)
        now.outputs, now.share = [stage(*now.inputs).sum()], torch.ones(())
        assert products(now.backward_to_inputs, None) == 2
        assert len(replies) == 1
        assert all(param.grad is None for param in stage.parameters())
        assert products(now.weight_gradients) == 2
        assert products(now.accumulate) == 0
        assert len(replies) == 1

    on_ranks(1, run)


@pytest.mark.parametrize("where", ["forward", "backward", "loss"])
def test_an_error_in_one_stage_leaves_the_next_cell_working(cluster, where):
    def fail(comm):
        def strike(*_):
            calls.append(None)
            if len(calls) == 7:  # in the second step
                raise ArithmeticError("planted")

        stages, calls = layers(4), []
        if where == "forward":
            stages[1].register_forward_hook(strike)
        elif where == "backward":
            stages[2][0].weight.register_hook(strike)
        loss = (lambda *args: strike() or mse_loss(*args)) if where == "loss" else mse_loss
        pipeline = namespace()["failed"] = Pipeline(stages[comm.rank], comm, microbatches=4)
        for _ in range(2):
            pipeline.step(*batch(8, 4), loss)

    def go_on(comm):
        pipeline, whole, (x, y) = namespace().pop("failed"), layers(4), batch(8, 4)
        pipeline.zero_grad()
        pipeline.step(x, y, mse_loss)
        mse_loss(through(whole, x), y).backward()
        assert_same_gradients(pipeline, whole[comm.rank])

    with pytest.raises(collab.RankError, match="planted"):
        cluster.run(fail)
    cluster.run(go_on)


def test_a_misshapen_batch_is_refused_on_all_ranks(cluster):
    def run(comm):
        stages, (x, y) = layers(4), batch(8, 4)
        pipeline = Pipeline(stages[comm.rank], comm, microbatches=4)
        for inputs, targets, words in [
            (x, y[:6], "inputs have 8 rows, but the targets have 6"),
            (x[:3], y[:3], "3 rows cannot be cut into 4"),
            (x[:0], y[:0], "0 rows cannot be cut into 4"),
            (x.numpy(), y, "first rank needs the inputs"),
            ((x, x[:2]), y, "one row for each sample"),
            (x, None, "the last the targets"),
        ]:
            with pytest.raises(ValueError, match=words):
                pipeline.step(inputs, targets, mse_loss)
        pipeline.step(x[:, :2], y, mse_loss)

    with pytest.raises(collab.RankError, match="shapes cannot be multiplied"):
        cluster.run(run)
    cluster.run(lambda comm: check(comm, layers(4), *batch(8, 4), microbatches=4))


def test_mistakes_in_making_one(on_ranks):
    def run(comm):
        stage, before = nn.Linear(2, 2), comm.bytes_sent
        for given, options, error, words in [
            (stage, {"schedule": ["F0 B0 F1 B1", "F0 F1 B0 B1"]}, ValueError, "deadlock"),
            (stage, {"schedule": ["F0 B0", "F0 B0"]}, ValueError, "missing F1"),
            (stage, {"schedule": schedule("gpipe", 3, 2)}, ValueError, "for 3 ranks, but there"),
            ([stage] * 2, {}, ValueError, "use 'interleaved'"),
            ([stage] * 2, {"schedule": schedule("gpipe", 2, 2)}, ValueError, "rank . has 2"),
            (torch.tanh, {}, TypeError, "a torch module or a list"),
            (stage, {"schedule": SCHEDULES[comm.rank][0]}, collab.MismatchError, "schedule"),
        ]:
            with pytest.raises(error, match=words):
                Pipeline(given, comm, microbatches=2, **options)
        assert comm.bytes_sent == before

    on_ranks(2, run)


@pytest.mark.parametrize(
    ("stage", "loss", "words"),
    [
        (nn.Identity(), nn.MSELoss(reduction="none"), r"scalar tensor, not shape \(1, 2\)"),
        (nn.LSTM(2, 2), mse_loss, "a stage's output must be a tensor or a tuple of tensors"),
    ],
)
def test_wrong_kinds_of_result(on_ranks, stage, loss, words):
    def run(comm):
        Pipeline(stage, comm, microbatches=2).step(*torch.ones(2, 2, 2), loss)

    with pytest.raises(collab.RankError, match=words):
        on_ranks(2, run)


@pytest.mark.gpu
def test_on_the_gpu(gpu_cluster):
    def run(comm):
        for name, chunks in SCHEDULES:
            stages = layers(2 * chunks, comm.device)
            check(comm, stages, *batch(7, len(stages), comm.device), schedule=name, microbatches=4)

    gpu_cluster.run(run)
