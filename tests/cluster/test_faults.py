"""Each mistake ends in one message that names ranks, calls and lines, and the next run works."""

import threading
import time

import numpy as np
import pytest

import collab
from collab.cluster.engine.services import post


@pytest.fixture
def fails(cluster):
    def run(fn, *args):
        with pytest.raises(collab.RankError) as caught:
            cluster.run(fn, *args)
        after = cluster.run(lambda comm: comm.allreduce(np.full(3, comm.rank)).tolist())
        assert after == [[6, 6, 6]] * 4
        return caught.value

    return run


def test_a_rank_raises_before_a_barrier(fails):
    def work(comm):
        if comm.rank == 1:
            raise KeyError("boom")
        comm.barrier()

    error = fails(work)
    message = str(error)
    assert (error.ranks, type(error.cause)) == ((1,), KeyError)
    assert message.startswith("rank 1 raised KeyError")
    assert message.count("Traceback") == 1
    assert 'raise KeyError("boom")' in message
    assert "ranks 0, 2, 3: barrier() at test_faults.py, line" in message
    assert message.endswith("in work: comm.barrier()")


def test_an_error_on_all_ranks_is_shown_once(fails):
    message = str(fails(lambda comm: [][comm.rank] if comm.rank < 2 else {}[comm.rank]))
    assert message.count("Traceback") == 2
    assert "ranks 0, 1 raised IndexError" in message
    assert "ranks 2, 3 raised KeyError" in message
    assert "rank 3: 3" in message


def test_the_first_cause_survives_a_chain_of_waits(fails):
    def work(comm):
        if comm.rank == 3:
            comm.allreduce(np.ones(2), "total")
        comm.recv(0, comm.rank + 1)

    error = fails(work)
    assert error.ranks == (3,)
    assert "op must be one of" in str(error)
    assert "rank 0: recv(int64[]) from rank 1" in str(error)


@pytest.mark.parametrize(
    ("subject", "odd_call", "shown"),
    [
        ("shape", lambda comm, x: comm.reduce(np.ones(6, "f4")), "(6,)"),
        ("shape", lambda comm, x: comm.reduce(x.reshape(2, 2)), "(2, 2)"),
        ("dtype", lambda comm, x: comm.reduce(x.astype("i4")), "int32"),
        ("op", lambda comm, x: comm.reduce(x, op="max"), "max"),
        ("root", lambda comm, x: comm.reduce(x, root=3), "sum  3"),
        ("collective", lambda comm, x: comm.allgather(x), "allgather"),
        ("collective", lambda comm, x: comm.split(0), "split"),
    ],
)
def test_ranks_disagree(fails, subject, odd_call, shown):
    def work(comm):
        x = np.ones(4, "f4")
        comm.barrier()
        return odd_call(comm, x) if comm.rank == 2 else comm.reduce(x)

    error = fails(work)
    heading, _, *rows = str(error).splitlines()
    assert isinstance(error.cause, collab.MismatchError)
    assert f"disagree on the {subject} of call 2" in heading
    assert [row.split()[0] for row in rows] == ["0", "1", "2", "3"]
    assert [shown in row.partition("test_faults.py")[0] for row in rows] == [
        False,
        False,
        True,
        False,
    ]


def test_a_message_does_not_fit_its_receiver(fails):
    def work(comm):
        if comm.rank < 2:
            comm.send(np.ones(4), 1) if comm.rank == 0 else comm.recv(np.ones(5), 0)

    rows = str(fails(work)).splitlines()[2:]
    assert [row.split()[:3] for row in rows] == [["0", "send", "(4,)"], ["1", "recv", "(5,)"]]


