"""The methods that experiments know by name, and the one way from a description to a reducer."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

from collab.compression.allreduce import CompressedAllreduce
from collab.compression.compressor import is_compressor
from collab.compression.compressors import QSGD, BFloat16, Float16, RandomK, TopK
from collab.compression.onebit.plain import OneBit
from collab.compression.powersgd import PowerSGD
from collab.compression.reducer import ExactMean, Reducer

#: Factories from a communicator to a reducer. The biased compressors have error feedback.
METHODS: Mapping[str, Callable[..., Reducer]] = MappingProxyType(
    {
        "fp32": ExactMean,
        "1bit": partial(CompressedAllreduce, compressor=OneBit()),
        "1bit-no-ef": partial(CompressedAllreduce, compressor=OneBit(), error_feedback=False),
        "fp16": partial(CompressedAllreduce, compressor=Float16(), error_feedback=False),
        "bf16": partial(CompressedAllreduce, compressor=BFloat16(), error_feedback=False),
        "topk": partial(CompressedAllreduce, compressor=TopK(0.01)),
        "randk": partial(CompressedAllreduce, compressor=RandomK(0.1)),
        "qsgd": partial(CompressedAllreduce, compressor=QSGD(), error_feedback=False),
        "powersgd": partial(PowerSGD, rank=4),
    }
)


def as_reducer(
    comm: Any, spec: Any, *, shapes: Iterable[Sequence[int]] | None = None, seed: int = 0
) -> Any:
    """A reducer from a name in `METHODS`, a compressor, a factory `comm -> Reducer`, or None.

    None is the exact mean. `shapes` are those of the tensors in the buffer to be reduced, for
    PowerSGD. `seed` goes to a name or a compressor; a factory chooses its own.
    """
    if spec is None or isinstance(spec, str):
        factory = method("fp32" if spec is None else spec)
        reducer = factory(comm) if factory is ExactMean else factory(comm, seed=seed)
    elif is_compressor(spec):
        reducer = CompressedAllreduce(comm, spec, seed=seed)
    elif isinstance(spec, Reducer) and not isinstance(spec, type):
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


def method(name: str) -> Callable[..., Reducer]:
    """The factory of that name. It needs no ranks, so a name can be checked before a run."""
    if name not in METHODS:
        close = difflib.get_close_matches(name.lower(), METHODS, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"there is no method {name!r}; there are {', '.join(METHODS)}.{hint}")
    return METHODS[name]
