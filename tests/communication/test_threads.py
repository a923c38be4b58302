"""Calls and options on several threads of a rank."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import collab


def test_a_second_thread_in_a_call_on_the_same_group_is_refused(on_ranks):
    def work(comm):
        if comm.rank == 1:
            comm.recv(0, 0)
            return comm.allreduce(1)
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(comm.allreduce, 1)
            while not comm._group.callers:
                time.sleep(0.001)
            with pytest.raises(collab.CollectiveError, match="a group of its own"):
                comm.allreduce(10)
            comm.send(0, 1)
            return first.result()

    assert on_ranks(2, work) == [2, 2]


def test_threads_that_take_turns_on_a_group_are_warned(on_ranks):
    def work(comm):
        with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
            first.submit(comm.allreduce, 1).result()
            with pytest.warns(RuntimeWarning, match="two threads take turns"):
                return second.submit(comm.allreduce, 1).result()

    assert on_ranks(2, work) == [2, 2]


def test_four_threads_with_a_group_each_get_their_own_sums(cluster):
    def work(comm):
        def sums(number, group):
            return {group.allreduce(np.full(3, number))[0] for _ in range(50)}

        groups = [comm.subgroup(range(comm.size)) for _ in range(4)]
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(sums, range(4), groups))

    assert cluster.run(work) == [[{0}, {4}, {8}, {12}]] * 4


def test_blocks_belong_to_their_threads_and_others_follow_the_cell(on_ranks):
    def work(comm):
        def link():
            pacer = comm._options().pacer
            return pacer and str(pacer.link)

        entered, may_leave, seen = threading.Event(), threading.Event(), {}

        def overlapping():
            seen["before"] = link()
            with comm.link("2 Gbit/s"):
                entered.set()
                may_leave.wait()
                seen["inside"] = link()

        thread = threading.Thread(target=overlapping)
        with comm.link("1 Gbit/s"):
            thread.start()
            entered.wait()
            seen["cell"] = link()
        may_leave.set()
        thread.join()
        return seen | {"after": link()}

    one, two = (str(collab.costs.Link.parse(f"{n} Gbit/s")) for n in (1, 2))
    assert on_ranks(1, work) == [{"before": one, "cell": one, "inside": two, "after": None}]
