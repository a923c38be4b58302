"""From the ranks' recordings to times on a machine, and the figures of one step."""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from collab.communication.log import SPAN, Event
from collab.costs.units import name_ranks
from collab.results.dry_run import STEP, DryRunResult
from collab.results.trace import ports
from collab.results.trace.collect import from_logs
from collab.results.trace.playing import Transfer, play
from collab.simulation.dry.recording import Issued, Kernel, Recording
from collab.simulation.machine import Machine

_PIPELINE_TASK = re.compile(r"[A-Z]\d[\d.]*")  # such as F0, which says more than "forward"
# From benchmarks/dry_run.py.
ACCURACY = (
    "Kernels are priced one by one, unfused and with no time to launch them. That comes within 4% "
    "of two published runs of a large model, to which the GPU's efficiencies were also fitted."
)
_FIRST_STEP = (
    "This is a first step, before the optimizer has its state and the wrappers know the order of "
    "the layers: take two in fn, and the second counts."
)
_NO_UPDATE = (
    "No optimizer has marked a step's end, so all that fn does from its first forward pass counts "
    'as one step. To choose, put a step in comm.log.span("step").'
)


def predict(recordings: Mapping[int, Recording], ranks: int, machine: Machine) -> DryRunResult:
    if not any(each.kernels or each.calls for each in recordings.values()):
        raise ValueError("fn has computed nothing with torch and made no call: it must take a step")
    programs: Any = {s: s.steps for each in recordings.values() for s in each.streams}
    played: Any = play(programs, _transfers(recordings, machine))
    bounds = {rank: _the_step(each) for rank, each in recordings.items()}
    began, ended = (
        [played.moments[each.main][bounds[rank][edge]] for rank, each in recordings.items()]
        for edge in (0, 1)
    )
    seconds = max(ended) - began[0]
    events = {rank: list(_events(each, played)) for rank, each in recordings.items()}
    for own in events.values():
        if not any(event.op == SPAN and event.label == STEP for event in own):
            own.append(Event(SPAN, STEP, began[0], seconds))
    logs = [(events.get(rank, ()), 0) for rank in range(max(recordings) + 1)]
    trace = from_logs(logs, Event._fields, [""], {})

    followed = name_ranks(recordings, " and ")
    notes = [
        f"A prediction for {ranks:,} GPUs of {machine}, from a dry run as {followed}.",
        f"{machine.accuracy} {ACCURACY}",
        *_doubts(recordings[0], bounds[0][0]),
    ]
    offset = trace.meta["started"]
    meta = {
        "kind": "dry_run",
        "predicted_for": machine.name,
        "ranks": ranks,
        "step": [began[0] - offset, max(ended) - offset],
        "gpu_memory": machine.require_gpu().memory,
        "figures": [_figures(each, *bounds[rank]) for rank, each in recordings.items()],
        "notes": notes,
    }
    return DryRunResult(trace.table, meta)


def _transfers(recordings: Mapping[int, Recording], machine: Machine) -> dict[Hashable, Transfer]:
    sides: dict[str, list[tuple[int, Issued]]] = defaultdict(list)
    for rank, recording in recordings.items():
        for issued in recording.calls:
            sides[issued.event.call].append((rank, issued))
    transfers: dict[Hashable, Transfer] = defaultdict(lambda: Transfer(0.0))  # a mark takes no time
    for call, parts in sides.items():
        (_, first), *others = parts
        if first.event.peer is None and any(each.event.op != first.event.op for _, each in others):
            made = ", ".join(f"{each.event.op} on rank {rank}" for rank, each in parts)
            raise ValueError(f"the ranks disagree on a call of group {first.event.group}: {made}")
        size = max(each.event.bytes for _, each in parts)
        names = [(rank, each.event.op) for rank, each in parts]
        transfers[call] = ports.on_network(machine, first.event.op, size, first.members, names)
    return transfers


def _the_step(recording: Recording) -> tuple[int, int]:
    """The last span called "step"; or the last update, from the one before or the first forward."""
    if marked := [span[1:] for span in recording.spans if span[0] == STEP]:
        return marked[-1]
    last = recording.updates[-1][0] if recording.updates else None
    ends = [at for optimizer, at in recording.updates if optimizer == last]
    return (ends[-2], ends[-1]) if len(ends) > 1 else (recording.first_forward or 0, recording.here)


def _doubts(recording: Recording, begin: int) -> list[str]:
    """Why the step may not be the one that the user has in mind."""
    if recording.updates:
        return [_FIRST_STEP] * (recording.updates[0][1] > begin)
    return [_NO_UPDATE] * all(name != STEP for name, _, _ in recording.spans)


def _events(recording: Recording, played: Any) -> Iterator[Event]:
    moments = played.moments  # by stream, where a replay has ranks
    main = moments[recording.main]
    for event, _, stream, at, _ in recording.calls:
        start, begun = moments[stream][at], played.begun[stream, event.call]
        yield event._replace(
            start=start,
            seconds=played.ended[event.call] - start,
            queued=begun - start,
            waited=played.matched[event.call] - begun,
            issued=float("nan"),
            awaited=float("nan"),
        )
    for name, begin, end in recording.spans:
        if name == STEP or main[end] > main[begin]:
            yield Event(SPAN, name, main[begin], main[end] - main[begin])
    for phase, began, ended in _stretches(recording, main):
        yield Event(SPAN, phase, began, ended - began)


def _stretches(recording: Recording, moments: list[float]) -> Iterator[tuple[str, float, float]]:
    """The main stream's kernels, joined where one follows another of its phase with no wait."""
    tasks = [range(*edges) for name, *edges in recording.spans if _PIPELINE_TASK.fullmatch(name)]
    named = set(itertools.chain(*tasks))
    kernels = [k for k in recording.kernels if k.phase and k.seconds and k.at not in named]
    gaps = itertools.accumulate(
        (moments[b.at] > moments[a.at + 1] for a, b in itertools.pairwise(kernels)), initial=0
    )

    def stretch(pair: tuple[Kernel, int]) -> tuple[str, int]:
        kernel, gap = pair
        return "set-up" if kernel.at < (recording.first_forward or 0) else kernel.phase, gap

    for (phase, _), pairs in itertools.groupby(zip(kernels, gaps, strict=False), stretch):
        places = [kernel.at for kernel, _ in pairs]
        yield phase, moments[places[0]], moments[places[-1] + 1]


def _figures(recording: Recording, begin: int, end: int) -> dict[str, float]:
    kernels = [kernel for kernel in recording.kernels if begin <= kernel.at < end]
    flops: dict[str, float] = defaultdict(float)
    for kernel in kernels:
        flops[kernel.dtype] += kernel.flops * (kernel.phase != "recompute")
    sent = [call.event.bytes_sent for call in recording.calls if begin <= call.reached < end]
    return {
        "rank": recording.rank,
        "flops": float(sum(flops.values())),
        "peak_flops": recording.gpu.peak(max(flops, key=flops.__getitem__, default="")),
        "compute_seconds": sum(kernel.seconds for kernel in kernels if kernel.phase),
        "bytes_sent": sum(sent),
        "peak_bytes": max(
            (b for at, b in recording.peaks.items() if begin <= at <= end), default=0
        ),
        "set_up_bytes": max((b for at, b in recording.peaks.items() if at < begin), default=0),
    }
