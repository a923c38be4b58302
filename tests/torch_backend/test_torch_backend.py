"""torch.distributed on collab's backend gives Gloo's results, and is checked, logged and paced."""

import sys
import threading
import time
import warnings
from pathlib import Path

import pytest

import collab
from collab.cluster.engine.services import post

HERE = str(Path(__file__).parent)
slow = pytest.mark.slow


def set_up(comm, backend):
    if HERE not in sys.path:
        sys.path.append(HERE)
    collab.init_torch(backend)


def tear_down(comm):
    import torch.distributed as dist

    comm.log.stop()
    comm.log.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def ranks(cluster):
    cluster.run(set_up, "collab")
    yield cluster
    cluster.run(tear_down)


def on_both(comm, name, args, options, tolerance):
    import torch
    import torch_programs

    program = getattr(torch_programs, name)
    comm.log.start()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch is renaming its collectives
        ours = program(*args, **options)
        comm.log.stop()
        collab.init_torch("gloo")
        theirs = program(*args, **options)
    if isinstance(ours, str):
        assert ours == theirs
    else:
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)
    return {event.op for event in comm.log.events}, {event.group for event in comm.log.events}


def case(name, *args, ops, groups=(), tolerance=1e-5, marks=(), **options):
    words = "-".join(map(str, [name, *args, *options]))
    parts = name, args, options, tolerance, set(ops.split()), set(groups)
    return pytest.param(*parts, id=words, marks=marks)


ALL = "allreduce broadcast reduce allgather reduce_scatter gather scatter alltoall barrier"
SMALL = 1e-4  # megabytes, so that there are several buckets


@pytest.mark.parametrize(
    ("name", "args", "options", "tolerance", "ops", "groups"),
    [
        case("collectives", False, ops=ALL, tolerance=0),
        case("collectives", True, ops=ALL, tolerance=0),
        case("objects", ops="allgather broadcast gather scatter send"),
        case("messages", ops="send recv", tolerance=0),
        case("groups", ops="allreduce broadcast", groups=["[0, 2]"]),
        case("ddp", ops="allreduce broadcast", bucket_cap_mb=SMALL, marks=slow),
        case("ddp", ops="allreduce", find_unused_parameters=True, marks=slow),
        case("ddp", ops="allreduce", static_graph=True, gradient_as_bucket_view=True, marks=slow),
        case("ddp", "fp16", ops="allreduce", static_graph=True, tolerance=2e-3, marks=slow),
        case("ddp", "fp16", ops="allreduce", bucket_cap_mb=SMALL, tolerance=2e-3, marks=slow),
        case("ddp", "powersgd", ops="allreduce", tolerance=1e-4, marks=slow),
        case("fsdp2", 4, ops="allgather reduce_scatter", marks=slow),
        case("fsdp2", 2, 2, ops="allreduce", groups=["replicate", "shard"], marks=slow),
        case("dtensor", ops="allreduce allgather", groups=["dp", "tp"], marks=slow),
        case("checkpoint", ops="broadcast gather", marks=slow),
        case("pipelining", ops="send recv", marks=slow),
    ],
)
def test_stock_code_matches_gloo_and_is_logged(ranks, name, args, options, tolerance, ops, groups):
    logged, named = ranks.run(on_both, name, args, options, tolerance)[0]
    assert ops <= logged
    assert groups <= named


def beyond_gloo(comm):
    import torch
    import torch.distributed as dist

    rank, n = comm.rank, comm.size
    mean = torch.tensor([float(rank)])
    dist.all_reduce(mean, dist.ReduceOp.AVG)
    gathered = [torch.zeros(size) for size in range(n)]
    dist.all_gather(gathered, torch.full((rank,), float(rank)))
    swapped = [torch.zeros(rank) for _ in range(n)]
    dist.all_to_all(swapped, [torch.full((size,), float(rank)) for size in range(n)])
    doubled = dist.all_reduce(mean.clone(), async_op=True).get_future().then(lambda f: f.value()[0])
    assert collab.from_torch() is comm
    return [t.tolist() for t in [mean, doubled.wait(), torch.cat(gathered), torch.cat(swapped)]]


