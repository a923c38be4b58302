import io
import json
from collections import defaultdict
from math import nan

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import PolyCollection
from matplotlib.patches import StepPatch
from matplotlib.quiver import Quiver

from collab.communication.log import Event
from collab.results.trace.collect import from_logs
from collab.results.trace.summary import trimmed_mean

matplotlib.use("agg")
MS = 1e-3
AWKWARD = "_<b>$\\x$ & é"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def event(op, call, start, waited=0.0, moving=1.0, queued=0.0, **more):
    """Times are in milliseconds."""
    seconds = (queued + np.nan_to_num(waited) + moving) * MS
    more = {"label": "", "group": "world", "group_size": 2, "transport": "mpi", **more}
    times = {"start": start * MS, "seconds": seconds, "queued": queued * MS, "waited": waited * MS}
    return Event(op, call=str(call), **times, **more)


def span(label, start, length):
    return Event("span", label, start * MS, length * MS)


def trace_of(*logs, dropped=None, hosts="a"):
    logs = list(zip(logs, dropped or [0] * len(logs), strict=True))
    return from_logs(logs, Event._fields, hosts, {"world_size": len(logs)})


def arriving(*calls, op="allreduce", **more):
    """Each rank's log, from how late each rank is for each call."""
    size = len(calls[0])
    return [
        [
            event(op, k, 100 * k + late[rank], max(late) - late[rank], group_size=size, **more)
            for k, late in enumerate(calls)
        ]
        for rank in range(size)
    ]


def exchange(call, sender, receiver, posted, size=10):
    """The two ends of a message, posted at these times."""
    ends = [("send", receiver, {"bytes_sent": size, "sends": ((receiver, size),)})]
    ends.append(("recv", sender, {}))
    return [
        event(op, call, time, max(posted) - time, bytes=size, peer=peer, **more)
        for (op, peer, more), time in zip(ends, posted, strict=True)
    ]


@pytest.fixture
def busy():
    """Spans that nest and cross, async calls that overlap, and a message each way."""
    (out, there), (back, here) = exchange("a", 0, 1, (20, 22)), exchange("b", 1, 0, (22, 20))
    spans = [span("step", 0, 30), span(AWKWARD, 1, 10), span("thread", 25, 10)]
    more = {"bytes": 64, "bytes_sent": 64, "modelled": True, "link": "1 Gbit/s"}
    logs = [
        [event("allreduce", k, 2 + k, 1, 4, 4 * k, sends=((1 - r, 64),), **more) for k in range(3)]
        for r in (0, 1)
    ]
    return trace_of([*spans, *logs[0], out, here], [*logs[1], there, back], dropped=[0, 7])


@pytest.mark.parametrize(
    ("count", "cut"), [(1, 0), (5, 0), (6, 1), (14, 1), (15, 2), (25, 2), (26, 3)]
)
def test_the_trimmed_mean_cuts_as_deepspeeds_does(count, cut):
    values = np.arange(count)[::-1] ** 2.0
    assert trimmed_mean(values) == np.mean(np.arange(cut, count - cut) ** 2.0)
    assert values[-1] == 0  # call order is kept


@pytest.mark.parametrize(
    ("op", "size", "algbw", "busbw"),
    [
        ("allreduce", 10**6, 1, 1.5),
        ("reduce_scatter", 10**6, 1, 0.75),
        ("broadcast", 10**6, 1, 1),
        ("gossip", 10**6, 1, nan),
        ("barrier", 0, nan, nan),
    ],
)
def test_summary_follows_nccl_tests_and_trims_spikes(op, size, algbw, busbw):
    logs = arriving(*[(0, 0, 0, 0)] * 9, (0, 0, 0, 40), op=op, bytes=size)
    (row,) = trace_of(*logs).summary().to_dict("records")
    assert row == pytest.approx(
        {"op": op, "bytes": size, "group_size": 4, "count": 10, "total_ms": 40, "waited_ms": 30}
        | {"latency_ms": 1, "algbw_gb_s": algbw, "busbw_gb_s": busbw},
        nan_ok=True,
    )


def test_a_call_of_no_duration_has_no_bandwidth():
    summary = trace_of([event("allreduce", 0, 0, moving=0, bytes=8)]).summary()
    assert summary[["algbw_gb_s", "busbw_gb_s"]].isna().all(axis=None)


@pytest.mark.parametrize("column", ["group", "transport", "caller", "link"])
def test_summary_keeps_apart_what_differs(column):
    calls = [event("allreduce", k, k, **{column: name}) for k, name in enumerate("aab")]
    summary = trace_of(calls).summary()
    assert summary[[column, "count"]].to_numpy().tolist() == [["a", 2], ["b", 1]]
    assert column not in trace_of([event("allreduce", 0, 0)]).summary()


