"""The orthonormal discrete cosine transform (DCT-II) of a tensor, tile by tile, as in JPEG."""

import math
from functools import cache

import torch
from torch import Tensor


def transform(x: Tensor, tile: int) -> Tensor:
    """The coefficients, one row for each tile: (tiles, height * width)."""
    down, height, across, width = _tiling(x.shape, tile)
    tiles = x.reshape(down, height, across, width).transpose(1, 2)
    rows, columns = (_cosines(n, x.dtype, x.device) for n in (height, width))
    return (rows @ tiles @ columns.T).reshape(down * across, height * width)


def inverse(spectrum: Tensor, shape: torch.Size, tile: int) -> Tensor:
    """The tensor of this shape whose `transform` is `spectrum`."""
    down, height, across, width = _tiling(shape, tile)
    rows, columns = (_cosines(n, spectrum.dtype, spectrum.device) for n in (height, width))
    tiles = rows.T @ spectrum.view(down, across, height, width) @ columns
    return tiles.transpose(1, 2).reshape(shape)


@cache
def _tiling(shape: torch.Size, tile: int) -> tuple[int, int, int, int]:
    """A tensor is a matrix of its first axis by the rest. A tile's sides divide the matrix's."""
    rows, columns = (1, shape.numel()) if len(shape) < 2 else (shape[0], shape[1:].numel())
    height, width = (
        max(side for side in range(1, min(tile, n) + 1) if n % side == 0) for n in (rows, columns)
    )
    return rows // height, height, columns // width, width


@cache
def _cosines(n: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(n, n). Row k is k half-waves of a cosine, and has length 1."""
    at = torch.arange(n, dtype=torch.float64, device="cpu")
    waves = torch.cos(math.pi * at[:, None] * (at + 0.5) / n)
    return (waves / waves.norm(dim=1, keepdim=True)).to(device, dtype)
