"""Models for the data-parallel tests, and single-process training to compare them with."""

import copy

import torch
from torch import nn
from training_support import flat

from collab.training import DataParallel

ROWS = 3  # of a batch, on each rank


class Awkward(nn.Module):
    """Tied, frozen, empty and unused parameters, two dtypes, and one far larger than the rest."""

    def __init__(self):
        super().__init__()
        self.last = nn.Linear(7, 1)  # registered first, and used last
        self.large = nn.Linear(5, 41)
        self.frozen = nn.Linear(41, 7).requires_grad_(False)
        self.tied, self.again = nn.Linear(7, 7), nn.Linear(7, 7)
        self.again.weight = self.tied.weight
        self.wide = nn.Linear(7, 7).double()
        self.scale, self.empty = nn.Parameter(torch.rand(())), nn.Parameter(torch.zeros(0))
        self.sometimes, self.never = nn.Linear(7, 7), nn.Linear(3, 3)
        self.register_buffer("shift", torch.randn(7))

    def forward(self, x, branch):
        x = self.frozen(self.large(x).tanh()) + self.shift
        x = self.again(self.tied(x).tanh()) * self.scale
        x = self.wide(x.double()).float()
        return self.last(self.sometimes(x) if branch else x)


def awkward_loss(model, rank, step):
    # The branch is taken by one rank, by none, and by all in turn.
    return model(batch(model, rank, step, 5), [rank == 0, False, True][step % 3]).square().mean()


def layers(count=4, width=8):
    parts = [part for _ in range(count) for part in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(*parts)


def plain_loss(model, rank, step):
    return model(batch(model, rank, step, 8)).square().mean()


def batch(model, rank, step, *shape):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(ROWS, *shape, generator=generator).to(next(model.parameters()))


def wrap(comm, make=layers, wrapper=DataParallel, **options):
    """A wrapped model that every rank drew differently, and a plain copy of rank 0's."""
    torch.manual_seed(0)
    alone = make().to(comm.device)
    torch.manual_seed(comm.rank)
    if wrapper is DataParallel:
        options.setdefault("bucket_bytes", 300)  # one of `layers` each
    return wrapper(make().to(comm.device), comm, **options), alone


def whole_batch(loss, model, comm, step):
    return sum(loss(model, rank, step) for rank in range(comm.size)) / comm.size


def assert_same_gradients(model, alone):
    for (name, mine), theirs in zip(model.named_parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, theirs.grad, atol=1e-6, rtol=1e-5, msg=name)


def check_step(comm, model, alone, step, loss=plain_loss):
    model.zero_grad()
    alone.zero_grad()
    loss(model, comm.rank, step).backward()
    whole_batch(loss, alone, comm, step).backward()
    assert_same_gradients(model, alone)


def gradient(model, rank, step, loss=plain_loss):
    model.zero_grad()
    loss(model, rank, step).backward()
    return flat(param.grad for param in model.parameters() if param.grad is not None)


def true_mean(model, comm, step, loss=plain_loss):
    twin = copy.deepcopy(model.module)
    return sum(gradient(twin, rank, step, loss) for rank in range(comm.size)) / comm.size


def trains_as_one_process(comm, wrapper=DataParallel, **options):
    model, alone = wrap(comm, Awkward, wrapper, **options)
    torch.testing.assert_close(model.module.state_dict(), alone.state_dict(), atol=0, rtol=0)
    # Momentum and decay would move a parameter that was given zeros instead of no gradient.
    settings = {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}
    optimizers = [torch.optim.SGD(each.parameters(), **settings) for each in (model, alone)]
    for step in range(4):
        check_step(comm, model, alone, step, awkward_loss)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(model.module.state_dict(), alone.state_dict(), atol=1e-6, rtol=1e-5)
    everyone = comm.allgather(flat(model.parameters()))
    assert (everyone == everyone[0]).all()


def nothing_is_lost(comm, reducer, **options):
    """What has been delivered and what is still owed add up to the true means."""
    model, _ = wrap(comm, out_of_order, reducer=reducer, **options)
    first, behind, worst = model.buckets, 0, 0
    for step in range(4):
        behind = behind + true_mean(model, comm, step) - gradient(model, comm.rank, step)
        owed = comm.allreduce(flat(map(model.residual, model.parameters())), "mean")
        torch.testing.assert_close(owed, behind, atol=1e-6, rtol=0)
        worst = max(worst, behind.abs().max().item())
        if step == 1:
            assert model.buckets != first
            model.bucket_bytes = "1 KiB"
    assert len(model.buckets) == 1
    return worst, model.error_norms()[0], model.codec_seconds


class Backwards(nn.Sequential):
    def forward(self, x):
        for part in reversed(self):
            x = part(x)
        return x


def out_of_order():
    return Backwards(*layers(3), nn.LayerNorm(8))


class Tripwire(torch.autograd.Function):
    """Calls `action` in the middle of the backward pass."""

    @staticmethod
    def forward(ctx, x, action):
        ctx.action = action
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.action()
        return gradient, None


def backward_with(action, model, rank, step, before=4):
    """As `gradient`, with `action` just before the backward pass of that many modules."""
    handle = model.module[before].register_forward_pre_hook(
        lambda _, inputs: Tripwire.apply(inputs[0], action)
    )
    try:
        return gradient(model, rank, step)
    finally:
        handle.remove()


def out_of_memory():
    raise MemoryError("no room for this batch")


def recovers(comm, reducer, failing):
    """A caught fault leaves the run exactly as if that step had never been tried."""
    model, calm = (wrap(comm, reducer=reducer)[0] for _ in range(2))
    raised = []
    for step in range(3):
        action = out_of_memory if comm.rank in failing else lambda: None
        try:
            backward_with(action, model, comm.rank, 50, 2 + 2 * ((comm.rank + step) % 3))
        except Exception as error:
            raised.append(f"{type(error).__name__}: {error}")
        assert torch.equal(gradient(model, comm.rank, step), gradient(calm, comm.rank, step))
    return raised
