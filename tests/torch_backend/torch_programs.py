"""Stock torch.distributed code, which knows nothing of collab. Each returns what it computed."""

import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp


def values(*shape, dtype=torch.float32, salt=0):
    """Small integers, so that the order of a sum does not matter. They differ between ranks."""
    generator = torch.Generator().manual_seed(100 * salt + dist.get_rank())
    return torch.randint(1, 5, shape, generator=generator).to(dtype)


def collectives(async_op):
    rank, n, found = dist.get_rank(), dist.get_world_size(), {}

    def call(name, result, function, *args, **options):
        work = function(*args, **options, async_op=async_op)
        if async_op:
            work.wait()
        found[name] = result

    for op in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        x = values(3, 700, dtype=torch.int64)
        call(op, x, dist.all_reduce, x, getattr(ReduceOp, op))
    for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.uint8, torch.complex64):
        x = values(5, dtype=dtype)
        call(str(dtype), x, dist.all_reduce, x)
    x = values(*[1] * (rank % 2))
    call("a number, with an axis on some ranks", x, dist.all_reduce, x)
    x = values(0)
    call("nothing", x, dist.all_reduce, x)
    x = values(4, 3).T
    call("transposed", x, dist.broadcast, x, n - 1)
    x = values(6)
    call("reduce", x if rank == 1 else None, dist.reduce, x, 1)
    rows = [torch.zeros(2, 3) for _ in range(n)]
    call("all_gather", rows, dist.all_gather, rows, values(2, 3))
    whole = values(2 * n, 600)
    mine = whole[2 * rank : 2 * rank + 2]
    call("all_gather in place", whole, dist.all_gather_into_tensor, whole, mine)
    out = torch.zeros(2, 3)
    call("reduce_scatter_tensor", out, dist.reduce_scatter_tensor, out, values(2 * n, 3))
    out = torch.zeros(3)
    call("reduce_scatter", out, dist.reduce_scatter, out, list(values(n, 3)))
    out, rows = torch.zeros(rank + 1), [values(size + 1) for size in range(n)]
    call("ragged reduce_scatter", out, dist.reduce_scatter, out, rows)
    rows = [torch.zeros(3) for _ in range(n)] if rank == 1 else None
    call("gather", rows, dist.gather, values(3), rows, 1)
    out = torch.zeros(2, 2)
    call("scatter", out, dist.scatter, out, list(values(n, 2, 2)) if rank == 1 else None, 1)
    out = torch.zeros(2 * n, 2)
    call("all_to_all_single", out, dist.all_to_all_single, out, values(2 * n, 2))
    out, sizes = torch.zeros(rank * n, 2), list(range(n))
    call("ragged", out, dist.all_to_all_single, out, values(sum(sizes), 2), [rank] * n, sizes)
    x = (values(5, 2) * (values(5, 1, salt=1) > 2)).to_sparse(1)
    call("sparse", None, dist.all_reduce, x)
    found["sparse"] = x.to_dense()
    call("barrier", None, dist.barrier)
    return found


def objects():
    rank, n = dist.get_rank(), dist.get_world_size()
    everyone, at_root = [None] * n, [None] * n if rank == 0 else None
    dist.all_gather_object(everyone, {"rank": "x" * 1000 * rank})
    dist.gather_object({rank}, at_root)
    told, piece, letter = [rank, ("a", rank)], [None], [rank]
    dist.broadcast_object_list(told, 1)
    dist.scatter_object_list(piece, [[rank] * size for size in range(n)], 1)
    if rank < 2:
        (dist.recv_object_list if rank else dist.send_object_list)(letter, 1 - rank)
    return repr([everyone, at_root, told, piece, letter])


