"""The examples of docs/training.md."""

import contextlib
import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "training.md"


def run_cells(comm, cells, folder):
    names = {"comm": comm}
    with contextlib.chdir(folder):
        for cell in cells:
            exec(cell, names)
    return names["loss"].item(), names["optimizer"].phase


def test_the_examples_run(cluster, tmp_path):
    cells = re.findall(r"```python\n%%px\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert len(cells) == 3
    for loss, phase in cluster.run(run_cells, cells, str(tmp_path)):
        assert loss < 1
        assert phase == "compressed"
