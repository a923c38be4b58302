import math
import time

import numpy as np
import pytest

import collab
from collab.communication.log import OPERATIONS, Event, Log, as_on_gpu


def reset(comm):
    comm.log.start(capacity=100_000)
    comm.log.stop()
    comm.log.clear()


@pytest.fixture
def cluster(cluster):
    cluster.run(reset)
    yield cluster
    cluster.run(reset)


def ops_of(comm):
    return [event.op for event in comm.log.events]


def test_off_means_off(cluster):
    def work(comm):
        def calls():
            with comm.log.span("step"):
                comm.allreduce(1)
                comm.barrier(async_op=True).wait()

        calls()
        before = ops_of(comm)
        comm.log.start()
        calls()
        comm.log.stop()
        comm.log.stop()
        calls()
        return before, ops_of(comm)

    assert cluster.run(work) == [([], ["allreduce", "barrier", "span"])] * 4


def test_a_thread_s_spans_label_only_its_own_calls(cluster):
    def work(comm):
        import threading

        inside, leave = threading.Event(), threading.Event()

        def beside():
            comm.barrier()
            with comm.log.span("beside"):
                comm.barrier()
                inside.set()
                leave.wait()

        comm.log.clear()
        comm.log.start("barrier")
        with comm.log.span("main"):
            thread = threading.Thread(target=beside)
            thread.start()
            inside.wait()
            comm.barrier()
        comm.barrier()
        leave.set()
        thread.join()
        comm.log.stop()
        return [event.label for event in comm.log.events]

    assert cluster.run(work) == [["main", "beside", "main", ""]] * 4


def test_named_operations_start_and_stop_by_themselves(cluster):
    def work(comm):
        seen = []
        for switch, ops in [
            (comm.log.start, "allreduce"),
            (comm.log.start, ["sendrecv"]),
            (comm.log.stop, "allreduce"),
            (comm.log.start, None),
            (comm.log.stop, ("send", "recv")),
        ]:
            switch(ops)
            comm.log.clear()
            comm.allreduce(1)
            comm.barrier()
            comm.sendrecv(np.ones(1), comm.rank ^ 1, out=np.ones(1), source=comm.rank ^ 1)
            seen.append(" ".join(sorted(ops_of(comm))))
        return seen

    expected = [
        "allreduce",
        "allreduce recv send",
        "recv send",
        "allreduce barrier recv send",
        "allreduce barrier",
    ]
    assert cluster.run(work) == [expected] * 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ops": "all_reduce"}, "cannot log 'all_reduce': the operations are .*allreduce"),
        ({"ops": ["send", 3]}, "cannot log 3"),
        ({"ops": True}, "cannot log True"),
        ({"capacity": 0}, "capacity must be"),
        ({"capacity": 1.5}, "capacity must be"),
    ],
)
def test_a_refused_start_changes_nothing(options, words):
    log = Log("cpu")
    with pytest.raises(ValueError, match=words):
        log.start(**options)
    assert not log.ops


def test_every_call_is_logged_with_its_size_and_adds_up_to_bytes_sent(cluster):
    def work(comm):
        x, rows, before = np.ones(100, "float32"), np.ones((4, 100), "float32"), comm.bytes_sent
        comm.log.start()
        for name in ("allreduce", "reduce", "broadcast", "allgather", "allgatherv", "gather"):
            getattr(comm, name)(x)
        comm.scatter(None if comm.rank else rows)
        comm.reduce_scatter(rows)
        comm.alltoall(rows)
        comm.alltoallv(list(rows))
        comm.sendrecv(x, (comm.rank + 1) % 4, out=x.copy(), source=(comm.rank - 1) % 4)
        comm.barrier()
        with comm.log.span("regroup"):
            comm.split(0).close()
        return comm.bytes_sent - before

    sent, trace = cluster.run(work), cluster.trace()
    table = trace.table
    assert set(table["op"]) == OPERATIONS
    assert set(zip(table["op"], table["bytes"], strict=True)) == {
        *((op, 400) for op in ("allreduce", "reduce", "broadcast", "send", "recv")),
        *((op, 1600) for op in ("allgather", "allgatherv", "gather", "scatter")),
        *((op, 1600) for op in ("reduce_scatter", "alltoall", "alltoallv")),
        *((op, 0) for op in ("barrier", "split", "close", "span")),
    }
    assert trace.traffic().sum(axis=1).tolist() == sent
    assert not table[table["op"].isin(["send", "recv", "barrier"])]["modelled"].any()
    assert table[table["op"] == "allreduce"]["modelled"].all()
    calls = table[table["op"] != "span"].groupby("call")["rank"].size()
    assert sorted(calls) == [2] * 4 + [4] * 13


