"""A small problem whose gradient depends on the rank and the step, and ways to compare runs."""

import io
import warnings
from contextlib import contextmanager

import pytest
import torch

from collab import training

#: Schedules that go through every phase within 20 steps.
SCHEDULES = {
    "OneBitAdam": {"freeze_step": 6},
    "OneBitLamb": {"freeze_step": 6},
    "ZeroOneAdam": {
        "var_freeze_step": 9,
        "var_update_scaler": 5,
        "local_step_scaler": 2,
        "local_step_clipper": 4,
    },
}
SHAPES = [(3, 5), (7,), (), (2, 3, 2)]
each_optimizer = pytest.mark.parametrize("name", SCHEDULES)


def new_params(comm, shapes=SHAPES, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    values = [torch.randn(shape, generator=generator) for shape in shapes]
    return [torch.nn.Parameter(value.to(comm.device, dtype)) for value in values]


def new_optimizer(name, params, comm, **options):
    return getattr(training, name)(params, comm, **({"lr": 0.02} | SCHEDULES[name] | options))


def set_gradients(params, rank, step):
    """Of a bowl with its bottom near 2, seen through noise."""
    generator = torch.Generator().manual_seed(1000 * step + rank)
    for param in params:
        noise = torch.randn(param.shape, generator=generator).to(param)
        param.grad = param.detach() - 2 + 0.3 * noise


def train(optimizer, params, until):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", training.FreezeWarning)
        for step in range(optimizer.steps, until):
            set_gradients(params, optimizer.comm.rank, step)
            optimizer.step()


def flat(params):
    return torch.cat([param.detach().reshape(-1).double() for param in params])


def same_on_all_ranks(comm, params):
    everyone = comm.allgather(flat(params))
    return bool((everyone == everyone[0]).all())


def assert_identical(a, b):
    if isinstance(a, dict):
        assert a.keys() == b.keys()
        for key in a:
            assert_identical(a[key], b[key])
    elif isinstance(a, torch.Tensor):
        torch.testing.assert_close(a, b, rtol=0, atol=0)
    else:
        assert a == b


def snapshot(optimizer, params):
    """Everything that a step may change, but for the count of skipped ones."""
    state = optimizer.state_dict()
    progress = state["collab"]["progress"]
    del progress["skipped"], progress["skipped_in_a_row"]
    if reducer := state["collab"]["reducer"]:
        state["collab"]["reducer"] = [a for a in reducer["arrays"].values() if any(b"".join(a))]
    return state | {"params": flat(params)}


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@contextmanager
def calls_made(comm):
    names = []
    comm.log.clear()
    comm.log.start()
    try:
        yield names
    finally:
        comm.log.stop()
    names += [event.op for event in comm.log.events if event.op != "span"]
    comm.log.clear()


@contextmanager
def warnings_given():
    """The texts of the block's warnings, once it has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in caught if each.category is UserWarning]
