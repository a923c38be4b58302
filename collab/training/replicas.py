"""Making every rank start from the same parameters."""

import zlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def make_equal(comm: Any, tensors: Sequence[Tensor], settings: Hashable = None) -> None:
    """Give all ranks rank 0's values. If they have them already, only a checksum is sent."""
    checksum = 0
    for tensor in tensors:
        values = tensor.detach().cpu().contiguous().view(-1)
        if values.numel():
            checksum = zlib.crc32(values.view(torch.uint8).numpy().data, checksum)
    layout = repr([(tuple(tensor.shape), tensor.dtype) for tensor in tensors])
    elements = sum(tensor.numel() for tensor in tensors)
    model = f"{len(tensors)} tensors, {elements} elements, layout {zlib.crc32(layout.encode()):x}"
    checksums = comm.allgather(checksum, signature=(model, settings))
    if (checksums != checksum).any():
        for tensor in tensors:
            comm.broadcast(tensor)
