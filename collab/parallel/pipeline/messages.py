"""The messages of one pipeline step: activations one way, and their gradients the other."""

from collections import deque
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from collab.communication import Communicator, Handle
from collab.communication.call.progress import give_up, progress
from collab.parallel.pipeline.actions import Action, Rows, extent, neighbour


class Routes:
    """Where one rank's results go, and where its inputs come from. None at the model's ends."""

    def __init__(self, rows: Rows, rank: int) -> None:
        sizes = len(rows), extent(rows)[1]
        self.target = {action: neighbour(rank, action, *sizes, 1) for action in rows[rank]}
        self.source = {action: neighbour(rank, action, *sizes, -1) for action in rows[rank]}
        # Messages arrive in the order of the sender's actions, which need not be the receiver's.
        wanted = {source: action for action, source in self.source.items() if source}
        self.arrivals = {
            peer: [wanted[peer, theirs] for theirs in rows[peer] if (peer, theirs) in wanted]
            for peer in {peer for peer, _ in wanted}
        }


class Messages:
    """Sends never block, so two neighbours may send to each other at the same time.

    A message tells its own shape, and has a note of which of the stage's outputs need a gradient.
    """

    def __init__(self, comm: Communicator, routes: Routes) -> None:
        self._comm, self._routes = comm, routes
        self._coming = {peer: deque(actions) for peer, actions in routes.arrivals.items()}
        self._arrived: dict[Action, list[Tensor]] = {}
        self._gradients: dict[Action, int] = {}  # how many each B will receive
        self._sending: list[Handle] = []

    def send(self, action: Action, tensors: Sequence[Tensor]) -> None:
        """Start sending the result of `action` to the stage that needs it."""
        if not (target := self._routes.target[action]):
            return
        peer, theirs = target
        if peer == self._comm.rank:
            self._arrived[theirs] = [x.detach().requires_grad_(x.requires_grad) for x in tensors]
            return
        wanting = [x.requires_grad for x in tensors]
        if action.kind == "F":
            self._gradients[action.to("B")] = sum(wanting)
        for x in tensors:
            self._sending.append(self._comm._send_with(x.detach(), peer, wanting))

    def receive(self, action: Action) -> list[Tensor] | None:
        """Wait for the input of `action`. None if no other stage gives it."""
        if not (source := self._routes.source[action]):
            return None
        while action not in self._arrived:
            first = self._coming[source[0]].popleft()
            self._arrived[first] = self._next_from(source[0], first)
        return self._arrived.pop(action)

    def _next_from(self, peer: int, action: Action) -> list[Tensor]:
        if action.kind == "B":
            return [self._comm._recv_any(peer)[0] for _ in range(self._gradients.pop(action))]
        first, wanting = self._comm._recv_any(peer)
        tensors = [first, *(self._comm._recv_any(peer)[0] for _ in wanting[1:])]
        return [x.requires_grad_(wants) for x, wants in zip(tensors, wanting, strict=True)]

    def from_last_rank(self, x: Tensor | None) -> Tensor:
        """The last rank's scalar `x` on every rank."""
        comm = self._comm
        own = None if x is None else (str(x.dtype).removeprefix("torch."), x.is_cpu)
        dtype, on_cpu = comm._barrier_with(own, "the end of a pipeline's step")[-1]
        if x is None:
            x = torch.empty(
                (), dtype=getattr(torch, dtype), device="cpu" if on_cpu else comm.device
            )
        return comm._unrecorded.broadcast(x, comm.size - 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """Wait for the sends, or after an error withdraw them, so that none is left under way."""
        try:
            while self._sending and error is None:
                self._sending.pop().wait()
        except BaseException as failure:
            self._withdraw(failure)
            raise
        if error is not None:
            self._withdraw(error)

    def _withdraw(self, error: BaseException) -> None:
        tasks = [task for handle in self._sending for task in handle._tasks]
        give_up(tasks, error)
        progress.wait(tasks)
        for handle in self._sending:
            progress.unclaimed.pop(handle, None)
