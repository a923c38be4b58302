"""The two ways of taking a mean with any compressor, and the plain 1-bit one beside them."""

from abc import abstractmethod
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from collab.communication.dtypes import Array
from collab.compression.codec import Codec
from collab.compression.onebit.plain import OneBit, onebit_allreduce
from collab.compression.scheme import ArrayScheme, Job, State, generator


class Exchange(ArrayScheme):
    """The feedback around an exchange of compressed vectors.

    Classic feedback sends the input plus what was left out so far. EF21 sends the difference
    between the input and a running estimate of it, and returns the mean of those estimates.
    """

    def __init__(self, job: Job, compressor: Any, ef21: bool) -> None:
        super().__init__(job)
        self._compressor, self._ef21 = compressor, ef21

    @property
    @abstractmethod
    def chunks(self) -> list[slice]: ...

    @abstractmethod
    def exchange(
        self, messages: Array, state: State, rng: Any, signature: tuple
    ) -> tuple[Array, State]:
        """The mean of what all ranks' messages stand for, and this rank's state as a server."""

    @cached_property
    def codec(self) -> Codec:
        sizes = [chunk.stop - chunk.start for chunk in self.chunks]
        return Codec(self._compressor, sizes, self.job.xp)

    def step(
        self, x: Array, state: State, seed: tuple[int, ...], signature: tuple
    ) -> tuple[Array, State]:
        job, codec = self.job, self.codec
        with job.phase("encode"):
            rng = generator(job.xp, *seed, job.comm.rank)
            due = x - state.get("estimate", 0) if self._ef21 else x + state.get("worker_error", 0)
            messages = codec.encode([due[chunk] for chunk in self.chunks], rng)
            fresh: State = {}
            if job.keep_worker:
                sent = self.decode_chunks(messages)
                fresh["worker_error"] = due - sent
        mean, served = self.exchange(messages, state, rng, signature)
        if self._ef21:
            with job.phase("decode"):
                fresh["estimate"] = state.get("estimate", 0) + sent
                mean = fresh["mean_estimate"] = state.get("mean_estimate", 0) + mean
        return mean, fresh | served

    def decode_chunks(self, messages: Array) -> Array:
        pairs = zip(messages, self.chunks, strict=True)
        parts = [self.codec.decode(message, chunk.stop - chunk.start) for message, chunk in pairs]
        return parts[0] if len(parts) == 1 else self.job.xp.concatenate(parts)


class Allgather(Exchange):
    """Compress once and send it to everyone: one round, and bytes that grow with the ranks."""

    @property
    def chunks(self) -> list[slice]:
        return [slice(0, self.job.size)]

    def exchange(
        self, messages: Array, state: State, rng: Any, signature: tuple
    ) -> tuple[Array, State]:
        gathered = self.job.comm.allgather(messages[0], signature=signature)
        with self.job.phase("decode"):
            return self.codec.average(gathered, self.job.size), {}


class TwoStage(Exchange):
    """Each rank averages one chunk and compresses it again: two rounds, and bounded bytes."""

    @property
    def chunks(self) -> list[slice]:
        return [self.job.chunk(rank) for rank in range(self.job.comm.size)]

    def exchange(
        self, messages: Array, state: State, rng: Any, signature: tuple
    ) -> tuple[Array, State]:
        job, codec, rank = self.job, self.codec, self.job.comm.rank
        received = job.comm.alltoall(messages, signature=signature)
        with job.phase("server"):
            due = codec.average(received, job.served(rank)) + state.get("server_error", 0)
            reply = codec.encode([due], rng)[0]
        gathered = job.comm.allgather(reply)
        with job.phase("decode"):
            mean = self.decode_chunks(gathered)
            return mean, {"server_error": due - mean[job.chunk(rank)]}


class PlainOneBit(ArrayScheme):
    """Runs `onebit_allreduce`, standing in as its communicator to time what lies between calls."""

    def __init__(self, job: Job, onebit: OneBit) -> None:
        super().__init__(job)
        self.rank, self.size = job.comm.rank, job.comm.size
        self._scale = onebit.scale
        self._phase = ExitStack()

    def step(
        self, x: Array, state: State, seed: tuple[int, ...], signature: tuple
    ) -> tuple[Array, State]:
        self._signature = signature
        errors = state.get("worker_error", 0), state.get("server_error", 0)
        with self._phase:
            self._phase.enter_context(self.job.phase("encode"))
            mean, worker, server = onebit_allreduce(self, x, *errors, self._scale)
        return mean, {"worker_error": worker, "server_error": server}

    def alltoall(self, message: Array) -> Array:
        self._phase.close()
        received = self.job.comm.alltoall(message, signature=self._signature)
        self._phase.enter_context(self.job.phase("server"))
        return received

    def allgather(self, message: Array) -> Array:
        self._phase.close()
        gathered = self.job.comm.allgather(message)
        self._phase.enter_context(self.job.phase("decode"))
        return gathered
