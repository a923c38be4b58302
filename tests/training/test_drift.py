"""Ranks that an interrupt has left a step apart, and wrappers inside wrappers."""

import copy
from contextlib import suppress
from functools import partial

import pytest
import torch
from data_parallel_support import layers, plain_loss, whole_batch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from training_support import flat, warnings_given

from collab import training

REPLICAS = {"buckets": training.DataParallel, "naive": training.NaiveDataParallel}
PLACES = ["before the update", "inside it", "before the scheduler"]


class Loop:
    """An ordinary training loop, which can be stopped at each of `PLACES`."""

    def __init__(self, comm, kind):
        torch.manual_seed(0)
        self.comm, self.model, make = comm, layers(2), partial(torch.optim.Adam, lr=0.01)
        if kind in REPLICAS or kind == "stage 1":
            self.model = REPLICAS.get(kind, training.DataParallel)(self.model, comm)
        if kind in ("stage 2", "stage 3"):
            self.model = training.ShardedDataParallel(self.model, comm, stage=int(kind[-1]))
        if kind == "compiled":
            self.model = training.compile(self.model, comm, stage=3)
        if kind == "stage 1":
            make = partial(training.ShardedOptimizer, comm=comm, optimizer_class=torch.optim.Adam)
        if kind == "1-bit":
            make = partial(training.OneBitAdam, comm=comm, freeze_step=99)
        self.optimizer = make(self.model.parameters())
        self.scheduler = LambdaLR(self.optimizer, lambda step: 1 / (1 + step))

    def step(self, stop=None):
        def reach(place):
            if place == stop:
                raise KeyboardInterrupt

        self.optimizer.zero_grad()
        plain_loss(self.model, self.comm.rank, 0).backward()
        with suppress(KeyboardInterrupt):
            reach("before the update")
            with self.optimizer.register_step_post_hook(lambda *_: reach("inside it")):
                self.optimizer.step()
            reach("before the scheduler")
            self.scheduler.step()

    def counts(self):
        steps = [float(state.get("step", 0)) for state in self.optimizer.state.values()]
        return steps, self.scheduler.last_epoch, self.optimizer.param_groups[0]["lr"]


def interrupted(comm, kind, place, after=2):
    """The first two ranks stop early, so the one to follow is not rank 0."""
    loop = Loop(comm, kind)
    with warnings_given() as before:
        for _ in range(after):
            loop.step()
        loop.step(place if comm.rank < 2 else None)
    with warnings_given() as warned:
        loop.step()
    with warnings_given() as later:
        loop.step()
        loop.step()
    assert not before and not later and len(warned) == 1
    return loop, warned[0]


@pytest.mark.parametrize("kind", REPLICAS)
@pytest.mark.parametrize(("place", "after"), [*((p, 2) for p in PLACES), (PLACES[0], 0)])
def test_replicas_go_on_from_the_rank_that_is_furthest(on_ranks, kind, place, after):
    def check(comm):
        loop, warning = interrupted(comm, kind, place, after)
        moments = [state["exp_avg_sq"] for state in loop.optimizer.state.values()]
        return loop.counts(), "interrupt" in warning, flat([*loop.model.parameters(), *moments])

    results, steps = on_ranks(3, check), after + 4
    for counts, names_the_cause, values in results:
        assert counts == ([steps] * 4, steps, pytest.approx(0.01 / (1 + steps)))
        assert names_the_cause and torch.equal(values, results[0][2])


@pytest.mark.parametrize("kind", ["stage 1", "1-bit"])
def test_optimizers_that_step_together_bring_their_schedulers_level(on_ranks, kind):
    def check(comm):
        loop, warning = interrupted(comm, kind, PLACES[2])
        calm = Loop(comm, kind)
        for _ in range(6):
            calm.step()
        assert torch.equal(flat(loop.model.parameters()), flat(calm.model.parameters()))
        assert loop.counts() == calm.counts() and "scheduler.step()" in warning

    on_ranks(3, check)


@pytest.mark.parametrize(
    "kind", ["stage 2", "stage 3", pytest.param("compiled", marks=pytest.mark.slow)]
)
def test_shards_that_missed_an_update_are_named_and_their_counts_brought_level(on_ranks, kind):
    def check(comm):
        loop, warning = interrupted(comm, kind, PLACES[0])
        return loop.counts()[:2], warning.partition(" missed")[0]

    assert on_ranks(3, check) == [(([6] * 4, 6), "ranks 0, 1")] * 3


