import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from typer import Typer
from typer.testing import CliRunner

import collab
from collab.cli.plan import plan
from collab.results.layouts import AXES, PARTS
from collab.simulation import GPU, Machine, ModelSizes, layouts, published_runs
from collab.simulation.layout import Layout, activation_bytes, state_bytes
from collab.simulation.models import MODELS
from collab.simulation.planning import MEAN_ERRORS
from collab.simulation.published import RUNS, fit_constants
from collab.simulation.step import Step

H100 = Machine.named("dgx-h100")
GPT3 = MODELS["gpt3-175b"]
LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
    "vocab_size": 128256,
}


def parts_of(model, layout, batch, machine=H100, network=None):
    return Step(model, layout, batch, machine.gpu, 8, network or machine.seconds).seconds()


def command(*arguments):
    app = Typer()
    app.command()(plan)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def ranked():
    return layouts("llama3-8b", H100, gpus=32)


@pytest.fixture(scope="module")
def runs():
    return published_runs()


def test_published_runs_are_met_as_well_as_every_output_says(runs):
    assert runs["error"].abs().mean() <= 0.1
    found = runs["error"].abs().groupby(runs["gpu"]).mean().to_dict()
    assert found == pytest.approx(MEAN_ERRORS, abs=0.0051)


def test_the_manual_gives_every_runs_error(runs):
    page = (Path(__file__).parents[2] / "docs/prediction.md").read_text("utf-8")
    for run in runs.itertuples():
        row = re.search(rf"^\| {run.run} \| {run.gpus:,} {run.gpu} \|.*?(.)(\d+)% \|", page, re.M)
        assert (1 if row[1] == "+" else -1) * int(row[2]) == pytest.approx(100 * run.error, abs=0.6)


def test_a_run_has_no_say_in_its_own_prediction(runs, monkeypatch):
    first, *rest = RUNS["H100"]
    monkeypatch.setattr(
        "collab.simulation.published.RUNS", {"H100": [replace(first, seconds=99), *rest]}
    )
    before = runs.query("gpu == 'H100'")["predicted_seconds"].tolist()
    after = published_runs()["predicted_seconds"].tolist()
    assert after[0] == before[0]
    assert after[1] > 1.1 * before[1]


@pytest.mark.parametrize("name", RUNS)
def test_a_gpus_three_constants_are_those_that_its_runs_give(name):
    constants = fit_constants(RUNS[name])
    assert len(constants) == 3
    assert {key: getattr(GPU.named(name), key) for key in constants} == pytest.approx(
        constants, abs=0.006
    )


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("gpt2", 0.124),
        ("gpt3-175b", 174.6),
        ("Llama-3-8B", 8.03),
        ("llama3-70b", 70.55),
        ("llama3-405b", 405.85),
    ],
)
def test_known_models_have_their_parameters(name, billions):
    assert ModelSizes.of(name).parameters == pytest.approx(billions * 1e9, 0.005)


def test_memory_follows_the_papers():
    # ZeRO, figure 1, less the layers that are whole while they run.
    psi, layer = GPT3.parameters, GPT3.layer_parameters
    held = [state_bytes(GPT3, Layout(data=64, zero=stage)) for stage in range(4)]
    formulas = [16 * psi, (4 + 12 / 64) * psi, (2 + 14 / 64) * psi + 2 * layer, psi / 4 + 6 * layer]
    assert held == pytest.approx(formulas)
    # Korthikanti and others, table 2. The first stage of 1F1B holds as much as all the layers.
    s, h, a, t = 2048, 12288, 96, 8
    plain = Layout(tensor=t, pipeline=8, sequence_parallel=False, fused_attention=False)
    sharded = replace(plain, sequence_parallel=True)
    assert activation_bytes(GPT3, plain, 64) == 96 * s * h * (10 + 24 / t + 5 * a * s / (h * t))
    assert activation_bytes(GPT3, sharded, 64) == 96 * s * h * (34 + 5 * a * s / h) / t
    selective = replace(sharded, recompute="selective")
    assert activation_bytes(GPT3, selective, 64) == s * h * (96 * 34 + 5 * a * s / h) / t


@pytest.mark.parametrize(("chunks", "share"), [(1, 3 / 8), (2, 3 / 16)])
def test_the_bubble_is_that_of_the_schedule(chunks, share):
    parts = parts_of(
        replace(GPT3, vocabulary=1), Layout(pipeline=4, chunks=chunks), 8, network=lambda *_: 0
    )
    assert parts["bubble"] / parts["compute"] == pytest.approx(share, 0.1)


