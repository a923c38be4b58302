"""Measures a compressor on one process: its true bytes, its error and its bias."""

import html
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from collab.arguments import require_count
from collab.communication.arrays import Operand, to_float32
from collab.communication.dtypes import Array
from collab.compression.codec import Codec, show_layout
from collab.compression.compressor import describe
from collab.compression.scheme import all_finite, generator, norm

_ROUNDING = 1e-6  # relative errors below this are float32's own


@dataclass(frozen=True)
class CompressorReport:
    """`error` and `bias` are relative to the input's norm."""

    compressor: str
    elements: int
    payload: str
    bytes: int
    error: float
    bias: float
    biased: bool
    random: bool
    notes: tuple[str, ...]

    @property
    def ratio(self) -> float:
        """How many times smaller than float32."""
        return 4 * self.elements / self.bytes if self.bytes else math.inf

    @property
    def bits_per_element(self) -> float:
        return 8 * self.bytes / self.elements

    def __repr__(self) -> str:
        lines = [f"  {label:<8} {text}" for label, text in self._rows()]
        return "\n".join([self._title(), *lines])

    def _repr_html_(self) -> str:
        left = 'style="text-align: left"'
        rows = "".join(
            f"<tr><th {left}>{label}</th><td {left}>{html.escape(text)}</td></tr>"
            for label, text in self._rows()
        )
        title = f'<tr><th colspan="2" {left}>{html.escape(self._title())}</th></tr>'
        return f"<table><thead>{title}</thead><tbody>{rows}</tbody></table>"

    def _title(self) -> str:
        return f"{self.compressor} on {self.elements:,} float32 values"

    def _rows(self) -> list[tuple[str, str]]:
        if self.biased:
            bias = f"biased: on average it misses by {self.bias:.3g} of the input's norm"
        elif self.random:
            bias = "none found: the draws average out to the input"
        else:
            bias = "none: it is lossless on this input"
        size = f"{self.bytes:,} bytes, {self.bits_per_element:.3g} bits a value"
        return [
            ("Payload", self.payload),
            ("Size", f"{size}; float32 takes {self.ratio:.3g} times as much"),
            ("Error", f"{self.error:.3g} of the input's norm"),
            ("Bias", bias),
            *(("Note", note) for note in self.notes),
        ]


def check_compressor(
    compressor: Any, x: Any = None, *, draws: int = 200, seed: int = 0
) -> CompressorReport:
    """Compress `x` as a reducer would, and report what came of it. Needs no cluster.

    The default `x` is 10,000 normal values. A compressor that makes random choices is run `draws`
    times. One that no reducer could use raises the error that a reducer would.
    """
    require_count("draws", draws, least=2)
    if x is None:
        x = generator(np, seed, 1).standard_normal(10_000, np.float32)
    operand = Operand(x)
    with operand.on_stream():
        values = to_float32(operand.flat(), operand.dtype).copy()
        if not all_finite(values) or norm(values) == 0:
            raise ValueError("errors are relative to x, so it must be finite and not all zeros")
        return _measure(compressor, values, operand.xp, draws, seed)


def _measure(compressor: Any, x: Array, xp: Any, draws: int, seed: int) -> CompressorReport:
    codec = Codec(compressor, [x.size], xp)

    def round_trip(values: Array, draw: int = 0) -> Array:
        message = codec.encode([values], generator(xp, seed, 2, draw))[0]
        return codec.decode(message, x.size)

    first = round_trip(x)
    if not all_finite(first):
        raise ValueError(f"{type(compressor).__name__} turned this finite x into NaN or inf")
    random = any((round_trip(x, draw) != first).any() for draw in range(1, 4))
    draws = draws if random else 1
    total, squared_error = xp.zeros(x.size, np.float64), 0.0
    for draw in range(draws):
        miss = (round_trip(x, draw).astype(np.float64) - x) / norm(x)
        total += miss
        squared_error += norm(miss) ** 2 / draws
    # The mean of the draws misses by the bias, and by noise of variance / draws. Taking the
    # noise off leaves an estimate of the squared bias that is itself unbiased.
    squared_mean = norm(total / draws) ** 2
    noise = (squared_error - squared_mean) / (draws - 1) if random else 0.0
    squared_bias = max(squared_mean - noise, 0.0)
    # An unbiased compressor gives about `noise`, within a margin that shrinks with the number
    # of elements that the noise is spread over.
    squares = (total / draws) ** 2
    spread = float(squares.sum() ** 2 / (squares**2).sum()) if squared_mean > _ROUNDING**2 else 1
    biased = squared_bias > max(noise * (5 * math.sqrt(2 / spread) + 8 / spread), _ROUNDING**2)

    notes = []
    with np.errstate(all="ignore"):
        if not all_finite(round_trip(xp.zeros_like(x))):
            notes.append("An input of zeros comes back as NaN or inf: guard the division by zero.")
        for other in (x * 1e-3, x * 1e3, abs(x)):
            round_trip(other)  # raises if the size depends on the values
    layout = codec.layouts[x.size]
    if any(dtype == np.bool_ and math.prod(shape) > 1 for dtype, shape in layout):
        notes.append("Each bool takes a whole byte: packbits would put eight in one.")
    if any(dtype.itemsize == 8 and math.prod(shape) > 1 for dtype, shape in layout):
        notes.append("The payload has 64-bit arrays, where 32 bits may do.")
    if codec.message_bytes > codec.payload_bytes:
        notes.append("With no float in it, a message takes one more byte to report NaN.")
    if squared_error >= 1:
        notes.append("The error is no smaller than the input, so error feedback can diverge.")
    elif biased:
        notes.append("Use it with error feedback, which sends later what it leaves out now.")
    return CompressorReport(
        compressor=describe(compressor),
        elements=x.size,
        payload=show_layout(layout),
        bytes=codec.payload_bytes,
        error=math.sqrt(squared_error),
        bias=math.sqrt(squared_bias),
        biased=biased,
        random=random,
        notes=tuple(notes),
    )
