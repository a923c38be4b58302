import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import collab
from collab.compression import ExactMean
from collab.experiments import Workload, step_time

PARAMETERS = 4810


class Dawdler(ExactMean):
    """Keeps no clock of its own."""

    codec_seconds = property()

    def __call__(self, x):
        time.sleep(0.03)
        return super().__call__(x)


def test_a_step_is_split_on_each_link(cluster, tmp_path):
    methods = {"fp32": "fp32", "1bit": "1bit", "1bit-adam": "1bit-adam", "slow": Dawdler}
    result = step_time(cluster, "digits", methods=methods, links=["1 Tbit/s", "4 Mbit/s"], steps=2)
    table = result.table
    assert list(table["link"][:2]) == ["4 Mbit/s", "1 Tbit/s"]
    parts = table[["compute_seconds", "codec_seconds", "wire_seconds"]]
    np.testing.assert_allclose(parts.sum(axis=1), table["seconds"])

    slow = table[table["link"] == "4 Mbit/s"].set_index("method")
    assert list(slow["wire_bytes"]) == [6 * PARAMETERS, 930, 930, 6 * PARAMETERS]
    assert (slow["wire_seconds"] >= 0.9 * slow["wire_bytes"] * 8 / 4e6).all()
    assert list(slow["codec_seconds"] > 0) == [False, True, True, True]
    assert slow["codec_seconds"]["slow"] >= 0.03
    assert result.break_even()["slow"] == 0 < result.break_even()["1bit"]
    assert collab.load(result.save(tmp_path / "t.json")).break_even().equals(result.break_even())
    assert cluster.run(lambda comm: bool(comm.log.ops)) == [False] * 4


class LocalSteps:
    def __init__(self, period, params, comm):
        self.period, self.comm, self.steps = period, comm, 0
        self.param_groups = [{"params": params}]

    def step(self):
        self.steps += 1
        for param in self.param_groups[0]["params"]:
            param.data -= 0.01 * param.grad
            if self.steps % self.period == 0:
                self.comm.allreduce(param.data, "mean")


@pytest.mark.parametrize("steps", [1, 17])
def test_a_method_with_a_period_is_timed_over_whole_cycles(cluster, steps):
    methods = {"every 10": partial(LocalSteps, 10), "01-adam": "01-adam"}
    result = step_time(cluster, "digits", methods=methods, links=["1 Gbit/s"], steps=steps)
    assert list(result.table["period"]) == [10, 16]
    # 0/1 Adam's 15 local steps each agree on one byte, in six messages among the four ranks.
    expected = [6 * PARAMETERS / 10, (930 + 15 * 6 / 4) / 16]
    assert list(result.table["wire_bytes"]) == pytest.approx(expected)
    assert "whole cycles of 10 steps" in repr(result)


def test_local_steps_are_timed_over_their_period(cluster):
    methods = ["fp32", "local-sgd", "streaming-diloco", "diloco-1bit", "demo"]
    options = {"links": ["1 Gbit/s"], "steps": 1, "local_steps": 6}
    table = step_time(cluster, "digits", methods=methods, **options).table.set_index("method")
    assert list(table["period"]) == [1, 6, 6, 6, 1]
    assert list(table["wire_bytes"][1:4]) == pytest.approx([PARAMETERS, PARAMETERS, 930 / 6], 0.01)
    assert list(table["codec_seconds"] > 0) == [False, False, False, True, True]


def test_an_optimizer_frozen_early_lasts_through_the_search_for_its_period(cluster):
    workload = replace(Workload.named("digits"), lr=1.0)
    table = step_time(cluster, workload, methods=["01-adam"], links=["1 Gbit/s"], steps=1).table
    assert list(table["period"]) == [16]


