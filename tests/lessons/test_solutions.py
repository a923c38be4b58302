"""What a learner does after reading: the exercises, and running cells a second time."""

import re

import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from book import lessons, runs, solutions, variables
from book.lessons import BookError, cells_of

each_lesson = pytest.mark.parametrize("path", lessons.find(), ids=lambda path: path.name)
# What the solutions promise, where that is no matter of timing. All that raises is caught anyway.
PROMISED = {
    "01": [r"every bit: False", r"\] 2\.0\n", r"\[101 202 303 404\]", r"(✓.*){4}"],
    "02": [r"(✓.*){4}"],
    "03": [r"error: 60%", r"1bit-no-ef +0\.30", r"power 5 +0\.9", r"(✓.*){5}"],
    "04": [r"0 -> 3 -> 2 -> 1 -> 0", r"MismatchError.*  biases ", r"stopped at step 26"],
    "05": [r"ring-allreduce: passed", r"doubling: passed", r"broadcast: passed"],
    "06": [r"group_size +caller"],
    "07": [
        r"warmup 15: [^\n]* 7\.[78] times",
        r"warmup 5: [^\n]* 15\.\d times",
        r"naive-adam +0\.003",
    ],
    "08": [r"Error +1\.4 of", r"1\.6 bits a value.*Error +0\.437"],
    "09": [r"4170240 bytes.*16680960 bytes", r"MismatchError", r"all ranks: True"],
    "10": [r"and then 1\.000", r"prefetch=4: "],
    "11": [r"over the ranks \[1 3\]"],
    "12": [r"NVLink +2097152"],
    "13": [r"(: right.*){7}"],
    "14": [r"outer-step: passed", r"sender-mean: passed", r"momentum 0\.9 +0\.0[89]"],
    "15": [
        r"attention: passed",
        r"sequence-mlp: passed",
        r"log-softmax: passed",
        r"not summed over",
    ],
    "16": [r"(: passed.*){3}"],
    "17": [r"(✓.*){3}"],
    "18": [r"(✓.*){3}", r"rescaled: [^\n]* 0\.000"],
}


def sources_of(notebook):
    return [cell.source for cell in cells_of(notebook, "code")]


def lesson_with(solution, *sources):
    folded = f"<details><summary>Solution 1</summary>\n\n{solution}\n\n</details>"
    cells = [*map(new_code_cell, sources), new_markdown_cell(folded), new_code_cell("stop()")]
    return new_notebook(cells=cells)


def shown_by(notebook):
    outputs = [output for cell in cells_of(notebook, "code") for output in cell.outputs]
    texts = [
        output.get("text")
        or output.get("data", {}).get("text/plain")
        or output.get("traceback", "")
        for output in outputs
    ]
    return "\n".join(map("".join, texts))


@each_lesson
def test_every_exercise_has_a_solution(path):
    prose = "\n".join(cell.source for cell in cells_of(lessons.read(path), "markdown"))
    exercises, _, folded = prose.partition("## Exercises")[2].partition("<details>")
    numbers = re.findall(r"^(\d+)\. ", exercises, re.MULTILINE)
    assert numbers
    assert re.findall(r"<summary>Solution (\d+)</summary>", folded) == numbers
    assert not re.findall(r"^ +```", folded, re.MULTILINE), "an indented block would not be run"


@each_lesson
def test_no_cell_relies_on_a_variable_that_another_overwrites(path):
    lesson = lessons.read(path)
    assert variables.overwritten(sources_of(lesson)) == []
    assert variables.overwritten(sources_of(solutions.solved(lesson))) == []


@pytest.mark.slow
@pytest.mark.timeout(600)
@each_lesson
def test_lesson_runs_with_its_solutions_in_place(path):
    shown = shown_by(runs.run_solved(path))
    assert "not attempted" not in shown
    for pattern in PROMISED.get(path.name[:2], []):
        assert re.search(pattern, shown, re.DOTALL), shown


@pytest.mark.parametrize(
    ("sources", "names"),
    [
        (["x = 1", "print(x)", "x = 2"], ["x"]),
        (["x = 1", "x += 1"], ["x"]),
        (["x = 1", "del x"], ["x"]),
        (["x = 1\ndef f():\n    return x", "for x in ():\n    pass"], ["x"]),
        (["%%px\nx = 1", 'cluster.pull("x")', "cluster.push(x=2)"], ["x"]),
        (["x = 1\nprint([x for _ in ()])", "x = 2\nprint(x)\ndel x"], []),
        (["x = 1", "print(x)", "%%px\nx = 2"], []),
        (["import os", "import os", "print(os)"], []),
    ],
)
def test_overwritten_variables_are_found(sources, names):
    assert variables.overwritten(sources) == names


def test_a_diff_changes_its_cell_and_a_block_becomes_one():
    solution = "```diff\n a = 1\n-b = 2\n+b = 3\n```\n\n```python\n1 / 0  # fails on purpose\n```"
    lesson = lesson_with(solution, "b = 2", "a = 1\nb = 2")
    solved = solutions.solved(lesson)
    assert sources_of(solved) == ["b = 2", "a = 1\nb = 3", "1 / 0  # fails on purpose", "stop()"]
    assert cells_of(solved, "code")[2].metadata.tags == ["raises-exception"]
    assert sources_of(lesson)[1] == "a = 1\nb = 2"


@pytest.mark.parametrize(("sources", "places"), [(["ab = 2"], 0), (["b = 2", "b = 2"], 2)])
def test_a_diff_that_does_not_fit_one_place_is_refused(sources, places):
    with pytest.raises(BookError, match=f"fits {places}"):
        solutions.solved(lesson_with("```diff\n-b = 2\n+b = 3\n```", *sources))


def test_only_earlier_cells_that_nothing_needs_are_left_out():
    sources = ["import m", "a = m.a", "plot(a)", "%%px\nlog()", "b = a", "plot(b)"]
    solved = solutions.solved(lesson_with("```diff\n-b = a\n+b = -a\n```", *sources))
    kept = sources_of(solutions.without_needless_cells(solved))
    assert kept == ["import m", "a = m.a", "%%px\nlog()", "b = -a", "plot(b)", "stop()"]
