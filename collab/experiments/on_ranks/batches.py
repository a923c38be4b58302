"""A batch is a tensor, or tensors in tuples, lists and dicts. These work on any of them."""

import zlib
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate


def map_tensors(function: Callable[[Tensor], Any], batch: Any) -> Any:
    """The batch with `function` applied to each tensor. A BatchEncoding becomes a plain dict."""
    if isinstance(batch, Tensor | np.ndarray):
        return function(as_tensor(batch))
    if isinstance(batch, Mapping):
        return {key: map_tensors(function, value) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        parts = [map_tensors(function, part) for part in batch]
        return parts if isinstance(batch, list) else tuple(parts)
    return batch


def tensors_of(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, batch)
    return found


def on_device(batch: Any, device: str) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), batch)


def rows_in(batch: Any) -> int:
    """The length of its first tensor."""
    for tensor in tensors_of(batch):
        if tensor.ndim:
            return len(tensor)
    raise TypeError(f"a batch must hold tensors, and this one is {batch!r:.100}")


def checksum(batch: Any) -> int:
    total = 0
    for tensor in tensors_of(batch):
        raw = tensor.detach().cpu().flatten().clone().view(torch.uint8)
        total = zlib.crc32(raw.numpy().data, total)
    return total


def as_tensor(values: Any) -> Tensor:
    """A tensor as it is; anything else as a copy, with torch's default dtype for float64."""
    if isinstance(values, Tensor):
        return values
    tensor = torch.from_numpy(np.array(values))
    return tensor.to(torch.get_default_dtype()) if tensor.dtype == torch.float64 else tensor


def collate(rows: list[Any]) -> Any:
    """Stack rows as a DataLoader does, but take a list of numbers, such as tokens, as a vector."""

    def convert(row: Any) -> Any:
        if isinstance(row, Mapping):
            return {key: convert(value) for key, value in row.items()}
        if isinstance(row, tuple) or (isinstance(row, list) and not _holds_numbers(row)):
            return tuple(map(convert, row))
        return as_tensor(row) if isinstance(row, Number | np.ndarray | list) else row

    try:
        return default_collate([convert(row) for row in rows])
    except (RuntimeError, TypeError) as error:
        error.add_note("These rows cannot be stacked. To pad or convert them, pass collate=.")
        raise


def _holds_numbers(values: list[Any]) -> bool:
    return all(_holds_numbers(x) if isinstance(x, list) else isinstance(x, Number) for x in values)
