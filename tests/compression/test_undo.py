"""Taking back a reducer's last call."""

import numpy as np
import pytest
from compression_support import GPU, own, run

from collab.compression import as_reducer
from collab.compression.compressor import to_host

__all__ = ["run"]


def takes_back(comm, method):
    for layout in (lambda x: x, lambda x: x.T, lambda x: x.astype(np.float64)):
        reducer, clean = (as_reducer(comm, method) for _ in range(2))
        for call in range(3):
            for factor in (None, 3, np.nan):  # no call at all, a good one and a bad one
                undo = reducer.undo_point()
                if factor:
                    reducer(layout(own(comm, (20, 20), call) * np.float32(factor)))
                undo()
                assert reducer.state_dict() == clean.state_dict()
            got, expected = (each(layout(own(comm, (20, 20), call))) for each in (reducer, clean))
            assert to_host(got).tobytes() == to_host(expected).tobytes()


@pytest.mark.parametrize("ranks", [2, GPU])
@pytest.mark.parametrize("method", ["1bit", "fp32", "fp16", "randk", "powersgd"])
def test_the_state_comes_back_bit_for_bit(run, ranks, method):
    run(ranks, takes_back, method)


def too_late(comm):
    reducer = as_reducer(comm, "1bit")
    undo = reducer.undo_point()
    for call in range(2):
        reducer(own(comm, (9,), call))
    with pytest.raises(RuntimeError, match="only one call can be taken back"):
        undo()


def test_two_calls_cannot_be_taken_back(on_ranks):
    on_ranks(1, too_late)
