import matplotlib.pyplot as plt
import pytest

import collab
from collab.compression import ExactMean, TopK
from collab.experiments import buckets
from collab.results import Result

PARAMETERS = 4810


def test_each_size_and_method_gets_a_row(cluster, tmp_path):
    methods = {"exact": "fp32", "top": TopK(0.1)}
    result = buckets(
        cluster, "digits", sizes=["1 MiB", 1], methods=methods, link="20 Mbit/s", steps=1
    )
    table = result.table
    points = table[["method", "bucket_bytes", "buckets"]].to_numpy().tolist()
    assert points == [[method, *size] for method in methods for size in ([1, 4], [2**20, 1])]
    assert list(table["wire_bytes"][:2]) == [6 * PARAMETERS] * 2
    assert (table["wire_bytes"][2:] < 3 * PARAMETERS).all()
    on_the_link = 0.9 * table["wire_bytes"] * 8 / 20e6
    for column in ("seconds", "communication_seconds", "naive_seconds"):
        assert (table[column] >= on_the_link).all()
    assert collab.load(result.save(tmp_path / "b.json")).best().equals(result.best())


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_reducer_that_sends_only_now_and_then_is_pointed_out(cluster):
    class EveryTenth(ExactMean):
        calls = 0

        def __call__(self, x):
            self.calls += 1
            return x if self.calls % 10 else super().__call__(x)

    methods = {"fp32": "fp32", "1bit": "1bit", "rare": EveryTenth}
    with pytest.raises(UserWarning, match="With rare the ranks' gradients differ"):
        buckets(cluster, "digits", sizes=["1 MiB"], methods=methods, link=None, steps=1)


def test_the_default_sizes_suit_the_model(cluster):
    table = buckets(cluster, "digits", link=None, steps=1).table
    assert list(table["buckets"]) == [2, 1]
    assert list(table["bucket_bytes"]) == [2**14, 2**15]
    assert list(table["link"]) == [""] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": "1 MiB"}, "must be a list"),
        ({"sizes": ["1 KiB", 1024]}, "twice"),
        ({"sizes": [0]}, "at least 1"),
        ({"methods": ["1bit-adam"]}, "is an optimizer"),
        ({"methods": {"mine": lambda params, comm: None}}, "is an optimizer"),
        ({"workload": "digit"}, "Did you mean 'digits'"),
        ({"link": "fast"}, "fast"),
        ({"steps": 0}, "steps must be"),
    ],
)
def test_bad_arguments_are_refused(cluster, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        buckets(cluster, **options)


def known_times(link="1 Gbit/s"):
    rows = [
        {"method": "fp32", "link": link, "bucket_bytes": 2**22 // count, "buckets": count}
        | {"seconds": seconds, "backward_seconds": 0.1, "communication_seconds": sending}
        for count, seconds, sending in [(1, 0.2, 0.1), (4, 0.13, 0.12), (64, 0.31, 0.3)]
    ]
    return Result(rows, {"kind": "buckets"})


def test_the_best_size_and_the_hidden_share():
    assert list(known_times().summary()["hidden"]) == pytest.approx([0, 0.75, 0.3])
    assert known_times().best()["bucket_bytes"].to_dict() == {"fp32": 2**20}
    assert "1 MiB: 130 ms, against 310 ms" in known_times().caption()
    two_links = known_times() + known_times("")
    assert list(two_links.best().index) == ["fp32, 1 Gbit/s", "fp32, no emulated link"]
    assert len((known_times() + known_times()).best()) == 2


def test_the_plot_has_both_curves_and_says_that_the_link_is_emulated():
    ax = known_times().plot()
    overlapped, apart = ax.get_lines()[:2]
    assert list(overlapped.get_ydata()) == pytest.approx([310, 130, 200])
    assert list(apart.get_ydata()) == pytest.approx([400, 220, 200])
    assert overlapped.get_label() == "fp32: best at 1 MiB"
    assert "emulated link of 1 Gbit/s" in " ".join(ax.get_title().split())
    plt.close(ax.figure)
