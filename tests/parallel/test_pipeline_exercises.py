"""The exercises of the lesson on pipelines tell a right answer from a wrong or a costly one."""

import pytest

from collab.exercises import check
from collab.exercises.lessons.pipelines import gpipe_by_hand, two_at_a_time
from collab.parallel.pipeline.schedules import Schedule, gpipe, one_f_one_b

pytestmark = pytest.mark.slow


def summed(comm, stage, x, y, m):
    gpipe_by_hand(comm, stage, x, y, m)
    for param in stage.parameters():
        param.grad *= m


def one_at_a_time(rank, p, m):
    return [f"{kind}{i}" for i in range(m) for kind in "FB"]


@pytest.mark.parametrize(
    ("name", "answer", "words"),
    [
        ("gpipe-by-hand", summed, "the gradient of stage"),
        ("gpipe-by-hand", lambda *args: gpipe_by_hand(*args[:-1], 1), "critical path carries"),
        ("two-at-a-time", gpipe, "rank 0 holds 3 of 3 micro-batches, and 2 will do"),
        ("two-at-a-time", one_at_a_time, "a step of 3 micro-batches takes 36"),
        ("two-at-a-time", lambda r, p, m: two_at_a_time(p - 1 - r, p, m), "would deadlock"),
        ("far-apart", one_f_one_b, "micro-batches takes"),
    ],
)
def test_a_wrong_or_costly_answer_fails(cluster, name, answer, words):
    verdict = check(cluster, name, answer)
    assert verdict.status == "failed"
    assert words in str(verdict)


def test_the_target_that_the_lesson_states():
    assert Schedule([two_at_a_time(rank, 4, 12) for rank in range(4)]).duration() == 75
