"""`collab run`, and the trace of a job under real torchrun."""

import json
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

import collab

RUN = [sys.executable, "-m", "collab.cli", "run", "--device", "cpu"]
START = """\
import os, sys, time
from pathlib import Path
import torch
import torch.distributed as dist
Path(__file__).with_name(f"{os.getpid()}.pid").touch()
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "train.py").write_text(START + textwrap.dedent(text))
        return str(tmp_path / "train.py")

    yield write
    assert not still_running(tmp_path)


def still_running(folder):
    pids = [int(path.stem) for path in folder.glob("*.pid")]
    alive = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    return [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]


def test_a_script_for_nccl_runs_unchanged_with_its_own_options(script, run_job, tmp_path):
    (tmp_path / "beside.py").write_text("SIZE = 250")
    path = script("""
        import json, beside
        dist.init_process_group("nccl")
        dist.all_reduce(x := torch.ones(beside.SIZE), group=dist.new_group(backend="gloo"))
        dist.destroy_process_group()
        names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR".split()
        found = [__name__, sys.argv[1:], int(x[0]), *(os.environ[name] for name in names)]
        os.chdir(Path(__file__).parent / "elsewhere")
        Path(os.environ["RANK"]).write_text(json.dumps(found))
        print("100% \\u2588", file=sys.stderr)
        sys.exit(0)
    """)
    (tmp_path / "elsewhere").mkdir()
    own = ["-n", "7", "--link", "x y", "--help", "--", "$HOME"]
    options = ["-n", "2", "--link", "10 Mbit/s", "--trace", "run.json"]
    job = run_job([*RUN, *options, path, *own], cwd=tmp_path)
    assert job.returncode == 0, job.stderr
    found = json.loads((tmp_path / "elsewhere" / "1").read_text())
    assert found == ["__main__", own, 2, "1", "1", "2", "2", "127.0.0.1"]
    assert job.stderr.count("100% \u2588") == 2  # as in a progress bar
    assert "Summary of 1 call" in job.stdout
    table = collab.load(tmp_path / "run.json").table
    rows = table[["op", "bytes", "link", "sends"]].drop_duplicates(["op", "bytes", "link"])
    assert (len(table), rows.values.tolist()[0][:3]) == (2, ["allreduce", 1000, "10 Mbit/s"])


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("1 / 0", 1, "ZeroDivisionError: division by zero"),
        pytest.param("sys.exit(3)", 3, "SystemExit: 3", marks=pytest.mark.slow),
        pytest.param("os._exit(0)", 1, "rank 1 died: it exited", marks=pytest.mark.slow),
    ],
)
def test_a_failing_rank_ends_all_with_one_message(script, run_job, fault, status, words):
    path = script(f"""
        dist.init_process_group("gloo")
        if dist.get_rank() == 1:
            {fault}
        dist.all_reduce(torch.ones(1))
    """)
    job = run_job([*RUN, "-n", "2", path])
    assert (job.returncode, job.stderr.count(words)) == (status, 1), job.stderr
    assert job.stderr.count("collab: ") == 1, job.stderr


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_is_left_though_the_ranks_are_busy(script, tmp_path, ending):
    path = script("""
        import subprocess
        child = subprocess.Popen(["sleep", "100"])
        Path(__file__).with_name(f"{child.pid}.pid").touch()
        time.sleep(100)
    """)
    with subprocess.Popen([*RUN, "-n", "2", path], stderr=subprocess.DEVNULL) as job:
        while len(list(tmp_path.glob("*.pid"))) < 4 and job.poll() is None:
            time.sleep(0.05)
        job.send_signal(ending)
    assert job.returncode == {signal.SIGINT: 130, signal.SIGKILL: -9}[ending]
    psutil.wait_procs(still_running(tmp_path), 5 if ending == signal.SIGKILL else 0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.py"], "there is no script missing.py"),
        (["--link", "fast", "train.py"], "'fast'"),
        (["--trace", "train.py", "train.py"], "train.py exists and is not"),
        (["--device", "tpu", "train.py"], "'tpu'"),
    ],
)
def test_bad_options_are_refused_before_the_script_runs(script, tmp_path, words, message):
    from typer.testing import CliRunner

    from collab.cli import app

    script("")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        result = CliRunner().invoke(app, ["run", *words])
    assert message in str(result.exception)
    assert not list(tmp_path.glob("*.pid"))


@pytest.mark.slow
def test_hugging_faces_trainer_runs_unchanged(script, run_job, tmp_path):
    path = script("""
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        config = GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
        rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(8) + i) for i in range(24)]
        arguments = TrainingArguments("out", max_steps=3, use_cpu=True, report_to=[])
        trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows)
        trainer.train()
        trainer.evaluate(rows)
        weights = torch.nn.utils.parameters_to_vector(trainer.model.parameters())
        Path(os.environ["RANK"]).write_text(str(weights.tolist()))
    """)
    job = run_job([*RUN, "-n", "2", "--trace", "run.json", path], cwd=tmp_path, timeout=110)
    assert job.returncode == 0, job.stderr
    weights = (tmp_path / "0").read_text()
    assert weights == (tmp_path / "1").read_text()
    table = collab.load(tmp_path / "run.json").table.query("rank == 0 and op == 'allreduce'")
    assert list(table["bytes"]).count(4 * len(json.loads(weights))) == 3


@pytest.mark.slow
def test_one_call_saves_the_trace_under_torchrun(script, run_job, tmp_path, only_loopback):
    path = script("""
        import collab
        dist.init_process_group("gloo")
        comm = collab.from_torch()
        comm.log.start()
        comm.allreduce(torch.ones(5))
        got = [torch.zeros(1), torch.zeros(1)]
        calls = [comm.send(torch.tensor([t]), 1 - comm.rank, tag=int(t), async_op=True)
                 for t in (1.0, 2.0)]
        for tag in (2, 1):
            comm.recv(got[tag - 1], 1 - comm.rank, tag=tag)
        assert [call.wait() for call in calls] and torch.cat(got).tolist() == [1, 2]
        comm.save_trace("run.json")
        comm.close()
        dist.destroy_process_group()
    """)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    job = run_job([*only_loopback, *launcher, "--master-addr", "127.0.0.1", path], cwd=tmp_path)
    assert job.returncode == 0, job.stderr
    assert collab.load(tmp_path / "run.json").traffic().values.tolist() == [[0, 28], [28, 0]]
