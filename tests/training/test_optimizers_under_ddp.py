"""torch's DDP averages whole gradients, which undoes an optimizer that is there to send less."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from training_support import warnings_given

import collab
from collab.training import DeMo, DiLoCo, OneBitAdam

OPTIMIZERS = {
    "OneBitAdam": lambda params, comm: OneBitAdam(params, comm, freeze_step=5),
    "DiLoCo": lambda params, comm: DiLoCo(torch.optim.SGD(params, lr=0.1), comm, every=2),
    "DeMo": lambda params, comm: DeMo(params, comm, lr=0.1, topk=2, tile=4),
}


def said_in_training(model, optimizer, around=nullcontext):
    with warnings_given() as given:
        for _ in range(3):
            optimizer.zero_grad()
            with around():
                model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
    return [text.partition(".")[0] for text in given]


def wrapped_in_each_way(comm, make):
    collab.init_torch()
    said = {}

    ddp = DistributedDataParallel(torch.nn.Linear(4, 4))
    said["wrapped first"] = said_in_training(ddp, make(ddp.parameters(), comm))

    optimizer = make((model := torch.nn.Linear(4, 4)).parameters(), comm)
    said["wrapped later"] = said_in_training(DistributedDataParallel(model), optimizer)

    ddp = DistributedDataParallel(torch.nn.Linear(4, 4))
    said["no_sync"] = said_in_training(ddp, make(ddp.parameters(), comm), ddp.no_sync)

    ddp = DistributedDataParallel(model := torch.nn.Linear(4, 4))
    ddp.cycle = [ddp]
    del ddp
    said["deleted"] = said_in_training(model, make(model.parameters(), comm))

    island, _ = dist.new_subgroups(2)
    ddp = DistributedDataParallel(torch.nn.Linear(4, 4), process_group=island)
    said["islands"] = said_in_training(ddp, make(ddp.parameters(), comm.split(comm.rank % 2)))

    dist.destroy_process_group()
    collab.init_torch()
    said["destroyed"] = said_in_training(ddp.module, make(ddp.parameters(), comm))
    dist.destroy_process_group()
    return {way: words for way, words in said.items() if words}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_only_a_ddp_that_averages_over_the_same_ranks_is_warned_of_and_only_once(cluster, name):
    words = (
        f"{name} does all the communication itself, but its model is in torch's "
        "DistributedDataParallel"
    )
    expected = {"wrapped first": [words], "wrapped later": [words]}
    assert cluster.run(wrapped_in_each_way, OPTIMIZERS[name]) == [expected] * 4
