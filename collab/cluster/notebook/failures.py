"""Turning the reports of all the ranks that failed into one error."""

import base64
import contextlib
import pickle
import textwrap
from collections.abc import Hashable, Mapping
from typing import Any

from collab.cluster.engine.reports import Report
from collab.communication.checks.wording import grouped
from collab.costs.units import name_ranks
from collab.errors import RankError


def explain(reports: list[Report], notebook: Mapping[str, Any]) -> RankError:
    """Lists each cause once, and then the ranks that only waited. `notebook` is its variables."""
    causes = [report for report in reports if not report["released"]]
    sections = [_describe_cause(alike, notebook) for alike in grouped(causes, _cause_key)]
    if not causes:
        reasons = dict.fromkeys(report["root_cause"] or report["message"] for report in reports)
        sections = [f"PeerError: {next(iter(reasons))}", *list(reasons)[1:]]
    if waits := [report for report in reports if report["waiting"]]:
        lines = per_rank({report["rank"]: report["waiting"] for report in waits})
        sections.append(f"Released from waiting:\n{lines}")

    first = grouped(causes or reports, _cause_key)[0]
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


def _cause_key(report: Report) -> Hashable:
    """Ranks with equal keys failed for the same reason."""
    if report["explains_itself"]:
        return report["kind"], None if report["waiting"] else report["message"]
    return report["kind"], report["place"]


def _describe_cause(alike: list[Report], notebook: Mapping[str, Any]) -> str:
    first, ranks = alike[0], name_ranks(report["rank"] for report in alike)
    if first["explains_itself"]:
        return f"{first['kind']} on {ranks}: {first['root_cause'] or first['message']}"
    text = f"{ranks} raised {first['kind']}\n{textwrap.indent(first['traceback'], '  ')}"
    if others := {r["rank"]: r["message"] for r in alike if r["message"] != first["message"]}:
        text += f"\nThat is rank {first['rank']}'s message. Others differ:\n{per_rank(others)}"
    name = first["missing_name"]
    if first["defined_in_px"]:
        text += f"\n`{name}` was defined in a %%px cell: pass cluster.ref({name!r}) as an argument."
    elif type(notebook.get(name)).__module__ == f"{__package__}.cluster":
        text += (
            f"\n`{name}` is the notebook's handle on the ranks, and cannot go to them: use it in "
            "a cell without %%px. On the ranks, use `comm`."
        )
    elif name in notebook:
        is_module = type(notebook[name]).__name__ == "module"
        remedy = "import it in a %%px cell" if is_module else f"run cluster.push({name}={name})"
        text += f"\n`{name}` exists in the notebook, but each rank has its own variables: {remedy}."
    return text
