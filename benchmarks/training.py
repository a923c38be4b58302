"""1-bit Adam beside stock DDP and its hooks: two ranks on a real link shaped to 1 Gbit/s.

    sudo python benchmarks/training.py                # about two minutes
    sudo python benchmarks/training.py --only step    # the time of a step
    sudo python benchmarks/training.py --only loss    # the time to Adam's final loss

The model is an MLP 64-2048-2048-10 on the digits, with 32 rows a rank. All methods talk through
Gloo over TCP, from two network namespaces that this script makes and removes. It needs Linux,
root, ip, tc and two idle cores. DDP has torch's fused Adam, and PowerSGD has rank 4.

For the time to a loss, both start from the same weights and see the same batches at the same
constant rate. Each is timed, warm-up included, until the loss on all training rows is first as
low as where Adam ends. Working out that loss is not timed, and kernels are loaded beforehand.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

from ratios import print_target, print_times
from shaped import BURST, join, run_on_link, shape

from collab.costs.units import format_bandwidth, parse_bandwidth

OURS, STOCK, ALONE = "OneBitAdam", "stock DDP", "Adam, no communication"
FP16, POWERSGD, OUR_HOOK = "DDP, fp16 hook", "DDP, PowerSGD hook", "DDP, collab's 1-bit hook"
BATCH = 32
SETTLING = 4  # steps: DDP rebuilds its buckets, and compression starts
EVALUATE_EVERY = 10
PATIENCE = 3  # 1-bit Adam gets this many times Adam's steps


class Trainer:
    def __init__(self, comm: Any, method: str, options: argparse.Namespace, freeze: int) -> None:
        import torch

        from collab.experiments import Workload
        from collab.training import OneBitAdam

        workload = Workload.named("wide-mlp")
        torch.manual_seed(options.seed)
        self.comm, self.model = comm, workload.model()
        self.inputs, self.targets = workload.shard(comm)
        self.batches = torch.Generator().manual_seed(2 * options.seed + comm.rank)
        self.wrapped = (
            self.model if method in (OURS, ALONE) else stock_ddp(comm, self.model, method)
        )
        params = self.model.parameters()
        self.optimizer: Any = (
            OneBitAdam(params, comm, lr=options.lr, freeze_step=freeze)
            if method == OURS
            else torch.optim.Adam(params, lr=options.lr, fused=True)
        )

    def step(self) -> tuple[float, float]:
        """The seconds of the whole step, and of its forward and backward pass."""
        import torch

        start = time.perf_counter()
        rows = torch.randint(len(self.inputs), (BATCH,), generator=self.batches)
        self.optimizer.zero_grad()
        outputs = self.wrapped(self.inputs[rows])
        torch.nn.functional.cross_entropy(outputs, self.targets[rows]).backward()
        passes = time.perf_counter() - start
        self.optimizer.step()
        return time.perf_counter() - start, passes

    def loss(self) -> float:
        import torch

        with torch.no_grad():
            own = torch.nn.functional.cross_entropy(self.model(self.inputs), self.targets)
        return self.comm.allreduce(own.item(), "mean")


def stock_ddp(comm: Any, model: Any, method: str) -> Any:
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
    from torch.nn.parallel import DistributedDataParallel

    from collab.training import ddp_hook

    # With several buckets, the ranks may start PowerSGD's chained allreduces in different orders.
    ddp = DistributedDataParallel(model, bucket_cap_mb=100 if method == POWERSGD else None)
    if method == FP16:
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif method == POWERSGD:
        state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif method == OUR_HOOK:
        ddp.register_comm_hook(*ddp_hook(comm, "1bit"))
    return ddp


def step_times(comm: Any, options: argparse.Namespace) -> dict[str, Any]:
    methods = (OURS, STOCK, FP16, POWERSGD, OUR_HOOK, ALONE)
    trainers = {method: Trainer(comm, method, options, freeze=2) for method in methods}
    seconds: dict[str, list[float]] = {method: [] for method in methods}
    parts = []
    for turn in range(3):  # in turns, so that a busy spell on the machine slows all alike
        for method, trainer in trainers.items():
            for _ in range(1 if turn else SETTLING):
                trainer.step()
            for _ in range(options.repeats):
                before, sent = trainers[OURS].optimizer.codec_seconds, comm.bytes_sent
                whole, passes = trainer.step()
                seconds[method].append(whole)
                if method == OURS:
                    kernels = trainer.optimizer.codec_seconds - before
                    wire = (comm.bytes_sent - sent) / parse_bandwidth(options.link)
                    parts.append((passes, kernels, wire, whole - passes - kernels - wire))
    return {"seconds": seconds, "parts": [statistics.median(p) for p in zip(*parts, strict=True)]}


def loss_curve(trainer: Trainer, steps: int, goal: float = 0.0) -> list[tuple[int, float, float]]:
    """(step, seconds so far, loss), until `steps` or the goal."""
    curve, seconds = [], 0.0
    for step in range(1, steps + 1):
        seconds += trainer.step()[0]
        if step % EVALUATE_EVERY == 0 or step == steps:
            curve.append((step, seconds, trainer.loss()))
            if curve[-1][2] <= goal:
                break
    return curve


def loss_curves(comm: Any, options: argparse.Namespace) -> dict[str, Any]:
    adam = loss_curve(Trainer(comm, STOCK, options, 0), options.steps)
    trainer = Trainer(comm, OURS, options, options.freeze_step)
    return {STOCK: adam, OURS: loss_curve(trainer, PATIENCE * options.steps, goal=adam[-1][2])}


def on_rank(options: argparse.Namespace) -> None:
    import torch.distributed as dist

    import collab
    from collab.compression import OneBit
    from collab.training import FreezeWarning

    warnings.simplefilter("ignore", FreezeWarning)
    OneBit.warm_up(adam=True)
    shape(options.link, BURST)
    join(options.rank, options.folder)
    comm, results = collab.from_torch(), {}
    for name, part in (("step", step_times), ("loss", loss_curves)):
        if options.only in (None, name):
            results[name] = part(comm, options)
    if options.rank == 0:
        (options.folder / "results.json").write_text(json.dumps(results))
    comm.close()
    dist.destroy_process_group()


def report_steps(result: dict[str, Any]) -> None:
    print("\nA training step, on rank 0")
    medians = print_times(result["seconds"], OURS)
    passes, kernels, wire, rest = (1e3 * part for part in result["parts"])
    print(
        f"  of ours: forward and backward {passes:.1f} ms, kernels {kernels:.1f} ms, its bytes at "
        f"the link's rate {wire:.1f} ms, checks and waiting {rest:.1f} ms"
    )
    print_target("Speed against stock DDP", medians[STOCK] / medians[OURS], least=5)
    best = min(FP16, POWERSGD, key=medians.__getitem__)
    print_target(f"Speed against {best}", medians[best] / medians[OURS], least=3)


def report_losses(curves: dict[str, Any], options: argparse.Namespace) -> None:
    goal = curves[STOCK][-1][2]
    print(f"\nAdam ends at a loss of {goal:.4g} after {options.steps} steps at lr={options.lr:g};")
    print(f"1-bit Adam freezes after {options.freeze_step}, and the seed is {options.seed}")
    print(f"  {'':12}{'steps':>7}{'seconds':>9}{'loss':>10}")
    reached = {}
    for method, curve in curves.items():
        step, seconds, loss = next((point for point in curve if point[2] <= goal), curve[-1])
        print(f"  {method:12}{step:7}{seconds:9.1f}{loss:10.4g}")
        if loss <= goal:
            reached[method] = seconds
    if len(reached) == len(curves):
        print_target("Speed to that loss", reached[STOCK] / reached[OURS], least=3.3)
    else:
        print("  That loss was not reached: MISSED")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=["step", "loss"])
    parser.add_argument("--link", default="1 Gbit/s")
    parser.add_argument("--repeats", type=int, default=8, help="timed steps in each of 3 turns")
    parser.add_argument("--steps", type=int, default=300, help="Adam's, for the time to a loss")
    parser.add_argument("--freeze-step", type=int, help="by default 15%% of Adam's steps")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    for name, kind in (("--rank", int), ("--folder", Path)):
        parser.add_argument(name, type=kind, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.freeze_step is None:
        options.freeze_step = max(round(0.15 * options.steps), 1)
    if min(options.repeats, options.steps, options.freeze_step) < 1:
        parser.error("repeats, steps and the freeze step start at 1")
    if options.folder:
        return on_rank(options)
    if os.geteuid():
        sys.exit("Making network namespaces needs root.")
    rate = format_bandwidth(parse_bandwidth(options.link), bits=True)
    print(f"MLP 64-2048-2048-10 on two ranks, over TCP on a link shaped to {rate}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        run_on_link([sys.executable, __file__, *sys.argv[1:], "--folder", folder])
        results = json.loads(Path(folder, "results.json").read_text())
    if "step" in results:
        report_steps(results["step"])
    if "loss" in results:
        report_losses(results["loss"], options)
    print(f"\nLoad average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
