"""Agreement among MPI ranks, in two rounds of small messages.

First each rank describes its call to the others. When it has all descriptions and they agree, it
votes to go ahead. Before its vote a rank may withdraw; after it, it may not. So a call happens on
all ranks or on none, and the library's blocking calls, which are its fastest, are safe. A small
payload travels with the vote, and then no library is needed at all.

As such a call leaves nothing behind if it is given up, a rank may also vote with its description,
and withdraw all the same. That saves a round, at the price that an interrupt can fail the call on
one rank while a late one completes it.
"""

import threading
from collections.abc import Iterable, Sequence
from operator import itemgetter
from time import perf_counter
from typing import Any

from mpi4py import MPI

from collab import errors
from collab.communication.call.calls import WAITING, Call, Steps
from collab.communication.call.progress import progress
from collab.communication.checks import wording
from collab.communication.checks.cells import OUTSIDE, Cell, Meeting, missing
from collab.communication.checks.compare import require_survivable
from collab.communication.checks.mailbox import Mailbox, decode, encode
from collab.communication.checks.stalls import DEADLOCK, PROBE, StallWatch
from collab.communication.checks.wording import Wait
from collab.communication.shared import SharedState
from collab.costs.units import name_ranks
from collab.errors import (
    CollectiveTimeout,
    DeadlockError,
    MismatchError,
    PeerError,
)

_CALL, _VOTE, _WITHDRAW, _END, _FAILED = range(5)
_BLOCKING = (True, 0.0, 0)  # the terms of a usual vote: it may block, with no delay and no turn
# Words, the cell's number, the call's number on its channel, the sender and a cargo.
_Message = tuple[Any, ...]
_SENDER_AND_CARGO = itemgetter(3, 4)


