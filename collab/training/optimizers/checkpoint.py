"""An optimizer's checkpoint: torch's own layout, and one more entry under "collab"."""

import warnings
from collections.abc import Hashable, Mapping
from copy import deepcopy
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from collab.communication import Communicator
from collab.compression.saved import require_saved_by

if TYPE_CHECKING:
    from collab.training.optimizers.base import CompressedOptimizer

VERSION = 1
_MASK = "exp_avg_mask"


def header(kind: str, comm: Communicator) -> dict[str, Any]:
    return {"version": VERSION, "kind": kind, "world_size": int(comm.size), "rank": int(comm.rank)}


def check_header(saved: Any, kind: str) -> None:
    require_saved_by(saved, "kind", kind, VERSION)


def errors_carry_over(
    saved: Mapping[str, Any],
    comm: Communicator,
    moment: Hashable,
    loss: str = "the compression errors are reset to zero",
) -> bool:
    """Whether every rank has its own checkpoint. If not all start afresh, and this says why.

    The ranks must agree: errors kept on some and dropped on others would not add up.
    """
    resized = saved["world_size"] != comm.size
    own = not resized and saved["rank"] == comm.rank
    if comm.allreduce(own, "min", signature=moment):
        return True
    reason = (
        f"the checkpoint was saved with {saved['world_size']} ranks and there are now {comm.size}"
        if resized
        else "not every rank was given the checkpoint that it saved itself"
    )
    warnings.warn(
        f"{reason}, so {loss}. Training goes on, but not bit for bit: that needs the same rank "
        "count and one state_dict() for each rank.",
        stacklevel=4,
    )
    return False


def save(optimizer: "CompressedOptimizer", base: dict[str, Any]) -> dict[str, Any]:
    progress = optimizer._progress
    groups = [{key: group[key] for key in group if key != _MASK} for group in base["param_groups"]]
    own = header(type(optimizer).__name__, optimizer.comm) | {
        "progress": asdict(progress),
        "reducer": optimizer.reducer.state_dict() if progress.compressing else None,
    }
    return base | plain({"state": base["state"], "param_groups": groups, "collab": own})


def load(optimizer: "CompressedOptimizer", saved: Mapping[str, Any]) -> None:
    """Everything that can fail comes first, so a refused checkpoint changes nothing."""
    own: Any = saved.get("collab") if isinstance(saved, Mapping) else None
    check_header(own, type(optimizer).__name__)
    progress = type(optimizer._progress)(**deepcopy(own["progress"]))
    states = states_by_parameter(optimizer.param_groups, saved)
    shapes = [param.shape for param, state in states.items() if not state["exact"]]
    reducer = optimizer._channel.new_reducer(shapes)
    moment = f"checkpoint of step {progress.steps}"
    if not progress.compressing:
        optimizer.comm.allreduce(True, "min", signature=moment)
    elif errors_carry_over(own, optimizer.comm, moment):
        reducer.load_state_dict(own["reducer"])

    groups = [
        group | ({_MASK: live[_MASK]} if _MASK in live else {})
        for group, live in zip(saved["param_groups"], optimizer.param_groups, strict=True)
    ]
    with torch.no_grad(), optimizer.comm.uninterrupted():
        # torch would round the state to each parameter's dtype, so it is given the groups only.
        torch.optim.Optimizer.load_state_dict(optimizer, {"state": {}, "param_groups": groups})
        for live, group in zip(optimizer.param_groups, groups, strict=True):
            if _MASK in group:
                live[_MASK] = group[_MASK]  # the caller's own tensor, and not torch's copy
        for param, state in states.items():
            if "local_weights" in state:
                param.copy_(state.pop("local_weights"))
        optimizer.state.update(states)
        optimizer._progress = progress
        optimizer._channel.adopt(reducer)
        optimizer._lay_out()


def require_same_groups(groups: list[dict[str, Any]], saved: Mapping[str, Any]) -> None:
    counts = [[len(group["params"]) for group in each] for each in (saved["param_groups"], groups)]
    if counts[0] != counts[1]:
        raise ValueError(
            f"the checkpoint's groups have {counts[0]} parameters, and this optimizer's {counts[1]}"
        )


def states_by_parameter(
    groups: list[dict[str, Any]], saved: Mapping[str, Any]
) -> dict[torch.Tensor, dict[str, Any]]:
    require_same_groups(groups, saved)
    states = {}
    for old, live in zip(saved["param_groups"], groups, strict=True):
        for index, param in zip(old["params"], live["params"], strict=True):
            if not (state := saved["state"].get(index)):
                continue
            for name, value in state.items():
                if isinstance(value, torch.Tensor) and value.shape != param.shape:
                    raise ValueError(
                        f"parameter {index} has shape {tuple(param.shape)}, but its {name} in the "
                        f"checkpoint has shape {tuple(value.shape)}"
                    )
            states[param] = plain(state)
    return states


def plain(value: Any) -> Any:
    """A copy without NumPy's numbers, which schedules leave behind and `weights_only` refuses."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value.item() if isinstance(value, np.generic) else deepcopy(value)
