import inspect
import re
from html import unescape

import pytest
from nbformat.v4 import new_code_cell, new_notebook

import collab
from book import runs
from collab import files
from collab.algorithms import ring_allreduce


def awkward():
    """</pre><script>alert("é & $x$")</script>"""
    return 1 < 2  # <b>


class Holder:
    @property
    def value(self):
        return 42


def test_a_script_gets_the_text(capsys):
    for thing in (awkward, Holder, files):
        collab.show_source(thing)
        assert capsys.readouterr().out == inspect.getsource(thing)
    collab.show_source(Holder.value)
    assert capsys.readouterr().out == "@property\ndef value(self):\n    return 42\n"


@pytest.mark.parametrize(
    ("helpers", "first"), [(False, []), (True, ["reduce_round_the_ring", "pass_round_the_ring"])]
)
def test_helpers_are_those_of_its_own_file_that_it_names(capsys, helpers, first):
    collab.show_source(ring_allreduce, helpers=helpers)
    assert re.findall(r"^def (\w+)", capsys.readouterr().out, re.M) == [*first, "ring_allreduce"]


@pytest.mark.parametrize("thing", [len, dict, eval("lambda: 0"), type("Made", (), {})])
def test_what_has_no_source_says_so(thing):
    with pytest.raises(ValueError, match="has no Python source"):
        collab.show_source(thing)


@pytest.mark.parametrize("thing", [Holder(), "awkward", None])
def test_an_object_is_refused(thing):
    with pytest.raises(TypeError, match="a function, a class or a module"):
        collab.show_source(thing)


def test_things_from_cells_in_the_notebook_and_on_the_ranks(tmp_path):
    function = inspect.getsource(awkward).rstrip()
    first = "class Twice:\n    def which(self):\n        return 1"
    second = first.replace("1", "2")
    fields = "@dataclass\nclass Fields:\n    x: int = 0"
    shows = "for thing in (awkward, Old, Twice, Fields):\n    collab.show_source(thing)"
    sources = [
        f"import collab\nfrom dataclasses import dataclass\n{function}\n{first}\nOld = Twice",
        f"%env UNUSED=1\n{second}\n{fields}\nafter = 0",
        shows,
    ]
    sources += ["cluster = collab.start(2)", *(f"%%px\n{each}" for each in sources)]
    notebook = new_notebook(cells=[new_code_cell(each) for each in [*sources, "cluster.stop()"]])
    (tmp_path / "lessons").mkdir()
    runs.execute(notebook, tmp_path / "lessons/01-source.ipynb")

    for cell in (cell for cell in notebook.cells if cell.source.endswith(shows)):
        shown = [output.data for output in cell.outputs if "text/html" in output.get("data", {})]
        assert [data["text/plain"] for data in shown] == [function, first, second, fields]
        html = shown[0]["text/html"]
        assert set(re.findall(r"</?(\w+)", html)) == {"pre", "span"} and html.count("</pre>") == 1
        assert unescape(re.sub(r"<[^>]*>", "", html)) == function
        assert re.search(r'<span style="color[^>]*>return</span>', html)
