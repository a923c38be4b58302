"""From each rank's exception to one message: `describe` on the ranks, `explain` in the notebook."""

import base64
import contextlib
import pickle
import textwrap
import traceback
from collections.abc import Container, Hashable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from collab.communication import places
from collab.communication.checks.wording import grouped
from collab.costs.units import name_ranks
from collab.errors import CollectiveError, PeerError, RankError

Report = dict[str, Any]
_COLLAB = str(Path(__file__).parents[1])
_PLUMBING = (f"{_COLLAB}/cluster/", f"{_COLLAB}/communication/")
_LARGEST_CAUSE = 100_000


def describe(error: BaseException, rank: int, namespace: Container[str]) -> Report:
    ours = isinstance(error, CollectiveError)
    name = error.name if isinstance(error, NameError) else None
    return {
        "rank": rank,
        "kind": type(error).__name__,
        "message": "".join(traceback.format_exception_only(error)).partition(": ")[2].strip(),
        "place": places.of_error(error),
        "traceback": _format(error),
        "explains_itself": ours,
        "released": isinstance(error, PeerError),
        "root_cause": error.root_cause if isinstance(error, CollectiveError) else None,
        "waiting": error.waiting if isinstance(error, CollectiveError) else None,
        "missing_name": name,
        "defined_in_px": name is not None and name in namespace,
        "cause": _pickled(error),
    }


def _format(error: BaseException) -> str:
    """The traceback from the user's code on, without the engine's frames or the communicator's."""
    whole = traceback.TracebackException.from_exception(error)
    part: traceback.TracebackException | None = whole
    while part is not None:
        frames = list(part.stack)
        while frames and not _is_interesting(frames[0].filename):
            del frames[0]
        part.stack[:] = [frame for frame in frames if not frame.filename.startswith(_PLUMBING)]
        for frame in part.stack:
            if places.is_cell(frame.filename):
                frame.filename = "<cell>"
        part = part.__cause__ or part.__context__
    if isinstance(error, SyntaxError):
        whole.filename = "<cell>"
    return "".join(whole.format()).rstrip()


def _is_interesting(filename: str) -> bool:
    ours = filename.startswith(_COLLAB) and not filename.startswith(_PLUMBING)
    return ours or places.is_users(filename)


def _pickled(error: BaseException) -> str | None:
    with contextlib.suppress(Exception):
        if len(data := cloudpickle.dumps(error)) <= _LARGEST_CAUSE:
            return base64.b64encode(data).decode()
    return None


def explain(reports: list[Report], notebook: Mapping[str, Any]) -> RankError:
    """The causes first and each of them once, then the ranks that only waited."""
    causes = [report for report in reports if not report["released"]]
    sections = [_cause(alike, notebook) for alike in grouped(causes, _sameness)]
    if not causes:
        reasons = dict.fromkeys(report["root_cause"] or report["message"] for report in reports)
        sections = [f"PeerError: {next(iter(reasons))}", *list(reasons)[1:]]
    if waits := [report for report in reports if report["waiting"]]:
        lines = per_rank({report["rank"]: report["waiting"] for report in waits})
        sections.append(f"Released from waiting:\n{lines}")

    first = grouped(causes or reports, _sameness)[0]
    error = RankError("\n\n".join(sections), tuple(report["rank"] for report in first))
    with contextlib.suppress(Exception):  # not every exception can be rebuilt from its pickle
        error.cause = pickle.loads(base64.b64decode(first[0]["cause"]))
    return error


def headline(report: Report) -> str:
    summary = report["message"].partition("\n")[0]
    return f"rank {report['rank']} raised {report['kind']}: {summary}"


def per_rank(texts: Mapping[int, str]) -> str:
    """One indented line for each different text, with the ranks that have it."""
    groups = grouped(sorted(texts), texts.__getitem__)
    return "\n".join(f"  {name_ranks(ranks)}: {texts[ranks[0]]}" for ranks in groups)


def _sameness(report: Report) -> Hashable:
    if report["explains_itself"]:
        return report["kind"], None if report["waiting"] else report["message"]
    return report["kind"], report["place"]


def _cause(alike: list[Report], notebook: Mapping[str, Any]) -> str:
    first, ranks = alike[0], name_ranks(report["rank"] for report in alike)
    if first["explains_itself"]:
        return f"{first['kind']} on {ranks}: {first['root_cause'] or first['message']}"
    text = f"{ranks} raised {first['kind']}\n{textwrap.indent(first['traceback'], '  ')}"
    if others := {r["rank"]: r["message"] for r in alike if r["message"] != first["message"]}:
        text += f"\nThat is rank {first['rank']}'s message. Others differ:\n{per_rank(others)}"
    name = first["missing_name"]
    if first["defined_in_px"]:
        text += f"\n`{name}` was defined in a %%px cell: pass cluster.ref({name!r}) as an argument."
    elif name in notebook:
        is_module = type(notebook[name]).__name__ == "module"
        remedy = "import it in a %%px cell" if is_module else f"run cluster.push({name}={name})"
        text += f"\n`{name}` exists in the notebook, but each rank has its own variables: {remedy}."
    return text
