"""Times are in seconds, and a link of 1 B/s moves an allreduce between two ranks in its bytes."""

import threading
from math import nan

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest

import collab
from collab.communication.log import Event
from collab.costs import Link
from collab.results.trace.collect import from_logs
from collab.results.trace.playing import Compute, Start, Transfer, Wait, play
from collab.simulation import Machine

matplotlib.use("agg")
SLOW, RECORDED, FAST = Link(0.1), Link(1), Link(1e12)


def call(number, start, seconds, size, op="allreduce", **more):
    more = {"group": "world", "group_size": 2, "link": "1 B/s", **more}
    return Event(op, "", start, seconds, bytes=size, call=str(number), **more)


def trace_of(*logs, **environment):
    about = {"world_size": len(logs), **environment}
    return from_logs([(log, 0) for log in logs], Event._fields, "a", about)


def on_both(*events, **environment):
    return trace_of(events, events, **environment)


def step(seconds):
    return Event("span", "step", 0, seconds)


def seconds_on(trace, *links):
    return pytest.approx([trace.replay(link).seconds for link in links])


def test_a_blocking_call_is_exposed_and_a_late_rank_is_waited_for():
    early = [step(6), call(0, 1, 4, 2, waited=2)]
    late = [step(6), Event("span", "forward", 0, 3), call(0, 3, 2, 2)]
    trace = trace_of(early, late)
    assert seconds_on(trace, RECORDED, SLOW, FAST, "0.1 B/s, 1 s") == [6, 24, 4, 26]
    table = trace.replay(SLOW, speedup=2).table.set_index(["op", "label", "rank"]).sort_index()
    assert table.loc["allreduce"][["start", "waited", "seconds"]].to_numpy().tolist() == [
        [0.5, 1, 21],
        [1.5, 0, 20],
    ]
    assert table.loc["span"]["seconds"].tolist() == pytest.approx([1.5, 22, 22], abs=1e-9)


def test_an_async_call_is_hidden_until_it_outlasts_the_work_before_its_wait():
    trace = on_both(step(10), call(0, 1, 2, 2, awaited=7))
    assert seconds_on(trace, FAST, Link(2 / 7), SLOW) == [10, 10, 23]
    assert seconds_on(trace.replay(SLOW), RECORDED) == [10]


def test_buckets_start_when_they_were_handed_over_and_not_when_the_link_was_free():
    # Handed over at 1 and 2, each takes 0.5 to encode, and the backward pass ends at 3.
    buckets = call(0, 1.5, 4, 4, issued=-0.5, awaited=1.5), call(1, 6, 4, 4, issued=-4, awaited=-3)
    assert seconds_on(on_both(step(11), *buckets), RECORDED, SLOW, FAST) == [11, 83, 4]


def test_calls_on_two_groups_share_a_ranks_port():
    calls = call(0, 0, 1, 1, group="a", awaited=0.5), call(1, 0, 2, 1, group="b", awaited=0.5)
    assert seconds_on(on_both(*calls), SLOW) == [20]


def message(number, sender, receiver, sent, received, **more):
    out = call(number, *sent, 1, "send", peer=receiver, sends=((receiver, 1),), **more)
    return out, call(number, *received, 1, "recv", peer=sender, **more)


def test_a_pipelines_delay_travels_there_and_back():
    out, there = message(0, 0, 1, (2, 1), (0, 3))
    back, here = message(1, 1, 0, (7, 1), (3, 5))
    assert seconds_on(trace_of([step(10), out, here], [there, back]), RECORDED, SLOW) == [10, 28]


def test_messages_that_overtook_each_other_still_do():
    first, late = message(0, 0, 1, (0, 3), (2, 1))
    second, early = message(1, 0, 1, (0.5, 1), (0, 1.5))
    sender = [first._replace(awaited=1), second._replace(awaited=0.5)]
    assert seconds_on(trace_of(sender, [early, late]), SLOW) == [21]


def test_a_ragged_call_takes_as_long_as_its_busiest_rank():
    sends = [((2, 3),), ((2, 4),), ()]
    logs = [[call(0, 0, 1, 7, "alltoallv", group_size=3, sends=each)] for each in sends]
    assert seconds_on(trace_of(*logs), RECORDED) == [7]


def test_groups_share_their_nodes_port_and_a_machine_prices_each_by_its_ranks():
    logs = [[call(r % 2, 0, 1, 2**20, sends=((r ^ 2, 2**20),), mesh_axis="dp")] for r in range(4)]
    trace, two_nodes = trace_of(*logs), Link(2**20, within_node=FAST, ranks_per_node=2)
    assert seconds_on(trace, Link(2**20), two_nodes) == [1, 2]
    machine = Machine.named("dgx-h100").replace(gpus_per_node=2)
    assert seconds_on(trace, machine) == [machine.seconds("allreduce", 2**20, [0, 2])]
    assert machine.accuracy.rstrip(".") in repr(trace.replay(machine))
    assert repr(trace.replay("dgx-h100")) == repr(trace.replay(Machine.named("dgx-h100")))


