"""`collab plot`: draw saved results and benchmark logs. Needs no MPI."""

import inspect
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from collab.results import Result

_OPTIONS = {"collective": "--collective", "world_size": "--ranks"}


def _read(path: Path, given: dict[str, Any]) -> "Result":
    from collab.results import load, read_log
    from collab.results.logs import UnstatedError
    from collab.results.storage import looks_like_result

    if looks_like_result(path):
        return load(path)
    # The options serve many files at once, so each log takes only those that it needs.
    needed: dict[str, Any] = {}
    while True:
        try:
            return read_log(path, **needed)
        except UnstatedError as error:
            if missing := [_OPTIONS[name] for name in error.names if given[name] is None]:
                problem = str(error).rpartition("; pass ")[0]
                raise ValueError(f"{problem}; pass {' and '.join(missing)}") from None
            needed |= {name: given[name] for name in error.names}


def _check_options(result: "Result", view: str | None, options: dict[str, Any]) -> None:
    from collab.results.export import plotter

    accepted = inspect.signature(plotter(result, view)).parameters
    if "options" not in accepted and (
        unknown := [name for name in options if name not in accepted]
    ):
        raise ValueError(f"--{unknown[0]} does not apply to a {result.meta['kind']} result")


def plot(
    files: Annotated[
        list[Path], typer.Argument(help="Saved results, or nccl-tests, OSU or DeepSpeed output.")
    ],
    out: Annotated[
        list[Path] | None,
        typer.Option("--out", "-o", help="An .svg, .pdf, .png or .csv file to write; repeatable."),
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
    style: Annotated[str, typer.Option(help="notebook, slide, paper or dark.")] = "notebook",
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
    if label and len(label) != len(files):
        raise ValueError(f"give one --label for each file: {len(label)} for {len(files)} files")
    collective = collective and (collective_named(collective) or collective)

    parts = []
    for index, path in enumerate(files):
        with warnings.catch_warnings(record=True) as faults:
            warnings.simplefilter("always", UserWarning)
            part = _read(path, {"collective": collective, "world_size": ranks})
        for fault in faults:
            typer.echo(f"collab: warning: {fault.message}", err=True)
        try:
            part = part.where(collective=collective) if collective else part
            parts.append(part.labelled(label[index]) if label else part)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    options = {"x": x, "y": y, "model": model, "errors": errors}
    chosen: dict[str, Any] = {name: value for name, value in options.items() if value}
    chosen |= {} if footnote else {"footnote": False}
    result = sum(parts[1:], parts[0])
    _check_options(result, view, chosen)
    for target in out or ():
        typer.echo(result.export(target, style, view=view, **chosen))
    if caption:
        typer.echo(result.caption(view=view, **chosen))
    if alt_text:
        typer.echo(result.alt_text(view=view, **chosen))
