"""The exercises of the lesson on experts."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from collab.communication import Communicator
from collab.exercises.exercise import Exercise


def there_and_back(comm: Communicator, x: Tensor, chosen: Tensor, expert: nn.Module) -> Tensor:
    going = [x[chosen == rank] for rank in range(comm.size)]
    returned = comm.alltoallv([expert(rows) for rows in comm.alltoallv(going)])
    out = torch.empty_like(x)
    for rank, rows in enumerate(returned):
        out[chosen == rank] = rows
    return out


def send_once(comm: Communicator, x: Tensor, weights: Tensor, experts: nn.ModuleList) -> Tensor:
    width, by_rank = x.shape[1], weights.split(len(experts), 1)
    needed = [theirs.any(1) for theirs in by_rank]
    going = [torch.cat([x, theirs], 1)[need] for theirs, need in zip(by_rank, needed, strict=True)]
    mixed = [
        sum(rows[:, [width + e]] * expert(rows[:, :width]) for e, expert in enumerate(experts))
        for rows in comm.alltoallv(going)
    ]
    out = torch.zeros_like(x)
    for need, rows in zip(needed, comm.alltoallv(mixed), strict=True):
        out[need] += rows
    return out


def balance_bias(comm: Communicator, bias: Tensor, chosen: Tensor, rate: float) -> Tensor:
    counts = comm.allreduce(chosen.flatten().bincount(minlength=len(bias)))
    return bias + rate * (counts.float().mean() - counts).sign()


def _batches(comm: Communicator, seed: int, experts: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Tokens and their scores. The second time rank 1 has none, and the last expert is shunned."""
    generator = torch.Generator().manual_seed(seed + comm.rank)
    for is_awkward in (False, True):
        length = 0 if is_awkward and comm.rank == 1 else 40 + comm.rank
        x, logits = (torch.randn(length, size, generator=generator) for size in (16, experts))
        logits[:, -1] -= 30 * is_awkward
        yield x.to(comm.device), logits.softmax(1).to(comm.device)


def _experts(comm: Communicator, seed: int, count: int) -> nn.ModuleList:
    with torch.random.fork_rng(devices=[]):  # the learner's own random numbers stay as they are
        torch.default_generator.manual_seed(seed + comm.rank)
        experts = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(count))
    return experts.requires_grad_(False).to(comm.device)


def _one_choice(comm: Communicator, seed: int) -> Iterator[tuple[Tensor, Tensor, nn.Module]]:
    for x, scores in _batches(comm, seed, comm.size):
        yield x, scores.argmax(1), _experts(comm, seed, 1)[0]


def _four_choices(comm: Communicator, seed: int) -> Iterator[tuple[Tensor, Tensor, nn.Module]]:
    for x, scores in _batches(comm, seed, 3 * comm.size):
        top, chosen = scores.topk(4)
        yield x, torch.zeros_like(scores).scatter(1, chosen, top), _experts(comm, seed, 3)


def _biases(comm: Communicator, seed: int) -> Iterator[tuple[Tensor, Tensor, float]]:
    for _, scores in _batches(comm, seed, 8):
        yield torch.linspace(-1, 1, 8, device=comm.device), scores.topk(2).indices, 0.1


THERE_AND_BACK = Exercise(
    "there-and-back",
    there_and_back,
    _one_choice,
    hint="Rows come back in the order in which they went. Put each where its token was.",
    fewer_rounds="Two alltoallv will do: they tell the lengths themselves, and keep the order.",
    fewer_bytes="Send a token only to the rank that it chose, and neither padding nor its index.",
)
SEND_ONCE = Exercise(
    "send-once",
    send_once,
    _four_choices,
    rounds=math.inf,
    hint="Rank r keeps the experts from r * len(experts) on. Add up what the ranks return.",
    fewer_bytes="A token goes to a rank once, with that rank's weights, and one row comes back.",
)
BALANCE_BIAS = Exercise(
    "balance-bias",
    balance_bias,
    _biases,
    hint="Count the choices of all ranks, also for an expert that nobody chose.",
    fewer_rounds="One allreduce will do: the mean follows from the counts.",
    fewer_bytes="Send one count for each expert, and not the choices.",
)
