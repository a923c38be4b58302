"""The memory sweep and its result. How close memory comes to the formulas is a benchmark."""

import mmap
from unittest import mock

import matplotlib.pyplot as plt
import numpy as np
import pytest

import collab
from collab.experiments import Workload, memory
from collab.experiments.on_ranks.gauge import Peak
from collab.results import Result


def half_frozen():
    from torch import nn

    return nn.Sequential(nn.Linear(120, 120), nn.Linear(120, 120, bias=False).requires_grad_(False))


@pytest.mark.slow
def test_counted_bytes_follow_the_formulas(cluster, tmp_path):
    workload = Workload(half_frozen, (np.ones((8, 120)), np.ones((8, 120))))
    measured = memory(cluster, workload, ranks=[3, 1])
    table = collab.load(measured.save(tmp_path / "memory.json")).against_formulas()
    assert table[["world_size", "stage"]].values.tolist() == [
        [n, stage] for n in (1, 3) for stage in range(4)
    ]
    assert set(table["trained_bytes"]) == {4 * 121 * 120}
    assert set(table["parameter_bytes"]) == {4 * 241 * 120}
    # Backward does not gather the first layer, whose input needs no gradient.
    spared = (table["stage"] == 3) * (table["world_size"] == 3) * table["trained_bytes"] * 2 / 3
    control = table["bytes_sent"] - (table["sent_formula"] - spared)
    assert control.between(-1e-6, 100).all()
    assert (table["peak_bytes"] >= table["held_bytes"]).all()


def test_the_peak_is_never_below_a_reading_of_memory_that_is_gone():
    # Linux counts pages in batches, so its own mark misses most of these.
    for pages in range(1, 100):
        peak = Peak("cpu")
        with mmap.mmap(-1, pages * mmap.PAGESIZE) as block:
            block[:: mmap.PAGESIZE] = b"x" * pages
            held = peak.now()
        assert peak.read() >= held > 0


def held_as_on_macos(comm):
    import torch

    from collab.experiments.on_ranks import gauge

    with mock.patch.object(gauge, "_resident_set_shrinks", lambda: False):
        empty, held = gauge.memory_in_use(), []
        layer = torch.nn.Linear(100, 100, bias=False)
        shared = np.ones(100, "float32")
        others = [layer.weight[3:], torch.from_numpy(shared), torch.from_numpy(shared[10:])]
        others += [torch.empty(10**9, device="meta"), torch.zeros(9).to_sparse()]
        held.append(gauge.memory_in_use() - empty)
        layer(others[1]).sum().backward()
        peak = gauge.Peak("cpu")
        held.append(gauge.memory_in_use() - empty)
        del layer, others
        return [*held, gauge.memory_in_use() - empty, peak.read() - empty]


def test_live_tensors_are_counted_where_the_resident_set_never_shrinks(on_ranks):
    assert on_ranks(1, held_as_on_macos) == [[40_400, 80_400, 0, 80_400]]


def test_formulas_and_their_plot():
    sizes = {"parameter_bytes": 4 * 2**20, "trained_bytes": 4 * 2**20, "peak_bytes": 2**25}
    rows = [
        {"stage": stage, "world_size": 4, "held_bytes": (9 - stage) * 2**20, "bytes_sent": 2**20}
        | sizes
        for stage in range(4)
    ]
    result = Result(rows, {"kind": "memory"})
    table = result.against_formulas()
    assert list(table["held_formula"] / 2**20) == [16, 10, 7, 4]
    assert list(table["sent_formula"] / 2**20) == [6, 9, 6, 9]
    ax = result.plot()
    assert [bar.get_height() for bar in ax.patches if bar.get_gid()] == [9, 8, 7, 6]
    assert [mark.get_segments()[0][0, 1] for mark in ax.collections] == [16, 10, 7, 4]
    plt.close(ax.figure)
    assert "stage 3 holds 6 MiB (formula 4 MiB)" in result.caption()
    with pytest.raises(ValueError, match="twice"):
        (result + result).plot()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stages": [4]}, "no stage 4"),
        ({"stages": 3}, "must be a list"),
        ({"ranks": [5]}, "the cluster has 4"),
        ({"ranks": [0]}, "each of ranks"),
        ({"workload": "digit"}, "Did you mean 'digits'"),
    ],
)
def test_bad_arguments(cluster, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        memory(cluster, **options)