def test_what_only_nccl_has_works_too(ranks):
    assert ranks.run(beyond_gloo)[1] == [[1.5], [6.0], [1, 2, 2, 3, 3, 3], [0, 1, 2, 3]]


def in_inference_mode(comm):
    import torch
    import torch.distributed as dist

    stored = threading.Event()
    with torch.inference_mode():
        rows = torch.zeros(comm.size, 2000)
        work = dist.all_gather(list(rows), torch.ones(2000), async_op=True)
        work.get_future().add_done_callback(lambda _: stored.set())
        stored.wait(30)  # so the background thread does the storing
        work.wait()
    return float(rows.mean())


def test_an_async_call_in_inference_mode(ranks):
    assert ranks.run(in_inference_mode) == [1] * 4


def paced(comm):
    import torch
    import torch.distributed as dist

    comm.log.start()
    before = comm.bytes_sent
    with comm.link("10 GB/s", warn=False):
        dist.all_reduce(torch.ones(1000))
    (event,) = comm.log.events
    return event.link, event.bytes, comm.bytes_sent - before


def test_calls_are_on_the_link_and_counted(ranks):
    assert ranks.run(paced) == [("10 GB/s", 4000, 6000)] * 4


def sizes_differ(comm, dist, torch):
    dist.all_reduce(torch.ones(3 + (comm.rank == 2)))


def collectives_differ(comm, dist, torch):
    dist.barrier() if comm.rank else dist.broadcast(torch.ones(1), 0)


def one_rank_skips(comm, dist, torch):
    if comm.rank != 3:
        dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()


def never_waited_for(comm, dist, torch):
    if comm.rank == 0:
        dist.isend(torch.ones(1), 1)


def all_send_first(comm, dist, torch):
    dist.send(torch.ones(1), comm.rank ^ 1)


def tags_differ(comm, dist, torch):
    (dist.recv if comm.rank % 2 else dist.send)(torch.ones(1), comm.rank ^ 1, tag=comm.rank + 1)


def member_is_missing(comm, dist, torch):
    if comm.rank == 0:
        dist.new_group([0, 1], use_local_synchronization=True)


def nobody_sends(comm, dist, torch):
    if comm.rank == 0:
        dist.recv(torch.ones(1))


def splits_differ(comm, dist, torch):
    dist.all_to_all_single(torch.ones(4), torch.ones(5), [1] * 4, [2, 1, 1, 1])


def output_is_short(comm, dist, torch):
    dist.all_gather([torch.ones(1)], torch.ones(1))


def with_torch(comm, mistake):
    import torch
    import torch.distributed as dist

    mistake(comm, dist, torch)


def total(comm):
    import torch
    import torch.distributed as dist

    dist.all_reduce(x := torch.tensor(comm.rank))
    return int(x)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (sizes_differ, r"disagree on the shape.*\(4,\) .*dist.all_reduce\(torch.ones\(3"),
        (collectives_differ, r"disagree on the collective.*dist.barrier\(\) if"),
        (one_rank_skips, r"rank 3 finished the function without.*dist.all_reduce"),
        (never_waited_for, r"rank 1 finished the function without.*dist.isend"),
        (all_send_first, r"wait for each other.*dist.send\("),
        (tags_differ, r"wait for each other.*tag=1.*tag=2"),
        (member_is_missing, r"rank 1 finished the function without.*dist.new_group"),
        (nobody_sends, r"no rank is left to send"),
        (splits_differ, r"2 elements of torch.float32 have arrived from rank 0, but .* has 1"),
        (output_is_short, r"a tensor for each of the 4 ranks, but it has 1"),
    ],
)
def test_a_mistake_is_explained_and_the_next_cell_works(ranks, mistake, words):
    with pytest.raises(collab.RankError, match=f"(?s){words}"):
        ranks.run(with_torch, mistake)
    assert ranks.run(total) == [6] * 4


