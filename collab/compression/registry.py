"""The methods that experiments know by name, and the one way from a description to a reducer."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, Literal

from collab.arguments import require_name
from collab.communication import Communicator
from collab.compression.allreduce import CompressedAllreduce
from collab.compression.blockwise import Float8, Int8
from collab.compression.compressor import describe, is_compressor
from collab.compression.compressors import QSGD, BFloat16, Float16, RandomK, TopK
from collab.compression.onebit import OneBit
from collab.compression.powersgd import PowerSGD
from collab.compression.reducer import ExactMean, Reducer

#: Factories from a communicator to a reducer. Those that leave out much have error feedback.
METHODS: Mapping[str, Callable[..., Reducer]] = MappingProxyType(
    {
        "fp32": ExactMean,
        "1bit": partial(CompressedAllreduce, compressor=OneBit()),
        "1bit-no-ef": partial(CompressedAllreduce, compressor=OneBit(), error_feedback=False),
        "fp16": partial(CompressedAllreduce, compressor=Float16(), error_feedback=False),
        "bf16": partial(CompressedAllreduce, compressor=BFloat16(), error_feedback=False),
        "int8": partial(CompressedAllreduce, compressor=Int8(), error_feedback=False),
        "fp8": partial(CompressedAllreduce, compressor=Float8(), error_feedback=False),
        "topk": partial(CompressedAllreduce, compressor=TopK(0.01)),
        "randk": partial(CompressedAllreduce, compressor=RandomK(0.1)),
        "qsgd": partial(CompressedAllreduce, compressor=QSGD(), error_feedback=False),
        "powersgd": partial(PowerSGD, rank=4),
    }
)


def kind_of(spec: Any) -> Literal["name", "compressor", "reducer", "factory", "function"] | None:
    """In which way a method was given. A factory takes `comm`, and a function two arguments."""
    if isinstance(spec, str):
        return "name"
    if is_compressor(spec):
        return "compressor"
    if isinstance(spec, Reducer) and not isinstance(spec, type):
        return "reducer"
    if _accepts(spec, 1) and not _accepts(spec, 0):
        return "factory"
    return "function" if _accepts(spec, 2) else None


def _accepts(function: Any, arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except (TypeError, ValueError):
        return False
    return True


def describe_method(spec: Any) -> str:
    """A few words for a method, for a legend or a result's settings."""
    if isinstance(spec, str):
        return spec
    if is_compressor(spec) and not isinstance(spec, type):
        return describe(spec)
    named = getattr(spec, "func", spec)  # a partial has no name, and a cluster's Ref a `name`
    return str(getattr(named, "__name__", None) or getattr(named, "name", f"{spec!r:.40}"))


def as_reducer(
    comm: Communicator, spec: Any, *, shapes: Iterable[Sequence[int]] | None = None, seed: int = 0
) -> Any:
    """A reducer from a name in `METHODS`, a compressor, a factory `comm -> Reducer`, or None.

    None is the exact mean. `shapes` are those of the tensors in the buffer to be reduced, for
    PowerSGD. `seed` goes to a name or a compressor; a factory chooses its own.
    """
    spec = "fp32" if spec is None else spec
    kind = kind_of(spec)
    if kind == "name":
        require_name("method", spec, METHODS)
        factory = METHODS[spec]
        reducer = factory(comm) if factory is ExactMean else factory(comm, seed=seed)
    elif kind == "compressor":
        reducer = CompressedAllreduce(comm, spec, seed=seed)
    elif kind == "reducer":
        raise TypeError(
            f"{spec!r} is a reducer already, and holds the errors of one array. Pass a function "
            "that makes a new one: `lambda comm: ...`."
        )
    elif callable(spec):
        reducer = spec(comm)
        if not isinstance(reducer, Reducer):
            raise TypeError(
                f"the factory returned {reducer!r}, which is not a reducer: that is a callable "
                "with state_dict(), load_state_dict() and reset()"
            )
    else:
        raise TypeError(
            f"expected a method's name, a compressor with encode and decode, or a function from "
            f"a communicator to a reducer, not {spec!r}"
        )
    if shapes is not None and type(reducer) is PowerSGD and reducer.shapes is None:
        return reducer.with_shapes(shapes)
    return reducer


def reduce_in_place(reducer: Any, x: Any) -> Any:
    """`reducer(x)`, with the mean in `x` even if the reducer returns it as a new array."""
    mean = reducer(x)
    if mean is x or not getattr(mean, "shape", None):
        return x
    if math.prod(mean.shape) != math.prod(x.shape):
        raise ValueError(
            f"a reducer overwrites its argument with the mean and returns it, but {reducer!r} was "
            f"given shape {tuple(x.shape)} and returned shape {tuple(mean.shape)}"
        )
    if hasattr(x, "copy_"):
        import torch

        x.copy_(torch.as_tensor(mean).reshape(x.shape))
    else:
        x[...] = mean.reshape(x.shape)
    return x
