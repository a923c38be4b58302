"""DataParallel and its naive sibling against single-process training on the whole batch."""

import copy
import gc
import threading
import time
import weakref

import pytest
import torch
from data_parallel_support import (
    ROWS,
    Awkward,
    assert_same_gradients,
    awkward_loss,
    backward_with,
    batch,
    check_step,
    gradient,
    layers,
    nothing_is_lost,
    out_of_order,
    plain_loss,
    trains_as_one_process,
    true_mean,
    whole_batch,
    wrap,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from training_support import calls_made, same_on_all_ranks, through_a_file

import collab
from collab import training
from collab.compression import ExactMean, TopK
from collab.training import DataParallel, NaiveDataParallel

both = pytest.mark.parametrize("wrapper", [DataParallel, NaiveDataParallel])


@both
@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_it_trains_as_one_process(on_ranks, wrapper, n):
    on_ranks(n, trains_as_one_process, wrapper)


@pytest.mark.parametrize(
    "options", [{"bucket_bytes": 1}, {"bucket_bytes": "1 GiB"}, {"divide": "before"}], ids=str
)
def test_the_options_do_not_change_the_result(on_ranks, options):
    on_ranks(3, trains_as_one_process, **options)


def test_over_torch_distributed(cluster):
    def run(comm):
        collab.init_torch()
        trains_as_one_process(collab.from_torch())
        return nothing_is_lost(collab.from_torch(), "1bit")

    assert cluster.run(run)[0][1] > 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    "transport", ["nccl", "mpi", pytest.param("torch", marks=pytest.mark.gpu(needs="torch's NCCL"))]
)
def test_on_gpus(gpu_cluster, transport):
    def run(comm):
        if transport == "torch":
            collab.init_torch("nccl")
            comm = collab.from_torch()
        with comm.using("auto" if transport == "torch" else transport):
            trains_as_one_process(comm)
            trains_as_one_process(comm, NaiveDataParallel)
            nothing_is_lost(comm, "1bit")
            sums_sparse_rows(comm)

    gpu_cluster.run(run)


@pytest.mark.gpu(needs="torch's streams")
def test_the_side_stream_waits_for_a_gpu_that_lags(gpu_cluster):
    def run(comm):
        with torch.cuda.stream(torch.cuda.Stream(comm.device)), comm.using("nccl"):
            model, _ = wrap(comm)
            for step in range(3):
                late = backward_with(lambda: torch.cuda._sleep(10**8), model, comm.rank, step)
                torch.testing.assert_close(late, true_mean(model, comm, step), atol=1e-6, rtol=0)

    gpu_cluster.run(run)


def test_buckets_are_per_dtype_and_follow_the_order_of_the_gradients(on_ranks):
    def run(comm):
        model, _ = wrap(comm, Awkward)
        gradient(model, comm.rank, 2, awkward_loss)
        buffers = {id(b.buffer): b.buffer.memory for b in model._averager._buckets if b.buffer}
        return model.buckets, sorted((str(b.dtype), b.nbytes <= 300) for b in buffers.values())

    (buckets, buffers), other = on_ranks(2, run)
    assert (buckets, buffers) == other
    in_order = [name for bucket in buckets for name in bucket]
    assert in_order.index("last.bias") < in_order.index("large.bias")
    assert buckets[-1][-1].startswith("never")
    assert ["large.weight"] in buckets
    assert ["wide.weight"] in buckets
    assert ["wide.bias"] in buckets
    assert not {"again.weight", "frozen.weight", "empty"} & {n for b in buckets for n in b}
    assert buffers == [("torch.float32", True)] * 2


def test_the_calls_and_bytes_of_a_step(cluster):
    def run(comm, wrapper):
        model, _ = wrap(comm, wrapper=wrapper)
        gradient(model, comm.rank, 0)
        before = comm.bytes_sent
        with calls_made(comm) as calls:
            gradient(model, comm.rank, 1)
        return calls, comm.bytes_sent - before

    ring = 2 * 3 * 4 * 72  # and not one byte of bookkeeping
    assert cluster.run(run, DataParallel)[0] == (["allreduce"] * 4 + ["allgatherv"], ring)
    assert cluster.run(run, NaiveDataParallel)[0] == (["allgatherv"] + ["allreduce"] * 8, ring)


