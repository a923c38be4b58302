"""The two ways of taking a mean with any compressor."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

from collab.communication.dtypes import Array
from collab.compression.codec import Codec
from collab.compression.scheme import ArrayScheme, State, Vector, generator


class Exchange(ArrayScheme):
    """The feedback around an exchange of compressed vectors.

    Classic feedback sends the input plus what was left out so far. EF21 sends the difference
    between the input and a running estimate of it, and returns the mean of those estimates.
    """

    def __init__(self, vector: Vector, compressor: Any, ef21: bool) -> None:
        super().__init__(vector)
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
        return Codec(self._compressor, sizes, self.vector.xp)

    def step(
        self, x: Array, state: State, seed: tuple[int, ...], signature: tuple
    ) -> tuple[Array, State]:
        vector, codec = self.vector, self.codec
        with vector.phase("encode"):
            rng = generator(vector.xp, *seed, vector.comm.rank)
            due = x - state.get("estimate", 0) if self._ef21 else x + state.get("worker_error", 0)
            messages = codec.encode([due[chunk] for chunk in self.chunks], rng)
            fresh: State = {}
            if vector.keep_worker:
                sent = self.decode_chunks(messages)
                fresh["worker_error"] = due - sent
        mean, served = self.exchange(messages, state, rng, signature)
        if self._ef21:
            with vector.phase("decode"):
                fresh["estimate"] = state.get("estimate", 0) + sent
                mean = fresh["mean_estimate"] = state.get("mean_estimate", 0) + mean
        return mean, fresh | served

    def decode_chunks(self, messages: Array) -> Array:
        pairs = zip(messages, self.chunks, strict=True)
        parts = [self.codec.decode(message, chunk.stop - chunk.start) for message, chunk in pairs]
        return parts[0] if len(parts) == 1 else self.vector.xp.concatenate(parts)


class Allgather(Exchange):
    """Compress once and send it to everyone: one round, and bytes that grow with the ranks."""

    @property
    def chunks(self) -> list[slice]:
        return [slice(0, self.vector.size)]

    def exchange(
        self, messages: Array, state: State, rng: Any, signature: tuple
    ) -> tuple[Array, State]:
        gathered = self.vector.comm.allgather(messages[0], signature=signature)
        with self.vector.phase("decode"):
            return self.codec.average(gathered, self.vector.size), {}


class TwoStage(Exchange):
    """Each rank averages one chunk and compresses it again: two rounds, and bounded bytes."""

    @property
    def chunks(self) -> list[slice]:
        return [self.vector.chunk(rank) for rank in range(self.vector.comm.size)]

    def exchange(
        self, messages: Array, state: State, rng: Any, signature: tuple
    ) -> tuple[Array, State]:
        vector, codec, rank = self.vector, self.codec, self.vector.comm.rank
        received = vector.comm.alltoall(messages, signature=signature)
        with vector.phase("server"):
            due = codec.average(received, vector.served(rank)) + state.get("server_error", 0)
            reply = codec.encode([due], rng)[0]
        gathered = vector.comm.allgather(reply)
        with vector.phase("decode"):
            mean = self.decode_chunks(gathered)
            return mean, {"server_error": due - mean[vector.chunk(rank)]}
