import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def contents(folder, pattern="*"):
    """Visible files by their relative names."""
    paths = (path.relative_to(folder) for path in folder.rglob(pattern) if path.is_file())
    return {
        path: (folder / path).read_bytes()
        for path in paths
        if not any(part.startswith((".", "__pycache__")) for part in path.parts)
    }


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An environment with the wheel, built from the sdist, that borrows our other packages."""
    work = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--outdir", work, ROOT], check=True)
    (wheel,) = work.glob("*.whl")
    venv.create(work / "env", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", work / "env/bin/python"]
    subprocess.run([*pip, "install", "--no-deps", wheel], check=True)
    # A path named in a .pth file has its own .pth files ignored, so the checkout stays unseen.
    (site,) = work.glob("env/lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return work / "env"


pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def test_collab_lab_copies_the_lessons_from_the_wheel(prefix, tmp_path):
    where = [prefix / "bin/python", "-c", "import collab; print(collab.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path, text=True).startswith(str(prefix))
    command = [prefix / "bin/collab", "lab", "mine", "--copy-only"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert contents(tmp_path / "mine") == contents(ROOT / "notebooks")

    first = tmp_path / "mine/01-ranks-and-collectives.ipynb"
    first.write_text("my work")
    assert f"kept your {first.name}" in subprocess.check_output(command, cwd=tmp_path, text=True)
    assert first.read_text() == "my work"


def test_the_wheel_has_every_file_of_the_package(prefix):
    (installed,) = prefix.glob("lib/python*/site-packages/collab")
    assert contents(installed, "*.cu")
    assert contents(ROOT / "collab").items() <= contents(installed).items()
