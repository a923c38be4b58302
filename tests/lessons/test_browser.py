"""JupyterLab and the book, as a student sees them, in Chromium. Screenshots go to build/screens."""

import os
import re
import shutil
import sys

import psutil
import pytest

from book import lessons, runs, site

pytestmark = [pytest.mark.browser, pytest.mark.slow, pytest.mark.timeout(300)]
SCREENS = lessons.ROOT / "build/screens"
SELECTED = ".jp-Notebook .jp-Cell.jp-mod-active"


@pytest.fixture
def playwright():
    return pytest.importorskip("playwright.sync_api", reason="needs the extra `browser`")


@pytest.fixture
def page(playwright):
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=[only_loopback])
        page = browser.new_page(viewport={"width": 1300, "height": 900})
        page.set_default_timeout(90_000)
        playwright.expect.set_options(timeout=90_000)
        yield page
        page.screenshot(path=SCREENS / "last.png")
        browser.close()


@pytest.fixture
def lab(tmp_path, wait_for_jupyter):
    """`collab lab`, for a user who has never run Jupyter: its process and its address."""
    home = {f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    command = [sys.executable, "-m", "collab.cli", "lab", tmp_path / "lessons", "--no-browser"]
    command += ["--ip=127.0.0.1", "--LabApp.extension_manager=readonly"]
    server = psutil.Popen(command, env={**os.environ, **home})
    try:
        about = wait_for_jupyter(server, tmp_path / "RUNTIME")
        yield server, f"{about['url']}?token={about['token']}"
    finally:
        family = [server, *server.children(recursive=True)]
        server.terminate()
        _, left = psutil.wait_procs(family, timeout=30)
        left = [process for process in left if process.status() != psutil.STATUS_ZOMBIE]
        for process in left:
            process.kill()
    assert left == []


def choose(page, menu, item):
    page.get_by_role("menuitem", name=menu, exact=True).click()
    page.locator(".lm-Menu").get_by_text(item, exact=True).click()


def photograph(page, cell, name):
    cell.scroll_into_view_if_needed()
    page.screenshot(path=SCREENS / f"{name}.png")


def type_and_run(page, expect, source):
    """In a new cell below the selected one, as a student would: looking before each key."""
    cells, cell = page.locator(".jp-Notebook .jp-Cell"), page.locator(SELECTED)
    count = cells.count()
    page.get_by_title("Insert a cell below (B)").first.click()
    expect(cells).to_have_count(count + 1)
    editor = cell.get_by_role("textbox")
    editor.click()
    editor.fill(source)
    expect(cell.locator(".cm-line")).to_have_text(source.splitlines())
    editor.press("Control+Enter")
    expect(cell.locator(".jp-InputPrompt")).to_have_text(re.compile(r"\[(\*|\d+)\]:"))
    return cell.locator(".jp-OutputArea")


def test_first_lesson_a_fault_and_an_interrupt(lab, page, playwright):
    expect, (server, address) = playwright.expect, lab
    page.goto(address)
    expect(page.get_by_role("heading", name="1. Ranks and collectives")).to_be_visible()
    expect(page.get_by_text(re.compile(r"\| Idle$"))).to_be_visible()
    page.screenshot(path=SCREENS / "1-opened.png")

    choose(page, "Run", "Run All Cells")
    count = len(lessons.cells_of(lessons.read(lessons.find()[0]), "code"))
    expect(page.locator(".jp-InputPrompt").last).to_have_text(f"[{count}]:")
    expect(page.get_by_text(re.compile(r"\| Idle$"))).to_be_visible()
    plot = page.locator(".jp-RenderedImage img")
    photograph(page, plot, "2-plot")
    assert plot.evaluate("image => image.naturalWidth") > 400
    photograph(page, page.get_by_text(re.compile(r"I am rank 3 of 4")), "3-ranks")

    start = page.locator(".jp-CodeCell").nth(1)  # the lesson's last cell has stopped the cluster
    start.locator(".jp-InputPrompt").click()
    start.press("Control+Enter")
    expect(start.locator(".jp-InputPrompt")).to_have_text(f"[{count + 1}]:")
    # Longer than `start` waits for its engines, so that a failure shows the reason it gives.
    expect(start.locator(".jp-OutputArea")).to_contain_text("Cluster of 4 ranks", timeout=150_000)

    source = "%%px\nmine = 10 * comm.rank\ncomm.allreduce(1 / (comm.rank - 2))"
    output = type_and_run(page, expect, source)
    expect(output).to_contain_text("ZeroDivisionError")
    expect(output).to_contain_text(re.compile(r"[Rr]ank 2"))
    photograph(page, output, "4-fault")

    source = "%%px\nimport time\nif comm.rank == 1:\n    time.sleep(3600)\ncomm.barrier()"
    output = type_and_run(page, expect, source)
    expect(output).to_contain_text(re.compile(r"wait.*rank 1", re.DOTALL))
    photograph(page, output, "5-waiting")
    page.get_by_title("Interrupt the kernel").click()
    expect(output).to_contain_text(re.compile("interrupt", re.IGNORECASE))
    photograph(page, output, "6-interrupted")
    expect(output).to_contain_text("time.sleep(3600)")
    assert "Traceback" not in output.inner_text()

    output = type_and_run(page, expect, "%%px\nprint('the sum is', comm.allreduce(mine))")
    expect(output).to_contain_text("the sum is 60")
    photograph(page, output, "7-carried-on")
    print(f"JupyterLab, its kernel and the cluster hold {runs.memory_of(server) / 1e9:.2f} GB")


def test_book_works_with_no_network(page):
    if not (site.FOLDER / "index.html").exists():
        pytest.skip("needs the site that `make book` builds")
    faults = []
    page.on("requestfailed", lambda request: faults.append(request.url))
    page.on("pageerror", lambda error: faults.append(str(error)))
    for path in sorted(site.FOLDER.rglob("*.html")):
        page.goto(path.as_uri())
        assert page.evaluate("[...document.images].every(image => image.naturalWidth)"), path
        prose = page.locator("article p").all_inner_texts()
        assert not [text for text in prose if re.search(r"\$\$|\\frac", text)], path
    assert faults == []

    page.goto((site.FOLDER / "notebooks/08-your-own-compressor.html").as_uri())
    photograph(page, page.locator("mfrac").first, "8-formula")
    above, below = (part.bounding_box() for part in page.locator("mfrac").first.locator(">*").all())
    assert above["y"] + above["height"] <= below["y"]

    figure = page.locator("#fig-step-time-sliders")
    before = figure.locator("svg").inner_html()
    figure.get_by_role("slider").first.press("End")
    assert figure.locator("svg").inner_html() != before
    photograph(page, figure, "9-sliders")


def test_book_fits_a_phone_and_its_tables_keep_their_columns_apart(page):
    if not (site.FOLDER / "index.html").exists():
        pytest.skip("needs the site that `make book` builds")
    page.set_viewport_size({"width": 360, "height": 740})
    too_wide = []
    for path in sorted(site.FOLDER.rglob("*.html")):
        page.goto(path.as_uri())
        if page.evaluate("document.documentElement.scrollWidth") > 360:
            too_wide.append(path.name)
    assert too_wide == []

    page.goto((site.FOLDER / "notebooks/06-reading-a-communication-log.html").as_uri())
    table = page.locator("table.dataframe").first
    photograph(page, table, "10-table-on-a-phone")
    padding = table.locator("td").first.evaluate("cell => getComputedStyle(cell).paddingLeft")
    assert float(padding.removesuffix("px")) >= 5
