import io
import os
import signal
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import collab
from collab.compression import CompressedAllreduce, ExactMean, OneBit, TopK
from collab.experiments import Workload, convergence
from collab.experiments.workloads.datasets import digits_table

DIGITS_PARAMETERS = 64 * 64 + 64 + 64 * 10 + 10
RING_BYTES = 2 * 3 * DIGITS_PARAMETERS  # 2(n-1)/n of four bytes each
ONE_BIT_BYTES = 2 * 3 * (-(-DIGITS_PARAMETERS // 32) + 4)
SHORT = {"steps": 6, "every": 3, "seeds": [0]}


def losses(result):
    return {label: list(rows["loss"]) for label, rows in result.table.groupby("method")}


def linear():
    import torch

    return torch.nn.Linear(3, 1)


def rows(count=16):
    inputs = np.random.default_rng(0).standard_normal((count, 3))
    return inputs, inputs @ [1.0, -2.0, 0.5]


def test_error_feedback_rescues_one_bit_on_sorted_digits(cluster, tmp_path):
    result = convergence(cluster, "digits", seeds=[0])
    end = result.summary()
    assert list(end.index) == ["fp32", "1bit", "1bit-no-ef"]
    assert end["loss"]["fp32"] < 0.2 and end["accuracy"]["fp32"] > 0.9
    assert end["loss"]["1bit"] == pytest.approx(end["loss"]["fp32"], rel=0.05)
    assert end["loss"]["1bit-no-ef"] >= 5 * end["loss"]["fp32"]

    table = result.table.set_index("method")
    assert list(result.table.columns[:8]) == [
        *("method", "seed", "step", "loss", "worker_error_norm", "server_error_norm"),
        *("total_bytes_sent", "elapsed_seconds"),
    ]
    for method, per_step in (("fp32", RING_BYTES), ("1bit", ONE_BIT_BYTES)):
        run = table.loc[method]  # to the byte, so evaluation adds none
        assert list(run["total_bytes_sent"]) == [per_step * step for step in range(0, 601, 20)]
        assert run["elapsed_seconds"].is_monotonic_increasing
    errors = table.query("step > 0")[["worker_error_norm", "server_error_norm"]]
    assert (errors.loc["1bit"] > 0).all(axis=None) and not errors.drop("1bit").any(axis=None)
    assert result.meta["settings"]["scale"] == "rms"
    assert collab.load(result.save(tmp_path / "digits.json")).table.equals(result.table)

    heavy = {"pandas", "matplotlib"}
    assert cluster.run(lambda comm: heavy & set(sys.modules)) == [set()] * 4


@pytest.mark.slow
def test_one_bit_adam_matches_adam_on_the_transformer_and_naive_compression_does_not(cluster):
    methods = ["adam", "1bit-adam", "naive-adam"]
    result = convergence(cluster, "characters", methods=methods, seeds=[0], every=60)
    end = result.summary()["loss"]
    assert end["1bit-adam"] == pytest.approx(end["adam"], rel=0.03)
    assert end["naive-adam"] > 1.08 * end["adam"]
    warm = result.table.query("step == 60")
    assert result.meta["settings"]["warmup"] == 60
    np.testing.assert_allclose(warm["loss"], warm["loss"].iloc[0], rtol=1e-3)


def test_the_loss_is_that_of_all_rows_after_gradient_descent_on_all_rows(cluster):
    def from_zero():
        model = linear()
        model.weight.data.zero_(), model.bias.data.zero_()
        return model

    inputs, targets = rows()
    workload = Workload(from_zero, (inputs, targets), batch_size=None, lr=0.1)
    result = convergence(cluster, workload, methods=["fp32"], steps=5, every=2, seeds=[0])
    inputs, weights, expected = np.c_[inputs, np.ones(16)], np.zeros(4), []
    for _ in range(6):
        expected.append(np.mean((inputs @ weights - targets) ** 2))
        weights -= 0.1 * 2 * inputs.T @ (inputs @ weights - targets) / 16
    assert list(result.table["step"]) == [0, 2, 4, 5]
    np.testing.assert_allclose(result.table["loss"], np.take(expected, [0, 2, 4, 5]), rtol=1e-5)
    assert result.table["accuracy"].isna().all()


def test_every_way_to_give_a_method_sees_the_same_start_and_batches(cluster):
    def stock_sgd(params, comm):
        import torch

        return torch.optim.SGD(params, lr=0.1)

    cluster.push(on_the_ranks=OneBit())
    methods = {"exact": "fp32", "class": ExactMean, "optimizer": stock_sgd, "name": "1bit"}
    methods |= {"compressor": OneBit(), "ref": cluster.ref("on_the_ranks")}
    methods |= {"factory": partial(CompressedAllreduce, compressor=OneBit())}
    found = losses(convergence(cluster, "digits", methods=methods, **SHORT))
    assert found["exact"] == found["class"] == pytest.approx(found["optimizer"])
    assert found["name"] == found["compressor"] == found["ref"] == found["factory"]
    assert found["name"][0] == found["exact"][0] and found["name"][1] != found["exact"][1]


def test_all_optimizers_share_the_warm_up_and_then_compress(cluster):
    methods = ["adam", "naive-adam", "1bit-adam", "01-adam", "lamb", "1bit-lamb", "powersgd"]
    result = convergence(cluster, methods=methods, steps=16, warmup=8, every=8, seeds=[0])
    sent = result.table.pivot(index="step", columns="method", values="total_bytes_sent")
    np.testing.assert_allclose(sent.loc[8], 8 * RING_BYTES, rtol=0.001)
    later = sent.loc[16] - sent.loc[8]
    assert later["adam"] == later["lamb"] == 8 * RING_BYTES
    assert later["naive-adam"] == later["1bit-adam"] == later["1bit-lamb"] == 8 * ONE_BIT_BYTES
    assert 0 < later["01-adam"] <= 8 * ONE_BIT_BYTES
    assert later["powersgd"] < 8 * RING_BYTES / 4
    reports = [entry for entry in result.meta["freeze_reports"] if entry["method"] == "1bit-adam"]
    assert any("floor" in entry["report"] for entry in reports)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_diverged_run_is_recorded_and_the_sweep_goes_on(cluster):
    result = convergence(
        cluster, "least-squares", methods=["fp32"], lr=[1e6, 0.05], steps=20, every=2, seeds=[3, 4]
    )
    ends = result.table.groupby(["lr", "seed"]).tail(1).set_index("lr")
    assert ends.loc[1e6, "diverged"].all() and (ends.loc[1e6, "step"] < 20).all()
    assert not ends.loc[0.05, "diverged"].any() and (ends.loc[0.05, "step"] == 20).all()
    assert ends.loc[0.05, "loss"].nunique() == 2
    assert list(result.summary()["diverged"]) == [2, 0]
    assert result.summary()["loss"]["fp32", 1e6] == np.inf

    from matplotlib.figure import Figure

    for x in ("step", "bytes", "seconds"):  # the last healthy point is at 0, on a log axis too
        ax = result.plot(Figure().add_subplot(), x=x)
        ax.figure.savefig(io.BytesIO())
        assert "diverged on 2 of 2" in ax.get_legend().get_texts()[0].get_text()


def test_an_optimizer_that_gives_up_has_diverged(cluster):
    def reckless(params, comm):
        from collab.training import OneBitAdam

        return OneBitAdam(params, comm, lr=1e30, freeze_step=50, max_skips=5)

    workload = Workload(linear, rows())
    result = convergence(cluster, workload, methods={"x": reckless}, steps=40, every=40, seeds=[0])
    assert result.table["diverged"].all() and 5 <= result.table["step"].max() < 40


def test_a_link_slows_training_but_not_evaluation(cluster):
    options = {"methods": ["fp32"], "steps": 2, "every": 1, "seeds": [0]}
    result = convergence(cluster, "digits", link="1 Mbit/s", **options)
    assert result.table["elapsed_seconds"].iloc[-1] >= 2 * RING_BYTES * 8 / 1e6
    assert set(result.table["link"]) == {"1 Mbit/s"}


class FailsInSecondRun:
    """A reducer factory that leaves the trial and the first run alone."""

    def __init__(self, failure):
        self.failure, self.made = failure, 0

    def __call__(self, comm):
        self.made += 1
        if self.made == 3:
            self.failure(comm)
        return ExactMean(comm)


def test_an_interrupt_keeps_the_finished_runs(cluster):
    def interrupt(comm, notebook=os.getpid()):  # noqa: B008
        if comm.rank == 0:
            os.kill(notebook, signal.SIGINT)
        while True:
            comm.barrier()

    methods = {"mine": FailsInSecondRun(interrupt)}
    with pytest.warns(UserWarning, match="after 1 of 3 runs"):
        result = convergence(cluster, methods=methods, steps=4, seeds=[5, 6, 7])
    assert result.meta["interrupted"] and set(result.table["seed"]) == {5}
    assert result.table["step"].max() == 4
    assert cluster.listeners == [] and cluster.run(lambda comm: comm.allreduce(1)) == [4] * 4


def test_a_failure_keeps_the_finished_runs(cluster):
    methods = {"mine": FailsInSecondRun(lambda comm: 1 / 0)}
    with pytest.raises(collab.RankError, match=r"(?s)ZeroDivision.*after 1 of 2 runs") as caught:
        convergence(cluster, methods=methods, steps=4, seeds=[5, 6])
    assert set(caught.value.result.table["seed"]) == {5}


def test_an_optimizer_that_never_communicates_is_pointed_out(cluster):
    class Alone:
        def __init__(self, params, comm):
            self.param_groups = [{"params": params}]

        def step(self):
            pass

    with pytest.warns(UserWarning, match="mine sent nothing"):
        convergence(cluster, methods={"mine": Alone}, **SHORT)


def test_replicas_that_differ_are_pointed_out(cluster):
    class HalfTheMean(ExactMean):
        def __call__(self, x):
            super().__call__(x[: len(x) // 2])
            return x

    methods = {"fp32": "fp32", "half": HalfTheMean, "01-adam": "01-adam"}
    with pytest.warns(UserWarning, match="With half the replicas differ") as caught:
        result = convergence(cluster, methods=methods, steps=7, warmup=1, every=7, seeds=[0])
    assert len(caught) == 1 and caught[0].filename == __file__
    assert "With half the replicas differ" in repr(result)


def test_a_sharded_optimizer_is_given_the_mean(cluster):
    def sharded(params, comm):
        from torch.optim import Adam

        from collab.training import ShardedOptimizer

        return ShardedOptimizer(params, comm, Adam, lr=0.003)

    found = losses(convergence(cluster, methods={"adam": "adam", "zero": sharded}, **SHORT))
    assert found["zero"] == pytest.approx(found["adam"], rel=1e-5)


def test_a_reducer_may_return_the_mean_in_a_new_array(cluster):
    class Copying(ExactMean):
        def __call__(self, x):
            return super().__call__(np.asarray(x).copy())

    class Clipped(ExactMean):
        def __call__(self, x):
            return super().__call__(x)[:3]

    found = losses(convergence(cluster, methods={"fp32": "fp32", "mine": Copying}, **SHORT))
    assert found["mine"] == found["fp32"]
    timed = collab.experiments.bandwidth(cluster, methods=Copying, sizes=64, seconds="1 ms")
    assert list(timed.table["wire_bytes"]) == [96]
    with pytest.raises(collab.RankError, match=r"returned shape \(3,\)"):
        convergence(cluster, methods={"mine": Clipped}, **SHORT)


def scheduled(rate, schedule, params):
    import torch
    from torch.optim import lr_scheduler

    optimizer = torch.optim.SGD(params, rate)
    (group,), steps = optimizer.param_groups, iter(range(99))
    if schedule == "warm-up":
        advance = lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 4, 1)).step
    elif schedule == "decay":
        advance = lr_scheduler.StepLR(optimizer, 2, 0.5).step
    elif schedule == "cycle":
        advance = lr_scheduler.OneCycleLR(optimizer, rate, total_steps=10).step
    else:  # by hand, from this step on

        def advance():
            if next(steps) >= schedule:
                group["lr"] = rate

    optimizer.register_step_post_hook(lambda *_: advance())
    return optimizer


@pytest.mark.parametrize("schedule", ["warm-up", "decay", "cycle"])
def test_a_swept_rate_scales_the_schedule(cluster, schedule):
    def trained(own_rate, **options):
        workload = Workload(linear, rows(), optimizer=partial(scheduled, own_rate, schedule))
        return convergence(cluster, workload, methods=["fp32"], **SHORT, **options).table

    swept, built = trained(0.2, lr=0.01), trained(0.01)
    np.testing.assert_allclose(swept["loss"], built["loss"], rtol=1e-6)
    assert list(swept["lr"]) == list(built["lr"]) == [0.01] * 3


def test_a_schedule_that_replaces_the_swept_rate_is_found(cluster):
    at_once, later = (
        Workload(linear, rows(), optimizer=partial(scheduled, 0.1, step)) for step in (0, 3)
    )
    with pytest.raises(collab.RankError, match="lr= would have no effect on method 'fp32'"):
        convergence(cluster, at_once, methods=["fp32"], lr=0.01, **SHORT)
    with pytest.warns(UserWarning, match="fp32 sets rates of its own"):
        convergence(cluster, later, methods=["fp32"], lr=[0.001, 0.01], **SHORT)


@pytest.mark.parametrize("dtype", [float, int])
def test_held_out_rows_give_their_loss_where_there_is_no_accuracy(cluster, dtype):
    def loss(outputs, targets):
        return (0 * outputs[:, 0] + targets).mean()

    data, held_out = ((rows()[0], np.full(16, value, dtype)) for value in (0, 3))
    workload = Workload(linear, data, held_out=held_out, loss=loss)
    with pytest.warns(UserWarning, match="no accuracy.*held_out_loss"):
        end = convergence(cluster, workload, methods=["fp32"], **SHORT).summary()
    assert (end["loss"]["fp32"], end["held_out_loss"]["fp32"]) == (0, 3) and "accuracy" not in end


def test_a_model_and_data_may_live_on_the_ranks_and_are_left_alone(cluster):
    def define(comm):
        import torch
        from IPython import get_ipython

        model = linear()
        data = tuple(map(torch.from_numpy, (part.astype("float32") for part in rows(10))))
        get_ipython().user_ns.update(own_model=model, own_data=data)
        return model.weight.tolist(), torch.get_rng_state().tolist()

    def look(comm, model):
        import torch

        return model.weight.tolist(), torch.get_rng_state().tolist()

    before, model = cluster.run(define), cluster.ref("own_model")
    workload = Workload(model, cluster.ref("own_data"), name="mine")
    found = losses(convergence(cluster, workload, methods={"a": "fp32", "b": "fp32"}, **SHORT))
    assert found["a"] == found["b"] and found["a"][-1] < found["a"][0]
    assert cluster.run(look, model) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workload": "digit"}, "no workload 'digit'.*Did you mean 'digits'"),
        ({"workload": linear}, r"Workload\(model, data\)"),
        ({"workload": "gpt"}, "meant for GPUs"),
        ({"methods": ["fp32", "1-bit"]}, "Did you mean '1bit'"),
        ({"methods": OneBit()}, "must be a list"),
        ({"methods": []}, "empty"),
        ({"methods": ["fp32", "fp32"]}, "twice"),
        ({"methods": [TopK(0.1)]}, "needs a label"),
        ({"methods": {"x": TopK}}, "pass an instance"),
        ({"methods": {"x": ExactMean(None)}}, "every run needs a new one"),
        ({"methods": {"x": CompressedAllreduce}}, r"needs the arguments \(comm, compressor\)"),
        ({"methods": {"x": lambda params: None}}, "optimizer factory"),
        ({"methods": {"x": 3}}, "method 'x' is 3"),
        ({"seeds": 3}, "must be a list"),
        ({"seeds": [-1]}, "seed must be a whole number"),
        ({"steps": 0}, "steps must be"),
        ({"every": 1.5}, "every must be"),
        ({"lr": [0.1, float("nan")]}, "learning rate"),
        ({"methods": ["1bit-adam"], "warmup": 0}, "warmup cannot be 0"),
        ({"link": "fast"}, "presets"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_sent(cluster, options, message):
    before = cluster.run(lambda comm: comm.bytes_sent)
    with pytest.raises((TypeError, ValueError), match=message):
        convergence(cluster, **options)
    assert cluster.run(lambda comm: comm.bytes_sent) == before


def test_a_faulty_last_method_is_found_before_the_first_is_trained(cluster):
    methods = {"fine": "fp32", "faulty": lambda params, comm: "no optimizer"}
    with pytest.raises(collab.RankError, match=r"'faulty' returned 'no optimizer'"):
        convergence(cluster, methods=methods, steps=10**9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": (np.zeros(3), np.zeros(4))}, "3 inputs and 4 targets"),
        ({"data": np.zeros((2, 3))}, "pair"),
        ({"held_out": ([1], [2])}, "arrays or tensors"),
        ({"model": "mlp"}, "function that makes"),
        ({"optimizer": "lion"}, "no optimizer 'lion'"),
        ({"lr": {"Adam": 1}}, "Did you mean 'adam'"),
        ({"batch_size": 0}, "batch_size"),
    ],
)
def test_a_bad_workload_is_refused(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        replace(Workload(linear, rows()), **changes)


def check_built_in_workloads(comm):
    import torch

    by_label, shuffled = Workload.named("digits"), Workload.named("digits-shuffled")
    assert len(by_label.data[0]) == 1440 and len(by_label.held_out[0]) == 357
    assert list(by_label.data[1]) == sorted(shuffled.data[1]) != list(shuffled.data[1])
    with torch.device("meta"):
        for name, millions in (("wide-mlp", 4), ("gpt", 85)):
            workload = Workload.named(name)
            model = workload.model()
            assert sum(param.numel() for param in model.parameters()) // 10**6 == millions
    text = Workload.named("characters")
    model, window = text.model(), torch.from_numpy(text.data[0][:1].copy())
    np.testing.assert_array_equal(text.data[0][:, 1:], text.data[1][:, :-1])
    torch.testing.assert_close(model(window)[:, :9], model(window[:, :9]))  # it cannot see ahead


def test_the_digits_are_the_published_ones():
    table = digits_table()
    assert table.shape == (1797, 65) and table[:, :-1].sum() == 561_718
    assert list(np.bincount(table[:, -1])) == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]


def test_the_built_in_workloads(on_ranks):
    on_ranks(1, check_built_in_workloads)  # where torch is loaded already


@pytest.mark.gpu
def test_error_feedback_rescues_one_bit_on_a_gpu(gpu_cluster):
    end = convergence(gpu_cluster, "digits", seeds=[0]).summary()["loss"]
    assert end["1bit"] == pytest.approx(end["fp32"], rel=0.05)
    assert end["1bit-no-ef"] > 1.5 * end["fp32"]


@pytest.mark.gpu(needs="the speed to train 85 million parameters")
def test_the_gpt_preset_trains(gpu_cluster):
    result = convergence(gpu_cluster, "gpt", methods=["adam", "1bit"], steps=20, seeds=[0])
    assert all(run[-1] < run[0] for run in losses(result).values())
