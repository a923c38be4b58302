"""From what a user gives as a method to a reducer and an optimizer. Only building needs torch."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from collab.cluster.shipping import Ref
from collab.compression import METHODS, Reducer, as_reducer
from collab.compression.compressor import is_compressor, require_compressor
from collab.experiments.arguments import distinct, require_name
from collab.experiments.workloads import Workload

#: The methods that bring their own optimizer, and whose learning rate they take.
OPTIMIZERS = {
    "adam": "adam",
    "naive-adam": "adam",
    "1bit-adam": "adam",
    "01-adam": "adam",
    "lamb": "lamb",
    "1bit-lamb": "lamb",
}
#: Those that cannot start without some uncompressed steps.
NEED_WARMUP = ("naive-adam", "1bit-adam", "01-adam", "1bit-lamb")
_SHAPES = (
    "A method is a name, a compressor, a reducer factory `lambda comm: ...` or an optimizer "
    "factory `lambda params, comm: ...`."
)


def labelled(methods: Any) -> dict[str, Any]:
    """Each method under its label, checked as far as can be without the ranks."""
    if not isinstance(methods, Mapping):
        names = distinct(
            "methods", [methods] if isinstance(methods, str) else methods, '["fp32", "1bit"]'
        )
        if odd := [name for name in names if not isinstance(name, str)]:
            raise TypeError(
                f"a list of methods holds names only, so {odd[0]!r} needs a label: "
                'methods={"fp32": "fp32", "mine": ...}'
            )
        methods = {name: name for name in names}
    for label in distinct("methods", methods, '{"exact": "fp32"}'):
        if not (isinstance(label, str) and label):
            raise TypeError(f"a method's label must be text, not {label!r}")
        if not isinstance(methods[label], Ref):
            makes_optimizer(label, methods[label])
    return dict(methods)


def makes_optimizer(label: str, spec: Any) -> bool:
    """Whether `spec` is an optimizer factory: it needs two arguments, and a reducer's needs one."""
    if isinstance(spec, str):
        require_name("method", spec, [*METHODS, *OPTIMIZERS])
        return False
    if is_compressor(spec) or hasattr(spec, "encode") or hasattr(spec, "decode"):
        require_compressor(spec)
        return False
    if not isinstance(spec, type) and (isinstance(spec, Reducer) or hasattr(spec, "param_groups")):
        raise TypeError(f"method {label!r} has state, and every run needs a new one. {_SHAPES}")
    if not callable(spec):
        raise TypeError(f"method {label!r} is {spec!r:.60}. {_SHAPES}")
    needed = [
        parameter
        for parameter in inspect.signature(spec).parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    names = [parameter.name for parameter in needed]
    if (
        len(needed) not in (1, 2)
        or any(parameter.kind is parameter.KEYWORD_ONLY for parameter in needed)
        or names[-1] in ("params", "parameters")
        or "comm" in names[:-1]
    ):
        raise TypeError(f"method {label!r} needs the arguments ({', '.join(names)}). {_SHAPES}")
    return len(needed) == 2


@dataclass
class Method:
    """With no `reducer`, the optimizer takes local gradients and communicates by itself."""

    optimizer: Any
    reducer: Any = None

    @property
    def communicator(self) -> Any:
        """Whichever of the two holds the errors and the codec's clock."""
        return self.optimizer if self.reducer is None else self.reducer


def build(
    comm: Any,
    label: str,
    spec: Any,
    workload: Workload,
    params: list[Any],
    *,
    lr: float | None,
    warmup: int,
    seed: int,
) -> Method:
    def reducer(spec: Any) -> Any:
        return as_reducer(comm, spec, shapes=[param.shape for param in params], seed=seed)

    if makes_optimizer(label, spec):
        optimizer = _checked(f"method {label!r}", spec(params, comm))
        is_stock = type(optimizer).__module__.startswith("torch.optim")
        method = Method(optimizer, reducer("fp32") if is_stock else None)
    elif spec in ("adam", "naive-adam"):
        averaging = reducer("fp32" if spec == "adam" else "1bit")
        method = Method(_local("adam", workload, params), averaging)
    elif isinstance(spec, str) and spec in OPTIMIZERS:
        method = Method(_communicating(spec, params, comm, workload.rate(OPTIMIZERS[spec]), warmup))
    else:
        method = Method(_local(workload.optimizer, workload, params), reducer(spec))
    if lr is not None:
        for group in method.optimizer.param_groups:
            group["lr"] = lr
    return method


def _local(optimizer: Any, workload: Workload, params: list[Any]) -> Any:
    import torch

    if optimizer == "sgd":
        return _SGD(params, workload.rate("sgd"))
    if optimizer == "adam":
        return torch.optim.Adam(params, workload.rate("adam"))
    return _checked("the workload's optimizer", optimizer(params))


def _communicating(name: str, params: list[Any], comm: Any, lr: float, warmup: int) -> Any:
    from collab.training import OneBitAdam, OneBitLamb, ZeroOneAdam

    if name == "1bit-adam":
        return OneBitAdam(params, comm, lr=lr, freeze_step=warmup)
    if name == "01-adam":
        # Exact for as long as the others; after that, twice the local steps every `warmup` steps.
        schedule = ("var_update_scaler", "var_freeze_step", "local_step_scaler")
        options: dict[str, Any] = dict.fromkeys(schedule, warmup)
        return ZeroOneAdam(params, comm, lr=lr, **options)
    never = 2**62
    return OneBitLamb(params, comm, lr=lr, freeze_step=never if name == "lamb" else warmup)


def _checked(who: str, optimizer: Any) -> Any:
    if not all(hasattr(optimizer, name) for name in ("step", "param_groups")):
        raise TypeError(f"{who} returned {optimizer!r:.60}, which is not an optimizer. {_SHAPES}")
    return optimizer


class _SGD:
    """Making any torch.optim optimizer imports torch's compiler, which takes seconds a rank."""

    def __init__(self, params: list[Any], lr: float) -> None:
        self.param_groups: list[dict[str, Any]] = [{"params": params, "lr": lr}]

    def step(self) -> None:
        (group,) = self.param_groups
        for param in group["params"]:
            param.detach().add_(param.grad, alpha=-group["lr"])
