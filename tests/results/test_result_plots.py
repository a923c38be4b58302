import io

import made_up
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from collab.results import Result

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def lines(ax):
    named = {line.get_label(): line for line in ax.get_lines()}
    return {label: line for label, line in named.items() if not label.startswith("_child")}


def footnote(ax):
    return " ".join(ax.texts[-1].get_text().split())


def test_bandwidth_says_what_was_measured_on_what():
    result = made_up.bandwidth(["fp32", "1bit"], device="cuda", gpu="H100", shared_gpu=True)
    result.table.loc[21, "link_kept_up"] = False
    settings = dict(matplotlib.rcParams)
    ax = result.plot()
    assert dict(matplotlib.rcParams) == settings
    np.testing.assert_allclose(lines(ax)["fp32"].get_ydata(), result.table["busbw_gb_s"][:11])
    assert "GB/s" in ax.get_ylabel() and "emulated 1 Gbit/s" in ax.get_title()
    for words in ("4 ranks on H100", "Oversubscribed", "Shared GPU", "1bit, bandwidth is uncompr"):
        assert words in footnote(ax)
    (hollow,) = [line for line in ax.get_lines() if line.get_linestyle() == "None"]
    assert list(hollow.get_xdata()) == [4**13]
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx(result.table["busbw_gb_s"][10] / 0.9)


def test_one_rank_has_no_bus_bandwidth_to_show():
    result = made_up.bandwidth(n=1)
    assert result.plot().get_ylabel().startswith("Algorithm")
    ax = result.plot(y="busbw")
    assert ax.get_yscale() == "linear" and "bus bandwidth is zero" in footnote(ax)


def test_models_are_drawn_and_named():
    result = made_up.bandwidth()
    result.table.loc[4, "seconds"] *= 30
    ax = result.plot(y="seconds", model=True)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), made_up.bandwidth().table["seconds"], 1e-4)
    assert list(lines(ax)) == ["fp32: 50 µs, 125 MB/s"]
    too_few = made_up.bandwidth(sizes=(8, 64)).plot(model=True)
    assert lines(too_few)["fp32: no fit"].get_linestyle() == "None"
    ax = result.predict([8, 100_000]).plot()
    assert ax.get_title().startswith("Model") and "not a measurement" in footnote(ax)
    assert list(lines(ax)["fp32 (model)"].get_xdata()) == [8, 100_000]
    measured, modelled = lines((result + result.predict(64)).plot())
    assert "model" in modelled and "model" not in measured


def test_a_method_has_one_colour_and_no_two_lines_look_alike():
    first = lines(made_up.bandwidth(["mine", "1bit"]).plot())
    second = lines(made_up.convergence([("1bit", 1), ("fp32", 1), ("mine", 1)]).plot())
    assert all(first[name].get_color() == second[name].get_color() for name in first)

    names = ["fp32", "adam", "topk", "recursive-doubling", *(f"try {i}" for i in range(50))]
    crowded = made_up.convergence([(name, 1) for name in names], seeds=[0]).plot()
    twice = made_up.bandwidth(n=2).labelled("a").plot()
    made_up.bandwidth(["adam"]).plot(twice)
    for ax, count in ((crowded, len(names)), (twice, 2)):
        looks = {(x.get_color(), x.get_linestyle(), x.get_marker()) for x in lines(ax).values()}
        assert len(looks) == len(ax.get_legend().get_texts()) - (ax is twice) == count


def test_labels_stay_text():
    names = ["_hidden", r"$\oops$", "_child"]
    result = made_up.convergence([(name, 1) for name in names]).labelled("$a^$")
    result.meta["settings"]["workload"] = "$_$"
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        result.plot().figure.savefig(svg, format="svg")
    for text in (*names, "$a^$", "Training on $_$"):
        assert f">{text}" in svg.getvalue()


def test_rates_get_a_band_each_and_divergence_is_marked():
    table = made_up.convergence([("adam", 0.1)]).table
    fast = table.assign(lr=0.1)
    fast.loc[(fast["seed"] == 0) & (fast["step"] > 100), "loss"] = np.nan
    fast.loc[(fast["seed"] == 1) & (fast["step"] > 200), "loss"] = 1e30
    fast.loc[(fast["seed"] == 2) & (fast["step"] == 300), "loss"] = 1e9
    ax = Result(pd.concat([table.assign(lr=0.01), fast]), {"kind": "convergence"}).plot()
    assert list(lines(ax)) == ["lr 0.01", "lr 0.1 (diverged on 2 of 3 seeds)"]
    np.testing.assert_allclose(lines(ax)["lr 0.01"].get_ydata(), table["loss"][table["seed"] == 1])
    assert [x.get_xdata()[0] for x in ax.get_lines() if x.get_marker() == "X"] == [100, 200]
    assert ax.get_ylim()[1] < 100


def test_accuracy_is_drawn_where_it_was_measured():
    ax = made_up.convergence().plot(x="bytes", y="accuracy")
    assert list(lines(ax)["1bit"].get_xdata()) == [900 * step for step in range(0, 601, 100)]


@pytest.mark.parametrize("layout", [None, "constrained"])
def test_footnotes_keep_to_their_cell_in_a_grid(layout):
    figure, axes = plt.subplots(2, 2, figsize=(10, 9), layout=layout)
    for ax in axes[:, 0]:
        assert made_up.bandwidth(["fp32", "1bit"]).plot(ax) is ax
    for ax in axes[:, 1]:
        made_up.convergence().plot(ax, errors=True)
    figure.canvas.draw()
    assert [len(panel.get_lines()) for panel in figure.axes[4:]] == [2, 2]
    notes = [text.get_window_extent() for ax in figure.axes for text in ax.texts]
    others = [item.get_window_extent() for ax in figure.axes for item in (ax, ax.xaxis.label)]
    others += [ax.title.get_window_extent() for ax in axes.flat]
    assert len(notes) == 4
    for note in notes:
        assert note.y0 >= 0 and note.x1 <= figure.bbox.x1
        assert note.count_overlaps([*others, *notes]) == 1


def test_the_least_a_table_needs():
    table = {"method": "mine", "step": [0, 1], "loss": [np.nan, np.inf]}
    ax = Result(table, {"kind": "convergence"}).plot(errors=True)
    ax.figure.canvas.draw()
    assert list(lines(ax)) == ["mine (diverged)"]


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        (made_up.bandwidth(), {"y": "speed"}, "y must be one of 'busbw'"),
        (made_up.convergence(), {"x": "time"}, "'seconds'"),
        (Result({"method": ["a"]}, {"kind": "convergence"}), {}, "needs the columns.*step"),
        (Result({}, {"kind": "bandwidth"}), {}, "no rows"),
        (Result({}, {"kind": "other"}), {}, "'other' has no plot"),
    ],
)
def test_a_plot_that_cannot_be_drawn_says_why_and_opens_no_figure(result, options, message):
    with pytest.raises(ValueError, match=message):
        result.plot(**options)
    assert not plt.get_fignums()