def test_on_a_gpu_the_time_that_a_call_was_queued_for_is_compute():
    trace = on_both(step(9), call(0, 0.1, 3.9, 1, queued=2.9), call(1, 0.2, 7.8, 1, queued=6.8))
    trace.meta["environment"]["device"] = "cuda"
    assert seconds_on(trace, RECORDED, SLOW) == [9, 27]


def test_what_was_not_recorded_is_assumed_and_said():
    trace = on_both(step(5), call(0, 1, 1, 1, awaited=nan), call(1, 3, 1, 1, issued=nan))
    assert seconds_on(trace, RECORDED, SLOW) == [5, 23]
    for words in ("No wait is on record for 1 call", "Other threads made 1 call"):
        assert words in repr(trace.replay(SLOW))


def test_every_view_says_that_it_is_a_prediction(tmp_path):
    made = on_both(step(3), call(0, 1, 1, 1)).replay("ethernet-1g")
    predicted = collab.load(made.save(tmp_path / "replay.json"))
    title = " ".join(predicted.plot(footnote=False).get_title().split())
    plt.close("all")
    for words in (title, repr(predicted), predicted.summary().finding):
        assert "predicted for a link of 1 Gbit/s" in words
        assert "emulated" not in words.splitlines()[0]
    assert "came within" in predicted.caption()


def test_a_trace_of_the_last_release_loads_and_says_why_it_cannot_be_replayed(tmp_path):
    old = on_both(step(3), call(0, 1, 1, 1))
    old.table = old.table.drop(columns=["mesh_axis", "issued", "awaited"])
    loaded = collab.load(old.save(tmp_path / "old.json"))
    assert loaded.summary()["count"].tolist() == [1]
    with pytest.raises(ValueError, match="an earlier collab saved it"):
        loaded.replay(SLOW)


def test_refusals_name_the_cause():
    trace = on_both(step(3), call(0, 1, 1, 1))
    for attempt, words in [
        (lambda: trace.where(rank=0).replay(SLOW), "some rank is missing from 1 call"),
        (lambda: trace.where(op="span").replay(SLOW), "no calls"),
        (lambda: (trace + trace).replay(SLOW), "choose one"),
        (lambda: trace.replay("h100"), "one of dgx-a100, dgx-h100"),
        (lambda: trace.replay(1e9), "a link such as"),
        (lambda: trace.replay(SLOW, speedup=0), "speedup must be"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            attempt()


def test_programs_that_wait_for_each_other_are_refused():
    programs = {
        rank: [Compute(1), Start(a), Wait(a), Start(b), Wait(b)]
        for rank, (a, b) in enumerate(["xy", "yx"])
    }
    with pytest.raises(ValueError, match="wait for each other for ever, in the calls 'x', 'y'"):
        play(programs, dict.fromkeys("xy", Transfer(1)))


def test_the_log_records_when_a_rank_waited_and_what_it_handed_over(cluster):
    def work(comm):
        import torch

        from collab.training import DataParallel

        layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
        model = DataParallel(layers, comm, bucket_bytes=300)
        comm.log.clear()
        comm.log.start(["allreduce", "span"])
        handle = comm.allreduce(np.ones(1), async_op=True)
        comm.allreduce(np.ones(2))
        with comm.log.span("wait"):
            handle.wait()
        thread = threading.Thread(target=comm.allreduce, args=[np.ones(3)])
        thread.start()
        thread.join()
        model(torch.ones(8)).sum().backward()
        comm.log.stop()

    cluster.run(work)
    trace = cluster.trace()
    cluster.run(lambda comm: comm.log.clear())
    for _, events in trace.table.groupby("rank"):
        calls, spans = events[events["op"] != "span"], events[events["op"] == "span"]
        asynchronous, blocking, threaded, *buckets = calls.itertuples()
        wait, for_buckets = spans.itertuples()
        assert (asynchronous.issued, blocking.issued, blocking.awaited) == (0, 0, 0)
        assert np.isnan(threaded.issued)
        assert [bucket.issued < 0 for bucket in buckets] == [True] * 3
        for each, span in [(asynchronous, wait), *((bucket, for_buckets) for bucket in buckets)]:
            assert -1e-6 < each.start + each.awaited - span.start < span.seconds + 1e-6
    moving = 1.5 * trace.table["bytes"].sum() / 4
    assert trace.replay(RECORDED, speedup=1e9).seconds == pytest.approx(moving)
