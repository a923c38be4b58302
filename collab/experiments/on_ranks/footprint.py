"""An estimate of the memory that training a workload takes, made without taking it."""

import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from collab.experiments.methods import brings_optimizer
from collab.experiments.on_ranks.batches import map_tensors, rows_in
from collab.experiments.on_ranks.free_memory import require_memory
from collab.experiments.on_ranks.trainer import Task


def require_memory_to_train(task: Task) -> None:
    """Raise on all ranks unless the model and a batch fit. All ranks call this."""
    comm, workload, specs = task.comm, task.workload, task.specs.values()
    # Copies of the trained parameters: the gradient; Adam's moments and its step's temporary;
    # and the reducer's scratch, errors and intermediate values.
    copies = 1 + 3 * (workload.optimizer != "sgd" or any(map(brings_optimizer, specs)))
    copies += 1 if all(spec in ("fp32", "adam") for spec in specs) else 6

    def require_for(model: nn.Module, whole_copies: int) -> int:
        tensors = [*model.parameters(), *model.buffers()]
        whole = whole_copies * sum(tensor.nbytes for tensor in tensors)
        needed = whole + copies * sum(tensor.nbytes for tensor in tensors if tensor.requires_grad)
        what = f"a model of {sum(tensor.numel() for tensor in tensors):,} parameters"
        on_host = 0 if comm.device == "cpu" else whole  # it is built there
        require_memory(comm, what, "use a smaller model, or fewer ranks", needed, on_host)
        return needed

    require_for(_without_memory(workload.model), 2)  # the kept start, and the one that trains
    model = task.new_model(seed=0)
    rows = task.data.rows
    needed = require_for(model, 0) + rows * bytes_for_a_row(task, model)
    require_memory(comm, f"a batch of {rows:,} rows", "use a smaller batch_size", needed)


class _WithoutValues(TorchFunctionMode):
    """Skips normal draws, which on the meta device would import torch's compiler, for seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.randn:
            return torch.empty(*args, **{k: v for k, v in kwargs.items() if k != "generator"})
        if func in (nn.init.normal_, Tensor.normal_):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


def _without_memory(source: Any) -> nn.Module:
    """The model on torch's meta device; or an empty one, if it can only be built for real."""
    if not isinstance(source, nn.Module) and not hasattr(source, "cache_info"):  # a cache keeps it
        quiet = warnings.catch_warnings(action="ignore")
        with suppress(Exception), quiet, torch.device("meta"), _WithoutValues():
            source = source()
    return source if isinstance(source, nn.Module) else nn.Module()


def bytes_for_a_row(task: Task, model: nn.Module) -> int:
    """What a row adds to the batch and to what backward keeps, from two tiny batches."""

    def kept_for(rows: int) -> int:
        kept: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            kept[storage.data_ptr()] = storage.nbytes()
            return tensor.detach()

        chosen = torch.arange(rows) % rows_in(task.data.example)
        # A model that fails here fails in the trial too, which says so better.
        with suppress(Exception), saved_tensors_hooks(note, lambda tensor: tensor):
            task.score(model, map_tensors(lambda part: note(part[chosen]), task.data.example))
        return sum(kept.values())

    return max(kept_for(4) - kept_for(2), 0) // 2  # batch normalisation cannot train on one row
