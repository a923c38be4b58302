"""The link's times are exact on a clock that the tests drive. Real ones have lower bounds only."""

import json
import time
import warnings

import numpy as np
import pytest

from collab.cluster.engine.services import post
from collab.communication.link import pacing
from collab.communication.link.nodes import NodePorts
from collab.communication.link.pacing import Pacer
from collab.costs import Link, traffic
from collab.costs.collectives import COLLECTIVES
from collab.errors import LinkWarning

# One message of SIZE takes UNIT seconds on SLOW.
SIZE, SLOW, UNIT = 40_000, "1 MB/s", 0.04


def message(pacer, name, rank, peer, size=100, now=0.0):
    return pacer.book(
        name, (rank, peer), traffic.of_library(COLLECTIVES[name], rank, 8, peer, size), now
    )


def collective(pacer, name, ranks, size=100):
    return pacer.book(
        name, ranks, traffic.of_library(COLLECTIVES[name], 0, len(ranks), None, size), 0.0
    )


def test_messages_share_a_port_but_not_a_direction_or_their_latency():
    pacer = Pacer(Link(100, 0.25))
    assert [message(pacer, "send", 0, peer) for peer in (1, 2, 3)] == [1.25, 2.25, 3.25]
    assert [message(pacer, "recv", 0, peer) for peer in (1, 2)] == [1.25, 2.25]
    assert message(pacer, "send", 0, 1, now=2.5) == 1.75
    assert message(pacer, "send", 0, 1, now=100.0) == 1.25  # an idle port saves nothing up


def test_a_collective_takes_both_ports_and_a_barrier_neither():
    pacer = Pacer(Link(100, 0.25))
    assert collective(pacer, "allreduce", range(4)) == 1.5 + 6 * 0.25
    assert message(pacer, "send", 0, 1) == message(pacer, "recv", 0, 1) == 2.75
    assert collective(pacer, "barrier", range(4), size=0) == 2 * 0.25
    assert collective(pacer, "allreduce", [0]) == 0


def test_a_link_within_a_node_has_its_own_speed_and_ports():
    pacer = Pacer(Link(100, 0.25, within_node=Link(400), ranks_per_node=2))
    assert [message(pacer, "send", 1, peer) for peer in (2, 0, 0, 3)] == [1.25, 0.25, 0.5, 2.25]
    assert collective(Pacer(pacer.link), "allreduce", (3, 2)) == 0.25
    assert collective(Pacer(pacer.link), "allreduce", (1, 2)) == 1.5


@pytest.mark.parametrize(
    ("transfers", "kept_up"),
    [
        ([], True),
        ([(0.01, 0.011, 1000)] * 5, True),
        ([(0.01, 0.02, 1000)] * 5, False),
        ([(0.01, 0.01, 1000)] * 5 + [(0.01, 1.0, 1000)], True),  # one spike
        ([(1e-6, 1e-3, 8)] * 20 + [(1.0, 1.0, 10**6)], True),  # late, but too short to matter
        ([(0.01, 0.01, 8)] * 5 + [(0.011, 0.1, 10**9)], False),  # only the latency is in reach
    ],
)
def test_when_the_machine_counts_as_too_slow(transfers, kept_up):
    pacer = Pacer(Link(1))
    for transfer in transfers:
        pacer.observe(*transfer)
    assert pacer.kept_up == kept_up


def timed(comm, work, *link, **options):
    """`work`'s result, and its start and end on the clock that the ranks of a host share."""
    with comm.link(*link, **options, warn=False):
        start = time.monotonic()
        return work(comm), start, time.monotonic()


def run_timed(cluster, work, *link, **options):
    results, starts, ends = zip(*cluster.run(timed, work, *link, **options), strict=True)
    return list(results), max(ends) - min(starts)


class DrivenClock(pacing.Clock):
    """Stands still, and lets no call wait. `advance` moves it to when all calls so far are over."""

    now = latest = 0.0

    def at(self, moment):
        return self.now

    def until(self, reading):
        self.latest = max(self.latest, reading)
        return iter(())

    def advance(self):
        self.now = self.latest


def run_driven(cluster, work, *link, **options):
    """`work`'s results, and the seconds that the link has given the slowest rank."""

    def driven(comm):
        with pytest.MonkeyPatch.context() as patch, comm.link(*link, **options, warn=False):
            patch.setattr(pacing, "clock", DrivenClock())
            return work(comm), pacing.clock.latest

    results, seconds = zip(*cluster.run(driven), strict=True)
    return list(results), pytest.approx(max(seconds))


