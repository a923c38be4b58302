"""A lesson as a learner leaves it who has done every exercise as its folded solution says.

In a solution, a `python` block is a new cell, and a `diff` block changes one of the lesson's.
"""

import copy
import re

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell

from book.lessons import BookError, cells_of
from book.variables import Variable, use_of

SOLUTION = re.compile(r"\s*<details>\s*<summary>\s*Solution.*?</details>", re.DOTALL)
_BLOCK = re.compile(r"^```(python|diff)\n(.*?)\n```$", re.DOTALL | re.MULTILINE)
_FAILS = "# fails on purpose"


def solved(lesson: NotebookNode) -> NotebookNode:
    """The lesson with all its solutions in place. Cells that they add or change are `solved`."""
    notebook = copy.deepcopy(lesson)
    given, cells = cells_of(notebook, "code"), []
    for cell in notebook.cells:
        cells.append(cell)
        for kind, code in _BLOCK.findall("".join(SOLUTION.findall(cell.source))):
            if kind == "python":
                cells.append(answer := new_code_cell(code))
            else:
                answer = _apply(code, given)
            answer.metadata.solved = True
            if _FAILS in answer.source:
                answer.metadata.tags = ["raises-exception"]
    notebook.cells = cells
    return notebook


def _apply(diff: str, cells: list[NotebookNode]) -> NotebookNode:
    before, after = (
        "".join(f"\n{line[1:]}" for line in diff.splitlines() if not line.startswith(other)) + "\n"
        for other in "+-"
    )
    places = [cell for cell in cells for _ in range(f"\n{cell.source}\n".count(before))]
    if len(places) != 1:
        raise BookError(f"a solution's diff must fit one place, and fits {len(places)}:\n{diff}")
    places[0].source = f"\n{places[0].source}\n".replace(before, after)[1:-1]
    return places[0]


def without_needless_cells(notebook: NotebookNode) -> NotebookNode:
    """Every cell from the first solved one on, and those before it that they may depend on.

    What goes is the notebook's own sweeps and plots, which take most of a lesson's time.
    """
    cells = cells_of(notebook, "code")
    first = next((i for i, cell in enumerate(cells) if "solved" in cell.metadata), len(cells))
    kept: list[NotebookNode] = []
    needed: set[Variable] = set()
    for index, cell in reversed(list(enumerate(cells))):
        use = use_of(cell.source)
        if index >= first or cell.source.startswith("%%px") or needed & (use.sets | use.imports):
            kept.insert(0, cell)
            needed |= use.needs
    return NotebookNode(notebook, cells=kept)
