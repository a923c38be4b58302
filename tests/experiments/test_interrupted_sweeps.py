import signal

import numpy as np
import pytest

from collab import experiments
from collab.experiments.progress import Points


def linear():
    from torch import nn

    return nn.Linear(8, 8)


WORKLOAD = experiments.Workload(linear, (np.ones((16, 8)), np.ones((16, 8))), batch_size=2)
# Two points each, with the column and the value by which the first is known.
SWEEPS = {
    "memory": ({"workload": WORKLOAD, "stages": [0], "ranks": [1, 2]}, "world_size", 1),
    "step_time": ({"workload": WORKLOAD, "links": ["1 Gbit/s"], "steps": 1}, "method", "fp32"),
    "buckets": ({"workload": WORKLOAD, "methods": ["fp32", "fp16"], "steps": 1}, "method", "fp32"),
    "roofline": ({"methods": "1bit-plain", "sizes": [256, 512], "seconds": 0.001}, "bytes", 256),
}


@pytest.fixture
def interrupt_after(monkeypatch):
    def arm(finished):
        def begin(points, label):
            if points._done == finished:
                signal.raise_signal(signal.SIGINT)

        monkeypatch.setattr(Points, "begin", begin)

    return arm


@pytest.mark.parametrize("name", SWEEPS)
def test_an_interrupt_keeps_the_finished_points(cluster, interrupt_after, name):
    options, column, first = SWEEPS[name]
    interrupt_after(1)
    with pytest.warns(UserWarning, match="Interrupted after 1 of 2") as caught:
        result = getattr(experiments, name)(cluster, **options)
    assert caught[-1].filename == __file__
    assert set(result.table[column]) == {first}
    assert result.meta["interrupted"]
    assert result.meta["notes"] == ["Interrupted after 1 of 2 points"]


def test_an_interrupt_with_nothing_to_keep_is_raised(cluster, interrupt_after):
    interrupt_after(0)
    with pytest.raises(KeyboardInterrupt):
        experiments.roofline(cluster, **SWEEPS["roofline"][0])
