"""The life of a call, from top to bottom: describe, agree, move, pace and record."""

from math import nan
from time import perf_counter
from typing import Any

from collab.communication.call import transfers
from collab.communication.call.calls import WAITING, Call, Steps, T
from collab.communication.call.streams import OnGpu
from collab.communication.interrupts import shield
from collab.communication.link import pacing
from collab.communication.log import Context, Event


def run(call: Call, alone: bool, interruptible: bool) -> Steps[Any]:
    """`alone`: the caller waits, and has no other call under way."""
    group, plan, options, gpu = call.group, call.plan, call.options, call.gpu
    pacer, begun = options.pacer, call.started

    # Describe. A small call that need not fail on all ranks or on none votes in the same breath.
    is_small = plan.size <= transfers.most_cargo(plan) and call.route is group.cargo_route
    is_ready = plan.row.is_message and plan.row.to_root if plan.is_late else alone
    call.at_once = at_once = call.announced or (
        is_small and is_ready and interruptible and not (pacer or options.timeout)
    )
    if at_once:
        transfers.prepare(call)
    group.matcher.post(call)
    try:
        if not alone:
            yield WAITING  # for the calls ahead of it
            begun = perf_counter()
        if gpu and pacer:  # the link's time must not run out while the input is being computed
            yield from gpu.input_ready()
            begun = perf_counter()

        # Agree. All that can fail on one rank alone comes before the vote, which binds it.
        if not call.committed:
            yield from group.matcher.meet(call)
        if not at_once:
            if plan.is_late:
                gpu = _complete(call)
            if gpu:
                yield from gpu.prepare()
            else:
                transfers.prepare(call)
        if pacer:
            ranks, now = (group.shared.rank, *call.peers), pacing.clock.at(call.matched)
            call.delay = pacer.book(call.name, ranks, call.traffic, now, _sends(call))
        if not call.committed:
            yield from group.matcher.vote(call)

        # Move.
        if call.cargo is not None:
            transfers.unload(call)
        elif call.move is not None:
            yield from _together(call, gpu.in_order(call.move) if gpu else call.move(call))
        result = (yield from _together(call, gpu.result())) if gpu else plan.result()
    finally:
        if gpu:
            gpu.leave()

    # Pace.
    if pacer:
        group.shared.latest_pacer = pacer
        pacer.observe(call.delay, perf_counter() - call.matched, plan.size)
    if call.delay:
        for moment in pacing.clock.until(pacing.clock.at(call.matched) + call.delay):
            if call.give_up or shield.pending:
                break
            yield moment

    # Record.
    if options.recorded:
        group.shared.bytes_sent += call.traffic.sent
    if call.context is not None:
        speaks = group.rank == 0 or plan.row.is_message
        group.shared.log.record(_event(call, call.context, begun), gpu and gpu.marks, speaks)
    return result


def _complete(call: Call) -> OnGpu | None:
    """Allocate a result whose size, or whose device, has only now been heard from the others."""
    group, plan = call.group, call.plan
    plan.complete([call.offers.get(rank) for rank in group.members], group.shared.device)
    call.route = group.route(plan.like, call.options, plan.row.is_message)
    if plan.like.on_device:
        call.gpu = call.gpu or OnGpu(call)
        call.gpu.follow_caller()
    return call.gpu


def _together(call: Call, steps: Steps[T]) -> Steps[T]:
    """If one rank fails while the data moves, the others hear of it and stop waiting."""
    try:
        while True:
            yield next(steps)
            call.group.require_usable(call)
    except StopIteration as stop:
        return stop.value
    except BaseException as error:
        call.group.abandon((steps, call.plan, call.scratch), error)
        raise


def _sends(call: Call) -> tuple[tuple[int, int], ...]:
    return tuple((call.group.members[rank], count) for rank, count in call.traffic.sends)


def _event(call: Call, context: Context, begun: float) -> Event:
    group, plan, traffic = call.group, call.plan, call.traffic
    label, caller, handed = context
    issued = 0.0 if handed is None else handed - call.started
    return Event(
        op=call.name,
        label=label,
        start=call.started,
        seconds=perf_counter() - call.started,
        queued=begun - call.started,
        waited=call.matched - begun if call.checked else nan,
        bytes=plan.size,
        bytes_sent=traffic.sent,
        sends=_sends(call),
        modelled=traffic.modelled,
        peer=group.members[call.root or 0] if plan.row.is_message else None,
        group=group.name,
        group_size=group.size,
        call=".".join(map(str, (call.cell, *call.channel, call.number))),
        transport=call.route.label,
        link=str(call.options.pacer.link) if call.options.pacer else "",
        caller=caller,
        mesh_axis=group.axis,
        issued=issued,
        awaited=0.0 if call.blocking and not issued < 0 else nan,  # or else the log fills it in
    )
