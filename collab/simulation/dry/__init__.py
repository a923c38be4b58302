"""A dry run: the user's own step on tensors without values, in a world of any size.

`tensors.py` skips every kernel and `kernels.py` prices it, `communicator.py` takes down the calls,
`recording.py` keeps both in order, and `timeline.py` plays that on a machine.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from collab.arguments import require_count
from collab.communication import Communicator
from collab.results.dry_run import DryRunResult
from collab.simulation.dry import timeline
from collab.simulation.dry.communicator import DryCommunicator
from collab.simulation.dry.recording import Recording
from collab.simulation.dry.stand_ins import as_rank, standing_in
from collab.simulation.dry.turns import FollowMore, Turns
from collab.simulation.machine import MOST_GPUS, Machine


def dry_run(
    fn: Callable[[Communicator], Any], *, ranks: int, machine: Machine | str
) -> DryRunResult:
    """Predict what `fn(comm)` would do on `ranks` GPUs of `machine`: its timeline, time and memory.

    `fn` builds a model and takes a step or two. It is run as rank 0, and as each rank that one
    exchanges messages with, such as a pipeline's other stages. The rest are taken to do the same.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of comm, not {fn!r:.60}")
    ranks, machine = require_count("ranks", ranks, most=MOST_GPUS), Machine.named(machine)
    gpu, followed = machine.require_gpu(), {0}
    while True:
        turns = Turns(followed)
        recordings = {rank: Recording(rank, gpu) for rank in sorted(followed)}
        comms = {r: DryCommunicator.of_world(each, ranks, turns) for r, each in recordings.items()}
        try:
            with standing_in():
                turns.run(partial(_run_rank, fn, comms))
        except FollowMore as more:
            followed = more.ranks
        else:
            return timeline.predict(recordings, ranks, machine)


def _run_rank(fn: Callable[..., Any], comms: dict[int, DryCommunicator], rank: int) -> None:
    with as_rank(comms[rank]):
        fn(comms[rank])