@pytest.mark.parametrize("through_data", [False, True])
def test_an_update_by_hand_that_stopped_half_way(on_ranks, through_data):
    def check(comm):
        model = training.DataParallel(layers(2), comm)
        with warnings_given() as warned:
            for step in range(4):
                model.zero_grad()
                plain_loss(model, comm.rank, step).backward()
                for param in list(model.parameters())[: 1 if (step, comm.rank) == (1, 0) else 4]:
                    (param.data if through_data else param.detach()).sub_(param.grad)
        return len(warned), flat(model.parameters()).tolist()

    first, second = on_ranks(2, check)
    assert first == second and first[0] == 1


def test_steady_training_sends_nothing_for_this_and_a_harmless_write_is_let_pass(on_ranks):
    def check(comm):
        model, sent = training.DataParallel(layers(1), comm), []
        optimizer = torch.optim.Adam(model.parameters())
        with warnings_given() as warned:
            for step in range(6):
                if (step, comm.rank) == (4, 1):
                    model.load_state_dict(copy.deepcopy(model.state_dict()))
                before = comm.bytes_sent
                plain_loss(model, comm.rank, step).backward()
                optimizer.step()
                sent.append(comm.bytes_sent - before)
        return sent[2:4], warned

    assert on_ranks(2, check) == [([4 * 72] * 2, [])] * 2


def with_experts(seed):
    torch.manual_seed(seed)
    experts = nn.Sequential(nn.Linear(8, 8))
    experts.register_buffer("label", torch.tensor(seed))
    return nn.Sequential(layers(1), experts)


@pytest.mark.parametrize("kind", REPLICAS)
def test_a_part_that_is_wrapped_on_a_subgroup_is_left_to_that_wrapper(cluster, kind):
    def check(comm):
        pair, net = comm.split(comm.rank % 2), with_experts(comm.rank)
        for _ in range(2):  # as when the cell is run again
            REPLICAS[kind](net[1], pair)
            model = REPLICAS[kind](net, comm)
        shared = with_experts(0)[0]
        alone = [nn.Sequential(shared, with_experts(seed)[1]) for seed in range(2)]
        torch.testing.assert_close(net.state_dict(), alone[comm.rank % 2].state_dict())
        plain_loss(model, comm.rank, 0).backward()
        whole_batch(lambda _, r, s: plain_loss(alone[r % 2], r, s), None, comm, 0).backward()
        for part, scale in ((0, 1), (1, 2)):  # an expert's mean is over half as many ranks
            ours, theirs = (
                flat(p.grad for p in n[part].parameters()) for n in (net, alone[comm.rank % 2])
            )
            torch.testing.assert_close(ours, scale * theirs)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        optimizer.step()
        with warnings_given() as calm:
            plain_loss(model, comm.rank, 1).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        with pytest.warns(UserWarning, match="clip by a norm"):
            plain_loss(model, comm.rank, 2).backward()
        return calm, int(net[1].label)

    assert cluster.run(check) == [([], 0), ([], 1)] * 2


def test_what_would_overwrite_such_a_part_is_refused(cluster):
    def check(comm):
        pair, net = comm.split(comm.rank % 2), with_experts(comm.rank)
        training.DataParallel(net[1], pair)
        with pytest.raises(ValueError, match="1 has a wrapper of its own"):
            training.ShardedDataParallel(net, comm, stage=3)
        with pytest.raises(ValueError, match="averaged among only some"):
            training.ShardedOptimizer(net.parameters(), comm, torch.optim.Adam)
        torch.testing.assert_close(net[1].state_dict(), with_experts(comm.rank % 2)[1].state_dict())

        whole = training.DataParallel(with_experts(comm.rank), comm)
        with pytest.raises(ValueError, match="Wrap the part first"):
            training.DataParallel(whole.module[1], pair)
        whole.close()
        whole.module[1] = part = training.ShardedDataParallel(
            with_experts(comm.rank)[1], pair, stage=3
        )
        plain_loss(training.DataParallel(whole.module, comm), comm.rank, 0).backward()
        return int(part.full_state_dict()["label"])

    assert cluster.run(check) == [0, 1] * 2
