"""The profiling mode: a graph is replayed without effect, and each node is timed on its own."""

from contextlib import nullcontext
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node

from collab.experimental import nodes
from collab.experimental.history import Timing
from collab.experimental.nodes import Parameter
from collab.torch_private import tree_leaves
from collab.training.graph.options import Options
from collab.training.graph.runtime import Executable, Execution
from collab.training.zero.registry import Registry

_REPLAYS = 2  # the first also pays for whatever torch sets up on first use


class Profile(NamedTuple):
    """What the passes plan by. It is the same on all ranks, to the last bit."""

    clock: list[float]  # seconds of computation before each communication node
    gather_seconds: dict[Parameter, float]


class _Replay(Execution):
    """Gathers run, one at a time. Nothing is reduced or freed, and no input is written to."""

    def __init__(self, registry: Registry, options: Options) -> None:
        super().__init__(registry, options, gradients=None)
        self.timings: dict[Node, Timing] = {}

    def span(self, executable: Executable) -> Any:
        return nullcontext()

    def run_node(self, node: Node, executable: Executable) -> Any:
        if node.target is torch.ops.aten.copy_.default:
            return self._values[node.all_input_nodes[0]]
        if node.target is nodes.gather:
            self.release(node.meta["about"].name)  # or one that is kept would take no time
        self.synchronize()
        began = perf_counter()
        value = super().run_node(node, executable)
        self.synchronize()
        timing = Timing(node.name, perf_counter() - began, _allocated(node, value, executable))
        self.timings[node] = min(timing, self.timings.get(node, timing))
        return value


def measure(
    executable: Executable, inputs: list[Any], registry: Registry, options: Options
) -> tuple[Profile, list[Timing]]:
    """All ranks call this. It leaves `inputs` and the random numbers to come as they were."""
    comm, replay = registry.comm, _Replay(registry, options)
    gpus = comm._shared.device.torch_generators()
    with comm.log.span(f"profiling {executable.name}"), torch.random.fork_rng(gpus):
        for _ in range(_REPLAYS):
            replay(executable, list(inputs))

        steps, clock, now = nodes.communication(executable.graph), [], 0.0
        for node, timing in replay.timings.items():
            if node.target in nodes.COMMUNICATION:
                clock.append(now)
            else:
                now += timing.seconds
        times = np.array([clock, [replay.timings[node].seconds for node in steps]])
        # Ranks that planned by their own times would gather in different orders. The least time
        # is the one without waiting for a late rank, or for a core.
        comm._control.allreduce(times, "min", signature=f"the profile of {executable.name}")
    gathers = {
        node.meta["about"]: float(seconds)
        for node, seconds in zip(steps, times[1], strict=True)
        if node.target is nodes.gather
    }
    return Profile(times[0].tolist(), gathers), list(replay.timings.values())


def _allocated(node: Node, value: Any, executable: Executable) -> int:
    if node.target is nodes.gather:
        return int(node.meta["about"].bytes)
    if node not in executable.computing:
        return 0
    tensors = [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf)]
    return sum((tensor._values() if tensor.is_sparse else tensor).nbytes for tensor in tensors)
