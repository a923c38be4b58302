"""One parameter, cut into equal shards, and the memory that its full value takes now and then."""

from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

# What can be asked of a parameter without touching its values.
_HARMLESS = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "stride", "__len__"),
    *("dtype", "element_size", "nbytes", "itemsize", "is_floating_point", "is_complex"),
    *("device", "is_cuda", "is_cpu", "is_meta", "layout", "is_sparse", "is_nested"),
    *("requires_grad", "requires_grad_", "is_leaf", "grad", "grad_fn", "_version", "__hash__"),
    *("is_contiguous", "untyped_storage", "register_hook", "register_post_accumulate_grad_hook"),
}


class ShardedParameter:
    """`param` is the module's own parameter, and `shard` is this rank's piece of it.

    The flattened values are padded with zeros to n equal rows, and rank r owns row r. If
    `resident`, the full value stays in memory and the shard is a view of it. Otherwise `free`
    leaves the parameter its shape and a storage of no bytes.
    """

    def __init__(self, name: str, param: nn.Parameter, rank: int, n: int, resident: bool) -> None:
        self.name, self.param, self.resident = name, param, resident
        self.keep = resident  # whether the registry's `release` leaves it gathered
        self.gathered = True
        self.shape, self.numel = param.shape, param.numel()
        self.length = -(-self.numel // n)
        self._rank, self._n, self._class = rank, n, type(param)
        self._move_in(param.data)
        own = self.rows[rank]
        self.shard = nn.Parameter(own.data if resident else own.clone(), param.requires_grad)
        self.shard.__dict__["_is_shard"] = True
        self._trainable = param.requires_grad

    def _move_in(self, values: Tensor) -> None:
        """Give the parameter a storage of its own, which has room for the padding."""
        rows = values.new_zeros(self._n, self.length)
        self.nbytes = rows.nbytes
        self.unpadded(rows).copy_(values)
        self._point_at(rows)

    def _point_at(self, rows: Tensor) -> None:
        self.rows, self.storage = rows, rows.untyped_storage()
        with torch._C.DisableTorchFunctionSubclass():
            self.param.data = self.unpadded(rows)

    def unpadded(self, rows: Tensor) -> Tensor:
        return rows.reshape(-1)[: self.numel].view(self.shape)

    def as_rows(self, full: Tensor) -> Tensor:
        """A tensor of the parameter's shape as one row for each rank; a view if it divides."""
        flat = full.detach().to_dense().reshape(-1)
        if padding := self._n * self.length - self.numel:
            flat = nn.functional.pad(flat, (0, padding))
        return flat.view(self._n, self.length)

    def own_piece(self, full: Tensor) -> Tensor:
        """This rank's row of such a tensor; a view unless it needs padding."""
        begin = self._rank * self.length
        piece = full.detach().to_dense().reshape(-1)[begin : begin + self.length]
        padding = self.length - len(piece)
        return nn.functional.pad(piece, (0, padding)) if padding else piece

    def allocate(self) -> Tensor:
        """Room for all ranks' rows, for a gather to fill."""
        if self.storage.nbytes() < self.nbytes:
            self.storage.resize_(self.nbytes)
        if self.param.untyped_storage() is not self.storage:  # its `data` has been replaced
            self._point_at(self.rows)
        # An alias: a storage that NumPy has seen can never be resized again.
        return torch.from_dlpack(self.rows)

    def free(self, views_too: bool) -> None:
        """Give the memory back. Unless `views_too`, whoever has a view of it keeps it alive."""
        self.gathered = False
        if self.storage.nbytes() and not (views_too and self.storage.resizable()):
            with torch.inference_mode(False):
                self._point_at(self.rows.new_empty(self._n, self.length))
        if self.storage.nbytes():
            self.storage.resize_(0)

    def follow(self) -> None:
        """Take up a resident parameter whose `data` has been replaced since it was sharded."""
        if self.param.untyped_storage() is not self.storage:
            self._move_in(self.param.data)
            self.shard.data = self.rows[self._rank]

    def share_freezing(self) -> None:
        """Let a change of `requires_grad`, to the parameter or to the shard, hold for both."""
        with torch._C.DisableTorchFunctionSubclass():
            if not self.param.requires_grad == self.shard.requires_grad == self._trainable:
                self._trainable = not self._trainable
                self.param.requires_grad = self.shard.requires_grad = self._trainable

    def hide(self) -> None:
        """Until `show`, using the parameter's values is an error, and not a crash."""
        self.param.__class__ = Hidden

    def show(self) -> None:
        self.param.__class__ = self._class


class Hidden(nn.Parameter):
    """The class of a parameter while its values are missing or out of date."""

    # Each is asked to `rescue` such a parameter, and gathers it if its own model is running.
    rescuers: ClassVar["WeakSet[Any]"] = WeakSet()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            name = getattr(func.__self__, "__name__", "")
        if name in _HARMLESS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        for each in tree_leaves((args, kwargs)):
            for rescuer in cls.rescuers:
                if isinstance(each, Hidden):
                    rescuer.rescue(each)
            if isinstance(each, Hidden):
                raise RuntimeError(
                    f"this parameter of shape {tuple(each.shape)} is sharded, and this rank holds "
                    "only a piece of it. Call the wrapper and not its .module, or have all ranks "
                    "use it inside `with model.gathered():`"
                )
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded parameter of shape {tuple(self.shape)}: see it in model.gathered()>"
