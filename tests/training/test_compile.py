"""`training.compile` on real ranks: its results, and that each pass and switch takes effect."""

import copy
import gc
import time
import weakref
from itertools import pairwise

import pytest
import torch
from graph_support import Awkward, Checkpointed, chain, check_training, gathered_now, logged, step
from torch import nn

import collab
from collab import experimental, training

slow = pytest.mark.slow
LARGE = 256  # a layer this wide is reduced on its own, and not along with other small ones
SWITCHES = [
    f"sync_{when}_{what}" for what in ("allgather", "reduce") for when in ("before", "after")
]


@pytest.mark.parametrize(
    ("n", "kind", "stage", "options"),
    [
        (2, Awkward, 3, {"keep": "head.weight", "keep_bytes": 200, "free_activation_bytes": 0}),
        pytest.param(3, Awkward, 3, {"symmetric": True}, marks=slow),
        pytest.param(4, Awkward, 2, {}, marks=slow),
        pytest.param(1, Checkpointed, 3, {"free_activation_bytes": 0}, marks=slow),
    ],
)
def test_it_matches_one_process_on_the_whole_batch(on_ranks, n, kind, stage, options):
    on_ranks(n, lambda comm: check_training(comm, kind, stage, **options).stage)


@slow
@pytest.mark.parametrize("stage", [2, 3])
def test_no_sync_reduces_nothing_and_the_next_pass_reduces_the_sum(on_ranks, stage):
    def run(comm):
        plain = chain()
        model = training.compile(copy.deepcopy(plain), comm, stage=stage)
        batches, optimizer = torch.randn(3, comm.size, 4, 8), torch.optim.SGD(model.parameters())

        def reductions(batch):
            penalty = sum(shard.square().sum() for shard in model.parameters())
            events = logged(comm, lambda: (model(batch[comm.rank]).sum() + penalty).backward())
            return [event.bytes_sent for event in events if event.op == "reduce_scatter"]

        with model.no_sync():
            reductions(batches[0] + 1)
            optimizer.zero_grad()  # which must clear what is held
            assert reductions(batches[0]) == reductions(batches[1]) == []
        assert reductions(batches[2]) == [3 * 4 * 64 // 2]
        (
            plain(batches).sum() / 2 + 3 * sum(p.square().sum() for p in plain.parameters())
        ).backward()
        for shard, param in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(comm.allgather(shard.grad).view(8, 8), param.grad)

    on_ranks(2, run)


@slow
def test_it_matches_over_torch_distributed(cluster):
    def run(comm):
        collab.init_torch()
        over_gloo = collab.from_torch()
        try:
            check_training(over_gloo, Awkward, 3)
        finally:
            over_gloo.close()
            torch.distributed.destroy_process_group()

    cluster.run(run)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [2, 3])
def test_it_matches_on_gpus(gpu_cluster, stage):
    gpu_cluster.run(lambda comm: check_training(comm, Awkward, stage).stage)
    switches = dict.fromkeys(SWITCHES, True)
    gpu_cluster.run(lambda comm: check_training(comm, Awkward, stage, **switches).stage)


@slow
def test_a_sparse_gradient_reaches_the_shards_as_a_dense_one(on_ranks):
    def run(comm):
        model = training.compile(nn.Embedding(4, 1, sparse=True), comm, stage=3)
        model(torch.tensor([[1, 1, 3], [3]][comm.rank])).sum().backward()
        return next(model.parameters()).grad.tolist()

    assert on_ranks(2, run) == [[0, 1], [0, 1]]


@slow
def test_autocast_changing_batches_and_a_second_backward(on_ranks):
    def run(comm):
        plain, x = chain(2), torch.randn(4, 8)
        model = training.compile(copy.deepcopy(plain), comm, stage=3, free_activation_bytes=0)
        for each in (plain, model):
            with torch.autocast("cpu", cache_enabled=False):
                loss = each(x).float().sum() + each(x[:3]).float().sum()
            loss.backward(retain_graph=True)
            loss.backward()
        for shard, param in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(shard.grad, param.grad.flatten())
        assert "wait 2.weight" in model.graphs["backward"].steps()  # and not a saved cast of it
        with model.gathered() as module:
            torch.testing.assert_close(model(x), module(x))

    on_ranks(1, run)