@pytest.mark.parametrize(("reducer", "last_call"), [(None, "allreduce"), ("1bit", "allgather")])
def test_buckets_arrive_while_backward_is_still_running(on_ranks, reducer, last_call):
    def run(comm):
        def arrived():
            return sum(event.op == last_call for event in comm.log.events)

        def wait_for_three_buckets():
            deadline = time.monotonic() + 30
            while arrived() < 3 and time.monotonic() < deadline:
                time.sleep(0.005)
            counts.append(arrived())

        model, counts = wrap(comm, reducer=reducer)[0], []
        gradient(model, comm.rank, 0)
        with calls_made(comm):
            backward_with(wait_for_three_buckets, model, comm.rank, 1, before=1)
            spans = {event.label for event in comm.log.events if event.op == "span"}
        return counts, "waiting for buckets" in spans

    assert on_ranks(2, run) == [([3], True)] * 2


def test_a_buffer_is_not_refilled_before_its_bucket_is_through(on_ranks):
    def run(comm):
        backward_is_over = threading.Event()

        class Stuck(ExactMean):
            def __call__(self, x):
                assert backward_is_over.wait(30)
                return super().__call__(x)

        model, _ = wrap(comm, lambda: layers(6), reducer=Stuck)
        mean = backward_with(backward_is_over.set, model, comm.rank, 0, before=1)
        torch.testing.assert_close(mean, true_mean(model, comm, 0), atol=1e-6, rtol=0)

    on_ranks(2, run)


@pytest.mark.parametrize("reducer", [None, "bf16"])
def test_dividing_first_avoids_overflow_and_dividing_last_underflow(cluster, reducer):
    def run(comm):
        means = {}
        for divide in ("before", "after"):
            model = DataParallel(nn.Linear(1, 1), comm, divide=divide, reducer=reducer)
            for x in (2.0**127, 2.0**-149):
                model.zero_grad()
                model(torch.tensor([x])).backward()
                means[divide, x > 1] = model.module.weight.grad.item() == x
        return means

    means = cluster.run(run)[0]
    assert (means["before", True], means["before", False]) == (True, False)
    if reducer is None:
        assert (means["after", True], means["after", False]) == (False, True)


@both
def test_no_sync_accumulates_and_sends_nothing(on_ranks, wrapper):
    def run(comm):
        model, alone = wrap(comm, Awkward, wrapper)
        with model.no_sync(), calls_made(comm) as calls:
            awkward_loss(model, comm.rank, 0).backward()  # the only use of the branch
        awkward_loss(model, comm.rank, 1).backward()
        awkward_loss(model, comm.rank, 4).backward()  # accumulating without no_sync works too
        sum(whole_batch(awkward_loss, alone, comm, step) for step in (0, 1, 4)).backward()
        assert_same_gradients(model, alone)
        return calls

    assert on_ranks(3, run) == [[]] * 3


@both
def test_a_rank_that_uses_no_parameter_still_takes_part(on_ranks, wrapper):
    class Skipping(nn.Linear):
        def forward(self, x, skip):
            return {"y": x if skip else super().forward(x), "skipped": skip}

    def loss(model, rank, step):
        return model(batch(model, rank, step, 8), skip=rank == 1)["y"].mul_(2).square().mean()

    def run(comm):
        check_step(comm, *wrap(comm, lambda: Skipping(8, 8), wrapper), 0, loss)

    on_ranks(2, run)


@both
def test_freezing_thawing_and_converting_in_mid_run(on_ranks, wrapper):
    def run(comm):
        model, alone = wrap(comm, lambda: layers().requires_grad_(False), wrapper)
        for step, (layer, trainable) in enumerate([(2, True), (0, True), (2, False)]):
            for net in (model.module, alone):
                net[layer].requires_grad_(trainable)
            check_step(comm, model, alone, step)
        check_step(comm, model.double(), alone.double(), 3)

    on_ranks(2, run)


