"""The `collab` command. Each subcommand is a module that imports heavy things only when run."""

import os
from typing import Annotated

import typer

import collab
from collab.cli.bench import bench
from collab.cli.demo import demo
from collab.cli.doctor import doctor
from collab.cli.grade import grade
from collab.cli.lab import lab
from collab.cli.plan import plan
from collab.cli.plot import plot
from collab.cli.profile import profile
from collab.cli.run import run

# The user's mistakes and the machine's refusals. Anything else is a bug and keeps its traceback.
_EXPECTED = (ValueError, OSError, collab.ClusterError, collab.CollectiveError, collab.RankError)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(context_settings={"ignore_unknown_options": True})(lab)
app.command()(demo)
app.command()(doctor)
app.command()(profile)
app.command()(bench)
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command()(plot)
app.command()(plan)
app.command()(grade)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"collab {collab.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """See and change how distributed training communicates, on real ranks."""


def main() -> None:
    """Run the command line. COLLAB_TRACEBACK=1 shows where an expected error came from."""
    try:
        app(prog_name="collab")
    except _EXPECTED as error:
        if os.environ.get("COLLAB_TRACEBACK") == "1":
            raise
        typer.echo(f"collab: {_describe(error)}", err=True)
        raise SystemExit(1) from None


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__
