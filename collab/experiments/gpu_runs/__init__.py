"""Results from machines with GPUs, for those who have none. Each says where it came from."""

from __future__ import annotations

from pathlib import Path

import collab
from collab.arguments import require_name

FOLDER = Path(__file__).parent


def saved_gpu_run(name: str) -> collab.Result:
    """A result that ships with collab: "roofline", "transports" or "nccl-tests".

    Its plot names the hardware, and the program that was measured, which need not be collab.
    """
    require_name("saved GPU run", str(name), sorted(path.stem for path in FOLDER.glob("*.json")))
    return collab.load(FOLDER / f"{name}.json")