def test_channels_last_and_half_precision(on_ranks):
    def images(model, rank, step):
        return model(batch(model, rank, step, 3, 6, 6)).square().mean()

    def convolutions():
        net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 3), nn.Conv2d(2, 2, 1))
        return net.to(memory_format=torch.channels_last)

    def run(comm):
        check_step(comm, *wrap(comm, convolutions, bucket_bytes=400), 0, images)
        model = DataParallel(nn.Linear(1, 1).half(), comm)
        model(torch.tensor([60000.0]).half()).backward()  # the sum is not a float16
        return model.module.weight.grad.item()

    assert on_ranks(2, run) == [60000] * 2


def test_a_gradient_penalty_and_two_forward_passes(on_ranks):
    def loss(model, rank, step):
        x = batch(model, rank, step, 8).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().mean() + plain_loss(model, rank, step + 1)

    def run(comm):
        model, alone = wrap(comm)
        with calls_made(comm) as calls:
            loss(model, comm.rank, 0)
        check_step(comm, model, alone, 0, loss)
        return calls

    assert on_ranks(2, run) == [[]] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(on_ranks, reentrant):
    class Recomputed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=reentrant)

    def run(comm):
        model, alone = wrap(comm, lambda: Recomputed(layers(1), layers(3)))
        check_step(comm, model, alone, 0)
        with calls_made(comm) as calls:
            gradient(model, comm.rank, 1)
        return calls.count("allreduce")

    assert on_ranks(2, run) == [4, 4]


@pytest.mark.slow
def test_under_torch_compile(on_ranks):
    def run(comm):
        model, alone = wrap(comm)
        check_step(comm, torch.compile(model, backend="aot_eager"), alone, 0)
        inside = DataParallel(torch.compile(model.module, backend="aot_eager"), comm)
        check_step(comm, inside, alone, 1)

    on_ranks(2, run)


def test_the_model_may_make_calls_of_its_own_during_backward(on_ranks):
    def run(comm):
        model, calm = (wrap(comm, reducer="1bit")[0] for _ in range(2))
        for step in range(5):
            busy = backward_with(lambda: comm.allreduce(1.0), model, comm.rank, step)
            assert torch.equal(busy, gradient(calm, comm.rank, step))

    on_ranks(3, run)


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.idle, self.tied = (nn.Embedding(1000, 4, sparse=True) for _ in range(3))
        self.head = nn.Linear(4, 1000, bias=False)
        self.head.weight = self.tied.weight

    def forward(self, rows):
        x = self.tied(rows.new_tensor([5]))
        return self.head(x + self.words(rows).sum(0) if len(rows) else x)


def table_loss(model, rank, step):
    rows = [[3, 1, 3], [], [1], [999]][(rank + step) % 4]
    device = next(model.parameters()).device
    return model(torch.tensor(rows, dtype=torch.int64, device=device)).square().mean()


def sums_sparse_rows(comm):
    model, alone = wrap(comm, Tables)
    for step in range(3):
        model.zero_grad()
        alone.zero_grad()
        before = comm.bytes_sent
        table_loss(model, comm.rank, step).backward()
        whole_batch(table_loss, alone, comm, step).backward()
        alone.words.weight.grad = alone.words.weight.grad.coalesce()
        assert_same_gradients(model, alone)
    return comm.bytes_sent - before


def test_sparse_embeddings_send_only_their_rows(cluster):
    tied = 2 * 3 * 1000 * 4  # its gradient is dense
    assert all(tied < sent < tied + 200 for sent in cluster.run(sums_sparse_rows))


@pytest.mark.parametrize(
    ("reducer", "options"),
    [("1bit", {}), ("1bit", {"divide": "before"}), (TopK(0.1), {}), ("randk", {})],
    ids=str,
)
def test_errors_follow_their_parameters_into_new_buckets(cluster, reducer, options):
    worst, norm, seconds = cluster.run(nothing_is_lost, reducer, **options)[0]
    assert worst > 1e-3
    assert norm > 0
    assert seconds > 0


def test_powersgd_sees_the_real_matrices(cluster):
    def run(comm):
        model = DataParallel(nn.Linear(200, 12), comm, reducer="powersgd")
        before = comm.bytes_sent
        model(torch.randn(ROWS, 200)).sum().backward()
        sent = comm.bytes_sent - before
        assert same_on_all_ranks(comm, [param.grad for param in model.parameters()])
        return sent

    assert cluster.run(run) == [2 * 3 * ((200 + 12) * 4 + 12)] * 4


