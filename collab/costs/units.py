"""Sizes, times and rates, to and from the text that people write."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from itertools import groupby
from numbers import Real

_QUANTITY = re.compile(
    r"\s*(\d+(?:_\d+)*\.?\d*|\.\d+)(e[-+]?\d{1,2})?\s*([^\d.,]*?)\s*", re.IGNORECASE
)
_PREFIXES = "kmgtp"
_SECONDS = {"s": 0, "ms": -3, "us": -6, "µs": -6, "\N{GREEK SMALL LETTER MU}s": -6, "ns": -9}


def _split(text: object, what: str, examples: str) -> tuple[Decimal, str]:
    match = _QUANTITY.fullmatch(text) if isinstance(text, str) else None
    if match is None:
        raise ValueError(f"{text!r} is not a {what}; write it like {examples}")
    return Decimal(match[1] + (match[2] or "")), match[3]


def _multiplier(prefix: str, binary: bool) -> int:
    power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
    return (1024 if binary else 1000) ** power


def _is_amount(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


def parse_bytes(size: str | float) -> int:
    """Bytes in "4 MiB" (2**22), "4 MB" (4e6), "4M" (2**22, as in nccl-tests) or a number."""
    examples = '4096, "4 KiB", "4 MB" or "4M"'
    if _is_amount(size):
        number, unit = Decimal(int(size)) if size == int(size) else Decimal(float(size)), ""
    else:
        number, unit = _split(size, "size", examples)
    match = re.fullmatch(r"(?:([kmgtp])(i?))?(b|bytes?)?", unit, re.IGNORECASE)
    if match is None:
        raise ValueError(f"{size!r} has no known unit of size; write it like {examples}")
    prefix, binary, suffix = match.groups("")
    if suffix == "b":
        raise ValueError(f'{size!r} could mean bits; write bytes with a capital B, like "4 MiB"')
    total = number * _multiplier(prefix, bool(binary) or not suffix)
    if not prefix and total != int(total):
        raise ValueError(f"{size!r} is not a whole number of bytes")
    return round(total)


def parse_bandwidth(rate: str) -> float:
    """Bytes per second in "1 Gbit/s", "100Mbps" or "10 GB/s". The unit is required."""
    examples = '"1 Gbit/s" (bits) or "10 GB/s" (bytes)'
    number, unit = _split(str(rate) if _is_amount(rate) else rate, "bandwidth", examples)
    match = re.fullmatch(
        r"(?:([kmgtp])(i?))?(bits?|bytes?|b)(/s|/sec|ps)?", unit.replace(" ", ""), re.IGNORECASE
    )
    prefix, binary, word, per_second = match.groups("") if match else ("", "", "", "")
    # Written in one case throughout, "gb/s" and "GBPS" are used for both bits and bytes.
    unclear = len(word) == 1 and (
        not per_second or per_second == "PS" or (prefix in ("m", "g", "t") and unit.islower())
    )
    if not match or (unclear and not unit.endswith("bps")):
        raise ValueError(f"{rate!r} does not say bits or bytes per second; write {examples}")
    if number == 0:
        raise ValueError(f"a bandwidth must be above zero, not {rate!r}")
    bits = word == "b" or word.lower().startswith("bit")
    return float(number * _multiplier(prefix, bool(binary)) / (8 if bits else 1))


def parse_seconds(time: str | float) -> float:
    """Seconds in "50 us", "1.5 ms", "2 s" or a number of seconds."""
    if _is_amount(time):
        return float(time)
    examples = '"50 us", "1.5 ms" or "2 s"'
    number, unit = _split(time, "time", examples)
    if number == 0 and not unit:
        return 0.0
    exponent = _SECONDS.get(unit.removesuffix("ec"))
    if exponent is None:
        raise ValueError(f"{time!r} has no known unit of time; write it like {examples}")
    return float(number.scaleb(exponent))


def as_bytes(size: str | float) -> float:
    """`size` with any text parsed. A number stays as it is, since a formula's may be a fraction."""
    return parse_bytes(size) if isinstance(size, str) else size


def as_seconds(time: str | float) -> float:
    """`time` with any text parsed. A number stays as it is, since a log's may be NaN."""
    return parse_seconds(time) if isinstance(time, str) else time


def _scaled(value: float, units: list[tuple[float, str]]) -> str:
    """Three significant digits, in the largest of the ascending units that gives at least 1."""
    fitting = [unit for unit in units if abs(value) / unit[0] >= 0.9995 and math.isfinite(value)]
    scale, name = fitting[-1] if fitting else units[0]
    number = value / scale
    return f"{number:.0f} {name}" if abs(number) >= 100 else f"{number:.3g} {name}"


def format_bytes(size: str | float) -> str:
    """A size in powers of 1024, such as "1.5 KiB"."""
    names = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
    return _scaled(as_bytes(size), [(1024**power, name) for power, name in enumerate(names)])


def format_seconds(seconds: str | float) -> str:
    """A time such as "50 µs"."""
    seconds = as_seconds(seconds)
    if seconds == 0 or not math.isfinite(seconds):
        return f"{seconds:g} s"
    return _scaled(seconds, [(1e-9, "ns"), (1e-6, "µs"), (1e-3, "ms"), (1, "s")])


def format_bandwidth(bytes_per_second: float, *, bits: bool = False) -> str:
    """A rate in powers of 1000, such as "125 MB/s" or, with `bits`, "1 Gbit/s"."""
    unit = "bit/s" if bits else "B/s"
    prefixes = enumerate(("", "k", "M", "G", "T"))
    value = bytes_per_second * (8 if bits else 1)
    return _scaled(value, [(1000**power, prefix + unit) for power, prefix in prefixes])


def format_gbit(gbit_s: float) -> str:
    """A link speed that is given in Gbit/s, such as "300 Mbit/s"."""
    return format_bandwidth(gbit_s * 1e9 / 8, bits=True)


def name_ranks(ranks: Iterable[int], last: str = ", ") -> str:
    """Such as `rank 1` or `ranks 0, 2-5`. In a sentence, `last` can be ` and `."""
    ordered = sorted(ranks)
    words: list[str] = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        words += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    listed = last.join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
    return f"rank{'s' if len(ordered) > 1 else ''} {listed}"
