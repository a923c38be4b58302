"""Run lessons, first cell included, in an imitation of Colab: its packages, and no collab.

Colab's kernel is years older than the one that the tests use. This does not imitate its sandbox,
its GPUs or its page. collab is installed from this clone's last commit. As on Colab, the MPI is
the machine's own Open MPI (Debian's and Ubuntu's openmpi-bin), and torch is PyPI's CUDA build.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import nbformat
from jupyter_client import KernelManager

from book import lessons
from collab.cli import colab

# From pip-freeze.txt in the repository googlecolab/backend-info.
PACKAGES = """
cloudpickle==3.1.2 decorator==4.4.2 ipykernel==6.17.1 ipyparallel==8.8.0 ipython==7.34.0
ipywidgets==7.7.1 jupyter_client==7.4.9 matplotlib==3.10.0 numba==0.61.2 numpy==2.1.3
pandas==2.2.3 psutil==5.9.5 pyzmq==27.0.2 scikit-learn==1.6.1 scipy==1.16.3 setuptools==80.10.2
torch==2.11.0 tqdm==4.67.3 traitlets==5.7.1 typer==0.27.3
"""
DISGUISE = "import sys, types; sys.modules['google.colab'] = types.ModuleType('google.colab')"
ON_OPEN_MPI = """
vendors = cluster.run(lambda comm: __import__("mpi4py").MPI.get_vendor()[0])
assert set(vendors) == {"Open MPI"}, f"Colab has Open MPI, and these ranks have {vendors[0]}"
"""


def imitate(prefix: Path) -> None:
    venv.create(prefix, with_pip=True, symlinks=True)
    install = [prefix / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*install, *PACKAGES.split()], check=True)


def cells_to_run(lesson: Path) -> list[nbformat.NotebookNode]:
    """As `collab lab` would hand them out, and with a look at the MPI once the ranks are up."""
    filled = colab.with_url(lesson.read_bytes(), f"git+file://localhost{lessons.ROOT}")
    cells = lessons.cells_of(nbformat.reads(filled.decode(), as_version=4), "code")
    start = next(index for index, cell in enumerate(cells) if "collab.start(" in cell.source)
    cells.insert(start + 1, nbformat.v4.new_code_cell(ON_OPEN_MPI))
    return cells


def run(lesson: Path, prefix: Path, folder: str) -> None:
    manager = KernelManager(connection_file=f"{folder}/kernel.json")
    manager.kernel_spec.argv[0] = str(prefix / "bin/python")
    only_its_own = {"PATH": f"{prefix}/bin:{os.defpath}", "PYTHONPATH": ""}
    manager.start_kernel(cwd=folder, env={**os.environ, **only_its_own})
    client, shown = manager.blocking_client(), []
    try:
        client.start_channels()
        client.wait_for_ready(60)
        client.execute_interactive(DISGUISE)
        for cell in cells_to_run(lesson):
            shown.clear()
            reply = client.execute_interactive(
                cell.source,
                stop_on_error=False,
                timeout=300,
                output_hook=lambda message: shown.append(message["content"]),
                allow_stdin=False,
            )["content"]
            if (reply["status"] != "ok") != ("raises-exception" in cell.metadata.get("tags", [])):
                sys.exit("\n".join([lesson.name, cell.source, *reply.get("traceback", [])]))
            if "label" in cell.metadata and not any(map(lessons.picture_in, shown)):
                sys.exit(f"{lesson.name} did not draw {cell.metadata.label}")
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    print(f"{lesson.name} ran")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lessons", nargs="*", type=Path, default=lessons.find()[:1])
    parser.add_argument("--prefix", type=Path, help="keep the environment here, and reuse it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        prefix = (options.prefix or Path(folder, "colab")).resolve()
        if not (prefix / "pyvenv.cfg").exists():
            imitate(prefix)
        for lesson in options.lessons:
            run(lesson, prefix, folder)


if __name__ == "__main__":
    main()
