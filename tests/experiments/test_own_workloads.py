"""What a researcher brings: datasets, loaders, dict batches, and the settings of a real recipe."""

import math
from collections import UserDict
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import collab
from collab.experiments import Workload, convergence

ONCE = {"seeds": [0], "steps": 6, "every": 3}


def linear():
    import torch

    return torch.nn.Linear(3, 1)


def rows(count=16):
    inputs = np.random.default_rng(0).standard_normal((count, 3)).astype(np.float32)
    return inputs, inputs @ np.float32([1, -2, 0.5])


def numbered(count):
    return [(np.float32([row, 0, 0]), 0.0) for row in range(count)]


def losses(result):
    return {label: list(run["loss"]) for label, run in result.table.groupby("method")}


def loader(count=22, batch_size=2, **options):
    from torch.utils.data import DataLoader

    return DataLoader(numbered(count), batch_size, **options)


def sharded_loader(comm):
    from torch.utils.data import DistributedSampler

    return loader(24, sampler=DistributedSampler(range(24), comm.size, comm.rank))


def stream(first=0, stride=1):
    from itertools import count

    from torch.utils.data import IterableDataset

    class Endless(IterableDataset):
        def __iter__(self):
            return ((np.float32([row, 0, 0]), 0.0) for row in count(first, stride))

    return Endless()


def seen(comm, workload, steps, seed=0):
    """The numbers of the rows that this rank trains on, with dropout's draws in between."""
    import torch

    from collab.experiments.on_ranks.trainer import Task

    task, found = Task(comm, workload, {}), []
    batches = task.data.batches(seed)
    for _ in range(steps):
        torch.rand(comm.rank + 1)
        found += next(batches)[0][:, 0].int().tolist()
    notes, doubts = task.remarks()
    return found, notes + doubts


