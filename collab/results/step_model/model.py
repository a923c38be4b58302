"""Step time = compute + codec + rounds * latency + bytes / speed, worked out over a grid."""

import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import pandas as pd

from collab.arguments import require_choice
from collab.costs import cost, format_seconds
from collab.costs.formulas import Cost
from collab.costs.units import parse_seconds
from collab.results import provenance
from collab.results.result import Result

SPEEDS_GBIT_S = (*(k * 10.0**power for power in range(-1, 3) for k in (1, 2, 3, 5)), 1000.0)
RANK_COUNTS = tuple(2**power for power in range(1, 11))

# How many exchanges these make in `local_steps` steps.
_LOCAL = {"local-sgd": 1, "diloco": 1, "diloco-int8": 1, "diloco-1bit": 1, "streaming-diloco": 4}
# How the traffic of the built-in methods and compressors grows with the rank count.
_SCHEMES = {
    "two-stage": (  # which sends what a ring allreduce of its payload would
        *("fp32", "1bit", "1bit-no-ef", "fp16", "bf16", "int8", "fp8", "qsgd"),
        *("adam", "naive-adam", "1bit-adam", "lamb", "1bit-lamb"),
        *_LOCAL,
        *("OneBit", "Float16", "BFloat16", "Int8", "Float8", "QSGD"),
    ),
    "two allreduces": ("powersgd",),
    "allgather": ("topk", "randk", "demo", "TopK", "RandomK"),
}


class StepCosts(NamedTuple):
    """What a step of one method costs, whatever the link. Times are in seconds."""

    name: str
    compute: float
    codec: float
    scheme: str
    payload: float  # the bytes of one rank's gradient, once compressed
    exchanges: float = 1  # in a step, on average


def _exchange(scheme: str, payload: float, n: int) -> Cost:
    if scheme == "allgather":
        return cost("allgather", "ring", n * payload, n)
    if scheme == "two allreduces":
        half = cost("allreduce", "ring", payload / 2, n)
        return half + half
    return cost("allreduce", "ring", payload, n)


def _assumed(
    parameters: Any, compute: str | float, codec: str | float
) -> tuple[list[StepCosts], str]:
    if not isinstance(parameters, Real) or not 1 <= float(parameters) <= 1e15:
        raise ValueError(f"parameters must be a count such as 25_000_000, not {parameters!r}")
    size, computing, coding = 4 * float(parameters), parse_seconds(compute), parse_seconds(codec)
    methods = [
        StepCosts("fp32", computing, 0.0, "two-stage", size),
        StepCosts("1bit", computing, coding, "two-stage", size / 32),
    ]
    return methods, (
        f"Assumed: {provenance.count(int(size / 4), 'parameter')}, {format_seconds(computing)} of "
        f"compute, {format_seconds(coding)} of 1-bit codec."
    )


def _measured(result: Any, schemes: Mapping[str, str]) -> list[StepCosts]:
    if not isinstance(result, Result) or result.meta.get("kind") != "step_time":
        given = (
            f"a {result.meta.get('kind')} result" if isinstance(result, Result) else repr(result)
        )
        raise TypeError(f"expected the result of collab.experiments.step_time, not {given:.60}")
    if len(sources := provenance.sources(result.meta)) > 1:
        first = next(iter(sources))
        raise ValueError(f"this result has several runs: choose one, as in where(source={first!r})")
    (meta,) = sources.values()
    n = (meta.get("environment") or {}).get("world_size")
    if not n or n < 2:
        raise ValueError('meta["environment"]["world_size"] must say how many ranks were measured')
    settings = meta.get("settings") or {}
    specs, local_steps = settings.get("methods") or {}, settings.get("local_steps", 1)
    for label, scheme in schemes.items():
        result.where(method=label)  # refuses a label that was not measured
        require_choice("a scheme", scheme, _SCHEMES)
    methods, unknown = [], []
    for name, rows in result.complete_table().groupby("method", sort=False):
        label = str(name)
        spec = str(specs.get(label, label)).partition("(")[0]
        usual = next((scheme for scheme, names in _SCHEMES.items() if spec in names), "")
        if not (scheme := schemes.get(label, usual)):
            unknown.append(label)
            continue
        compute, codec, sent = rows[["compute_seconds", "codec_seconds", "wire_bytes"]].median()
        payload = sent / _exchange(scheme, 1, n).bytes
        exchanges = min(_LOCAL.get(spec, local_steps) / local_steps, 1)
        methods.append(StepCosts(label, compute, codec, scheme, payload, exchanges))
    problem = (
        f"how {', '.join(unknown)} would scale with the rank count is not known; pass "
        f"schemes={dict.fromkeys(unknown, 'two-stage')}, or 'allgather' if that is how it is sent"
    )
    if not methods:
        raise ValueError(f"nothing to model: {problem}")
    if unknown:
        warnings.warn(f"left out of the model: {problem}", stacklevel=3)
    return methods


def explore_step_time(
    measured: Result | None = None,
    *,
    latency: str | float = "20 us",
    schemes: Mapping[str, str] | None = None,
    parameters: float | None = None,
    compute: str | float | None = None,
    codec: str | float | None = None,
) -> Result:
    """A model of a training step, which a notebook shows with sliders for link speed and ranks.

    Compute time, codec time and bytes come from `measured`, a result of `experiments.step_time`;
    `schemes` says whether each method of your own is "two-stage" or "allgather".

    With nothing measured, float32 is compared with 1-bit for the `parameters`, `compute` and
    `codec` that you assume: 25 million, "100 ms" and "10 ms" unless given.
    """
    delay = parse_seconds(latency)
    meta: dict[str, Any] = {"kind": "step_model", "model": True}
    if measured is None:
        methods, origin = _assumed(
            25_000_000 if parameters is None else parameters,
            "100 ms" if compute is None else compute,
            "10 ms" if codec is None else codec,
        )
        workload = None
    elif (parameters, compute, codec) != (None, None, None):
        raise TypeError("give a measured result, or parameters, compute and codec, but not both")
    else:
        methods = _measured(measured, schemes or {})
        origin = "Compute and codec times stay as measured."
        (source,) = provenance.sources(measured.meta).values()
        meta["environment"] = source["environment"]
        workload = provenance.shared_setting(measured.meta, "workload")
    meta["settings"] = {"latency": delay, "workload": workload}
    meta["notes"] = [
        origin,
        f"Ranks form a ring with {format_seconds(delay)} a hop, each keeps its batch size, and "
        "communication does not overlap compute.",
    ]
    table = pd.DataFrame(
        {
            "method": method.name,
            "world_size": n,
            "link_gbit_s": speed,
            "compute_seconds": method.compute,
            "codec_seconds": method.codec,
            "latency_seconds": method.exchanges * exchange.rounds * delay,
            "bytes_seconds": exchange.bytes * 8e-9 / speed,
        }
        for method in methods
        for n in RANK_COUNTS
        for exchange in [_exchange(method.scheme, method.payload, n)]
        for speed in SPEEDS_GBIT_S
    )
    return Result(table.assign(seconds=table.filter(like="_seconds").sum(axis="columns")), meta)
