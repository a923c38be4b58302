"""How a cluster shows itself: a headline, and a row for each rank."""

from html import escape
from typing import Any

_COLUMNS = ("rank", "host", "device", "transport")


def headline(about: dict[str, Any], origin: str) -> str:
    place = about["gpu"] or f"{about['cores']} CPU core{'s' if about['cores'] > 1 else ''}"
    if about["hosts"] > 1:
        place = f"{about['hosts']} hosts with {place}"
    notes = [about["mpi"], origin]
    notes += ["oversubscribed" * about["oversubscribed"], "shared GPU" * about["shared_gpu"]]
    return f"Cluster of {about['world_size']} ranks on {place} ({', '.join(filter(None, notes))})"


def rows(ranks: list[dict[str, Any]], about: dict[str, Any]) -> list[tuple[str, ...]]:
    """The transport is the one that arrays on the rank's device take by default."""
    if about["device"] == "cpu":
        transport = "MPI" if about["hosts"] > 1 else "MPI (shared memory)"
    else:
        transport = "MPI (host-staged)" if about["shared_gpu"] else "NCCL"
    return [(str(info["rank"]), info["host"], _device(info), transport) for info in ranks]


def _device(info: dict[str, Any]) -> str:
    if info["gpu"] is None:
        return "cpu"
    # Under Slurm's binding every rank has cuda:0, and only the bus tells the GPUs apart.
    return f"{info['device_name']} ({info['gpu']} at {info['gpu_identity'].partition('/')[0]})"


def as_text(title: str, table: list[tuple[str, ...]]) -> str:
    table = [_COLUMNS, *table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return "\n".join([f"<{title}>", *lines])


def as_html(title: str, table: list[tuple[str, ...]]) -> str:
    def row(tag: str, cells: tuple[str, ...]) -> str:
        inside = (f'<{tag} style="text-align: left">{escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(inside)}</tr>"

    body = "".join(row("td", cells) for cells in table)
    head = f"<thead>{row('th', _COLUMNS)}</thead>"
    return f"<p>{escape(title)}</p><table>{head}<tbody>{body}</tbody></table>"
