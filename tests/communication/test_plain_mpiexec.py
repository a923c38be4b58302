import pytest


def test_checks_raise_and_can_be_caught(mpiexec):
    job = mpiexec(
        3,
        """
        import numpy as np, collab
        comm = collab.world()
        caught = []
        after, before = (comm.rank + 1) % 3, (comm.rank - 1) % 3
        for mistake in (lambda: comm.allreduce(np.ones(comm.rank)), lambda: comm.send(1, after)):
            try:
                mistake()
            except collab.CollectiveError as error:
                caught.append(type(error).__name__)
        got = comm.allgather(comm.sendrecv(comm.rank, after, out=0, source=before))
        if comm.rank == 0:
            print(*caught, got.tolist())
        """,
    )
    assert (job.returncode, job.stdout) == (0, "MismatchError DeadlockError [2, 0, 1]\n"), (
        job.stderr
    )


def test_an_uncaught_error_ends_the_job_despite_a_busy_rank(mpiexec):
    job = mpiexec(
        2,
        """
        import time, collab
        if collab.world().rank == 1:
            raise KeyError("boom")
        time.sleep(600)
        """,
    )
    assert job.returncode != 0
    assert "KeyError: 'boom'" in job.stderr


def test_ranks_that_fail_together_each_give_a_whole_traceback(mpiexec, tmp_path):
    job = mpiexec(3, "import collab\ncollab.world().barrier()\nraise KeyError", merged=True)
    lines = [
        "Traceback (most recent call last):",
        f'  File "{tmp_path / "job.py"}", line 3, in <module>',
        "    raise KeyError",
        "KeyError",
    ]
    for rank in range(3):
        assert "".join(f"[rank {rank}] {line}\n" for line in lines) in job.stderr


@pytest.mark.slow
def test_torchs_own_hook_does_not_swallow_the_traceback(mpiexec):
    job = mpiexec(
        2,
        """
        import time, collab
        comm = collab.world()
        collab.init_torch()
        if comm.rank == 1:
            raise KeyError("boom")
        time.sleep(600)
        """,
    )
    assert job.returncode != 0
    assert "[rank 1] KeyError: 'boom'" in job.stderr.splitlines(), job.stderr


def test_a_rank_that_leaves_early_is_named(mpiexec):
    job = mpiexec(2, "import collab\nif collab.world().rank: collab.world().barrier()")
    assert job.returncode != 0
    assert "PeerError: rank 0 finished the program without making this call" in job.stderr
    assert "job.py, line 2" in job.stderr


def test_a_forgotten_handle_fails_the_job(mpiexec):
    job = mpiexec(1, "import collab\ncollab.world().barrier(async_op=True)")
    assert job.returncode != 0
    assert "never waited for" in job.stderr


CROSSED_GROUPS = """
import collab
comm = collab.world()
other = comm.subgroup([0, 1])
{prepare}
try:
    with comm.using(timeout=20):
        comm.barrier() if comm.rank else call(other.barrier)
except collab.CollectiveError as error:
    print(type(error).__name__ + "\\n", end="")
"""
WITH_KERNEL_THREADS = """
import os, threading, numpy as np
os.environ["OMP_NUM_THREADS"] = "2"
collab.compression.as_reducer(comm, "1bit")(np.ones(1 << 23, "float32"))
assert any(thread.name.startswith("collab-kernel") for thread in threading.enumerate())
call = lambda function: function()
"""
# Autograd gives any device but the CPU a thread of its own, so one that does nothing will serve.
ON_A_DEVICES_THREAD = """
import threading, torch
torch.utils.backend_registration._setup_privateuseone_for_python_backend("idle")
new = lambda: torch._C._acc.create_empty_tensor((1,), torch.float32)
def call(function):
    class Node(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: new())
        backward = staticmethod(lambda ctx, grad: function())
    Node.apply(new().requires_grad_()).backward(new())
def on_main():
    seen = []
    call(lambda: seen.append(threading.current_thread()))
    return seen == [threading.main_thread()]
assert not on_main()
"""


@pytest.mark.parametrize(
    "prepare", [WITH_KERNEL_THREADS, ON_A_DEVICES_THREAD], ids=["kernels", "autograd"]
)
def test_threads_that_cannot_make_a_call_do_not_hide_a_deadlock(mpiexec, prepare):
    job = mpiexec(2, CROSSED_GROUPS.format(prepare=prepare))
    assert job.stdout.split() == ["DeadlockError"] * 2, job.stderr


@pytest.mark.slow
def test_the_wrappers_keep_backward_on_the_callers_thread(mpiexec):
    wrap = """
import collab
from collab import training
comm, net = collab.world(), lambda: torch.nn.Linear(2, 2)
for make in (
    lambda: training.DataParallel(net(), comm),
    lambda: training.ShardedDataParallel(net(), comm, stage=3),
    lambda: training.ddp_hook(comm, "fp32"),
):
    with torch.autograd.set_multithreading_enabled(True):
        make()
        print(on_main())
"""
    job = mpiexec(1, ON_A_DEVICES_THREAD + wrap)
    assert job.stdout.split() == ["True"] * 3, job.stderr
