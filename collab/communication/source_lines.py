"""Finding the line of the user's own code that led to a call."""

import linecache
import os
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterable
from functools import lru_cache
from glob import escape
from pathlib import Path
from types import FrameType

_COMMUNICATION = f"{Path(__file__).parent}{os.sep}"
_LIBRARIES = (
    f"{Path(__file__).parents[1]}{os.sep}",
    sysconfig.get_path("stdlib"),
    "<string>",
    "<frozen",
    "<decorator",
)


@lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    if filename.startswith(_LIBRARIES) or f"-packages{os.sep}" in filename:
        return False
    # A library may also have been installed into any folder on PYTHONPATH.
    packages = (folder for folder in Path(filename).parents if str(folder.parent) in sys.path)
    return not any(any(each.parent.glob(f"{escape(each.name)}-*.dist-info")) for each in packages)


def is_cell(filename: str) -> bool:
    return filename.startswith("<ipython-input") or f"{os.sep}ipykernel_" in filename


@lru_cache(maxsize=4096)
def place(filename: str, line: int, function: str) -> str:
    """Such as `line 3: comm.allreduce(x)`; outside a cell the file is named too."""
    words = f"line {line}" if is_cell(filename) else f"{Path(filename).name}, line {line}"
    if function != "<module>":
        words += f", in {function}"
    source = linecache.getline(filename, line).strip()[:160]
    return f"{words}: {source}" if source else words


def calling_frame() -> FrameType:
    """The innermost frame of the user's code, or failing that of whoever called the package."""
    start = sys._getframe(1)
    frame: FrameType | None = start
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            return frame
        frame = frame.f_back
    return first_frame_outside(start)


def warn(words: str, kind: type[Warning] = UserWarning) -> None:
    """At the user's line. `warnings.warn` would stay silent when the cell is run again."""
    frame = calling_frame()
    file = frame.f_code.co_filename
    warnings.warn_explicit(words, kind, "<cell>" if is_cell(file) else file, frame.f_lineno)


def first_frame_outside(frame: FrameType) -> FrameType:
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_COMMUNICATION):
        frame = frame.f_back
    return frame


def innermost_of_user(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The place of the first of these (frame, line) pairs that is in the user's code, if any."""
    for frame, line in frames:
        if is_users(frame.f_code.co_filename):
            return place(frame.f_code.co_filename, line, frame.f_code.co_name)
    return ""


def of_error(error: BaseException) -> str:
    return innermost_of_user(reversed(list(traceback.walk_tb(error.__traceback__))))


def where(depth: int = 1) -> str:
    """The user's line. The search starts `depth` frames up, as every call pays for it."""
    try:
        frame = sys._getframe(depth)
    except ValueError:  # a thread's own function is the call
        frame = sys._getframe()
    if not is_users(frame.f_code.co_filename):
        frame = calling_frame()
    return place(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
