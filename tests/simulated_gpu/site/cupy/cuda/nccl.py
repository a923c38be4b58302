"""NCCL over Unix sockets, at its least forgiving.

A kernel ends only once its peers' have started. All kernels of a process run one after the other,
as if their streams shared a hardware queue. The first launch to a peer blocks until it launches.
"""

import ctypes
import functools
import itertools
import os
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Client, Listener
from typing import NamedTuple

import numpy as np
from simulated_gpu import fails, visible_gpus

from collab.communication.dtypes import STORAGE, from_float32, to_float32
from cupy._streams import Stream, Work, current_device

available = True
NCCL_SUM, NCCL_PROD, NCCL_MIN, NCCL_MAX, NCCL_AVG = "sum", "prod", "min", "max", "avg"
globals().update({f"NCCL_{t.upper()}": t for t in STORAGE if t not in ("bool", "int16", "uint16")})
_UFUNCS = {"sum": np.add, "avg": np.add, "prod": np.multiply, "min": np.fmin, "max": np.fmax}

groups, communicators = [], []  # for tests: the operations of each launch, and all that were made
_news, _group = threading.Condition(), threading.local()
_launched = {}  # unfinished kernels, and the messages that they will wait for


def get_version():
    return 23007


def get_unique_id():
    return secrets.token_bytes(128)


def _memory(address, count, dtype):
    size = count * STORAGE[dtype].itemsize
    assert size <= address.array.nbytes, "NCCL was told of more elements than the buffer has"
    return np.frombuffer((ctypes.c_char * size).from_address(address), STORAGE[dtype])


def _reduce(parts, dtype, op):
    """Every step rounds to the dtype. An average scales first, and `min` and `max` drop NaN."""

    def step(ufunc, *arrays):
        if dtype != "bfloat16":
            return ufunc(*arrays).astype(dtype)
        return from_float32(ufunc(*(to_float32(array, dtype) for array in arrays)), dtype)

    if op == "avg":
        parts = [step(lambda values: values / len(parts), part) for part in parts]
    return functools.reduce(functools.partial(step, _UFUNCS[op]), parts)


def groupStart():
    _group.operations = []


def groupEnd():
    operations, _group.operations = _group.operations, None
    if operations:
        _launch(operations)


class Operation(NamedTuple):
    """It sends `start()` under each outgoing key, and gives `end` what came under the incoming."""

    comm: "NcclCommunicator"
    name: str
    stream: int
    addresses: tuple
    outgoing: list  # of (peer, lane, number)
    incoming: list
    start: Callable
    end: Callable


def _launch(operations):
    if fails("nccl-launch"):
        raise RuntimeError("NCCL_ERROR_UNHANDLED_CUDA_ERROR: unhandled cuda error")
    groups.append([op.name for op in operations])
    outgoing = [(op, key) for op in operations for key in op.outgoing]
    incoming = [(op.comm, key) for op in operations for key in op.incoming]
    for op, (peer, lane, number) in outgoing:
        if number == 0:
            op.comm._post(peer, (lane, "connect"), None)
    for comm, (peer, lane, number) in incoming:
        if number == 0:
            comm._take((peer, lane, "connect"))

    def run():
        for op, (peer, *key) in outgoing:
            op.comm._post(peer, key, op.start())
        with suppress(ConnectionAbortedError):
            for op in operations:
                op.end({op.comm.rank: op.start()} | {k[0]: op.comm._take(k) for k in op.incoming})

    streams = {Stream.every[op.stream] for op in operations}
    arrays = [address.array for op in operations for address in op.addresses]
    with _news:
        work = Work(run, [*_launched, *(stream.last for stream in streams)], is_nccl=True)
        _launched[work] = incoming
    for stream in streams:
        stream.enqueue(None, arrays, work=work)
    _serve_waiting_peers()


def _serve_waiting_peers():
    with _news:
        for work in [work for work in _launched if work.done]:
            del _launched[work]
        awaited = [w for w, keys in _launched.items() if any(k in c._inbox for c, k in keys)]
    for work in awaited:
        work.hurry()


