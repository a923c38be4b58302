"""`collab plot`: draw saved results and benchmark logs. Needs no MPI."""

import inspect
import io
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from collab.results import Result

_FORMATS = ("svg", "png", "pdf")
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


def _draw(result: "Result", options: dict[str, Any], file_format: str) -> bytes:
    import matplotlib

    matplotlib.use("agg")
    accepted = inspect.signature(result.plot).parameters
    if "options" not in accepted and (
        unknown := [name for name in options if name not in accepted]
    ):
        raise ValueError(f"--{unknown[0]} does not apply to a {result.meta['kind']} result")
    figure: Any = result.plot(**options).figure
    picture = io.BytesIO()
    figure.savefig(picture, format=file_format, dpi=150)
    return picture.getvalue()


def plot(
    files: Annotated[
        list[Path], typer.Argument(help="Saved results, or nccl-tests, OSU or DeepSpeed output.")
    ],
    out: Annotated[Path, typer.Option("--out", "-o", help="An .svg, .png or .pdf file to write.")],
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
) -> None:
    """Draw saved results and benchmark logs on one plot."""
    from collab.results.logs.text import collective_named
    from collab.results.storage import write_atomically

    file_format = out.suffix.lower().removeprefix(".")
    if file_format not in _FORMATS:
        raise ValueError(f"{out} must end in one of {', '.join(f'.{end}' for end in _FORMATS)}")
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
    chosen = {name: value for name, value in options.items() if value}
    typer.echo(write_atomically(out, _draw(sum(parts[1:], parts[0]), chosen, file_format)))
