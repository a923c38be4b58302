import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import collab
from collab.costs import Link
from collab.simulation import Machine, measured_times
from collab.simulation.least_squares import least_squares

COLUMNS = ["collective", "world_size", "bytes", "seconds"]
POLARIS = measured_times("polaris")
SIZES = [4**power for power in range(5, 18)]
PAGE = (Path(__file__).parents[2] / "docs/prediction.md").read_text("utf-8")


def times_on(machine, ranks, collectives=("allreduce",)):
    return pd.concat([machine.predict(name, ranks, SIZES).table[COLUMNS] for name in collectives])


@pytest.fixture(scope="module")
def fitted():
    return Machine.fit(POLARIS.where(world_size=[8, 32]), gpus_per_node=4)


def test_8_and_32_gpus_predict_1024_as_well_as_is_stated(fitted):
    errors = fitted.compare(POLARIS.where(world_size=1024)).errors("1 MiB")
    assert errors["collective"].tolist() == ["allgather", "allreduce", "alltoall"]
    assert errors["median_error"].max() <= 0.2
    assert errors["worst_factor"].max() < 3
    stated = re.search(r"median errors of (\d+)% to (\d+)%", fitted.accuracy).groups()
    found = 100 * errors["median_error"].agg(["min", "max"])
    assert list(map(int, stated)) == pytest.approx(found.tolist(), abs=1)


def test_a_fitted_machine_is_smooth_between_the_measured_sizes(fitted):
    for collective in ("allreduce", "allgather", "reduce_scatter", "alltoall", "broadcast"):
        counts = [8, 16, 32, 64, 128, 256, 512, 1024, 2048]
        times = fitted.predict(collective, counts).table
        grid = times.pivot(index="world_size", columns="bytes", values="seconds").to_numpy()
        assert (np.diff(grid, axis=1) >= 0).all()
        # Twice the ranks may bring pieces below a costly size, but never a leap either way.
        assert all(((b / a > 0.8) & (b / a < 2.5)).all() for a, b in pairwise(grid))


def test_a_fit_names_its_gpu_survives_a_file_and_draws_with_credit(fitted, tmp_path):
    assert fitted.gpu.memory == 40e9
    assert Machine.load(fitted.save(tmp_path / "m.json")) == fitted
    caption = fitted.compare(POLARIS.where(world_size=1024)).caption()
    assert "Predicted and measured" in caption
    assert "Argonne" in caption


@pytest.mark.slow
def test_a_bare_table_in_any_order_meets_the_target_too():
    table = POLARIS.where(world_size=[8, 32]).table[COLUMNS].sample(frac=1, random_state=0)
    errors = Machine.fit(table, gpus_per_node=4).compare(POLARIS).errors("1 MiB")
    assert errors["median_error"].max() <= 0.2
    assert errors.query("world_size == 1024")["worst_factor"].max() < 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("label", "rows"),
    [
        ("8 and 32 GPUs", {"world_size": [8, 32]}),
        ("8 GPUs", {"world_size": 8}),
        ("32 GPUs", {"world_size": 32}),
        *(
            (f"8 and 32, only {name}", {"world_size": [8, 32], "collective": name})
            for name in ("allreduce", "allgather", "alltoall")
        ),
    ],
)
def test_the_manual_gives_the_errors_of_each_fit(label, rows):
    machine = Machine.fit(POLARIS.where(**rows), gpus_per_node=4)
    errors = machine.compare(POLARIS.where(world_size=1024)).errors("1 MiB")
    stated = re.search(rf"^\| {label} \|(.*)", PAGE, re.MULTILINE)[1]
    percents, factors = np.array(re.findall(r"(\d+)% \(([\d.]+)\)", stated), float).T
    assert percents == pytest.approx(100 * errors["median_error"], abs=2)
    assert factors == pytest.approx(errors["worst_factor"], abs=0.15)


def test_sophia_is_found_to_have_the_network_of_a_dgx_a100():
    sophia = measured_times("sophia")
    machine = Machine.fit(sophia, gpus_per_node=8)
    assert machine.compare(sophia).errors()["median_error"].max() < 0.1
    assert machine.network.bandwidth == pytest.approx(8 * 25e9, 0.1)


@pytest.mark.parametrize("network", ["3200 Gbit/s", "400 Gbit/s, 80 us", "1 Gbit/s, 1 ms"])
def test_a_known_machine_is_recovered_from_its_allreduce(network):
    true = Machine.named("dgx-h100").replace(network=network)
    machine = Machine.fit(times_on(true, [8, 16, 64]), gpus_per_node=8, gpu="h100")
    assert machine.network.bandwidth == pytest.approx(true.network.bandwidth, 0.1)
    assert machine.compare(times_on(true, 1024)).errors()["median_error"].max() < 0.1


