import json
import subprocess
import sys
from collections import Counter
from itertools import pairwise

import matplotlib.pyplot as plt
import numpy as np
import pytest

import collab
from collab.costs import Link, cost
from collab.costs.collectives import COLLECTIVES, FORMULAS
from collab.costs.nccl import Tuning
from collab.costs.network import PRESETS
from collab.costs.traffic import of_library
from collab.simulation import GPU, Machine, measured_times

KIB, MIB, GIB = 2**10, 2**20, 2**30
H100 = Machine.named("dgx-h100")


@pytest.mark.parametrize(
    ("name", "ranks", "size", "choice", "microseconds"),
    [  # worked out from NCCL's tuning.cc
        ("dgx-h100", 2048, KIB, "tree LL", 95.3),
        ("dgx-h100", 2048, MIB, "tree LL128", 182.6),
        ("dgx-h100", 2048, GIB, "tree Simple", 7745),
        ("dgx-h100", 2048, 32 * GIB, "ring Simple", 205_937),
        ("dgx-a100", 8, MIB, "ring LL", 35.9),
        ("dgx-a100", 8, 16 * MIB, "ring LL128", 173.6),
        ("dgx-a100", 8, GIB, "ring Simple", 7885),
    ],
)
def test_a_preset_gives_nccls_own_choice_and_time(name, ranks, size, choice, microseconds):
    machine = Machine.named(name)
    ways = machine.candidates("allreduce", size, ranks)
    assert min(ways, key=ways.get) == choice
    assert machine.seconds("allreduce", size, ranks) == pytest.approx(microseconds * 1e-6, 1e-3)


def test_a_presets_stated_error_is_that_against_published_allreduces():
    def ratio(name, ranks, size, microseconds):
        return Machine.named(name).seconds("allreduce", size, ranks) / (microseconds * 1e-6)

    # stas00/ml-engineering, network/README.md.
    large = [("dgx-a100", 8, GIB, 8204), ("dgx-b200", 32, GIB, 5747), ("dgx-h100", 2048, GIB, 6900)]
    small = [("dgx-a100", 8, MIB, 102), ("dgx-b200", 32, MIB, 378)]
    percent = np.ceil(100 * max(abs(ratio(*call) - 1) for call in large))
    assert f"within {percent:.0f}% at 1 GiB" in H100.accuracy
    assert f"{max(1 / ratio(*call) for call in small):.1f} times too quick" in H100.accuracy


@pytest.mark.parametrize("name", PRESETS)
def test_every_collective_takes_longer_with_more_bytes_and_none_beats_the_wire(name):
    machine = Machine.named(name)
    for collective in COLLECTIVES:
        assert machine.seconds(collective, GIB, 1) == 0
        for ranks in (2, 8, 9, 100, 4096):
            times = [machine.seconds(collective, 2 ** (k / 2), ranks) for k in range(0, 66, 3)]
            assert all(0 < a <= b for a, b in pairwise(times)), (collective, ranks)
            link = machine.network if ranks > 8 else machine.within_node
            assert machine.seconds(collective, GIB, ranks) > GIB / 2 / link.bandwidth / 8


def test_the_gpus_of_a_node_share_its_port():
    machine = Machine("h100", gpus_per_node=8, network="8 GB/s")
    whole_nodes = machine.seconds("allgather", 8 * GIB, 32)
    one_on_each = machine.seconds("allgather", 8 * GIB, range(0, 32, 8))
    assert whole_nodes == pytest.approx(8 * GIB * 31 / 32 / (0.96 * 8e9), 0.01)
    assert one_on_each == pytest.approx(8 * GIB * 3 / 4 / (0.96 * 1e9), 0.01)
    # In an all-to-all, each of eight GPUs sends three quarters of its buffer through the port.
    assert machine.seconds("alltoall", GIB, 32) == pytest.approx(6 * GIB / (0.96 * 8e9), 0.01)
    assert machine.seconds("send", GIB, (7, 8)) > 100 * machine.seconds("send", GIB, (6, 7))


def test_ranks_may_be_counted_or_listed_in_any_way():
    expected = H100.seconds("allreduce", MIB, 16)
    for ranks in (np.int64(16), range(16), list(range(31, 15, -1)), np.arange(16), {*range(16)}):
        assert H100.seconds("allreduce", "1 MiB", ranks) == expected


