"""The few ranks that a dry run follows: a thread for each, of which one runs at a time."""

import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from collab.communication import source_lines

MOST_FOLLOWED = 64


class FollowMore(BaseException):
    """The run must start afresh with these ranks. No `except` of the user's may catch this."""

    def __init__(self, ranks: set[int]) -> None:
        self.ranks = ranks


class _Stop(BaseException):
    """Another rank has failed."""


class Turns:
    """A rank runs until it needs values that another has yet to post."""

    def __init__(self, followed: set[int]) -> None:
        self.followed = followed
        self._posted: dict[Hashable, Any] = {}
        self._needs: dict[int, tuple[Hashable, str]] = {}  # what each rank waits for, and where
        self._running = set(followed)
        self._errors: list[BaseException] = []
        self._turn = threading.Condition()

    def follow(self, ranks: Iterable[int]) -> None:
        """These ranks may do something else than the others."""
        if len(wanted := self.followed.union(ranks)) > MOST_FOLLOWED:
            raise ValueError(
                f"messages link {len(wanted)} ranks, and a dry run follows at most "
                f"{MOST_FOLLOWED}. With collectives or sendrecv, one rank can stand for many"
            )
        if wanted != self.followed:
            raise FollowMore(wanted)

    def post(self, key: Hashable, value: Any) -> None:
        self._posted[key] = value

    def take(self, key: Hashable, rank: int, sender: int) -> Any:
        if key not in self._posted:
            self._needs[rank] = key, f"rank {rank} for rank {sender}, at {source_lines.where()}"
            self._pass_on()
            self._turn.wait_for(lambda: key in self._posted or self._errors)
            del self._needs[rank]
        if self._errors:
            raise _Stop
        return self._posted[key]

    def run(self, program: Callable[[int], None]) -> None:
        """Rank 0 runs on this thread. The first error of any rank is raised."""
        others = [
            threading.Thread(target=self._run_one, args=(program, rank), daemon=True)
            for rank in sorted(self.followed - {0})
        ]
        with self._turn:
            for thread in others:
                thread.start()
            self._run_one(program, 0)
        for thread in others:
            thread.join()
        if self._errors:
            raise self._errors[0]

    def _run_one(self, program: Callable[[int], None], rank: int) -> None:
        with self._turn:
            try:
                if not self._errors:
                    program(rank)
            except BaseException as error:
                if len(self.followed) > 1:
                    error.add_note(f"That was rank {rank} of the dry run.")
                self._errors.append(error)
            self._running.remove(rank)
            self._pass_on()

    def _pass_on(self) -> None:
        stuck = {
            rank: words for rank, (key, words) in self._needs.items() if key not in self._posted
        }
        if stuck and stuck.keys() == self._running:
            waits = "\n  ".join(stuck[rank] for rank in sorted(stuck))
            self._errors.append(ValueError(f"the ranks would wait for ever:\n  {waits}"))
        self._turn.notify_all()
