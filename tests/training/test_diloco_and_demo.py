"""DiLoCo and DeMo against their definitions, worked out in one process, and their bytes."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from training_support import (
    SHAPES,
    assert_identical,
    calls_made,
    flat,
    new_params,
    same_on_all_ranks,
    set_gradients,
    through_a_file,
    warnings_given,
)

from collab.training import DataParallel, DeMo, DiLoCo, OneBitAdam, ShardedDataParallel

LOCAL_SGD = {"outer_lr": 1, "outer_momentum": 0}
CHECKPOINTS = Path(__file__).with_name("diloco_and_demo_version_1.pt")


def diloco(params, comm, inner=torch.optim.AdamW, **options):
    return DiLoCo(inner(params, lr=0.05), comm, **({"every": 3} | options))


def demo(params, comm, **options):
    return DeMo(params, comm, **({"lr": 0.05, "topk": 2, "tile": 4} | options))


def streaming(params, comm):
    return diloco(params, comm, fragments=2, reducer="1bit")


both = pytest.mark.parametrize("make", [diloco, demo])


def train(optimizer, params, steps, rank=None):
    """Returns the bytes that each step sent."""
    comm, sent = optimizer.comm, []
    for _ in range(steps):
        set_gradients(params, comm.rank if rank is None else rank, optimizer.steps)
        before = comm.bytes_sent
        optimizer.step()
        sent.append(comm.bytes_sent - before)
    return sent


def diloco_by_definition(comm, inner, steps, turns, every, outer_lr=0.7, outer_momentum=0.9):
    """This rank's weights. Tensor i meets at step turns[i], with torch's SGD as the outer step."""
    shared, replicas = new_params(comm), [new_params(comm) for _ in range(comm.size)]
    inners = [inner(params, lr=0.05) for params in replicas]
    outer = torch.optim.SGD(shared, outer_lr, outer_momentum, nesterov=bool(outer_momentum))
    for step in range(steps):
        for rank, params in enumerate(replicas):
            set_gradients(params, rank, step)
            inners[rank].step()
        due = [i for i, turn in enumerate(turns) if (step + 1 - turn) % every == 0]
        outer.zero_grad()
        for i in due:
            shared[i].grad = (shared[i] - sum(each[i] for each in replicas) / comm.size).detach()
        outer.step()
        for i in due:
            for params in replicas:
                params[i].data.copy_(shared[i])
    return flat(replicas[comm.rank])


def diloco_identities(comm):
    for options, turns in (({}, [4] * 4), (LOCAL_SGD, [4] * 4), ({"fragments": 2}, [2, 4, 4, 4])):
        params = new_params(comm, seed=comm.rank)
        optimizer = diloco(params, comm, every=4, **options)
        train(optimizer, params, 11)
        outer = {key: value for key, value in options.items() if key != "fragments"}
        expected = diloco_by_definition(comm, torch.optim.AdamW, 11, turns, 4, **outer)
        assert_close(flat(params), expected, rtol=0, atol=1e-5)
        assert not optimizer.in_sync and not same_on_all_ranks(comm, params)
        optimizer.synchronize()
        assert optimizer.in_sync and same_on_all_ranks(comm, params)

    params, exact = new_params(comm), new_params(comm)
    train(diloco(params, comm, torch.optim.SGD, every=1, **LOCAL_SGD), params, 5)
    for step in range(5):  # data parallel
        set_gradients(exact, comm.rank, step)
        for param in exact:
            param.data -= 0.05 * comm.allreduce(param.grad, "mean")
    assert_close(flat(params), flat(exact), rtol=0, atol=1e-5)


def test_diloco_is_nesterov_outside_and_has_local_sgd_and_data_parallel_as_cases(on_ranks):
    on_ranks(3, diloco_identities)


def diloco_bytes(comm):
    def sent(**options):
        params = [*new_params(comm, [(32, 32)] * 4), torch.zeros(999)]  # the last is frozen
        optimizer = diloco(params, comm, every=4, **options)
        with calls_made(comm) as calls:
            return train(optimizer, params[:4], 8), calls

    return sent(), sent(fragments=4), sent(reducer="int8"), sent(reducer="powersgd")


def test_diloco_sends_the_model_once_a_period_and_fragments_cut_only_the_peak(on_ranks):
    whole, streamed, int8, low_rank = on_ranks(2, diloco_bytes)[0]
    assert whole == ([0, 0, 0, 4 * 4096] * 2, ["allreduce"] * 2)
    assert streamed == ([4096] * 8, ["allreduce"] * 8)
    assert int8[0] == [0, 0, 0, 4096 + 16 * 4] * 2
    assert low_rank[0] == [0, 0, 0, 4 * 4 * 4 * (32 + 32)] * 2


def dct_matrix(n):
    rows = [[math.cos(math.pi * k * (2 * i + 1) / (2 * n)) for i in range(n)] for k in range(n)]
    return np.array(rows) * np.sqrt([[1 / n]] + [[2 / n]] * (n - 1))


def demo_by_definition(weights, momenta, gradients, height, width, lr=0.05):
    """One step on a matrix, in place, with a loop over the tiles."""
    basis = np.kron(dct_matrix(height), dct_matrix(width))
    for row in range(0, weights.shape[0], height):
        for column in range(0, weights.shape[1], width):
            tile, sent = np.s_[row : row + height, column : column + width], {}
            for momentum, gradient in zip(momenta, gradients, strict=True):
                momentum[tile] = 0.999 * momentum[tile] + lr * gradient[tile]
                spectrum = basis @ momentum[tile].ravel()
                for k in np.argsort(-abs(spectrum))[:2]:
                    sent.setdefault(k, []).append(spectrum[k])
                    momentum[tile] -= (spectrum[k] * basis[k]).reshape(height, width)
            mean = sum(np.mean(values) * basis[k] for k, values in sent.items())
            weights[tile] -= lr * np.sign(mean).reshape(height, width)


def demo_identities(comm):
    cases = [((8, 6), (8, 6), (4, 3)), ((12,), (1, 12), (1, 4)), ((4, 2, 4), (4, 8), (4, 4))]
    for shape, matrix, tile in [*cases, ((), (1, 1), (1, 1))]:
        (param,) = new_params(comm, [shape], torch.float64, seed=comm.rank)
        optimizer = demo([param], comm)
        weights, momenta = flat([param]).numpy().reshape(matrix), np.zeros((comm.size, *matrix))
        for step in range(6):
            gradients = np.random.default_rng(step).normal(size=momenta.shape)
            param.grad = torch.tensor(gradients[comm.rank]).reshape(shape)
            optimizer.step()
            demo_by_definition(weights, momenta, gradients, *tile)
        assert_close(flat([param]).numpy(), weights.ravel())
        assert_close(flat([optimizer.state[param]["momentum"]]).numpy(), momenta[comm.rank].ravel())
        assert same_on_all_ranks(comm, [param])


def test_demo_follows_its_definition(on_ranks):
    on_ranks(3, demo_identities)


def demo_bytes(comm):
    params = new_params(comm, [(128, 100), (20,), (0, 3)])
    optimizer = DeMo(params, comm, lr=0.01)
    with calls_made(comm) as calls:
        return train(optimizer, params, 2), calls


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_demo_sends_six_bytes_a_coefficient_to_every_other_rank(on_ranks, ranks):
    kept = 2 * 2 * 32 + 20  # four tiles of 64 by 50, and a vector that is shorter than topk
    assert on_ranks(ranks, demo_bytes)[0] == ([(ranks - 1) * 6 * kept] * 2, ["allgather"] * 2)


def resumes(comm, make, dtype):
    def new():
        params = new_params(comm, dtype=dtype)
        optimizer = make(params, comm)
        return params, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def go_on(params, optimizer, scheduler, until):
        while optimizer.steps < until:
            train(optimizer, params, 1)
            scheduler.step()
        return {"weights": flat(params), "lr": optimizer.param_groups[0]["lr"]}

    params, optimizer, scheduler = run = new()
    stops = []
    for stop in (0, 3, 4):
        go_on(*run, stop)
        weights = [param.detach().clone() for param in params]
        stops.append((weights, optimizer.state_dict(), scheduler.state_dict()))
    expected = go_on(*run, 8)
    assert expected["lr"] == pytest.approx(0.05 * 0.9**8)
    for stop in stops:
        params, optimizer, scheduler = run = new()
        weights, saved, schedule = through_a_file(stop)
        optimizer.load_state_dict(saved)
        scheduler.load_state_dict(schedule)
        for param, weight in zip(params, weights, strict=True):
            param.data.copy_(weight)
        assert_identical(go_on(*run, 8), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [diloco, streaming, demo])
def test_resuming_is_bit_identical(on_ranks, make, dtype):
    on_ranks(2, resumes, make, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("make", [streaming, demo])
def test_on_a_gpu(gpu_cluster, make):
    gpu_cluster.run(resumes, make, torch.float32)


def stopped_and_finished(comm, make):
    params = new_params(comm)
    optimizer = make(params, comm)
    train(optimizer, params, 4)
    stopped = [param.detach().clone() for param in params], optimizer.state_dict()
    train(optimizer, params, 4)
    return *stopped, flat(params)


def from_version_1(comm, make):
    weights, saved, finished = torch.load(CHECKPOINTS, weights_only=True)[make.__name__][comm.rank]
    params = [torch.nn.Parameter(weight) for weight in weights]
    optimizer = make(params, comm)
    optimizer.load_state_dict(saved)
    train(optimizer, params, 4)
    assert_close(flat(params), finished, rtol=0, atol=1e-5)


@pytest.mark.parametrize("make", [streaming, demo])
def test_checkpoints_of_version_1_still_load(on_ranks, make):
    """The file holds what `stopped_and_finished` gave on two ranks."""
    on_ranks(2, from_version_1, make)


def other_checkpoints(comm, make):
    weights, saved, _ = stopped_and_finished(comm, make)
    alone, params = comm.split(comm.rank), new_params(comm)
    optimizer = make(params, alone)
    with warnings_given() as given:
        optimizer.load_state_dict(saved)
    assert "saved with 2 ranks and there are now 1" in given[0]
    assert optimizer.steps == 4 and optimizer.error_norms() == (0, 0)
    train(optimizer, params, 3)

    params = new_params(comm, [(5, 3), *SHAPES[1:]])
    optimizer, before = make(params, comm), flat(params)
    for state, message in (
        (saved, "shape"),
        (saved | {"collab": saved["collab"] | {"version": 2}}, "format version 2"),
        (torch.optim.SGD(weights).state_dict(), "not a state_dict"),
    ):
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
    assert optimizer.steps == 0 and flat(params).equal(before)
    if make is streaming:
        with pytest.raises(ValueError, match="saved with fragments=2, and this DiLoCo has frag"):
            diloco(new_params(comm), comm).load_state_dict(saved)


@pytest.mark.parametrize("make", [streaming, demo])
def test_a_checkpoint_of_other_ranks_is_explained_and_of_another_model_refused(on_ranks, make):
    on_ranks(2, other_checkpoints, make)


def groups_and_missing_gradients(comm, make):
    slow, idle, lopsided, late = params = new_params(comm, [(4, 4)] * 4)
    start = [param.detach().clone() for param in params]
    optimizer = make([{"params": [slow], "lr": 0}, {"params": [idle, lopsided]}], comm)
    for step in range(9):
        if step == 4:
            late.data += comm.rank
            optimizer.add_param_group({"params": [late]})
        optimizer.zero_grad()
        set_gradients([slow, late, lopsided][: 3 - comm.rank], comm.rank, step)
        assert optimizer.step(lambda: "the loss") == "the loss"
    moved = [not param.equal(old) for param, old in zip(params, start, strict=True)]
    assert moved == [False, False, True, True] and same_on_all_ranks(comm, params)

    lopsided.requires_grad_(False).grad = None
    frozen = lopsided.clone()
    train(optimizer, [late], 3)
    assert lopsided.equal(frozen)


@both
def test_groups_and_parameters_with_no_gradient(on_ranks, make):
    on_ranks(2, groups_and_missing_gradients, make)


def non_finite(comm, make):
    params = new_params(comm)
    optimizer = make(params, comm, max_skips=3)

    def bad_step():
        set_gradients(params, comm.rank, 0)
        params[1].grad[2] = math.inf if comm.rank else 0
        optimizer.step()

    before = flat(params)
    bad_step()
    skips = comm.rank == 1 or make is demo
    assert flat(params).equal(before) == skips and optimizer.skipped_steps == skips
    train(optimizer, params, 2)
    shared = flat(params)
    assert shared.isfinite().all() and same_on_all_ranks(comm, params)
    bad_step(), bad_step()
    with pytest.raises(FloatingPointError, match="not finite"):
        bad_step()
    assert flat(params).equal(shared)
    train(optimizer, params, 3)
    assert (flat(params) != shared).all() and same_on_all_ranks(comm, params)


@both
def test_a_non_finite_gradient_is_skipped_and_many_raise_on_all_ranks(on_ranks, make):
    on_ranks(2, non_finite, make)


def scaled(comm, make):
    results = []
    for enabled in (False, True):
        params, scaler = new_params(comm), torch.amp.GradScaler("cpu", enabled=enabled)
        optimizer = make(params, comm)
        for step in range(7):
            optimizer.zero_grad()
            weight = math.inf if (step, comm.rank) == (2, 1) else 1 + comm.rank
            scaler.scale(sum((weight * param).square().sum() for param in params)).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append(flat(params))
    assert_close(*results)


@both
def test_a_grad_scaler_that_overflows_on_one_rank(on_ranks, make):
    on_ranks(2, scaled, make)


def edited(comm, make):
    params, fresh = new_params(comm), new_params(comm, seed=5)
    optimizer = make(params, comm)
    for param, loaded in zip(params, fresh, strict=True):
        param.data.copy_(loaded)
    train(optimizer, params, 3)
    train(make(fresh, comm), fresh, 3)
    assert flat(params).equal(flat(fresh))
    params[0].data += comm.rank
    with warnings_given() as given:
        train(optimizer, params, 3)
    assert len(given) == 1 and "moved apart" in given[0] and same_on_all_ranks(comm, params)


@both
def test_weights_loaded_later_are_followed_and_made_equal(on_ranks, make):
    on_ranks(2, edited, make)


def interrupted(comm, make):
    """Leaves the ranks where an interrupt may: DiLoCo's at several steps, and schedules apart."""
    import __main__

    params = new_params(comm)
    optimizer = make(params, comm)
    inner = getattr(optimizer, "optimizer", optimizer)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, 0.9)
    __main__.interrupted_run = params, optimizer, scheduler
    for step in range(4 + (comm.rank % 2 if make is diloco else 0)):
        train(optimizer, params, 1)
        if step < 3 or comm.rank % 2:
            scheduler.step()


