import numpy as np
from cupy._arrays import poisoned
from simulated_gpu import fails


class Pinned(np.ndarray):
    """Copies to and from this are put off, as they are for page-locked memory."""


def empty_pinned(shape, dtype):
    if fails("pinned"):
        raise MemoryError("cudaErrorMemoryAllocation: out of pinned memory")
    return poisoned(shape, dtype).view(Pinned)
