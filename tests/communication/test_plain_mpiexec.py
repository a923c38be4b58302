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


def test_a_rank_that_leaves_early_is_named(mpiexec):
    job = mpiexec(2, "import collab\nif collab.world().rank: collab.world().barrier()")
    assert job.returncode != 0
    assert "PeerError: rank 0 finished the program without making this call" in job.stderr
    assert "job.py, line 2" in job.stderr


def test_a_forgotten_handle_fails_the_job(mpiexec):
    job = mpiexec(1, "import collab\ncollab.world().barrier(async_op=True)")
    assert job.returncode != 0
    assert "never waited for" in job.stderr
