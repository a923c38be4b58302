"""Runs any compressor between arrays and bytes, and explains what is wrong with a faulty one."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from collab.communication.dtypes import Array
from collab.compression.compressor import Payload, require_compressor
from collab.compression.scheme import all_finite, generator

#: The dtype and shape of each array of a payload.
Layout: TypeAlias = tuple[tuple[np.dtype, tuple[int, ...]], ...]

# A rank with non-finite values sends a message of this byte alone. In any float that is a NaN,
# which no true payload holds; a payload without floats gets one more byte, to tell the two apart.
POISON = 0xFF


class Codec:
    """A compressor applied to a vector that is cut into chunks of the given sizes.

    Every rank learns the size of a message by encoding the same test values, so sizes need no
    round of their own. All messages are padded to the longest, and an empty chunk is skipped.
    """

    def __init__(self, compressor: Any, sizes: Sequence[int], xp: Any) -> None:
        require_compressor(compressor)
        self._compressor, self._xp = compressor, xp
        self._name = type(compressor).__name__
        self._require_rng_keyword()
        self.layouts = {size: self._probe(size) for size in set(sizes) if size}
        self.payload_bytes = max(map(layout_bytes, self.layouts.values()), default=0)
        can_hold_nan = getattr(compressor, "_can_hold_nan", False) or all(
            any(dtype.kind == "f" and math.prod(shape) for dtype, shape in layout)
            for layout in self.layouts.values()
        )
        self.message_bytes = self.payload_bytes + (not can_hold_nan)

    def encode(self, chunks: Sequence[Array], rng: Any) -> Array:
        """A row of bytes for each chunk. If any value is not finite, every row says so."""
        messages = self._xp.zeros((len(chunks), self.message_bytes), np.uint8)
        real = [index for index, chunk in enumerate(chunks) if chunk.size]
        if not all(all_finite(chunks[index]) for index in real):
            messages.fill(POISON)
        elif real:
            payloads = self._encode([chunks[index] for index in real], rng)
            for index, payload in zip(real, payloads, strict=True):
                self._pack(payload, chunks[index].size, messages[index])
        return messages

    def decode(self, message: Array, size: int) -> Array:
        xp = self._xp
        if not size or (message[0] == POISON and (message == POISON).all()):
            return xp.full(size, np.nan, np.float32)
        payload, at = [], 0
        for dtype, shape in self.layouts[size]:
            stop = at + dtype.itemsize * math.prod(shape)
            # A copy is aligned, and the compressor may do with it as it likes.
            payload.append(message[at:stop].copy().view(dtype).reshape(shape))
            at = stop
        return self._decode(tuple(payload), size)

    def average(self, messages: Array, size: int) -> Array:
        mean = self._xp.zeros(size, np.float32)
        for message in messages:
            mean += self.decode(message, size) / len(messages)
        return mean

    def _probe(self, size: int) -> Layout:
        values = np.random.default_rng(0).standard_normal(size, np.float32)
        x = self._xp.array(values)
        payload = self._as_payload(self._compressor.encode(x, rng=generator(self._xp, 0)))
        if not (x == self._xp.asarray(values)).all():
            raise self._wrote_to_input()
        once, again = (self._decode(tuple(part.copy() for part in payload), size) for _ in range(2))
        if not all_finite(once):
            raise ValueError(f"{self._name} turned {size} ordinary numbers into NaN or inf")
        if not (once == again).all():
            raise ValueError(
                f"{self._name}.decode gave two answers for one payload, so the ranks would drift "
                "apart. Make random choices in encode, with its rng, and send what decode needs."
            )
        return _layout_of(payload)

    def _encode(self, chunks: list[Array], rng: Any) -> list[Payload]:
        if self._xp is np:
            chunks = [chunk.view() for chunk in chunks]
            for chunk in chunks:
                chunk.flags.writeable = False
        together: Callable | None = getattr(self._compressor, "encode_chunks", None)
        try:
            if together is None or len(chunks) == 1:
                payloads = [self._compressor.encode(chunk, rng=rng) for chunk in chunks]
            else:
                payloads = list(together(chunks, rng=rng))
        except ValueError as error:
            if "read-only" in str(error):
                raise self._wrote_to_input() from error
            raise
        if len(payloads) != len(chunks):
            raise ValueError(
                f"{self._name}.encode_chunks gave {len(payloads)} payloads for {len(chunks)} chunks"
            )
        return [self._as_payload(payload) for payload in payloads]

    def _as_payload(self, payload: Any) -> Payload:
        if not isinstance(payload, tuple | list):
            raise TypeError(
                f"{self._name}.encode must return a tuple of arrays, not "
                f"{type(payload).__name__}. For a single array, write `return (array,)`."
            )
        for index, part in enumerate(payload):
            is_array = isinstance(part, np.ndarray | np.generic | self._xp.ndarray)
            if not (part.dtype.kind in "biuf" if is_array else isinstance(part, int | float)):
                raise TypeError(
                    f"item {index} from {self._name}.encode is {_summary(part)}, but only numbers "
                    f"and {self._xp.__name__} arrays of numbers can be sent"
                )
        return tuple(self._xp.asarray(part) for part in payload)

    def _pack(self, payload: Payload, size: int, message: Array) -> None:
        if _layout_of(payload) != self.layouts[size]:
            raise ValueError(
                f"the size of {self._name}'s payload depends on the values: for {size} elements "
                f"encode gave {show_layout(self.layouts[size])} once and "
                f"{show_layout(_layout_of(payload))} now. Receivers must know the size beforehand, "
                "so it has to follow from x.shape: send a fixed number of entries."
            )
        at = 0
        for part in payload:
            message[at : at + part.nbytes] = self._xp.ascontiguousarray(part).ravel().view(np.uint8)
            at += part.nbytes

    def _decode(self, payload: Payload, size: int) -> Array:
        decoded = self._compressor.decode(payload, self._xp.zeros(size, np.float32))
        if not isinstance(decoded, np.ndarray | self._xp.ndarray) or decoded.shape != (size,):
            raise ValueError(
                f"{self._name}.decode must return an array of like.shape, which is {(size,)}, "
                f"but it returned {_summary(decoded)}"
            )
        return self._xp.asarray(decoded, np.float32)

    def _require_rng_keyword(self) -> None:
        try:
            inspect.signature(self._compressor.encode).bind(None, rng=None)
        except TypeError:
            raise TypeError(
                f"{self._name}.encode is called as encode(x, rng=...), so define it as "
                "`def encode(self, x, *, rng)`, even if it makes no random choices"
            ) from None

    def _wrote_to_input(self) -> ValueError:
        return ValueError(
            f"{self._name}.encode modifies its input, from which the error is yet to be worked "
            "out. Start with `x = x.copy()`."
        )


def layout_bytes(layout: Layout) -> int:
    return sum(dtype.itemsize * math.prod(shape) for dtype, shape in layout)


def show_layout(layout: Layout) -> str:
    parts = (f"{dtype}[{', '.join(map(str, shape))}]" for dtype, shape in layout)
    return " + ".join(parts) or "nothing"


def _layout_of(payload: Payload) -> Layout:
    return tuple((part.dtype, tuple(part.shape)) for part in payload)


def _summary(value: Any) -> str:
    if hasattr(value, "__array_function__"):  # NumPy's and CuPy's have it
        return f"an array of {value.dtype} with shape {value.shape}"
    return "None" if value is None else f"a {type(value).__name__}"