def test_a_plain_link_takes_what_the_emulated_one_does():
    link = Link.parse("1 Gbit/s, 50 us", within_node="10 GB/s, 2 us", ranks_per_node=4)
    machine = Machine.from_link(link)
    for collective in FORMULAS:
        for n, used in ((4, link.within_node), (6, link), (16, link)):
            row, ports = COLLECTIVES[collective], Counter()
            call = cost(collective, None, 3 * MIB, n)
            for rank in range(n) if collective not in ("send", "recv", "sendrecv") else ():
                ports.update(link.node_ports(rank, of_library(row, rank, n, 0, 3 * MIB).sends))
            held = max([call.bytes / used.bandwidth, *ports.values()])
            expected = call.rounds * used.latency + held
            assert machine.seconds(collective, 3 * MIB, n) == pytest.approx(expected), collective
    assert machine.seconds("barrier", 0, 8) == pytest.approx(3 * 50e-6)


def test_a_kernel_waits_for_its_arithmetic_or_its_memory():
    gpu = GPU("toy", 100e12, 1e9, 1e12, 10e12, matmul_efficiency=0.5, memory_efficiency=0.25)
    machine = H100.replace(gpu=gpu)
    assert machine.compute_seconds(1e12, 1e9) == pytest.approx(0.02)
    assert machine.compute_seconds(1e12, 1e10) == pytest.approx(0.04)
    assert machine.compute_seconds(1e12, dtype="torch.float32") == pytest.approx(0.2)
    with pytest.raises(ValueError, match="no GPU"):
        Machine.from_link("1 Gbit/s").compute_seconds(1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Machine.named("dgx-h10"), "Did you mean 'dgx-h100'"),
        (lambda: Machine("v100", network="1 GB/s"), "no GPU 'v100'"),
        (lambda: H100.replace(gpus_per_node=0), "gpus_per_node"),
        (lambda: H100.replace(network=100), "bits or bytes"),
        (lambda: H100.replace(network="0 GB/s"), "above zero"),
        (lambda: H100.replace(network=Link(np.inf)), "finite"),
        (lambda: H100.replace(network="1 GB/s (9 GB/s within nodes of 2)"), "from_link"),
        (lambda: GPU("toy", -1, 1, 1), "flops"),
        (lambda: GPU("toy", 1, 1, 1, matmul_efficiency=1.5), "at most 1"),
        (lambda: Tuning(overlap=2), "overlap"),
        (lambda: H100.seconds("all-reduce", 1, 2), "Did you mean 'allreduce'"),
        (lambda: H100.seconds("allreduce", -1, 2), "nbytes"),
        (lambda: H100.seconds("allreduce", np.nan, 2), "nbytes"),
        (lambda: H100.seconds("allreduce", 1, 0), "ranks"),
        (lambda: H100.seconds("allreduce", 1, 2.5), "ranks"),
        (lambda: H100.seconds("allreduce", 1, 10**12), "1,000,000"),
        (lambda: H100.seconds("allreduce", 1, range(10**12)), "1,000,000"),
        (lambda: H100.seconds("allreduce", 1, []), "empty"),
        (lambda: H100.seconds("allreduce", 1, [0, -1]), "a rank's number"),
        (lambda: H100.seconds("allreduce", 1, range(-2, 2)), "a rank's number"),
        (lambda: H100.compute_seconds(-1), "flops"),
    ],
)
def test_the_impossible_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    "machine",
    [
        H100,
        Machine.from_link("1 Gbit/s, 50 us"),
        H100.replace(tuning=Tuning(delays=(0, 1e-6), overlap=0.5), basis="Fitted.", name="é"),
    ],
    ids=["preset", "link", "tuned"],
)
def test_a_machine_comes_back_from_its_file(machine, tmp_path):
    machine.save(tmp_path / "m.json")
    assert Machine.load(machine.save(tmp_path / "m.json")) == machine


