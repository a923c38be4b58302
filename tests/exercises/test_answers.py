"""The checks of lessons 1 to 3. tests/lessons puts the lessons' own solutions through them."""

from xml.etree import ElementTree

import numpy as np
import pytest

from collab.costs import cost
from collab.exercises import check_answer, diagram
from collab.exercises.diagrams import BEFORE_AND_AFTER
from collab.exercises.programs import PROGRAMS
from collab.exercises.questions import QUESTIONS


def true_mean(comm, values):
    total, count = comm.allreduce(comm.xp.array([float(values.sum()), values.size]))
    return total / count


def one_bucket(comm, gradients):
    bucket = comm.allreduce(comm.xp.concatenate(gradients))
    return comm.xp.split(bucket, np.cumsum([len(each) for each in gradients[:-1]]).tolist())


def forgets_to_copy_back(comm, gradients):
    comm.allreduce(np.concatenate(gradients))


def compress_once(keep=lambda wanted, sent, x: wanted - sent, combine=np.mean):
    class Reducer:
        error = 0

        def __call__(self, gradient):
            import collab

            comm, x = collab.world(), gradient.numpy()
            wanted = x + self.error
            scale = abs(wanted).mean(keepdims=True)
            self.error = keep(wanted, np.where(wanted >= 0, scale, -scale), x)
            bits = np.unpackbits(comm.allgather(np.packbits(wanted >= 0)), axis=1)
            x[:] = combine((2.0 * bits - 1) * comm.allgather(scale), axis=0)

    return Reducer


def uncompressed():
    import collab

    return lambda gradient: collab.world().allreduce(gradient, "mean")


def spins(comm, x):
    while True:
        pass


SLOW_LINK = "100 Mbit/s, 1 ms"
ALLREDUCE = cost("allreduce", "ring", 400 * 2**20, 4).seconds("ethernet-10g")
SMALL, COMPRESSED = (cost("allreduce", "ring", size, 4).seconds(SLOW_LINK) for size in (4096, 128))
RIGHT = {
    "no-allreduce": ["all differ", " All differ"],
    "subgroups": [[101, 1010, 101, 1010], np.array([101.0, 1010, 101, 1010])],
    "step-share": [ALLREDUCE / (ALLREDUCE + 0.1), 0.83, 5 / 6],
    "allgather-plateau": [1e3 / cost("allgather", "ring", 1e9, 4).seconds(SLOW_LINK), 17],
    "one-bit-gain": [SMALL / COMPRESSED, 1.1],
    "shuffled-shards": ["little"],
    "which-memory": ["worker"],
    "another-rate": ["neither"],
    "unequal-mean": [true_mean],
    "from-relatives": [
        lambda comm, x: comm.broadcast(comm.reduce(x, root=1), root=1),
        lambda comm, x: comm.allgather(x).sum(axis=0),
    ],
    "one-bucket": [one_bucket],
    "best-scale": [lambda x: (np.packbits(x >= 0), abs(x).mean())],
    "compress-once": [compress_once()],
}
WRONG = [
    ("no-allreduce", "ranks equal", "first gradient"),
    ("no-allreduce", True, 'one of "all equal"'),
    ("subgroups", [1111] * 4, "only the team"),
    ("subgroups", [101, 1011, 101, 1010], "10**r"),
    ("subgroups", [np.ones(4)] * 4, "10**r"),
    ("subgroups", 101, "a list of four"),
    ("step-share", 0.39, "bits"),
    ("step-share", 0.77, "more than the array"),
    ("step-share", 83, "per cent"),
    ("step-share", float("nan"), "Divide"),
    ("step-share", "0.83", "a number"),
    ("allgather-plateau", 12.5, "bus bandwidth"),
    ("one-bit-gain", 32, "latency"),
    ("one-bit-gain", 1, "both terms"),
    ("shuffled-shards", "most", "vote"),
    ("which-memory", "server", "never reached"),
    ("another-rate", "smaller", "noise"),
    ("unequal-mean", lambda c, v: c.allreduce(float(v.mean()), "mean"), "mean of the means"),
    ("unequal-mean", lambda c, v: v.mean(), "own values"),
    ("unequal-mean", lambda c, v: c.allreduce(v.sum()) / c.allreduce(v.size), "every element"),
    ("unequal-mean", lambda c, v: c.allreduce(v), "same shape"),
    ("unequal-mean", lambda c, v: c.barrier(), "Return"),
    ("unequal-mean", lambda c, v: str(v), "sum over a count"),
    ("from-relatives", lambda c, x: c.allreduce(x), "Use reduce"),
    ("from-relatives", lambda c, x: c.reduce(x), "root alone"),
    ("from-relatives", lambda c, x: c.allgather(x).sum(), "axis=0"),
    ("from-relatives", lambda c, x: c.allgather(x).mean(axis=0), "the sum of all"),
    ("from-relatives", lambda c, x: c.rank or c.broadcast(x), "same calls"),
    ("from-relatives", lambda c, x: x[99], "traceback"),
    ("one-bucket", lambda c, gs: [c.allreduce(g) for g in gs], "latency once"),
    ("one-bucket", lambda c, gs: c.allreduce(np.concatenate(gs)), "Cut the bucket up"),
    ("one-bucket", lambda c, gs: np.array_split(c.allreduce(np.concatenate(gs)), 4), "length"),
    ("one-bucket", forgets_to_copy_back, "a copy"),
    ("best-scale", lambda x: (np.packbits(x >= 0), np.sqrt((x * x).mean())), "derivative"),
    ("best-scale", lambda x: (np.packbits(x >= 0), x.mean()), "magnitudes"),
    ("best-scale", lambda x: abs(x).mean(), "only the scale"),
    ("compress-once", uncompressed, "what encode returns"),
    ("compress-once", compress_once(combine=np.sum), "the sum"),
    ("compress-once", compress_once(keep=lambda wanted, sent, x: 0), "same mistake"),
    ("compress-once", compress_once(keep=lambda wanted, sent, x: x - sent), "old error included"),
]


