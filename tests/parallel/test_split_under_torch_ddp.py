"""torch's DDP may have a split layer's replicas, and not the ranks that hold its other parts."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import collab
from collab.parallel import ColumnParallel, ExpertParallel, RowParallel

pytestmark = pytest.mark.slow  # DDP takes seconds to import torch's compiler


def test_it_is_refused_across_the_parts_and_works_across_the_replicas(cluster):
    def run(comm):
        mesh, x = comm.mesh(dp=2, tp=2), torch.ones(3, 2)
        replicas = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][comm.rank % 2]

        def mixture():
            return ExpertParallel(nn.Linear(2, 2), [nn.Linear(2, 2), nn.Linear(2, 2)], mesh["tp"])

        def pair():
            up, down = nn.Linear(2, 4), nn.Linear(4, 2)
            return nn.Sequential(ColumnParallel(up, mesh["tp"]), RowParallel(down, mesh["tp"]))

        for make, words in [(pair, "own weight in this Column"), (mixture, "own experts.*divide")]:
            DDP(make(), process_group=replicas)(x).sum().backward()
            with pytest.raises(ValueError, match=words):
                DDP(make())(x)

        layer = mixture()
        names = [f"experts.{name}" for name, _ in layer.experts.named_parameters()]
        DDP._set_params_and_buffers_to_ignore_for_model(layer, names)
        DDP(layer)(x).sum().backward()

    cluster.run(lambda comm: collab.init_torch(backend="collab") and None)
    try:
        cluster.run(run)
    finally:
        cluster.run(lambda comm: dist.destroy_process_group())
