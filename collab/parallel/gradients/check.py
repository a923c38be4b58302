"""The gradient check: one step of a parallel model, held against the same step in one process.

A gradient that is a constant factor off hardly shows in a loss curve, since Adam divides it out.
So the check compares the gradients themselves, and asks of each wrong one what would put it right.
"""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from collab.communication import Communicator
from collab.communication.mesh import Mesh
from collab.costs.units import name_ranks
from collab.parallel.gradients.causes import Reference, cause, rms
from collab.parallel.gradients.pieces import Values, locate, values_of

Step = Callable[[Any], Any]


@dataclass(frozen=True, repr=False)
class GradientReport:
    """True if every gradient matches. It is the same on all ranks."""

    causes: dict[str, str]  # for each parameter that differs, by its name in the whole model
    checked: int
    notes: list[str]

    def __bool__(self) -> bool:
        return not self.causes

    def __repr__(self) -> str:
        heading = f"✗ {len(self.causes)} of {self.checked} gradients differ from one process's."
        lines = [heading if self.causes else f"✓ All {self.checked} gradients match one process's."]
        for words in dict.fromkeys(self.causes.values()):
            names = [name for name, its in self.causes.items() if its == words]
            more = f" and {len(names) - 6} more" if len(names) > 6 else ""
            lines += [f"  {', '.join(names[:6])}{more}", f"      {words}"]
        return "\n".join([*lines, *self.notes])


def check_gradients(
    model: nn.Module,
    whole: nn.Module,
    mesh: Mesh | Communicator,
    step: Step,
    whole_step: Step | None = None,
    *,
    tolerance: float | None = None,
) -> GradientReport:
    """Compare the gradients of `step(model)` with those of `whole_step(whole)`. All ranks call it.

    `model` is this rank's part of `whole`, and `mesh` has all ranks that hold a part. A step
    returns its loss, or runs backward itself. Where `step` takes only this rank's share of the
    batch, `whole_step` must take all of it. `tolerance` is a share of a gradient's norm.
    The model's gradients are cleared, and `whole` is left as it is.
    """
    _check_arguments(model, whole, mesh, step, whole_step or step, tolerance)
    comm = (mesh.comm if isinstance(mesh, Mesh) else mesh)._unrecorded
    axes = mesh.shape if isinstance(mesh, Mesh) else {comm._group.axis or "the group": comm.size}
    dtypes = {p.dtype for m in (model, whole) for p in m.parameters() if p.is_floating_point()}
    dtype = max(dtypes, key=lambda each: torch.finfo(each).eps)
    tolerance = tolerance or torch.finfo(dtype).eps ** 0.5

    references, whole_loss = _in_one_process(whole, whole_step or step, dtype, tolerance, comm)
    own, loss = _run(model, step, dtype)
    pieces, strays = locate(own, references)

    causes = _of_strays(strays, references, comm)
    notes = ["Weights that differ spoil the other gradients: mend those first."] * bool(causes)
    for name, reference in references.items():
        # Every rank's piece in its place in the whole. The mask tells a zero from what is not held.
        mine = np.zeros((2, reference.gradient.size))
        for index, gradient in pieces[name]:
            mine[0, index], mine[1, index] = gradient, 1
        gradients, held = comm.allgather(mine).swapaxes(0, 1)
        if name not in causes and (words := cause(gradients, held > 0, reference, axes)):
            causes[name] = words
    if causes:
        notes += _of_loss(comm.allgather(np.array(loss)), whole_loss, tolerance)
    if faint := [name for name, reference in references.items() if reference.is_faint]:
        notes.append(f"Too near zero to show a wrong factor: the gradient of {', '.join(faint)}.")
    return GradientReport(causes, len({*references, *causes}), notes)


def _run(model: nn.Module, step: Step, dtype: torch.dtype) -> tuple[dict[str, Values], float]:
    """Each parameter's values and gradient after one step, and the loss if the step returns it."""
    model.zero_grad()
    try:
        with torch.enable_grad():
            loss = step(model)
            has_run_backward = any(p.grad is not None for p in model.parameters())
            if isinstance(loss, Tensor) and loss.requires_grad and not has_run_backward:
                loss.backward()
        found = {name: values_of(p, dtype) for name, p in model.named_parameters()}
    finally:
        model.zero_grad()
    return found, loss.item() if isinstance(loss, Tensor) and loss.numel() == 1 else np.nan


