"""Pickling between the notebook and the engines."""

import io
import linecache
import marshal
import pickle
import sys
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle
from IPython.core.getipython import get_ipython

from collab.communication import Communicator, world

# Protocol 5 would keep read-only arrays read-only.
_PROTOCOL = 4


@dataclass(frozen=True)
class Ref:
    """Stands in the notebook for a name on the engines, and arrives there as the thing itself."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return look_up, (self.name,)

    def __deepcopy__(self, memo: Any) -> "Ref":
        return self


def namespace() -> dict[str, Any]:
    """The variables of this notebook, engine or script."""
    shell = get_ipython()
    return vars(sys.modules["__main__"]) if shell is None else shell.user_ns


def look_up(name: str) -> Any:
    first, *attributes = name.split(".")
    variables = namespace()
    if first not in variables:
        raise NameError(f"name {first!r} is not defined on this rank", name=first)
    return reduce(getattr, attributes, variables[first])


@dataclass(frozen=True)
class LeftBehind:
    """Takes the place of a communicator inside an object that was pulled to the notebook."""

    rank: int
    size: int
    is_world: bool

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"comm.{name} works only on the ranks, and this is a pulled copy")


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, homeward: bool) -> None:
        super().__init__(file, _PROTOCOL)
        self._homeward = homeward
        self.filenames: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # cloudpickle would drop the file name, and with it the user's line in every message.
            self.filenames.add(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, Communicator):
            return LeftBehind, (value.rank, value.size, value is world())
        if isinstance(value, LeftBehind) and value.is_world:
            return world, ()
        if self._homeward:  # the notebook's machine may have no GPU
            cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
            if cupy and isinstance(value, cupy.ndarray):
                return value.get().__reduce_ex__(_PROTOCOL)
            if torch and isinstance(value, torch.Tensor) and value.is_cuda:
                copy = value.detach().cpu()
                if isinstance(value, torch.nn.Parameter):
                    copy = torch.nn.Parameter(copy, value.requires_grad)
                return copy.__reduce_ex__(_PROTOCOL)
        return super().reducer_override(value)


def pack(value: Any, homeward: bool = False) -> tuple[bytes, dict[str, list[str]]]:
    """A pickle, and the cells that its functions came from, so that errors can quote them."""
    file = io.BytesIO()
    pickler = _Pickler(file, homeward)
    pickler.dump(value)
    cells = {
        name: linecache.getlines(name)
        for name in pickler.filenames
        if not name.startswith(("<string", "<frozen")) and not Path(name).exists()
    }
    return file.getvalue(), cells


def unpack(data: bytes, cells: dict[str, list[str]]) -> Any:
    for name, lines in cells.items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    return pickle.loads(data)
