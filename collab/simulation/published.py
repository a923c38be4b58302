"""Published training runs, and how far the predicted step is from each.

A GPU has three fitted constants, its efficiencies. Each run is predicted with constants that were
fitted to the other runs on that kind of GPU, and never to itself.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from collab.simulation.gpus import BEST_MATMUL
from collab.simulation.layout import Layout, activation_bytes, state_bytes
from collab.simulation.least_squares import least_squares
from collab.simulation.machine import Machine
from collab.simulation.models import MODELS, ModelSizes
from collab.simulation.step import Step

CONSTANTS = ("matmul_efficiency", "memory_efficiency", "attention_efficiency")


@dataclass(frozen=True)
class Run:
    name: str
    machine: Machine
    model: ModelSizes
    layout: Layout
    batch: int
    seconds: float

    def predicted(self, constants: dict[str, Any]) -> float:
        machine = self.machine
        gpu = replace(machine.require_gpu(), **constants)
        step = Step(
            self.model, self.layout, self.batch, gpu, machine.gpus_per_node, machine.seconds
        )
        return sum(step.seconds().values())


def _gpt(
    name: str, model: ModelSizes, layout: Layout, batch: int, tflops: float, machine: Machine
) -> Run:
    """A run that is given as TFLOP/s on each GPU, by Megatron's count with full recomputation."""
    s, layers, h = model.sequence, model.layers, model.width
    flops = (
        96 * batch * s * layers * h**2 * (1 + s / (6 * h) + model.vocabulary / (16 * layers * h))
    )
    return Run(name, machine, model, layout, batch, flops / (layout.gpus * tflops * 1e12))


def _on_a100s() -> list[Run]:
    selene = Machine.named("dgx-a100")
    old = Layout(tensor=8, recompute="full", sequence_parallel=False, fused_attention=False)
    gpt3, trillion = MODELS["gpt3-175b"], ModelSizes(128, 25600, 160)
    # arXiv:2104.04473, table 1.
    runs = [
        _gpt(
            f"Megatron {size}",
            model,
            replace(old, data=d, pipeline=p, chunks=v, micro_batch=b),
            batch,
            tflops,
            selene,
        )
        for size, model, d, p, v, b, batch, tflops in (
            ("18B", ModelSizes(40, 6144, 48), 32, 1, 1, 8, 1024, 135),
            ("76B", ModelSizes(60, 10240, 80), 32, 4, 3, 2, 1792, 140),
            ("1T", trillion, 6, 64, 1, 1, 3072, 163),
        )
    ]
    # arXiv:2205.05198, table 5.
    for size, model, p, v, full, selective in (
        ("175B", gpt3, 8, 3, 18.13, 13.75),
        ("530B", ModelSizes(105, 20480, 128), 35, 3, 49.05, 37.83),
        ("1T", trillion, 64, 1, 94.42, 71.49),
    ):
        before = replace(old, pipeline=p, chunks=v)
        after = replace(before, recompute="selective", sequence_parallel=True)
        runs.append(Run(f"Megatron {size}, full recomputation", selene, model, before, 8 * p, full))
        runs.append(Run(f"Megatron {size}, selective", selene, model, after, 8 * p, selective))
    # arXiv:2304.11277, section 5.4.
    roce = selene.replace(network="2 Tbit/s")
    for b, tflops in ((1, 173), (2, 186)):
        layout = replace(old, data=512, tensor=1, zero=3, micro_batch=b)
        runs.append(_gpt(f"FSDP 175B, micro-batch {b}", gpt3, layout, 512 * b, tflops, roce))
    return runs


def _on_h100s() -> list[Run]:
    machine, runs = Machine.named("dgx-h100"), []
    # arXiv:2407.21783, table 4. The count of FLOPs, the chunks and ZeRO's stage are assumed.
    for d, c, sequence, tflops in ((64, 1, 8192, 430), (128, 1, 8192, 400), (8, 16, 131072, 380)):
        model = replace(MODELS["llama3-405b"], sequence=sequence)
        layout = Layout(data=d, tensor=8, pipeline=16, context=c, zero=1, chunks=8)
        seconds = 2**24 * model.flops_per_token / (layout.gpus * tflops * 1e12)
        name = f"Llama 3 405B, {sequence // 1024}K tokens"
        runs.append(Run(name, machine, model, layout, 2**24 // sequence, seconds))
    # pytorch/torchtitan, benchmarks/, in tokens a second on each GPU. Its H100s have slower memory
    # and get 500 W of the usual 700. Power goes roughly as the cube of the clock.
    h100 = machine.require_gpu()
    flops = h100.flops * (500 / 700) ** (1 / 3)
    slower = machine.replace(gpu=replace(h100, flops=flops, memory_bandwidth=2.4e12))
    for size, layout, rate in (
        ("8b", Layout(data=8, zero=3, micro_batch=2, recompute="selective"), 6667),
        ("8b", Layout(data=128, zero=3, micro_batch=2, recompute="selective"), 6514),
        ("70b", Layout(data=32, tensor=8, zero=3, micro_batch=16, recompute="full"), 597.3),
    ):
        model, batch = MODELS[f"llama3-{size}"], layout.data * layout.micro_batch
        seconds = batch * model.sequence / (layout.gpus * rate)
        runs.append(Run(f"torchtitan {size.upper()}", slower, model, layout, batch, seconds))
    return runs


RUNS = {"A100": _on_a100s(), "H100": _on_h100s()}


def fit_constants(runs: list[Run]) -> dict[str, float]:
    """The efficiencies with the least relative error, each from half of its limit to all of it.

    Unbounded, one of them would stand in for whatever the model lacks, and mean nothing.
    """
    best = BEST_MATMUL[runs[0].machine.require_gpu().name]

    def constants(point: np.ndarray) -> dict[str, float]:
        shares = np.array([best, 1, best]) * (0.75 + 0.25 * np.tanh(point))
        return dict(zip(CONSTANTS, shares.tolist(), strict=True))

    def residuals(point: np.ndarray) -> np.ndarray:
        misses = np.log([run.predicted(constants(point)) / run.seconds for run in runs])
        return np.concatenate([misses / 0.05, point])

    return constants(least_squares(residuals, np.zeros(len(CONSTANTS))))


def published_runs() -> pd.DataFrame:
    """Each published run, its step as predicted without it, the error, and the predicted memory."""
    rows = []
    for gpu, runs in RUNS.items():
        for run in runs:
            predicted = run.predicted(fit_constants([other for other in runs if other is not run]))
            model, layout = run.model, run.layout
            micro_batches = run.batch // (layout.data * layout.micro_batch)
            memory = state_bytes(model, layout) + activation_bytes(model, layout, micro_batches)
            rows.append(
                {"run": run.name, "gpu": gpu, "gpus": layout.gpus}
                | {"published_seconds": run.seconds, "predicted_seconds": predicted}
                | {"error": predicted / run.seconds - 1, "memory_bytes": memory}
            )
    return pd.DataFrame(rows)