def test_ranks_disagree_on_the_members_of_a_new_group(fails):
    assert "(0, 2)" in str(fails(lambda comm: comm.subgroup([0, 1 + comm.rank // 3])))


def test_ranks_disagree_on_the_group(fails):
    def work(comm):
        pair = comm.subgroup([0, 1], name="pair")
        (pair if comm.rank == 0 else comm).allreduce(np.ones(2))

    message = str(fails(work))
    assert "cycle, 0 -> 1 -> 0" in message
    assert "on group pair" in message
    assert "disagree on the group" in message


@pytest.mark.parametrize(("call", "size"), [("send", 1), ("send", 10**6), ("recv", 1)])
def test_a_ring_of_waits_is_shown(fails, call, size):
    error = fails(lambda comm: getattr(comm, call)(np.ones(size), (comm.rank + 1) % 4))
    assert isinstance(error.cause, collab.DeadlockError)
    assert str(error).count("0 -> 1 -> 2 -> 3 -> 0") == 1


def test_a_cycle_through_handles_and_queued_calls(fails):
    def work(comm):
        if comm.rank == 0:
            comm.barrier(async_op=True)
            comm.allreduce(1)
        comm.recv(0, 0, async_op=True).wait()

    assert "DeadlockError" in str(fails(work))


def test_a_rank_finishes_early(fails):
    def work(comm):
        for _ in range(2 if comm.rank == 2 else 3):
            comm.allreduce(np.ones(2))

    message = str(fails(work))
    assert (
        "rank 2 finished the function without making this call (its last was allreduce" in message
    )
    assert "ranks 0, 1, 3: allreduce(float64[2], op=sum)" in message


@pytest.mark.parametrize("finished_first", [False, True])
def test_a_handle_is_never_waited_for(fails, finished_first):
    def work(comm):
        comm.allreduce(np.ones(2), async_op=True)
        if finished_first:
            comm.barrier()

    message = str(fails(work))
    assert "never waited for" in message
    assert "async_op=True" in message


def test_a_late_rank_learns_of_a_timeout_and_all_stay_in_step(cluster):
    def work(comm):
        x = np.ones(3)
        if comm.rank == 3:
            comm.recv(0, 0)  # which rank 0 sends only after its timeout
        with (
            pytest.raises(collab.CollectiveTimeout, match="gave up waiting"),
            comm.using(timeout=0.05),
        ):
            comm.allreduce(x)
        if comm.rank == 0:
            comm.send(0, 3)
        return x[0], comm.allreduce(comm.rank)

    assert cluster.run(work) == [(1, 6)] * 4


@pytest.mark.parametrize("size", [3, 10**5])
def test_unchecked_calls_are_released_and_never_write_late(cluster, fails, size):
    def work(comm):
        comm.kept = np.ones(size), comm.split(comm.rank // 2)
        if comm.rank == 1:
            raise KeyError("boom")
        with comm.using(check=False):
            comm.allreduce(comm.kept[0])

    assert "boom" in str(fails(work))
    after = cluster.run(lambda comm: (comm.kept[1].allreduce(comm.rank), comm.kept[0].max()))
    assert after == [(1, 1), (1, 1), (5, 1), (5, 1)]


@pytest.mark.parametrize("size", [6, 6000])
def test_unchecked_calls_pass_only_the_differences_that_the_library_survives(cluster, fails, size):
    def work(comm, odd_shape, strict_rank=None):
        x = np.ones(odd_shape if comm.rank == 2 else size)
        with comm.using(check=comm.rank == strict_rank):
            return comm.allreduce(x, signature=comm.rank).sum()

    assert cluster.run(work, (2, size // 2)) == [4 * size] * 4
    assert "disagree" in str(fails(work, size + 1))
    assert "disagree" in str(fails(work, (2, size // 2), 0))


def test_an_allocation_that_fails_on_one_rank_fails_only_that_call(cluster):
    def work(comm):
        from collab.communication.call import transfers

        def no_memory(plan):
            raise MemoryError("no scratch")

        x = np.ones(5000, np.float16)
        with pytest.MonkeyPatch.context() as patch:
            if comm.rank == 1:
                patch.setattr(transfers, "_window", no_memory)
            with pytest.raises((MemoryError, collab.PeerError), match="no scratch"):
                comm.allreduce(x)
        return comm.allreduce(x).min()

    assert cluster.run(work) == [4] * 4


def test_an_error_on_one_rank_while_the_data_moves_frees_the_others(fails):
    def work(comm):
        from collab.communication.call import transfers

        def no_memory(*arguments):
            raise MemoryError("no temporary")

        with pytest.MonkeyPatch.context() as patch:
            if comm.rank == 1:
                patch.setattr(transfers, "combine", no_memory)
            comm.allreduce(np.ones(5000, np.float16))

    error = fails(work)
    assert (error.ranks, type(error.cause)) == ((1,), MemoryError)


def test_a_slow_rank_is_named_but_is_no_error(cluster, capsys):
    def work(comm):
        from collab.communication.checks import stalls

        usual, stalls.NOTICE_AFTER = stalls.NOTICE_AFTER, 0.3
        comm.barrier()
        time.sleep(2 * (comm.rank == 2))
        try:
            return comm.allreduce(1)
        finally:
            stalls.NOTICE_AFTER = usual

    assert cluster.run(work) == [4] * 4
    assert (
        capsys.readouterr().err.count("Still waiting for rank 2: ranks 0, 1, 3 in allreduce") == 1
    )


def test_a_thread_that_will_send_is_no_deadlock(on_ranks):
    def work(comm):
        later = threading.Timer(0.4, comm.send, (comm.rank, 1 - comm.rank))
        later.start()
        got = comm.recv(0, 1 - comm.rank)
        later.join()
        return got

    assert on_ranks(2, work) == [1, 0]


def test_an_interrupt_stops_waiting_and_computing_ranks(cluster, monkeypatch):
    def work(comm):
        if comm.rank == 0:
            post("ready")
            comm.recv(0, 1)
        post("ready") or time.sleep(600)  # one line, so that a rank which is ready is on it

    ready = set()

    def press_stop(rank, item):
        ready.add(rank)
        if len(ready) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(cluster, "listeners", [press_stop])
    with pytest.raises(KeyboardInterrupt, match=r"ranks 1-3: .*time\.sleep\(600\)"):
        cluster.run(work)
    assert cluster.run(lambda comm: comm.allreduce(1)) == [4] * 4


@pytest.fixture
def stop_on_post(cluster, monkeypatch):
    def press_stop(rank, item):
        raise KeyboardInterrupt

    monkeypatch.setattr(cluster, "listeners", [press_stop])


@pytest.mark.parametrize("attempt", range(4))
def test_an_interrupt_stops_a_loop_at_the_same_call_on_all_ranks(cluster, stop_on_post, attempt):
    def work(comm):
        comm.steps = 0
        try:
            while True:
                comm.allreduce(np.ones(3))
                time.sleep(0.004 * comm.rank)  # so most signals would land before the update
                comm.steps += 1
                if comm.steps == 2 + attempt and comm.rank == 3:
                    post("running")
        except KeyboardInterrupt:
            comm.steps = comm.allgather(comm.steps).tolist()  # clean-up may communicate
            raise

    with pytest.raises(KeyboardInterrupt, match="The engines and their variables are intact"):
        cluster.run(work)
    seen = cluster.run(lambda comm: vars(comm).pop("steps"))
    assert seen == [[seen[0][0]] * 4] * 4


def test_ranks_that_stop_at_different_points_are_said_to(cluster, stop_on_post):
    def work(comm):
        if comm.rank == 0:
            post("running")
        time.sleep(600)

    with pytest.raises(KeyboardInterrupt, match="may be a step apart") as caught:
        cluster.run(work)
    assert "variables are intact" not in str(caught.value)


def test_one_interrupt_lets_clean_up_finish(cluster, stop_on_post, tmp_path):
    def work(comm):
        try:
            comm.barrier()  # so all are inside the `try`
            post("running")
            while True:
                comm.barrier()
        except KeyboardInterrupt:
            with (tmp_path / str(comm.rank)).open("w") as checkpoint:
                for line in range(10):
                    print(line, file=checkpoint, flush=True)
                    time.sleep(0.26)

    with pytest.raises(KeyboardInterrupt):
        cluster.run(work)
    assert [len(path.read_text().split()) for path in tmp_path.iterdir()] == [10] * 4


def test_an_interrupt_that_lands_in_a_finaliser_is_not_lost(cluster, stop_on_post):
    def work(comm):
        class Slow:
            def __del__(self):
                post("finalising")
                time.sleep(600)

        if comm.rank == 0:
            Slow()
        time.sleep(600)

    with pytest.raises(KeyboardInterrupt, match=r"rank.? 0.*in work"):
        cluster.run(work)


def test_the_plain_client_is_rescued_too(cluster):
    with pytest.raises(Exception, match="rank 1 raised ZeroDivisionError"):
        cluster.client[:].execute("1 / (comm.rank - 1); comm.barrier()").get(timeout=60)
