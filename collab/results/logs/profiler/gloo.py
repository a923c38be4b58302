"""Gloo's calls. A worker thread records each one, and torch's operator has its root or peer."""

import math
from collections import defaultdict
from collections.abc import Iterator

from collab.results.logs.profiler.groups import Groups
from collab.results.logs.profiler.recording import Call, Recording, Slice, size_of
from collab.results.logs.text import collective_named

# Where the root or the peer stands among an operator's inputs.
_OTHER_AT = {"send": 2, "recv": 2, "broadcast": 2, "reduce": 3, "gather": 3, "scatter": 3}


def _by_op(slices: list[Slice]) -> dict[str, list[Slice]]:
    found = defaultdict(list)
    for event in sorted(slices, key=lambda event: event.start):
        name = event.name.rpartition(":")[2]
        found[collective_named(name) or name].append(event)
    return found


def calls(recording: Recording, groups: Groups) -> Iterator[Call]:
    requests = _by_op(recording.requests)
    for op, events in _by_op(recording.gloo).items():
        group = groups.of({}, "gloo")
        asked = requests[op] if len(requests[op]) == len(events) else [None] * len(events)
        for event, request in zip(events, asked, strict=True):
            call = Call(op, (request or event).start, event.start, event.end, group, "gloo")
            inputs = zip(
                event.args.get("Input Dims", ()), event.args.get("Input type", ()), strict=False
            )
            call.bytes = sum(size_of(math.prod(shape), dtype) for shape, dtype in inputs)
            call.bytes *= len(group.members) if op in ("allgather", "gather") else 1
            if request and op in _OTHER_AT:
                given = dict(enumerate(request.args.get("Concrete Inputs", ()))).get(
                    _OTHER_AT[op], ""
                )
                call.other = dict(enumerate(group.members)).get(int(given or -1))
            yield call
