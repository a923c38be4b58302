"""Every name and keyword in the collab column of docs/names.md exists."""

import ast
import inspect
import re
from functools import reduce
from pkgutil import resolve_name

import manual
import pytest

# What the variables on the page stand for, beside `comm` and `reducer`.
OBJECTS = {
    "cluster": "collab.cluster:Cluster",
    "trace": "collab.results.trace:TraceResult",
    "compiled": "collab.training.graph.module:CompiledModule",
}


def keywords_of(thing):
    """A constructor that takes `**options` passes them to its bases."""
    found = set()
    for each in thing.__mro__ if inspect.isclass(thing) else [thing]:
        parameters = inspect.signature(each).parameters.values()
        found |= {parameter.name for parameter in parameters}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return found


def check(comm, mentions):
    """Runs on the ranks, since the notebook's side loads no MPI. Returns what is wrong."""
    import collab

    def find(name):
        if name.startswith("collab."):
            return resolve_name(name)
        if name.startswith(("comm.", "reducer.")):
            live = {"comm": comm, "reducer": collab.compression.as_reducer(comm, "1bit")}
            first, *rest = name.split(".")
            return reduce(getattr, rest, live[first])
        owner, _, attribute = name.partition(".")
        if owner in OBJECTS:
            return getattr(resolve_name(OBJECTS[owner]), attribute)
        home = collab.training if owner in collab.training.__all__ else collab.compression
        return reduce(getattr, name.split("."), home)

    wrong = []
    for mention in mentions:
        node = ast.parse(mention, mode="eval").body
        call = node if isinstance(node, ast.Call) else None
        try:
            thing = find(ast.unparse(call.func if call else node))
        except (AttributeError, ImportError):
            wrong.append(mention)
            continue
        if call and {keyword.arg for keyword in call.keywords} - keywords_of(thing):
            wrong.append(mention)
    return wrong


@pytest.mark.slow
def test_our_names_exist(on_ranks):
    rows = re.findall(r"^\|[^|]*\|([^|]*)\|", (manual.ROOT / "docs/names.md").read_text(), re.M)
    mentions = re.findall(r"`([^`]+)`", " ".join(rows))
    assert len(mentions) > 60
    made_up = ["comm.all_reduce(x)", "OneBitAdam(freeze_steps=1)", "collab.nothing"]
    assert on_ranks(1, check, mentions + made_up) == [made_up]
