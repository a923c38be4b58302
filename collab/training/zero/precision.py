"""Sending fewer bits than the shards have: a narrower dtype to compute in, and 8-bit blocks."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from collab.communication.arrays import Operand
from collab.compression.blockwise import BlockScaled, Float8, Int8
from collab.compression.codec import Codec
from collab.compression.compressor import describe
from collab.torch_private import tree_flatten, tree_unflatten

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_NAMED = {"int8": Int8(), "fp8": Float8()}


class Quantiser:
    """Turns each row of a tensor into a message of bytes, with scales of its own, and back."""

    def __init__(self, compressor: BlockScaled) -> None:
        self._compressor = compressor
        self._codecs: dict[int, Codec] = {}  # by the length of a row

    def __repr__(self) -> str:
        return describe(self._compressor)

    def encode(self, rows: Tensor) -> Tensor:
        """(k, length) to (k, bytes). If any value is not finite, all rows decode to NaN."""
        values = Operand(rows.float())
        with values.on_stream():
            codec = self._codec(rows.shape[1], values.xp)
            return values.wrap(codec.encode(list(values.array), rng=None))

    def decode(self, messages: Tensor, length: int) -> Tensor:
        """(k, bytes) to (k, length), in float32."""
        received = Operand(messages)
        with received.on_stream():
            codec = self._codec(length, received.xp)
            rows = [codec.decode(message, length) for message in received.array]
            return received.wrap(received.xp.stack(rows))

    def _codec(self, length: int, xp: Any) -> Codec:
        if length not in self._codecs:
            self._codecs[length] = Codec(self._compressor, [length], xp)
        return self._codecs[length]


class Precision(NamedTuple):
    """How a parameter differs from its shards when gathered, and how its gradient travels."""

    dtype: torch.dtype | None = None
    gather: Quantiser | None = None
    scatter: Quantiser | None = None

    @classmethod
    def of(cls, dtype: Any, gather: Any, scatter: Any) -> "Precision":
        """From the user's arguments."""
        if dtype is not None and dtype not in _DTYPES:
            raise ValueError(
                f"compute_dtype must be None or one of {', '.join(map(str, _DTYPES))}, not "
                f"{dtype!r}. For 8 bits on the wire, pass gather_compressor='int8' or 'fp8'"
            )
        return cls(dtype, _quantiser("gather", gather), _quantiser("scatter", scatter))

    def for_each(self, module: nn.Module) -> dict[Tensor, "Precision"]:
        """Batch norm keeps its dtype, which torch wants to be that of its running statistics."""
        return {
            param: self._replace(dtype=None) if hasattr(part, "running_mean") else self
            for part in module.modules()
            for param in part.parameters(recurse=False)
            if param.is_floating_point()
        }


def _quantiser(what: str, spec: Any) -> Quantiser | None:
    compressor = _NAMED.get(spec, spec) if isinstance(spec, str) else spec
    if not (compressor is None or isinstance(compressor, BlockScaled)):
        raise ValueError(
            f"{what}_compressor must be None, 'int8', 'fp8', Int8(...) or Float8(...), not "
            f"{spec!r:.60}: ZeRO has no error feedback, so it takes only those that lose little"
        )
    return None if compressor is None else Quantiser(compressor)


def cast_inputs(root: nn.Module, dtype_now: Callable[[], torch.dtype]) -> Iterator[Any]:
    """Put a hook on the model and on each layer with parameters, and yield the handles.

    Buffers keep their dtype, so a layer may be handed float32 even if the model was not.
    """

    def cast(_: nn.Module, args: Any, kwargs: Any) -> Any:
        dtype, (leaves, structure) = dtype_now(), tree_flatten((args, kwargs))
        floats = [x for x in leaves if torch.is_tensor(x) and x.is_floating_point()]
        if others := {id(x): x.to(dtype) for x in floats if x.dtype != dtype}:
            return tree_unflatten([others.get(id(x), x) for x in leaves], structure)
        return None

    for part in root.modules():
        if part is root or (list(part.parameters(False)) and not hasattr(part, "running_mean")):
            yield part.register_forward_pre_hook(cast, with_kwargs=True)
