"""One parameter, cut into equal shards, and the memory that its full value takes now and then."""

import sys
from typing import Any, ClassVar
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from collab.communication import Communicator
from collab.torch_private import as_plain_tensors, tree_leaves
from collab.training.alerts import module_of
from collab.training.replicas import digest
from collab.training.zero.precision import Precision, Quantiser
from collab.training.zero.shard import Shard

# What the shards need, by a rank's account: nothing, a new gather, or a merge of writes first.
CURRENT, STALE, WRITTEN = range(3)

#: From a sharded module's own parameter to this rank's shard of it.
shard_of = WeakIdKeyDictionary()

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

    If `is_rounded`, the rows are a copy of the shards with fewer bits, and never share memory.
    """

    rows: Tensor
    storage: torch.UntypedStorage

    def __init__(
        self,
        name: str,
        param: nn.Parameter,
        comm: Communicator,
        resident: bool,
        precision: Precision,
    ) -> None:
        rank, n = comm.rank, comm.size
        self.name, self.param, self.resident = name, param, resident
        self.keep = resident  # whether the registry's `release` leaves it gathered
        self.precision = precision
        self.is_rounded = precision.dtype is not None or precision.gather is not None
        self.gathered = not self.is_rounded
        self.shares_memory = resident and not self.is_rounded  # until the shard gets other `data`
        self.shape, self.numel = param.shape, param.numel()
        self.length = -(-self.numel // n)
        self._rank, self._n, self._class = rank, n, type(param)
        self._move_in(param.data)
        own = self.rows[rank]
        own = own.data if self.shares_memory else own.clone()
        if precision.dtype is not None:
            own = own.to(torch.promote_types(own.dtype, torch.float32))
            self._move_in(param.data.to(precision.dtype))
        self.shard = Shard.of(param, own, comm)
        self._master_dtype = own.dtype if self.is_rounded else None
        self._rounded_rows = self.rows if self.is_rounded else None  # kept while `set_exact`
        self._trainable = param.requires_grad
        self._seen: Tensor | None = None  # the digest of the rows, since `watch`
        self._aside: tuple[Tensor, np.ndarray] | None = None  # `edited()` at the last release
        self.before: Tensor | None = None  # a copy of the shard, if a write would overwrite it

    @property
    def piece(self) -> Tensor:
        """The shard's values. A write to these leaves its version as it is."""
        return self.shard.data

    @property
    def quantiser(self) -> Quantiser | None:
        """Of the next gather."""
        return self.precision.gather if self.is_rounded else None

    def to_send(self) -> Tensor:
        """This rank's part of an allgather."""
        if self.quantiser:
            return self.quantiser.encode(self.piece[None])[0]
        return self.piece.to(self.rows.dtype)

    def received(self, parts: Tensor) -> Tensor:
        """The rows that some ranks' `to_send()` stand for."""
        rows = self.quantiser.decode(parts, self.length) if self.quantiser else parts
        return rows.to(self.rows.dtype)

    def own_row(self) -> Tensor:
        """The shard as a gather would give it now."""
        return self.received(self.to_send()[None])[0]

    def set_own_row(self, row: Tensor) -> None:
        """Where it is only the shard rounded, the shard keeps its further digits."""
        if self.is_rounded:
            row = torch.where(row == self.own_row(), self.piece, row)
        self.piece.copy_(row)

    def set_exact(self, exact: bool) -> None:
        """Have the next gathers bring the shards as they are, or again rounded."""
        if self._rounded_rows is None or exact != self.is_rounded:
            return
        self.keep_own_writes()
        with torch.inference_mode(False):
            if exact:  # a backward pass to come may still read the rounded ones
                self._rounded_rows, rows = self.rows, self.piece.new_empty(self._n, self.length)
            else:
                rows = self._rounded_rows
            self.rows, self.storage, self.nbytes = rows, rows.untyped_storage(), rows.nbytes
            self.is_rounded, self.gathered = not exact, False
            self.allocate()
        if not self.keep:
            self.free(views_too=True)

    def _move_in(self, values: Tensor) -> None:
        """Give the parameter a storage of its own, which has room for the padding."""
        rows = values.new_zeros(self._n, self.length)
        self.nbytes = rows.nbytes
        self.unpadded(rows).copy_(values)
        self._point_at(rows)

    def _point_at(self, rows: Tensor) -> None:
        self.rows, self.storage = rows, rows.untyped_storage()
        with as_plain_tensors():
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
        if self.is_watched:
            rows, changed = self.edited()
            self._aside = (rows.clone(), changed) if rows is not None and changed.any() else None
        self.gathered, self._seen = False, None
        if self.storage.nbytes() and not (views_too and self.storage.resizable()):
            with torch.inference_mode(False):
                self._point_at(self.rows.new_empty(self._n, self.length))
        if self.storage.nbytes():
            self.storage.resize_(0)

    def follow(self) -> None:
        """Take up a gathered parameter whose `data` has been replaced since it was sharded."""
        with as_plain_tensors():
            if self.param.untyped_storage() is self.storage and self.param.is_contiguous():
                return
            shape, dtype = self.param.shape, self.param.dtype
            is_converted = dtype != self.rows.dtype
            with torch.inference_mode(False):
                if shape != self.shape or (is_converted and not self.shares_memory):
                    self._point_at(self.rows)
                    raise RuntimeError(
                        f"{self.name} was sharded as {self.rows.dtype} of shape "
                        f"{tuple(self.shape)}, and cannot become {dtype} of shape {tuple(shape)}. "
                        "It is as it was: make such a change before wrapping, or after close()"
                    )
                self._move_in(self.param.data)
                if self.shares_memory:
                    self.shard.data = self.rows[self._rank]
            if is_converted:
                self.before = None

    def follow_shard(self) -> None:
        """Take up a shard whose `data` has been replaced."""
        with as_plain_tensors(), torch.inference_mode(False):
            shard, dtype = self.shard, self._master_dtype or self.rows.dtype
            if (shard.shape, shard.dtype) != ((self.length,), dtype):
                raise RuntimeError(
                    f"the shard of {self.name} is {dtype} of shape ({self.length},), and "
                    f"has been given {shard.dtype} of shape {tuple(shard.shape)}. To set whole "
                    "weights, use load_full_state_dict or `with model.gathered():`"
                )
            if self.shares_memory and shard.untyped_storage() is not self.storage:
                self.shares_memory = False
                self._move_in(self.param.data)  # the user may have kept the old data, to go back

    @property
    def is_watched(self) -> bool:
        return self._seen is not None

    def watch(self) -> None:
        """Note the gathered values, so that a write to them can be told later."""
        if self._seen is None:
            self._seen = digest(self.rows)
            if self._aside:  # written earlier in this pass, and released since
                self.rows.copy_(self._aside[0])
                self._aside = None

    def unwatch(self) -> None:
        self._seen = self._aside = self.before = None

    def edited(self) -> tuple[Tensor | None, np.ndarray]:
        """This rank's full copy if it has one, and which of its rows have been written to."""
        if self._seen is None:
            return self._aside or (None, np.zeros(self._n, bool))
        self.follow()
        now = digest(self.rows)
        if now.dtype != self._seen.dtype:
            return self.rows, np.ones(self._n, bool)
        if torch.equal(now, self._seen):
            return self.rows, np.zeros(self._n, bool)
        return self.rows, (now != self._seen).any(dim=1).cpu().numpy()

    def need(self) -> int:
        """Whether writes have made this rank's full copy and the shards differ."""
        changed = self.edited()[1]
        if changed.sum() > (self.shares_memory and changed[self._rank]):
            return WRITTEN
        return STALE if changed.any() or self._shard_has_changed() else CURRENT

    def keep_own_writes(self) -> None:
        """End the watch with no collective, which is right if all ranks wrote the same."""
        if not self.shares_memory:
            rows, changed = self.edited()
            if rows is not None and changed[self._rank] and not self._shard_has_changed():
                self.set_own_row(rows[self._rank])
        elif self.is_watched:
            self.follow()
        self.unwatch()

    def _shard_has_changed(self) -> bool:
        if self._seen is None or self.shares_memory:
            return False
        return not torch.equal(digest(self.own_row()[None])[0], self._seen[self._rank])

    def share_freezing(self) -> None:
        """Let a change of `requires_grad`, to the parameter or to the shard, hold for both."""
        with as_plain_tensors():
            if not self.param.requires_grad == self.shard.requires_grad == self._trainable:
                self._trainable = not self._trainable
                self.param.requires_grad = self.shard.requires_grad = self._trainable

    def hide(self) -> None:
        """Until `show`, using the parameter's values is an error, and not a crash."""
        self.param.__class__ = AbsentParameter

    def show(self) -> None:
        self.param.__class__ = self._class


class AbsentParameter(nn.Parameter):
    """The class of a parameter while its values are missing or out of date."""

    # Each is asked to `rescue` such a parameter, and gathers it if its own model is running.
    rescuers: ClassVar["WeakSet[Any]"] = WeakSet()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            name = getattr(func.__self__, "__name__", "")
        is_clipping = name == "grad" and module_of(sys._getframe(1)) == "torch.nn.utils.clip_grad"
        if is_clipping and args[0] in shard_of:
            return shard_of[args[0]].grad  # the full one is gone, and these can be clipped
        if name in _HARMLESS:
            with as_plain_tensors():
                return func(*args, **(kwargs or {}))
        for each in tree_leaves((args, kwargs)):
            for rescuer in cls.rescuers:
                if isinstance(each, AbsentParameter):
                    rescuer.rescue(each)
            if isinstance(each, AbsentParameter):
                raise RuntimeError(
                    f"this parameter of shape {tuple(each.shape)} is sharded, and this rank holds "
                    "only a piece of it. Call the wrapper and not its .module, or have all ranks "
                    "use it inside `with model.gathered():`"
                )
        with as_plain_tensors():
            return func(*args, **(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded parameter of shape {tuple(self.shape)}: see it in model.gathered()>"