def wrap(comm, hook):
    import torch
    import torch_programs
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    net = torch.nn.parallel.DistributedDataParallel(torch_programs.model(), bucket_cap_mb=SMALL)
    if hook:
        net.register_comm_hook(None, default_hooks.allreduce_hook)
    torch_programs.net = net
    torch_programs.train(net)


def step(comm, skipping=None):
    import torch_programs

    if comm.rank != skipping:
        return [tensor.tolist() for tensor in torch_programs.train(torch_programs.net, 1)]


@slow
@pytest.mark.parametrize("hook", [False, True])
def test_the_same_ddp_wrapper_goes_on_after_a_rank_has_skipped_a_step(ranks, hook):
    ranks.run(wrap, hook)
    with pytest.raises(collab.RankError, match=r"(?s)rank 2 finished the function.*\.backward\(\)"):
        ranks.run(step, 2)
    first, *others = ranks.run(step)
    assert others == [first] * 3


def shard(comm, hook=None):
    import torch_programs
    from torch.distributed.fsdp import fully_shard

    net = torch_programs.model()
    torch_programs.net = [fully_shard(module) for module in (net[0], net[2], net)][-1]


def step_until_stopped(comm):
    with comm.link("1 B/s", warn=False):
        if comm.rank == 0:
            post("started")
        step(comm)


def press_stop(rank, item):
    time.sleep(0.3)  # the ranks are then in a call
    raise KeyboardInterrupt


@slow
@pytest.mark.parametrize("make", [wrap, shard])
def test_training_goes_on_after_stop_is_pressed(ranks, make, monkeypatch):
    ranks.run(make, False)
    monkeypatch.setattr(ranks, "listeners", [press_stop])
    with pytest.raises(KeyboardInterrupt):
        ranks.run(step_until_stopped)
    assert ranks.run(total) == [6] * 4
    ranks.run(make, False)  # the ranks may have stopped at different places
    first, *others = ranks.run(step)
    assert others == [first] * 3


def powersgd_in_buckets(comm):
    import torch_programs

    return [t.tolist() for t in torch_programs.ddp("powersgd", bucket_cap_mb=SMALL)[0]]


@slow
def test_a_hook_may_make_calls_from_its_callbacks_in_every_bucket(ranks):
    first, *others = ranks.run(powersgd_in_buckets)
    assert others == [first] * 3


def warnings_on(comm, backend, first):
    collab.init_torch(backend)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for what in [first, "link", "log"]:
            if what == "log":
                comm.log.start()
            else:
                with comm.link("1 Gbit/s"):
                    pass
            yield len(caught), {str(each.message)[:48] for each in caught}


@pytest.mark.parametrize("first", ["link", "log"])
def test_gloos_unseen_traffic_is_warned_of_once(ranks, first):
    def warned(comm, backend):
        return list(warnings_on(comm, backend, first))

    assert ranks.run(warned, "collab")[0] == [(0, set())] * 3
    ranks.run(tear_down)
    words = {"torch.distributed runs on gloo, whose traffic co"}
    assert ranks.run(warned, "gloo")[0] == [(1, words)] * 3


def on_gpu(comm):
    import torch
    import torch.distributed as dist

    set_up(comm, "collab")
    x = torch.full((5000,), comm.rank + 1.0, device=comm.device)
    gathered, other = x.new_zeros(2, 5000), torch.zeros_like(x)
    comm.log.start()
    dist.all_gather(list(gathered), x)
    works = [dist.isend(x, 1 - comm.rank, tag=4), dist.irecv(other, 1 - comm.rank, tag=4)]
    for work in works:
        work.wait()
    dist.all_reduce(x, async_op=True).get_future().wait()
    transports = {event.transport for event in comm.log.events}
    tear_down(comm)
    return [float(t.mean()) for t in (x, gathered, other)], transports


@pytest.mark.gpu
def test_tensors_on_a_gpu(gpu_cluster):
    means, transports = gpu_cluster.run(on_gpu)[0]
    assert means == [3, 1.5, 2]
    assert transports in ({"nccl"}, {"mpi (host-staged)"})
