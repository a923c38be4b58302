import csv
import io
import math
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import made_up
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from collab.results import Result, explore_step_time, load
from collab.results.convergence import ConvergenceResult
from collab.results.plots import colours
from collab.results.plots.dark import for_dark_page
from collab.results.result import KINDS

matplotlib.use("agg")
SVG = "{http://www.w3.org/2000/svg}"
PLOTS = {
    "bandwidth": (made_up.bandwidth, {"model": True}),
    "convergence": (made_up.convergence, {"errors": True}),
    "step_time": (made_up.step_time, {}),
    "step_model": (lambda: explore_step_time(made_up.step_time()), {}),
    "buckets": (made_up.buckets, {}),
    "memory": (made_up.memory, {}),
    "roofline": (made_up.roofline, {}),
    "expert_load": (made_up.expert_load, {}),
    "pipeline": (made_up.pipeline, {}),
    "prediction": (made_up.prediction, {}),
    "layouts": (made_up.layouts, {}),
    "dry_run": (made_up.dry_run, {}),
    "timeline": (made_up.trace, {}),
    "traffic": (made_up.trace, {"view": "traffic"}),
}


def pixels(path):
    with Image.open(path) as picture:
        return np.asarray(picture.convert("L")), picture.info


@pytest.mark.parametrize("name", PLOTS)
def test_every_plot_is_light_on_dark_and_inside_its_slide(tmp_path, name):
    make, options = PLOTS[name]
    grey, info = pixels(make().export(tmp_path / "plot.png", "dark", **options))
    assert grey.shape[1] / grey.shape[0] == pytest.approx(16 / 9, abs=0.002)
    page = grey[0, 0]
    assert page < 40 and grey.max() > 230
    assert (grey < page - 8).mean() < 0.001, "something is still black"
    for edge in (grey[:4], grey[-4:], grey[:, :4], grey[:, -4:]):
        assert (edge == page).all(), "something runs off the page"
    assert "Horizontal axis" in info["Description"] and "Laptop CPU" in info["Comment"]


def test_every_kind_is_here_and_states_a_finding():
    results = [make() for make, _ in PLOTS.values()]
    assert {result.meta["kind"] for result in results} == set(KINDS)
    for result in results:
        assert any(character.isdigit() for character in result._finding()), result.meta["kind"]


def luminance(rgba):
    rgb = np.asarray(rgba)[..., :3]
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


def test_every_method_stands_out_on_a_dark_page():
    lines = for_dark_page([*colours.METHOD_COLOURS.values()])
    contrast = (luminance(lines) + 0.05) / (luminance(for_dark_page("white")) + 0.05)
    assert contrast.min() > 4.5  # what WCAG asks of text


def test_a_paper_figure_fits_the_text_and_embeds_real_fonts(tmp_path):
    result = made_up.bandwidth()
    pdf = result.export(tmp_path / "plot.PDF", "paper").read_bytes()
    assert b"/MediaBox [ 0 0 468 " in pdf and b"STIXGeneral" in pdf
    assert b"/Type3" not in pdf and b"CreationDate" not in pdf and b"/Subject" in pdf
    assert result.export(tmp_path / "again.pdf", "paper").read_bytes() == pdf


EXPORT_ALL = """
import sys, matplotlib, test_export
matplotlib.rcParams.update({"font.family": "monospace", "savefig.bbox": "tight"})
for name in sys.argv[2:]:
    make, options = test_export.PLOTS[name]
    make().export(f"{sys.argv[1]}/{name}.svg", "slide", **options)
"""


@pytest.mark.parametrize(
    "names", [["convergence"], pytest.param([*PLOTS], marks=pytest.mark.slow)], ids=["one", "all"]
)
def test_svg_is_the_same_in_another_process_with_other_settings(tmp_path, names):
    environment = os.environ | {"PYTHONHASHSEED": "7", "SOURCE_DATE_EPOCH": "86400"}
    command = [sys.executable, "-c", EXPORT_ALL, tmp_path, *names]
    subprocess.run(command, cwd=Path(__file__).parent, env=environment, check=True)
    for name in names:
        make, options = PLOTS[name]
        reloaded = load(make().save(tmp_path / "saved.json"))
        here = reloaded.export(tmp_path / "here.svg", "slide", **options)
        assert here.read_bytes() == (tmp_path / f"{name}.svg").read_bytes(), name


@pytest.mark.filterwarnings("ignore:Glyph")
def test_svg_carries_its_words_whatever_the_labels(tmp_path):
    result = made_up.bandwidth(["<a> & $x$ --> \x07"])
    root = ElementTree.parse(result.export(tmp_path / "plot.svg", footnote=False)).getroot()
    assert root.get("role") == "img"
    assert root.find(f"{SVG}title").text == "allreduce, 4 ranks, emulated 1 Gbit/s, 50 µs"
    assert root.find(f"{SVG}desc").text == result.alt_text().replace("\x07", "")
    assert "<a> & $x$ -->" in root.find(f"{SVG}desc").text
    assert "The link is emulated" in "".join(root.find(f"{SVG}metadata").itertext())