def test_a_log_is_fitted_by_its_path_and_checked_against_its_hosts(tmp_path):
    true = Machine.named("dgx-h100")
    lines = [
        f"#  Rank {r} Group 0 Pid 7 on n{r // 8} device {r % 8} [0x1] NVIDIA H100 80GB HBM3"
        for r in range(16)
    ]
    lines += ["# size count type redop root time algbw busbw #wrong"]
    for size in SIZES:
        us = true.seconds("allreduce", size, 16) * 1e6
        rate = size / us / 1e3
        lines += [f"{size} {size // 4} float sum -1 {us:.2f} {rate:.2f} {rate * 1.875:.2f} 0"]
    log = tmp_path / "all_reduce.log"
    log.write_text("\n".join(lines) + "\n")
    machine = Machine.fit([log, collab.read_log(log)], gpus_per_node=8)
    assert machine.gpu == true.gpu
    assert machine.seconds("allreduce", 2**30, 16) == pytest.approx(
        true.seconds("allreduce", 2**30, 16), 0.05
    )
    with pytest.warns(UserWarning, match="16 ranks on 2 hosts"):
        Machine.fit(log, gpus_per_node=4)


def test_a_sweep_on_real_ranks_is_fitted_by_the_librarys_calls_alone(cluster):
    sweep = collab.experiments.bandwidth(
        cluster, methods=["fp32", "ring"], sizes=SIZES[:5], seconds=0.005
    )
    with pytest.warns(UserWarning) as caught:
        machine = Machine.fit(sweep, gpus_per_node=4)
        alone = Machine.fit(sweep.where(method="fp32"), gpus_per_node=4)
    assert any("No measurement left a node" in str(warning.message) for warning in caught)
    assert machine == alone
    assert 0 < machine.seconds("allreduce", 2**20, 4) < machine.seconds("allreduce", 2**20, 1024)


def test_times_on_one_node_take_the_network_that_is_given():
    times = times_on(Machine.named("dgx-a100"), 8)
    machine = Machine.fit(times, gpus_per_node=8, gpu="a100", network="25 Gbit/s")
    assert machine.network == Link.parse("25 Gbit/s")
    assert machine.within_node.bandwidth == pytest.approx(300e9, 0.05)


def test_measurements_may_be_a_csv_file(tmp_path):
    machine = Machine.named("dgx-a100")
    times_on(machine, 16).to_csv(tmp_path / "times.csv", index=False, encoding="utf-8-sig")
    assert machine.compare(tmp_path / "times.csv").errors()["worst_factor"].max() < 1.001


def test_times_on_an_emulated_link_give_that_link_back():
    true = Machine.from_link("100 Mbit/s, 1 ms")
    machine = Machine.fit(times_on(true, 4).assign(link="100 Mbit/s, 1 ms"), gpus_per_node=1)
    assert machine.seconds("allreduce", 2**20, 64) == pytest.approx(
        true.seconds("allreduce", 2**20, 64), 0.01
    )


@pytest.mark.parametrize(
    ("rows", "doubt"), [(slice(4), "large enough"), (slice(-4, None), "small enough")]
)
def test_a_fit_says_what_its_sizes_cannot_show(rows, doubt):
    times = times_on(Machine.named("dgx-a100").replace(network="25 Gbit/s, 200 us"), 16)
    with pytest.warns(UserWarning, match=doubt):
        assert doubt in Machine.fit(times.iloc[rows], gpus_per_node=8).accuracy


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.drop(columns="seconds"), r"lack \['seconds'\]"),
        (lambda t: t.iloc[:0], "no measurement"),
        (lambda t: [], "no measurements"),
        (lambda t: t.iloc[:3], "4 message sizes"),
        (lambda t: t.assign(seconds=np.nan), "row 0 .* seconds = nan"),
        (lambda t: t.assign(seconds=0), "seconds = 0"),
        (lambda t: t.assign(bytes="1K"), "bytes = '1K'"),
        (lambda t: t.assign(world_size=2.5), "world_size = 2.5"),
        (lambda t: t.assign(world_size=1), "two ranks or more"),
        (lambda t: t.assign(world_size=10**9), "1,000,000"),
        (lambda t: t.assign(model=True), "all predictions"),
        (lambda t: t.assign(compressed=True), "all compressed"),
        (lambda t: t.assign(gpus_per_node=4), "rows say 4"),
        (lambda t: [t.assign(transport="mpi"), t.assign(transport="nccl")], "mix the transports"),
        (lambda t: [t, t.assign(link="1 Gbit/s")], "mix the links"),
        (lambda t: pd.concat([t.assign(method="a"), t.assign(method="b")]), "library's call"),
    ],
)
def test_unusable_measurements_are_refused(spoil, message):
    with pytest.raises(ValueError, match=message):
        Machine.fit(spoil(times_on(Machine.named("dgx-a100"), 16)), gpus_per_node=8)


def test_least_squares_finds_the_bottom_of_a_curved_valley():
    found = least_squares(lambda p: np.array([10 * (p[1] - p[0] ** 2), 1 - p[0]]), np.zeros(2))
    assert found == pytest.approx([1, 1], abs=1e-3)
