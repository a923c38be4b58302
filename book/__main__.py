"""Execute the lessons, and build a static site of them and the manual."""

import argparse
import sys
from pathlib import Path

from nbformat import NotebookNode

from book import handout, lessons, runs, site
from book.lessons import BookError


def _run(lesson: Path, solved: bool = False) -> NotebookNode:
    print(f"{lesson.name:42}", end="", flush=True)
    notebook = runs.run_solved(lesson) if solved else runs.run(lesson)
    cost = notebook.metadata.run
    print(f"{cost.seconds:5.0f} s {cost.peak_bytes / 1e9:6.2f} GB", flush=True)
    return notebook


def _named(start: str) -> Path:
    found = [path for path in lessons.find() if path.name.startswith(start.zfill(2))]
    if len(found) != 1:
        raise BookError(f"{len(found)} lessons begin with {start!r}; give a number, such as 03")
    return found[0]


def main() -> None:
    parser = argparse.ArgumentParser("python -m book", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="execute lessons afresh, and print time and peak memory")
    run.add_argument("numbers", nargs="*", help="such as 03; all lessons if left out")
    run.add_argument("--solved", action="store_true", help="with the solutions in place")
    build = commands.add_parser("build", help="execute what has changed, and write the site")
    build.add_argument("--out", type=Path, default=site.FOLDER, help="build/book if left out")
    build.add_argument(
        "--keep-runs",
        action="store_true",
        help="keep a lesson's outputs even if collab has changed since they were made",
    )
    copy = commands.add_parser("handout", help="copy the lessons without their solutions")
    copy.add_argument("folder", type=Path)
    options = parser.parse_args()
    try:
        if options.command == "run":
            for lesson in [_named(start) for start in options.numbers] or lessons.find():
                _run(lesson, options.solved)
        elif options.command == "handout":
            handout.write(options.folder)
        else:
            executed = {
                lesson: runs.kept(lesson, any_collab=options.keep_runs) or _run(lesson)
                for lesson in lessons.find()
            }
            site.build(executed, options.out.resolve())
            print(f"The book is at {(options.out.resolve() / 'index.html').as_uri()}")
    except (BookError, OSError, ValueError) as error:
        sys.exit(f"\n{error}")


if __name__ == "__main__":
    main()