def test_captions_give_the_numbers_that_are_drawn():
    result = made_up.bandwidth(["fp32", "1bit"])
    result.meta["notes"] = "Run in week 3"
    caption = result.caption(footnote=False)
    assert "Peak bus bandwidth: fp32 125 MB/s at 64 MiB, 1bit 2.1 GB/s at 64 MiB." in caption
    for words in ("on Laptop CPU", "link is emulated", "uncompressed-equivalent", "in week 3."):
        assert words in caption
    assert "fp32 301 µs at 64 B and 806 ms at 64 MiB" in result.alt_text(y="seconds")
    assert "A model, not a measurement" in result.predict(64).caption()

    steps = made_up.step_time().caption()
    assert "220 ms with fp32" in steps and "1bit pays below 16 Gbit/s" in steps
    assert "Rank 2 is late" in made_up.trace().caption()
    assert "48 KiB, from rank 0 to rank 1" in made_up.trace().alt_text(view="traffic")


def test_alt_text_follows_the_axes_and_tells_of_divergence():
    result = made_up.convergence()
    table = result.table
    table.loc[(table["method"] == "1bit-no-ef") & (table["step"] > 300), "loss"] = math.nan
    table.loc[(table["method"] == "1bit") & (table["seed"] == 2), "loss"] = math.inf
    words = result.alt_text(x="bytes", errors=True)
    assert words.startswith("Line chart: Training on digits. Horizontal axis: Bytes sent so far")
    assert words.endswith(
        "Final training loss: fp32 0.15 after 16.5 MiB, 1bit 0.156 after 527 KiB (diverged on 1 of "
        "3 seeds), 1bit-no-ef diverged."
    )
    assert "Final held-out accuracy: fp32 94.5%" in result.caption(y="accuracy")


def test_an_export_leaves_the_notebook_as_it_was(tmp_path):
    first, second = plt.figure(), plt.figure()
    plt.figure(first)
    before = dict(matplotlib.rcParams), ConvergenceResult._plots_drawn
    made_up.convergence().export(tmp_path / "plot.svg", "paper")
    assert (dict(matplotlib.rcParams), ConvergenceResult._plots_drawn) == before
    assert plt.get_fignums() == [first.number, second.number] and plt.gcf() is first
    assert made_up.convergence().plot().figure.get_figwidth() == 9
    plt.close("all")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("plot.jpg", {}, r"plot.jpg must end in one of .svg, .pdf, .png, .csv"),
        ("plot.json", {}, r"save\(\) writes the JSON"),
        ("plot.svg", {"style": "poster"}, "'slide', 'paper', 'dark', not 'poster'"),
        ("plot.svg", {"view": "traffic"}, "bandwidth result has no view 'traffic'"),
        ("plot.svg", {"y": "loss"}, "y must be one of"),
    ],
)
def test_a_mistake_is_named_and_the_old_file_stays(tmp_path, name, options, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(ValueError, match=message):
        made_up.bandwidth().export(tmp_path / name, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
    assert not plt.get_fignums()


CHANGED_BY_SPREADSHEETS = [
    *("=1+1", "+ef", "-no-ef", "@SUM(A1)", " =1", "\t=1", "#N/A", "TRUE", "'quoted"),
    *("007", "0.10", "1e-3", "1/32", "1-2", "1:6144", "50%", "$5", "(5)", "MARCH1", "2 pm"),
]
LEFT_ALONE = ["1bit", "01-adam", "1 Gbit/s, 50 µs", "fp32", 'a "b",\nc', "may", "1e", ""]


def test_csv_labels_stay_text(tmp_path):
    labels = [*CHANGED_BY_SPREADSHEETS, *LEFT_ALONE]
    table = pd.DataFrame({"=label": labels, "category": pd.Categorical(labels), "number": -1.5})
    content = Result(table).export(tmp_path / "table.csv").read_bytes()
    assert content.startswith("\ufeff".encode())
    header, *rows = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""))
    assert header == ["'=label", "category", "number"]
    expected = [f"'{label}" for label in CHANGED_BY_SPREADSHEETS] + LEFT_ALONE
    assert rows == [[label, label, "-1.5"] for label in expected]


def test_csv_numbers_come_back_exactly(tmp_path):
    table = pd.DataFrame(
        {
            "loss": [1e-7, math.nan, math.inf],
            "bytes": [0, -1, 2**53 + 1],
            "peer": pd.array([1, None, 3], "Int64"),
            "kept_up": [True, False, True],
        }
    )
    path = Result(table).export(tmp_path / "table.csv")
    read = pd.read_csv(path, dtype={"peer": "Int64"})
    pd.testing.assert_frame_equal(read, table, check_exact=True)


def test_a_title_heads_the_slide_and_its_words_and_hides_no_caveat(tmp_path):
    model, title = explore_step_time(), "One bit saves $5 & more"
    svg = model.export(tmp_path / "a.svg", "slide", title=title, footnote=False).read_text()
    assert ElementTree.fromstring(svg).find("{*}title").text == title
    assert "<!-- One bit saves" in svg and "<!-- Model: a training step -->" in svg
    assert model.caption(title=title) == f"{title}. {model.caption()}"
    assert model.alt_text(title=title) == f"{title}. {model.alt_text()}"
