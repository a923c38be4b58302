"""NCCL's calls. The host's record says what was asked for, and a kernel when it ran."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from collab.results.logs.profiler.groups import Groups
from collab.results.logs.profiler.recording import Call, Recording, Slice, size_of
from collab.results.logs.text import collective_named, collective_within

_LINK = "External id"  # the same on a kernel and on the host's event that launched it


def _op(args: dict[str, Any]) -> str | None:
    """None for the records that move no data, such as "wait" and "init"."""
    return collective_named(str(args.get("Collective name", "")).removesuffix("_oop"))


def calls(recording: Recording, groups: Groups) -> Iterator[Call]:
    records = [r for r in recording.nccl_records if _op(r.args) and r.args.get("Group size") != 1]
    links = {record.args.get(_LINK) for record in records} - {None}
    own: dict[Any, list[Slice]] = defaultdict(list)
    moments = [(record.start, record) for record in records]
    for kernel in recording.nccl_kernels:
        if kernel.args.get(_LINK) in links:
            own[kernel.args[_LINK]].append(kernel)
        else:
            launch = recording.launches.get(kernel.args.get("correlation", -1), kernel.start)
            moments.append((launch, kernel))

    # Batched calls, as a pipeline's messages are, share a kernel that is launched after the last.
    batch: list[Slice] = []
    lost: list[Slice] = []
    for moment, event in sorted(moments, key=lambda pair: pair[0]):
        if event.name == "record_param_comms":
            if kernels := own.get(event.args.get(_LINK)):
                yield _call(kernels[0].args | event.args, moment, kernels, groups)
                lost, batch = lost + batch, []
            else:
                batch.append(event)
        elif batch and not _op(event.args):
            yield from (_call(record.args, record.start, [event], groups) for record in batch)
            batch = []
        else:
            if not _op(event.args):
                recording.problems.append(
                    "Some NCCL kernels have no record of their call, as under CUDA graphs or an "
                    "old torch: their operation is guessed from their name"
                )
            yield _call(event.args, moment, [event], groups)
    # A barrier has no kernel where it is made of an allreduce with a record of its own.
    if any(_op(record.args) != "barrier" for record in lost + batch):
        recording.problems.append(
            "NCCL calls without a kernel in the trace are left out: profile with "
            "ProfilerActivity.CUDA, and wait for the GPU before the profiler stops"
        )


def _call(args: dict[str, Any], issued: float, kernels: list[Slice], groups: Groups) -> Call:
    name = kernels[0].name.partition("(")[0]
    op = _op(args) or collective_within(name) or "unknown"
    start, end = min(kernel.start for kernel in kernels), max(kernel.end for kernel in kernels)
    call = Call(op, issued, start, end, group := groups.of(args, "nccl"), "nccl")
    given, got = (
        size_of(args.get(f"{way} msg nelems"), args.get("dtype")) for way in ("In", "Out")
    )
    call.bytes = 0 if op == "barrier" else max(given, got)
    # "Rank" is the root or the peer, within the group, for the calls that have one.
    within = dict(enumerate(group.members)).get(args.get("Rank", -1))
    call.other = args.get("Dst Rank", args.get("Src Rank", within))
    call.sequence = args.get("Seq")
    rows = list(map(int, re.findall(r"\d+", str(args.get("In split size", "")))))
    if op.startswith("alltoall") and len(rows) == len(group.members):
        call.shares = tuple(given * count // max(sum(rows), 1) for count in rows)
    return call