def test_a_model_that_is_dropped_gives_its_memory_back(on_ranks):
    def run(comm):
        model = training.compile(chain(1), comm, stage=3)
        step(model)
        tensors = [weakref.ref(next(each.parameters())) for each in (model, model.module)]
        del model
        gc.collect()
        return [tensor() is None for tensor in tensors]

    assert on_ranks(1, run) == [[True, True]]


def traffic(comm, model):
    """What a step after the first does: F and B for computing, g for gathers, r for reductions."""
    step(model)
    letters = {"forward": "F", "backward": "B", "allgather": "g", "reduce_scatter": "r"}
    events = logged(comm, step, model)
    return "".join(letters.get(e.label if e.op == "span" else e.op, "") for e in events)


def test_gathers_and_reductions_happen_where_the_passes_put_them(on_ranks):
    def run(comm):
        model = training.compile(chain(3, LARGE), comm, stage=3, prefetch_bytes=0)
        order, before = traffic(comm, model), comm.bytes_sent
        step(model)
        return order, comm.bytes_sent - before, gathered_now(model)

    for order, sent, left in on_ranks(2, run):
        # Backward gathers for itself, but for the first layer, whose input needs no gradient.
        assert order == "gFFgFFgFF" + "BrgBBrgBBr"
        assert sent == (3 + 2 + 3) * LARGE**2 * 4 // 2 + 4  # and a flag for each parameter
        assert left == []


def test_prefetch_starts_gathers_early_within_its_budget(on_ranks):
    def run(comm):
        model = training.compile(chain(4), comm, stage=3, prefetch_bytes=2 * 8 * 8 * 4)
        with comm.link("1 Gbit/s", latency="20 ms"):
            step(model)
        return traffic(comm, model)

    for order in on_ranks(2, run):
        assert order.startswith("gggFFgFFFFFF" + "ggB")


@pytest.mark.parametrize(
    "options", [{"keep": "2.*"}, pytest.param({"keep_bytes": 256}, marks=slow)]
)
def test_a_kept_parameter_is_not_gathered_again_for_backward(on_ranks, options):
    def run(comm):
        model = training.compile(chain(2), comm, stage=3, prefetch_bytes=0, **options)
        return traffic(comm, model), gathered_now(model)

    for order, left in on_ranks(2, run):
        assert (order.count("g"), left) == (2, ["2.weight"])


def test_large_activations_are_freed_before_backward_ends(on_ranks):
    def alive_at_the_end(comm, least):
        model = training.compile(chain(), comm, stage=2, free_activation_bytes=least)
        saved, alive = [], []

        def note(tensor):
            if tensor.shape == (4, 8):
                saved.append(weakref.ref(tensor.untyped_storage()))
            return tensor.detach()

        def finish_reduce(finish=model.registry.finish_reduce):
            alive.extend(each() is not None for each in saved)
            finish()

        model.registry.finish_reduce = finish_reduce
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            step(model)
        return alive

    size = 4 * 8 * 4
    run = lambda comm: [alive_at_the_end(comm, least) for least in (size, size + 1)]  # noqa: E731
    assert on_ranks(1, run) == [[[False] * 4, [True] * 4]]


@slow
@pytest.mark.parametrize("switch", [None, *SWITCHES])
def test_each_switch_waits_at_its_own_point(on_ranks, switch):
    def run(comm):
        """The points, named as the switches are, at which something was still under way."""
        model = training.compile(chain(3, LARGE), comm, stage=3, **{switch: True} if switch else {})
        with comm.link("1 Gbit/s", latency="10 ms"):
            step(model)
        with comm.link("1 Gbit/s", latency="100 ms"):
            events = logged(comm, step, model)
        busy, free_at = set(), 0.0
        names = {"allgather": "allgather", "reduce_scatter": "reduce"}
        for previous, event in pairwise(events):
            free_at = max(free_at, previous.start + previous.seconds)
            if event.start < free_at:
                busy |= {
                    f"sync_before_{names.get(event.op)}",
                    f"sync_after_{names.get(previous.op)}",
                }
        return busy & set(SWITCHES)

    for busy in on_ranks(2, run):
        assert switch not in busy
        if switch is None:
            assert busy == set(SWITCHES)
        elif "before" in switch:
            assert switch.replace("before", "after") in busy  # the call itself still overlaps