def test_the_late_rank_is_named_across_cells_and_subgroups(cluster):
    def work(comm):
        comm.log.start("allreduce")
        pair = comm.split(comm.rank // 2)
        for group in (comm, pair):
            comm.barrier()
            time.sleep(0.25 * (comm.rank == 2))
            group.allreduce(np.ones(8))
        pair.close()

    cluster.run(work)
    cluster.run(work)
    trace = cluster.trace()
    stragglers = trace.stragglers()
    assert stragglers.attrs["late_ranks"] == [2]
    assert "Rank 2 is late" in repr(stragglers)
    assert stragglers["calls"].tolist() == [4] * 4
    assert stragglers["waited_ms"][3] > 500
    summary = trace.summary()
    assert summary[["group", "group_size", "count"]].to_numpy().tolist() == [
        ["[0, 1]", 2, 2],
        ["[2, 3]", 2, 2],
        ["world", 4, 2],
    ]
    assert (summary["busbw_gb_s"] / summary["algbw_gb_s"]).tolist() == pytest.approx([1, 1, 1.5])
    assert len(cluster.trace().table) == len(trace.table)  # reading is not itself logged


def test_a_logged_async_call_does_not_block_and_is_timed_to_its_end(cluster):
    def work(comm):
        comm.log.start("allreduce")
        if comm.rank:
            comm.recv(0, 0)  # comes only if rank 0's calls have returned
        handles = [comm.allreduce(np.ones(4), async_op=True) for _ in range(2)]
        if comm.rank == 0:
            assert comm.log.events == ()
            time.sleep(0.05)
            for rank in (1, 2, 3):
                comm.send(0, rank)
        while not all(handle.done() for handle in handles):
            time.sleep(0.001)
        return comm.log.events

    first, second = cluster.run(work)[0]
    assert first.seconds >= first.queued + first.waited >= 0.05
    assert second.seconds >= second.queued >= 0.05


def test_calls_in_lockstep_are_logged_with_no_wait(cluster):
    def work(comm):
        comm.log.start("allreduce")
        with comm.lockstep():
            comm.allreduce(np.ones(4))
        return math.isnan(comm.log.events[0].waited)

    assert cluster.run(work) == [True] * 4
    assert (
        "Waits inferred from how long each rank took: 1 call"
        in cluster.trace().stragglers().notes[1]
    )


def test_memory_is_bounded_and_the_loss_is_reported(cluster):
    def work(comm):
        comm.log.start(capacity=3 if comm.rank == 1 else 10)
        for size in range(1, 9):
            comm.allreduce(np.ones(size, "uint8"))
        return [event.bytes for event in comm.log.events], comm.log.dropped

    assert cluster.run(work)[:2] == [([1, 2, 3, 4, 5, 6, 7, 8], 0), ([6, 7, 8], 5)]
    trace = cluster.trace()
    assert trace.meta["dropped"] == [0, 5, 0, 0]
    assert "rank 1 dropped the oldest 5 events" in repr(trace)
    assert trace.stragglers()["calls"].tolist() == [3] * 4


def test_shrinking_the_log_counts_as_dropping_and_clear_forgets():
    log = Log("cpu")
    log.start()
    for name in "abcd":
        with log.span(name):
            pass
    log.start(capacity=1)
    assert ([event.label for event in log.events], log.dropped) == (["d"], 3)
    assert "3 older ones dropped" in repr(log)
    log.clear()
    assert (log.events, log.dropped, bool(log.ops)) == ((), 0, True)


def test_spans_label_calls_and_survive_an_error(cluster):
    def work(comm):
        def average():
            return [comm.allreduce(1) for _ in range(1)]

        comm.log.start(callers=True)
        with comm.log.span("outer"):
            with pytest.raises(KeyError), comm.log.span("inner"):
                handle = comm.barrier(async_op=True)
                raise KeyError
            handle.wait()
            average()
        comm.allreduce(1)
        return sorted((event.op, event.label, event.caller) for event in comm.log.events)

    assert cluster.run(work)[0] == [
        ("allreduce", "", "work"),
        ("allreduce", "outer", "average"),
        ("barrier", "inner", "work"),
        ("span", "inner", ""),
        ("span", "outer", ""),
    ]


def test_verbose_prints_a_collective_once_and_a_message_at_both_ends(cluster):
    def work(comm):
        import contextlib
        import io

        comm.log.start(verbose=True, callers=True)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            with comm.link("1 Gbit/s", warn=False):
                comm.allreduce(np.ones(128))
            if comm.rank > 1:
                (comm.send if comm.rank == 2 else comm.recv)(np.ones(1), 5 - comm.rank)
        return printed.getvalue().splitlines()

    (collective,), nothing, (sent,), (received,) = cluster.run(work)
    assert nothing == []
    assert collective.startswith("allreduce in work: 1 KiB in ")
    assert all(words in collective for words in ("algbw", "busbw", "(emulated 1 Gbit/s)"))
    assert sent.startswith("send to rank 3 in work: 8 B")
    assert received.startswith("recv from rank 2 in work: 8 B")


@pytest.mark.parametrize("calls", [0, 2])
def test_a_real_trace_saves_and_loads_whole(cluster, tmp_path, calls):
    from pandas.testing import assert_frame_equal

    def work(comm):
        comm.log.start()
        for _ in range(calls):
            with comm.log.span("step"):
                comm.alltoall(np.ones((4, 2)))
                comm.sendrecv(np.ones(1), comm.rank ^ 1, out=np.ones(1), source=comm.rank ^ 1)

    cluster.run(work)
    trace = cluster.trace()
    loaded = collab.load(trace.save(tmp_path / "trace.json"))
    assert len(trace.table) == 16 * calls
    assert_frame_equal(loaded.table, trace.table, check_exact=True)
    assert loaded.meta == trace.meta
    assert repr(loaded.traffic()) == repr(trace.traffic())


def test_gpu_times_move_a_span_and_queue_a_call():
    span = as_on_gpu(Event("span", "forward", start=10.0, seconds=0.5), began=12.0, seconds=3.0)
    assert (span.start, span.seconds) == (12, 3)
    call = Event("allreduce", "", start=10.0, seconds=1.5, waited=1.0)
    lagging, prompt = as_on_gpu(call, 15.0, 2.0), as_on_gpu(call, 11.0, 2.0)
    assert (lagging.start, lagging.queued, lagging.waited, lagging.seconds) == (10, 4, 1, 7)
    assert (prompt.queued, prompt.seconds) == (0, 3)


@pytest.mark.gpu
def test_logging_does_not_wait_for_the_gpu(gpu_cluster):
    def work(comm):
        xp = comm.xp
        code = """extern "C" __global__ void spin(long long cycles) {
            for (long long start = clock64(); clock64() - start < cycles;) {}
        }"""
        spin, x = xp.RawKernel(code, "spin"), xp.ones(1024, "float32")
        spin((1,), (1,), (np.int64(1),))
        with comm.using(transport="nccl"):
            comm.allreduce(x)
            comm.log.start()
            with comm.log.span("spin"):
                spin((1,), (1,), (np.int64(2 * 10**9),))
            comm.allreduce(x)
        idle, events = xp.cuda.get_current_stream().done, comm.log.events
        reset(comm)
        return idle, events

    for idle, (span, call) in gpu_cluster.run(work):
        assert not idle
        assert span.seconds > 0.5
        assert call.seconds > call.queued > 0
