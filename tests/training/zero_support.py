"""Awkward models, and training them sharded or in one process on the whole batch."""

import copy
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn import functional as F

from collab import training

ROWS = 24  # in two halves, each of which 1 to 4 ranks share evenly
WORDS = 11


class Awkward(nn.Module):
    """Sizes that few rank counts divide, and every unusual way to use a parameter."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 7)
        self.positions = Positions()
        self.attention = nn.MultiheadAttention(7, 1, batch_first=True)  # reads out_proj.weight
        self.up = nn.Linear(7, 4801)  # large enough to travel alone
        self.down = nn.Linear(4801, 7, bias=False)
        self.twice = nn.Linear(7, 7)
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.unused = nn.Linear(3, 5)
        self.listed = nn.ParameterList([torch.tensor(0.7), torch.ones(1), torch.zeros(0)])
        self.tied = nn.Linear(7, WORDS)
        self.tied.weight = self.embedding.weight
        self.register_buffer("offset", torch.randn(7))

    def forward(self, codes):
        x = self.embedding(codes) + self.positions(codes.shape[1]) + self.offset
        x = x + self.attention(x, x, x, need_weights=False)[0]
        x = x + self.down(self.up(x).relu_())
        x = self.twice(self.frozen(self.twice(x).tanh()))
        return self.tied(x * self.listed[0] + self.listed[1] + self.listed[2].sum())


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(5, 7))

    def forward(self, length):
        return self.table[:length]  # a view that outlives the module's call


def new_model(kind=Awkward, seed=0, device="cpu"):
    torch.manual_seed(seed)
    return kind().to(device, torch.float64)


def adam(params):
    # A large eps, or Adam would blow up the rounding noise where the true gradient is zero.
    return torch.optim.AdamW(params, lr=0.01, eps=1e-3, weight_decay=0.1)


class Trainer:
    """`stage=None` is the reference: one process, and the whole batch."""

    def __init__(self, comm, stage, kind=Awkward, seed=0, optimizer=adam, **options):
        self.comm, self.stage, self.steps = comm, stage, 0
        self.rank, self.n = (0, 1) if stage is None else (comm.rank, comm.size)
        self.module = self.model = new_model(kind, seed + self.rank, comm.device)
        if stage in (2, 3):
            self.model = training.ShardedDataParallel(self.module, comm, stage=stage, **options)
        if stage == 1:
            self.model = training.DataParallel(self.module, comm)
            self.optimizer = training.ShardedOptimizer(self.model.parameters(), comm, optimizer)
        else:
            self.optimizer = optimizer(self.model.parameters())

    def loss(self, part=0, parts=1):
        generator = torch.Generator().manual_seed(self.steps)
        codes = torch.randint(WORDS, (ROWS, 4), generator=generator).to(self.comm.device)
        own = codes.chunk(parts)[part].chunk(self.n)[self.rank]
        return F.cross_entropy(self.model(own[:, :-1]).transpose(1, 2), own[:, 1:]) / parts

    def train(self, steps, parts=1, no_sync=False, clip=None):
        norms = []
        for _ in range(steps):
            self.optimizer.zero_grad()
            for part in range(parts):
                with self.model.no_sync() if no_sync and part < parts - 1 else nullcontext():
                    self.loss(part, parts).backward()
            if clip and self.stage in (2, 3):
                norms.append(self.model.clip_grad_norm_(*clip))
            elif clip:
                filled = [param for param in self.model.parameters() if param.numel()]
                norms.append(nn.utils.clip_grad_norm_(filled, *clip))
            self.optimizer.step()
            self.steps += 1
        return norms

    def state(self):
        if self.stage in (2, 3):
            weights = self.model.full_state_dict()
            moments = self.model.full_optimizer_state_dict(self.optimizer)
        else:
            weights, moments = self.module.state_dict(), self.optimizer.state_dict()
        return copy.deepcopy({"model": weights, "optimizer": moments, "steps": self.steps})

    def load(self, state):
        if self.stage in (2, 3):
            self.model.load_full_state_dict(state["model"])
            self.model.load_full_optimizer_state_dict(self.optimizer, state["optimizer"])
        else:
            self.module.load_state_dict(state["model"])
            self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        self.steps = state["steps"]


def assert_same_state(a, b, tolerance=1e-10):
    assert list(a["model"]) == list(b["model"])
    assert a["optimizer"]["param_groups"] == b["optimizer"]["param_groups"]
    numbers = [[state["model"], state["optimizer"]["state"]] for state in (a, b)]
    torch.testing.assert_close(*numbers, rtol=tolerance, atol=tolerance, check_device=False)


def check_against_one_process(comm, stage, kind=Awkward, how=None, **options):
    how = how or {}
    alone = Trainer(comm, None, kind, optimizer=options.get("optimizer", adam))
    sharded = Trainer(comm, stage, kind, **options)
    expected = alone.train(3, clip=how.get("clip"))
    torch.testing.assert_close(sharded.train(3, **how), expected)
    assert_same_state(sharded.state(), alone.state())
    return [float(norm) for norm in expected]


def held_bytes(module):
    return {name: param.untyped_storage().nbytes() for name, param in module.named_parameters()}