def _in_one_process(
    whole: nn.Module, step: Step, dtype: torch.dtype, tolerance: float, comm: Communicator
) -> tuple[dict[str, Reference], float]:
    """The right gradients, once it is sure that there is one right answer."""
    (found, loss), (again, _) = (_run(copy.deepcopy(whole), step, dtype) for _ in range(2))
    sizes = np.array([rms(each.gradient) for each in found.values()])
    if not (np.isfinite(sizes).all() and sizes.any()):
        raise ValueError(
            "in one process the gradients are all zero, or not finite, so there is nothing to "
            "compare with. A step must run the model that it is given, and return the loss"
        )
    noise = 4 * tolerance**2 * sizes.max()  # what rounding leaves where the truth is zero
    references = {
        name: Reference(each.weights, each.gradient.ravel(), tolerance, noise)
        for name, each in found.items()
    }
    if not all(references[name].matches(each.gradient.ravel()) for name, each in again.items()):
        raise ValueError(
            "two steps in one process give different gradients. Put both models in eval() to "
            "switch dropout off, and make the batch outside the step"
        )
    everyones = comm.allgather(sizes, signature="the whole model's parameters")
    if unlike := np.flatnonzero(
        ~np.isclose(everyones, everyones[0], tolerance, noise).all(1)
    ).tolist():
        raise ValueError(
            f"the one-process step gives other gradients on {name_ranks(unlike, ' and ')} than on "
            "rank 0. All ranks need the same whole model and the same whole batch: seed them "
            "alike, and if step takes a share of the batch, pass a whole_step that takes all of it"
        )
    return references, loss


def _of_strays(
    strays: list[str], references: dict[str, Reference], comm: Communicator
) -> dict[str, str]:
    """The parameters whose weights, on some rank, are found nowhere in the whole model."""
    texts = comm.allgatherv(np.frombuffer(json.dumps(strays).encode(), np.uint8))
    everyones = [json.loads(text.tobytes()) for text in texts]
    causes = {}
    for name in dict.fromkeys(name for names in everyones for name in names):
        ranks = [rank for rank, names in enumerate(everyones) if name in names]
        words = f"its weights on {name_ranks(ranks, ' and ')} are no slice of the whole model's"
        is_mixed = name in references and len(ranks) < comm.size
        causes[name] = f"different between replicas: {words}" if is_mixed else words
    return causes


def _of_loss(losses: np.ndarray, whole: float, tolerance: float) -> list[str]:
    """A rank may have the whole loss, or a share of it that is to be averaged or summed."""
    if np.isnan([*losses, whole]).any():
        return []
    if np.isclose(losses.mean() * np.arange(1, len(losses) + 1), whole, tolerance, 0).any():
        return ["The loss is right, so look at the backward pass, from the last wrong layer on."]
    return [
        f"The loss differs too: {losses.mean():.6g} in the mean over the ranks, against "
        f"{whole:.6g}. Look at the forward pass and the batch first."
    ]


def _check_arguments(
    model: Any, whole: Any, mesh: Any, step: Any, whole_step: Any, tolerance: Any
) -> None:
    for name, value, kind, wanted in (
        ("model", model, isinstance(model, nn.Module), "a torch module"),
        ("whole", whole, isinstance(whole, nn.Module), "a torch module"),
        ("mesh", mesh, isinstance(mesh, Mesh | Communicator), "a Mesh or a Communicator"),
        ("step", step, callable(step), "a function of the model"),
        ("whole_step", whole_step, callable(whole_step), "a function of the model"),
    ):
        if not kind:
            raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}")
    if not (tolerance is None or (isinstance(tolerance, Real) and 0 < float(tolerance) < 0.2)):
        raise ValueError(f"tolerance must be above 0 and below 0.2, not {tolerance!r}")
    if not any(p.requires_grad for p in whole.parameters()):
        raise ValueError("whole has no parameter that takes a gradient")
    for part in whole.modules():
        among = getattr(part, "comm", None)
        if hasattr(part, "_sharded_by") or (isinstance(among, Communicator) and among.size > 1):
            raise ValueError(
                f"whole must run in one process, and its {type(part).__name__} is split among "
                "ranks: pass the model first, and second a copy made before it was wrapped"
            )
