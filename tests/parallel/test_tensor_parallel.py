"""Tensor-parallel layers against one process: values, every gradient, bytes and refusals."""

import copy
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import collab
from collab.parallel import (
    ColumnParallel,
    ParallelDropout,
    RowParallel,
    SequenceParallel,
    VocabularyParallelEmbedding,
    vocabulary_parallel_cross_entropy,
)
from collab.training import DataParallel, ShardedDataParallel


def assert_same_gradients(split, whole):
    for part, layer in zip(split, whole, strict=True):
        splits = part.splits() if hasattr(part, "splits") else {}
        assert part.state_dict().keys() == layer.state_dict().keys()
        for name, param in part.named_parameters():
            expected = layer.get_parameter(name).grad
            if name in splits:
                dim, comm = splits[name]
                expected = expected.chunk(comm.size, dim)[comm.rank]
            assert_close(param.grad, expected)


def check_a_pair(comm):
    n = comm.size
    for sequence, bias, batch in itertools.product([False, True], [False, True], [(), (3,)]):
        torch.manual_seed(0)
        layers = nn.LayerNorm(5), nn.Linear(5, 3 * n, bias), nn.GELU(), nn.Linear(3 * n, 5, bias)
        whole = nn.Sequential(*layers).to(comm.device, torch.float64)
        x, weights = torch.randn(2, *batch, 7 * n, 5, dtype=torch.float64).to(comm.device)
        y = whole(x.requires_grad_())
        (y * weights).sum().backward()

        def mine(tensor, sequence=sequence):
            return tensor.chunk(n, -2)[comm.rank] if sequence else tensor

        split = nn.Sequential(
            SequenceParallel(whole[0], comm) if sequence else copy.deepcopy(whole[0]),
            ColumnParallel(whole[1], comm, sequence_parallel=sequence),
            whole[2],
            RowParallel(whole[3], comm, sequence_parallel=sequence),
        )
        split = copy.deepcopy(split)
        split.zero_grad()
        own, before = mine(x).detach().requires_grad_(), comm.bytes_sent
        out = split(own)
        (out * mine(weights)).sum().backward()
        assert_close(out, mine(y))
        assert_close(own.grad, mine(x.grad))
        assert_same_gradients(split, whole)
        activations, norm = 2 * x.nbytes, 2 * 5 * 8 * sequence  # both allreduced
        assert comm.bytes_sent - before == pytest.approx(
            (activations + norm) * 2 * (n - 1) / n, abs=2
        )


def check_the_vocabulary(comm):
    n = comm.size
    for sequence, reduction in [(False, "mean"), (True, "sum"), (False, "none")]:
        torch.manual_seed(0)
        whole = nn.Sequential(nn.Embedding(3 * n, 5, padding_idx=-2), nn.Linear(5, 3 * n))
        whole.to(comm.device, torch.float64)[1].weight = whole[0].weight
        whole[1].bias.data += 1000  # exp would overflow
        tokens, targets = torch.randint(3 * n, (2, 7, 2 * n)).to(comm.device)
        targets[0], tokens[1, 0] = -100, 3 * n - 2
        expected = F.cross_entropy(whole(tokens).transpose(1, 2), targets, reduction=reduction)
        expected.sum().backward()

        split = nn.Sequential(
            VocabularyParallelEmbedding(whole[0], comm, sequence_parallel=sequence),
            ColumnParallel(whole[1], comm, sequence_parallel=sequence),
        )
        assert split[0].weight is split[1].weight
        logits, before = split(tokens), comm.bytes_sent
        loss = vocabulary_parallel_cross_entropy(logits, targets, comm, reduction=reduction)
        torch.autograd.grad(loss.sum(), logits, retain_graph=True)
        assert comm.bytes_sent - before == 3 * tokens.numel() * 8 * 2 * (n - 1) // n
        loss.sum().backward()
        assert_close(loss, expected)
        assert_same_gradients(split, whole)