@pytest.mark.parametrize("saved_after", [0, 1, 2])
def test_resuming_is_bit_identical(on_ranks, saved_after):
    def run(comm):
        model, again = (wrap(comm, out_of_order, reducer="1bit")[0] for _ in range(2))
        for step in range(saved_after):
            gradient(model, comm.rank, step)
        saved = through_a_file(model.reducer_state_dict())
        again.load_reducer_state_dict(saved)
        for step in (5, 6):
            assert torch.equal(gradient(again, comm.rank, step), gradient(model, comm.rank, step))
        for other, words in [
            (wrap(comm, lambda: layers(2), reducer="1bit")[0], "from another model"),
            (wrap(comm, reducer="1bit")[0], "from another model"),
            (wrap(comm, out_of_order, reducer="1bit", divide="before")[0], "setting of divide"),
        ]:
            with pytest.raises(ValueError, match=words):
                other.load_reducer_state_dict(saved)

    on_ranks(2, run)


@both
def test_the_one_bit_optimizers_are_refused_in_either_order(on_ranks, wrapper):
    def run(comm):
        for name, schedule in [
            ("OneBitAdam", {"freeze_step": 2}),
            ("OneBitLamb", {"freeze_step": 2}),
            ("ZeroOneAdam", {"var_freeze_step": 2}),
        ]:
            words = f"{name} takes each rank's own .* paired with {wrapper.__name__}"
            model = wrapper(layers(1), comm)
            with pytest.raises(ValueError, match=words):
                getattr(training, name)(model.parameters(), comm, **schedule)
            model.close()
            optimizer = getattr(training, name)(model.parameters(), comm, **schedule)
            with pytest.raises(ValueError, match=words):
                wrapper(model.module, comm)
            del optimizer
            wrapper(model.module, comm)

    on_ranks(2, run)


def test_wrapping_again_takes_over_and_dropping_frees_everything(on_ranks):
    def run(comm):
        gc.collect()
        threads = set(threading.enumerate())
        old, alone = wrap(comm)
        net = old.module
        DataParallel(net, comm, bucket_bytes=600)  # not kept, and yet at work
        with pytest.raises(RuntimeError, match="wrapped again"):
            plain_loss(old, comm.rank, 0)
        with calls_made(comm) as calls:
            check_step(comm, net, alone, 0)
        (thread,) = set(threading.enumerate()) - threads
        weight = weakref.ref(net[0].weight)
        del old, net
        gc.collect()
        thread.join(30)
        return calls.count("allreduce"), weight() is None, thread.is_alive()

    assert on_ranks(2, run) == [(2, True, False)] * 2


def test_bad_arguments_are_named(on_ranks):
    def run(comm):
        net = layers(1)
        for arguments, options, kind, words in [
            ((comm, net), {}, TypeError, "second argument is the communicator"),
            ((net.parameters(), comm), {}, TypeError, "first argument is a torch module"),
            ((nn.LazyLinear(3), comm), {}, ValueError, "weight has no values yet"),
            ((nn.Linear(2, 2, dtype=torch.cfloat), comm), {}, TypeError, "weight is complex"),
            ((net, comm), {"bucket_bytes": 0}, ValueError, "bucket_bytes must be at least"),
            ((net, comm), {"bucket_bytes": "big"}, ValueError, "bucket_bytes: "),
            ((net, comm), {"divide": True}, ValueError, "'before' or 'after'"),
            ((net, comm), {"reducer": "1-bit"}, ValueError, "Did you mean '1bit'"),
            ((net, comm), {"bucket_bytes": 9 + comm.rank}, collab.MismatchError, "buckets of 10"),
            ((layers(1 + comm.rank), comm), {}, collab.MismatchError, "4 tensors"),
        ]:
            with pytest.raises(kind, match=words):
                DataParallel(*arguments, **options)
        with pytest.raises(TypeError, match=r"copy or save its \.module"):
            copy.deepcopy(DataParallel(net, comm))

    on_ranks(2, run)
