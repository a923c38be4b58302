"""The sharded parameters of one model, and the collectives that are under way for them."""

import contextlib
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from collab.communication import Communicator
from collab.torch_private import version
from collab.training.replicas import marks_agree
from collab.training.zero import writes
from collab.training.zero.parameter import STALE, WRITTEN, ShardedParameter
from collab.training.zero.precision import Precision

Entries = Sequence[ShardedParameter]
BATCH_BYTES = 2**18  # below this, a call of its own costs a tensor more than a copy does
_MOST_GATHERING = 2  # ahead of the one awaited, since each may hold a copy of its shard


class _Transfer(NamedTuple):
    entries: Entries
    handle: Any
    widths: list[int]  # of each entry's part of a row

    def parts(self) -> Iterable[tuple[ShardedParameter, Tensor]]:
        """Waits for it to end."""
        return zip(self.entries, self.handle.wait().split(self.widths, dim=-1), strict=True)


class Agreement(NamedTuple):
    any_flag: bool
    same_mark: bool


class Registry:
    """Gathers, releases and reduces parameters. All ranks make the same calls in the same order.

    Nothing here decides when: that is up to hooks, or to the nodes of a graph.
    """

    def __init__(
        self,
        named: Iterable[tuple[str, nn.Parameter]],
        comm: Communicator,
        resident: bool,
        via: Any = None,
        precisions: Mapping[Tensor, Precision] | None = None,
    ) -> None:
        self.comm, self.resident, self._precisions = comm, resident, precisions or {}
        self.via = via or comm  # whatever has the `allgather` that parameters travel by
        self.entries: list[ShardedParameter] = []
        self.most_reducing = 2  # each holds full gradients, so more of them cost memory
        # A graph says when each view is used, so its releases may empty the views too.
        self.frees_views = True
        self.is_exact = False
        self._by_id: dict[int, ShardedParameter] = {}
        self._gathering: dict[ShardedParameter, _Transfer] = {}
        self._reducing: deque[_Transfer] = deque()
        self._reduced: dict[ShardedParameter, Tensor] = {}
        self._versions: dict[ShardedParameter, int] = {}
        self._awaiting_step: set[ShardedParameter] = set()
        for name, param in named:
            self.add(name, param)

    def add(self, name: str, param: nn.Parameter) -> ShardedParameter:
        precision = self._precisions.get(param, Precision())
        entry = ShardedParameter(name, param, self.comm, self.resident, precision)
        self.entries.append(entry)
        self._by_id[id(param)] = self._by_id[id(entry.shard)] = entry
        self._versions[entry] = version(entry.shard)
        self.release(entry)
        return entry

    def find(self, tensor: Tensor) -> ShardedParameter | None:
        """The entry of a parameter or of a shard."""
        return self._by_id.get(id(tensor))

    def start_gather(self, entries: Entries) -> None:
        """Begin one allgather, for each dtype, of those that are neither here nor on their way."""
        missing = [e for e in entries if not e.gathered and e not in self._gathering]
        for alike in _by_kind(missing):
            with self.comm.uninterrupted(), torch.inference_mode(False):
                parts = [entry.to_send() for entry in alike]
                shards, widths = _join(parts)
                out = alike[0].allocate() if _lands_in_place(alike) else None
                handle = self.via.allgather(shards, out=out, async_op=True, signature=_names(alike))
                self._gathering |= dict.fromkeys(alike, _Transfer(alike, handle, widths))

    def wait(self, entry: ShardedParameter) -> Tensor:
        """The full parameter, ready for use. If no gather was started, this starts it."""
        self.start_gather([entry])
        if transfer := self._gathering.get(entry):
            parts = transfer.parts()
            with self.comm.uninterrupted():
                for each, columns in parts:
                    if not _lands_in_place(transfer.entries):
                        each.allocate().copy_(each.received(columns))
                    each.gathered = True
                    del self._gathering[each]
        entry.show()
        return entry.param

    def gather(self, entries: Entries) -> None:
        """Start and wait: large parameters one by one, and small ones together."""
        turns = list(batches([entry for entry in entries if not entry.gathered]))
        for turn, batch in enumerate(turns):
            self.start_gather(batch)
            if turn >= _MOST_GATHERING:
                self.wait(turns[turn - _MOST_GATHERING][0])
        for entry in entries:
            self.wait(entry)

    def release(self, entry: ShardedParameter) -> None:
        """Free the full parameter, unless it is one to `keep`."""
        if entry in self._gathering:
            self.wait(entry)  # the transfer is writing to that memory
        if not entry.keep:
            entry.free(self.frees_views)

    def start_reduce(self, entries: Entries, gradients: Sequence[Tensor]) -> None:
        """Begin one reduce-scatter, for each dtype, that averages these full gradients."""
        given = dict(zip(entries, gradients, strict=True))
        for alike in _by_kind(entries):
            while len(self._reducing) >= self.most_reducing:
                self._take_reduced()
            rows = [entry.as_rows(given[entry]) for entry in alike]
            call = partial(self.comm.reduce_scatter, op="mean")
            if quantiser := alike[0].precision.scatter:
                # Codes with unlike scales cannot be summed, so each goes to its owner as it is.
                rows, call = list(map(quantiser.encode, rows)), partial(self.comm.alltoall)
            with self.comm.uninterrupted():
                joined, widths = _join(rows)
                handle = call(joined, async_op=True, signature=_names(alike))
                self._reducing.append(_Transfer(alike, handle, widths))

    def _take_reduced(self) -> None:
        for entry, piece in self._reducing[0].parts():
            if quantiser := entry.precision.scatter:
                piece = quantiser.decode(piece, entry.length).mean(dim=0)
            piece = piece.to(entry.shard.dtype)
            earlier = self._reduced.get(entry)
            self._reduced[entry] = piece if earlier is None else earlier.add_(piece)
        self._reducing.popleft()

    def finish_reduce(self, unused: Collection[ShardedParameter] = ()) -> None:
        """Wait for all reductions, and only then add them to the shards' `grad`."""
        while self._reducing:
            self._take_reduced()
        with self.comm.uninterrupted():
            reduced, self._reduced = self._reduced, {}
            for entry, piece in reduced.items():
                if entry not in unused:
                    shard = entry.shard
                    shard.grad = piece if shard.grad is None else shard.grad.add_(piece)
                    self._awaiting_step.add(entry)

    def drain(self) -> None:
        """Wait for everything that is under way. Only `finish_reduce` changes `grad`."""
        for entry in list(self._gathering):
            self.wait(entry)
        while self._reducing:
            self._take_reduced()

    def abort(self) -> None:
        """After a fault: let what is under way end, and forget it. Shards keep their `grad`."""
        for transfer in [*self._gathering.values(), *self._reducing]:
            with contextlib.suppress(Exception, KeyboardInterrupt):
                transfer.handle.wait()
        self._gathering.clear()
        self._reducing.clear()
        self._reduced.clear()
        for entry in self.entries:
            self.release(entry)

    def refresh(
        self, signature: Hashable = None, flag: bool = False, mark: Hashable = None
    ) -> Agreement:
        """Before a forward pass: agree on which gathered copies are older than their shards.

        One small allreduce, which also puts the ranks back in step after a fault.
        """
        if self._gathering or self._reducing or self._reduced:
            self.abort()
        for entry in self.entries:
            entry.follow_shard()
        needs = [max(entry.need(), STALE * self._is_stale(entry)) for entry in self.entries]
        agreed = np.array([*needs, flag], np.uint8)
        call = partial(self.comm._control.allreduce, agreed, "max")
        alike = marks_agree(self.comm, call, signature, mark)
        clashes = self._meet(agreed)
        for entry in self.entries:
            if self.resident and entry.gathered:
                entry.show()
            entry.share_freezing()
            if self._versions[entry] != version(entry.shard) or entry.shard.grad is None:
                self._awaiting_step.discard(entry)
            self._versions[entry] = version(entry.shard)
        writes.report(clashes)
        return Agreement(bool(agreed[-1]), alike)

    def set_exact(self, exact: bool) -> None:
        """Between passes: whether gathers are to leave out the rounding that `precisions` ask."""
        self.is_exact = exact
        for entry in self.entries:
            entry.set_exact(exact)

    def watch(self, for_code: bool = False) -> None:
        """Watch what is gathered. `for_code` is for a stretch of code that `settle` will end."""
        for entry in self.entries:
            if entry.gathered:
                entry.watch()
                if for_code and entry.shares_memory:
                    entry.before = entry.piece.clone()

    def settle(self, signature: Hashable) -> None:
        """Bring the writes to full parameters into the shards. Without any, one small allreduce."""
        agreed = np.array([entry.need() for entry in self.entries], np.uint8)
        self.comm._control.allreduce(agreed, "max", signature=signature)
        clashes = self._meet(agreed)
        changed = [entry for entry, need in zip(self.entries, agreed, strict=True) if need]
        for entry in changed:
            entry.hide()
        self.gather(kept := [entry for entry in changed if entry.keep])
        for entry in kept:
            entry.watch()
        writes.report(clashes)

    def _meet(self, needs: np.ndarray) -> list[str]:
        """Returns the names of the parameters in which the ranks' writes clashed."""
        clashes = []
        with self.comm.uninterrupted():
            for entry, need in zip(self.entries, needs.tolist(), strict=False):
                if need == WRITTEN and writes.merge(self.comm, entry):
                    clashes.append(entry.name)
                if need:
                    entry.gathered = False
                    entry.unwatch()
                entry.before = None
        return clashes

    def _is_stale(self, entry: ShardedParameter) -> bool:
        # An update through `.data` leaves no trace, so one is assumed wherever there is a gradient.
        changed = self._versions[entry] != version(entry.shard) or entry in self._awaiting_step
        return changed or not entry.gathered

    def hide_unusable(self) -> None:
        """Between steps: guard the parameters that are released, or about to be out of date."""
        for entry in self.entries:
            if self._is_stale(entry):
                entry.keep_own_writes()
                entry.hide()

    def show_all(self) -> None:
        """Take the guards off, for a caller that itself gathers whatever it reads."""
        for entry in self.entries:
            entry.show()


def batches(entries: Entries) -> Iterator[Entries]:
    """Each large parameter alone, and small ones together until they make a large one."""
    small: list[ShardedParameter] = []
    waiting = 0
    for entry in entries:
        if entry.nbytes >= BATCH_BYTES:
            yield [entry]
            continue
        small.append(entry)
        waiting += entry.nbytes
        if waiting >= BATCH_BYTES:
            yield small
            small, waiting = [], 0
    if small:
        yield small


def _by_kind(entries: Entries) -> Iterable[Entries]:
    kinds: dict[Hashable, list[ShardedParameter]] = {}
    for entry in dict.fromkeys(entries):
        kinds.setdefault((entry.rows.dtype, entry.rows.device), []).append(entry)
    return kinds.values()


def _join(parts: list[Tensor]) -> tuple[Tensor, list[int]]:
    joined = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
    return joined, [part.shape[-1] for part in parts]


def _lands_in_place(entries: Entries) -> bool:
    return len(entries) == 1 and not entries[0].quantiser


def _names(entries: Entries) -> str:
    """For the checks, since two layers' parameters are often alike in all but name."""
    names = [entry.name for entry in entries]
    return ", ".join(names if len(names) <= 8 else [*names[:4], "...", *names[-4:]])
