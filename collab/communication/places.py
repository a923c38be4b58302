"""Finding the line of the user's own code that led to a call."""

import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from functools import lru_cache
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
    return not filename.startswith(_LIBRARIES) and f"-packages{os.sep}" not in filename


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


def where() -> str:
    frame = calling_frame()
    code = frame.f_code
    return place(code.co_filename, frame.f_lineno, code.co_name)
