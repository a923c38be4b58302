import math
import os
import signal
import sys
import threading

import numpy as np
import pytest

import collab
from collab.algorithms import ALGORITHMS, bruck_allgather, ring_allreduce
from collab.costs import Link, cost
from collab.costs.collectives import FORMULAS
from collab.errors import LinkWarning

TWO_NODES = Link.parse("1 Gbit/s", within_node="nvlink-4", ranks_per_node=2)


def quick(cluster, *args, **options):
    return collab.experiments.bandwidth(cluster, *args, **{"seconds": 1e-3, **options})


def one_after_another(comm, x):
    if comm.rank:
        comm.send(x, 0)
        comm.recv(x, 0)
        return
    for worker in range(1, comm.size):
        x += comm.recv(np.empty_like(x), worker)
    for worker in range(1, comm.size):
        comm.send(x, worker)


def test_columns_follow_the_conventions(cluster, tmp_path):
    result = quick(cluster, methods=["fp32", "1bit"], sizes=["1 MiB", 4096, 4098])
    table = result.table
    assert list(zip(table.method, table.bytes, strict=True)) == [
        *[("fp32", 4096), ("fp32", 2**20), ("1bit", 4096), ("1bit", 2**20)]
    ]
    assert {*table.transport} == {"mpi"} and {*table.link} == {""} and {*table.world_size} == {4}
    np.testing.assert_allclose(table.algbw_gb_s, table.bytes / table.seconds / 1e9)
    np.testing.assert_allclose(table.busbw_gb_s, 1.5 * table.algbw_gb_s)
    assert ((table.seconds_low <= table.seconds) & (table.seconds <= table.seconds_high)).all()
    exact, one_bit = table.iloc[1], table.iloc[3]
    assert (exact.wire_bytes, exact.codec_seconds, exact.compressed) == (1.5 * 2**20, 0, False)
    assert one_bit.compressed and 0 < one_bit.codec_seconds < one_bit.seconds
    assert exact.wire_bytes / one_bit.wire_bytes == pytest.approx(32, rel=0.01)
    assert not table.checked.any() and (table.calls >= 3).all()
    assert result.meta["environment"]["world_size"] == 4
    result.save(tmp_path / "saved.json")
    assert collab.load(tmp_path / "saved.json").table.equals(table)


@pytest.mark.parametrize("collective", sorted(set(FORMULAS) - {"send", "recv"}))
def test_every_collective_by_every_algorithm(cluster, collective):
    names = list(ALGORITHMS.get(collective, ()))
    table = quick(cluster, collective, methods=["library", *names], sizes=300_000).table
    assert list(table.method) == ["library", *names] and {*table.bytes} == {300_000}
    # Only messages are counted, and of the library's calls only sendrecv is made of them.
    np.testing.assert_equal(table.rounds[0], 1 if collective == "sendrecv" else math.nan)
    assert list(table.rounds[1:]) == [cost(collective, name, 1, 4).rounds for name in names]
    assert (table.wire_bytes > 0).all()


@pytest.mark.parametrize(("collective", "own_share"), [("allreduce", 1), ("allgather", 1 / 4)])
def test_one_shot_reads_every_other_rank_in_one_round(cluster, collective, own_share):
    sizes = [1024, 2**16, 5 << 20]
    result = quick(cluster, collective, methods=["fp32", "one-shot"], sizes=sizes)
    table = result.where(method="one-shot").table
    assert {*table.transport} == {"symmetric (shared window)"}
    assert list(table.wire_bytes) == list(table.path_bytes) == [3 * own_share * s for s in sizes]
    assert list(table.rounds) == [1, 1, 2 if own_share == 1 else 1]  # the workspace holds 4 MiB
    assert result.fit().formula[1] == "counted rounds and bytes"


def test_every_kind_of_method(cluster):
    from collab.compression import METHODS, ExactMean, TopK

    cluster.push(pushed=one_after_another)
    own = [ring_allreduce, one_after_another, cluster.ref("pushed"), TopK(0.5), ExactMean]
    result = quick(cluster, methods=[*METHODS, *own], sizes=32768)
    table = result.table.set_index("method")
    labels = ["ring", "one_after_another", "pushed", "TopK(ratio=0.5)", "ExactMean"]
    assert list(table.index) == [*METHODS, *labels]
    assert list(table.index[table.checked]) == ["one_after_another", "pushed"]
    assert {*table.index[~table.compressed]} == {"fp32", *labels} - {"TopK(ratio=0.5)"}
    counts = table.loc["pushed", ["rounds", "wire_bytes", "path_bytes"]]
    assert list(counts) == [6, 3 * 32768, 6 * 32768]
    assert "one_after_another, pushed" in result.meta["notes"][0]
    level = quick(cluster, methods={"a": "ring", "b": own[1]}, sizes=8, checks=True)
    assert level.table.checked.all() and not level.meta["notes"]


