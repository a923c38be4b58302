"""`collab demo`: both experiments without a notebook, as two pictures and two saved results."""

import tempfile
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import collab
from collab.cli.common import INTERRUPTED
from collab.costs import Link

if TYPE_CHECKING:
    from collab.results import Result

_EXPERIMENTS = ("convergence", "bandwidth")
_STEPS, _EVERY = 400, 20
_SIZES = [4**power for power in range(5, 12)]
# Slow enough for a laptop to keep up with it, so that the plot shows the link and not the machine.
_LINK = Link.parse("100 Mbit/s", "500 us")


def _require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except FileExistsError:
        raise ValueError(f"cannot write to {folder}: it is not a folder") from None
    except OSError as error:
        raise ValueError(f"cannot write to {folder}: {error.strerror}") from None
    for name in _EXPERIMENTS:
        for path in (folder / f"{name}.json", folder / f"{name}.png"):
            if path.is_dir():
                raise ValueError(f"cannot write {path}: it is a folder")


def _write(result: "Result", stem: Path) -> None:
    import matplotlib

    if result.meta.get("interrupted"):  # half an experiment must not replace a whole one
        raise typer.Exit(INTERRUPTED)
    matplotlib.use("agg")
    typer.echo(result.save(stem.with_suffix(".json")))
    typer.echo(result.export(stem.with_suffix(".png")))


def _compile_meanwhile(device: str) -> None:
    """On a first run, all ranks would otherwise wait while one of them compiles the kernels."""
    from collab.communication.device import hardware
    from collab.compression import OneBit

    if hardware.resolve(device) == "cpu":
        threading.Thread(target=OneBit.warm_up).start()


def demo(
    out: Annotated[
        Path, typer.Option("--out", "-o", help="The folder for the pictures and results.")
    ] = Path("collab-demo"),
    ranks: Annotated[
        int | None, typer.Option("--ranks", "-n", min=2, help="By default 4, or one for each GPU.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Seeds to train; two or more give bands.")] = 1,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
) -> None:
    """Train with and without error feedback, time allreduce, and draw both."""
    _require_writable(out)
    experiments = collab.experiments
    typer.echo("Starting the ranks", err=True)
    _compile_meanwhile(device)
    with collab.start(ranks, device) as cluster:
        trained = experiments.convergence(
            cluster, "digits", steps=_STEPS, every=_EVERY, seeds=range(seeds), progress=True
        )
        _write(trained, out / "convergence")
        timed = experiments.bandwidth(
            cluster, methods=["fp32", "1bit"], sizes=_SIZES, link=_LINK, seconds=0.05, progress=True
        )
        _write(timed, out / "bandwidth")
