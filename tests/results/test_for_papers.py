"""Summaries, tables and figures that go into a paper."""

import math
import re

import made_up
import matplotlib
import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from PIL import Image

from collab.results import Result, explore_step_time, export
from collab.results.plots.frame import Footnote, labelled_lines
from collab.results.plots.styles import STYLES

matplotlib.use("agg")
SEVEN = ["adam", "1bit-adam", "powersgd", "demo", "diloco", "streaming-diloco", "mine"]


def runs(**curves):
    """For each method, the losses of each seed at steps 0, 10, 20 and so on."""
    rows = [
        {"method": method, "seed": seed, "step": 10 * index, "loss": loss}
        | {"held_out_loss": loss + 1, "total_bytes_sent": 1024 * index}
        | {"elapsed_seconds": index * (seed + 1) / 2}
        for method, seeds in curves.items()
        for seed, curve in enumerate(seeds)
        for index, loss in enumerate(curve)
    ]
    return Result(rows, {"kind": "convergence"})


KNOWN = runs(
    good=[[9, 2, 1], [9, 3, 2], [9, 8, 6]],
    bad=[[9, 8, 7], [9, 1, math.nan], [9, 8, 8]],
)


def test_the_summary_has_the_spread_over_seeds():
    end = KNOWN.summary()
    assert list(end.loc["good", ["loss_min", "loss", "loss_max"]]) == [1, 2, 6]
    assert list(end.loc["bad", ["held_out_loss", "held_out_loss_max"]]) == [9, math.inf]
    good = KNOWN.summary(spread="std").loc["good"]
    assert (good["loss"], good["loss_std"]) == (3, pytest.approx(7**0.5))


def test_a_metric_that_is_named_like_a_spread_keeps_its_values():
    result = Result(KNOWN.table.assign(norm=1.0, norm_max=5.0), KNOWN.meta)
    assert list(result.summary().loc["good", ["norm", "norm_max"]]) == [1, 5]
    assert "| 1.00 |     5.00 |" in result.to_markdown(columns=["norm", "norm_max"])


