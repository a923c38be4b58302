import math

import pytest

from collab.costs import algorithm_bandwidth, bus_bandwidth, cost, format_bytes, format_seconds
from collab.costs.collectives import FORMULAS
from collab.costs.formulas import Cost


def test_a_megabyte_in_a_millisecond_on_four_ranks():
    expected = {"allreduce": 1.5, "allgather": 0.75, "gather": 0.75, "broadcast": 1, "send": 1}
    expected |= dict.fromkeys(["allgatherv", "alltoall", "alltoallv", "reduce_scatter"], 0.75)
    assert algorithm_bandwidth(1e6, 1e-3) == 1
    assert {name: bus_bandwidth(name, 1e6, 1e-3, 4) for name in expected} == expected
    assert bus_bandwidth("allreduce", 1e6, 1e-3, 1) == 0


def test_no_bandwidth_without_a_formula_or_a_time():
    for name, seconds in [("barrier", 1), ("mine", 1), ("allreduce", 0), ("allreduce", -1)]:
        assert math.isnan(bus_bandwidth(name, 8, seconds, 4))


@pytest.mark.parametrize(
    ("collective", "algorithm", "on_eight", "on_six"),
    [
        ("allreduce", None, (14, 42), (10, 40)),
        ("allreduce", "recursive-doubling", (3, 72), (4, 96)),
        ("allreduce", "rabenseifner", (6, 42), (6, 84)),
        ("allreduce", "tree", (6, 144), (6, 144)),
        ("allreduce", "parameter-server", (2, 336), (2, 240)),
        ("allgather", "ring", (7, 21), (5, 20)),
        ("allgather", "bruck", (3, 21), (3, 20)),
        ("reduce_scatter", "recursive-halving", (3, 21), (4, 52)),
        ("broadcast", "binomial", (3, 72), (3, 72)),
        ("broadcast", "scatter-ring", (10, 42), (8, 40)),
        ("alltoall", "pairwise", (7, 21), (5, 20)),
        ("gather", "direct", (1, 21), (1, 20)),
    ],
)
def test_rounds_and_bytes_for_24_bytes(collective, algorithm, on_eight, on_six):
    assert cost(collective, algorithm, 24, 8) == Cost(*on_eight)
    assert cost(collective, algorithm, 24, 6) == Cost(*on_six)


def test_no_algorithm_has_a_bus_bandwidth_above_its_link():
    for collective, algorithms in FORMULAS.items():
        for algorithm in algorithms:
            assert cost(collective, algorithm, 1e6, 1) == Cost(0, 0)
            for n in (*range(2, 20), 100_000):
                seconds = cost(collective, algorithm, 1e6, n).seconds("1 GB/s")
                assert bus_bandwidth(collective, 1e6, seconds, n) <= 1 + 1e-12


def test_an_unknown_algorithm_lists_the_known():
    with pytest.raises(ValueError, match="rabenseifner"):
        cost("allreduce", "butterfly", 8, 4)


def test_a_rank_count_is_a_whole_number():
    assert cost("allreduce", "ring", 8, 1e3) == cost("allreduce", "ring", 8, 1000)
    for bad in (0, 2.5, "64"):
        with pytest.raises(ValueError, match="world_size must be a whole number"):
            cost("allreduce", "ring", 8, bad)


def test_sizes_and_times_may_have_units():
    assert cost("allreduce", "ring", "14 GB", 64) == Cost(126, 2 * 14e9 * 63 / 64)
    assert algorithm_bandwidth("1 MB", "1 ms") == 1
    assert bus_bandwidth("allreduce", "1 MB", "1 ms", 4) == 1.5
    assert (format_bytes("2048 KiB"), format_seconds("1500 us")) == ("2 MiB", "1.5 ms")
    with pytest.raises(ValueError, match="could mean bits"):
        cost("allreduce", "ring", "14 Gb", 64)
