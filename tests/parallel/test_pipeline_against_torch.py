"""collab's Pipeline against torch.distributed.pipelining, which runs on the collab backend."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.testing import assert_close

import collab
from collab.parallel import Pipeline

pytestmark = pytest.mark.slow  # torch's pipelining takes seconds to import


@pytest.mark.parametrize(
    ("name", "theirs", "chunks"),
    [
        ("gpipe", "ScheduleGPipe", 1),
        ("1f1b", "Schedule1F1B", 1),
        ("interleaved", "ScheduleInterleaved1F1B", 2),
        ("zero-bubble", "ScheduleInterleavedZeroBubble", 1),
    ],
)
def test_the_same_loss_gradients_and_bytes(cluster, name, theirs, chunks):
    def run(comm):
        import torch.distributed as dist
        from torch.distributed import pipelining

        torch.manual_seed(0)
        count, (x, y) = 4 * chunks, torch.randn(2, 16, 6)
        whole = [nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(count)]
        ours, before = nn.ModuleList(whole[comm.rank :: 4]), comm.bytes_sent
        modules = copy.deepcopy(ours)
        loss = Pipeline(ours, comm, schedule=name, microbatches=8).step(x, y, mse_loss)
        sent = comm.bytes_sent - before
        collab.init_torch(backend="collab")
        try:
            stages = [
                pipelining.PipelineStage(module, 4 * chunk + comm.rank, count, torch.device("cpu"))
                for chunk, module in enumerate(modules)
            ]
            runner = getattr(pipelining, theirs)(
                stages if "Interleaved" in theirs else stages[0], 8, loss_fn=mse_loss
            )
            for logged in (False, True):  # the first step also finds out the shapes
                modules.zero_grad()
                comm.log.clear()
                if logged:
                    comm.log.start()
                before, losses = comm.bytes_sent, []
                runner.step(*[x] * (comm.rank == 0), target=y, losses=losses)
        finally:
            comm.log.stop()
            dist.destroy_process_group()
        assert comm.bytes_sent - before == sent
        assert_close([p.grad for p in ours.parameters()], [p.grad for p in modules.parameters()])
        if comm.rank == 3:
            assert_close(loss, torch.stack(losses).mean())

    cluster.run(run)
    assert "Ranks 0-3 form a pipeline" in cluster.trace().stragglers().finding
    cluster.run(lambda comm: comm.log.clear())


def test_torchs_ddp_is_refused(cluster):
    def run(comm):
        collab.init_torch(backend="collab")
        try:
            with pytest.raises(TypeError, match="would average only some micro-batches"):
                Pipeline(nn.parallel.DistributedDataParallel(nn.Linear(2, 2)), comm, microbatches=2)
        finally:
            torch.distributed.destroy_process_group()

    cluster.run(run)