def check_dropout(comm):
    """On pairs of ranks, so that there are other groups to differ from."""
    pair, x = comm.split(comm.rank // 2), torch.ones(4000, device=comm.device, requires_grad=True)
    for sharded, seed in itertools.product([False, True], [0, comm.rank]):
        torch.manual_seed(seed)
        dropout = ParallelDropout(0.25, pair, sharded=sharded)
        y = checkpoint(lambda x, dropout=dropout: dropout(x).square(), x, use_reentrant=False)
        assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)  # the same mask in backward
        assert_close(y.unique().cpu(), torch.tensor([0, 1 / 0.75**2]))
        masks = (comm.allgather(y.detach()) > 0).float()
        assert (masks.mean(1) - 0.75).abs().max() < 0.03
        for a, b in itertools.combinations(range(comm.size), 2):
            agree = (masks[a] == masks[b]).float().mean()
            by_chance = 0.75**2 + 0.25**2
            assert agree == 1 if a // 2 == b // 2 and not sharded else abs(agree - by_chance) < 0.04
        assert not torch.equal(dropout(x) > 0, y > 0)
        assert dropout.eval()(x) is x
    assert not ParallelDropout(1, pair, sharded=False)(x).any()


@pytest.mark.parametrize("n", [1, 3, 4])
@pytest.mark.parametrize("check", [check_a_pair, check_the_vocabulary])
def test_values_gradients_and_bytes(on_ranks, check, n):
    on_ranks(n, check)


def test_dropout_matches_where_replicated_and_differs_where_sharded(cluster):
    cluster.run(check_dropout)


@pytest.mark.gpu
def test_on_gpus(gpu_cluster):
    for check in (check_a_pair, check_the_vocabulary, check_dropout):
        gpu_cluster.run(check)


def test_the_parts_are_parameters_of_their_own(on_ranks):
    def run(comm):
        torch.manual_seed(comm.rank)  # as if the seed had been forgotten
        linear = nn.Linear(6, 4)
        linear.weight.requires_grad = False
        first, second = RowParallel(linear, comm), RowParallel(linear, comm)
        assert first.weight is not second.weight and first.bias is not linear.bias
        assert first.weight.untyped_storage().nbytes() == 4 * 3 * 4
        assert (first.weight.requires_grad, first.bias.requires_grad) == (False, True)
        with torch.autocast("cpu"):
            assert first(torch.ones(3)).dtype == torch.bfloat16
        return first.bias.tolist(), linear.bias.tolist()

    (kept, rank_0s), (also_kept, rank_1s) = on_ranks(2, run)
    assert kept == also_kept == rank_0s != rank_1s


def test_bad_input_is_named(on_ranks):
    def run(comm):
        class Adapted(nn.Linear):
            def forward(self, x):
                return 2 * super().forward(x)

        row = RowParallel(nn.Linear(3, 2), comm, sequence_parallel=True)
        embedding = VocabularyParallelEmbedding(nn.Embedding(6, 2), comm)
        normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
        entropy, logits = vocabulary_parallel_cross_entropy, torch.ones(1, 2)
        for call, words in [
            (lambda: ColumnParallel(nn.Linear(3, 10), comm), "10 output .* 3 ranks: 9 or 12"),
            (lambda: RowParallel(nn.Linear(2, 3), comm), "2 input features .* 3 ranks: 3 would"),
            (lambda: VocabularyParallelEmbedding(nn.Embedding(7, 3), comm), "7 words .* 3 ranks"),
            (lambda: row(torch.ones(3, 4, 1)), "4 tokens .* 3 ranks"),
            (lambda: row(torch.ones(1)), r"\(..., tokens, width\)"),
            (lambda: ColumnParallel(nn.Conv1d(3, 3, 1), comm), "nn.Linear, not Conv1d"),
            (lambda: ColumnParallel(Adapted(3, 3), comm), "nn.Linear, not Adapted"),
            (lambda: ColumnParallel(nn.LazyLinear(3), comm), "no shape yet"),
            (lambda: ColumnParallel(normed, comm), "weight_norm"),
            (lambda: ColumnParallel(nn.Linear(3, 3), comm.mesh(tp=3)), "ommunicator"),
            (lambda: SequenceParallel(nn.BatchNorm1d(3), comm), "BatchNorm1d has buffers"),
            (lambda: VocabularyParallelEmbedding(nn.Embedding(3, 3, max_norm=1), comm), "max_norm"),
            (lambda: embedding(torch.tensor([6])), "0 to 5: index 6"),
            (lambda: embedding(torch.tensor([0.5])), "integers"),
            (lambda: entropy(logits, torch.tensor([-1]), comm), "0 to 5: index -1"),
            (lambda: entropy(logits, torch.tensor([0, 1]), comm), r"shape \(1,\), not \(2,\)"),
            (lambda: ParallelDropout(1.5, comm, sharded=True), "between 0 and 1"),
        ]:
            with pytest.raises((ValueError, TypeError, IndexError), match=words):
                call()

    on_ranks(3, run)