@pytest.mark.parametrize(
    ("data", "count", "dealt"),
    [
        (numbered(22), 22, False),
        (partial(loader, shuffle=True), 22, True),
        (lambda: (batch for batch in loader(shuffle=True)), 22, True),
        (sharded_loader, 24, False),
    ],
    ids=["dataset", "blind loader", "generator", "sharded loader"],
)
def test_the_ranks_share_every_epoch_between_them(cluster, data, count, dealt):
    workload = Workload(linear, data, batch_size=2)
    found, notes = zip(*cluster.run(seen, workload, count // 2), strict=True)
    assert list(np.bincount(np.ravel(found))) == [4] * count  # four epochs, to the row
    assert len(set(np.ravel([mine[:4] for mine in found]))) == 16
    assert found[0][:4] != found[0][6:10], "every epoch has the same order"
    assert [("dealt out" in note) for note in notes[0]] == [True] * dealt
    again, other = (cluster.run(seen, workload, count // 2, seed)[0][0] for seed in (0, 1))
    assert again == found[0] != other


@pytest.mark.parametrize(
    ("data", "second_rank"),
    [
        (lambda: stream(), [2, 3, 10, 11]),
        (lambda comm: stream(comm.rank, comm.size), [1, 5, 9, 13]),
    ],
)
def test_an_endless_stream_is_shared_and_sampled(cluster, data, second_rank):
    found, notes = cluster.run(seen, Workload(linear, data, batch_size=2, evaluation_rows=16), 2)[1]
    assert found == second_rank and "sample of 16 rows" in notes[-1]


def test_a_loader_that_cannot_be_repeated_is_pointed_out(cluster):
    def unseeded():
        return loader(sampler=np.random.default_rng().permutation(22).tolist())

    with pytest.warns(UserWarning, match="other batches each time.*may share rows"):
        convergence(cluster, Workload(linear, unseeded, lr=1e-4), methods="fp32", **ONCE)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda comm: stream(comm.rank % 2, 2), "gives some ranks the same batches"),
        (partial(loader, 5), "too few batches for 4 ranks"),
        (lambda: 3, "gave 3, not a DataLoader"),
        (numbered(3), "3 rows cannot be shared"),
        ([{"input": [1.0] * length} for length in range(1, 9)], "pass collate="),
        ([{"input": [1.0] * 3}] * 8, r"no loss to train on.*keys \['input'\]"),
        ([{"a": 1.0, "b": 2.0}] * 8, r"keys \['a', 'b'\], and the model's forward takes"),
    ],
)
def test_data_that_cannot_be_trained_on_says_why(cluster, data, message):
    with pytest.raises(collab.RankError, match=message):
        convergence(cluster, Workload(linear, data, batch_size=2), methods="fp32", **ONCE)


def with_own_loss(wrap):
    import torch

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return wrap(torch.nn.functional.mse_loss(super().forward(x)[:, 0], labels))

    return Model(3, 1)


def taking_the_batch():
    import torch

    class Model(torch.nn.Linear):
        def forward(self, batch):
            return (super().forward(batch["x"])[:, 0] - batch["labels"]).square().mean()

    return Model(3, 1)


def squeezing():
    """For a batch of one row it gives a lone number, which is no loss."""
    model = linear()
    model.register_forward_hook(lambda module, inputs, outputs: outputs.squeeze())
    return model


def test_every_form_of_batch_and_output_trains_alike(cluster):
    def collate(rows):
        from torch.utils.data import default_collate

        return UserDict(default_collate(rows))  # as a BatchEncoding is

    def squared_error(outputs, batch):
        return (outputs[:, 0] - batch["wanted"]).square().mean()

    inputs, targets = rows(23)
    dicts = [{"x": x, "labels": y, "id": "text"} for x, y in zip(inputs, targets, strict=True)]
    columns = {"input": inputs.tolist(), "wanted": targets.tolist()}
    forms = [
        Workload(linear, list(zip(inputs, targets, strict=True))),
        Workload(linear, {"pixels": inputs, "label": targets}),
        Workload(squeezing, list(zip(inputs, targets, strict=True))),
        Workload(taking_the_batch, dicts),
        Workload(linear, columns, loss=squared_error),
        Workload(partial(with_own_loss, lambda x: SimpleNamespace(loss=x)), dicts, collate=collate),
        Workload(partial(with_own_loss, lambda x: {"loss": x}), dicts),
        Workload(partial(with_own_loss, lambda x: x), dicts),
    ]
    forms = [replace(form, held_out=form.data, batch_size=4) for form in forms]
    first, *rest = (convergence(cluster, form, methods="fp32", **ONCE).table for form in forms)
    for table in rest:
        np.testing.assert_allclose(table["loss"], first["loss"], rtol=1e-5)
        np.testing.assert_allclose(table["held_out_loss"], first["loss"], rtol=1e-5)
    # Before the first step it is the loss of all 23 rows, each counted once.
    whole = convergence(cluster, Workload(linear, (inputs, targets)), methods="fp32", **ONCE)
    assert first["loss"][0] == pytest.approx(whole.table["loss"][0]) and first["loss"][2] < 1


def test_a_tensor_that_the_model_is_not_given_is_pointed_out(cluster):
    inputs, targets = rows()
    workload = Workload(linear, {"input": inputs, "mask": inputs, "labels": targets})
    with pytest.warns(UserWarning, match="does not name mask"):
        convergence(cluster, workload, methods="fp32", **ONCE)


@pytest.mark.slow
def test_a_loaders_workers_give_the_same_batches_and_end_with_the_sweep(cluster):
    def children(comm):
        import psutil

        return len(psutil.Process().children())

    before = cluster.run(children)
    workload = Workload(linear, partial(loader, 64, shuffle=True, num_workers=1), lr=1e-4)
    found = losses(convergence(cluster, workload, methods={"a": "fp32", "b": "fp32"}, **ONCE))
    assert found["a"] == found["b"] and found["a"][-1] < found["a"][0]
    assert cluster.run(children) == before


def test_evaluating_changes_neither_dropout_nor_the_batches(cluster):
    def model():
        from torch import nn

        return nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 1))

    def shuffled():
        from torch.utils.data import DataLoader

        return DataLoader(list(zip(*rows(32), strict=True)), 2, shuffle=True)

    run = partial(convergence, cluster, Workload(model, shuffled), steps=6, seeds=[0])
    often, rarely = (losses(run(methods={"a": "fp32", "b": "fp32"}, every=k)) for k in (1, 6))
    assert often["a"] == often["b"] and often["a"][::6] == rarely["a"]


def in_one_process(comm, make_optimizer, shares, clip):
    """The losses of the same recipe, written out with torch alone."""
    import torch

    torch.manual_seed(0)
    model, (inputs, targets) = linear(), map(torch.from_numpy, rows())
    optimizer = make_optimizer(list(model.parameters()))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, shares.__getitem__)
    found = []
    for step in range(len(shares)):
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(model(inputs)[:, 0], targets)).backward()
        found.append(loss.item())
        if step < len(shares) - 1:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step(), scheduler.step()
    return found


def stock(name, params, **options):
    import torch

    return getattr(torch.optim, name)(params, **options)


COSINE = [0, 0.5, *((1 + math.cos(math.pi * k / 4)) / 2 for k in range(5))]


@pytest.mark.parametrize(
    ("optimizer", "schedule", "shares"),
    [
        ("AdamW", "cosine", COSINE),
        ("SGD", "linear", [0, 0.5, 1, 0.75, 0.5, 0.25, 0]),
        ("SGD", "constant", [0, 0.5, 1, 1, 1, 1, 1]),
    ],
)
def test_a_recipe_trains_as_it_would_in_one_process(cluster, optimizer, schedule, shares):
    settings = {"lr": 0.2, "weight_decay": 0.3}
    workload = Workload(
        linear,
        list(zip(*rows(), strict=True)),
        batch_size=2,
        accumulate=2,  # so a step of four ranks is one epoch
        optimizer=optimizer.lower(),
        schedule=schedule,
        schedule_warmup=2,
        clip=3.5,
        **settings,
    )
    result = convergence(cluster, workload, methods="fp32", seeds=[0], steps=6, every=1)
    expected = cluster.run(in_one_process, partial(stock, optimizer, **settings), shares, 3.5)[0]
    np.testing.assert_allclose(result.table["loss"], expected, rtol=1e-4)
    assert list(result.table["total_bytes_sent"]) == [24 * step for step in range(7)]