def test_a_file_of_version_1_loads(tmp_path):
    links = {"within_node": {"bandwidth": 3e11, "latency": 0}, "network": {"bandwidth": 1e9}}
    gpu = {"name": "toy", "flops": 1e12, "memory": 1e9, "memory_bandwidth": 1e11}
    saved = {"format": "collab-machine", "version": 1, "gpu": gpu, "gpus_per_node": 2}
    (tmp_path / "m.json").write_text(json.dumps(saved | links | {"tuning": {"start": 2}}))
    machine = Machine.load(tmp_path / "m.json")
    assert (machine.gpu.flops, machine.network, machine.tuning.start) == (1e12, Link(1e9), 2)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:50], "damaged"),
        (lambda text: "[]", "not a machine"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "upgrade"),
        (lambda text: text.replace('"network"', '"net"'), "'network' is missing"),
        (lambda text: text.replace('"gpus_per_node": 8', '"gpus_per_node": -8'), "gpus_per_node"),
        (lambda text: text.replace('"gpus_per_node": 8,', ""), "'gpus_per_node' is missing"),
        (lambda text: text.replace('"overlap"', '"overlop"'), "overlop"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(damage, message, tmp_path):
    path = H100.save(tmp_path / "m.json")
    path.write_text(damage(path.read_text()))
    with pytest.raises(ValueError, match=message):
        Machine.load(path)


def test_saving_spares_another_kind_of_file(tmp_path):
    (tmp_path / "config.json").write_text('{"hidden_size": 8}')
    with pytest.raises(FileExistsError):
        H100.save(tmp_path / "config.json")
    assert (tmp_path / "config.json").read_text() == '{"hidden_size": 8}'


def test_the_choice_is_drawn_and_marked_as_predicted(tmp_path):
    ax = H100.plot("allreduce", 1024)
    lines = {line.get_label(): line.get_ydata() for line in ax.get_lines()}
    plt.close(ax.figure)
    assert list(lines.pop("chosen")) == list(np.min(list(lines.values()), axis=0))
    assert len(lines) == 6
    caption = collab.load(H100.predict("allreduce", 1024).save(tmp_path / "r.json")).caption()
    assert caption.startswith("Predicted: allreduce on 1,024 ranks")
    assert "tree LL from 1 KiB" in caption
    assert H100.accuracy in caption


def test_a_result_is_predicted_on_a_machine():
    measured = measured_times("sophia").where(bytes=[KIB, MIB])
    predicted = measured.predict(1024, machine=H100)
    assert len(predicted.table) == 6
    for row in predicted.table.itertuples():
        assert (row.model, row.seconds) == (True, H100.seconds(row.collective, row.bytes, 1024))
    assert H100.accuracy in repr(predicted)
    assert "Argonne" not in repr(predicted)
    assert set(measured.predict(machine=H100).table["world_size"]) == {16}
    assert repr(measured.predict(1024, [MIB, GIB], machine="dgx-h100")) == repr(
        measured.predict(1024, [MIB, GIB], machine=H100)
    )
    with pytest.raises(ValueError, match="Did you mean 'dgx-h100'"):
        measured.predict(8, machine="h100")


def test_a_collective_may_be_spelt_as_torch_and_nccl_do():
    assert H100.seconds("all_reduce", GIB, 64) == H100.seconds("allreduce", GIB, 64)
    assert H100.seconds("ReduceScatter", GIB, 64) == H100.seconds("reduce_scatter", GIB, 64)


def test_a_machine_predicts_a_named_algorithm_and_leaves_out_a_compressor():
    table = measured_times("sophia").where(collective="allreduce", bytes=MIB).table
    rows = [table.assign(method=name).iloc[0] for name in ("fp32", "ring", "1bit")]
    with pytest.warns(UserWarning, match="left out.*1bit"):
        predicted = collab.Result(rows, {"kind": "bandwidth"}).predict(1024, machine=H100).table
    ways = H100.candidates("allreduce", MIB, 1024)
    assert predicted["seconds"].tolist() == [ways["tree LL128"], ways["ring LL"]]


def test_prediction_needs_neither_torch_nor_mpi():
    code = (
        "import sys; from collab.simulation import layouts; layouts('gpt2', 'ethernet', gpus=2); "
        "print(*{'torch', 'mpi4py', 'ipyparallel'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""


def test_a_printed_table_leaves_out_its_empty_columns():
    heading = measured_times("sophia").to_markdown().splitlines()[0]
    assert ("busbw_gb_s" in heading, "codec_seconds" in heading) == (True, False)
