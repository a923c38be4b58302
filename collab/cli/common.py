"""What several subcommands share."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

INTERRUPTED = 130  # the exit status after Ctrl-C


def split_commas(values: list[str] | None) -> list[str]:
    """The words of an option that may be repeated, or given once with commas."""
    return [word.strip() for value in values or () for word in value.split(",")]


def require_writable(out: Path) -> None:
    """Before the work, so that its result is not lost."""
    from collab.results.storage import check_target

    if out.is_dir() or not os.access(out.parent, os.W_OK):
        raise ValueError(f"cannot write {out}: it must be a file in a folder that you may write to")
    check_target(out)


@contextmanager
def plain_warnings(show: bool = True) -> Iterator[None]:
    """Print each warning at once, as one line without its source."""
    with warnings.catch_warnings():
        warnings.simplefilter("always" if show else "ignore", UserWarning)
        warnings.showwarning = lambda text, *_: typer.echo(f"collab: warning: {text}", err=True)
        yield