@pytest.mark.parametrize("exercise", [*QUESTIONS, *PROGRAMS])
def test_right_answers_pass_and_none_is_not_attempted(cluster, exercise):
    for answer in RIGHT[exercise]:
        assert (verdict := check_answer(cluster, exercise, answer)), verdict
    assert check_answer(cluster, exercise, ...).status == "not attempted"


@pytest.mark.parametrize(("exercise", "answer", "hint"), WRONG, ids=[hint for *_, hint in WRONG])
def test_a_wrong_answer_fails_with_its_hint(cluster, exercise, answer, hint):
    verdict = check_answer(cluster, exercise, answer)
    assert verdict.status == "failed" and hint in verdict.hint, verdict
    assert cluster.run(lambda comm: comm.allreduce(1)) == [4] * 4


def test_code_that_is_missing_unwritten_or_endless(cluster):
    def refuses(comm, x):
        raise NotImplementedError

    for answer in ("never_defined", refuses):
        assert check_answer(cluster, "one-bucket", answer).status == "not attempted"
    assert "does not finish" in check_answer(cluster, "one-bucket", spins, timeout=0.3).summary


def test_an_unknown_name_is_an_error(cluster):
    with pytest.raises(ValueError, match="there are no-allreduce"):
        check_answer(cluster, "1.1", 2.0)
    with pytest.raises(ValueError, match="broadcast, scatter"):
        diagram("all_reduce")


@pytest.mark.gpu
def test_checks_on_gpus(gpu_cluster):
    for exercise in ("unequal-mean", "from-relatives", "one-bucket"):
        assert (verdict := check_answer(gpu_cluster, exercise, RIGHT[exercise][0])), verdict


@pytest.mark.parametrize("name", BEFORE_AND_AFTER)
def test_a_diagram_shows_what_the_collective_does(cluster, name):
    def numbers(pieces):
        return [sum(10**rank for rank in ranks) * (1 + int(piece or 0)) for ranks, piece in pieces]

    def call(comm, before):
        x = np.array(before[comm.rank] or [0])
        result = getattr(comm, name)(None if name == "scatter" and comm.rank else x)
        has_none = result is None or (name == "reduce" and comm.rank)
        return [] if has_none else np.ravel(result).tolist()

    before, after = ([numbers(pieces) for pieces in held] for held in BEFORE_AND_AFTER[name])
    assert cluster.run(call, before) == after
    texts = ElementTree.fromstring(diagram(name).data).findall(".//{*}text")
    assert len(texts) == 1 + 4 + sum(map(len, before + after))
