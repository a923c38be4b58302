"""What a dry run costs: two FSDP2 steps of a Llama-shaped model on 1,024 ranks.

    python benchmarks/dry_run.py

The targets are 30 s and 2 GB at 70 billion parameters. It also predicts two runs that torchtitan
has published, which were compiled and recomputed a little, where this model does neither.
"""

import resource
import sys
from dataclasses import replace
from functools import partial
from time import perf_counter

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from collab import Communicator
from collab.simulation import GPU, Machine, dry_run

WORDS, TOKENS, HEAD, KEY_HEADS = 128_256, 8192, 128, 8
LLAMA_8B, LLAMA_70B = (32, 4096, 14336), (80, 8192, 28672)


class Block(nn.Module):
    def __init__(self, width: int, hidden: int, recompute: bool) -> None:
        super().__init__()
        linear, self.recompute = partial(nn.Linear, bias=False), recompute
        self.norms = nn.ModuleList([nn.RMSNorm(width), nn.RMSNorm(width)])
        widths = width, KEY_HEADS * HEAD, KEY_HEADS * HEAD
        self.qkv = nn.ModuleList(linear(width, each) for each in widths)
        self.out, self.down = linear(width, width), linear(hidden, width)
        self.gate, self.up = linear(width, hidden), linear(width, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self.run, x, use_reentrant=False) if self.recompute else self.run(x)

    def run(self, x: Tensor) -> Tensor:
        h = self.norms[0](x)
        q, k, v = (layer(h).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in self.qkv)
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(h.transpose(1, 2).flatten(2))
        h = self.norms[1](x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def train(comm: Communicator, sizes: tuple[int, int, int], batch: int, recompute: bool) -> None:
    layers, width, hidden = sizes
    blocks = [Block(width, hidden, recompute) for _ in range(layers)]
    head = nn.Linear(width, WORDS, bias=False)
    model = nn.Sequential(nn.Embedding(WORDS, width), *blocks, nn.RMSNorm(width), head)
    mesh = init_device_mesh(comm.device, (comm.size,))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(2):
        tokens = torch.randint(WORDS, (batch, TOKENS), device=comm.device)
        F.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    began = perf_counter()
    step = partial(train, sizes=LLAMA_70B, batch=1, recompute=True)
    print(dry_run(step, ranks=1024, machine="dgx-h100"))
    seconds = perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1024, 1)[sys.platform == "darwin"]
    print(f"\n70 billion parameters: {seconds:.1f} s (target 30), {peak / 1e9:.2f} GB (target 2)")

    machine = Machine.named("dgx-h100").replace(
        gpu=replace(GPU.named("h100"), memory_bandwidth=2.4e12)
    )
    for ranks, published in [(8, 6667), (128, 6514)]:
        step = partial(train, sizes=LLAMA_8B, batch=2, recompute=False)
        rate = 2 * TOKENS / dry_run(step, ranks=ranks, machine=machine).step_seconds
        print(
            f"8 billion on {ranks} H100s: {rate:,.0f} tokens/s a GPU, against the published "
            f"{published:,} ({rate / published - 1:+.0%})"
        )
    raise SystemExit(seconds > 30 or peak > 2e9)


if __name__ == "__main__":
    main()
