"""Telling whether the ranks hold the same thing, and making them."""

import io
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from collab.communication import Communicator
from collab.errors import MismatchError
from collab.training.owners import require_not_split

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FOLD = 251  # a prime, so that the rows of a matrix seldom fall on the same columns
_MARK = "own mark"


@torch.no_grad()
def make_equal(
    comm: Communicator, tensors: Sequence[Tensor], settings: Hashable = None, root: int = 0
) -> bool:
    """Give all ranks the root's values, and return whether any had others.

    If they have them already, only a checksum is sent. Sparse buffers are left out: their sizes
    need not agree, as with a graph cut into parts.
    """
    if any(isinstance(t, nn.Parameter) and t.layout != torch.strided for t in tensors):
        raise ValueError("a parameter is a sparse tensor, and only dense ones can be sent")
    require_not_split(comm, tensors)
    tensors = [tensor for tensor in tensors if tensor.layout == torch.strided]
    checksum = 0
    for tensor in tensors:
        if tensor.numel():
            checksum = zlib.crc32(_as_bytes(tensor.cpu()).numpy().data, checksum)
    layout = repr([(tuple(tensor.shape), tensor.dtype) for tensor in tensors])
    elements = sum(tensor.numel() for tensor in tensors)
    model = f"{len(tensors)} tensors, {elements} elements, layout {zlib.crc32(layout.encode()):x}"
    differ = bool((comm.allgather(checksum, signature=(model, settings)) != checksum).any())
    if differ:
        for tensor in tensors:
            if tensor.numel():
                _broadcast(comm, tensor, root)
    return differ


def from_root(comm: Communicator, value: Any, root: int = 0) -> Any:
    """The root's `value`, which may be any object. Its tensors on a GPU arrive on this rank's."""
    file = io.BytesIO()
    if comm.rank == root:
        torch.save(value, file, pickle_module=cloudpickle)
    control = comm._control
    length = int(control.broadcast(np.array([file.tell()]), root)[0])
    if comm.rank == root:
        control.broadcast(np.frombuffer(file.getbuffer(), np.uint8), root)
        return value
    received = control.broadcast(np.empty(length, np.uint8), root)

    def place(storage: Any, was: str) -> Any:
        return storage if was == "cpu" else storage.to(device=torch.device(comm.device))

    return torch.load(io.BytesIO(received.data), place, weights_only=False)


def marks_agree(
    comm: Communicator, call: Callable[..., Any], signature: Hashable, mark: Hashable
) -> bool:
    """Make a call that is due anyway, and learn with it whether all ranks have the same `mark`.

    The mark travels in the signature, so it costs no call and no byte of payload. That takes the
    checks, so `call` is one of `comm._control`.
    """
    try:
        call(signature=(signature, _MARK, mark))
        return True
    except MismatchError as error:
        if str(error).count(_MARK) < comm.size:  # some rank is in another call altogether
            raise
    call(signature=signature)
    return False


def bits(tensor: Tensor) -> Tensor:
    """The same memory as integers, which compare and add exactly, NaN included."""
    return tensor.view(_WORDS[tensor.element_size()])


def digest(rows: Tensor) -> Tensor:
    """A short row for each long one, which changes with it. This runs at the speed of memory."""
    words, folds = bits(rows), rows.shape[1] // _FOLD
    if folds < 2:
        return words.clone()
    folded = words[:, : folds * _FOLD].unflatten(1, (folds, _FOLD)).sum(1, dtype=words.dtype)
    return torch.cat([folded, words[:, folds * _FOLD :]], dim=1)


def checksum_of(tensors: Sequence[Tensor]) -> int:
    digests = [digest(tensor.detach().to_dense().reshape(1, -1))[0] for tensor in tensors]
    filled = [each.view(torch.uint8) for each in digests if each.numel()]
    joined = torch.cat([each.to(filled[0].device) for each in filled]) if filled else torch.empty(0)
    return zlib.crc32(joined.cpu().numpy().data)


def _broadcast(comm: Communicator, tensor: Tensor, root: int) -> None:
    """As bytes, since a buffer may have any dtype, such as a table of complex rotations."""
    values = comm.broadcast(_as_bytes(tensor), root).view(tensor.dtype).view(tensor.shape)
    if values.data_ptr() != tensor.data_ptr():
        # An expanded tensor repeats one place in memory, which can be written only once.
        once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
        tensor.data[once].copy_(values[once])


def _as_bytes(tensor: Tensor) -> Tensor:
    values = tensor.data.resolve_conj().contiguous()
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)
