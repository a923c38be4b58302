"""Run on the ranks: each algorithm against the communicator's method, and against its formula."""

import copy

import numpy as np

from collab.algorithms import ALGORITHMS, count
from collab.communication.arrays import Operand
from collab.costs import cost

EVERY = [(c, name, fn) for c, named in ALGORITHMS.items() for name, fn in named.items()]
REDUCTIONS = ("allreduce", "reduce", "reduce_scatter")
ROOTED = ("reduce", "broadcast", "gather")
IN_ROWS = ("reduce_scatter", "alltoall")


def values(comm, collective, shape, dtype="float32", kind="numpy"):
    """Small powers of two, whose sums and products are exact in every dtype."""
    shape = (comm.size, *shape) if collective in IN_ROWS else shape
    x = np.array(2 ** np.random.default_rng(comm.rank).integers(0, 3, shape))
    if kind == "torch":
        import torch

        return torch.from_numpy(x).to(comm.device, getattr(torch, dtype))
    return comm.xp.asarray((x > 1 if dtype == "bool" else x).astype(dtype))


def bits(x):
    if x is None or isinstance(x, int | float):
        return x
    operand = Operand(x)
    array = operand.array.get() if operand.on_device else operand.array
    return type(x), operand.dtype, operand.shape, array.tobytes()


def agrees(comm, collective, algorithm, x, view=lambda x: x, **options):
    """The same result, the same effect on the argument, and the same aliasing."""
    ours, theirs = copy.deepcopy(x), copy.deepcopy(x)
    given, given_too = view(ours), view(theirs)
    result = algorithm(comm, given, **options)
    expected = getattr(comm, collective)(given_too, **options)
    case = (algorithm.__name__, comm.size, options, bits(x)[:3])
    assert bits(result) == bits(expected), case
    assert bits(ours) == bits(theirs), case
    assert (result is given) == (expected is given_too), case


def check_shapes(comm, shapes=((), (0,), (1,), (3,), (5, 7))):
    for collective, _, algorithm in EVERY:
        for number, shape in enumerate(shapes):
            options = {"root": (number + 1) % comm.size} if collective in ROOTED else {}
            agrees(comm, collective, algorithm, values(comm, collective, shape), **options)
        x = values(comm, collective, (4, 6))
        agrees(comm, collective, algorithm, x, lambda x: x[..., ::2])
    return len(EVERY)


def check_costs(comm):
    n = comm.size
    length = 12 * n  # equal pieces for n ranks, for four seats and for every count of leaders
    for collective, name, algorithm in EVERY:
        whole = collective in ("allreduce", "reduce", "broadcast")
        x = values(comm, collective, (length if whole else length // n,))
        counted, formula = count(comm, algorithm, x), cost(collective, name, 4 * length, n)
        assert (counted.rounds, counted.bytes) == (formula.rounds, formula.bytes), (
            name,
            n,
            counted,
        )
        assert counted.library_calls == ()
    return len(EVERY)


def check_same_bits(comm):
    """On values whose sum depends on the order, and zeros whose minimum does."""
    noise = np.random.default_rng(comm.rank).standard_normal(101).astype("float32")
    zeros = np.copysign(np.zeros_like(noise), noise)
    for algorithm in ALGORITHMS["allreduce"].values():
        for x, op in ((noise, "sum"), (zeros, "min")):
            result = algorithm(comm, x.copy(), op)
            assert len({row.tobytes() for row in comm.allgather(result)}) == 1, algorithm.__name__
            np.testing.assert_allclose(result, comm.allreduce(x.copy(), op), atol=1e-5)
    return True
