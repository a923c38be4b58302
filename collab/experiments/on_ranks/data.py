"""Sharing a workload's data among the ranks: arrays, a Dataset, or a loader of the user's."""

import inspect
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, StackDataset

from collab.communication import Communicator
from collab.experiments.on_ranks import batches
from collab.experiments.on_ranks.together import allgather_json
from collab.experiments.workloads import Workload, as_tensors, is_pair, shard_of

_EVALUATION_BATCH = 512
_EVALUATION_ROWS = 1024  # of a Dataset or a loader, which may be larger than memory, or endless


class Data:
    """One rank's view of `workload.data` or `workload.held_out`, whichever `name` says."""

    example: Any  # a batch of any size
    rows: int  # in a training batch

    def __init__(self, comm: Communicator, workload: Workload, name: str) -> None:
        self.comm, self.workload, self.name = comm, workload, name
        self.source = getattr(workload, name)
        self._use = "training" if name == "data" else "validation"
        self.notes: list[str] = []  # for the result's footnote
        self.doubts: list[str] = []  # and these are warned of too

    def batches(self, seed: int) -> Iterator[Any]:
        """This rank's training batches, without end. The seed alone decides them."""
        raise NotImplementedError

    def to_evaluate(self) -> list[Any]:
        """This rank's share of the batches whose loss is reported. All ranks call this."""
        raise NotImplementedError

    def _note_sample(self, rows: int) -> None:
        self.notes.append(f"The {self._use} loss is that of a fixed sample of {rows:,} rows.")


class Arrays(Data):
    """Rank r draws its batches from the r-th of equal runs of rows."""

    def __init__(self, comm: Communicator, workload: Workload, name: str) -> None:
        super().__init__(comm, workload, name)
        if name == "data":
            self.example = self._shard = shard_of(self.source, comm)
            self.rows = workload.batch_size or len(self._shard[0])

    def batches(self, seed: int) -> Iterator[Any]:
        generator = np.random.default_rng([seed, self.comm.rank])
        generator.integers(2**62)  # the first draw is the seed of dropout
        inputs, targets = self._shard
        while size := self.workload.batch_size:
            rows = torch.from_numpy(generator.integers(len(inputs), size=size))
            yield inputs[rows], targets[rows]
        while True:
            yield inputs, targets

    def to_evaluate(self) -> list[Any]:
        # Interleaved and not the rank's own shard, which a replica that has drifted would favour.
        total, comm = len(self.source[0]), self.comm
        stride = math.ceil(total / (self.workload.evaluation_rows or total))
        mine = slice(comm.rank * stride, None, comm.size * stride)
        inputs, targets = as_tensors(self.source, mine, comm.device)
        parts = zip(inputs.split(_EVALUATION_BATCH), targets.split(_EVALUATION_BATCH), strict=True)
        return list(parts) if len(inputs) else []


class Indexed(Data):
    """A Dataset. All ranks shuffle it alike, and each takes its part of every global batch.

    One epoch runs on into the next, so no row is dropped or padded, whatever the length.
    """

    def __init__(self, comm: Communicator, workload: Workload, name: str) -> None:
        super().__init__(comm, workload, name)
        if isinstance(self.source, Mapping):
            self.source = StackDataset(**self.source)
        self.rows = _batch_size(workload)
        if name == "data" and len(self.source) < comm.size:
            raise ValueError(f"{len(self.source)} rows cannot be shared among {comm.size} ranks")
        self.example = self._batch(range(min(2, len(self.source))), 0)

    def _batch(self, indices: Iterable[int], *seed: int) -> Any:
        with _seeded(*seed, self.comm.rank):
            rows = [self.source[int(index)] for index in indices]
            return (self.workload.collate or batches.collate)(rows)

    def batches(self, seed: int) -> Iterator[Any]:
        generator = np.random.default_rng(seed)
        order = (index for _ in count() for index in generator.permutation(len(self.source)))
        mine = islice(order, self.comm.rank, None, self.comm.size)
        return (self._batch(islice(mine, self.rows), seed, step) for step in count())

    def to_evaluate(self) -> list[Any]:
        total, chosen = len(self.source), np.arange(len(self.source))
        if (most := self.workload.evaluation_rows or _EVALUATION_ROWS) < total:
            chosen = np.sort(np.random.default_rng(0).choice(total, most, replace=False))
            self._note_sample(most)
        mine = chosen[self.comm.rank :: self.comm.size]
        return [self._batch(mine[at : at + self.rows], at) for at in range(0, len(mine), self.rows)]