def test_summary_shows_sizes_in_full_where_they_would_look_alike():
    calls = [event("allreduce", k, k, bytes=size) for k, size in enumerate([16_280, 16_284, 2**20])]
    shown = repr(trace_of(calls).summary())
    assert all(size in shown for size in ("16,280 B", "16,284 B", "1 MiB"))


def test_summary_by_rank_by_label_and_of_two_runs(busy):
    assert busy.summary("rank").query("op == 'allreduce'")["total_ms"].tolist() == [15, 15]
    spans = busy.summary(by="label").query("op == 'span'").set_index("label")["total_ms"]
    assert spans.to_dict() == pytest.approx({"step": 30, AWKWARD: 10, "thread": 10})
    with pytest.raises(ValueError, match="cannot summarise by 'colour'"):
        busy.summary("colour")
    both = busy.labelled("one") + busy.labelled("two")
    assert both.summary().query("op == 'allreduce'")["count"].tolist() == [3, 3]
    with pytest.raises(ValueError, match=r"where\(source='one'\)"):
        both.stragglers()
    assert both.where(source="two").stragglers().equals(busy.stragglers())


@pytest.mark.parametrize("checked", [True, False])
def test_ranks_that_take_turns_being_late_each_waited(checked):
    logs = arriving((0, 4), (4, 0))  # 5 and 1 ms on one rank, 1 and 5 on the other
    if not checked:
        logs = [[call._replace(waited=nan) for call in log] for log in logs]
    stragglers = trace_of(*logs).stragglers()
    assert stragglers["waited_ms"].tolist() == pytest.approx([4, 4])
    assert stragglers["times_last"].tolist() == [1, 1]
    assert stragglers.finding.startswith("No rank stands out")
    assert "latest" not in stragglers.finding


def test_the_latest_of_ranks_that_all_waver_is_named_without_blame():
    stragglers = trace_of(*arriving((0, 10), (8, 0))).stragglers()
    assert stragglers.attrs["late_ranks"] == []
    assert stragglers.finding.endswith("The latest is rank 1, by 2 ms more than the next.")


@pytest.mark.parametrize(
    ("late", "words"),
    [
        ((0, 0.2, 5, 0.1), "Rank 2 is late: over 3 calls it was 15 ms behind the first"),
        ((0, 5, 0, 5.1), "Ranks 1 and 3 are late"),
        ((0, 0.1, 0.2, 0), "No rank stands out"),
    ],
)
def test_the_late_rank_is_named(late, words):
    assert trace_of(*arriving(late, late, late)).stragglers().finding.startswith(words)


@pytest.mark.parametrize("seed", range(5))
def test_ranks_that_share_cores_hide_no_straggler_and_make_none(seed):
    random = np.random.default_rng(seed)
    # In each call one rank has a core at once, and the others wait for their turn.
    late = np.array([random.permutation([0, 12, 13, 14]) for _ in range(15)], float)
    assert trace_of(*arriving(*late)).stragglers().attrs["late_ranks"] == []
    late[::5, 1] += 200
    stragglers = trace_of(*arriving(*late)).stragglers()
    assert stragglers.attrs["late_ranks"] == [1]
    assert stragglers["times_last"].tolist() == [0, 3, 0, 0]
    assert "times_last counts" in stragglers.notes[0]


@pytest.mark.parametrize(("delay", "named"), [(20, []), (500, [1])])
def test_one_hiccup_is_no_straggler_and_one_long_stall_is(delay, named):
    calls = [(0, delay), *[(0.1, 0), (0, 0.1)] * 5]
    assert trace_of(*arriving(*calls)).stragglers().attrs["late_ranks"] == named


def test_a_rank_that_only_passes_a_delay_on_is_not_blamed():
    first, second = exchange(0, 0, 1, (9, 0)), exchange(1, 1, 2, (10, 0))
    trace = trace_of([first[0]], [first[1], second[0]], [second[1]])
    assert trace.stragglers().attrs["late_ranks"] == [0]


def test_nccl_waits_on_the_gpu_so_the_quickest_rank_is_the_late_one():
    logs = [[event("allreduce", 0, 0, moving=time, transport="nccl")] for time in (9, 1)]
    assert trace_of(*logs).stragglers().attrs["late_ranks"] == [1]


def test_stragglers_match_calls_whatever_each_rank_kept():
    logs = arriving((50, 0, 0), (50, 0, 0), (0, 0, 4), (0, 0, 4), (0, 50, 0))
    stragglers = trace_of(logs[0][2:], logs[1][:-1], logs[2][1:]).stragglers()
    assert stragglers["late_ms"].tolist() == pytest.approx([0, 0, 8])
    assert "Left out, because some rank did not log them: 3 calls." in stragglers.notes
    alone = trace_of(logs[0], [], []).stragglers()
    assert alone["calls"].tolist() == [0, 0, 0]
    assert "start the log on all of them" in alone.finding


