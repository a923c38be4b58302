"""A GPT-2 from transformers, built from a config, from its loader to the table of a paper."""

import importlib.util

import numpy as np
import pytest
from markdown_it import MarkdownIt

import collab
from collab.experiments import Workload, convergence, step_time

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers"),
]


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 32, "n_positions": 12, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def counting(count, seed):
    """Sequences of unequal lengths, in which each token is one more than the last."""
    starts, lengths = np.random.default_rng(seed).integers((1, 3), (20, 13), (count, 2)).T
    return [list(range(at, at + length)) for at, length in zip(starts, lengths, strict=True)]


def padded(sequences):
    import torch
    from transformers import BatchEncoding

    tokens = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), batch_first=True)
    labels = tokens.masked_fill(tokens == 0, -100)
    return BatchEncoding({"input_ids": tokens, "attention_mask": tokens != 0, "labels": labels})


def loader():
    from torch.utils.data import DataLoader

    return DataLoader(counting(61, 0), batch_size=4, shuffle=True, collate_fn=padded)


def cosine(optimizer):
    from transformers import get_cosine_schedule_with_warmup

    return get_cosine_schedule_with_warmup(optimizer, 3, 40)


def untrained(comm, validation):
    """The loss of all validation rows as one batch, and the parameters, the tied ones once."""
    import torch

    torch.manual_seed(0)
    model = gpt2().eval()
    assert model.lm_head.weight is model.transformer.wte.weight
    return model(**padded(validation)).loss.item(), model.num_parameters()


@pytest.mark.filterwarnings("error::UserWarning")
def test_gpt2_from_its_loader_to_the_paper(tmp_path):
    cluster = collab.start(2, "cpu", replace=True)  # each rank spends seconds on the import
    workload = Workload(
        gpt2,
        loader,
        held_out=counting(13, 1),
        collate=padded,
        batch_size=4,
        accumulate=2,
        optimizer="adamw",
        lr=0.01,
        weight_decay=0.1,
        schedule=cosine,
        clip=1.0,
        steps=20,
        name="GPT-2",
    )
    methods = ["fp32", "1bit-adam", "powersgd", "diloco", "demo"]
    options = {"seeds": [0, 1], "every": 10, "warmup": 8, "local_steps": 5}
    result = convergence(cluster, workload, methods=methods, **options)
    result = collab.load(result.save(tmp_path / "gpt2.json"))

    loss, parameters = cluster.run(untrained, workload.held_out)[0]
    first = result.table.query("step == 0 and seed == 0")
    np.testing.assert_allclose(first["held_out_loss"], loss, rtol=1e-5)
    assert "ignores the rank" in repr(result)

    end = result.summary(3.0, y="held_out_loss")
    assert list(end["reached"]) == [2] * 5 and (end["loss_min"] < end["loss_max"]).all()
    assert end["total_bytes_sent"]["fp32"] == 20 * 4 * parameters
    assert end["bytes_to_target"]["fp32"] == end["steps_to_target"]["fp32"] * 4 * parameters
    assert (end["total_bytes_sent"][1:] < end["total_bytes_sent"]["fp32"]).all()

    table = result.export(tmp_path / "table.tex", target=3.0, y="held_out_loss").read_text()
    assert "Validation loss" in table and table.count(r"\\") == 6
    assert MarkdownIt("js-default").render(result.to_markdown()).count("<tr>") == 6
    figure = result.export(tmp_path / "figure.svg", "paper", y="held_out_loss", ylabel="Nats")
    assert "<!-- Nats -->" in figure.read_text()

    times = step_time(cluster, workload, methods=["fp32", "diloco"], links=["1 Gbit/s"], steps=1)
    assert list(times.table["wire_bytes"]) == pytest.approx([4 * parameters, parameters / 5], 0.01)
