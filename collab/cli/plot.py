"""`collab plot`: draw saved results and benchmark logs. Needs no MPI."""

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from collab.cli.common import plain_warnings

if TYPE_CHECKING:
    from collab.results import Result

_OPTIONS = {"collective": "--collective", "world_size": "--ranks"}


def _runs(files: list[Path], labelled: bool) -> list[list[Path]]:
    """Each file is a run of its own, but for a profiler's traces: those are one run's ranks."""
    from collab.results.logs.profiler import is_trace

    together = not labelled and all(map(is_trace, files))
    return [files] if together else [[file] for file in files]


def _read(paths: list[Path], given: dict[str, Any]) -> "Result":
    from collab.results import load, read_log
    from collab.results.logs import UnstatedError
    from collab.results.logs.profiler import is_trace, read_traces
    from collab.results.storage import looks_like_result

    path = paths[0]
    if path.is_dir() or is_trace(path):
        return read_traces(paths)
    if looks_like_result(path):
        return load(path)
    # The options serve many files at once, so each log takes only those that it needs.
    needed: dict[str, Any] = {}
    while True:
        try:
            result = read_log(path, **needed)
            if given["collective"] and result.meta.get("collective_from_name"):
                return read_log(path, **needed, collective=given["collective"])
            return result
        except UnstatedError as error:
            if missing := [_OPTIONS[name] for name in error.names if given[name] is None]:
                problem = str(error).rpartition("; pass ")[0]
                raise ValueError(f"{problem}; pass {' and '.join(missing)}") from None
            needed |= {name: given[name] for name in error.names}


def _window(text: str | None) -> Any:
    start, dots, stop = (text or "").partition("..")
    return (start or None, stop or None) if dots else text


def _check_options(result: "Result", view: str | None, options: dict[str, Any]) -> None:
    from collab.results.export import plotter

    accepted = inspect.signature(plotter(result, view)).parameters
    if "options" not in accepted and (
        unknown := [name for name in options if name not in accepted]
    ):
        raise ValueError(f"--{unknown[0]} does not apply to a {result.meta['kind']} result")


def plot(
    files: Annotated[
        list[Path],
        typer.Argument(
            help="Saved results; nccl-tests, OSU or DeepSpeed output; torch.profiler traces."
        ),
    ],
    out: Annotated[
        list[Path] | None,
        typer.Option(
            "--out", "-o", help="An .svg, .pdf, .png, .csv, .tex or .md file; repeatable."
        ),
    ] = None,
    collective: Annotated[
        str | None,
        typer.Option(help="Draw this collective only, and assume it where a log names none."),
    ] = None,
    ranks: Annotated[
        int | None,
        typer.Option("--ranks", "--world-size", "-n", min=1, help="For logs that do not say."),
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(help="A name for the legend; give one for each file.")
    ] = None,
    x: Annotated[
        str | None, typer.Option("--x", "-x", help="bytes or world_size; step, bytes or seconds.")
    ] = None,
    y: Annotated[
        str | None, typer.Option("--y", "-y", help="busbw, algbw or seconds; loss or accuracy.")
    ] = None,
    model: Annotated[bool, typer.Option("--model", help="Draw the fitted cost model.")] = False,
    errors: Annotated[bool, typer.Option("--errors", help="Draw the error norms.")] = False,
    view: Annotated[
        str | None, typer.Option(help="Another plot, such as a trace's traffic.")
    ] = None,
    window: Annotated[
        str | None, typer.Option(help="Part of a trace: a span's name, or such as 10ms..25ms.")
    ] = None,
    style: Annotated[str, typer.Option(help="notebook, slide, paper or dark.")] = "notebook",
    title: Annotated[str | None, typer.Option(help="A headline above the plot.")] = None,
    footnote: Annotated[bool, typer.Option(help="Draw the small print under the plot.")] = True,
    caption: Annotated[bool, typer.Option("--caption", help="Print the caption.")] = False,
    alt_text: Annotated[bool, typer.Option("--alt-text", help="Print the alt text.")] = False,
) -> None:
    """Draw saved results and benchmark logs on one plot."""
    import matplotlib

    matplotlib.use("agg")
    from collab.results.export import check_target
    from collab.results.logs.text import collective_named

    if not (out or caption or alt_text):
        raise ValueError("say what to make: -o FILE, --caption or --alt-text")
    for target in out or ():
        check_target(target, style)
        if any(target.exists() and path.exists() and target.samefile(path) for path in files):
            raise ValueError(f"{target} is one of the files to read; write to another name")
    runs = _runs(files, labelled=len(label or ()) > 1)
    if label and len(label) != len(runs):
        raise ValueError(f"give one --label for each file: {len(label)} for {len(files)} files")
    collective = collective and (collective_named(collective) or collective)

    parts = []
    for index, paths in enumerate(runs):
        with plain_warnings():
            part = _read(paths, {"collective": collective, "world_size": ranks})
        try:
            if collective:
                part = part.where(
                    **{"op" if part.meta.get("kind") == "trace" else "collective": collective}
                )
            parts.append(part.labelled(label[index]) if label else part)
        except ValueError as error:
            raise ValueError(f"{paths[0]}: {error}") from None
    options = {"x": x, "y": y, "model": model, "errors": errors, "window": _window(window)}
    chosen: dict[str, Any] = {name: value for name, value in options.items() if value}
    chosen |= {} if footnote else {"footnote": False}
    result = sum(parts[1:], parts[0])
    _check_options(result, view, chosen)
    for target in out or ():
        typer.echo(result.export(target, style, view=view, title=title, **chosen))
    if caption:
        typer.echo(result.caption(view=view, title=title, **chosen))
    if alt_text:
        typer.echo(result.alt_text(view=view, title=title, **chosen))