class NcclCommunicator:
    def __init__(self, size, unique_id, rank):
        if fails("nccl-init"):
            raise RuntimeError("NCCL_ERROR_SYSTEM_ERROR: unhandled system error")
        self.size, self.rank, self.closed = size, rank, False
        self._inbox, self._sockets, self._writing = {}, {}, threading.Lock()
        self._counts = defaultdict(itertools.count)
        address = f"\0collab-simulated-nccl-{unique_id[:16].hex()}-{{}}".format
        seats = {rank: (os.environ.get("NCCL_HOSTID"), visible_gpus()[current_device()])}

        def greet(socket):
            socket.send((rank, seats[rank]))
            peer, seat = socket.recv()
            seats[peer] = seat
            self._sockets[peer] = socket
            threading.Thread(target=self._read, args=(peer,), daemon=True).start()

        with Listener(address(rank), "AF_UNIX", backlog=size) as listener:
            while len(self._sockets) < rank:
                with suppress(ConnectionRefusedError):
                    greet(Client(address(len(self._sockets)), "AF_UNIX"))
                time.sleep(0.005)
            while len(self._sockets) < size - 1:
                greet(listener.accept())
        if len(set(seats.values())) < size:
            raise RuntimeError("NCCL_ERROR_INVALID_USAGE: Duplicate GPU detected")
        communicators.append(self)

    def _read(self, peer):
        while True:
            try:
                key, content = self._sockets[peer].recv()
            except (EOFError, OSError):
                return
            if key is None:
                return
            with _news:
                self._inbox[peer, *key] = content
                _news.notify_all()
            _serve_waiting_peers()

    def _post(self, peer, key, content):
        with self._writing, suppress(OSError):  # a peer that has gone is waited for, as NCCL does
            self._sockets[peer].send((key, content))

    def _take(self, key):
        with _news:
            _news.wait_for(lambda: self.closed or key in self._inbox)
            if key not in self._inbox:
                raise ConnectionAbortedError
            return self._inbox.pop(key)

    def _queue(self, *operation):
        assert not self.closed, "this communicator has been destroyed"
        if getattr(_group, "operations", None) is None:
            return _launch([Operation(self, *operation)])
        _group.operations.append(Operation(self, *operation))

    def _collective(self, name, send, recv, count, dtype, stream, result, *details):
        """Every rank gets all inputs, and `result` makes its output of them, if it has one."""
        key, what = ("all", next(self._counts["all"])), (name, count, dtype, details)
        peers = [peer for peer in range(self.size) if peer != self.rank]

        def end(heard):
            assert {call for call, _ in heard.values()} == {what}, "the ranks' calls differ"
            if (values := result([heard[rank][1] for rank in range(self.size)])) is not None:
                _memory(recv, values.size, dtype)[...] = values

        messages = [[(peer, *key) for peer in peers]] * 2
        start = functools.cache(lambda: (what, _memory(send, count, dtype).copy()))
        self._queue(name, stream, (send, recv), *messages, start, end)

    def allReduce(self, send, recv, count, dtype, op, stream):
        total = functools.partial(_reduce, dtype=dtype, op=op)
        self._collective("allReduce", send, recv, count, dtype, stream, total, op)

    def reduce(self, send, recv, count, dtype, op, root, stream):
        def total(parts):
            return _reduce(parts, dtype, op) if self.rank == root else None

        self._collective("reduce", send, recv, count, dtype, stream, total, op, root)

    def reduceScatter(self, send, recv, count, dtype, op, stream):
        def share(parts):
            return _reduce([part.reshape(-1, count)[self.rank] for part in parts], dtype, op)

        self._collective("reduceScatter", send, recv, count * self.size, dtype, stream, share, op)

    def broadcast(self, send, recv, count, dtype, root, stream):
        self._collective("broadcast", send, recv, count, dtype, stream, lambda p: p[root], root)

    def allGather(self, send, recv, count, dtype, stream):
        self._collective("allGather", send, recv, count, dtype, stream, np.concatenate)

    def send(self, buffer, count, dtype, peer, stream):
        number = next(self._counts["send", peer])
        messages = [(peer, "data", number)], [(peer, "ready", number)]
        start = functools.cache(lambda: _memory(buffer, count, dtype).copy())
        self._queue("send", stream, (buffer,), *messages, start, lambda _: None)

    def recv(self, buffer, count, dtype, peer, stream):
        def end(heard):
            assert heard[peer].size == count, "the message is not as long as its receiver says"
            _memory(buffer, count, dtype)[...] = heard[peer]

        number = next(self._counts["recv", peer])
        messages = [(peer, "ready", number)], [(peer, "data", number)]
        self._queue("recv", stream, (buffer,), *messages, lambda: None, end)

    def destroy(self):
        for work, keys in _launched.copy().items():
            if any(comm is self for comm, _ in keys):
                work.finish()
        self.abort()

    def abort(self):
        with _news:
            self.closed = True
            _news.notify_all()
        for peer in self._sockets:
            self._post(peer, None, None)