def carries_on(comm):
    import __main__

    params, optimizer, scheduler = vars(__main__).pop("interrupted_run")
    with warnings_given() as given:
        for _ in range(4):
            train(optimizer, params, 1)
            scheduler.step()
            comm.allreduce(0.0)  # as for printing the loss: it would meet another rank's outer step
    assert len(given) == 1 and "interrupt" in given[0] and same_on_all_ranks(comm, params)
    return optimizer.steps, scheduler.last_epoch


@pytest.mark.parametrize(("make", "steps"), [(diloco, 9), (demo, 8)])
def test_the_next_cell_brings_interrupted_ranks_level(cluster, make, steps):
    cluster.run(interrupted, make)
    assert cluster.run(carries_on) == [(steps, steps)] * 4


def with_wrappers(comm, make):
    def run(model, optimizer, rows):
        for step in range(6):
            optimizer.zero_grad()
            x = torch.randn(4, 3, generator=torch.Generator().manual_seed(step))
            model(x[rows]).square().mean().backward()
            optimizer.step()
        return flat(model.parameters())

    def linear():
        torch.manual_seed(0)
        return torch.nn.Linear(3, 4)

    wrapped = DataParallel(linear(), comm)
    with pytest.raises(ValueError, match="cannot be paired with DataParallel"):
        make(wrapped.parameters(), comm)
    model = linear()
    optimizer = make(model.parameters(), comm)
    with pytest.raises(ValueError, match="first delete the optimizer"):
        DataParallel(model, comm)
    del optimizer

    mesh = comm.mesh(islands=2, dp=2)
    island, model, wrapped = mesh["islands"].rank, linear(), DataParallel(linear(), mesh["dp"])
    rows = [2 * island, 2 * island + 1]
    expected = run(model, make(model.parameters(), mesh["islands"]), rows)
    assert_close(run(wrapped, make(wrapped.parameters(), mesh["islands"]), [comm.rank]), expected)
    if make is diloco:
        sharded = ShardedDataParallel(linear(), mesh["dp"], stage=2)
        run(sharded, make(sharded.parameters(), mesh["islands"]), [comm.rank])
        assert_close(flat(sharded.full_state_dict().values()), expected)