def test_profiling_leaves_gradients_buffers_and_random_numbers_alone(on_ranks):
    def run(comm):
        plain = nn.Sequential(chain(1), nn.BatchNorm1d(8), nn.Dropout(), chain(1))
        model = training.compile(copy.deepcopy(plain), comm, stage=3)
        x, after = torch.randn(6, 8), []

        def train(each):
            torch.manual_seed(1)
            each(x).square().sum().backward()
            after.append(torch.rand(1))

        for _ in range(2):
            train(plain)
            with model.profiling():
                events = logged(comm, train, model)
        assert after[2] == after[3]
        torch.testing.assert_close(list(model.buffers()), list(plain.buffers()))
        for shard, param in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(shard.grad, param.grad.flatten())
        replayed = {(e.op, e.label) for e in events if e.label.startswith("profiling")}
        assert ("allgather", "profiling backward") in replayed
        assert "reduce_scatter" not in dict(replayed)
        assert not [e for e in logged(comm, train, model) if e.label.startswith("profiling")]
        return {timing.node: timing.bytes for timing in model.graphs["forward"].profile}

    (allocated,) = on_ranks(1, run)
    assert (allocated["gather_0_0_weight"], allocated["mm"]) == (8 * 8 * 4, 6 * 8 * 4)


@slow
def test_ranks_agree_on_the_schedule_whatever_their_speeds_and_batches(on_ranks):
    def run(comm):
        @torch.library.custom_op(f"test::dawdle{time.time_ns()}", mutates_args=())
        def dawdle(x: torch.Tensor) -> torch.Tensor:
            time.sleep(0.05 * comm.rank)  # on its own, rank 1 would prefetch only one layer ahead
            return x.clone()

        dawdle.register_fake(torch.empty_like)
        dawdle.register_autograd(lambda _, grad: grad)
        module = chain(4)
        for layer in module[1::2]:
            layer.register_forward_hook(lambda _, __, y: dawdle(y))
        model = training.compile(module, comm, stage=3, prefetch_bytes="1 MiB")
        schedules = []
        for rows in (4, 4 + comm.rank):  # then rank 1 alone traces again
            with comm.link("1 Gbit/s", latency="15 ms"):
                step(model, rows)
            schedules.append([model.graphs[name].steps() for name in ("forward", "backward")])
        return [[[s for s in steps if "weight" in s] for steps in both] for both in schedules]

    first, second = on_ranks(2, run)
    assert first == second == [first[0]] * 2
    assert first[0][0][:4] == [f"gather {index}.weight" for index in (0, 2, 4, 6)]


@slow
def test_tensor_parallel_pairs_inside_sharded_replicas(cluster):
    def run(comm):
        pair, replicas = comm.split(comm.rank // 2), comm.split(comm.rank % 2)
        whole = chain(2)[:3]
        x = torch.randn(2, 3, 8)
        whole(x).square().sum().div(2).backward()

        class Half(nn.Module):
            def __init__(self):
                super().__init__()
                self.up = nn.Parameter(whole[0].weight.chunk(2)[pair.rank].detach().clone())
                self.down = nn.Parameter(whole[2].weight.chunk(2, 1)[pair.rank].detach().clone())

            def forward(self, x):
                hidden = (training.replicate(x, pair) @ self.up.T).tanh()
                return training.allreduce(hidden @ self.down.T, pair, same_loss=True)

        drawing = repr(experimental.draw(Half(), x[0].clone().requires_grad_()))
        assert drawing.count("allreduce [") == 2
        model = training.compile(Half(), replicas, stage=3)
        model(x[replicas.rank]).square().sum().backward()
        for shard, axis in zip(model.parameters(), (0, 1), strict=True):
            expected = whole[2 * axis].weight.grad.chunk(2, axis)[pair.rank]
            torch.testing.assert_close(shard.grad, expected.reshape(2, -1)[replicas.rank])

    cluster.run(run)
