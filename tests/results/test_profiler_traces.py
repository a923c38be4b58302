import gzip
import json
import shutil
import warnings

import pytest
from typer.testing import CliRunner

import collab
from collab.cli import app
from collab.results.logs.profiler import stream

BASE = 1_790_857_026_000_000_000
GROUPS = {"0": ("default_pg", [0, 1, 2, 3]), "1": ("mesh_tp", [0, 1]), "2": ("mesh_tp", [2, 3])}


def event(cat, name, ts, dur, **args):
    return {"ph": "X", "cat": cat, "name": name, "ts": ts, "dur": dur, "args": args}


def record(link, ts, name, count, group="0", out=None, **more):
    """As ProcessGroupNCCL records a call. These traces are made up: no GPU has written them."""
    about = {"External id": link, "Collective name": name, "dtype": "BFloat16"}
    about |= {"In msg nelems": count, "Out msg nelems": out or count, "In split size": "[]"}
    about |= {"Process Group Name": group, "Group size": len(GROUPS[group][1])}
    about |= {"Process Group Ranks": str(GROUPS[group][1])}
    return event("cpu_op", "record_param_comms", ts, 5, **about | more)


def kernel(link, launched, ts, end, name="ncclDevKernel_AllReduce_Sum_bf16_RING_LL(args<4096ul>)"):
    ids = {"External id": link, "correlation": 100 + link}
    launch = event("cuda_driver", "cuLaunchKernelEx", launched, 1, **ids)
    return [launch, event("kernel", name, ts, end - ts, **ids)]


