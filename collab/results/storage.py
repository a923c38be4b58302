"""The result file: strict JSON that keeps NaN, infinities, None and dtypes."""

import datetime
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd

from collab.costs import Link
from collab.files import require_replaceable, write_atomically

FORMAT = "collab-result"
VERSION = 1

# What JSON cannot say is written as an object with this key.
TAG = "$"
_CONSTANTS = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf, "NA": pd.NA, "NaT": pd.NaT}
_DTYPES = re.compile(
    r"bool(ean)?|(u?int|U?Int)(8|16|32|64)|float16|[fF]loat(32|64)|object|str|string"
    r"|(datetime|timedelta)64\[\w+(, [\w/+:-]+)?\]"
)
_OTHER_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".csv", ".tex", ".md")


def without_index(table: pd.DataFrame) -> pd.DataFrame:
    """Rows numbered from 0; a named index becomes columns."""
    named = any(name is not None and name not in table for name in table.index.names)
    return table.reset_index(drop=not named)


def encode(value: Any, where: str) -> Any:
    """`value` in the types of strict JSON. `where` names it in an error."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return {TAG: str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if value is pd.NA or value is pd.NaT:
        return {TAG: "NA" if value is pd.NA else "NaT"}
    if isinstance(value, list | range):
        return [encode(item, where) for item in value]
    if isinstance(value, tuple):
        return {TAG: "tuple", "value": encode(list(value), where)}
    if isinstance(value, Mapping):
        items = {key: encode(item, f"{where}[{key!r}]") for key, item in value.items()}
        if all(isinstance(key, str) and key != TAG for key in items):
            return items
        return {TAG: "dict", "value": [[encode(key, where), item] for key, item in items.items()]}
    if isinstance(value, datetime.timedelta):
        return {TAG: "timedelta", "value": pd.Timedelta(value).value}
    if isinstance(value, datetime.date):
        kind = "datetime" if isinstance(value, datetime.datetime) else "date"
        return {TAG: kind, "value": value.isoformat()}
    if isinstance(value, PurePath | Link):
        return str(value)
    raise TypeError(
        f"{where} holds a {type(value).__name__}, which a result file cannot keep; "
        "replace it with text, a number, a list or a dict"
    )


def decode(item: dict[str, Any]) -> Any:
    """The `object_hook` that undoes `encode`."""
    if TAG not in item:
        return item
    makers: dict[str, Any] = {
        "tuple": tuple,
        "dict": dict,
        "timedelta": pd.Timedelta,
        "datetime": pd.Timestamp,
        "date": datetime.date.fromisoformat,
    }
    return _CONSTANTS[item[TAG]] if item[TAG] in _CONSTANTS else makers[item[TAG]](item["value"])


def _encode_column(name: Any, column: Any) -> dict[str, Any]:
    where, dtype = f"column {name!r}", str(column.dtype)
    entry = {"name": encode(name, where), "dtype": dtype}
    if dtype == "category":
        entry["categories"] = _encode_column(name, column.dtype.categories)
        entry["ordered"] = bool(column.dtype.ordered)
        column = column.cat.codes
    elif not _DTYPES.fullmatch(dtype):
        raise TypeError(f"{where} has dtype {dtype}, which a result file cannot keep")
    return {**entry, "values": encode(column.tolist(), where)}


def _decode_column(entry: dict[str, Any]) -> pd.Series:
    name, dtype, values = entry["name"], entry["dtype"], entry["values"]
    if not isinstance(values, list):
        raise ValueError(f"column {name!r} has no list of values")
    if dtype == "category":
        categories = pd.Index(_decode_column(entry["categories"]))
        return pd.Series(pd.Categorical.from_codes(values, categories, entry["ordered"]))
    if not _DTYPES.fullmatch(dtype):
        raise ValueError(f"column {name!r} has the unknown dtype {dtype!r}")
    # pandas would quietly turn 1.5 into 1 and "no" into True.
    allowed: dict[str, set[type]] = {
        "bool": {bool},
        "int": {int},
        "uint": {int},
        "float": {int, float},
    }
    types = allowed.get(dtype.rstrip("0123456789"))
    if types and (stray := [value for value in values if type(value) not in types]):
        raise ValueError(f"column {name!r} of {dtype} holds {stray[0]!r}")
    if dtype == "str" and pd.Series(dtype="str").dtype == object:  # before pandas 3
        dtype = "object"
    return pd.Series(values, dtype=dtype)


def check_target(path: str | os.PathLike[str]) -> None:
    """Refuse a misleading name, and a file that is there but is no result."""
    if Path(path).suffix.lower() in _OTHER_SUFFIXES:
        raise ValueError(
            f"save() writes JSON, so {Path(path).name!r} would mislead; for a picture or table use "
            "result.export(path), or result.plot().figure.savefig(path)"
        )
    require_replaceable(path, "a saved result", lambda found: found.get("format") == FORMAT)


def write(path: str | os.PathLike[str], table: pd.DataFrame, meta: Mapping[str, Any]) -> Path:
    """Save a result's table and meta."""
    check_target(path)
    if not table.columns.is_unique:
        raise ValueError(f"column names must differ, but they are {list(table.columns)}")
    document = {
        "format": FORMAT,
        "version": VERSION,
        "meta": encode(meta, "meta"),
        "columns": [_encode_column(name, column) for name, column in without_index(table).items()],
    }
    return write_atomically(path, (json.dumps(document, allow_nan=False) + "\n").encode())


def looks_like_result(path: str | os.PathLike[str]) -> bool:
    """Whether a file was meant for `read`, judged by its name and its start."""
    file = Path(path).expanduser()
    if file.suffix.lower() == ".json" or not file.is_file():
        return file.suffix.lower() == ".json"
    with file.open("rb") as stream:
        return f'"{FORMAT}"'.encode() in stream.read(400).replace(b"\0", b"")


def _check_meta(meta: Any) -> None:
    if not isinstance(meta, dict):
        raise ValueError("its meta is not an object")
    for key in ("environment", "settings", "sources"):
        if not isinstance(meta.get(key) or {}, dict):
            raise ValueError(f"its meta[{key!r}] is not an object")
    if not isinstance(meta.get("notes") or [], str | list | tuple):
        raise ValueError("its meta['notes'] is neither text nor a list")
    for source in (meta.get("sources") or {}).values():
        _check_meta(source)


def read(path: str | os.PathLike[str]) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The table and meta in a result file. A ValueError says what is wrong with any other."""
    foreign = f"{path} is not a result saved by collab; for a benchmark's output use read_log"
    with Path(path).expanduser().open("rb") as file:
        start = file.read(4096)
        if not start.strip():
            raise ValueError(f"{path} is empty")
        if not start.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{"):
            raise ValueError(foreign)
        content = start + file.read()
    try:
        # Tags are decoded only once the version is known to be ours.
        header = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None
    if header.get("format") != FORMAT:
        raise ValueError(foreign)
    version = header.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"{path} is damaged: its format version is {version!r}")
    if version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, from a newer collab; this one reads up to "
            f"version {VERSION}, so upgrade it"
        )
    del header
    try:
        document = json.loads(content, object_hook=decode)
        _check_meta(document["meta"])
        columns = {entry["name"]: _decode_column(entry) for entry in document["columns"]}
        if len(columns) != len(document["columns"]):
            raise ValueError("two columns have the same name")
        if len({len(column) for column in columns.values()}) > 1:
            raise ValueError("its columns differ in length")
    except KeyError as error:
        raise ValueError(f"{path} is damaged: the entry {error} is missing or unknown") from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    return pd.DataFrame(columns), document["meta"]