def messages():
    rank, n = dist.get_rank(), dist.get_world_size()
    right, left = (rank + 1) % n, (rank - 1) % n
    sends = [dist.isend(values(4000, salt=tag), right, tag=tag) for tag in (0, 7, 3)]
    tagged = {tag: torch.zeros(2, 2000) for tag in (3, 0, 7)}
    for tag, buffer in tagged.items():
        dist.recv(buffer, left, tag=tag)
    ring = torch.zeros(3)
    batch = [dist.P2POp(dist.isend, values(3), right), dist.P2POp(dist.irecv, ring, left)]
    for work in sends + dist.batch_isend_irecv(batch):
        work.wait()
    from_any = {}
    if rank:
        dist.send(values(2), 0, tag=5)
    for _ in range(n - 1 if rank == 0 else 0):
        buffer = torch.zeros(2)
        from_any[dist.recv(buffer, tag=5)] = buffer
    return tagged, ring, from_any


def groups():
    rank, found = dist.get_rank(), {}
    pairs = [dist.new_group([0, 2]), dist.new_group([1, 3], backend="gloo")]
    dist.all_reduce(found.setdefault("pair", values(3)), group=pairs[rank % 2])
    dist.broadcast(found.setdefault("root", values(3)), 2 + rank % 2, group=pairs[rank % 2])
    if rank:  # rank 0 knows nothing of it
        three = dist.new_group([1, 2, 3], use_local_synchronization=True)
        dist.all_reduce(found.setdefault("three", values(3)), group=three)
        found["rank"] = dist.get_rank(three)
        dist.destroy_process_group(three)
    return found


def model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8), nn.Linear(8, 8))


def train(net, steps=3, salt=None):
    """Returns the gradients too, which an optimizer could hide."""
    for step in range(steps):
        net.zero_grad()
        x = values(4, 8, salt=step) if salt is None else torch.full((4, 8), salt + step / 2)
        net(x / 4).square().mean().backward()
        with torch.no_grad():
            for parameter in net.parameters():
                parameter -= 0.1 * parameter.grad
    whole = [t.detach() for p in net.parameters() for t in (p, p.grad)]
    return [t.full_tensor() if hasattr(t, "full_tensor") else t.clone() for t in whole]


def ddp(hook=None, **options):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    net = nn.Sequential(model(dist.get_rank()), nn.BatchNorm1d(8), nn.Linear(8, 2))
    net = nn.parallel.DistributedDataParallel(net, **options)
    if hook == "fp16":
        net.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if hook == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        net.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return train(net, 4), list(net.buffers())


def fsdp2(*shape):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    net = model()
    for module in (net[0], net[2], net):
        fully_shard(module, mesh=mesh)
    return train(net)


def dtensor():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    net = fully_shard(parallel.parallelize_module(model()[:3], mesh["tp"], plan), mesh=mesh["dp"])
    x = distribute_tensor(values(6, 5), mesh, [Shard(0), Shard(1)])
    moved = x.redistribute(placements=[Shard(1), Replicate()])
    return train(net, salt=mesh["dp"].get_local_rank() + 1.0), moved.to_local(), x.sum().item()


def checkpoint():
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
    from torch.distributed.fsdp import fully_shard

    saved, loaded = fully_shard(model()), fully_shard(model(2))
    whole = {} if dist.get_rank() else model(1).state_dict()
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(saved, whole, options=options)
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        checkpoint.async_save(saved.state_dict(), checkpoint_id=folder[0]).result()
        checkpoint.load(loaded.state_dict(), checkpoint_id=folder[0])
        return [parameter.full_tensor() for parameter in loaded.parameters()]


def pipelining():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, n = dist.get_rank(), dist.get_world_size()
    net, losses = model(rank), []
    schedule = Schedule1F1B(PipelineStage(net, rank, n, torch.device("cpu")), 4, nn.MSELoss())
    for _ in range(2):
        given = {"target": values(8, 8), "losses": losses} if rank == n - 1 else {}
        schedule.step(*([values(8, 8)] if rank == 0 else []), **given)
    return [p.grad for p in net.parameters()], [loss.detach() for loss in losses]