@pytest.mark.slow
def test_a_long_period_is_waited_for_and_an_endless_one_is_pointed_out(cluster):
    methods = {"rare": partial(LocalSteps, 60), "never": partial(LocalSteps, 10**9)}
    with pytest.warns(UserWarning, match="never did not settle.*replicas differ"):
        table = step_time(cluster, "digits", methods=methods, links=["1 Gbit/s"], steps=1).table
    assert list(table["wire_bytes"]) == [6 * PARAMETERS / 60, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"links": "1 Gbit/s"}, "must be a list"),
        ({"links": ["1 Gbit/s", "1000 Mbit/s"]}, "twice"),
        ({"methods": ["fp4"]}, "no method 'fp4'"),
        ({"steps": 0}, "steps must be"),
    ],
)
def test_bad_arguments_are_refused(cluster, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        step_time(cluster, **options)


def known_times():
    costs = {"fp32": (0, 25e6), "1bit": (0.02, 0), "free": (0, 1e6), "useless": (0.01, 25e6)}
    table = [
        {"method": method, "link_gbit_s": speed, "compute_seconds": 0.01, "codec_seconds": codec}
        | {"wire_seconds": max(sent * 8e-9 / speed, 0.015), "wire_bytes": sent}
        | {"link_kept_up": speed < 100}
        for method, (codec, sent) in costs.items()
        for speed in (1, 10, 100)
    ]
    return collab.Result(table, {"kind": "step_time"})


def test_the_break_even_is_bytes_saved_over_codec_time():
    assert known_times().break_even().to_dict() == pytest.approx(
        {"1bit": 10, "free": np.inf, "useless": 0}
    )
    with pytest.raises(ValueError, match="twice on one link"):
        (known_times() + known_times()).break_even()


def with_extra_compute(*milliseconds):
    """The method saves 200 ms at 1 Gbit/s for 20 ms of codec, and computes for longer."""
    table = [
        {"method": method, "link_gbit_s": speed, "compute_seconds": 0.1 + extra / 1e3}
        | {"codec_seconds": codec, "wire_seconds": sent * 8e-9 / speed, "wire_bytes": sent}
        for speed, more in zip((1, 4, 16), milliseconds, strict=True)
        for method, extra, codec, sent in (("fp32", 0, 0, 25e6), ("mine", more, 0.02, 0))
    ]
    return collab.Result(table, {"kind": "step_time"})


@pytest.mark.parametrize(
    ("extra", "speed"),
    [
        ((80, 80, 80), 2),
        ((380, 380, 380), 0.5),
        ((380, 0, 0), 0.5),  # the formula says 10, over a bar that loses at 1
        ((0, 75, 0), 2.5),
        ((0, 0, -12), 25),
        ((-30, -30, -30), np.inf),
    ],
)
def test_no_bar_contradicts_the_break_even(extra, speed):
    result = with_extra_compute(*extra)
    assert result.break_even()["mine"] == pytest.approx(speed)
    wins = (result.bars()["mine"] < result.bars()["fp32"]).to_dict()
    first_loss = min((link for link, won in wins.items() if not won), default=np.inf)
    assert [link < speed for link in wins] == [link < first_loss for link in wins]


def test_the_caption_owns_up_to_bars_that_cross_twice():
    caption = with_extra_compute(380, 0, 0).caption()
    assert "mine pays below 500 Mbit/s" in caption and "ahead again at 4 Gbit/s" in caption
    assert "mine pays on every link measured" in with_extra_compute(-30, -30, -30).caption()


def test_the_plot_marks_the_break_even_and_what_is_modelled():
    from matplotlib.figure import Figure

    ax = known_times().plot(Figure().add_subplot())
    assert [line.get_xdata()[0] for line in ax.get_lines()] == pytest.approx([10])
    assert [text.get_text() for text in ax.get_legend().get_texts()][:4] == [
        "fp32",
        "1bit: pays below 10 Gbit/s",
        "free: pays on any link",
        "useless: saves no bytes",
    ]
    baseline = [(bar.get_gid(), bar.get_y(), bar.get_height()) for bar in ax.patches[3:6]]
    assert baseline == [
        ("wire", 10, pytest.approx(200)),
        ("wire", 10, pytest.approx(20)),
        ("wire, modelled", 10, pytest.approx(2)),
    ]
    assert "Hollow" in ax.texts[-1].get_text()


@pytest.mark.gpu
def test_a_step_is_split_on_a_gpu(gpu_cluster):
    table = step_time(gpu_cluster, links=["1 Gbit/s"], steps=2).table.set_index("method")
    assert table["wire_seconds"]["fp32"] >= 0.9 * table["wire_bytes"]["fp32"] * 8e-9
    assert table["codec_seconds"]["1bit"] > 0
