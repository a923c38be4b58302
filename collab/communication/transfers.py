"""Moving the data of each call over any transport.

Long buffers are cut into chunks, and a reduction that the library lacks is done by hand.
Every function takes flat buffers, and None for one that this rank does not use.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from collab.communication.calls import MOVING, Call, Steps
from collab.communication.dtypes import Array, array_module, fold
from collab.communication.transports import Request, Transport

# Many libraries count in 32-bit integers.
CHUNK_BYTES = 1 << 30


def finish(request: Request | None) -> Steps[None]:
    while request is not None and not request.Test():
        yield MOVING


def library_op(transport: Transport, collective: str, dtype: Any, op: Any) -> str | None:
    """The op to ask the library for, or None if the reduction is to be done by hand."""
    if transport.reduces(collective, dtype, op):
        return str(op)
    return "sum" if op == "mean" and transport.reduces(collective, dtype, "sum") else None


def allreduce(transport: Transport, send: Array, recv: Array, call: Call) -> Steps[None]:
    dtype, op = call.dtype, call.op
    native = library_op(transport, "allreduce", dtype, op)
    for source, target in _chunks(send, recv):
        if native:
            if request := transport.allreduce(source, target, dtype, native, call.may_block):
                yield from finish(request)
        else:
            share = yield from _reduce_share(transport, source, call)
            whole = _empty(share, transport.size * share.size)
            yield from allgather(transport, share, whole, call)
            target[...] = whole[: target.size]
    if native and native != op:
        recv /= transport.size


def reduce(transport: Transport, send: Array, recv: Array, call: Call) -> Steps[None]:
    dtype, op, root = call.dtype, call.op, call.root
    native = library_op(transport, "reduce", dtype, op)
    for source, target in _chunks(send, recv):
        if native:
            yield from finish(transport.reduce(source, target, dtype, native, root, call.may_block))
        else:
            share = yield from _reduce_share(transport, source, call)
            whole = None if target is None else _empty(share, transport.size * share.size)
            yield from gather(transport, share, whole, call)
            if whole is not None:
                target[...] = whole[: target.size]
    if native and native != op and recv is not None:
        recv /= transport.size


def reduce_scatter(transport: Transport, send: Array, recv: Array, call: Call) -> Steps[None]:
    dtype, op = call.dtype, call.op
    native = library_op(transport, "reduce_scatter", dtype, op)
    if native is None:
        recv[...] = yield from _reduce_share(transport, send, call)
        return
    yield from _by_columns(
        lambda a, b: transport.reduce_scatter(a, b, dtype, native, call.may_block),
        send,
        recv,
        recv.size,
    )
    if native != op:
        recv /= transport.size


def _reduce_share(transport: Transport, send: Array, call: Call) -> Steps[Array]:
    """Collect this rank's n-th of every rank's buffer, and reduce it here."""
    n = transport.size
    width = -(-send.size // n)
    if padding := n * width - send.size:
        xp = array_module(send)
        send = xp.concatenate([send, xp.zeros(padding, send.dtype)])
    received = _empty(send, send.size)
    yield from alltoall(transport, send, received, call)
    return fold(received.reshape(n, width), call.dtype, call.op)


def broadcast(transport: Transport, send: Array, recv: Array, call: Call) -> Steps[None]:
    yield from _broadcast(transport, recv if send is None else send, call.root, call)


def _broadcast(transport: Transport, buffer: Array, root: int, call: Call) -> Steps[None]:
    for chunk, _ in _chunks(_bytes(buffer), None):
        yield from finish(transport.broadcast(chunk, root, call.may_block))


def allgather(transport: Transport, send: Array, recv: Array, call: Call) -> Steps[None]:
    return _by_columns(
        lambda a, b: transport.allgather(a, b, call.may_block), *_as_bytes(send, recv, send)
    )


def allgatherv(
    pieces: tuple[int, ...], transport: Transport, send: Array, recv: Array, call: Call
) -> Steps[None]:
    begin = 0
    for rank, length in enumerate(pieces):
        piece = _bytes(recv)[begin : begin + length]
        if rank == transport.rank:
            piece[...] = _bytes(send)
        yield from _broadcast(transport, piece, rank, call)
        begin += length


def gather(transport: Transport, send: Array, recv: Array, call: Call) -> Steps[None]:
    return _by_columns(
        lambda a, b: transport.gather(a, b, call.root, call.may_block),
        *_as_bytes(send, recv, send),
        transport.size,
    )


def scatter(transport: Transport, send: Array, recv: Array, call: Call) -> Steps[None]:
    return _by_columns(
        lambda a, b: transport.scatter(a, b, call.root, call.may_block),
        *_as_bytes(send, recv, recv),
        transport.size,
    )


def alltoall(transport: Transport, send: Array, recv: Array, call: Call) -> Steps[None]:
    return _by_columns(
        lambda a, b: transport.alltoall(a, b, call.may_block),
        _bytes(send),
        _bytes(recv),
        send.nbytes // transport.size,
    )


def message(peer: int, transport: Transport, send: Array, recv: Array, call: Call) -> Steps[None]:
    if peer == transport.rank:
        recv[...] = send
        return
    start = transport.recv if send is None else transport.send
    buffer = _bytes(recv if send is None else send)
    # Without the checks, an empty message is all that makes the two ranks meet.
    chunks = _chunks(buffer, None) if buffer.size or call.checked else [(buffer, None)]
    for chunk, _ in chunks:
        yield from finish(start(chunk, peer, call.may_block))


def barrier(transport: Any, send: Array, recv: Array, call: Call) -> Steps[None]:
    if not call.checked:  # agreeing on the call was a barrier already
        yield from finish(transport.barrier(call.may_block))


def _bytes(buffer: Array) -> Array:
    return None if buffer is None else buffer.view(np.uint8)


def _as_bytes(send: Array, recv: Array, row: Array) -> tuple[Array, Array, int]:
    return _bytes(send), _bytes(recv), row.nbytes


def _empty(like: Array, size: int) -> Array:
    return array_module(like).empty(size, like.dtype)


def _chunks(send: Array, recv: Array) -> Iterable[tuple[Array, Array]]:
    return ((send, recv),) if 0 < send.nbytes <= CHUNK_BYTES else _slices(send, recv)


def _slices(send: Array, recv: Array) -> Iterator[tuple[Array, Array]]:
    step = max(CHUNK_BYTES // send.itemsize, 1)
    for begin in range(0, send.size, step):
        source = send[begin : begin + step]
        yield (
            source,
            source if recv is send else None if recv is None else recv[begin : begin + step],
        )


def _by_columns(
    start: Callable[[Array, Array], Request | None],
    send: Array,
    recv: Array,
    width: int,
    rows: int | None = None,
) -> Steps[None]:
    """Run a call whose buffers are rows of `width` elements, a band of columns at a time."""
    if not width:
        return
    rows = rows or max(send.size, recv.size) // width
    step = max(CHUNK_BYTES // (rows * (recv if send is None else send).itemsize), 1)
    if width <= step:
        yield from finish(start(send, recv))
        return
    for begin in range(0, width, step):
        columns = (slice(None), slice(begin, begin + step))
        source = None if send is None else send.reshape(-1, width)[columns].flatten()
        band = None if recv is None else recv.reshape(-1, width)[columns]
        target = None if band is None else _empty(recv, band.size)
        yield from finish(start(source, target))
        if band is not None and target is not None:
            band[...] = target.reshape(band.shape)
