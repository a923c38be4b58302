import copy
import datetime
import json
import math
import pickle
import resource
import signal
from pathlib import Path

import made_up
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from collab.results import Result, load

FORMAT_1 = Path(__file__).parent / "data" / "format_1.json"


def test_values_and_dtypes_survive_in_strict_json(tmp_path):
    table = pd.DataFrame(
        {
            "float": [0.1 + 0.2, math.inf, math.nan],
            "single": np.array([0.1, -math.inf, -0.0], "float32"),
            "big": np.array([0, 2**53 + 1, 2**64 - 1], "uint64"),
            "flag": [True, False, True],
            "text": ["NaN", None, "é $x$"],
            "mixed": pd.Series([None, math.nan, (1, "a")], dtype=object),
            "nullable": pd.array([1, None, 3], "Int32"),
            "category": pd.Categorical(["b", None, "a"], ["b", "a", "c"], ordered=True),
            "when": pd.to_datetime(["2026-01-02 03:04:05", None, "2026-01-02 00:00:00"], utc=True),
            "span": pd.to_timedelta([1, None, 3], unit="ms"),
        }
    )
    meta = {"kind": "mine", "z": {1: (2, None), "$": "nan"}, "a": [-math.inf, np.int8(3)]}
    meta["date"] = datetime.date(2026, 1, 2)
    path = Result(table, meta).save(tmp_path / "new" / "result.json")
    json.loads(path.read_text(), parse_constant=pytest.fail)
    loaded = load(path)
    assert_frame_equal(loaded.table, table, check_exact=True)
    assert loaded.table["mixed"][0] is None
    assert list(loaded.meta.items()) == list(meta.items())


def test_empty_and_indexed_tables(tmp_path):
    table = made_up.bandwidth().table
    assert_frame_equal(load(Result(table[:0]).save(tmp_path / "a")).table, table[:0])
    means = Result(table.groupby("method")[["seconds"]].mean())
    assert load(means.save(tmp_path / "b")).table["method"].tolist() == ["fp32"]


def test_format_1_always_loads():
    result = load(FORMAT_1)
    np.testing.assert_array_equal(
        result.table["loss"], np.array([2.5, math.inf, math.nan], "float32"), strict=True
    )
    assert result.table["remark"].tolist() == [None, "nan", -math.inf]
    assert result.meta["settings"] == {
        "workload": "digits",
        "betas": (0.9, 0.999),
        "clip": math.inf,
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "newer collab"),
        ('"version": 1', '"version": "1"', "damaged"),
        ("collab-result", "other", "not a result saved by collab"),
        ("]}]}", "", "cut short.*line"),
        ("[0, 1, 2]", "[0, 1]", "differ in length"),
        ("[0, 1, 2]", "[0, 1.5, 2]", "'step' of int64 holds 1.5"),
        ('"int64"', '"U999999999"', "unknown dtype"),
        ('"tuple"', '"pickle"', "'pickle' is missing or unknown"),
        ('"kind"', '"notes": 4, "kind"', "notes"),
        ('"columns"', '"rows"', "'columns' is missing"),
        ('{"world_size": 4, "gpu": null}', "4", "environment"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, old, new, message):
    path = tmp_path / "bad.json"
    path.write_text(FORMAT_1.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"bad.json.*{message}"):
        load(path)


@pytest.mark.parametrize("content", [b"", b"[1]", pickle.dumps({}), b"# OSU MPI Latency Test"])
def test_foreign_files(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match="not a result" if content else "empty"):
        load(tmp_path / "file")


def test_a_failed_save_leaves_the_old_file(tmp_path):
    path = made_up.bandwidth().save(tmp_path / "result.json")
    before = path.read_bytes()
    with pytest.raises(TypeError, match=r"meta\['settings'\]\['model'\] holds a function"):
        Result({}, {"settings": {"model": lambda: 0}}).save(path)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"result\.json"):
            made_up.convergence().save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_saving_again_keeps_permissions_and_links(tmp_path):
    path = Result({"a": [1]}).save(tmp_path / "result.json")
    path.chmod(0o600)
    (tmp_path / "latest.json").symlink_to(path)
    Result({"a": [2]}).save(tmp_path / "latest.json")
    assert (load(path).table["a"][0], path.stat().st_mode & 0o777) == (2, 0o600)


def test_save_does_not_pose_as_savefig(tmp_path):
    with pytest.raises(ValueError, match="savefig"):
        made_up.bandwidth().save(tmp_path / "plot.png")


def test_adding_keeps_each_source_apart(tmp_path):
    laptop = made_up.bandwidth()
    cluster = made_up.bandwidth(n=8, device="cuda", gpu="A100")
    cluster.table = cluster.table.drop(columns="link_kept_up")
    total = load(sum([laptop, cluster, laptop.labelled("home"), laptop]).save(tmp_path / "a.json"))
    names = ["Laptop CPU", "A100", "home", "Laptop CPU (2)"]
    assert total.table["source"].unique().tolist() == list(total.meta["sources"]) == names
    assert total.table["link_kept_up"].dtype == bool
    assert list(total.where(world_size=8).meta["sources"]) == ["A100"]
    assert (total + total).table["source"].nunique() == 8
    assert "source" not in laptop.table
    with pytest.raises(ValueError, match="cannot be combined"):
        laptop + made_up.convergence()
    with pytest.raises(ValueError, match=r"no row has method='1-bit'; there are \['fp32'\]"):
        laptop.where(method="1-bit")


def test_results_copy_and_pickle_as_their_kind():
    result = made_up.bandwidth()
    for clone in (copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        assert_frame_equal(clone.fit(), result.fit())


def test_labels_are_text_in_a_notebook():
    html = made_up.bandwidth(["<b>x</b>"], cpu="<script>").labelled("<i>")._repr_html_()
    assert "&lt;b&gt;x" in html and "&lt;script&gt;" in html
    assert "<script>" not in html and "<i>" not in html


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lesson.ipynb", b'{"cells": [], "nbformat": 4}'),
        ("settings.json", b'{"theme": "collab-result"}'),
        ("train.py", b"print({})"),
        ("model.pt", b"PK\x03\x04\xff"),
    ],
)
def test_a_file_of_another_kind_is_not_replaced(tmp_path, name, content):
    path, trace = tmp_path / name, made_up.trace()
    path.write_bytes(content)
    for write in (trace.save, trace.to_perfetto):
        with pytest.raises((ValueError, FileExistsError), match=f"{name} (is a note|exists and)"):
            write(path)
    assert path.read_bytes() == content


def test_a_file_of_the_same_kind_or_an_empty_one_is_replaced(tmp_path):
    trace, saved, viewed = made_up.trace(), tmp_path / "saved", tmp_path / "viewed"
    saved.touch()
    for result in (made_up.bandwidth(), trace):
        assert load(result.save(saved)).meta["kind"] == result.meta["kind"]
        trace.to_perfetto(viewed)
    with pytest.raises(FileExistsError, match="not a Chrome trace"):
        trace.to_perfetto(saved)
    with pytest.raises(FileExistsError, match="not a saved result"):
        trace.save(viewed)
