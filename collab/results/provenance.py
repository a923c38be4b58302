"""What was measured on what, in words, from a result's `meta`."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

Meta = Mapping[str, Any]
# A table that is read from another tool's log has that tool's name as its method.
TOOLS = NCCL_TESTS, OSU, DEEPSPEED = "nccl-tests", "OSU", "DeepSpeed"


def count(number: Any, noun: str) -> str:
    """A number with its noun, such as "1 rank" or "1,024 ranks"."""
    digits = f"{number:,}" if isinstance(number, int) else str(number)
    return f"{digits} {noun}{'' if number == 1 else 's'}"


def listed(items: Sequence[str], most: int = 8) -> str:
    """Items for a sentence, of which the first `most` are named. They may hold commas."""
    more = [f"and {len(items) - most} more"] if len(items) > most else []
    return ("; " if any("," in item for item in items) else ", ").join([*items[:most], *more])


def default_name(meta: Meta) -> str:
    """A short name for where a result came from."""
    environment = meta.get("environment") or {}
    on_gpu = environment.get("device") != "cpu" and environment.get("gpu")
    name = str(meta.get("label") or on_gpu or meta.get("file") or environment.get("cpu") or "run")
    return f"model of {name}" if meta.get("model") and not meta.get("label") else name


def unused_name(name: str, taken: Container[str]) -> str:
    """`name`, numbered if need be."""
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name} ({number})"
    return candidate


def sources(meta: Meta) -> dict[str, Meta]:
    """The `meta` of each part of a result, by the name in its `source` column."""
    return dict(meta.get("sources") or {default_name(meta): meta})


def on_links(links: Iterable[str]) -> str:
    """What a title says of the emulated links, such as ", on an emulated link of 1 Gbit/s"."""
    names = list(dict.fromkeys(links))
    if not any(names):
        return ""
    return f", on an emulated link of {names[0]}" if len(names) == 1 else ", emulated links"


def shared_setting(meta: Meta, name: str) -> Any:
    """A setting that every source agrees on, or None."""
    first, *rest = [(part.get("settings") or {}).get(name) for part in sources(meta).values()]
    return first if all(value == first for value in rest) else None


def _machine(environment: Meta) -> str:
    get = environment.get
    on_gpu = get("device") != "cpu" and get("gpu")
    ranks = count(get("world_size"), "rank") if get("world_size") else ""
    details = [
        count(get("cores"), "core") if get("cores") and not on_gpu else "",
        count(get("hosts"), "host") if get("hosts") not in (None, 0, 1) else "",
        str(get("mpi") or ""),
    ]
    hardware = " on ".join(filter(None, [ranks, str(on_gpu or get("cpu") or "")]))
    return ", ".join(filter(None, [hardware, *details]))


def _describe_one(meta: Meta) -> str:
    environment = meta.get("environment") or {}
    origin = f"read from {meta['tool']} output" if meta.get("tool") else ""
    where = ", ".join(filter(None, [_machine(environment), origin]))
    if meta.get("model"):
        where = "A model, not a measurement" + (f"; fitted to {where}" if where else "")
    sentences = [where[:1].upper() + where[1:]] if where else []
    if environment.get("oversubscribed"):
        sentences.append("Oversubscribed: ranks take turns on the cores")
    if environment.get("shared_gpu"):
        sentences.append("Shared GPU: ranks take turns on it, so times say nothing about NVLink")
    notes = meta.get("notes") or ()
    sentences += [str(note).rstrip(".") for note in ([notes] if isinstance(notes, str) else notes)]
    return " ".join(f"{sentence}." for sentence in sentences)


def describe(meta: Meta) -> list[str]:
    """One passage for each source; sources that would read the same share one."""
    parts = sources(meta)
    names: dict[str, list[str]] = {}
    for name, part in parts.items():
        names.setdefault(_describe_one(part), []).append(name)
    named = len(names) > 1 or any(part.get("label") for part in parts.values())
    return [f"{', '.join(who)}: {text}" if named else text for text, who in names.items() if text]
