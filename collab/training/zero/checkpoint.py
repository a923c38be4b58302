"""Full state dicts. They have torch's own layout, so they do not depend on n or on the stage."""

from collections.abc import Mapping
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from collab.torch_private import IncompatibleKeys
from collab.training.optimizers.checkpoint import VERSION, check_header, plain
from collab.training.replicas import from_root
from collab.training.zero.parameter import ShardedParameter
from collab.training.zero.registry import Registry
from collab.training.zero.requirements import OWNER

_KIND = "a sharded optimizer"


def of_module(module: nn.Module, registry: Registry) -> dict[str, Any]:
    """Gathered one parameter at a time, so that the device never holds more than one."""
    registry.settle("full_state_dict()")
    full = {entry.name: _joined(registry, entry, entry.shard) for entry in registry.entries}
    state = module.state_dict(keep_vars=True)
    names = {key: entry.name for key, value in state.items() if (entry := registry.find(value))}
    for key, value in state.items():
        state[key] = None if key in names else _on_host(value)
    state, names = from_root(registry.comm, (state, names))  # buffers are each rank's own
    state.update({key: full[name] for key, name in names.items()})
    return state


@torch.no_grad()
def into_module(module: nn.Module, registry: Registry, state: Any, strict: bool) -> Any:
    """Everything that can fail comes first, so a refused state changes nothing."""
    if not isinstance(state, Mapping):
        raise TypeError(f"a state dict is a dict of tensors, not a {type(state).__name__}")
    live = module.state_dict(keep_vars=True)
    missing, unexpected = [k for k in live if k not in state], [k for k in state if k not in live]
    if strict and (missing or unexpected):
        raise ValueError(
            f"this is not the state of this module: it lacks {_few(missing)}, and of what the "
            f"module does not have it holds {_few(unexpected)}"
        )
    shared = [key for key in live if key in state]
    for key in shared:
        if isinstance(live[key], Tensor):
            _require_shape(key, state[key], live[key].shape)
    others: Any = type(live)((key, state[key]) for key in shared if not registry.find(live[key]))
    others._metadata = getattr(state, "_metadata", None)
    with registry.comm.uninterrupted():
        module.load_state_dict(others, strict=False)
        for key in shared:
            if entry := registry.find(live[key]):
                entry.shard.copy_(entry.own_piece(state[key]))
        registry.hide_unusable()
    return IncompatibleKeys(missing, unexpected)


def of_optimizer(optimizer: Optimizer, registry: Registry) -> dict[str, Any]:
    """Whatever is not cut into pieces, such as step counts and settings, is rank 0's."""
    entries, local = _entries_of(optimizer, registry), optimizer.state_dict()
    pieces, state = {}, dict[int, dict[str, Any]]()
    for index in sorted(local["state"]):
        for name, value in local["state"][index].items():
            if is_piece := isinstance(value, Tensor) and value.shape == entries[index].shard.shape:
                pieces[index, name] = value
            state.setdefault(index, {})[name] = None if is_piece else _on_host(value)
    groups = [{key: group[key] for key in group if key != OWNER} for group in local["param_groups"]]
    dtypes = {place: piece.dtype for place, piece in pieces.items()}
    state, groups, dtypes = from_root(registry.comm, (state, plain(groups), dtypes))
    # A 0-d parameter's moments have the shape of a step count, so the shape cannot tell them apart.
    scalars = {name for own in state.values() for name in own if _is_scalar(own[name])}
    for (index, name), dtype in dtypes.items():
        entry, piece = entries[index], pieces.get((index, name))
        if piece is None:  # an interrupt came before this rank's first step
            piece = torch.zeros_like(entry.piece, dtype=dtype)
        state[index][name] = _joined(registry, entry, piece)
    header = {"version": VERSION, "kind": _KIND, "scalars": sorted(scalars)}
    header["optimizer"] = type(optimizer).__name__
    return {"state": state, "param_groups": groups, "collab": header}


def into_optimizer(optimizer: Optimizer, registry: Registry, saved: Any) -> None:
    """The state of a plain optimizer over the full parameters is taken too."""
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise ValueError("this is not the state of an optimizer: it needs state and param_groups")
    scalars = ["step", "mu_product", "eta", "mu"]  # those of torch's own optimizers
    if "collab" in saved:
        check_header(saved["collab"], _KIND)
        scalars, theirs = saved["collab"]["scalars"], saved["collab"]["optimizer"]
        if theirs != type(optimizer).__name__:
            raise ValueError(f"this state was saved by {theirs}, not {type(optimizer).__name__}")
    counts = [
        [len(group["params"]) for group in groups]
        for groups in (saved["param_groups"], optimizer.param_groups)
    ]
    if counts[0] != counts[1]:
        raise ValueError(
            f"the checkpoint's groups have {counts[0]} parameters, and this optimizer's {counts[1]}"
        )
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    state: dict[int, dict[str, Any]] = {}
    for index, entry in zip(indices, _entries_of(optimizer, registry), strict=True):
        for name, value in saved["state"].get(index, {}).items():
            if isinstance(value, Tensor) and not (name in scalars and _is_scalar(value)):
                if "collab" not in saved and value.shape == entry.shard.shape != entry.shape:
                    raise ValueError(
                        "this state holds only one rank's shards: save the model's "
                        "full_optimizer_state_dict(optimizer), and not optimizer.state_dict()"
                    )
                _require_shape(f"{name} of {entry.name}", value, entry.shape)
                value = entry.own_piece(value)
            state.setdefault(index, {})[name] = plain(value)  # a view would keep the whole alive
    with registry.comm.uninterrupted():
        optimizer.load_state_dict({"state": state, "param_groups": saved["param_groups"]})


def _entries_of(optimizer: Optimizer, registry: Registry) -> list[ShardedParameter]:
    entries = []
    for group in optimizer.param_groups:
        for param in group["params"]:
            entry = registry.find(param)
            if entry is None or entry.shard is not param:
                raise ValueError("this optimizer was not made from this model's parameters()")
            entries.append(entry)
    return entries


def _joined(registry: Registry, entry: ShardedParameter, piece: Tensor) -> Tensor:
    rows = registry.comm.allgather(piece.detach(), signature=f"the full {entry.name}")
    return entry.unpadded(rows).to("cpu", copy=True)


def _on_host(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy(value)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.ndim


def _require_shape(name: str, value: Any, shape: torch.Size) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} in the checkpoint is a {type(value).__name__}, not a tensor")
    if value.shape != shape:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)} in the checkpoint, and needs {tuple(shape)}"
        )


def _few(keys: list[Any]) -> str:
    more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
    return ", ".join(map(repr, keys[:3])) + more if keys else "nothing"
