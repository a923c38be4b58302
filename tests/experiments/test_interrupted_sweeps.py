import signal

import numpy as np
import pytest

from collab import RankError, experiments
from collab.compression import ExactMean
from collab.experiments.sweeps.sweep import Sweep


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
        def begin(sweep, label):
            if sweep.done == finished:
                signal.raise_signal(signal.SIGINT)

        monkeypatch.setattr(Sweep, "begin", begin)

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


class FailsLater(ExactMean):
    """Lasts through a trial, which reduces twice."""

    calls = 0

    def __call__(self, x):
        self.calls += 1
        return super().__call__(x) if self.calls < 3 else 1 / 0


@pytest.mark.parametrize("name", ["step_time", "buckets"])
def test_a_failure_keeps_the_finished_points(cluster, name):
    options = SWEEPS[name][0] | {"methods": {"fp32": "fp32", "mine": FailsLater}}
    with pytest.raises(RankError, match=r"(?s)ZeroDivisionError.*after 1 of 2 points") as caught:
        getattr(experiments, name)(cluster, **options)
    assert set(caught.value.result.table["method"]) == {"fp32"}


SLOW_LINK = "1 kbit/s"  # a step of "digits" sends 28,860 bytes, or 930 with one bit


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("bandwidth", {"link": SLOW_LINK, "sizes": "1 MB"}, "13 hours"),
        ("bandwidth", {"link": SLOW_LINK, "sizes": "1 MB", "methods": "1bit"}, "25 minutes"),
        ("convergence", {"link": SLOW_LINK, "methods": ["fp32"]}, "5 days"),
        ("convergence", {"link": SLOW_LINK, "methods": ["1bit"]}, "4 hours"),
        ("step_time", {"links": [SLOW_LINK], "workload": "digits"}, "20 minutes"),
        ("buckets", {"link": SLOW_LINK, "workload": "digits", "sizes": [64]}, "58 minutes"),
    ],
)
def test_a_sweep_says_first_that_its_link_will_take_long(cluster, name, options, words):
    with pytest.raises(UserWarning, match=f"about {words} waiting for its emulated link"):
        getattr(experiments, name)(cluster, **options)


STOP_AFTER_ONE = """
import signal, collab
from collab.experiments import bandwidth, convergence
cluster = collab.start(1, "cpu")
run = cluster.run
def run_until_stopped(function, *args):
    global left
    left -= function.__name__ in ("train", "measure")
    if left < 0:
        left = 99
        signal.raise_signal(signal.SIGINT)
    return run(function, *args)
cluster.run = run_until_stopped
"""


@pytest.mark.slow
def test_stop_keeps_the_finished_runs_and_halts_the_queued_cells():
    from jupyter_client import KernelManager
    from jupyter_client.kernelspec import KernelSpecManager

    manager = KernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    manager.start_kernel()
    client = manager.client()

    def run_all(*cells):
        # By request, since a slow start leaves replies to `wait_for_ready` in the channel.
        requests, statuses = [client.execute(cell) for cell in cells], {}
        while not all(request in statuses for request in requests):
            reply = client.get_shell_msg(timeout=200)
            statuses[reply["parent_header"]["msg_id"]] = reply["content"]["status"]
        return [statuses[request] for request in requests]

    try:
        client.start_channels()
        client.wait_for_ready(200)
        assert run_all(STOP_AFTER_ONE) == ["ok"]
        for sweep, column in (
            ("bandwidth(cluster, sizes=[64, 128])", "bytes"),
            ("convergence(cluster, methods=['fp32'], steps=2, live=False)", "seed"),
        ):
            assert run_all(f"left = 1; kept = {sweep}", "cluster.stop()") == ["error", "aborted"]
            # The kernel may turn away one more, if it comes right behind those.
            run_all("pass")
            assert run_all(f"assert kept.table['{column}'].nunique() == 1") == ["ok"]
        assert run_all("cluster.stop()") == ["ok"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
