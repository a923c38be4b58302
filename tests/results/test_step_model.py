import html
import json
import re
import shutil
from pathlib import Path

import made_up
import matplotlib
import pytest

from collab.results import Result, explore_step_time, load

matplotlib.use("agg")


def point(model, method, ranks, gbit_s):
    return model.where(method=method, world_size=ranks, link_gbit_s=gbit_s).table.iloc[0]


def test_assumed_figures_follow_the_ring():
    model = explore_step_time(parameters=1e8, compute="50 ms", codec="5 ms", latency="10 us")
    # On 8 ranks a ring takes 14 rounds and sends 14/8 of the gradient's 400 MB.
    assert point(model, "fp32", 8, 10)["seconds"] == pytest.approx(0.05 + 14e-5 + 0.56)
    assert point(model, "1bit", 8, 10)["seconds"] == pytest.approx(0.055 + 14e-5 + 0.56 / 32)
    assert "A model, not a measurement. Assumed: 100,000,000 parameters" in model.caption()


def test_a_measurement_is_reproduced_where_it_was_made_and_scaled_by_its_scheme():
    measured = made_up.step_time()
    measured.meta["settings"]["methods"] = {"fp16": "TopK(ratio=0.01)"}
    model = explore_step_time(measured, latency=0)
    for row in measured.where(link_gbit_s=[1, 10]).table.itertuples():
        whole = row.compute_seconds + row.codec_seconds + row.wire_seconds
        assert point(model, row.method, 4, row.link_gbit_s)["seconds"] == pytest.approx(whole)
    assert point(model, "fp32", 64, 1)["bytes_seconds"] == pytest.approx(0.2 * (63 / 64) / (3 / 4))
    assert point(model, "fp16", 64, 1)["bytes_seconds"] == pytest.approx(0.1 * 63 / 3)


def test_local_steps_share_the_latency_and_demos_bytes_grow_with_the_ranks():
    measured = made_up.step_time()
    measured.meta["settings"] |= {"methods": {"fp16": "diloco", "1bit": "demo"}, "local_steps": 20}
    model = explore_step_time(measured, latency="10 ms")
    assert point(model, "fp32", 8, 1)["latency_seconds"] == pytest.approx(0.14)
    assert point(model, "fp16", 8, 1)["latency_seconds"] == pytest.approx(0.14 / 20)
    few, many = (point(model, "1bit", n, 1)["bytes_seconds"] for n in (4, 64))
    assert many / few == pytest.approx(63 / 3)


def test_a_method_of_unknown_scheme_is_left_out_by_name():
    measured = made_up.step_time()
    measured.meta["settings"]["methods"] = {"fp16": "Mine()"}
    with pytest.warns(UserWarning, match="how fp16 would scale"):
        assert set(explore_step_time(measured).table["method"]) == {"fp32", "1bit"}
    told = explore_step_time(measured, schemes={"fp16": "two-stage"})
    assert point(told, "fp16", 2, 1)["bytes_seconds"] == pytest.approx(0.1 / 1.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: explore_step_time(made_up.bandwidth()), "not a bandwidth result"),
        (lambda: explore_step_time(made_up.step_time(), codec="1 ms"), "not both"),
        (lambda: explore_step_time(made_up.step_time() + made_up.step_time()), "several runs"),
        (lambda: explore_step_time(parameters="25M"), "a count such as"),
        (lambda: explore_step_time(compute="fast"), "is not a time"),
        (lambda: explore_step_time().plot(ranks=[2, 3]), "no 3 ranks"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_the_page_stands_alone_and_has_a_still_picture(tmp_path):
    model = load(explore_step_time().save(tmp_path / "model.json"))
    page = model._repr_html_()
    assert re.search(r'<img src="data:image/png;base64,[^"]+" alt="Line chart: Model', page)
    assert re.findall(r"https?://[^\s\"]+", page) == ["http://www.w3.org/2000/svg"]
    grid = json.loads(html.unescape(re.search(r'data-grid="([^"]*)"', page)[1]))
    parts = grid["seconds"][1][grid["ranks"].index(64)][grid["links"].index("30 Gbit/s")]
    assert sum(parts) == pytest.approx(point(model, "1bit", 64, 30)["seconds"], rel=1e-4)


SLIDE = """<script>
const [link, ranks] = document.querySelectorAll("input");
link.value = link.max; ranks.value = ranks.max;
ranks.dispatchEvent(new Event("input", {bubbles: true}));
const heard = [];  // as by JupyterLab, which ignores the keys of an element that asks it to
document.addEventListener("keydown", (event) => {
  if (!event.target.closest("[data-lm-suppress-shortcuts]")) heard.push(event.key);
}, true);
link.dispatchEvent(new FocusEvent("focus"));
for (const key of ["ArrowDown", "s", "End", "Enter"])
  link.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
const frame = document.querySelector("svg").getBoundingClientRect();
const cut = [...document.querySelectorAll("text")].map((text) => text.getBoundingClientRect())
  .filter((box) => box.left < frame.left - 1 || box.right > frame.right + 1);
document.body.append(`Heard ${heard}, with ${cut.length} labels cut off.`);
</script>"""
LONG = "</script><b>" + " with a long name" * 9


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_sliders_move_the_figure_in_a_browser(tmp_path: Path, run_job):
    model = explore_step_time()
    model = Result(model.table.replace({"1bit": LONG}), model.meta)
    page = tmp_path / "page.html"
    page.write_text(f'<meta charset="utf-8">{model._repr_html_()}{SLIDE}', "utf-8")
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking"]
    options = ["--headless", "--no-sandbox", f"--user-data-dir={tmp_path / 'profile'}", *offline]
    shown = run_job(["chromium", *options, "--dump-dom", page.as_uri()]).stdout
    # 100 ms of compute, 2046 hops of 20 µs, and 1.6 ms for the bytes; or 10 ms of codec.
    assert "fp32 takes 143 ms; its largest part is compute." in shown
    assert f"{html.escape(LONG)} takes 151 ms, 0.944 times the speed of fp32" in shown
    assert "Heard s,Enter, with 0 labels cut off." in shown
    assert "<img" not in shown and "A model, not a measurement" in shown
