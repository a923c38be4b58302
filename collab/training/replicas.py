"""Making every rank start from the same parameters."""

import zlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


@torch.no_grad()
def make_equal(comm: Any, tensors: Sequence[Tensor], settings: Hashable = None) -> None:
    """Give all ranks rank 0's values. If they have them already, only a checksum is sent.

    Sparse buffers are left out: their sizes need not agree, as with a graph cut into parts.
    """
    if any(isinstance(t, nn.Parameter) and t.layout != torch.strided for t in tensors):
        raise ValueError("a parameter is a sparse tensor, and only dense ones can be sent")
    tensors = [tensor for tensor in tensors if tensor.layout == torch.strided]
    checksum = 0
    for tensor in tensors:
        if tensor.numel():
            checksum = zlib.crc32(_as_bytes(tensor.cpu()).numpy().data, checksum)
    layout = repr([(tuple(tensor.shape), tensor.dtype) for tensor in tensors])
    elements = sum(tensor.numel() for tensor in tensors)
    model = f"{len(tensors)} tensors, {elements} elements, layout {zlib.crc32(layout.encode()):x}"
    checksums = comm.allgather(checksum, signature=(model, settings))
    if (checksums != checksum).any():
        for tensor in tensors:
            if tensor.numel():
                _broadcast(comm, tensor)


def _broadcast(comm: Any, tensor: Tensor) -> None:
    """As bytes, since a buffer may have any dtype, such as a table of complex rotations."""
    values = comm.broadcast(_as_bytes(tensor)).view(tensor.dtype).view(tensor.shape)
    if values.data_ptr() != tensor.data_ptr():
        # An expanded tensor repeats one place in memory, which can be written only once.
        once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
        tensor.detach()[once].copy_(values[once])


def _as_bytes(tensor: Tensor) -> Tensor:
    values = tensor.detach().resolve_conj().contiguous()
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)
