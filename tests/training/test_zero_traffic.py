"""What each stage holds and sends, and when."""

import pytest
import torch
import zero_support as zero
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from collab import training

WIDTH, LAYERS = 256, 4
LAYER_BYTES = 4 * WIDTH * WIDTH


def chain():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


def backward(model):
    model(torch.ones(2, WIDTH, requires_grad=True)).sum().backward()


def logged(comm, action):
    comm.log.clear()
    comm.log.start()
    try:
        action()
    finally:
        comm.log.stop()
    events = [event for event in comm.log.events if event.bytes >= LAYER_BYTES]
    comm.log.clear()
    return events


@pytest.mark.parametrize(("stage", "gathers"), [(2, 1), (3, 2)])
def test_bytes_of_a_step(on_ranks, stage, gathers):
    def step(comm):
        model = training.ShardedDataParallel(chain(), comm, stage=stage)
        optimizer = torch.optim.Adam(model.parameters())
        backward(model)
        optimizer.step()
        return [(event.op, event.bytes_sent) for event in logged(comm, lambda: backward(model))]

    piece = LAYER_BYTES * 3 // 4
    expected = LAYERS * (gathers * [("allgather", piece)] + [("reduce_scatter", piece)])
    assert all(sorted(calls) == sorted(expected) for calls in on_ranks(4, step))


def test_stage_2_gathers_only_after_an_update_and_no_sync_reduces_nothing(on_ranks):
    def check(comm):
        model = training.ShardedDataParallel(chain(), comm, stage=2)
        with model.no_sync():
            assert not logged(comm, lambda: backward(model))
        assert [e.op for e in logged(comm, lambda: backward(model))] == ["reduce_scatter"] * LAYERS
        torch.optim.SGD(model.parameters()).step()
        return [len(logged(comm, lambda: model(torch.ones(WIDTH)))) for _ in range(2)]

    assert on_ranks(2, check) == [[LAYERS, 0]] * 2


@pytest.mark.parametrize("prefetch", [0, 1, 2])
@pytest.mark.parametrize("frozen", [False, True])
def test_stage_3_holds_the_layer_in_use_and_those_prefetched(on_ranks, prefetch, frozen):
    def check(comm):
        net, seen, storages = chain(), [], []
        net[2].requires_grad_(not frozen)
        model = training.ShardedDataParallel(net, comm, stage=3, prefetch=prefetch)
        backward(model)  # to learn the order

        def look(_):
            seen.append([at for at, size in enumerate(zero.held_bytes(net).values()) if size])

        def watch(layer, inputs):
            look(None)
            storages.append(StorageWeakRef(layer.weight.untyped_storage()))
            inputs[0].register_hook(look)

        for layer in net:
            layer.register_forward_pre_hook(watch)
        loss = model(torch.ones(2, WIDTH, requires_grad=True).clone()).sum()
        assert all(storage.expired() for storage in storages)  # autograd keeps none alive
        loss.backward()
        assert not any(zero.held_bytes(net).values())
        return seen

    forward = [list(range(at, min(at + 1 + prefetch, LAYERS))) for at in range(LAYERS)]
    for seen in on_ranks(2, check):
        assert seen[:LAYERS] == forward
        # When the gradient of a layer's input is known, that layer has been released.
        assert seen[LAYERS:] == [list(range(max(at - prefetch, 0), at)) for at in (3, 2, 1, 0)]


@pytest.mark.parametrize("stage", [2, 3])
def test_each_full_gradient_is_sent_before_the_next_is_made(on_ranks, stage):
    def check(comm):
        net, waiting = chain(), []
        model = training.ShardedDataParallel(net, comm, stage=stage)
        for param in net.parameters():
            param.register_hook(
                lambda _: waiting.append(sum(p.grad is not None for p in net.parameters()))
            )
        backward(model)
        assert all(param.grad is None for param in net.parameters())
        return waiting, [shard.grad.untyped_storage().nbytes() for shard in model.parameters()]

    assert on_ranks(2, check) == [([0] * LAYERS, [LAYER_BYTES // 2] * LAYERS)] * 2


def test_symmetric_gathers_go_through_the_shared_window(on_ranks):
    def transports(comm):
        model = training.ShardedDataParallel(chain(), comm, stage=3, symmetric=True)
        events = logged(comm, lambda: backward(model))
        model.close()
        return {(event.op, event.transport.split()[0]) for event in events}

    assert on_ranks(2, transports)[0] == {("allgather", "symmetric"), ("reduce_scatter", "mpi")}
