"""Agreement over torch.distributed: calls are compared, but a missing rank is not noticed."""

import pickle
from collections import Counter
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from collab.communication.backends.torch import BACKWARD_TAG, FORWARD_TAG
from collab.communication.call.calls import WAITING, Call, Channel, Steps
from collab.communication.call.progress import progress
from collab.communication.checks.compare import require_survivable
from collab.errors import CollectiveTimeout

_USUAL_LENGTH = 512


class TorchMatcher:
    """One for each group."""

    def __init__(self) -> None:
        self._counts: Counter[Channel] = Counter()

    def post(self, call: Call) -> None:
        call.cell, call.number, call.matched = 0, self._counts[call.channel], 0.0
        self._counts[call.channel] += 1

    def announce(self, call: Call, cargo: bytes | None, and_vote: bool = False) -> Any:
        """Descriptions are exchanged in `meet`, and carry no cargo."""

    def meet(self, call: Call) -> Steps[None]:
        options = call.options
        mine = (call.signature, call.where, call.offer, options.check)
        # A round over Gloo is dear, so there is a vote only if a rank has reason to ask for one.
        wants_vote = options.pacer is not None or options.timeout is not None
        heard = yield from self._exchange(call, (mine, wants_vote))
        descriptions = {rank: description for rank, (description, _) in heard.items()}
        if any(description[0] != call.signature for description in descriptions.values()):
            require_survivable(call, descriptions)
        call.offers = {rank: description[2] for rank, description in descriptions.items()}
        call.meeting, call.matched = any(wants for _, wants in heard.values()), perf_counter()

    def vote(self, call: Call) -> Steps[None]:
        may_block, call.may_block = call.may_block, False
        if call.meeting:
            call.delay = max((yield from self._exchange(call, call.delay)).values())
        call.committed, call.may_block = True, may_block and progress.outstanding == 1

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
        group, rows, request = call.group, {call.group.shared.rank: mine}, None
        if len(call.channel) == 1:
            received = np.empty((group.size, mine.size), np.uint8)
            request = group.host.allgather(mine, received.reshape(-1), call)
            rows = dict(zip(group.members, received, strict=True))
        requests = [request]
        if len(call.channel) > 1 and call.peers:
            out, back = (FORWARD_TAG, BACKWARD_TAG)[:: 1 if call.name == "send" else -1]
            theirs = rows[call.peers[0]] = np.empty_like(mine)
            requests = [
                group.host.exchange({call.root: mine}, {}, call, out),
                group.host.exchange({}, {call.root: theirs}, call, back),
            ]
        call.scratch, kept = (requests, rows), call.scratch
        for request in requests:
            while request is not None and not request.Test():
                self.check(call)
                yield WAITING
        call.scratch = kept
        return rows

    def check(self, call: Call) -> None:
        error, timeout = call.give_up, call.options.timeout
        # The vote gets a time of its own: it fails only where a peer has given up before it.
        if not error and timeout and perf_counter() - (call.matched or call.started) > timeout:
            error = CollectiveTimeout(
                f"gave up after {timeout:g} s in {call.describe()} at {call.where}"
            )
        if error is not None:
            call.group.abandon(call.scratch, error)
            raise error

    def finish(self, call: Call, error: BaseException | None) -> None:
        """There is no channel on which to tell the peers."""

    def tell_of_failure(self, reason: str) -> None:
        """There is no channel on which to tell the peers."""

    def sender_waiting(self, group: Any, tag: int) -> int | None:
        raise NotImplementedError("over torch.distributed, a receive must name its sender")

    def stalled(self, calls: Sequence[Call]) -> None:
        """There is no channel on which to ask the peers."""
