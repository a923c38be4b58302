import json
import os
import signal
import subprocess
import sys
import urllib.request
from importlib import import_module
from pathlib import Path

import pytest
from typer.testing import CliRunner

from collab.cli import app, colab

FIRST = "01-ranks-and-collectives.ipynb"
NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


@pytest.fixture
def originals(tmp_path, monkeypatch):
    """Lessons that a test can revise, as a new release would."""
    folder = tmp_path / "originals"
    for name in ("01-a.ipynb", "02-b.ipynb", "solutions/01.py", ".ipynb_checkpoints/01-a.ipynb"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("first edition")
    monkeypatch.setattr(import_module("collab.cli.lab"), "_shipped_lessons", lambda: folder)
    monkeypatch.chdir(tmp_path)
    return folder


def copy(*arguments):
    result = CliRunner().invoke(app, ["lab", "--copy-only", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def files_in(folder):
    return sorted(str(p.relative_to(folder)) for p in Path(folder).rglob("[!.]*") if p.is_file())


def test_copies_subfolders_but_no_checkpoints(originals):
    copy()
    assert files_in("collab-lessons") == ["01-a.ipynb", "02-b.ipynb", "solutions/01.py"]
    assert "copied" not in copy()


def test_a_new_edition_replaces_only_untouched_copies(originals):
    copy("mine")
    Path("mine/01-a.ipynb").write_text("my work")
    for edition in ("second edition", "third edition"):
        for path in originals.glob("*.ipynb"):
            path.write_text(edition)
        output = copy("mine")
        assert Path("mine/01-a.ipynb").read_text() == "my work"
        assert Path("mine/02-b.ipynb").read_text() == edition
        assert "kept your 01-a.ipynb" in output
        assert "updated 02-b.ipynb" in output


@pytest.mark.parametrize("record", ["", "[]", '{"version": 1, "sha256": 3}', "future"])
def test_without_a_readable_record_nothing_is_replaced(originals, record):
    copy("mine")
    path = Path("mine/.collab-lessons.json")
    future = json.dumps({**json.loads(path.read_text()), "version": 2})
    path.write_text(future if record == "future" else record)
    (originals / "01-a.ipynb").write_text("second edition")
    assert "kept your 01-a.ipynb" in copy("mine")
    assert Path("mine/01-a.ipynb").read_text() == "first edition"


def test_a_renamed_lesson_comes_back(originals):
    copy("mine")
    Path("mine/01-a.ipynb").rename("mine/attempt.ipynb")
    assert "copied 01-a.ipynb" in copy("mine")
    assert Path("mine/attempt.ipynb").exists()


def test_links_and_folders_in_the_way_are_kept(originals):
    Path("mine/01-a.ipynb").mkdir(parents=True)
    Path("mine/02-b.ipynb").symlink_to("on-a-drive-that-is-not-mounted")
    assert copy("mine").count("kept your") == 2
    assert Path("mine/02-b.ipynb").is_symlink()


def test_the_originals_can_be_opened_in_place(originals):
    before = sorted(originals.rglob("*"))
    copy("originals")
    assert sorted(originals.rglob("*")) == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["originals/mine"], "among the original lessons"),
        (["a-file"], "is a file"),
        (["one", "two"], "unexpected 'two'"),
        (["--no-browser", "mine"], "unexpected 'mine'"),
        (["--port", "8890", "mine"], "unexpected 'mine'"),
        (["--copy-only", "--port=1"], "--port=1 has no use"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_copied(originals, arguments, cause):
    Path("a-file").touch()
    before = files_in(".")
    assert cause in str(CliRunner().invoke(app, ["lab", *arguments]).exception)
    assert files_in(".") == before


def test_the_cell_for_colab_gets_the_url_and_follows_it_when_it_changes(tmp_path, monkeypatch):
    for url in ("git+https://example.org/collab.git", "https://example.org/collab.whl"):
        monkeypatch.setenv("COLLAB_INSTALL_URL", url)
        assert "kept your" not in copy(str(tmp_path))
        assert (
            f'    url = "{url}"\n'
            in json.loads((tmp_path / FIRST).read_text())["cells"][1]["source"]
        )


@pytest.mark.parametrize("url", ["example.org/collab", 'https://example.org/a"b', "git+ https://x"])
def test_a_url_that_pip_could_not_take_is_refused(originals, monkeypatch, url):
    monkeypatch.setenv("COLLAB_INSTALL_URL", url)
    refusal = CliRunner().invoke(app, ["lab", "--copy-only"]).exception
    assert "give git+ and a repository's URL" in str(refusal)
    assert not Path("collab-lessons").exists()


@pytest.mark.parametrize(
    ("remote", "url"),
    [
        ("https://example.org/a/collab.git", "git+https://example.org/a/collab.git"),
        ("https://me:token@example.org:8443/collab", "git+https://example.org:8443/collab"),
        ("git@example.org:a/collab.git", "git+https://example.org/a/collab.git"),
        ("ssh://git@example.org:2222/a/collab.git", "git+https://example.org/a/collab.git"),
        ("/home/me/collab", None),
        ("file:///home/me/collab", None),
        (None, None),
    ],
)
def test_a_clone_gives_its_origin_without_a_password(tmp_path, monkeypatch, remote, url):
    monkeypatch.delenv("COLLAB_INSTALL_URL", raising=False)
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    if remote:
        subprocess.run(["git", "-C", tmp_path, "remote", "add", "origin", remote], check=True)
    assert colab.install_url(tmp_path) == url


@pytest.mark.parametrize(
    ("origin", "url"),
    [
        (
            {"url": "https://example.org/collab", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "git+https://example.org/collab@abc",
        ),
        ({"url": "https://example.org/c.whl", "archive_info": {}}, "https://example.org/c.whl"),
        ({"url": "file:///home/me/c.whl", "archive_info": {}}, None),
    ],
)
def test_an_installed_collab_gives_the_url_that_pip_had(tmp_path, monkeypatch, origin, url):
    monkeypatch.delenv("COLLAB_INSTALL_URL", raising=False)
    (tmp_path / "collective_lab-1.dist-info").mkdir()
    (tmp_path / "collective_lab-1.dist-info/direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    assert colab.install_url(tmp_path) == url


def test_jupyterlab_opens_on_the_first_lesson_with_this_environments_kernel(
    tmp_path, wait_for_jupyter
):
    # The user has a "python3" kernel of their own, and has not activated the environment.
    theirs = tmp_path / "data/kernels/python3/kernel.json"
    theirs.parent.mkdir(parents=True)
    theirs.write_text(json.dumps({"argv": ["false"], "display_name": "theirs", "language": "c"}))
    environment = {"PATH": os.defpath, "HOME": str(tmp_path), "JUPYTER_TOKEN": "token"}
    environment["JUPYTER_DATA_DIR"] = str(tmp_path / "data")
    environment["PYTHONPATH"] = str(NOTEBOOKS.parent)  # this checkout, whichever is installed
    command = [sys.executable, "-m", "collab.cli", "lab", "my lessons", "--no-browser"]
    command += ["--ip", "127.0.0.1", "--port=0"]
    server = subprocess.Popen(command, cwd=tmp_path, env=environment)
    try:
        url = wait_for_jupyter(server, tmp_path / "data/runtime")["url"]
        assert get(url).url.partition("?")[0] == f"{url}lab/tree/{FIRST}"
        assert json.load(get(f"{url}api/contents/{FIRST}"))["type"] == "notebook"
        kernel = json.load(get(f"{url}api/kernelspecs/python3"))["spec"]
        assert "ipykernel_launcher" in kernel["argv"]
    finally:
        server.send_signal(signal.SIGTERM)
        server.wait()
    original = colab.with_url((NOTEBOOKS / FIRST).read_bytes(), colab.install_url())
    assert (tmp_path / "my lessons" / FIRST).read_bytes() == original


def get(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(f"{url}?token=token", timeout=60)