@pytest.mark.filterwarnings("ignore::collab.errors.LinkWarning")
def test_no_call_beats_the_link(cluster):
    link = "100 Mbit/s, 1 ms"
    table = quick(cluster, methods=["fp32", "parameter-server"], sizes=50_000, link=link).table
    assert {*table.link} == {link}
    for algorithm, seconds in zip(("ring", "parameter-server"), table.seconds, strict=True):
        assert seconds > 0.9 * cost("allreduce", algorithm, 50_000, 4).seconds(link)
    with pytest.warns(LinkWarning, match="faster than this machine"):
        assert not quick(cluster, sizes="4 MiB", link="nvlink-4").table.link_kept_up.any()


def test_time_lost_between_messages_counts_as_falling_behind_the_link(cluster):
    def dawdles(comm, x):
        import time

        time.sleep(0.15)
        return ring_allreduce(comm, x)

    with pytest.warns(LinkWarning):
        table = quick(cluster, methods=dawdles, sizes=64, link="1 Gbit/s, 10 ms").table
    assert (table.rounds[0], table.link_kept_up[0]) == (6, False)


def test_a_function_is_given_a_communicator_in_every_call(cluster):
    def picky(comm, x):
        return comm.allreduce(x) if isinstance(comm, collab.Communicator) else x

    assert list(quick(cluster, methods=picky, sizes=64).table.wire_bytes) == [96]


def test_the_time_is_the_slowest_ranks(cluster):
    def late(comm, x):
        import time

        comm.allreduce(x)
        time.sleep(0.02 * (comm.rank == 3))

    assert quick(cluster, methods=late, sizes=8).table.seconds_low[0] >= 0.02


def wrong_when_large(comm, x):
    comm.allreduce(x)
    if x.size > 100 and comm.rank == 2:
        x[-1] = 77


def wrong_the_second_time(comm, x, seen=[]):  # noqa: B006
    seen.append(x.size)
    return comm.allreduce(x) if len(seen) == 1 else x


def all_send_first(comm, x):
    comm.send(x, (comm.rank + 1) % comm.size)


def raises_on_one(comm, x):
    return comm.allreduce(x) if comm.rank else 1 / 0


def one_leaves_early(comm, x):
    return comm.recv(x, 0) if comm.rank == 1 else x


@pytest.mark.parametrize(
    ("method", "words"),
    [
        (wrong_when_large, r"wrong result at 1 MiB .*rank 2, element \[262143\] is 77"),
        (lambda comm, x: comm.allreduce(x)[1:], r"at 64 B .*shape \(15,\), not \(16,\)"),
        (wrong_the_second_time, "wrong result at 64 B"),
        (all_send_first, r"failed at 64 B (?s:.*)cycle"),
        (raises_on_one, r"failed at 64 B (?s:.*)ZeroDivisionError"),
        (one_leaves_early, r"failed at 64 B (?s:.*)cycle"),
    ],
)
def test_a_wrong_function_is_reported_with_its_size(cluster, method, words):
    with pytest.raises(collab.RankError, match=f"method 'mine' .*{words}") as caught:
        quick(cluster, methods={"fp32": "fp32", "mine": method}, sizes=[64, "1 MiB"])
    assert caught.value.result.table.method[0] == "fp32"
    assert cluster.run(lambda comm: comm.allreduce(1)) == [4] * 4


def test_a_function_that_never_returns_is_stopped(cluster):
    def spins(comm, x):
        while comm.rank == 1:
            pass
        comm.allreduce(x)

    with pytest.raises(collab.RankError, match=r"failed at 8 B (?s:.*)not returned after 0.3 s"):
        quick(cluster, methods=spins, sizes=8, timeout=0.3)
    assert cluster.run(lambda comm: comm.allreduce(1)) == [4] * 4


