"""The methods that the training sweeps accept: those of `collab.compression`, and optimizers."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from collab.arguments import require_name
from collab.cluster.shipping import Ref
from collab.compression import METHODS
from collab.compression.compressor import require_compressor
from collab.compression.registry import kind_of
from collab.experiments.arguments import distinct


class NamedOptimizer(NamedTuple):
    """Either torch's Adam after a `reducer`, or the class `optimizer` of `collab.training`."""

    rate: str = ""  # which of the workload's learning rates it takes
    reducer: str | None = None
    optimizer: str | None = None
    warmup_options: tuple[str, ...] = ()  # the class's options that are set to the warm-up's length
    options: Mapping[str, Any] = {}
    periodic: bool = False  # it communicates only now and then
    warms_up: bool = True  # it averages exactly during a sweep's warm-up


def _local_steps(**options: Any) -> NamedOptimizer:
    """DiLoCo around the workload's own optimizer."""
    return NamedOptimizer(optimizer="DiLoCo", options=options, periodic=True, warms_up=False)


OPTIMIZERS = {
    "adam": NamedOptimizer("adam", reducer="fp32"),
    "naive-adam": NamedOptimizer("adam", reducer="1bit"),
    "1bit-adam": NamedOptimizer("adam", optimizer="OneBitAdam", warmup_options=("freeze_step",)),
    # Exact for as long as the others; after that, twice the local steps every `warmup` steps.
    "01-adam": NamedOptimizer(
        "adam",
        optimizer="ZeroOneAdam",
        warmup_options=("var_update_scaler", "var_freeze_step", "local_step_scaler"),
        periodic=True,
    ),
    "lamb": NamedOptimizer("lamb", optimizer="OneBitLamb", options={"freeze_step": 2**62}),  # never
    "1bit-lamb": NamedOptimizer("lamb", optimizer="OneBitLamb", warmup_options=("freeze_step",)),
    "local-sgd": _local_steps(outer_lr=1, outer_momentum=0),
    "diloco": _local_steps(),
    "diloco-int8": _local_steps(reducer="int8"),
    "diloco-1bit": _local_steps(reducer="1bit"),
    "streaming-diloco": _local_steps(fragments=4),
    "demo": NamedOptimizer("demo", optimizer="DeMo", warms_up=False),
}
LOCAL_STEPS = 20  # between two meetings of the methods that take them
FORMS = (
    "A method is a name, a compressor, a reducer factory `lambda comm: ...` or an optimizer "
    "factory `lambda params, comm: ...`."
)


def named_optimizer(spec: Any) -> NamedOptimizer | None:
    return OPTIMIZERS.get(spec) if isinstance(spec, str) else None


def is_optimizer_factory(spec: Any) -> bool:
    return kind_of(spec) == "function"


def brings_optimizer(spec: Any) -> bool:
    return bool(named_optimizer(spec)) or is_optimizer_factory(spec)


def skips_warmup(spec: Any) -> bool:
    named = named_optimizer(spec)
    return not named.warms_up if named else is_optimizer_factory(spec)


def takes_local_steps(spec: Any) -> bool:
    named = named_optimizer(spec)
    return named is not None and named.optimizer == "DiLoCo"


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
            require_method(label, methods[label])
    return dict(methods)


def require_method(label: str, spec: Any) -> None:
    kind = kind_of(spec)
    if kind == "name":
        require_name("method", spec, [*METHODS, *OPTIMIZERS])
    elif hasattr(spec, "encode") or hasattr(spec, "decode"):
        require_compressor(spec)
    elif kind == "reducer" or (hasattr(spec, "param_groups") and not isinstance(spec, type)):
        raise TypeError(f"method {label!r} has state, and every run needs a new one. {FORMS}")
    elif not callable(spec):
        raise TypeError(f"method {label!r} is {spec!r:.60}. {FORMS}")
    else:
        names = [
            name
            for name, parameter in inspect.signature(spec).parameters.items()
            if parameter.default is parameter.empty and not str(parameter).startswith("*")
        ]
        if not (kind and names) or names[-1] in ("params", "parameters") or "comm" in names[:-1]:
            raise TypeError(f"method {label!r} needs the arguments ({', '.join(names)}). {FORMS}")
