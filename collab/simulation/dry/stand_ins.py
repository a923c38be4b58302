"""What takes the place of ranks, CUDA streams and threads while a dry run lasts."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed import init_process_group
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from collab.communication import Communicator, entry
from collab.communication.torch_backend import backend_on
from collab.compression.reducer import ExactMean
from collab.parallel.pipeline.runner import Pipeline
from collab.simulation.dry.communicator import DryCommunicator
from collab.simulation.dry.like_a_gpu import choosing_like_a_gpu
from collab.simulation.dry.recording import Mark, Recording, Stream
from collab.simulation.dry.tensors import WithoutValues, at_users_line, guarded_memory
from collab.torch_private import dispatch
from collab.training.data_parallel import overlapped
from collab.training.graph.module import CompiledModule

_thread = threading.local()  # has the `comm` of the rank that it runs


def _recording() -> Recording:
    return _thread.comm.recording


class _Lane:
    """`DataParallel`'s thread, as a stream."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm.subgroup(range(comm.size), name="buckets")
        self._recording = _recording()
        self._stream = Stream(self._recording)

    def submit(self, work: Callable[[], None], device: Any = None) -> None:
        self._stream.wait_stream(self._recording.stream)
        with torch.no_grad(), self._recording.on(self._stream):
            work()

    def run_here(self, work: Callable[[], None], device: Any = None) -> None:
        self.submit(work)
        self.finish()

    def finish(self) -> None:
        self._recording.stream.wait_stream(self._stream)

    abort = finish


def _before_forward(*_: Any) -> None:
    if (recording := _recording()).first_forward is None:
        recording.first_forward = recording.here


def _before_update(*_: Any) -> None:
    _recording().optimizers += 1


def _after_update(optimizer: Any, *_: Any) -> None:
    recording = _recording()
    recording.optimizers -= 1
    recording.updates.append((id(optimizer), recording.here))


def _refuse_to_compile(*_: Any, **__: Any) -> None:
    raise ValueError(
        at_users_line(
            "torch's compiler does not trace in a dry run: in place of training.compile, use "
            "ShardedDataParallel with the same stage"
        )
    )


@contextmanager
def standing_in() -> Iterator[None]:
    """What all the ranks of a dry run share. Everything is as it was when the block ends."""
    if dist.is_initialized():
        raise RuntimeError(
            "a dry run sets up torch.distributed for itself, and this process has it set up "
            "already: call dry_run in a cell without %%px, or after dist.destroy_process_group()"
        )

    def follow_stages(self: Pipeline, stage: Any, comm: Any, **options: Any) -> None:
        comm.follow_all()
        make_pipeline(self, stage, comm, **options)

    make_pipeline = Pipeline.__init__
    streams: dict[str, Any] = {  # FSDP asks `torch.cpu` for what it would ask of `torch.cuda`
        "Stream": lambda **_: Stream(_recording()),
        "Event": lambda: Mark(_recording()),
        "current_stream": lambda *_: _recording().stream,
        "stream": lambda stream: _recording().on(stream),
    }
    with (
        patch.object(sys, "excepthook", sys.excepthook),  # torch wraps it
        patch.object(dist, "init_process_group", lambda *_, **__: None),
        patch.object(entry, "stand_in", lambda: _thread.comm),
        patch.object(overlapped, "Lane", _Lane),
        patch.object(Pipeline, "__init__", follow_stages),
        patch.object(CompiledModule, "__init__", _refuse_to_compile),
        patch.object(ExactMean, "last_call_finite", True),
        patch.multiple(torch.cpu, **streams),
        dispatch.a_world_for_each_thread(),
        backend_on(lambda: _thread.comm, dist.HashStore()),
        register_module_forward_pre_hook(_before_forward),
        register_optimizer_step_pre_hook(_before_update),
        register_optimizer_step_post_hook(_after_update),
        torch.random.fork_rng(devices=[]),
        guarded_memory(),
        choosing_like_a_gpu(),
    ):
        yield


@contextmanager
def as_rank(comm: DryCommunicator) -> Iterator[None]:
    _thread.comm = comm
    init_process_group("collab")
    try:
        with WithoutValues(comm.recording):
            yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
        del _thread.comm
