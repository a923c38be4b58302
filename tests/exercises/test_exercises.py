import numpy as np
import pytest

import collab
from collab.exercises import NAMES, check, solution


def written(name, old="", new=""):
    """The model answer as a learner would paste it, with one slip if asked."""
    source, scope = solution(name), {}
    assert old in source
    exec(source.replace(old, new) if old else source, scope)
    return next(value for key, value in scope.items() if key != "__builtins__")


@pytest.mark.parametrize("name", NAMES)
def test_the_model_answer_passes_and_meets_its_targets_exactly(cluster, name):
    verdict = check(cluster, name, written(name))
    assert verdict and verdict.status == "passed", verdict
    assert [row.ranks for row in verdict.costs] == (
        [2, 4] if name == "recursive-doubling" else [2, 3, 4]
    )
    for row in verdict.costs:
        assert (row.rounds, row.bytes) == (row.target_rounds, row.target_bytes)


def whole_array_round_the_ring(comm, x):
    n, passing = comm.size, x.copy()
    for _ in range(n - 1):
        comm.sendrecv(passing, (comm.rank + 1) % n, out=passing, source=(comm.rank - 1) % n)
        x += passing


def serves_in_turn(comm, x):
    if comm.rank:
        comm.send(x, 0)
        return comm.recv(x, 0)
    for worker in range(1, comm.size):
        x += comm.recv(np.empty_like(x), worker)
    for worker in range(1, comm.size):
        comm.send(x, worker)


def root_sends_to_all(comm, x):
    if comm.rank:
        return comm.recv(x, 0)
    for handle in [comm.send(x, other, async_op=True) for other in range(1, comm.size)]:
        handle.wait()


def raw_mpi(comm, x):
    from mpi4py import MPI

    if comm.size == MPI.COMM_WORLD.size:
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, x)


def spins(comm, x):
    while comm.rank == 0:
        pass


RING, DOUBLING, SERVER = "ring-allreduce", "recursive-doubling", "parameter-server"
ADDS_TWICE = (
    "comm.sendrecv(leaving, right, out=arriving, source=left)",
    "arriving += comm.sendrecv(leaving, right, out=arriving.copy(), source=left)",
)
MISTAKES = {
    "whole array": (RING, whole_array_round_the_ring, "288 bytes, and 144", "n pieces"),
    "in turn": (SERVER, serves_in_turn, "6 rounds, and 2", "async_op=True"),
    "star": ("binomial-broadcast", root_sends_to_all, "critical path", "root's link"),
    "ring for doubling": (DOUBLING, (RING,), "6 rounds, and 2", "Double"),
    "adds twice": (RING, (RING, *ADDS_TWICE), "is wrong", "more than once"),
    "stops early": (DOUBLING, (DOUBLING, "*= 2", "*= 4"), "is wrong", "lacks the value of ranks 2"),
    "mean": (RING, (RING, "return x", "return x / n"), "is wrong", "the mean"),
    "shuffled": (RING, (RING, "return x", "return x[::-1]"), "is wrong", "wrong place"),
    "uneven": (RING, (RING, "like(arriving)", "like(leaving)"), "25 elements", "divides evenly"),
    "no wrap": (RING, (RING, "(rank + 1) % n,", "rank + 1,"), "names a rank", "% comm.size"),
    "three ranks": (f"{DOUBLING}-any", (DOUBLING,), "On 3 ranks", "does not exist"),
    "no wait": (SERVER, (SERVER, "departure.wait()", "pass"), "forgets an async", "wait()"),
    "own row": ("ring-allgather", ("ring-allgather", "= x\n", "= 0\n"), "is wrong", "row r"),
    "deadlock": (RING, lambda c, x: c.send(x, (c.rank + 1) % c.size), "deadlocks", "sendrecv"),
    "unmatched": (RING, lambda c, x: c.send(x, 0) if c.rank else x, "waiting", "one recv"),
    "silent": (RING, lambda comm, x: x * comm.size, "is wrong", "no message"),
    "library": (RING, lambda comm, x: comm.allreduce(x), "comm.allreduce", "alone"),
    "world": (RING, lambda comm, x: collab.world().allreduce(x), "ready-made", "alone"),
    "ours": (RING, collab.algorithms.ring_allreduce, "collab.algorithms", "alone"),
    "raw": (RING, raw_mpi, "other than comm", "alone"),
    "raises": (RING, lambda comm, x: x[99], "raises an error", "traceback"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_typical_mistake_fails_with_a_hint(cluster, mistake):
    name, answer, summary, hint = MISTAKES[mistake]
    verdict = check(cluster, name, written(*answer) if isinstance(answer, tuple) else answer)
    assert not verdict and verdict.status == "failed", verdict
    assert summary in verdict.summary and hint in verdict.hint, verdict
    assert verdict.hint in repr(verdict)
    assert cluster.run(lambda comm: comm.allreduce(1)) == [4] * 4


def test_an_endless_loop_is_stopped(cluster):
    assert "does not finish" in check(cluster, RING, spins, timeout=0.3).summary


def test_an_unattempted_exercise_raises_nothing(cluster):
    def dots(comm, x):
        """Yours to write."""
        ...

    def refuses(comm, x):
        raise NotImplementedError

    for answer in (dots, refuses, None, "never_defined"):
        assert check(cluster, RING, answer).status == "not attempted"


def test_a_name_on_the_ranks_and_the_learners_log_left_alone(cluster):
    def start(comm):
        comm.log.clear()
        comm.log.start(["allreduce", "send", "split"], callers=True)
        comm.allreduce(1)

    def finish(comm):
        comm.allreduce(1)
        state = sorted(comm.log.ops), [(e.op, e.caller) for e in comm.log.events]
        comm.log.start()
        comm.log.stop()
        comm.log.clear()
        return state

    cluster.push(my_ring=written(RING))
    cluster.run(start)
    assert check(cluster, RING, "my_ring")
    assert not check(cluster, RING, lambda comm, x: 1 / 0)
    assert not check(cluster, SERVER, written(SERVER, "departure.wait()", "pass"))
    events = [("allreduce", "start"), ("allreduce", "finish")]
    assert cluster.run(finish) == [(["allreduce", "send", "split"], events)] * 4


def test_a_learners_words_stay_text(cluster):
    def shouts(comm, x):
        raise ValueError("<b>loud</b>")

    html = check(cluster, RING, shouts)._repr_html_()
    assert "&lt;b&gt;loud" in html and "<b>loud" not in html
    assert "in shouts" in html and "trials.py" not in html


def test_a_mistake_in_the_call_itself_is_an_error(cluster):
    with pytest.raises(ValueError, match="there are parameter-server"):
        check(cluster, "ring", spins)
    with pytest.raises(TypeError, match="must be a function"):
        check(cluster, RING, 3)
    with pytest.raises(TypeError, match="cluster"):
        check(RING, spins, None)