def in_groups(params):
    weight, bias = params
    groups = [{"params": [weight]}, {"params": [bias], "weight_decay": 0, "lr": 0.02}]
    return stock("AdamW", groups, lr=0.1, weight_decay=0.5, betas=(0.5, 0.8))


def halving(optimizer):
    from torch.optim.lr_scheduler import StepLR

    return StepLR(optimizer, 2, 0.5)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "recipe",
    [
        {"optimizer": "adamw", "lr": 0.1, "weight_decay": 0.5, "schedule": "cosine"},
        {"optimizer": in_groups, "schedule": halving},
    ],
)
def test_named_optimizers_take_the_recipe(cluster, recipe):
    # With the same rows everywhere, a rank's own gradient is the mean, and so is clipped alike.
    data = tuple(np.concatenate([part] * 4) for part in rows(4))
    workload = Workload(linear, data, batch_size=None, clip=2, **recipe)
    methods = ["fp32", "adam", "1bit-adam", "local-sgd"]
    result = convergence(cluster, workload, methods=methods, warmup=6, local_steps=2, **ONCE)
    found = losses(result)
    for method in methods:
        assert found[method] == pytest.approx(found["fp32"], rel=1e-4), method
    assert set(result.table["lr"]) == {0.1}
    assert "With 1bit-adam, local-sgd each rank clips its own gradient" in repr(result)


def test_a_method_says_what_it_drops(cluster):
    def own(params, comm):
        return stock("SGD", params, lr=0.1)

    for recipe, methods, words in [
        ({"optimizer": partial(stock, "SGD", lr=0.1, momentum=0.9)}, "1bit-adam", "lr, momentum"),
        ({"optimizer": partial(stock, "Adam", weight_decay=0.1)}, "adam", "weight_decay"),
        ({"optimizer": in_groups}, "demo", "betas, eps"),
        ({"optimizer": "adamw"}, {"mine": own}, "weight_decay"),
    ]:
        with pytest.warns(UserWarning, match=f"drops these of the workload's settings: {words}.$"):
            convergence(cluster, Workload(linear, rows(), **recipe), methods=methods, **ONCE)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_methods_that_communicate_less_train_by_name(cluster):
    local = ["local-sgd", "diloco", "streaming-diloco", "diloco-int8", "diloco-1bit"]
    options = {"steps": 20, "every": 10, "local_steps": 5, "seeds": [0]}
    result = convergence(cluster, "digits-shuffled", methods=["fp32", *local, "demo"], **options)
    end = result.summary().droplevel("lr")  # DeMo has a rate of its own
    shares = end["total_bytes_sent"] / end["total_bytes_sent"]["fp32"]
    assert list(shares[local]) == pytest.approx([0.2, 0.2, 0.2, 0.05, 0.2 / 31], rel=0.15)
    assert shares["demo"] < 0.2 and (end["loss"] < result.table["loss"][0]).all()
    assert end["loss"]["diloco"] < end["loss"]["local-sgd"]  # by its outer momentum

    one_step = convergence(cluster, methods=["fp32", "local-sgd"], local_steps=1, **ONCE)
    assert losses(one_step)["local-sgd"] == pytest.approx(losses(one_step)["fp32"], rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": iter([1])}, "read only once"),
        ({"data": []}, "no rows"),
        ({"data": "train.csv"}, "a Dataset, or a function"),
        ({"data": {"x": [1, 2], "labels": [1]}}, "columns of one length"),
        ({"collate": list}, "data is a pair"),
        ({"schedule": "cosin"}, "Did you mean 'cosine'"),
        ({"schedule_warmup": 5}, "needs schedule="),
        ({"clip": 0}, "clip must be"),
        ({"accumulate": 0}, "accumulate must be"),
        ({"weight_decay": -1}, "weight_decay must be"),
        ({"weight_decay": 0.1, "optimizer": in_groups}, "give it there"),
    ],
)
def test_a_bad_recipe_is_refused(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        replace(Workload(linear, rows()), **changes)


@pytest.mark.gpu
def test_dict_batches_reach_the_gpu(gpu_cluster):
    inputs, targets = rows()
    workload = Workload(linear, {"x": inputs, "labels": targets}, clip=1, schedule="cosine")
    result = convergence(gpu_cluster, workload, methods=["fp32", "diloco"], local_steps=3, **ONCE)
    assert all(run[-1] < run[0] for run in losses(result).values())
