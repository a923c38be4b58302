"""Keys in a file, with which students check their work: a line of JSON, and then a pickle."""

import json
import os
import pickle
import sys
from pathlib import Path
from typing import Any

from collab.exercises.key import Case, Key
from collab.exercises.runs import Outcome, Rules
from collab.files import write_atomically

_FORMAT, _VERSION = "collab keys", 1
_START = json.dumps({"format": _FORMAT}).rstrip("}").encode()
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def require_replaceable(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_START)) not in (_START, b""):
                raise FileExistsError(f"{path} exists and holds no keys: choose another name")


def save_keys(path: Path, keys: list[Key]) -> Path:
    require_replaceable(path)
    content = pickle.dumps([_as_dict(key) for key in keys], protocol=4)
    # Arrays and torch's modules suit any Python, but the instructor's own code only this one.
    header = {"format": _FORMAT, "version": _VERSION, "bytes": len(content)}
    header["python"] = _PYTHON if b"cloudpickle" in content else None
    return write_atomically(path, json.dumps(header).encode() + b"\n" + content)


def load_keys(path: str | os.PathLike[str]) -> dict[str, Key]:
    """The keys that `collab grade --keys` wrote, by name, for `check`.

    The file can hold code, so take it only from someone whose code you would run.
    """
    with Path(path).expanduser().open("rb") as file:
        line = file.readline(1000)
        if not line.startswith(_START):
            raise ValueError(f"{path} is not a file of keys, as `collab grade --keys` writes")
        content = file.read()
    damaged = ValueError(f"{path} is cut short, or was saved as text: fetch it again")
    if not line.endswith(b"}\n"):
        raise damaged
    header = json.loads(line)
    if header["version"] > _VERSION:
        raise ValueError(f"{path} was written by a newer collab: upgrade to read it")
    if len(content) != header["bytes"]:
        raise damaged
    if header["python"] not in (None, _PYTHON):
        raise ValueError(f"{path} holds code for Python {header['python']}, and this is {_PYTHON}")
    return {stored["rules"]["name"]: _from_dict(stored) for stored in pickle.loads(content)}


def _as_dict(key: Key) -> dict[str, Any]:
    cases = [
        case._asdict() | {"expected": [outcome._asdict() for outcome in case.expected]}
        for case in key.cases
    ]
    return {"rules": key.rules._asdict(), "cases": cases, "device": key.device}


def _from_dict(stored: dict[str, Any]) -> Key:
    cases = [
        Case(**case | {"expected": [Outcome(**outcome) for outcome in case["expected"]]})
        for case in stored["cases"]
    ]
    return Key(Rules(**stored["rules"]), cases, stored["device"])
