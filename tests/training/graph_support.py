"""Models to compile, and their training in one process for comparison."""

import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from collab import training


def chain(layers=3, width=8, device="cpu"):
    torch.manual_seed(0)
    parts = [(nn.Linear(width, width, bias=False), nn.Tanh()) for _ in range(layers)]
    return nn.Sequential(*(each for part in parts for each in part)).to(device)


class Awkward(nn.Module):
    """Tied, frozen, unused, 0-d and large parameters, of sizes that no rank count divides."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(13, 7), nn.Linear(7, 13)
        self.head.weight = self.embed.weight
        self.norm, self.unused = nn.LayerNorm(7), nn.Linear(2, 3)
        self.up, self.down = nn.Linear(7, 4799), nn.Linear(4799, 7)
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, tokens):
        x = self.norm(self.embed(tokens))
        x = x + self.scale * self.down(self.up(x).relu())
        return self.head(self.frozen(x))


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(13, 6), nn.Linear(6, 13)
        self.block = nn.TransformerEncoderLayer(6, 2, 11, dropout=0.0, batch_first=True)
        self.mix = nn.Parameter(torch.randn(6, 6))

    def forward(self, tokens):
        def part(x, matrix):
            return (self.block(x) @ matrix).tanh()

        return self.head(checkpoint(part, self.embed(tokens), self.mix.t(), use_reentrant=False))


def check_training(comm, kind, stage, **options):
    """Two micro-batches for each step, with clipping; and then without gradients."""
    torch.manual_seed(0)
    plain = kind().double().to(comm.device)
    model = training.compile(copy.deepcopy(plain), comm, stage=stage, **options)
    batches = torch.randint(13, (3, 2, comm.size, 2, 5)).to(comm.device)
    for each in (plain, model):
        optimizer = torch.optim.AdamW(each.parameters(), lr=0.01, eps=1e-4)
        for step in batches:
            optimizer.zero_grad()
            for shares in step:
                tokens = shares.flatten(0, 1) if each is plain else shares[comm.rank]
                nn.functional.cross_entropy(each(tokens).flatten(0, 1), tokens.flatten()).backward()
            if each is plain:
                norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            else:
                sharded_norm = model.clip_grad_norm_(0.5)
            optimizer.step()
    torch.testing.assert_close(sharded_norm, norm)
    torch.testing.assert_close(model.full_state_dict(), plain.state_dict(), check_device=False)
    with torch.no_grad():
        torch.testing.assert_close(model(batches[0, 0, 0]), plain(batches[0, 0, 0]))
    return model


def step(model, rows=4):
    shard, weight = next(model.parameters()), next(model.module.parameters())
    model.zero_grad()
    model(shard.new_ones(rows, weight.shape[1])).sum().backward()


def logged(comm, action, *args):
    """The events of `action(*args)`, in the order in which they began."""
    comm.log.clear()
    comm.log.start()
    try:
        action(*args)
    finally:
        comm.log.stop()
    events = sorted(comm.log.events, key=lambda event: event.start)
    comm.log.clear()
    return events


def gathered_now(model):
    named = model.module.named_parameters()
    return [name for name, param in named if param.untyped_storage().nbytes()]
