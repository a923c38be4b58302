"""Run ruff on the code that notebooks send to the engines, which ruff itself skips.

ruff is shown each notebook as an engine sees it: the `%%px` cells and `%px` lines, with `comm`
and whatever was pushed. So a name that exists only in the notebook is an error here too.
"""

import argparse
import copy
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

Notebook = dict[str, Any]

CELL_MAGIC = re.compile(r"\s*%%px\b.*\n?")
LINE_MAGIC = re.compile(r"^%px +(.*)", re.MULTILINE)
PUSH_CALL = re.compile(r"\.push\((?s:.*?)\)[ \t]*(?:#.*)?$", re.MULTILINE)


def code_cells(notebook: Notebook) -> dict[int, str]:
    """The source of each code cell, by its index among all cells."""
    cells = enumerate(notebook["cells"])
    return {index: "".join(cell["source"]) for index, cell in cells if cell["cell_type"] == "code"}


def engine_view(notebook: Notebook) -> Notebook:
    """Other cells are emptied and not dropped, so that ruff's cell numbers stay true."""
    view = copy.deepcopy(notebook)
    for index, source in code_cells(notebook).items():
        magic = CELL_MAGIC.match(source)
        sent = source[magic.end() :] if magic else "\n".join(LINE_MAGIC.findall(source))
        view["cells"][index]["source"] = sent
    return view


def given_names(notebook: Notebook) -> list[str]:
    pushes = PUSH_CALL.findall("\n".join(code_cells(notebook).values()))
    return ["comm", *re.findall(r"(\w+)=", " ".join(pushes))]


def ruff(path: Path, view: Notebook, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    command = [sys.executable, "-m", "ruff", *arguments, "--stdin-filename", str(path)]
    return subprocess.run(command, input=json.dumps(view).encode(), stdout=subprocess.PIPE)


def process(path: Path, reformat: bool) -> bool:
    notebook = json.loads(path.read_bytes())
    view = engine_view(notebook)
    checked = ruff(path, view, "check", "--config", f"builtins={json.dumps(given_names(notebook))}")
    formatted = ruff(path, view, "format")
    if checked.returncode:
        print(checked.stdout.decode())
    if formatted.returncode:
        return False

    untidy = []
    tidy = code_cells(json.loads(formatted.stdout))
    for index, source in code_cells(notebook).items():
        magic = CELL_MAGIC.match(source)
        if magic and source != magic[0] + tidy[index]:
            notebook["cells"][index]["source"] = (magic[0] + tidy[index]).splitlines(keepends=True)
            untidy.append(index + 1)
    if untidy and reformat:
        path.write_bytes(f"{json.dumps(notebook, indent=1, ensure_ascii=False)}\n".encode())
        print(f"{path}: formatted cells {untidy}")
    elif untidy:
        print(f"{path}: cells {untidy} are not formatted; `make format` does it")
    return reformat or not (checked.returncode or untidy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--format", action="store_true", help="rewrite the %%%%px cells")
    options = parser.parse_args()
    found = sorted(options.folder.rglob("*.ipynb"))
    paths = [path for path in found if ".ipynb_checkpoints" not in path.parts]
    if not paths:
        sys.exit(f"no notebooks in {options.folder}")
    failed = [path for path in paths if not process(path, options.format)]
    print(f"%%px cells: problems in {len(failed)} of {len(paths)} notebooks")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
