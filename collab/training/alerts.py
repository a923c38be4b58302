"""Warnings that point at the user's own line, however deep in torch or collab they arise."""

import sys
import warnings
from types import FrameType

_LIBRARIES = ("collab.", "torch.", "numpy.", "contextlib")


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def warn(message: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and module_of(frame).startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
