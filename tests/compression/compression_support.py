"""Runs one scenario on CPU ranks or on GPU ranks, and makes its inputs."""

import numpy as np
import pytest

from collab.compression.compressor import to_host

#: In place of a rank count: the two ranks of the GPU cluster.
GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture
def run(request):
    def run(ranks, fn, *args, **kwargs):
        if ranks == "gpu":
            return request.getfixturevalue("gpu_cluster").run(fn, *args, **kwargs)
        return request.getfixturevalue("on_ranks")(ranks, fn, *args, **kwargs)

    return run


def inputs(comm, shape, call=0):
    """Every rank's input for one call, on the host. The ranks' data differ in scale."""
    values = np.random.default_rng(call).standard_normal((comm.size, *shape), np.float32)
    return np.stack([row * np.float32(1 + rank) for rank, row in enumerate(values)])


def own(comm, shape, call=0):
    return comm.xp.array(inputs(comm, shape, call)[comm.rank])


def history(comm, reducer, shape, calls):
    """The outputs of the given calls, then both errors."""
    outputs = [to_host(reducer(own(comm, shape, call))) for call in calls]
    return [*outputs, *errors(reducer)]


def errors(reducer):
    return [to_host(reducer.worker_error), to_host(reducer.server_error)]


def same_bits(left, right):
    return all(a.tobytes() == b.tobytes() for a, b in zip(left, right, strict=True))