@both
def test_a_wrapper_is_refused_on_the_same_ranks_and_works_within_islands(cluster, make):
    cluster.run(with_wrappers, make)


def refusals(comm):
    params = new_params(comm)
    for make, options, message in (
        (diloco, {"every": 0}, "every must be a whole number"),
        (diloco, {"outer_momentum": 1}, "outer_momentum must be .* below 1"),
        (diloco, {"outer_lr": math.nan}, "outer_lr must be"),
        (diloco, {"fragments": 5}, "as many trainable tensors, and there are 4"),
        (diloco, {"reducer": "int9"}, "Did you mean 'int8'"),
        (diloco, {"inner": lambda p, lr: OneBitAdam(p, comm, freeze_step=1)}, "at every step"),
        (demo, {"topk": 0}, "topk must be"),
        (demo, {"tile": 1.5}, "tile must be"),
        (demo, {"decay": 1.1}, "decay must be at most 1"),
        (demo, {"lr": -1}, "lr must be"),
    ):
        with pytest.raises(ValueError, match=message):
            make(params, comm, **options)
    with pytest.raises(TypeError, match="first argument is the inner optimizer"):
        DiLoCo(params, comm, every=2)
    first = diloco(params, comm)
    assert DiLoCo(first, comm, every=5).optimizer is first.optimizer


def test_bad_settings(on_ranks):
    on_ranks(1, refusals)