def test_on_a_slow_network_each_axis_takes_the_time_of_its_bytes():
    slow = Machine.from_link("1 MB/s", "h100")
    weights, activation = 2 * GPT3.parameters / 1e6, 2 * 2048 * 12288 / 1e6
    for stage, times in ((0, 2), (1, 2), (2, 4 + 1), (3, 4 * 3)):  # four micro-batches
        parts = parts_of(GPT3, Layout(data=4, zero=stage), 16, slow)
        assert parts["data"] == pytest.approx(times * weights * 3 / 4, 1e-3)
    for name, share in (("1bit", 1 / 16), ("diloco", 2 / 500)):
        parts = parts_of(GPT3, Layout(data=4, compression=name), 16, slow)
        assert parts["data"] == pytest.approx(share * 2 * weights * 3 / 4, 1e-3)
    assert parts_of(GPT3, Layout(tensor=4), 1, slow)["tensor"] == pytest.approx(
        96 * 8 * activation * 3 / 4
    )
    # Keys and values go round twice, and their gradients, in float32, once and a step further.
    ring = 96 * (3 + 3 + 2 * 4) * 2 * activation / 4
    assert parts_of(GPT3, Layout(context=4), 1, slow)["context"] == pytest.approx(ring, 1e-3)


def test_a_group_that_straddles_two_nodes_is_priced_as_one():
    alone, straddling = (parts_of(GPT3, Layout(data=d, tensor=3), d)["tensor"] for d in (2, 8))
    assert straddling > 2 * alone


def test_layouts_are_ranked_and_add_up(ranked):
    table = ranked.table
    fitting = table[table["fits"]]
    assert 0 < len(fitting) < len(table)
    assert fitting.index.tolist() == list(range(len(fitting)))
    assert fitting["seconds"].is_monotonic_increasing
    assert (table[list(AXES)].prod(axis=1) == 32).all()
    assert not table.duplicated([*AXES, "zero", "recompute"]).any()
    assert (table["fits"] == (table["memory_bytes"] <= 80e9)).all()
    assert (table["fits"] == (table["bound"] != "memory")).all()
    parts = table[[f"{part}_seconds" for part in PARTS]]
    assert (parts >= 0).all(axis=None)
    assert parts.sum(axis=1).tolist() == pytest.approx(table["seconds"].tolist())
    flops = 6 * 7.505e9 + 6 * 32 * 4096 * 8192
    mfu = table["tokens_per_second"] * flops / (32 * 989e12)
    assert table["mfu"].tolist() == pytest.approx(mfu.tolist(), 1e-3)


def test_the_best_of_each_value_is_the_first_in_the_ranking(ranked):
    best = ranked.best("tensor").table
    assert best["tensor"].tolist() == [1, 2, 4, 8]
    assert best["seconds"].tolist() == [
        ranked.where(tensor=t).table["seconds"][0] for t in (1, 2, 4, 8)
    ]


def test_tensor_parallel_across_nodes_is_what_bounds_a_step():
    best = layouts(GPT3, H100, gpus=256, tensor=[4, 32], pipeline=1, context=1, zero=3).best(
        "tensor"
    )
    assert best.table["bound"].tolist()[1] == "tensor" != best.table["bound"].tolist()[0]


def test_compression_pays_on_a_slow_network_only():
    def seconds(network):
        machine = H100.replace(network=network)
        result = layouts(
            "gpt2-xl", machine, gpus=64, pipeline=1, compression=["none", "1bit", "diloco"]
        )
        assert "No published run checks compression" in repr(result)
        return result.best("compression").table.set_index("compression")["seconds"]

    slow, fast = seconds("1 Gbit/s"), seconds("3200 Gbit/s")
    assert slow["diloco"] < slow["1bit"] < slow["none"] / 2
    assert fast.min() > 0.98 * fast["none"]


