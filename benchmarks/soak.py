"""Random programs with random faults on real engines: no hang, wrong value or false alarm.

python benchmarks/soak.py --cycles 1000
"""

import argparse
import faulthandler
import random
import statistics
import time
from collections import defaultdict
from typing import Any

import numpy as np
import psutil

import collab
from collab.cluster.engine.services import post

CALLS = ("allreduce", "allgather", "broadcast", "alltoall", "ring", "compressed")
# Each fault, and the words of which its explanation must contain one.
FAULTS = {
    "none": (),
    "slow": (),
    "raise": ("planted",),
    "unchecked": ("planted",),
    "shape": ("MismatchError",),
    "dtype": ("MismatchError",),
    "collective": ("MismatchError",),
    "skip": ("MismatchError", "DeadlockError", "finished the function"),
    "leave": ("finished the function",),
    "cycle": ("DeadlockError",),
    "groups": ("DeadlockError",),
    "argument": ("op must be",),
    "forget": ("never waited for",),
    "timeout": ("CollectiveTimeout",),
    "interrupt": ("interrupted",),
}


class State:
    """What has to survive every fault on a rank."""

    def __init__(self, comm: Any) -> None:
        from collab.compression import CompressedAllreduce, OneBit

        self.groups = [comm, comm.split(comm.rank % 2), comm.split(comm.rank // 2, -comm.rank)]
        self.reducer = CompressedAllreduce(comm, OneBit())
        self.given, self.got = np.zeros(64), np.zeros(64)
        self.wrong: list[str] = []


def set_up(comm: Any) -> None:
    comm.soak = State(comm)
    make_call(comm.soak, "compressed", comm, 0, 0, False)


def make_call(state: State, name: str, comm: Any, size: int, salt: int, is_async: bool) -> None:
    n, rank = comm.size, comm.rank
    rows = np.arange(size) + salt + 1000.0 * np.arange(n)[:, None]
    if name == "compressed":
        x = np.random.default_rng([salt, state.groups[0].rank]).standard_normal(64, "float32")
        with comm.uninterrupted():
            state.got += state.reducer(x.copy())
            state.given += x
        return
    if name == "allreduce":
        got, expected = comm.allreduce(rows[rank].copy(), async_op=is_async), rows.sum(0)
    elif name == "allgather":
        got, expected = comm.allgather(rows[rank], async_op=is_async), rows
    elif name == "broadcast":
        got, expected = comm.broadcast(rows[rank].copy(), n - 1, async_op=is_async), rows[-1]
    elif name == "alltoall":
        got = comm.alltoall(rows + rank / 8, async_op=is_async)
        expected = rows[rank] + np.arange(n)[:, None] / 8
    else:
        out, source = np.empty(size), (rank - 1) % n
        got = comm.sendrecv(rows[rank], (rank + 1) % n, out=out, source=source, async_op=is_async)
        expected = rows[source]
    if not np.array_equal(got.wait() if is_async else got, expected):
        state.wrong.append(f"{name} with salt {salt}")


def make_mistake(state: State, fault: str, guilty: bool) -> None:
    comm, x = state.groups[0], np.ones(3)
    if fault in ("raise", "unchecked") and guilty:
        raise ArithmeticError("planted")
    if fault == "slow" and guilty:
        time.sleep(0.25)  # long enough for the others to look for a deadlock
    elif fault == "shape":
        comm.allreduce(np.ones(3 + guilty))
    elif fault == "dtype":
        comm.allreduce(x.astype("int64") if guilty else x)
    elif fault == "collective":
        (comm.allgather if guilty else comm.allreduce)(x)
    elif fault == "skip" and not guilty:
        comm.reduce(x)
    elif fault == "cycle":
        comm.send(x, (comm.rank + 1) % comm.size)
    elif fault == "groups":
        for group in state.groups[:2][:: -1 if guilty else 1]:
            group.barrier()
    elif fault == "argument":
        comm.allreduce(x, "total" if guilty else "sum")
    elif fault == "forget":
        handle = comm.allreduce(x, async_op=True)
        if not guilty:
            handle.wait()
    elif fault == "timeout" and guilty:
        with comm.using(timeout=0.02):
            comm.recv(x, (comm.rank + 1) % comm.size)
    elif fault == "interrupt":
        if guilty:
            post("press stop")
        for salt in range(10**9):
            make_call(state, CALLS[salt % len(CALLS)], comm, 50, salt, salt % 5 == 0)


def program(comm: Any, seed: int, fault: str) -> None:
    state, rng = comm.soak, random.Random(seed)
    length, guilty = rng.randint(2, 8), comm.rank == rng.randrange(comm.size)
    moment = rng.randrange(length)
    with comm.using(check=fault != "unchecked"):
        for step in range(length):
            if step == moment:
                if fault == "leave" and guilty:
                    return
                make_mistake(state, fault, guilty)
                if fault == "timeout":
                    time.sleep(0.1)  # or the others would make it a deadlock
            name = rng.choice(CALLS)
            size = rng.choice((0, 1, 7, 300, 20_000))
            make_call(state, name, rng.choice(state.groups), size, seed + step, rng.random() < 0.3)
        comm.barrier()


def audit(comm: Any) -> tuple[list[str], float, int]:
    """Wrong values, the violation of error feedback's conservation law, and resident bytes."""
    state = comm.soak
    held = comm.allreduce(np.array(state.reducer.worker_error, float), "mean")
    held += np.concatenate(comm.allgatherv(np.array(state.reducer.server_error, float)))
    owed = comm.allreduce(state.given.copy(), "mean") - state.got
    return state.wrong, float(abs(held - owed).max()), psutil.Process().memory_info().rss


def press_stop(rank: int, item: object) -> None:
    raise KeyboardInterrupt


def cycle(cluster: collab.Cluster, seed: int, fault: str) -> float:
    """Run one program and check how it ends. Returns the seconds it took."""
    began, message = time.perf_counter(), None
    cluster.listeners.append(press_stop)
    try:
        cluster.run(program, seed, fault)
    except (collab.RankError, KeyboardInterrupt) as error:
        if isinstance(error, KeyboardInterrupt) and fault != "interrupt":
            raise
        message = str(error)
    finally:
        cluster.listeners.remove(press_stop)
    expected = FAULTS[fault]
    if any(word in (message or "") for word in expected) or not (expected or message):
        return time.perf_counter() - began
    raise AssertionError(f"seed {seed} with fault {fault!r} ended with: {message}")


def soak(
    cluster: collab.Cluster, rng: random.Random, faults: list[str], cycles: int
) -> dict[str, list[float]]:
    """Run and audit `cycles` programs. Returns the seconds that each took, by its fault."""
    seconds, memory = defaultdict(list), []
    for number in range(1, cycles + 1):
        faulthandler.dump_traceback_later(60, exit=True)  # a hang
        fault = rng.choice(faults)
        seconds[fault].append(cycle(cluster, rng.randrange(10**6), fault))
        if number % max(cycles // 10, 1) == 0:
            wrong, violations, resident = zip(*cluster.run(audit), strict=True)
            assert not any(wrong), wrong
            assert max(violations) < 1e-2, violations
            memory.append(max(resident) / 2**20)
    faulthandler.cancel_dump_traceback_later()
    print(f"no wrong value; error feedback conserved to {max(violations):.1e}")
    print("largest engine, MiB:", *(f"{size:.1f}" for size in memory))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with collab.start(4, "cpu") as cluster:
        print(cluster)
        cluster.run(set_up)
        seconds = soak(cluster, random.Random(arguments.seed), list(FAULTS), arguments.cycles)
    for fault, times in sorted(seconds.items()):
        print(
            f"  {fault:11}{len(times):5} times, median {statistics.median(times):.2f} s, "
            f"longest {max(times):.2f} s"
        )


if __name__ == "__main__":
    main()
