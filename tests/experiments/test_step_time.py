import time

import numpy as np
import pytest

import collab
from collab.compression import ExactMean
from collab.experiments import step_time

PARAMETERS = 4810


class Dawdler(ExactMean):
    """Keeps no clock of its own."""

    codec_seconds = property()

    def __call__(self, x):
        time.sleep(0.03)
        return super().__call__(x)


def test_a_step_is_split_on_each_link(cluster, tmp_path):
    methods = {"fp32": "fp32", "1bit": "1bit", "1bit-adam": "1bit-adam", "slow": Dawdler}
    result = step_time(cluster, "digits", methods=methods, links=["1 Tbit/s", "4 Mbit/s"], steps=2)
    table = result.table
    assert list(table["link"][:2]) == ["4 Mbit/s", "1 Tbit/s"]
    parts = table[["compute_seconds", "codec_seconds", "wire_seconds"]]
    np.testing.assert_allclose(parts.sum(axis=1), table["seconds"])

    slow = table[table["link"] == "4 Mbit/s"].set_index("method")
    assert list(slow["wire_bytes"]) == [6 * PARAMETERS, 930, 930, 6 * PARAMETERS]
    assert (slow["wire_seconds"] >= 0.9 * slow["wire_bytes"] * 8 / 4e6).all()
    assert list(slow["codec_seconds"] > 0) == [False, True, True, True]
    assert slow["codec_seconds"]["slow"] >= 0.03
    assert result.break_even()["slow"] == 0 < result.break_even()["1bit"]
    assert collab.load(result.save(tmp_path / "t.json")).break_even().equals(result.break_even())
    assert cluster.run(lambda comm: bool(comm.log.ops)) == [False] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"links": "1 Gbit/s"}, "must be a list"),
        ({"links": ["1 Gbit/s", "1000 Mbit/s"]}, "twice"),
        ({"methods": ["fp8"]}, "no method 'fp8'"),
        ({"steps": 0}, "steps must be"),
    ],
)
def test_bad_arguments_are_refused(cluster, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        step_time(cluster, **options)


def known_times():
    costs = {"fp32": (0, 25e6), "1bit": (0.02, 0), "free": (0, 1e6), "useless": (0.01, 25e6)}
    table = [
        {"method": method, "link_gbit_s": speed, "compute_seconds": 0.01, "codec_seconds": codec}
        | {"wire_seconds": max(sent * 8e-9 / speed, 0.015), "wire_bytes": sent}
        | {"link_kept_up": speed < 100}
        for method, (codec, sent) in costs.items()
        for speed in (1, 10, 100)
    ]
    return collab.Result(table, {"kind": "step_time"})


def test_the_break_even_is_bytes_saved_over_codec_time():
    assert known_times().break_even().to_dict() == pytest.approx(
        {"1bit": 10, "free": np.inf, "useless": 0}
    )
    with pytest.raises(ValueError, match="twice on one link"):
        (known_times() + known_times()).break_even()


def test_the_plot_marks_the_break_even_and_what_is_modelled():
    from matplotlib.figure import Figure

    ax = known_times().plot(Figure().add_subplot())
    assert [line.get_xdata()[0] for line in ax.get_lines()] == pytest.approx([10])
    assert [text.get_text() for text in ax.get_legend().get_texts()][:4] == [
        "fp32",
        "1bit: pays below 10 Gbit/s",
        "free: pays on any link",
        "useless: saves no bytes",
    ]
    baseline = [(bar.get_gid(), bar.get_y(), bar.get_height()) for bar in ax.patches[3:6]]
    assert baseline == [
        ("wire", 10, pytest.approx(200)),
        ("wire", 10, pytest.approx(20)),
        ("wire, modelled", 10, pytest.approx(2)),
    ]
    assert "Hollow" in ax.texts[-1].get_text()


@pytest.mark.gpu
def test_a_step_is_split_on_a_gpu(gpu_cluster):
    table = step_time(gpu_cluster, links=["1 Gbit/s"], steps=2).table.set_index("method")
    assert table["wire_seconds"]["fp32"] >= 0.9 * table["wire_bytes"]["fp32"] * 8e-9
    assert table["codec_seconds"]["1bit"] > 0