def test_clocks_of_other_hosts_are_aligned():
    logs = arriving((0, 1, 6, 2), (3, 0, 7, 0))
    offsets = (1e9, 1e9, 1e9 - 3600, 1e9 + 0.25)
    skewed = [
        [call._replace(start=call.start + offset) for call in log]
        for log, offset in zip(logs, offsets, strict=True)
    ]
    true, aligned = trace_of(*logs), trace_of(*skewed, hosts="aabc")
    starts = [t.table.sort_values(["rank", "start"])["start"].tolist() for t in (true, aligned)]
    assert starts[1] == pytest.approx(starts[0], abs=1e-6)
    assert aligned.stragglers().attrs["late_ranks"] == [2]
    assert "were aligned" in repr(aligned)
    assert "clock of rank 1" in repr(trace_of([span("a", 0, 1)], [span("a", 9, 1)], hosts="ab"))


def test_traffic_says_which_bytes_are_modelled(busy):
    assert busy.traffic().to_numpy().tolist() == [[0, 202], [202, 0]]
    assert busy.traffic().notes[0].startswith("95% of the bytes are modelled")
    assert "modelled" in busy.plot_traffic(footnote=False).get_title()
    counted = busy.where(op="send", rank=1)
    assert counted.traffic().to_numpy().tolist() == [[0, 0], [10, 0]]
    assert "modelled" not in repr(counted.traffic()) + counted.plot_traffic().get_title()


def words_on(ax):
    ax.figure.savefig(io.BytesIO())
    texts = [*ax.texts, *(ax.get_legend().get_texts() if ax.get_legend() else ())]
    return " ".join(" ".join(text.get_text() for text in texts).split())


def test_every_view_says_what_was_dropped_and_emulated(busy, tmp_path):
    tables = [busy, busy.summary(), busy.stragglers(), busy.traffic()]
    views = [*map(repr, tables), *(table._repr_html_() for table in tables)]
    views += [words_on(busy.plot()), words_on(busy.plot_traffic())]
    views.append(busy.to_perfetto(tmp_path / "trace.json").read_text())
    for view in views:
        assert "rank 1 dropped the oldest 7 events" in " ".join(view.split())
        assert "emulated" in view
    for plot in (busy.plot, busy.plot_traffic):
        assert "dropped" in plot(footnote=False).get_title()


def test_the_command_line_draws_a_saved_trace(busy, tmp_path):
    from collab.cli.plot import plot

    plot([busy.save(tmp_path / "trace.json")], [tmp_path / "trace.svg"])
    assert "waiting for a rank" in (tmp_path / "trace.svg").read_text()


def test_labels_stay_text(busy):
    html = busy.summary("label")._repr_html_()
    assert "&lt;b&gt;$\\x$ &amp; é" in html
    assert "mathjax_ignore" in html
    assert AWKWARD.replace("$", r"\$") in words_on(busy.plot())


def test_tables_are_dataframes(busy):
    summary = busy.summary()
    assert "64 B" in repr(summary)
    assert type(summary[summary["bytes"] == 64]) is pd.DataFrame


def test_an_empty_trace_says_how_to_fill_it(tmp_path):
    empty = trace_of([], [])
    for table in (empty.summary(), empty.stragglers(), empty.traffic()):
        assert table.empty
        assert all("comm.log.start()" in text for text in (repr(table), table._repr_html_()))
    assert "comm.log.start()" in repr(empty)
    for view in (empty.plot, empty.plot_traffic, lambda: empty.to_perfetto(tmp_path / "a.json")):
        with pytest.raises(ValueError, match=r"comm\.log\.start\(\)"):
            view()


def test_a_trace_of_spans_alone_has_every_view(tmp_path):
    trace = trace_of([span("a", 0, 1)], [])
    assert trace.summary().finding == "The trace has spans but no calls."
    assert trace.stragglers()["calls"].tolist() == [0, 0]
    assert trace.traffic().to_numpy().sum() == 0
    assert "rank 0" in [label.get_text() for label in trace.plot().get_yticklabels()]
    assert trace.plot_traffic().get_title() == "0 B sent in all"
    assert '"name":"a"' in trace.to_perfetto(tmp_path / "a.json").read_text()