def test_data_parallelism_over_the_ranks_of_a_split_layer_is_refused(on_ranks):
    def run(comm):
        for layer in (
            ColumnParallel(nn.Linear(2, 2), comm),
            RowParallel(nn.Linear(2, 2), comm),
            VocabularyParallelEmbedding(nn.Embedding(2, 2), comm),
        ):
            assert "keeps 1/2 of the weight" in repr(layer)
            for wrap in (DataParallel, partial(ShardedDataParallel, stage=2)):
                with pytest.raises(ValueError, match=r'keep different parts.*mesh\["dp"\]'):
                    wrap(nn.Sequential(layer), comm)

    on_ranks(2, run)


@pytest.mark.slow
def test_against_dtensor_on_the_collab_backend(cluster):
    def run(comm):
        from torch.distributed import tensor as dtensor
        from torch.distributed.tensor import parallel as torchs

        mesh = torch.distributed.init_device_mesh("cpu", (comm.size,))
        for sequence in (False, True):
            torch.manual_seed(0)
            layers = nn.Embedding(12, 5), nn.LayerNorm(5), nn.Linear(5, 28), nn.Linear(28, 5)
            whole = nn.Sequential(*layers, nn.Linear(5, 12)).double()
            tokens, targets = torch.randint(12, (2, 3, 20))
            targets[1, 2:] = -100

            ours = nn.Sequential(
                VocabularyParallelEmbedding(whole[0], comm, sequence_parallel=sequence),
                SequenceParallel(whole[1], comm) if sequence else copy.deepcopy(whole[1]),
                ColumnParallel(whole[2], comm, sequence_parallel=sequence),
                RowParallel(whole[3], comm, sequence_parallel=sequence),
                ColumnParallel(whole[4], comm, sequence_parallel=sequence),
            )
            logits = ours(tokens)
            loss = vocabulary_parallel_cross_entropy(logits, targets, comm)
            loss.backward()

            between = dtensor.Shard(1) if sequence else dtensor.Replicate()
            plan = {
                "0": torchs.RowwiseParallel(
                    input_layouts=dtensor.Replicate(), output_layouts=between
                ),
                "2": torchs.ColwiseParallel(input_layouts=between),
                "3": torchs.RowwiseParallel(output_layouts=between),
                "4": torchs.ColwiseParallel(input_layouts=between, use_local_output=False),
            }
            plan |= {"1": torchs.SequenceParallel()} if sequence else {}
            theirs = torchs.parallelize_module(whole, mesh, plan)
            their_logits = theirs(tokens)
            with torchs.loss_parallel():
                their_loss = F.cross_entropy(their_logits.flatten(0, 1), targets.flatten())
                their_loss.backward()

            assert_close((logits, loss), (their_logits.to_local(), their_loss.full_tensor()))
            for own, param in zip(ours.parameters(), theirs.parameters(), strict=True):
                expected = param, param.grad
                if isinstance(param, dtensor.DTensor):  # its gradient may be a sum yet to be taken
                    expected = [x.redistribute(mesh, param.placements).to_local() for x in expected]
                assert_close([own, own.grad], list(expected))

    cluster.run(lambda comm: collab.init_torch(backend="collab") and None)
    try:
        cluster.run(run)
    finally:
        cluster.run(lambda comm: torch.distributed.destroy_process_group())
