"""The supervisor as it works on macOS, where it cannot adopt orphans."""

import json
import os
import subprocess
import sys

import psutil
from hosts import eventually

from collab.cluster.local import supervisor

NOT_LINUX = """
import psutil, runpy, subprocess, sys
sys.platform = "darwin"
runpy.run_path(sys.argv[1], run_name="__main__")
"""
# As MPICH's launcher does, it gives a rank a session of its own.
LAUNCHER = """
import os, pathlib, subprocess, sys
sleeper = [sys.executable, "-c", "import time; time.sleep(60)"]
rank = subprocess.Popen(sleeper, start_new_session=True)
pathlib.Path(sys.argv[1]).write_text(str(rank.pid))
os.kill(os.getpid(), 9)
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_ranks_do_not_outlive_a_killed_launcher(tmp_path):
    commands = {"engines": [sys.executable, "-c", LAUNCHER, str(tmp_path / "pid")]}
    plan = {"folder": str(tmp_path / "cluster"), "commands": commands, "owner": os.getpid()}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", NOT_LINUX, supervisor.__file__], **pipes) as run:
        print(json.dumps(plan), file=run.stdin, flush=True)
        assert json.loads(run.stdout.read())["status"] == -9
    eventually(lambda: has_ended(int((tmp_path / "pid").read_text())), seconds=10)
    assert not (tmp_path / "cluster").exists()