def test_every_output_is_marked_as_a_prediction(ranked, tmp_path):
    loaded = collab.load(ranked.save(tmp_path / "r.json"))
    for text in (repr(loaded), loaded._repr_html_(), loaded.caption(), loaded.to_markdown()):
        assert "Predicted" in text
        assert "missed by 7% on average" in text
    assert f"of {ranked.meta['settings']['model']} on" in loaded.to_latex()
    other = layouts(replace(MODELS["gpt2"], name="<b>$x$"), "dgx-b200", gpus=1)
    assert "No published run checks this GPU" in repr(other)
    assert "<b>$x$" not in other._repr_html_()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("llama3-405b", {"gpus": 8}, r"does not fit on 8 H100s.* needs 8\d\d GB"),
        ("llama3-80b", {}, "Did you mean"),
        ("gpt2", {"gpus": 0}, "gpus"),
        ("gpt2", {"gpus": 10**9}, "1,000,000"),
        ("gpt2", {"gpus": 97, "batch": 8}, "no four sizes multiply to 97"),
        ("gpt2", {"tensor": 8}, r"tensor=8 is not one of \[1, 2, 4\]"),
        ("gpt2", {"data": 2, "tensor": 2, "pipeline": 1, "context": 1}, "no four sizes"),
        ("gpt2", {"sequence": 0}, "sequence"),
        ("gpt2", {"batch": -1}, "batch"),
        ("gpt2", {"zero": 4}, "zero"),
        ("gpt2", {"recompute": True}, "recompute"),
        ("gpt2", {"compression": "1bit", "zero": 3}, "compression needs zero=0"),
        ({"layers": 2, "heads": 2}, {}, "lack width"),
        (
            {"layers": 60, "width": 5040, "heads": 5040, "sequence": 5040 * 2**14},
            {"gpus": 720_720},
            "narrow the search",
        ),
        ({"layers": 2, "width": 10, "heads": 3}, {}, "does not split"),
        ({"layers": 10**6, "width": 8, "heads": 2}, {}, "layers"),
        ({"layers": 2, "width": 8, "heads": 2, "ffn": 4}, {}, "no size 'ffn'"),
        (LLAMA | {"num_local_experts": 8}, {}, "experts"),
        (LLAMA | {"is_encoder_decoder": True}, {}, "encoder"),
        (LLAMA | {"intermediate_size": None}, {}, "no intermediate_size"),
        (LLAMA | {"hidden_size": None}, {}, "no hidden_size"),
        (LLAMA | {"hidden_size": "4096"}, {}, "hidden_size must be a whole number"),
        (LLAMA | {"num_key_value_heads": 5}, {}, "cannot share"),
    ],
)
def test_the_impossible_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        layouts(model, H100, **{"gpus": 8} | options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_read_from_a_dict_a_file_or_its_folder(encoding, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA), encoding)
    for model in (LLAMA, tmp_path / "config.json", str(tmp_path)):
        assert ModelSizes.of(model) == replace(MODELS["llama3-8b"], name="llama")


@pytest.mark.parametrize(
    ("change", "warning"),
    [({"model_type": "novel"}, "'novel' is not known"), ({"sliding_window": 64}, "full attention")],
)
def test_a_guess_about_a_config_is_announced(change, warning):
    with pytest.warns(UserWarning, match=warning):
        assert ModelSizes.of(LLAMA | change).parameters == MODELS["llama3-8b"].parameters


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:its sliding window")
def test_each_family_has_the_parameters_that_transformers_builds(tmp_path):
    import torch
    import transformers

    from collab.simulation.models import _FAMILIES

    wrong = {}
    for family in " ".join(_FAMILIES.values()).split():
        config = transformers.AutoConfig.for_model(family, num_hidden_layers=2)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        matrices = sum(
            param.numel()
            for name, param in model.named_parameters()
            if param.ndim == 2 and not re.search("wpe|positions", name)
        )
        config.save_pretrained(tmp_path)
        counts = {ModelSizes.of(given).parameters for given in (config, model, tmp_path)}
        if counts != {matrices}:
            wrong[family] = (counts, matrices)
    assert wrong == {}


def test_plan_prints_the_layouts_and_saves_them(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    machine = Machine.from_link("10 Gbit/s").save(tmp_path / "machine.json")
    options = ["-m", machine, "--gpus", 16, "--tensor", "2,4", "--zero", 1, "--top", 3]
    printed = command(tmp_path, *options, "--gpu", "a100", "-o", tmp_path / "r.json")
    expected = layouts(
        LLAMA, Machine.load(machine).replace(gpu="a100"), gpus=16, tensor=[2, 4], zero=1
    )
    assert printed == expected.text(3) + "\n"
    assert collab.load(tmp_path / "r.json").table.equals(expected.table)
    with pytest.raises(ValueError, match="pass --gpu"):
        command("gpt2", *options)
    with pytest.raises(ValueError, match="--tensor takes whole numbers"):
        command("gpt2", "-n", 8, "--tensor", "two")
    with pytest.raises(FileExistsError):
        command("gpt2", "-n", 2, "-o", tmp_path / "config.json")


def test_a_sum_of_rankings_shows_the_first_of_each(ranked):
    both = ranked.labelled("one") + ranked.labelled("other")
    assert both.summary(top=2)["source"].tolist() == ["one", "one", "other", "other"]


def test_on_paper_each_part_of_a_step_has_a_hatch_of_its_own(ranked, tmp_path):
    pictures = [ranked.export(tmp_path / "r.svg", s).read_text() for s in ("notebook", "paper")]
    drawn = sum(ranked.table[f"{part}_seconds"].head(10).any() for part in PARTS[1:])
    assert [svg.count("<pattern") for svg in pictures] == [0, drawn]
