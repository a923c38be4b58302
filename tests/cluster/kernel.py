"""A real Jupyter kernel, driven as a notebook drives it."""

import ast
import json
import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from jupyter_client import KernelManager


@dataclass
class Cell:
    outputs: list = field(default_factory=list)  # as a saved notebook would have them
    error: str = ""
    traffic: int = 0  # the bytes of all that the kernel sent for it

    @property
    def text(self):
        return "".join(output["text"] for output in self.outputs)


class Kernel:
    def __init__(self, folder, prefix=(), **environment):
        """`prefix` is a command that runs the kernel elsewhere, where only files reach it."""
        self.manager = KernelManager(connection_file=str(folder / "kernel.json"))
        if prefix:
            self.manager.transport, self.manager.ip = "ipc", str(folder / "kernel")
        self.manager.kernel_spec.argv[:1] = [*prefix, sys.executable]
        self.manager.start_kernel(cwd=str(folder), env={**os.environ, **environment})
        self.client = self.manager.blocking_client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        self.process = psutil.Process(self.manager.provisioner.pid)

    def value(self, code):
        """Run a cell that must succeed, and return the literal that it ends with."""
        cell = self.run(code)
        assert not cell.error, cell.error
        return ast.literal_eval(cell.outputs[-1]["text"]) if cell.outputs else None

    def run(self, code, interrupt_on=None, then=None):
        """Run a cell; once the text `interrupt_on` has been shown, press stop or call `then`.

        Several texts are as many presses.
        """
        cues = [interrupt_on] if isinstance(interrupt_on, str) else list(interrupt_on or ())
        cell, displays, request = Cell(), {}, self.client.execute(code, stop_on_error=False)
        while True:
            message = self.client.get_iopub_msg(timeout=100)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            cell.traffic += len(json.dumps(content))
            if kind == "status" and content["execution_state"] == "idle":
                return cell
            if kind == "error":
                cell.error = "\n".join(content["traceback"])
            elif kind == "stream":
                cell.outputs.append({"text": content["text"]})
            elif kind in ("display_data", "execute_result", "update_display_data"):
                data = content["data"]
                output = {"text": data["text/plain"] + "\n" if data else "", **data}
                identity = content.get("transient", {}).get("display_id")
                if kind == "update_display_data":
                    displays[identity].clear()
                    displays[identity].update(output)
                else:
                    displays[identity] = output
                    cell.outputs.append(output)
            if cues and cues[0] in cell.text:
                del cues[0]
                (then or self.manager.interrupt_kernel)()

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


class Footprint:
    """The processes under a kernel now, and the files that they use."""

    def __init__(self, kernel):
        self.processes = kernel.process.children(recursive=True)
        assert self.processes, "there is no cluster, so nothing could be left of it"
        self.files = set()
        for process in self.processes:
            for word in process.cmdline():
                if word.startswith("--profile-dir="):
                    self.files.add(word.partition("=")[2])
            maps = process.memory_maps() if sys.platform == "linux" else ()
            self.files |= {each.path for each in maps if each.path.startswith("/dev/shm/")}

    def left(self):
        """What remains after a generous wait."""
        deadline = time.monotonic() + 30
        while (remains := self._remains()) and time.monotonic() < deadline:
            time.sleep(0.05)
        return remains

    def _remains(self):
        return [*filter(_alive, self.processes), *(f for f in self.files if Path(f).exists())]


def _alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