class MpiMatcher:
    def __init__(self, control: MPI.Intracomm, oversubscribed: bool, shared: SharedState) -> None:
        # A peer with a core of its own answers within a few tries, which beats any yielding.
        self._tries = 1 if oversubscribed else 400
        self._patience = 1 if oversubscribed else 5000  # a millisecond or so
        self.mailbox = Mailbox(control)
        self._rank, self._shared = control.rank, shared
        self._watch = StallWatch(self._rank, self._send)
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
        self._tell_all(_END, reason)
        self.cell = self._cells[OUTSIDE]

    def tell_of_failure(self, reason: str) -> None:
        self._tell_all(_FAILED, reason)

    def _tell_all(self, kind: int, reason: str) -> None:
        cell = self.cell
        self._send(kind, cell.number, reason, cell.ranks - {self._rank})

    def _send(self, kind: Any, cell: int, content: Any, ranks: Iterable[int]) -> None:
        self.mailbox.send((encode((kind, None, content)), cell, 0, self._rank, None), ranks)

    def _send_about(self, call: Call, kind: int, content: Any, cargo: bytes | None) -> None:
        words = encode((kind, call.channel, content))
        self.mailbox.send((words, call.cell, call.number, self._rank, cargo), call.peers)

    def poll(self, tries: int = 1) -> bool:
        """Take in one message, if there is one."""
        if message := self.mailbox.receive(tries):
            self._take(*message)
        return bool(message)

    def _take(self, words: bytes, number: int, call: int, sender: int, cargo: bytes | None) -> None:
        """A message about a channel's `call`th call in cell `number`, or about that whole cell."""
        kind, channel, content = decode(words)
        if (cell := self._cells.get(number)) is None:
            if number < self._latest:
                return
            cell = self._cells[number] = Cell(number)
        if channel is not None:
            if (meeting := cell.meeting(channel, call)) is None:
                pass
            elif kind == _CALL:
                meeting.calls[sender] = content
                if cargo is not None:
                    meeting.cargo[sender] = cargo
            elif kind == _VOTE:
                meeting.terms += (content,)
                meeting.cargo[sender] = cargo
            elif meeting.withdrawn is None:
                meeting.withdrawn = getattr(errors, content[0]), content[1]
        elif kind == _END:
            cell.ended[sender] = content
        elif kind == _FAILED and not self._shared.broken:
            self._shared.break_down(content)
        elif kind == PROBE:
            self._watch.on_probe(cell, [Wait(*wait) for wait in content])
        elif kind == DEADLOCK:
            self._watch.on_deadlock(cell, [Wait(*wait) for wait in content])

    def _withdraw(self, call: Call, kind: type[BaseException], reason: str) -> None:
        self._send_about(call, _WITHDRAW, (kind.__name__, reason), None)

    def post(self, call: Call) -> None:
        cell, cargoes = self.cell, None
        description = (call.signature, call.where, call.offer, call.options.check)
        call.words = encode((_CALL, call.channel, description))
        if not call.announced:
            cargoes = self.announce(call, call.cargo)
        call.cell, call.number = cell.number, cell.counts[call.channel] - 1
        if cargoes:
            call.committed, call.cargo, call.matched = True, cargoes, perf_counter()
        else:
            call.meeting = cell.meetings.setdefault((call.channel, call.number), Meeting(cell))

    def announce(
        self, call: Call, cargo: bytes | None, and_vote: bool = False
    ) -> dict[int, Any] | None:
        """Send the call's words under the channel's next number.

        Mostly the very next messages are the same words from all peers. With a cargo that is the
        whole agreement; `and_vote` goes through the second round in the same way. If anything
        else happens, what has been heard goes to the call's `Meeting`, and this returns None.
        """
        cell, channel, mailbox = self.cell, call.channel, self.mailbox
        number = cell.counts.get(channel, 0)
        mine = (call.words, cell.number, number, self._rank, cargo)
        if call.checked:  # first, so that the message travels while the books are kept
            mailbox.send(mine, call.peers)
        cell.counts[channel], cell.last_call = number + 1, call
        if cargo is None and not and_vote:
            return None
        heard: list[_Message] = [mine]
        has_voted = False
        is_first = (channel, number) not in cell.meetings
        if is_first and call.blocking and self._all_say(mine, call, heard):
            if has_voted := and_vote:
                mine = (encode((_VOTE, channel, _BLOCKING)), *mine[1:])
                mailbox.send(mine, call.peers)
            if not and_vote or self._all_say(mine, call, heard):
                return dict(map(_SENDER_AND_CARGO, heard))
        meeting = cell.meetings.setdefault((channel, number), Meeting(cell))
        if has_voted:
            meeting.voted, meeting.terms = True, (_BLOCKING,)
        if has_voted or cargo is not None:
            meeting.cargo[self._rank] = cargo
        for message in heard[1:]:
            self._take(*message)
        return None

    def _all_say(self, mine: _Message, call: Call, heard: list[_Message]) -> bool:
        for _ in call.peers:
            if (message := self.mailbox.receive(self._patience)) is None:
                return False
            heard.append(message)
            if message[:3] != mine[:3] or type(message[4]) is not type(mine[4]):
                return False
        if self.mailbox.unsent:  # a peer may still need this rank's words
            progress.wake()
        return True

    def meet(self, call: Call) -> Steps[None]:
        meeting: Meeting = call.meeting
        theirs, expected = meeting.calls, len(call.peers)
        while len(theirs) < expected:
            if not self.poll(self._tries if call.blocking else 1):
                self.check(call)
                yield WAITING
        for description in theirs.values():
            if description[0] != call.signature:
                mine = (call.signature, call.where, call.offer, call.options.check)
                require_survivable(call, {**theirs, self._rank: mine})
                break
        if call.give_up or meeting.withdrawn or self._shared.broken:
            self.check(call)
        if call.offer is not None:
            call.offers = {self._rank: call.offer} | {rank: d[2] for rank, d in theirs.items()}
        call.matched = perf_counter()
        if len(meeting.cargo) > expected and not meeting.terms:  # all have voted at once
            call.committed, call.cargo = True, meeting.cargo

    def vote(self, call: Call) -> Steps[None]:
        meeting: Meeting = call.meeting
        if self._rank not in meeting.cargo:
            terms = (call.may_block and progress.outstanding == 1, call.delay, call.turn)
            self._send_about(call, _VOTE, terms, call.cargo)
            meeting.terms += (terms,)
        meeting.voted, meeting.cargo[self._rank] = True, call.cargo
        while len(meeting.cargo) <= len(call.peers):
            if meeting.withdrawn is not None:
                raise wording.failure(call, *meeting.withdrawn)
            if not self.poll(self._tries if call.blocking else 1):
                yield WAITING
        may_block, delays, turns = zip(_BLOCKING, *meeting.terms, strict=True)
        call.committed, call.may_block = True, all(may_block)
        call.delay, call.turn = max(delays), max(turns)
        if call.cargo is not None:
            call.cargo = meeting.cargo

    def check(self, call: Call) -> None:
        meeting: Meeting = call.meeting
        cell = meeting.cell
        if meeting.voted:
            return
        if call.give_up is not None:
            raise call.give_up
        if meeting.deadlock is not None:
            raise DeadlockError(meeting.deadlock)
        if meeting.withdrawn is not None:
            raise wording.failure(call, *meeting.withdrawn)
        if self._shared.broken:
            call.group.require_usable(call)
        if not cell.ranks.issuperset(call.peers):
            absent = name_ranks(set(call.peers) - cell.ranks)
            raise wording.failure(call, PeerError, f"--targets leaves {absent} out of this cell")
        for rank, reason in cell.ended.items():
            if rank in call.peers and rank not in meeting.calls:
                raise wording.failure(call, PeerError, reason)
        timeout = call.options.timeout
        if timeout is not None and perf_counter() - call.started > timeout and missing(call):
            late = name_ranks(missing(call))
            reason = f"rank {self._rank} gave up waiting for {late} after {timeout:g} s"
            raise wording.failure(call, CollectiveTimeout, reason)

    def finish(self, call: Call, error: BaseException | None) -> None:
        if self.mailbox.unsent:  # a peer may still need this rank's vote
            progress.wake()
        if (meeting := call.meeting) is None:
            return
        del meeting.cell.meetings[call.channel, call.number]
        meeting.cargo.clear()  # a handle keeps its call
        if error is None or meeting.voted:
            return
        if isinstance(error, DeadlockError | MismatchError):
            self._withdraw(call, type(error), str(error))
        else:
            kind = CollectiveTimeout if isinstance(error, CollectiveTimeout) else PeerError
            self._withdraw(call, kind, wording.why_leaving(self._rank, error))

    def sender_waiting(self, group: Any, tag: int) -> int | None:
        cell, suffix = self.cell, (self._rank, tag) if tag else (self._rank,)
        with progress.lock:
            for sender in group.peers:
                channel = (*group.channel, sender, *suffix)
                meeting = cell.meetings.get((channel, cell.counts.get(channel, 0)))
                if meeting is not None and meeting.calls:
                    return sender
            if all(rank in cell.ended or rank not in cell.ranks for rank in group.peers):
                reasons = [cell.ended[rank] for rank in group.peers if rank in cell.ended]
                raise PeerError("\n  ".join(["no rank is left to send the message", *reasons]))
        return None

    def stalled(self, calls: Sequence[Call]) -> None:
        self._watch.stalled(calls)
