"""Writing a file so that it holds either all of the new content or what it held before."""

import json
import os
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

_START = 16  # bytes, within which a JSON object has opened


def write_atomically(path: str | os.PathLike[str], content: bytes) -> Path:
    """For a file that a user names: makes its folder, follows links and keeps its permissions."""
    given = Path(path).expanduser()
    target = given.resolve()
    if target.exists() and not target.is_file():
        raise IsADirectoryError(f"{given} is not a file; give the name of a file to write")
    target.parent.mkdir(parents=True, exist_ok=True)
    _replace(target, content, private=False, name=given)
    return given


def require_replaceable(
    path: str | os.PathLike[str], what: str, is_one: Callable[[dict[str, Any]], bool]
) -> None:
    """Refuse to write `what`, a kind of JSON object, over a file that holds anything else."""
    file = Path(path).expanduser()
    if file.suffix.lower() == ".ipynb":
        raise ValueError(f"{path} is a notebook's name, and this would write {what}: use .json")
    if not file.is_file() or not file.stat().st_size:
        return
    with file.open("rb") as stream:
        start = stream.read(_START)
        try:  # a model's weights are not read whole only to be refused
            found = json.loads(start + stream.read()) if b"{" in start else None
        except (ValueError, RecursionError):
            found = None
    if not (isinstance(found, dict) and is_one(found)):
        raise FileExistsError(
            f"{path} exists and is not {what}, so it was left as it is: choose another name, or "
            "delete it first"
        )


def write_privately(path: Path, content: bytes) -> None:
    """For the owner's eyes only. A folder that has been removed is not made again.

    It does not wait for the disk, since every rank writes such files as it starts.
    """
    _replace(path, content, private=True, name=path)


def _replace(target: Path, content: bytes, *, private: bool, name: Path) -> None:
    draft = target.with_name(f".collab-{secrets.token_hex(6)}.tmp")
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with os.fdopen(os.open(draft, flags, 0o600 if private else 0o666), "wb") as file:
            file.write(content)
            if not private:
                file.flush()
                os.fsync(file.fileno())
        if not private and target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(name)) from None
    finally:
        draft.unlink(missing_ok=True)
