"""Pickling values, functions and classes, to send them between the notebook and the engines."""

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
from collab.communication.device import device_of

# Protocol 5 would keep read-only arrays read-only.
_PROTOCOL = 4
# cloudpickle knows a class from a cell by a random id, to which these add where it was defined.
_OF_NOTEBOOK, _OF_RANKS = "notebook:", "ranks:"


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
    def __init__(self, file: io.BytesIO, to_notebook: bool, by_name: bool = True) -> None:
        super().__init__(file, _PROTOCOL)
        self._to_notebook, self._by_name = to_notebook, by_name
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
        if self._to_notebook and (device := device_of(value)).is_gpu:  # the notebook may have none
            if isinstance(value, device.xp.ndarray):
                return device.to_host(value).__reduce_ex__(_PROTOCOL)
            copy, parameter = value.detach().cpu(), sys.modules["torch"].nn.Parameter
            if isinstance(value, parameter):
                copy = parameter(copy, value.requires_grad)
            return copy.__reduce_ex__(_PROTOCOL)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            return self._class_from_a_cell(value, reduced)
        return reduced

    def _class_from_a_cell(self, cls: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
        """Each rank has its own copy of a `%%px` class, so a pulled one returns to them by name.

        By its id it would be the class of one rank only, and would overwrite that one's methods.
        """
        make, (*parts, identity, extra), *state = reduced
        if self._to_notebook:
            if not identity.startswith((_OF_NOTEBOOK, _OF_RANKS)):
                identity = f"{_OF_RANKS}{_name_of(cls)}:{identity}"
            identity = identity.removeprefix(_OF_NOTEBOOK)
        elif not identity.startswith(_OF_RANKS):
            identity = _OF_NOTEBOOK + identity
        elif self._by_name:
            fallback = _Pickler(file := io.BytesIO(), to_notebook=False, by_name=False)
            fallback.dump(cls)
            self.filenames |= fallback.filenames
            return _own_class, (identity.split(":")[1], cls.__name__, file.getvalue())
        return make, (*parts, identity, extra), *state


def _name_of(cls: type) -> str:
    """The variable that holds a class, which need not be the name it was made with."""
    names = (name for name, value in list(namespace().items()) if value is cls)
    return cls.__qualname__ if _find(cls.__qualname__) is cls else next(names, "")


def _find(name: str) -> Any:
    try:
        return look_up(name)
    except (NameError, AttributeError):
        return None


def _own_class(variable: str, name: str, fallback: bytes) -> Any:
    """This rank's class, or a copy of the pulled one if it has none, as after a restart."""
    found = _find(variable)
    return found if isinstance(found, type) and found.__name__ == name else pickle.loads(fallback)


def pack(value: Any, to_notebook: bool = False) -> tuple[bytes, dict[str, list[str]]]:
    """A pickle, and the cells that its functions came from, so that errors can quote them."""
    file = io.BytesIO()
    pickler = _Pickler(file, to_notebook)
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
