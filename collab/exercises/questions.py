"""The exercises of lessons 1 to 3 whose answer is a number or a choice, and their usual slips."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

_TOLERANCE = 0.025  # so that an answer may be rounded to two digits


@dataclass(frozen=True)
class Question:
    """`slips` pairs a wrong answer with its own hint. Any other gets `hint`."""

    answer: Any
    form: str
    why: str
    hint: str
    slips: tuple[tuple[Any, str], ...] = ()

    def is_right(self, given: Any) -> bool:
        return _same(given, self.answer)

    def hint_for(self, given: Any) -> str:
        for slip, hint in self.slips:
            if _same(given, slip):
                return hint
        if isinstance(self.answer, float):
            has_form = isinstance(given, Real)
        else:
            has_form = isinstance(self.answer, list) and len(_as_list(given)) == len(self.answer)
        return self.hint if has_form else f"The answer is {self.form}. {self.hint}"


def _as_list(given: Any) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    return list(given) if isinstance(given, list | tuple) else []


def _same(given: Any, expected: Any) -> bool:
    if isinstance(expected, str):
        return isinstance(given, str) and given.strip().lower() == expected
    if isinstance(expected, list):
        values = _as_list(given)
        return all(isinstance(value, Real) for value in values) and values == expected
    return isinstance(given, Real) and math.isclose(given, expected, rel_tol=_TOLERANCE)


def _share_of_step(factor: float, bytes_per_second: float) -> float:
    seconds = factor * 400 * 2**20 / bytes_per_second
    return seconds / (seconds + 0.1)


def _gain_at_4_kib(rounds: int) -> float:
    latency, wire = rounds * 1e-3, 1.5 * 4096 / 12.5e6
    return (latency + wire) / (latency + wire / 32)


_BITS = "Links are rated in bits a second, and arrays in bytes."
QUESTIONS = {
    "no-allreduce": Question(
        "all differ",
        'one of "all equal", "ranks equal" and "all differ"',
        "Each rank fits its own examples, and nothing pulls the models together.",
        "Delete the line, and run the comparison.",
        (
            ("all equal", "The single process sees all 400 examples. How many does a rank see?"),
            ("ranks equal", "They start equal. But is the first gradient the same on all ranks?"),
        ),
    ),
    "subgroups": Question(
        [101, 1010, 101, 1010],
        "a list of four numbers, one for each rank",
        "Each team sums on its own.",
        "Rank r's first number is 10**r. Which other rank has the same comm.rank % 2?",
        (
            ([1111] * 4, "That is the sum over all ranks. A team's call involves only the team."),
            ([11, 11, 1100, 1100], "Those are the teams of comm.rank // 2. Look at % again."),
            ([11] * 4, "Ranks get new numbers in a team, but my_numbers uses comm.rank."),
        ),
    ),
    "step-share": Question(
        _share_of_step(1.5, 1.25e9),
        "a number between 0 and 1",
        "The allreduce takes half a second, so the step mostly waits.",
        "Divide the bytes that a rank sends by the link's rate, and that by the whole step's time.",
        (
            (_share_of_step(1.5, 1e10), _BITS),
            (_share_of_step(1, 1.25e9), "A rank sends more than the array: 2(n - 1)/n times it."),
            (_share_of_step(2, 1.25e9), "The factor nears 2 on many ranks. What is it on four?"),
            (5.03, "That is communication over computation. The step is the two together."),
            (83.4, "Give it as a number between 0 and 1, and not in per cent."),
        ),
    ),
    "allgather-plateau": Question(
        12.5 * 4 / 3,
        "a number of MB/s",
        "It is above the link's rate, since a rank already has a quarter of the result.",
        "Bus bandwidth levels off at the link's rate, and is algorithm bandwidth times the factor.",
        (
            (12.5, "That is the bus bandwidth. Does all of the result have to cross the link?"),
            (12.5 * 3 / 4, "busbw = algbw * factor, and it is algbw that you are after."),
            (12.5 / 1.5, "That is an allreduce's. An allgather is only one of its two halves."),
            (100 * 4 / 3, _BITS),
        ),
    ),
    "one-bit-gain": Question(
        _gain_at_4_kib(rounds=6),
        "a number: float32's time over 1-bit's",
        "Nearly all of the time is latency, which compression does not shrink.",
        "Work out both terms of the formula for 4,096 bytes, and divide only one of them by 32.",
        (
            (32.0, "The bytes shrink 32 times. Does the latency?"),
            (_gain_at_4_kib(rounds=1), "The latency is paid in each of the 2(n - 1) rounds."),
        ),
    ),
    "shuffled-shards": Question(
        "little",
        '"most" or "little"',
        "Ranks that see the same kinds of digits are seldom outvoted in one direction for long.",
        "Run the sweep, and compare loss_over_fp32 with what it was.",
        (("most", "The vote went wrong because the ranks disagreed. Do they still? Run it."),),
    ),
    "which-memory": Question(
        "worker",
        '"worker" or "server"',
        "It is at the workers that large and small gradients become equal votes.",
        "Train with each, and compare the ends of the curves.",
        (("server", "Can a server give back what never reached it? Train with each, and see."),),
    ),
    "another-rate": Question(
        "neither",
        'one of "smaller", "larger" and "neither"',
        "The bias is in the direction of a step, and a rate changes only its length.",
        "Run the sweep, and compare each curve with float32's at the same rate.",
        (
            ("smaller", "Smaller steps average noise away. Is this error noise?"),
            ("larger", "A larger rate goes further the same way. Is it the right way?"),
        ),
    ),
}
