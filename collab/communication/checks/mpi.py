"""Agreement among MPI ranks, in two rounds of small messages.

First each rank describes its call to the others. When it has all descriptions and they agree, it
votes to go ahead. Before its vote a rank may withdraw; after it, it may not. So a call happens on
all ranks or on none, no transfer is ever abandoned, and the library's blocking calls, which are
its fastest, are safe.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter

from mpi4py import MPI

from collab import errors
from collab.communication.calls import WAITING, Call, Steps
from collab.communication.checks import wording
from collab.communication.checks.cells import OUTSIDE, Cell, Meeting, missing
from collab.communication.checks.mailbox import Mailbox
from collab.communication.checks.stalls import DEADLOCK, PROBE, StallWatch
from collab.communication.checks.wording import Wait
from collab.communication.progress import progress
from collab.costs.units import name_ranks
from collab.errors import (
    CollectiveError,
    CollectiveTimeout,
    DeadlockError,
    MismatchError,
    PeerError,
)

_CALL, _VOTE, _WITHDRAW, _END = range(4)
_ABOUT_A_CALL = (_CALL, _VOTE, _WITHDRAW)


class MpiMatcher:
    def __init__(self, control: MPI.Intracomm, oversubscribed: bool) -> None:
        # A peer with a core of its own answers within a few tries, which beats any yielding.
        self._tries = 1 if oversubscribed else 50
        self.mailbox = Mailbox(control)
        self._rank = control.rank
        self._watch = StallWatch(self._rank, self.mailbox.send)
        self._latest = OUTSIDE
        self.cell = Cell(OUTSIDE, frozenset(range(control.size)))
        self.cell.older_threads = frozenset(threading.enumerate())
        self._cells = {OUTSIDE: self.cell}

    def begin_cell(self, number: int, ranks: Iterable[int]) -> None:
        self._latest = number
        self._cells = {n: cell for n, cell in self._cells.items() if n == OUTSIDE or n >= number}
        self.cell = self._cells.setdefault(number, Cell(number))
        self.cell.ranks = frozenset(ranks)
        self.cell.older_threads = frozenset(threading.enumerate())
        while self.poll():
            pass

    def end_cell(self, reason: str | None, noun: str) -> None:
        """Tell the others that this rank makes no more calls, and why if it failed."""
        cell = self.cell
        if reason is None:
            last = cell.last_call
            reason = f"rank {self._rank} finished the {noun} without making this call " + (
                f"(its last was {last.describe()} at {last.where})" if last else "(or any other)"
            )
        counts = cell.counts if cell.unchecked else {}
        others = cell.ranks - {self._rank}
        self.mailbox.send((_END, cell.number, self._rank, reason, counts), others)
        self.cell = self._cells[OUTSIDE]

    def poll(self, tries: int = 1) -> bool:
        """Take in one message, if there is one."""
        if (message := self.mailbox.receive(tries)) is None:
            return False
        kind, number = message[0], message[1]
        cell = self._cells.get(number)
        if cell is None:
            if number < self._latest:
                return True
            cell = self._cells[number] = Cell(number)
        if kind in _ABOUT_A_CALL:
            _, _, sender, key, content = message
            if (meeting := cell.meetings.get(key) or cell.meeting(*key)) is None:
                pass
            elif kind == _CALL:
                meeting.calls[sender] = content
            elif kind == _VOTE:
                meeting.votes[sender] = content
            elif meeting.withdrawn is None:
                meeting.withdrawn = getattr(errors, content[0]), content[1]
        elif kind == _END:
            cell.ended[message[2]] = message[3:]
        elif kind == PROBE:
            self._watch.on_probe(cell, [Wait(*wait) for wait in message[3]])
        elif kind == DEADLOCK:
            self._watch.on_deadlock(cell, [Wait(*wait) for wait in message[3]])
        return True

    def _withdraw(self, call: Call, kind: type[BaseException], reason: str) -> None:
        key = (call.channel, call.number)
        self.mailbox.send(
            (_WITHDRAW, call.cell, self._rank, key, (kind.__name__, reason)), call.peers
        )

    def post(self, call: Call) -> None:
        cell, channel = self.cell, call.channel
        call.cell = cell.number
        call.number = number = cell.counts.get(channel, 0)
        key = (channel, number)
        if call.checked:  # first, so that the message travels while the books are kept
            description = (call.signature, call.where, call.offer)
            self.mailbox.send((_CALL, cell.number, self._rank, key, description), call.peers)
        elif not call.options.lockstep:
            cell.unchecked = True
        call.meeting = cell.meetings.get(key) or cell.meetings.setdefault(
            key, Meeting(cell, {}, {})
        )
        cell.counts[channel] = number + 1
        cell.last_call = call

    def agree(self, call: Call, prepare: Callable[[], float] | None) -> Steps[None]:
        meeting: Meeting = call.meeting
        expected, tries = len(call.peers), self._tries if call.blocking else 1
        while len(meeting.calls) < expected:
            if not self.poll(tries):
                self.check(call)
                yield WAITING
        for signature, _, _ in meeting.calls.values():
            if signature != call.signature:
                calls = {rank: theirs[:2] for rank, theirs in meeting.calls.items()}
                raise wording.mismatch(call, {**calls, self._rank: (call.signature, call.where)})
        if call.give_up is not None or meeting.withdrawn is not None:
            self.check(call)
        call.matched = perf_counter()
        may_block = call.blocking and progress.outstanding == 1
        delay = 0.0
        if prepare is not None:
            offers = {rank: theirs[2] for rank, theirs in meeting.calls.items()}
            call.offers = {**offers, self._rank: call.offer}
            delay = float(prepare())
        meeting.voted = True
        vote = (_VOTE, call.cell, self._rank, (call.channel, call.number), (may_block, delay))
        self.mailbox.send(vote, call.peers)
        while len(meeting.votes) < expected:
            if meeting.withdrawn is not None:
                raise _failure(call, *meeting.withdrawn)
            if not self.poll(tries):
                yield WAITING
        for they_may_block, their_delay in meeting.votes.values():
            may_block &= they_may_block
            if their_delay > delay:
                delay = their_delay
        call.committed, call.may_block, call.arrival = True, may_block, call.matched + delay

    def check(self, call: Call) -> None:
        meeting: Meeting = call.meeting
        cell = meeting.cell
        if call.give_up is not None:
            raise call.give_up
        if meeting.deadlock is not None:
            raise DeadlockError(meeting.deadlock)
        if meeting.withdrawn is not None:
            raise _failure(call, *meeting.withdrawn)
        if meeting.calls and not call.checked:
            raise MismatchError(
                f"rank {self._rank} has check=False in {call.describe()} at {call.where}, "
                f"but {name_ranks(meeting.calls)} did not turn checks off"
            )
        if not cell.ranks.issuperset(call.peers):
            absent = name_ranks(set(call.peers) - cell.ranks)
            raise _failure(call, PeerError, f"--targets leaves {absent} out of this cell")
        for rank, (reason, counts) in cell.ended.items():
            made = (
                rank in meeting.calls if call.checked else counts.get(call.channel, 0) > call.number
            )
            if rank in call.peers and not made:
                raise _failure(call, PeerError, reason)
        timeout = call.options.timeout
        if timeout is not None and perf_counter() - call.started > timeout and missing(call):
            late = name_ranks(missing(call)) if call.checked else "the others"
            reason = f"rank {self._rank} gave up waiting for {late} after {timeout:g} s"
            raise _failure(call, CollectiveTimeout, reason)

    def finish(self, call: Call, error: BaseException | None) -> None:
        meeting: Meeting = call.meeting
        del meeting.cell.meetings[call.channel, call.number]
        if error is None or (meeting.voted and not call.committed):
            return
        if isinstance(error, DeadlockError | MismatchError):
            self._withdraw(call, type(error), str(error))
        else:
            kind = CollectiveTimeout if isinstance(error, CollectiveTimeout) else PeerError
            self._withdraw(call, kind, wording.why_leaving(self._rank, error))

    def stalled(self, calls: Sequence[Call]) -> None:
        self._watch.stalled(calls)


def _failure(call: Call, kind: type[CollectiveError], reason: str) -> CollectiveError:
    if kind in (DeadlockError, MismatchError):
        return kind(reason)
    waiting = f"{call.describe()} at {call.where}"
    error = kind(f"{reason}\n  This rank was in {waiting}")
    error.root_cause, error.waiting = reason, waiting
    return error
