"""Small steps that all ranks take together: sharing a value, and timing."""

import json
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from collab.communication import Communicator


def allgather_json(comm: Communicator, value: Any) -> list[Any]:
    """Every rank's `value`, unseen by the log and the link."""
    texts = comm._unrecorded.allgatherv(np.frombuffer(json.dumps(value).encode(), np.uint8))
    return [json.loads(text.tobytes()) for text in texts]


def meet(comm: Communicator) -> float:
    """The time, once every rank and its GPU have got here. The emulated link is left out."""
    comm._shared.device.synchronize()
    with comm.link(None):
        comm.barrier()
    return perf_counter()


def timed(comm: Communicator, work: Callable[[], Any]) -> float:
    """Seconds from a common start until the last rank is through."""
    began = meet(comm)
    work()
    seconds = meet(comm) - began
    with comm.link(None):
        return float(comm.allreduce(seconds, "max"))


def kept_up(comm: Communicator, pacer: Any) -> bool:
    """Whether all ranks kept up with the emulated link, given what `comm.link` yielded."""
    return bool(comm.allreduce(pacer is None or pacer.kept_up, "min"))
