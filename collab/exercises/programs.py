"""The exercises of lessons 1 to 3 whose answer is code. Each of these tries one, on the ranks.

A rank can make every rank's input, so it judges by itself. A call made to compare results could
pair with a stray one of the learner's.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from collab.algorithms.counting import own_log
from collab.algorithms.limits import time_limit
from collab.communication import Communicator


class Fault(NamedTuple):
    summary: str
    hint: str


def attempt(comm: Communicator, exercise: str, answer: Any, timeout: float) -> Fault | None:
    with own_log(comm) as log, time_limit(timeout):
        log.start()
        return PROGRAMS[exercise].judge(comm, answer)


def _noise(seed: int, length: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(length, np.float32)


def _numbers(result: Any) -> np.ndarray:
    """On the host, whichever library made them. What is not numbers equals nothing."""
    try:
        return np.array(result.tolist() if hasattr(result, "tolist") else result, float)
    except (TypeError, ValueError):
        return np.array(np.nan)


def _close(result: Any, expected: Any) -> bool:
    values, expected = np.atleast_1d(_numbers(result), expected)
    return values.shape == expected.shape and np.allclose(values, expected, rtol=1e-4, atol=1e-4)


def _calls(comm: Communicator) -> list[str]:
    return [event.op for event in comm.log.events if event.op != "span"]


def _unequal_mean(comm: Communicator, true_mean: Callable[..., Any]) -> Fault | None:
    # Not the lesson's lengths, so that weights worked out from the rank will not do.
    shares = [_noise(rank, 2 + rank**2).astype(float) + rank for rank in range(comm.size)]
    result = true_mean(comm, comm.xp.array(shares[comm.rank]))
    if not _close(result, right := np.concatenate(shares).mean()):
        if result is None:
            hint = "Return the mean."
        elif _close(result, np.mean([share.mean() for share in shares])):
            hint = "That is the mean of the means, in which a few values weigh as much as many."
        elif _close(result, shares[comm.rank].mean()):
            hint = "That is the mean of this rank's own values."
        else:
            hint = "A mean is a sum over a count. Which of those can be added up over the ranks?"
        summary = f"On random shares with a mean of {right:.4f}, rank {comm.rank} returns"
        return Fault(f"{summary} {result!s:.40}.", hint)
    if (calls := _calls(comm)) != ["allreduce"]:
        summary = f"The mean is right, but it takes {', '.join(calls)}, and one allreduce will do."
        return Fault(summary, "An allreduce sums every element of an array, each by itself.")
    return None


def _from_relatives(comm: Communicator, allreduce: Callable[..., Any]) -> Fault | None:
    inputs = np.stack([_noise(rank, 3 * comm.size) for rank in range(comm.size)])
    x = comm.xp.array(inputs[comm.rank])
    result = allreduce(comm, x)
    result = x if result is None else result
    if "allreduce" in _calls(comm):
        return Fault("It calls allreduce.", "Use reduce and broadcast, or allgather.")
    if _close(result, inputs.sum(axis=0)):
        return None
    if _close(result, inputs[comm.rank]) and "reduce" in _calls(comm):
        hint = "reduce leaves the sum on its root alone. Pass it on, from the same root."
    elif _close(result, inputs) or _numbers(result).size in (1, comm.size):
        hint = "allgather gives a row for each rank. Add the rows up, with sum(axis=0)."
    else:
        hint = "Every rank must end with the sum of all ranks' x, in x or as the return value."
    return Fault(f"Rank {comm.rank} does not end with the sum.", hint)


def _one_bucket(comm: Communicator, sum_all: Callable[..., Any]) -> Fault | None:
    lengths = (5, 1, 12, 7)
    inputs = [[_noise(100 * r + length, length) for length in lengths] for r in range(comm.size)]
    gradients = [comm.xp.array(gradient) for gradient in inputs[comm.rank]]
    result = sum_all(comm, gradients)
    result = gradients if result is None else result
    sums = [sum(each) for each in zip(*inputs, strict=True)]
    if not isinstance(result, list | tuple) or len(result) != len(sums):
        hint = "Cut the bucket up again, into pieces as long as the gradients were."
        return Fault("It does not return a list with one array for each gradient.", hint)
    if not all(map(_close, result, sums)):
        hint = "The gradients may differ in length. Cut the bucket where each of them ends."
        if all(map(_close, result, inputs[comm.rank])):
            hint = "concatenate makes a copy, so the sums are in the bucket and not in the list."
        return Fault(f"Rank {comm.rank} does not get the sum of each gradient.", hint)
    if (count := len(_calls(comm))) > 1:
        summary = f"The sums are right, but {len(lengths)} gradients take {count} calls."
        return Fault(summary, "Join them with xp.concatenate, and pay the latency once.")
    return None


def _best_scale(comm: Communicator, encode: Callable[..., Any]) -> Fault | None:
    for x in (_noise(0, 1000), _noise(1, 1000) ** 5):
        result = encode(comm.xp.array(x))
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not (is_pair and _close(result[0], np.packbits(x >= 0))):
            return Fault(
                "It does not return the packed signs and a scale.", "Change only the scale."
            )
        if not _close(result[1], abs(x).mean()):
            hint = "Write the squared error as the sum of (|x| - s)**2. Where is its derivative 0?"
            if _close(result[1], x.mean()):
                hint = "The signs are sent already. The scale stands in for the magnitudes."
            return Fault("Another scale leaves a smaller error.", hint)
    return None


def _compress_once(comm: Communicator, reducer_class: Callable[..., Any]) -> Fault | None:
    import torch

    length, rounds = 512, 100
    inputs = np.stack([_noise(rank, length) for rank in range(comm.size)])
    reducer, outputs, before = reducer_class(), [], comm.bytes_sent
    for _ in range(rounds):
        gradient = torch.tensor(inputs[comm.rank], device=comm.device)
        result = reducer(gradient)
        outputs.append(_numbers(gradient if result is None else result))
    sent, allowed = (comm.bytes_sent - before) // rounds, (comm.size - 1) * (length // 8 + 8)
    if sent > allowed:
        summary = f"A rank sends {sent:,} bytes for {length} numbers, and {allowed:,} will do."
        return Fault(summary, "Gather what encode returns, and decode it after it has arrived.")
    if any(output.shape != (length,) for output in outputs):
        return Fault("It does not return a gradient of the same shape.", "Average the messages.")

    def miss(target: np.ndarray) -> float:
        return float(np.linalg.norm(np.mean(outputs, axis=0) - target) / np.linalg.norm(target))

    if miss(inputs.mean(axis=0)) < 0.2:
        return None
    if miss(inputs.sum(axis=0)) < 0.2:
        hint = "That is the sum. Divide by comm.size."
    elif miss(inputs[comm.rank]) < 0.2:
        hint = "That is this rank's own gradient. Decode every rank's message, and store the mean."
    elif np.array_equal(outputs[0], outputs[-1]):
        hint = "It makes the same mistake every time. Keep the error, and add it to the next input."
    else:
        hint = "The error is what you wanted to send, old error included, less your own message."
    summary = f"Over {rounds} calls with one input, the average output is not the ranks' mean"
    return Fault(f"{summary}: it is off by {miss(inputs.mean(axis=0)):.0%}.", hint)


class Program(NamedTuple):
    judge: Callable[[Communicator, Any], Fault | None]
    praise: str


PROGRAMS = {
    "unequal-mean": Program(_unequal_mean, "Every rank has the true mean, from one allreduce."),
    "from-relatives": Program(_from_relatives, "Every rank has the sum, with no allreduce."),
    "one-bucket": Program(_one_bucket, "The sums are right, and they take one call."),
    "best-scale": Program(_best_scale, "No other scale leaves a smaller error in one message."),
    "compress-once": Program(_compress_once, "It sends signs, and they average to the true mean."),
}
