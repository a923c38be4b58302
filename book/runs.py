"""Executing a lesson in a real kernel, and keeping its outputs until its code changes."""

import hashlib
import os
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import nbformat
import psutil
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat import NotebookNode

from book import lessons, solutions
from book.lessons import ROOT, BookError, cells_of
from collab.files import write_atomically

FOLDER = ROOT / "build/runs"
_MARK = "COLLAB_LESSON_RUN"


def run(lesson: Path, folder: Path = FOLDER) -> NotebookNode:
    """Execute a copy of the lesson, and keep it and its figures in `folder`."""
    notebook = lessons.read(lesson)
    inputs = _inputs(lesson, notebook)
    execute(notebook, lesson)
    notebook.metadata.run.inputs = inputs
    (folder / "figures").mkdir(parents=True, exist_ok=True)
    write_atomically(folder / lesson.name, nbformat.writes(notebook).encode())
    for label, (suffix, content) in lessons.pictures(lesson, notebook).items():
        (folder / "figures" / f"{label}.{suffix}").write_bytes(content)
    return notebook


def run_solved(lesson: Path, folder: Path = FOLDER) -> NotebookNode:
    """Execute the lesson with its solutions in place, and keep that in `folder`/solved."""
    notebook = solutions.without_needless_cells(solutions.solved(lessons.read(lesson)))
    execute(notebook, lesson)
    (folder / "solved").mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "solved" / lesson.name, nbformat.writes(notebook).encode())
    return notebook


def execute(notebook: NotebookNode, lesson: Path) -> None:
    """Fill in the outputs, working in a copy of the lesson's folder.

    `metadata.run` gets the seconds it took, and the peak bytes of its kernel and cluster together.
    """
    mark = uuid.uuid4().hex
    # With no folders to search, the only kernel is the one ipykernel offers for sys.executable.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    environment = {**os.environ, _MARK: mark}
    environment.pop("MPLBACKEND", None)  # the kernel then draws inline
    client = NotebookClient(notebook, km=manager, timeout=300, record_timing=False)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, _watch_memory(manager) as samples:
        copy = shutil.copytree(lesson.parent, Path(scratch, "lessons"))
        manager.transport, manager.ip = "ipc", f"{scratch}/kernel"  # so it opens no port
        try:
            client.execute(cwd=str(copy), env=environment, cleanup_kc=True)
        except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
            raise BookError(f"{lesson.name} failed: {error}") from None
        finally:
            survivors = _end_survivors(mark)
    if survivors:
        raise BookError(f"{lesson.name} left processes running: {survivors}")
    for cell in cells_of(notebook, "code"):
        raised = any(output.output_type == "error" for output in cell.outputs)
        if "raises-exception" in cell.metadata.get("tags", []) and not raised:
            raise BookError(f"{lesson.name}: this cell should fail, and did not:\n{cell.source}")

    seconds = round(time.monotonic() - began, 1)
    notebook.metadata.run = {"seconds": seconds, "peak_bytes": max(samples)}


def kept(lesson: Path, folder: Path = FOLDER, any_collab: bool = False) -> NotebookNode | None:
    """Today's text with the outputs of an earlier run, unless the code has changed since."""
    notebook = lessons.read(lesson)
    try:
        earlier = lessons.read(folder / lesson.name)
        then, now = earlier.metadata.run.inputs, _inputs(lesson, notebook)
        if then["lesson"] != now["lesson"] or not (any_collab or then == now):
            return None
    except (OSError, BookError, AttributeError, KeyError):
        return None
    for cell, old in zip(cells_of(notebook, "code"), cells_of(earlier, "code"), strict=True):
        cell.outputs, cell.execution_count = old.outputs, old.execution_count
    notebook.metadata.run = earlier.metadata.run
    return notebook


def _inputs(lesson: Path, notebook: NotebookNode) -> dict[str, str]:
    """Digests of what decides the outputs: the code of the cells, and all that it runs on."""
    code = [(cell.source, cell.metadata.get("tags")) for cell in cells_of(notebook, "code")]
    settings = [os.environ.get(name) for name in ("COLLAB_PROFILE", "CUDA_VISIBLE_DEVICES")]
    rest = hashlib.sha256(repr(settings).encode())
    files = [*(ROOT / "collab").rglob("*"), *(lesson.parent / "data").rglob("*")]
    for path in sorted([*files, ROOT / "constraints.txt"]):
        if path.is_file() and "__pycache__" not in path.parts:
            rest.update(path.read_bytes())
    return {"lesson": hashlib.sha256(repr(code).encode()).hexdigest(), "collab": rest.hexdigest()}


def memory_of(root: psutil.Process) -> int:
    """The resident bytes of a process and its descendants, with their libraries counted once."""
    private, shared = 0, 0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.Error):
            memory = process.memory_info()
            mapped = getattr(memory, "shared", 0)  # only Linux tells
            private, shared = private + memory.rss - mapped, max(shared, mapped)
    return private + shared


@contextmanager
def _watch_memory(manager: AsyncKernelManager) -> Iterator[list[int]]:
    samples, done = [0], threading.Event()

    def sample() -> None:
        while not done.wait(0.2):
            if pid := getattr(manager.provisioner, "pid", None):
                with suppress(psutil.Error):
                    samples.append(memory_of(psutil.Process(pid)))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def _marked(mark: str) -> list[psutil.Process]:
    """The environment finds even those whose parent has died."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(_MARK) == mark:
                found.append(process)
    return found


def _end_survivors(mark: str) -> list[str]:
    deadline = time.monotonic() + 15
    while (survivors := _marked(mark)) and time.monotonic() < deadline:
        time.sleep(0.1)
    commands = []
    for process in survivors:
        with suppress(psutil.Error):
            commands.append(" ".join(process.cmdline()))
            process.kill()
    return commands