def nccl_trace(rank, at=0):
    """Rank 3 is 2 ms late for the allreduce. Ranks 2 and 3 have a clock that is 3 s ahead."""
    tp, splits = str(1 + rank // 2), {"In split size": "[1, 0, 3, 0]"}
    events = [
        event("user_annotation", "ProfilerStep#7", 0, 900),
        event("user_annotation", "forward", 10, 200),
        *kernel(1, 20, 1000, 1900, "gemm"),
        record(2, 100, "_allgather_base", 512, tp, out=1024, Seq=5),
        *kernel(2, 101, 2000, 2100),
        event("user_annotation", "nccl:all_reduce", 301, 2),
        event("gpu_user_annotation", "forward", 1000, 900),
        record(3, 300, "allreduce", 4000, Seq=9),
        *kernel(3, 302, 5000 if rank == 3 else 3000, 5500),
        record(4, 350, "wait", 0),
        record(5, 400, "send", 50, **{"Dst Rank": (rank + 1) % 4}),
        record(6, 410, "recv", 50, **{"Src Rank": (rank - 1) % 4}),
        *kernel(7, 420, 6000, 6200, "ncclDevKernel_SendRecv(args<4096ul>)"),
        record(8, 500, "all_to_allv", 40, **splits),
        *kernel(8, 501, 7000, 7100, "ncclDevKernel_SendRecv(args<4096ul>)"),
        record(9, 600, "broadcast", 10, tp, Rank=1),
        *kernel(9, 601, 8000, 8100),
    ]
    configs = [
        {"pg_name": name, "pg_desc": desc, "backend_config": "cuda:nccl", "ranks": ranks}
        for name, (desc, ranks) in GROUPS.items()
        if rank in ranks
    ]
    return {
        "schemaVersion": 1,
        "deviceProperties": [{"name": "Example GPU"}],
        "distributedInfo": {"rank": rank, "world_size": 4, "pg_config": configs},
        "host_name": f"node{rank // 2}",
        "baseTimeNanoseconds": BASE + rank * 10**9,
        "traceEvents": [
            e | {"ts": e["ts"] + 1e7 + at - rank * 1e6 + 3e6 * (rank // 2)} for e in events
        ],
    }


def save(folder, change=lambda rank, trace: trace, name="rank{}.json", at=0):
    for rank in range(4):
        trace = change(rank, nccl_trace(rank, at))
        (folder / name.format(rank)).write_text(json.dumps(trace, indent=1))
    return folder


def without(trace, unwanted):
    return trace | {"traceEvents": [e for e in trace["traceEvents"] if not unwanted(e)]}


def read(path, warning=None):
    if warning:
        with pytest.warns(UserWarning, match=warning):
            return collab.read_log(path)
    with warnings.catch_warnings(action="error"):
        return collab.read_log(path)


def test_nccl_calls_are_matched_sized_and_timed_by_their_kernels(tmp_path):
    trace = read(save(tmp_path))
    calls = trace.table.query("op != 'span'")
    mine = calls.query("rank == 2")[["op", "label", "bytes", "group", "group_size", "sends"]]
    assert sorted(mine.to_numpy().tolist()) == [
        ["allgather", "forward", 2048, "mesh_tp", 2, "3:1024"],
        ["allreduce", "ProfilerStep#7", 8000, "world", 4, "3:12000"],
        ["alltoallv", "ProfilerStep#7", 80, "world", 4, "0:20"],
        ["broadcast", "ProfilerStep#7", 20, "mesh_tp", 2, ""],
        ["recv", "ProfilerStep#7", 100, "world", 4, ""],
        ["send", "ProfilerStep#7", 100, "world", 4, "3:100"],
    ]
    assert sorted(calls.groupby("call").size()) == [2] * 8 + [4] * 2
    allreduce = calls.query("op == 'allreduce'").sort_values("rank")
    assert list(allreduce["waited"]) == pytest.approx([2e-3, 2e-3, 2e-3, 0], abs=1e-6)
    assert list(allreduce["start"]) == pytest.approx([2e-3, 2e-3, 2e-3, 4e-3], abs=1e-6)
    assert list(trace.stragglers()["late_ms"]) == pytest.approx([0, 0, 0, 2], abs=1e-3)
    spans = trace.table.query("op == 'span' and label == 'forward'")
    assert list(spans["seconds"]) == pytest.approx([1100e-6] * 4)  # on the GPU, not on the host
    assert collab.load(trace.save(tmp_path / "saved.json")).traffic().loc[3, 2] == 1024 + 60 + 20
    assert len(read(tmp_path).table) == len(trace.table)  # a saved result is no trace


def test_missing_ranks_and_one_file(tmp_path):
    (save(tmp_path) / "rank3.json").unlink()
    table = read(tmp_path, "no trace of rank 3").table
    assert table.query("op == 'allreduce'")["waited"].isna().all()
    assert list(table.query("op == 'allgather'").sort_values("rank")["waited"].isna()) == [0, 0, 1]
    assert set(read(tmp_path / "rank2.json", "no trace of ranks 0").table["rank"]) == {2}


def test_several_traces_of_a_rank_follow_one_another(tmp_path):
    save(save(tmp_path), name="later{}.json", at=5e6)
    allreduces = read(tmp_path).table.query("op == 'allreduce'").groupby("call")["start"]
    assert list(allreduces.size()) == [4, 4]
    assert list(allreduces.min()) == pytest.approx([0.002, 5.002], abs=1e-5)
    (tmp_path / "copy.json.gz").write_bytes(gzip.compress((tmp_path / "rank1.json").read_bytes()))
    assert len(read(tmp_path, "repeats").table.query("op == 'allreduce'")) == 8
    save(tmp_path, name="other{}.json", at=100)
    with pytest.raises(ValueError, match="different runs"):
        collab.read_log(tmp_path)


def test_calls_that_cannot_be_the_same_are_not_matched(tmp_path):
    save(tmp_path, lambda rank, trace: nccl_trace(rank, 1e5 * (rank == 1)) | {"host_name": "a"})
    table = read(tmp_path, "no counterpart").table.query("op == 'allreduce'")
    assert table["call"].nunique() == 4 and table["waited"].isna().all()


@pytest.mark.parametrize(
    ("left_out", "warning", "ops"),
    [
        ("kernel", "ProfilerActivity.CUDA", {"span"}),
        ("cpu_op", "guessed from their name", {"span", "allreduce", "sendrecv"}),
    ],
)
def test_a_trace_without_kernels_or_records_says_so(tmp_path, left_out, warning, ops):
    save(tmp_path, lambda rank, trace: without(trace, lambda e: e["cat"] == left_out))
    assert set(read(tmp_path, warning).table["op"]) == ops


def test_ranks_written_as_floats(tmp_path):
    clean = read(save(tmp_path)).table
    save(
        tmp_path, lambda rank, trace: json.loads(json.dumps(trace).replace("2, 3]}", "2.0, 3.0]}"))
    )
    assert read(tmp_path).table.equals(clean)


def test_a_long_list_of_ranks_is_completed(tmp_path):
    ranks = f"[{', '.join(map(str, range(1, 58, 2)))}, ..., 127]"
    more = {"Process Group Ranks": ranks, "Group size": 64}
    events = [record(1, 0, "allreduce", 64, "1", **more), *kernel(1, 1, 5, 9)]
    trace = {"distributedInfo": {"rank": 125, "world_size": 128}, "traceEvents": events}
    (tmp_path / "a.json").write_text(json.dumps(trace))
    assert list(read(tmp_path, "127 of the ranks").table["sends"]) == ["127:252"]


@pytest.mark.parametrize("packed", [bytes, gzip.compress])
def test_a_file_cut_anywhere_gives_what_it_has_or_a_reason(tmp_path, packed):
    file = save(tmp_path) / "rank0.json"
    content, counts = packed(file.read_bytes()), []
    for length in range(0, len(content), len(content) // 12):
        file.write_bytes(content[:length])
        table = read(tmp_path, "cut short|no trace of rank 0").table
        counts.append(len(table.query("rank == 0")))
    assert counts == sorted(counts) and counts[0] == 0 and counts[-1] >= 6


@pytest.mark.parametrize("chunk", [7, 100, 1001])
def test_chunks_may_end_anywhere(tmp_path, monkeypatch, chunk):
    trace = nccl_trace(1) | {"traceName": "é" * 500}
    (file := tmp_path / "a.json").write_text(json.dumps(trace, ensure_ascii=False), "utf-8-sig")
    monkeypatch.setattr(stream, "_CHUNK", chunk)
    entries = list(stream.entries(file))
    events = [value for key, value in entries if key == "traceEvents"]
    assert dict(entries) | {"traceEvents": events} == trace


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda r, t: t | {"distributedInfo": {}}, "does not say its rank"),
        (lambda r, t: t | {"distributedInfo": {"rank": r, "world_size": 4 + r}}, "different runs"),
        (lambda r, t: t | {"distributedInfo": {"rank": r, "world_size": 2}}, "cannot have"),
        (lambda r, t: t | {"traceEvents": [3]}, "not as torch.profiler writes"),
        (lambda r, t: t | {"traceEvents": []}, "no events"),
        (lambda r, t: {}, "holds no trace"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(tmp_path, change, words):
    with pytest.raises(ValueError, match=words):
        collab.read_log(save(tmp_path, change, "{}.json"))


def test_the_shell_draws_the_ranks_files_as_one_run(tmp_path):
    files, out = sorted(save(tmp_path).iterdir()), tmp_path / "out.svg"
    arguments = ["plot", *map(str, files), "-o", str(out), "--window", "1ms..6ms"]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    assert all(words in out.read_text() for words in ("rank 3", "allreduce", "torch.profiler"))


PROFILED = """
import time, torch, torch.distributed as dist, collab
from torch.profiler import profile, record_function, schedule, tensorboard_trace_handler
collab.init_torch(backend="gloo")
rank, x = dist.get_rank(), torch.ones(6, dtype=torch.float64)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(9, 10))
with profile(
    record_shapes=True,
    schedule=schedule(wait=0, warmup=2, active=2, repeat=2),
    on_trace_ready=tensorboard_trace_handler("FOLDER/ddp", use_gzip=True),
) as profiler:
    for step in range(8):
        loss = model(torch.ones(9)).sum()
        time.sleep(0.15 * rank * (step % 4 > 1))
        with record_function("backward"):
            loss.backward()
        profiler.step()
for shapes in (True, False):
    with profile(record_shapes=shapes) as profiler:
        dist.broadcast(x, 1)
        dist.reduce(x, 1)
        dist.all_gather([x.clone(), x.clone()], x)
        dist.all_to_all_single(x.clone(), x)
        dist.scatter(x, [x.clone(), x.clone()] if rank == 0 else None, 0)
        dist.gather(x, [x.clone(), x.clone()] if rank == 0 else None, 0)
        dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
        dist.barrier()
    profiler.export_chrome_trace(f"FOLDER/{shapes}/{rank}.json")
"""


@pytest.mark.slow
def test_real_traces_of_gloo(mpiexec, tmp_path):
    for name in ("True", "False"):
        (tmp_path / name).mkdir()
    done = mpiexec(2, PROFILED.replace("FOLDER", str(tmp_path)))
    assert done.returncode == 0, done.stderr

    trace = read(tmp_path / "ddp")
    calls = trace.table.query("op == 'allreduce'")
    assert list(calls.groupby("call").size()) == [2] * 4
    assert set(calls["label"]) == {"backward"} and set(calls["bytes"]) == {400}
    assert trace.traffic().to_numpy().tolist() == [[0, 1600], [1600, 0]]
    assert trace.stragglers().attrs["late_ranks"] == [1]
    first = sorted((tmp_path / "ddp").iterdir())[0]
    shutil.move(first, tmp_path)
    calls = read(tmp_path / "ddp", "Some stretches").table.query("op == 'allreduce'")
    assert list(calls.groupby("call").size()) == [1, 1, 2, 2]

    table = read(tmp_path / "True").table
    assert set(table.groupby("call").size()) == {2}
    assert table.sort_values("rank").groupby("op")["bytes_sent"].agg(list).to_dict() == {
        "broadcast": [0, 48],
        "reduce": [48, 0],
        "allgather": [48, 48],
        "alltoall": [24, 24],
        "scatter": [48, 0],
        "gather": [0, 48],
        "send": [48],
        "recv": [0],
        "barrier": [0, 0],
    }
    assert len(read(tmp_path / "False", "record_shapes=True").table) == 16
