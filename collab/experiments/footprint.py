"""An estimate of the memory that training a workload takes, made without taking it."""

import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from collab.experiments import methods, room
from collab.experiments.trainer import Task

# In copies of the parameters. Every method has the kept start, the model and its gradient.
_MODEL_COPIES = 3
_OPTIMIZER_COPIES = 3  # two moments, and the step's temporary
_EXACT_COPIES, _ONE_BIT_COPIES, _OTHER_REDUCER_COPIES = 1, 5, 7
_TRIAL_ROWS = 2  # batch normalisation cannot train on one


def require_room(task: Task, specs: dict[str, Any]) -> None:
    """Raise `NoRoom` on all ranks unless the hungriest method fits. All ranks call this."""
    comm, workload = task.comm, task.workload
    copies = max(_copies(label, spec, workload.optimizer) for label, spec in specs.items())

    def require_for(model: nn.Module | None, held: int) -> int:
        """`held` copies of the model exist already."""
        tensors = [*model.parameters(), *model.buffers()] if model is not None else []
        whole = sum(tensor.nbytes for tensor in tensors)
        trained = sum(tensor.nbytes for tensor in tensors if tensor.requires_grad)
        needed = (2 - held) * whole + (copies - 2) * trained
        what = f"a model of {sum(tensor.numel() for tensor in tensors):,} parameters"
        on_host = 0 if held or comm.device == "cpu" else 2 * whole  # it is built there
        room.require(comm, what, "use a smaller model, or fewer ranks", needed, on_host)
        return needed

    require_for(_outline(workload.model), held=0)
    model = task.new_model(seed=0)
    for_model = require_for(model, held=2)
    rows = workload.batch_size or len(task.shard[0])
    needed = for_model + rows * _bytes_for_a_row(task, model)
    room.require(comm, f"a batch of {rows:,} rows", "use a smaller batch_size", needed)


def _copies(label: str, spec: Any, optimizer: Any) -> int:
    name = spec if isinstance(spec, str) else None
    stateful = optimizer != "sgd" or name in methods.OPTIMIZERS
    stateful = stateful or methods.makes_optimizer(label, spec)
    if name in ("fp32", "adam"):
        reducer = _EXACT_COPIES
    elif name in ("1bit", "1bit-no-ef", *methods.OPTIMIZERS):
        reducer = _ONE_BIT_COPIES
    else:
        reducer = _OTHER_REDUCER_COPIES
    return _MODEL_COPIES + stateful * _OPTIMIZER_COPIES + reducer


class _WithoutValues(TorchFunctionMode):
    """Drawing normal values on the meta device would import torch's compiler, for seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.randn:
            return torch.empty(*args, **{k: v for k, v in kwargs.items() if k != "generator"})
        if func in (nn.init.normal_, Tensor.normal_):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


def _outline(source: Any) -> nn.Module | None:
    """The model with shapes but no memory, unless it can only be built for real."""
    if isinstance(source, nn.Module):
        return source
    if hasattr(source, "cache_info"):  # it would keep the outline, and give that out for ever
        return None
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        with torch.device("meta"), _WithoutValues():
            model = source()
        return model if isinstance(model, nn.Module) else None
    return None


def _bytes_for_a_row(task: Task, model: nn.Module) -> int:
    """What a row adds to the batch and to what backward keeps, from two tiny batches."""

    def kept_for(rows: int) -> int:
        kept: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            kept[storage.data_ptr()] = storage.nbytes()
            return tensor.detach()

        chosen = torch.arange(rows) % len(task.shard[0])
        inputs, targets = (note(part[chosen]) for part in task.shard)
        # A model that fails here fails in the trial too, which says so better.
        with suppress(Exception), saved_tensors_hooks(note, lambda tensor: tensor):
            task.loss(model(inputs), targets)
        return sum(kept.values())

    return max(kept_for(2 * _TRIAL_ROWS) - kept_for(_TRIAL_ROWS), 0) // _TRIAL_ROWS
