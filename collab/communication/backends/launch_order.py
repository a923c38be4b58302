"""One order for NCCL's kernels, which all ranks keep.

An NCCL kernel spins until its peers' run. A communicator runs its kernels one after the other,
and so may two streams. If two ranks launched two calls in opposite orders, both would hang.

So each rank proposes a turn with its vote, later than any that it knows of, and the latest
proposal wins. A rank launches a call once no other can still come before it. This is Skeen's
algorithm for totally ordered multicast.
"""

from collab.communication.call.calls import Call


class LaunchOrder:
    def __init__(self) -> None:
        self._launched = 0
        self._waiting: set[Call] = set()  # voted on, and not yet launched

    def __contains__(self, call: Call) -> bool:
        return call in self._waiting

    def join(self, call: Call) -> None:
        call.turn = 1 + max([self._launched, *(other.turn for other in self._waiting)])
        self._waiting.add(call)

    def are_next(self, *calls: Call) -> bool:
        """Until its vote is over a call has this rank's proposal, which can only grow."""
        queue = sorted(self._waiting, key=lambda call: (call.turn, call.channel))
        return queue[: len(calls)] == list(calls)

    def leave(self, call: Call) -> None:
        self._launched = max(self._launched, call.turn)
        self._waiting.discard(call)
