import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import collab
from collab.experiments import saved_gpu_run
from collab.results import Result

SCRIPT = str(Path(__file__).parents[2] / "scripts" / "save_gpu_runs.py")


def quick(cluster, **options):
    return collab.experiments.roofline(cluster, **{"seconds": 1e-3, **options})


def made_up(**seconds):
    rows = [
        {"method": method, "bytes": size, "moved_bytes": 6 * size, "seconds": time}
        for method, times in seconds.items()
        for size, time in times.items()
    ]
    return Result(pd.DataFrame(rows), {"kind": "roofline"})


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_rank_0_times_every_method_beside_the_copies(cluster, tmp_path):
    result = quick(cluster, sizes=["64 KiB", 1026])
    table = result.table
    assert list(table.method) == ["copy", "1bit", "1bit-plain"] * 2
    assert list(table.bytes) == [1024] * 3 + [65536] * 3
    assert list(table.moved_bytes) == list(24 * table.bytes // 4)
    np.testing.assert_allclose(table.memory_gb_s, table.moved_bytes / table.seconds / 1e9)
    assert result.share_of_roof()["1bit"] == pytest.approx(table.seconds[3] / table.seconds[4])
    assert result.meta["environment"]["world_size"] == 1
    assert collab.load(result.save(tmp_path / "saved.json")).table.equals(table)


def test_a_wrong_method_is_reported_and_the_cluster_goes_on(cluster):
    with pytest.raises(collab.RankError, match="method 'mine' gave a wrong result at 64 B"):
        quick(cluster, methods={"mine": lambda comm, x: 2 * x}, sizes=64)
    assert cluster.run(lambda comm: comm.allreduce(1)) == [4] * 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sizes": "1 PiB"}, "arrays of 1 PiB would need about 12 PiB of memory"),
        ({"sizes": []}, "sizes must be"),
        ({"methods": "1bot"}, "Did you mean '1bit'"),
        ({"methods": {"copy": "1bit"}}, "'copy' is the roof's label"),
        ({"seconds": -1}, "seconds must be"),
    ],
)
def test_bad_arguments_are_named(cluster, options, words):
    with pytest.raises(ValueError, match=words):
        quick(cluster, **options)


def test_a_share_is_of_the_own_machines_roof_at_the_largest_common_size():
    slow = made_up(copy={8: 1, 16: 2}, mine={8: 10, 16: 4, 32: 1}, unmatched={4: 1})
    fast = made_up(copy={16: 0.1}, mine={16: 1})
    shares = (slow.labelled("slow") + fast.labelled("fast")).share_of_roof()
    assert shares.to_dict() == pytest.approx({"slow, mine": 0.5, "fast, mine": 0.1})
    assert "mine reaches 50% at 16 B" in slow.caption()
    assert made_up(mine={8: 1}).share_of_roof().empty


def test_the_plot_marks_the_roof_and_joins_no_distant_sizes():
    ax = made_up(copy={10**9: 3, 4 * 10**9: 12}, mine={10**3: 1, 4 * 10**9: 48}).plot()
    lines = {line.get_label(): line for line in ax.get_lines()}
    roof, mine = lines["copy: the roof, 2 GB/s"], lines["mine: 25% of the roof"]
    assert list(mine.get_ydata()) == [6e-6, 0.5]
    assert (roof.get_linestyle(), mine.get_linestyle()) == ("-", "None")


@pytest.mark.parametrize("name", ["roofline", "transports", "nccl-tests"])
def test_a_saved_run_names_its_gpu_and_whatever_else_than_collab_made_it(name):
    result = saved_gpu_run(name)
    caption = result.caption()
    for meta in result.meta.get("sources", {"": result.meta}).values():
        assert meta["environment"]["gpu"] in caption
        if "versions" not in meta["environment"]:  # which collab's own sweeps record
            credit = meta["origin"].get("published_by", "not of collab itself")
            assert credit in caption


def test_an_unknown_saved_run_gets_the_list():
    with pytest.raises(ValueError, match="there are nccl-tests, roofline, transports"):
        saved_gpu_run("../roofline")


@pytest.mark.slow
def test_the_saved_runs_can_be_made_anew_but_not_from_a_cpu(run_job, tmp_path):
    on_cpu = [sys.executable, SCRIPT, "--device", "cpu", "--largest", "64K"]
    assert "must come from a GPU" in run_job(on_cpu).stderr
    job = run_job([*on_cpu, "--out", str(tmp_path)])
    assert job.returncode == 0, job.stderr
    assert list(collab.load(tmp_path / "roofline.json").share_of_roof().index) == [
        *("1bit", "1bit-plain")
    ]
    together = saved_gpu_run("nccl-tests") + collab.load(tmp_path / "transports.json")
    assert len(together.curves()) == 4


@pytest.mark.gpu
def test_it_runs_on_the_gpu(gpu_cluster):
    result = quick(gpu_cluster, sizes="16 MiB")
    assert list(result.share_of_roof().index) == ["1bit", "1bit-plain"]
    assert gpu_cluster.environment["gpu"] in result.caption()
