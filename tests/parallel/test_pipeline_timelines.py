"""A step as planned and as measured, and what a trace says of a pipeline."""

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from torch.nn.functional import mse_loss

import collab
from collab.algorithms import parameter_server_allreduce, ring_allreduce, tree_allreduce
from collab.communication.log import Event
from collab.parallel.pipeline.actions import neighbour
from collab.parallel.pipeline.runner import Pipeline
from collab.parallel.pipeline.schedules import Schedule, schedule
from collab.parallel.pipeline.timed import TimedStage
from collab.results.trace.collect import from_logs

matplotlib.use("agg")
SCHEDULES = [("gpipe", 1), ("1f1b", 1), ("interleaved", 2), ("zero-bubble", 1)]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def trace_of(plan, forward=0.01, *, spans, steps=1, copies=1):
    """The log of an ideal run, with a second between steps. Sends do not block."""
    p, v = len(plan), plan.chunks
    forward = forward if isinstance(forward, list) else [forward] * p
    slots = plan.timeline(forward, [2 * time for time in forward])
    ends = {(slot.rank, slot.action): slot.end for slot in slots}
    logs = [[] for _ in range(p * copies)]
    for step, first in ((s, c * p) for s in range(steps) for c in range(copies)):
        free, offset = [0.0] * p, step * (1 + max(ends.values()))
        for rank, action, start, end in slots:
            if spans:
                logs[first + rank].append(Event("span", str(action), offset + start, end - start))
            if source := neighbour(rank, action, p, v, -1):
                call = f"{step} {first} {source}"
                for op, own, peer, posted in (
                    ("send", source[0], rank, ends[source]),
                    ("recv", rank, source[0], free[rank]),
                ):
                    logs[first + own].append(
                        Event(
                            op, str(source[1]) * (spans and op == "send"), offset + posted,
                            start - posted + 1e-6, waited=start - posted, peer=first + peer,
                            group="pp", group_size=p, call=call, transport="mpi",
                            awaited=max(ends[r, a] for r, a in ends if r == own) - posted
                            if op == "send" else 0.0,
                        )
                    )  # fmt: skip
            free[rank] = end
    return from_logs([(log, 0) for log in logs], Event._fields, "a", {"world_size": len(logs)})


@pytest.mark.parametrize("spans", [True, False], ids=["ours", "another library's"])
@pytest.mark.parametrize(("name", "chunks"), SCHEDULES)
@pytest.mark.parametrize(("p", "m", "steps"), [(2, 2, 1), (2, 8, 3), (4, 4, 3), (4, 8, 1)])
def test_a_balanced_pipeline_has_a_bubble_and_no_late_rank(spans, name, chunks, p, m, steps):
    late = trace_of(schedule(name, p, m, chunks=chunks), spans=spans, steps=steps).stragglers()
    assert late.attrs["late_ranks"] == []
    assert "form a pipeline" in late.finding
    assert "are the bubble" in late.finding


@pytest.mark.parametrize("spans", [True, False], ids=["ours", "another library's"])
@pytest.mark.parametrize("name", ["gpipe", "1f1b"])
@pytest.mark.parametrize("slow", [0, 2, 3])
def test_a_slow_stage_is_named(spans, name, slow):
    forward = [0.02 if rank == slow else 0.01 for rank in range(4)]
    late = trace_of(schedule(name, 4, 8), forward, spans=spans, steps=2).stragglers()
    assert late.attrs["late_ranks"] == [slow]
    assert f"Rank {slow} is a slow stage: it worked for 960 ms, against 480 ms" in late.finding


@pytest.mark.parametrize("algorithm", [ring_allreduce, tree_allreduce, parameter_server_allreduce])
def test_an_allreduce_from_messages_is_no_pipeline(cluster, algorithm):
    def run(comm):
        comm.log.clear()
        comm.log.start()
        for group in (comm, comm.split(comm.rank // 2)) * 3:
            algorithm(group, np.ones(8))
        comm.log.stop()

    cluster.run(run)
    assert not cluster.trace().stragglers().attrs["has_pipeline"]
    cluster.run(lambda comm: comm.log.clear())


def test_pipelines_side_by_side():
    plan = schedule("1f1b", 2, 4)
    trace = trace_of(plan, spans=True, copies=2)
    assert "Ranks 0-3 form 2 pipelines" in trace.caption()
    with pytest.raises(ValueError, match="actions on ranks 0-3: choose those of one pipeline"):
        plan.compare(trace)
    assert plan.compare(trace, ranks=[2, 3]).steps()["duration"].tolist() == pytest.approx(
        [0.15] * 3
    )


@pytest.mark.parametrize(("name", "chunks"), SCHEDULES)
def test_the_formulas_agree_with_the_plan(name, chunks):
    plan = schedule(name, 4, 8, chunks=chunks)
    result = plan.compare(trace_of(plan, spans=True, steps=2))
    steps, ranks = result.steps(), result.summary()
    assert steps.index.tolist() == ["formula", "planned", "measured"]
    assert steps["duration"].tolist() == pytest.approx([plan.duration() / 100] * 3)
    assert steps["bubble"].tolist() == pytest.approx([1 - 24 / plan.duration()] * 3)
    assert ranks["held_formula"].tolist() == ranks["held_planned"].tolist() == plan.held()
    assert ranks["held_measured"].tolist() == plan.held()


def test_a_trace_of_something_else_is_refused():
    plan = schedule("1f1b", 2, 2)
    with pytest.raises(ValueError, match="rank 1 ran F0 F1 B0 B1"):
        plan.compare(trace_of(schedule("gpipe", 2, 2), spans=True))
    with pytest.raises(ValueError, match="no pipeline's actions"):
        plan.compare(trace_of(plan, spans=False))
    with pytest.raises(TypeError, match=r"cluster\.trace"):
        plan.compare(plan)


def test_a_schedule_draws_itself_if_it_is_sound():
    own = Schedule(["F0 B0 F1 B1", "F0 B0 F1 B1"])
    assert "Your own schedule: 2 ranks, 2 micro-batches" in own._repr_svg_()
    assert own.plan().steps().index.tolist() == ["planned"]
    assert Schedule(["F0 B0", "F0"])._repr_svg_() is None


def test_a_real_step_with_stated_waits(cluster, tmp_path):
    def run(comm):
        stage = TimedStage(comm, "4 ms")
        pipeline = Pipeline(stage, comm, schedule="zero-bubble", microbatches=4)
        comm.log.clear()
        comm.log.start()
        pipeline.step(torch.ones(4, 2), torch.zeros(4, 2), mse_loss)
        comm.log.stop()
        return stage.weight.grad.item()

    assert cluster.run(run) == [2] * 4
    trace = cluster.trace()
    cluster.run(lambda comm: comm.log.clear())
    assert "Ranks 0-3 form a pipeline" in trace.caption()
    result = collab.load(schedule("zero-bubble", 4, 4).compare(trace).save(tmp_path / "step.json"))
    measured = result.where(timeline="measured").table.query("rank > 0")
    assert (measured["end"] - measured["start"] >= 0.004).all()  # F, B and W each have their wait
    assert result.summary()["held_measured"].tolist() == [4] * 4
    assert "compute is a stated wait" in result.plot(footnote=False).get_title().replace("\n", " ")
    assert "as measured" in result.caption()