def test_timeline_bars_never_overlap_and_arrows_join_ranks(busy):
    ax = busy.plot()
    groups = [item for item in ax.collections if type(item) is PolyCollection]
    bars = [path.get_extents() for group in groups for path in group.get_paths()]
    assert len(bars) == 3 + 10 + 8  # spans, transfers and waits
    assert not any(a.padded(-1e-9).overlaps(b) for k, a in enumerate(bars) for b in bars[:k])
    (waits,) = [group.get_paths() for group in groups if group.get_hatch()]
    assert sum(path.get_extents().width for path in waits) == pytest.approx(10 * MS)
    (arrows,) = [item for item in ax.collections if isinstance(item, Quiver)]
    assert sorted(zip(arrows.Y.round(), (arrows.Y + arrows.V).round(), strict=True)) == [
        (0, 1),
        (1, 0),
    ]
    assert [*arrows.X, *arrows.U] == pytest.approx([22 * MS] * 2 + [MS] * 2)
    assert "emulated" in ax.get_title()


@pytest.mark.parametrize(
    ("window", "limits"),
    [(None, (0, 35)), ("thread", (25, 35)), ((0.002, "5 ms"), (2, 5)), (("20 ms", None), (20, 35))],
)
def test_timeline_window(busy, window, limits):
    assert busy.plot(window=window).get_xlim() == pytest.approx(np.multiply(limits, MS))


@pytest.mark.parametrize(
    ("window", "words"),
    [
        ("nap", "no span is called 'nap'; there are .*step"),
        ((10, 20), "the trace runs from 0 to 0.035 seconds"),
        ((2, 1), "must start before it stops"),
        (0.5, "a span's name or"),
    ],
)
def test_a_bad_window_is_explained(busy, window, words):
    with pytest.raises(ValueError, match=words):
        busy.plot(window=window)
    assert not plt.get_fignums()


def test_a_pipelines_actions_share_a_key_for_each_kind():
    names = [kind + number for kind in "FB" for number in ("0", "1", "2.1", "3")]
    spans = [span(name, at, 1) for at, name in enumerate(names)]
    assert [text.get_text() for text in trace_of(spans).plot().get_legend().texts] == ["B", "F"]


def test_a_long_trace_is_drawn_as_shares_of_time():
    calls = [event("allreduce", 0, 0, 2), event("allreduce", 0, 2)]
    logs = [
        [call._replace(start=call.start + 4 * MS * k, call=str(k)) for k in range(50_000)]
        for call in calls
    ]
    trace = trace_of(*logs)
    ax = trace.plot()
    steps = [patch.get_data() for patch in ax.patches if isinstance(patch, StepPatch)]
    shares = [np.mean(step.baseline - step.values) / 0.84 for step in steps]
    assert shares == pytest.approx([0.75, 0.75, 0.25, 0.25, 0.25, 0.25], abs=1e-3)
    assert "100,000 events" in ax.get_title()
    assert trace.plot(window=(100, 100.1)).get_title() == "Timeline"


def test_the_export_keeps_the_rules_of_the_format(busy, tmp_path):
    text = busy.to_perfetto(tmp_path / "trace.json").read_text(encoding="utf-8")
    assert "é" in text
    records = defaultdict(list)
    for record in json.loads(text, parse_constant=pytest.fail)["traceEvents"]:
        records[record["ph"]].append(record)
    assert set(records) == {"M", "i", "X", "s", "f"}
    names = {r["pid"]: r["args"]["name"] for r in records["M"] if r["name"] == "process_name"}
    assert sorted(names.values()) == ["rank 0", "rank 1"]

    threads = defaultdict(list)
    for r in records["X"]:
        assert r["ts"] >= 0 and r["dur"] > 0
        threads[r["pid"], r["tid"]].append((r["ts"], r["ts"] + r["dur"], r["name"]))
    assert set(threads) == {(r["pid"], r["tid"]) for r in records["M"] if "tid" in r}
    for slices in threads.values():
        for k, (start, end, _) in enumerate(slices):
            assert all(e <= start or (s <= start and end <= e) for s, e, _ in slices[:k])
    whole = [r for r in records["X"] if r["cat"] != "phase"]
    assert sorted(r["dur"] for r in whole) == pytest.approx(sorted(busy.table["seconds"] * 1e6))

    def within(end):
        slices = threads[end["pid"], end["tid"]]
        return [name for start, stop, name in slices if start < end["ts"] < stop]

    assert len({r["id"] for r in records["s"]}) == 2
    for start, finish in zip(records["s"], records["f"], strict=True):
        assert all(start[key] == finish[key] for key in ("id", "cat", "name"))
        assert start["ts"] < finish["ts"] and start["pid"] != finish["pid"]
        assert finish["bp"] == "e"
        assert (within(start), within(finish)) == (["send", "transfer"], ["recv", "transfer"])