def test_the_cost_of_a_target_counts_the_seeds_that_never_reach_it():
    costs = ["steps_to_target", "bytes_to_target", "seconds_to_target", "reached"]
    end = KNOWN.summary(2)
    assert list(end.loc["good", costs]) == [20, 2048, 2, 2]
    assert list(end.loc["bad", costs]) == [math.inf, math.inf, math.inf, 1]
    assert list(end["steps_to_target_min"]) == [10, 10]
    assert KNOWN.summary(2, y="held_out_loss")["steps_to_target_min"]["good"] == 20
    assert made_up.convergence().summary(0.9, y="accuracy")["steps_to_target"]["fp32"] == 300


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "2"}, "target must be a value of loss"),
        ({"target": 1, "y": "accuracy"}, "has no accuracy"),
        ({"y": "bleu"}, "one of 'loss', 'held_out_loss'"),
        ({"spread": "iqr"}, "'range', 'std'"),
        ({"columns": ["los"]}, "Did you mean 'loss'"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        KNOWN.to_latex(**options)


def test_a_latex_table_is_ready_to_paste(tmp_path):
    options = {"columns": {"method": "Method", "loss": "Loss", "bytes_to_target": "Sent"}}
    options |= {"target": 2, "title": "100% of runs"}
    expected = r"""% Needs \usepackage{booktabs,graphicx}
\begin{table}
\centering
\caption{100\% of runs. Medians of 3 seeds, with their range. The target is training loss 2.}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%
\begin{tabular}{lrr}
\toprule
Method &                    Loss &                   Sent \\
\midrule
good   &     2.00 (1.00 to 6.00) & 2 KiB (1 KiB to never) \\
bad    & 8.00 (7.00 to $\infty$) & never (1 KiB to never) \\
\bottomrule
\end{tabular}}
\end{table}
"""
    assert KNOWN.to_latex(**options) == expected
    assert KNOWN.export(tmp_path / "table.tex", x="bytes", **options).read_text() == expected
    assert r"3.00 $\pm$ 2.65" in KNOWN.to_latex(spread="std")
    assert r"\begin{table}" not in KNOWN.to_latex(footnote=False)


LABELS = {
    "top_1% & $5 #2": r"top\_1\% \& \$5 \#2",
    r"\input{x}": r"\textbackslash{}input\{x\}",
    "[a]*b* --c": "{[}a{]}{*}b{*} -{}-c",
    "<b>|`x`~^": r"\textless{}b\textgreater{}\textbar{}\textasciigrave{}x\textasciigrave{}"
    r"\textasciitilde{}\textasciicircum{}",
    "_a_ __b__ c_d": r"\_a\_ \_\_b\_\_ c\_d",
    "β=0.9,\nΔ": r"$\beta$=0.9, $\Delta$",
    "[link](x) &amp; \\|": r"{[}link{]}(x) \&amp; \textbackslash{}\textbar{}",
}


def test_labels_stay_text_in_both_kinds_of_table(tmp_path):
    result = runs(**{label: [[2, 1]] for label in LABELS})
    latex = result.to_latex(columns="method").splitlines()[5:-2]
    assert [line.removesuffix(r"\\").strip() for line in latex] == list(LABELS.values())
    text = result.export(tmp_path / "table.md", columns=["method"]).read_text("utf-8")
    tokens = MarkdownIt("js-default", {"html": True}).parse(text)
    cells = [token.children for token in tokens if token.type == "inline"][1:]
    assert [[part.content for part in cell] for cell in cells] == [
        [label.replace("\n", " ")] for label in LABELS
    ]


@pytest.mark.parametrize(
    "kind", ["bandwidth", "step_time", "trace", "buckets", "memory", "layouts"]
)
def test_every_result_has_a_table_that_says_how_it_was_measured(kind):
    result = getattr(made_up, kind)()
    text = result.to_markdown()
    expected = len(result.summary() if hasattr(result, "summary") else result.table)
    assert MarkdownIt("js-default").render(text).count("<tr>") == expected + 1
    assert "Laptop CPU" in text and ("emulated" in text) == (kind in ("bandwidth", "buckets"))


def test_a_table_keeps_the_labels_of_its_rows():
    assert "\n| mine |" in made_up.expert_load().labelled("mine").to_markdown()


@pytest.mark.parametrize("kind", ["pipeline", "prediction", "layouts"])
def test_a_paper_figure_of_what_was_not_measured_says_so(kind):
    with drawn(getattr(made_up, kind)()) as (figure, _):
        assert re.search("(?i)predict|not a measurement", " ".join(small_print(figure)))


def seven(**settings):
    result = made_up.convergence([(name, 0.1 + 0.02 * k) for k, name in enumerate(SEVEN)])
    result.meta["settings"] |= settings
    return result


def drawn(result, title=None, **options):
    return export._drawn(result, STYLES["paper"], None, options, title)


def test_seven_methods_differ_without_colour():
    with drawn(seven()) as (figure, _):
        lines = labelled_lines(figure.axes[0])
        assert len({line.get_marker() for line in lines} - {""}) == 7
        assert len({str(line._unscaled_dash_pattern) for line in lines}) == 7
    bars = [made_up.step_time().where(method="1bit").table.assign(method=name) for name in SEVEN]
    with drawn(Result(pd.concat(bars), {"kind": "step_time"})) as (figure, _):
        keys = figure.axes[0].get_legend().legend_handles[:7]
        assert len({key.get_marker() for key in keys}) == len(figure.axes[0].collections) == 7


@pytest.mark.parametrize(("size", "least"), [(None, 0.65), ((3.25, 2.6), 0.5)])
def test_a_paper_figure_is_mostly_plot_and_stays_on_its_page(tmp_path, size, least):
    with drawn(seven(), size=size) as (figure, _):
        export._fix_layout(figure)
        assert np.prod(figure.axes[0].get_position().size) > least
    with Image.open(seven().export(tmp_path / "plot.png", "paper", size=size)) as picture:
        ink = np.asarray(picture.convert("L")) < 250
    assert ink.shape[1] == 300 * (size[0] if size else 6.5)
    for inked in (ink.any(axis=0), ink.any(axis=1)):
        first, last = np.flatnonzero(inked)[[0, -1]]
        assert 0 < first < 30 and 1 < len(inked) - last < 30  # margins under a tenth of an inch


def small_print(figure):
    return [text for note in figure.findobj(Footnote) for text in note.sentences]


def test_a_paper_figure_takes_labels_and_has_no_title_but_hides_no_caveat():
    with drawn(seven(), xlabel="Updates", ylabel="$ lost", errors=True) as (figure, words):
        top, bottom = figure.axes
        assert (top.get_title(), top.get_ylabel(), bottom.get_xlabel()) == (
            "",
            r"\$ lost",
            "Updates",
        )
        assert not small_print(figure) and "digits" in words.caption and "Laptop" in words.caption
    with drawn(seven(link="1 Gbit/s")) as (figure, _):
        assert small_print(figure) == ["The link is emulated: 1 Gbit/s."]
    with drawn(explore_step_time(), footnote=False) as (figure, _):
        assert small_print(figure) == ["Model: a training step."]
    with drawn(seven(), footnote=True) as (figure, _):
        assert "Laptop CPU" in small_print(figure)[0]
    with export._drawn(seven(), STYLES["slide"], None, {}, "") as (figure, _):
        assert not figure.axes[0].get_title() and small_print(figure)