class Loaded(Data):
    """A DataLoader, an IterableDataset, or a function that makes either.

    If all ranks get the same batches from it, they take them in turn.
    """

    def __init__(self, comm: Communicator, workload: Workload, name: str) -> None:
        super().__init__(comm, workload, name)
        first, again = (list(islice(self._one_epoch(), max(comm.size, 4))) for _ in range(2))
        marks = [[batches.checksum(batch) for batch in tried] for tried in (first, again)]
        everyone = allgather_json(comm, marks)
        kinds = {tuple(marks[0]) for marks in everyone}
        self._in_turn = len(kinds) == 1 < comm.size
        if not any(kinds):
            raise ValueError(f"the loader of {name} gave no batch")
        if 1 < len(kinds - {()}) < sum(bool(marks[0]) for marks in everyone):
            raise ValueError(
                f"the loader of {name} gives some ranks the same batches, and others not. Share "
                "its rows by comm.rank and comm.size, or leave the sharing to collab"
            )
        if name == "data" and (() in kinds or (self._in_turn and len(first) < comm.size)):
            raise ValueError(f"the loader of data has too few batches for {comm.size} ranks")
        if self._in_turn:
            blind = f"The {self._use} loader ignores the rank"
            self.notes.append(f"{blind}, so its batches are dealt out in turn.")
        if name == "data":
            self.example, self.rows = first[0], batches.rows_in(first[0])
        if any(first != again for first, again in everyone):
            self.doubts.append(
                f"The loader of {name} gives other batches each time, so a seed does not give all "
                "methods the same ones, and ranks may share rows. Make its generator anew, with a "
                "seed, in a function that returns the loader."
            )

    def _make(self) -> Any:
        loader = self.source
        if not isinstance(loader, Iterable):
            loader = loader(self.comm) if _takes_comm(loader) else loader()
        if isinstance(loader, IterableDataset):
            collate = self.workload.collate or batches.collate
            return DataLoader(loader, _batch_size(self.workload), collate_fn=collate)
        if isinstance(loader, torch.utils.data.Dataset) or not isinstance(loader, Iterable):
            raise TypeError(f"the function for {self.name} gave {loader!r:.60}, not a DataLoader")
        return loader

    def _epochs(self, seed: int) -> Iterator[Iterator[Any]]:
        with _seeded(seed):
            loader = self._make()
        for epoch in count():
            # A DistributedSampler repeats its order unless it is told the epoch.
            outer = getattr(loader, "batch_sampler", None)
            for sampler in (
                getattr(loader, "sampler", None),
                outer,
                getattr(outer, "sampler", None),
            ):
                if set_epoch := getattr(sampler, "set_epoch", None):
                    set_epoch(epoch + (seed << 20))
            yield _seeded_batches(loader, seed, epoch)
            if isinstance(loader, Iterator):  # it is used up
                with _seeded(seed, epoch + 1):
                    loader = self._make()

    def _one_epoch(self) -> Iterator[Any]:
        return next(self._epochs(seed=0))

    def _mine(self, stream: Iterator[Any]) -> Iterator[Any]:
        return islice(stream, self.comm.rank, None, self.comm.size) if self._in_turn else stream

    def batches(self, seed: int) -> Iterator[Any]:
        def endless() -> Iterator[Any]:
            for number, epoch in enumerate(self._epochs(seed)):
                if (first := next(epoch, None)) is None:
                    raise ValueError(f"the loader of data gave no batch in epoch {number + 1}")
                yield first
                yield from epoch

        mine = self._mine(endless())
        return chain([next(mine)], mine)  # the loader is made now, before any clock starts

    def to_evaluate(self) -> list[Any]:
        most = (self.workload.evaluation_rows or _EVALUATION_ROWS) / self.comm.size
        kept, rows, more = [], 0, False
        for batch in self._mine(self._one_epoch()):
            if more := rows >= most:
                break
            kept.append(batch)
            rows += batches.rows_in(batch)
        all_rows, any_more = self.comm.allreduce(np.array([rows, more])).tolist()
        if any_more:
            self._note_sample(all_rows)
        return kept


def share(comm: Communicator, workload: Workload, name: str) -> Data:
    """All ranks call this."""
    source = getattr(workload, name)
    if is_pair(source):
        return Arrays(comm, workload, name)
    has_rows = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if has_rows and not isinstance(source, IterableDataset):
        return Indexed(comm, workload, name)
    return Loaded(comm, workload, name)


def _batch_size(workload: Workload) -> int:
    if workload.batch_size is None:
        raise ValueError("a Dataset needs a batch_size; None is only for a pair of arrays")
    return workload.batch_size


def _takes_comm(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(each.default is each.empty and not str(each).startswith("*") for each in parameters)


def _seeded_batches(loader: Iterable[Any], seed: int, epoch: int) -> Iterator[Any]:
    with _seeded(seed, epoch):
        iterator = iter(loader)
    for index in count(1):
        with _seeded(seed, epoch, index):
            batch = next(iterator, None)
        if batch is None:
            return
        yield batch


@contextmanager
def _seeded(*key: int) -> Iterator[None]:
    """Shuffles and augmentations draw on the global generators, and must not share dropout's."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