def test_the_real_clock_waits_until_the_moment_and_no_longer(monkeypatch):
    readings = iter([1.0, 1.9, 2.0])
    monkeypatch.setattr(pacing, "perf_counter", lambda: next(readings))
    assert list(pacing.clock.until(pacing.clock.at(2.0))) == [2.0, 2.0]


def filled(comm, *shape):
    return np.full((*shape, SIZE // 8), comm.rank + 1.0)


@pytest.mark.parametrize(
    ("name", "rows", "units", "rounds"),
    [
        ("allreduce", (), 1.5, 6),
        ("allgather", (), 3, 3),
        ("alltoall", (4,), 3, 3),
        ("broadcast", (), 2, 2),
        ("gather", (), 3, 1),
    ],
)
def test_pacing_changes_the_time_and_nothing_else(cluster, name, rows, units, rounds):
    def work(comm):
        before = comm.bytes_sent
        return getattr(comm, name)(filled(comm, *rows)), comm.bytes_sent - before

    paced, seconds = run_driven(cluster, work, SLOW, "5 ms")
    np.testing.assert_equal(paced, cluster.run(work))
    assert seconds == units * UNIT + rounds * 0.005


def test_a_parameter_servers_bottleneck_emerges(cluster):
    def work(comm):
        x = filled(comm)
        if comm.rank:
            comm.send(x, 0)
            return comm.recv(x, 0)[0]
        arrivals = [comm.recv(x.copy(), rank, async_op=True) for rank in (1, 2, 3)]
        x += sum(arrival.wait() for arrival in arrivals)
        pacing.clock.advance()
        for departure in [comm.send(x, rank, async_op=True) for rank in (1, 2, 3)]:
            departure.wait()
        return x[0]

    sums, seconds = run_driven(cluster, work, SLOW)
    assert sums == [10] * 4
    assert seconds == 6 * UNIT  # a ring needs 1.5


def test_subgroups_share_their_parents_link(cluster):
    def work(comm):
        groups = [comm.split(comm.rank // 2), comm.split(comm.rank % 2)]
        handles = [group.allreduce(filled(comm), async_op=True) for group in groups]
        sums = [handle.wait()[0] for handle in handles]
        for group in groups:
            group.close()
        return sums

    sums, seconds = run_driven(cluster, work, "250 kB/s")
    assert sums == [[3, 4], [3, 6], [7, 4], [7, 6]]
    assert seconds == 2 * 4 * UNIT


def test_ranks_of_one_node_use_the_link_within_it(cluster):
    def work(comm):
        x = filled(comm)
        return comm.sendrecv(x, comm.rank ^ 1, out=x.copy(), source=comm.rank ^ 1)[0]

    # On the link between nodes this would take eleven hours.
    values, seconds = run_driven(cluster, work, "1 B/s", within_node=SLOW, ranks_per_node=2)
    assert values == [2, 1, 4, 3]
    assert seconds == UNIT


def exchange_with(comm, peer):
    x = filled(comm)
    comm.sendrecv(x, peer, out=x.copy(), source=peer)


@pytest.mark.parametrize(
    ("calls", "units"),
    [
        (lambda comm, mesh: mesh["inside"].allreduce(filled(comm)), 0.1),
        (lambda comm, mesh: mesh["across"].allreduce(filled(comm)), 2),
        (lambda comm, mesh: comm.rank % 2 or mesh["across"].allreduce(filled(comm)), 1),
        (lambda comm, mesh: exchange_with(comm, comm.rank ^ 2), 2),
        (lambda comm, mesh: comm.allreduce(filled(comm)), 1.5),  # a ring leaves each node once
        (lambda comm, mesh: comm.alltoall(filled(comm, 4)), 4),
    ],
)
def test_a_nodes_ranks_share_its_port_and_one_alone_has_all_of_it(cluster, calls, units):
    def work(comm):
        calls(comm, comm.mesh(across=2, inside=2))
        comm.barrier()  # on this clock, a rank would leave before the others had booked

    _, seconds = run_driven(cluster, work, SLOW, within_node="10 MB/s", ranks_per_node=2)
    assert seconds == units * UNIT
    assert not NodePorts(cluster.run(lambda comm: comm._shared.job)[0]).path.exists()


def test_a_nodes_port_has_two_directions_and_is_given_back(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    link = Link(100, within_node=Link(400), ranks_per_node=2)
    pacers = [Pacer(link, "job") for _ in range(6)]

    def send(rank, peer, pacer=None):
        sent = traffic.of_library(COLLECTIVES["send"], rank, 6, peer, 100)
        return (pacer or pacers[rank]).book("send", (rank, peer), sent, 0.0, sent.sends)

    assert [send(0, 2), send(3, 1), send(1, 4), send(5, 3)] == [1, 1, 2, 2]
    pacers.append(Pacer(link, "another job"))
    assert send(0, 2, pacers[-1]) == 1
    pacers[3].leave()
    assert send(2, 0) == 1
    for pacer in pacers:
        pacer.leave()
    assert not list(tmp_path.iterdir())


def test_the_link_ends_with_its_block_and_none_lifts_it(cluster):
    def work(comm):
        with comm.link("1 B/s"), comm.link(None):
            inside = comm.allreduce(filled(comm))[0]
        with pytest.raises(KeyError), comm.link("1 B/s"):
            raise KeyError
        with pytest.raises(ValueError, match="bits or bytes"), comm.link("10G"):
            pass
        return inside, comm.allreduce(filled(comm))[0]

    assert cluster.run(work) == [(10, 10)] * 4


def test_an_async_call_is_paced_while_the_rank_does_something_else(cluster):
    def work(comm):
        handle = comm.allreduce(filled(comm), async_op=True)
        while not handle.done():  # which does not drive it
            time.sleep(0.001)
        return handle.wait()[0]

    sums, seconds = run_timed(cluster, work, SLOW)
    assert sums == [10] * 4
    assert seconds >= 1.5 * UNIT


@pytest.mark.parametrize(
    ("link", "size", "warn", "kept_up", "warned"),
    [
        ("100 TB/s", 2**19, True, False, True),
        ("100 TB/s", 2**19, False, False, False),
        ("24 kB/s", 1000, True, True, False),
    ],
)
def test_a_link_faster_than_the_machine_warns(cluster, link, size, warn, kept_up, warned):
    def work(comm):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            for _ in range(1 + warned):  # a second block on the same line warns again
                with comm.link(link, warn=warn) as pacer:
                    comm.allreduce(np.ones(size))
        return pacer.kept_up, [(w.category, str(w.message), w.filename) for w in caught]

    for verdict, caught in cluster.run(work):
        assert verdict == kept_up
        assert len(caught) == 2 * warned
        for category, text, filename in caught:
            assert (category, filename) == (LinkWarning, __file__)
            assert "(100 TB/s) is faster than this machine" in text


def test_an_interrupt_ends_a_long_paced_wait(cluster, monkeypatch):
    def work(comm):
        x = filled(comm)
        with comm.link("1 B/s"):
            handle = comm.allreduce(x, async_op=True)
            while x[-1] != 10:  # the data has moved, so all that is left is the wait
                time.sleep(0.001)
            with comm.link(None):
                comm.sendrecv(np.ones(1), comm.rank ^ 1, out=np.ones(1), source=comm.rank ^ 1)
            if comm.rank == 0:
                post("waiting")
            handle.wait()

    def press_stop(rank, item):
        raise KeyboardInterrupt

    monkeypatch.setattr(cluster, "listeners", [press_stop])
    with pytest.raises(KeyboardInterrupt):
        cluster.run(work)
    assert cluster.run(lambda comm: comm.allreduce(filled(comm))[0]) == [10] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["nccl", "mpi"])
def test_device_arrays_are_paced(gpu_cluster, transport):
    def work(comm):
        with comm.using(transport=transport):
            return float(comm.allreduce(comm.xp.asarray(filled(comm)))[0])

    sums, seconds = run_driven(gpu_cluster, work, SLOW)
    assert sums == [3, 3]
    assert seconds == UNIT


def test_link_and_log_work_over_torch_distributed(mpiexec, tmp_path):
    job = mpiexec(
        2,
        f"""
        import json, pathlib, time
        import torch
        import collab

        collab.init_torch()
        comm = collab.from_torch()
        comm.log.start()
        x, y = torch.full((10_000,), comm.rank + 1.0), torch.zeros(10_000)
        with comm.link({SLOW!r}, warn=False):
            comm.sendrecv(x, 1 - comm.rank, out=y, source=1 - comm.rank)
            comm.allreduce(x)
        events = [event._asdict() for event in comm.log.events]
        path = pathlib.Path({str(tmp_path)!r}, str(comm.rank))
        path.write_text(json.dumps([x[0].item(), y[0].item(), events]))
        torch.distributed.destroy_process_group()
        """,
    )
    assert job.returncode == 0, job.stderr
    for rank in (0, 1):
        total, received, events = json.loads((tmp_path / str(rank)).read_text())
        assert (total, received) == (3, 2 - rank)
        assert sorted(event["op"] for event in events) == ["allreduce", "recv", "send"]
        for event in events:
            assert (event["link"], event["transport"], event["bytes"]) == (SLOW, "gloo", SIZE)
            assert event["seconds"] >= UNIT