def test_a_wrong_compressor_is_reported(cluster):
    class Backwards:
        scheme = "allgather"

        def encode(self, x, *, rng):
            return (x,)

        def decode(self, payload, like):
            return -payload[0]

    with pytest.raises(collab.RankError, match=r"at 64 KiB .*true mean"):
        quick(cluster, methods=Backwards(), sizes="64 KiB")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"collective": "barrier"}, "collective must be one of"),
        ({"methods": ["rnig"]}, "Did you mean 'ring'"),
        ({"methods": []}, "methods is empty"),
        ({"methods": ["ring", ring_allreduce]}, "two methods are called 'ring'"),
        ({"methods": [3]}, "'3' is none of these"),
        ({"methods": bruck_allgather}, "pass collective='allgather'"),
        ({"collective": "gather", "methods": "1bit"}, "cannot do gather"),
        ({"sizes": []}, "sizes must be"),
        ({"sizes": [0]}, "above zero"),
        ({"sizes": [-4]}, "not a size"),
        ({"sizes": [8, "1 PiB"]}, "of memory.*keep the sizes under"),
        ({"sizes": "1e30 B"}, "of memory for 4 ranks on"),
        ({"collective": "gather", "methods": "one-shot"}, "no gather method 'one-shot'"),
        ({"methods": "one-shot", "link": TWO_NODES}, "symmetric memory needs all ranks on one"),
        ({"transports": ["nccl"]}, "needs GPUs"),
        ({"transports": "gloo"}, "transports must be"),
        ({"link": "fast"}, "presets"),
        ({"seconds": 0}, "seconds must be"),
    ],
)
def test_bad_arguments_are_refused_before_any_data_moves(cluster, options, words):
    def sent(comm):
        return comm.bytes_sent

    before = cluster.run(sent)
    with pytest.raises((ValueError, TypeError), match=words):
        quick(cluster, **options)
    assert cluster.run(sent)[0] - before[0] < 100


def test_an_interrupt_keeps_what_was_measured(cluster):
    def stalls_when_large(comm, x):
        import time

        from collab.cluster.engine.services import post

        if x.size > 2:
            post("stalled")
            time.sleep(60)
        comm.allreduce(x)

    once = threading.Lock()

    def interrupt(rank, item):
        if once.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGINT)

    cluster.listeners.append(interrupt)
    try:
        with pytest.warns(UserWarning, match="Interrupted after 1 of 3"):
            result = quick(cluster, methods=stalls_when_large, sizes=[8, 16, 32])
    finally:
        cluster.listeners.remove(interrupt)
    assert list(result.table.bytes) == [8] and "Interrupted" in result.meta["notes"][0]
    assert cluster.run(lambda comm: comm.allreduce(1)) == [4] * 4


def test_the_users_log_is_left_alone_and_the_engines_stay_light(cluster):
    def start(comm):
        comm.log.clear()
        comm.log.start(["allreduce", "allgather"])
        comm.allreduce(1)

    def finish(comm):
        state = sorted(comm.log.ops), len(comm.log.events), "pandas" in sys.modules
        comm.log.stop()
        comm.log.clear()
        return state

    cluster.run(start)
    quick(cluster, sizes=8)
    assert cluster.run(finish) == [(["allgather", "allreduce"], 1, False)] * 4


def test_one_rank_sends_nothing_but_names_its_transport(on_ranks):
    def measure(comm):
        from collab.experiments.on_ranks import bandwidth

        point = bandwidth.Point("allreduce", "ring", 64, "mpi", None, 1e-3, False, 1)
        return bandwidth.measure(comm, point)

    (row,) = on_ranks(1, measure)
    assert (row["transport"], row["wire_bytes"], row["rounds"]) == ("mpi", 0, 0)


def test_torch_beside_mpi_and_after_a_failure(cluster):
    with pytest.raises(collab.RankError, match="ZeroDivisionError"):
        quick(cluster, methods=raises_on_one, sizes=8, transports="torch", timeout=0.3)
    methods = ["fp32", "ring", "one-shot"]
    table = quick(cluster, methods=methods, sizes=4096, transports=["torch", "mpi"]).table
    assert list(table.transport) == [*["gloo", "mpi"] * 2, "symmetric (shared window)"]


@pytest.mark.gpu
def test_the_default_transport_on_a_gpu_is_the_one_that_comm_uses(gpu_cluster):
    table = quick(gpu_cluster, methods=["fp32", "1bit", "ring"], sizes="4 MiB").table
    shared = gpu_cluster.environment["shared_gpu"]
    assert {*table.transport} == {"mpi (host-staged)" if shared else "nccl"}
    direct = quick(gpu_cluster, sizes="4 MiB", transports="nccl").table
    assert {*direct.transport} == {"nccl (shared GPU)" if shared else "nccl"}
    staged = quick(gpu_cluster, sizes="4 MiB", transports="mpi").table
    assert {*staged.transport} == {"mpi (host-staged)"}
