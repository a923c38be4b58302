"""Describing a rank's exception as plain data, for notebook/failures.py to explain."""

import base64
import contextlib
import traceback
from collections.abc import Container
from pathlib import Path
from typing import Any

from collab.cluster import shipping
from collab.communication import source_lines
from collab.errors import CollectiveError, PeerError

Report = dict[str, Any]
_COLLAB = str(Path(__file__).parents[2])
_INTERNALS = (f"{_COLLAB}/cluster/", f"{_COLLAB}/communication/")
_LARGEST_CAUSE = 100_000


def describe(error: BaseException, rank: int, namespace: Container[str]) -> Report:
    name = error.name if isinstance(error, NameError) else None
    return {
        "rank": rank,
        "kind": type(error).__name__,
        "message": "".join(traceback.format_exception_only(error)).partition(": ")[2].strip(),
        "place": source_lines.of_error(error),
        "traceback": _format(error),
        "explains_itself": isinstance(error, CollectiveError),
        "released": isinstance(error, PeerError),  # it only waited for a rank that failed
        "root_cause": error.root_cause if isinstance(error, CollectiveError) else None,
        "waiting": error.waiting if isinstance(error, CollectiveError) else None,
        "missing_name": name,
        "defined_in_px": name is not None and name in namespace,
        "cause": _pickled(error),
    }


def _format(error: BaseException) -> str:
    """The traceback from the user's code on, without the engine's frames or the communicator's."""
    whole = traceback.TracebackException.from_exception(error)
    part: traceback.TracebackException | None = whole
    while part is not None:
        frames = list(part.stack)
        while frames and not _is_interesting(frames[0].filename):
            del frames[0]
        part.stack[:] = [frame for frame in frames if not frame.filename.startswith(_INTERNALS)]
        for frame in part.stack:
            if source_lines.is_cell(frame.filename):
                frame.filename = "<cell>"
        part = part.__cause__ or part.__context__
    if isinstance(error, SyntaxError) and not Path(error.filename or "").is_file():
        whole.filename = "<cell>"
    return "".join(whole.format()).rstrip()


def _is_interesting(filename: str) -> bool:
    ours = filename.startswith(_COLLAB) and not filename.startswith(_INTERNALS)
    return ours or source_lines.is_users(filename)


def _pickled(error: BaseException) -> str | None:
    with contextlib.suppress(Exception):
        if len(data := shipping.pack(error, to_notebook=True)[0]) <= _LARGEST_CAUSE:
            return base64.b64encode(data).decode()
    return None
