"""The sum of row-sparse gradients, such as an embedding's."""

from typing import Any

import torch
from torch import Tensor

from collab.communication import Communicator
from collab.communication.arrays import Operand
from collab.compression.compressor import require_communicator

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


@torch.no_grad()
def sparse_allreduce(
    indices: Any, values: Any, comm: Communicator, op: str = "sum"
) -> tuple[Any, Any]:
    """All ranks' rows as `(indices, values)`, in ascending order and with equal rows added up.

    `values[i]` belongs to row `indices[i]`. A rank may name any number of rows, or none, and one
    row many times. `op` is `sum` or `mean`. The arguments are left as they are, and the results
    are new arrays of their kind, with the same bits on every rank.
    """
    require_communicator(comm, "third", "allgatherv")
    if op not in ("sum", "mean"):
        raise ValueError(f"op must be 'sum' or 'mean', not {op!r}")
    given = Operand(indices, name="indices"), Operand(values, name="values")
    rows, amounts = _as_rows(*map(_tensor, given))
    if op == "mean" and not amounts.is_floating_point():
        raise TypeError(f"op='mean' needs floating-point values, not {given[1].dtype}")

    rows, sums = _add_equal_rows(rows, amounts)  # so that no row is sent twice
    with comm.uninterrupted():
        # Gathered and never summed: rows 1 and 3 do not make row 4.
        all_rows = torch.cat(comm.allgatherv(rows))
        all_amounts = torch.cat(comm.allgatherv(sums.to(amounts.dtype)))
    rows, sums = _add_equal_rows(all_rows, all_amounts)
    if op == "mean":
        sums /= comm.size
    return _like(given[0], rows), _like(given[1], sums.to(amounts.dtype))


def _as_rows(indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    if indices.numel() and indices.dtype not in _INTEGERS:
        raise TypeError(f"indices must be integers, not {indices.dtype}")
    if values.shape[: indices.ndim] != indices.shape:
        raise ValueError(
            f"values needs one row for each index, but indices has shape {tuple(indices.shape)} "
            f"and values has shape {tuple(values.shape)}"
        )
    rows = indices.reshape(-1).to(values.device, torch.int64)
    if rows.numel() and (lowest := int(rows.min())) < 0:
        raise ValueError(f"indices count from 0, so {lowest} is not a row")
    return rows, values.reshape(rows.numel(), *values.shape[indices.ndim :])


def _add_equal_rows(rows: Tensor, amounts: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows and their sums, in float32 if the amounts have only 16 bits."""
    if amounts.is_floating_point():
        amounts = amounts.to(torch.promote_types(amounts.dtype, torch.float32))
    distinct, places = torch.unique(rows, return_inverse=True)
    sums = amounts.new_zeros(len(distinct), *amounts.shape[1:])
    # On each device, the one of the two that adds in a fixed order.
    if not amounts.is_cpu:
        return distinct, sums.index_put_((places,), amounts, accumulate=True)
    return distinct, sums.index_add_(0, places, amounts)


def _tensor(operand: Operand) -> Tensor:
    if operand.kind == "torch":
        return operand.original.detach()
    # A copy, since torch takes neither read-only arrays nor negative strides.
    tensor = operand.device.as_tensor(operand.array.copy())
    return tensor.view(torch.bfloat16) if operand.dtype == "bfloat16" else tensor


def _like(given: Operand, tensor: Tensor) -> Any:
    if given.kind == "torch":
        return tensor.to(given.original.device)
    return given.wrap(Operand(tensor.to(given.device.name)).array)
