"""Every way to split a transformer over some GPUs, ranked by its predicted step."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from math import gcd, isqrt
from typing import Any

import pandas as pd

from collab.arguments import as_list, require_choice, require_count
from collab.costs.network import MOST_GPUS
from collab.results.layouts import PARTS, SPLIT, LayoutsResult, gigabytes
from collab.results.provenance import count
from collab.simulation.gpus import GPU
from collab.simulation.layout import (
    COMPRESSIONS,
    RECOMPUTE,
    Layout,
    activation_bytes,
    state_bytes,
)
from collab.simulation.machine import Machine
from collab.simulation.models import ModelSizes
from collab.simulation.step import DILOCO_STEPS, Step

Counts = int | Iterable[int] | None
USUAL_TOKENS = 2**22  # in a step
FEWEST_TOKENS = 1024  # of a sequence on a rank, below which attention kernels lose their pace
MOST_CHUNKS, MICRO_BATCHES = 8, (1, 2, 4, 8, 16)
MOST_LAYOUTS = 20_000
NOTICEABLE = 0.1  # of the step, for a part to be what bounds it
# What `published_runs` finds. A test works it out again.
MEAN_ERRORS = {"A100": 0.07, "H100": 0.07}


def layouts(
    model: Any,
    machine: Machine | str,
    *,
    gpus: int,
    batch: int | None = None,
    sequence: int | None = None,
    data: Counts = None,
    tensor: Counts = None,
    pipeline: Counts = None,
    context: Counts = None,
    zero: int | Iterable[int] = range(4),
    recompute: str | Iterable[str] = RECOMPUTE,
    compression: str | Iterable[str] = "none",
    sync_every: int = DILOCO_STEPS,
) -> LayoutsResult:
    """Predict a step of `batch` sequences under each layout: those that fit, then the rest.

    `model` is anything that `ModelSizes.of` takes. `batch` defaults to the least multiple of `gpus`
    that makes 4 million tokens. The arguments from `data` on take one value or several, and narrow
    the search; `compression` widens it, to "1bit", or to "diloco" every `sync_every` steps.
    """
    sizes, machine = ModelSizes.of(model), Machine.named(machine)
    gpu, gpus = machine.require_gpu(), require_count("gpus", gpus, most=MOST_GPUS)
    sizes = sizes if sequence is None else replace(sizes, sequence=sequence)
    if batch is None:
        batch = gpus * -(-USUAL_TOKENS // (gpus * sizes.sequence))
    batch = require_count("batch", batch, most=10**9)
    sync_every = require_count("sync_every", sync_every)
    stages = [require_count("zero", stage, 0, 3) for stage in as_list(zero)]
    options = product(
        dict.fromkeys(stages),
        _choices("recompute", recompute, RECOMPUTE),
        _choices("compression", compression, COMPRESSIONS),
    )
    asked = {"data": data, "tensor": tensor, "pipeline": pipeline, "context": context}
    network = cache(machine.seconds)

    def price(layout: Layout) -> dict[str, Any]:
        step = Step(sizes, layout, batch, gpu, machine.gpus_per_node, network, sync_every)
        return _row(step, batch)

    candidates = [
        Layout(*split, *option)
        for split, option in product(_splits(sizes, gpus, batch, asked), options)
        # Each replica keeps an optimizer of its own under compression, so there is none to shard.
        if option[2] == "none" or (option[0] == 0 and split[0] > 1 and split[3] == 1)
    ]
    if not candidates:
        raise ValueError(
            "no layout is left to price: give at least one value for each option, and note that "
            "compression needs zero=0, context=1 and data above 1"
        )
    if len(candidates) > MOST_LAYOUTS:
        raise ValueError(
            f"there are {len(candidates):,} layouts, and at most {MOST_LAYOUTS:,} are priced: "
            "narrow the search with tensor, pipeline, context or zero"
        )
    rows = [min(map(price, _schedules(sizes, each, batch)), key=_rank) for each in candidates]
    table = pd.DataFrame(sorted(rows, key=_rank))
    if not table["fits"].any():
        raise ValueError(
            f"{sizes.name} does not fit on {count(gpus, gpu.name)} of {gigabytes(gpu.memory)}: "
            f"the leanest of these layouts needs {gigabytes(table['memory_bytes'].min())} on a GPU"
        )
    settings = {"model": sizes.name, "parameters": sizes.parameters, "gpus": gpus}
    settings |= {"batch": batch, "sequence": sizes.sequence, "gpu_memory": gpu.memory}
    notes = [f"Predicted for {machine.hardware}", _accuracy(gpu)]
    if (table["compression"] != "none").any():
        notes.append("No published run checks compression, and its step may teach the model less")
    notes += [machine.basis] if machine.basis else []
    meta = {"kind": "layouts", "label": machine.name, "settings": settings, "notes": notes}
    return LayoutsResult(table, meta)


def _choices(name: str, given: str | Iterable[str], known: tuple[str, ...]) -> list[str]:
    chosen = ["none" if value is None else value for value in as_list(given)]
    for value in chosen:
        require_choice(name, value, known)
    return list(dict.fromkeys(chosen))


def _divisors(n: int) -> list[int]:
    small = [k for k in range(1, isqrt(n) + 1) if n % k == 0]
    return sorted({*small, *(n // k for k in small)})


def _splits(
    model: ModelSizes, gpus: int, batch: int, asked: dict[str, Counts]
) -> list[tuple[int, int, int, int]]:
    """Each (data, tensor, pipeline, context) that uses all the GPUs and divides the work evenly."""
    possible = {
        "data": _divisors(gcd(gpus, batch)),
        "tensor": _divisors(gcd(gpus, model.key_heads)),
        # The first and the last stage may be a layer short, as they hold the embeddings.
        "pipeline": [
            p for p in _divisors(gpus) if p <= model.layers and -model.layers % p <= min(2, p - 1)
        ],
        "context": [
            c
            for c in _divisors(gcd(gpus, model.sequence))
            if c == 1 or asked["context"] is not None or model.sequence // c >= FEWEST_TOKENS
        ],
    }
    rules = (
        f"data divides the batch of {batch:,}, tensor the {model.key_heads} key heads, pipeline "
        f"the {model.layers} layers (or up to two more), and context the {model.sequence:,} tokens"
    )
    for name, counts in asked.items():
        if counts is not None:
            wanted = [require_count(name, size) for size in as_list(counts)]
            if impossible := [size for size in wanted if size not in possible[name]]:
                raise ValueError(
                    f"{name}={impossible[0]} is not one of {possible[name]}: each size divides "
                    f"the {gpus:,} GPUs, {rules}"
                )
            possible[name] = sorted(set(wanted))
    data = set(possible["data"])
    splits = [
        (gpus // (t * p * c), t, p, c)
        for t, p, c in product(possible["tensor"], possible["pipeline"], possible["context"])
        if gpus / (t * p * c) in data
    ]
    if not splits:
        raise ValueError(f"no four sizes multiply to {gpus:,} GPUs here, where {rules}")
    return splits


def _schedules(model: ModelSizes, layout: Layout, batch: int) -> Iterator[Layout]:
    """`layout` with each micro-batch and count of chunks. Only the best of them gets a row."""
    sequences, p = batch // layout.data, layout.pipeline
    for size in MICRO_BATCHES:
        if sequences % size == 0:
            # Interleaving takes micro-batches through the stages in groups of one for each.
            interleaves = p > 1 and sequences // size % p == 0
            for chunks in _divisors(layout.stage_layers(model)) if interleaves else [1]:
                if chunks <= MOST_CHUNKS:
                    yield replace(layout, micro_batch=size, chunks=chunks)


def _row(step: Step, batch: int) -> dict[str, Any]:
    model, layout, parts = step.model, step.layout, step.seconds()
    seconds, tokens = sum(parts.values()), batch * model.sequence
    state = state_bytes(model, layout)
    activations = activation_bytes(model, layout, step.micro_batches)
    fits = state + activations <= step.gpu.memory
    costliest = max(PARTS[1:], key=parts.__getitem__)
    bound = costliest if parts[costliest] > NOTICEABLE * seconds else "compute"
    return {
        **{name: getattr(layout, name) for name in SPLIT},
        "seconds": seconds,
        "mfu": tokens * model.flops_per_token / (seconds * layout.gpus * step.gpu.flops),
        "memory_bytes": state + activations,
        "fits": fits,
        "bound": bound if fits else "memory",
        "tokens_per_second": tokens / seconds,
        "state_bytes": state,
        "activation_bytes": activations,
        **{f"{name}_seconds": parts[name] for name in PARTS},
    }


def _rank(row: dict[str, Any]) -> tuple[bool, float, float]:
    """The quickest that fits. Of those that do not, the one that comes nearest."""
    first, second = ("seconds", "memory_bytes") if row["fits"] else ("memory_bytes", "seconds")
    return not row["fits"], row[first], row[second]


def _accuracy(gpu: GPU) -> str:
    if gpu.name in MEAN_ERRORS:
        return f"Published runs on {gpu.name}s are missed by {MEAN_ERRORS[gpu.name]:.0%} on average"
    known = " and ".join(f"{error:.0%} on {name}s" for name, error in MEAN_ERRORS.items())
    return f"No published run checks this GPU; the mean error is {known}"
