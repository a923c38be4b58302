"""Agreement over torch.distributed: calls are compared, but a missing rank is not noticed."""

import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from collab.communication.calls import WAITING, Call, Channel, Steps
from collab.communication.checks import wording
from collab.communication.progress import progress
from collab.communication.transports.torch import GlooTransport
from collab.errors import CollectiveTimeout

_USUAL_LENGTH = 512
_FORWARD_TAG, _BACKWARD_TAG = 1, 2


class TorchMatcher:
    """One per group. `on_abandon` keeps the buffers of an exchange that was given up."""

    def __init__(
        self,
        transport: GlooTransport,
        members: tuple[int, ...],
        on_abandon: Callable[[object], None],
    ) -> None:
        self._transport = transport
        self._members = members
        self._rank = members[transport.rank]
        self._on_abandon = on_abandon
        self._counts: Counter[Channel] = Counter()

    def post(self, call: Call) -> None:
        call.number = self._counts[call.channel]
        self._counts[call.channel] += 1

    def agree(self, call: Call, prepare: Callable[[], float] | None) -> Steps[None]:
        paced = call.options.pacer is not None
        calls = yield from self._exchange(call, (call.signature, call.where, call.offer, paced))
        if any(theirs[0] != call.signature for theirs in calls.values()):
            raise wording.mismatch(call, {rank: theirs[:2] for rank, theirs in calls.items()})
        call.matched = perf_counter()
        call.offers = {rank: theirs[2] for rank, theirs in calls.items()}
        delay = prepare() if prepare else 0.0
        if any(theirs[3] for theirs in calls.values()):
            delays = yield from self._exchange(call, delay)
            call.arrival = call.matched + max(delays.values())
        # A peer can time out after its description has gone, so timeouts apply to the data too.
        call.committed = call.options.timeout is None
        call.may_block = call.committed and call.blocking and progress.outstanding == 1

    def _exchange(self, call: Call, content: Any) -> Steps[dict[int, Any]]:
        data = pickle.dumps(content)
        data = len(data).to_bytes(8, "little") + data
        length = _USUAL_LENGTH
        while True:
            mine = np.frombuffer(bytearray(data[:length].ljust(length)), np.uint8)
            rows = yield from self._swap(call, mine)
            needed = 8 + max(int.from_bytes(row[:8].tobytes(), "little") for row in rows.values())
            if needed <= length:
                return {rank: pickle.loads(row[8:].tobytes()) for rank, row in rows.items()}
            length = needed

    def _swap(self, call: Call, mine: Any) -> Steps[dict[int, Any]]:
        transport = self._transport
        if len(call.channel) == 1:
            received = np.empty((len(self._members), mine.size), np.uint8)
            requests = [transport.allgather(mine, received.reshape(-1), False)]
            rows = dict(zip(self._members, received, strict=True))
        elif call.peers:
            peer = self._members.index(call.peers[0])
            tags = (_FORWARD_TAG, _BACKWARD_TAG)[:: 1 if call.name == "send" else -1]
            rows = {self._rank: mine, call.peers[0]: np.empty_like(mine)}
            requests = [
                transport.send(mine, peer, False, tags[0]),
                transport.recv(rows[call.peers[0]], peer, False, tags[1]),
            ]
        else:
            return {self._rank: mine}
        for request in requests:
            while request is not None and not request.Test():
                call.meeting = (requests, rows)
                self.check(call)
                yield WAITING
        return rows

    def check(self, call: Call) -> None:
        error, timeout = call.give_up, call.options.timeout
        if error is None and timeout is not None and perf_counter() - call.started > timeout:
            error = CollectiveTimeout(
                f"gave up after {timeout:g} s in {call.describe()} at {call.where}"
            )
        if error is not None:
            self._on_abandon(call.meeting)
            raise error

    def finish(self, call: Call, error: BaseException | None) -> None:
        """There is no channel on which to tell the peers."""

    def stalled(self, calls: Sequence[Call]) -> None:
        """There is no channel on which to ask the peers."""
