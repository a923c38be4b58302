"""Run all of collab's GPU code, and write one report. Nothing is installed or downloaded.

python scripts/gpu_check.py                      every part, in order
python scripts/gpu_check.py ring benchmarks      these alone; the report keeps the others' results
python scripts/gpu_check.py --simulated-gpu      on the tests' stand-in, which yields no figures
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 570  # for a part, so that it fits a lease of ten minutes
TESTS = "-m pytest -m gpu -q -rfEs --tb=short"
CONFORMANCE = "tests/communication/test_conformance.py"
APART = [f"tests/{name}" for name in ("communication", "compression", "training", "lessons")]

#: Python's arguments for each command of a part. A part that hangs is most likely the first.
PARTS = {
    "ring": [f"{TESTS} tests/communication/test_gpu_paths.py -k ring_of_large_messages"],
    "calls": [f"{TESTS} tests/communication --ignore {CONFORMANCE}"],
    "conformance-nccl": [f"{TESTS} {CONFORMANCE} -k nccl"],
    "conformance-rest": [f"{TESTS} {CONFORMANCE} -k 'not nccl'"],
    "compression": [f"{TESTS} tests/compression"],
    "training": [f"{TESTS} tests/training"],
    "other-tests": [f"{TESTS} tests " + " ".join(f"--ignore {folder}" for folder in APART)],
    "lessons-1-6": [f"-m book run {number}" for number in range(1, 7)],
    "lessons-7-12": [f"-m book run {number}" for number in range(7, 13)],
    "lessons-13-19": [f"-m book run {number}" for number in range(13, 20)],
    "benchmarks": [
        "benchmarks/onebit.py --device cuda --offline",
        "benchmarks/optimizer.py --device cuda",
        "benchmarks/checks.py --device cuda",
    ],
    "saved-runs": ["scripts/save_gpu_runs.py --out {figures}"],
}
#: On the simulated GPU these only show that they run: they get small sizes, and their output goes.
MEASURING = {
    "benchmarks/onebit.py": "--ranks 2 --powers 10 --repeats 1 --deepspeed {figures}",  # none there
    "benchmarks/optimizer.py": "--power 10 --tensors 3 --repeats 1",
    "benchmarks/checks.py": "--sizes 8 --rounds 1",
    "scripts/save_gpu_runs.py": "--largest 4KiB",
}
DESCRIBE = "import collab\nwith collab.start(None, 'cuda') as cluster: print(cluster)"


def run(arguments: list[str], seconds: float) -> tuple[str, str]:
    """The verdict and the output. A command that overstays is ended with all that it started."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, "-u", *arguments]
        job = psutil.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            verdict = "FAILED" if job.wait(max(seconds, 0)) else "passed"
        except psutil.TimeoutExpired:
            verdict = "OUT OF TIME"
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [*job.children(recursive=True), job]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
        log.seek(0)
        return verdict, log.read().strip()


def run_part(name: str, figures: Path, simulated: bool) -> str:
    """Its section of the report, whose first line has the verdict."""
    began, verdicts, text = time.monotonic(), [], ""
    for command in PARTS[name]:
        words = shlex.split(command)
        words += MEASURING.get(words[0], "").split() if simulated else []
        arguments = [word.format(figures=figures) for word in words]
        verdict, output = run(arguments, began + SECONDS - time.monotonic())
        if simulated and verdict == "passed" and "pytest" not in arguments:
            output = "It ran. Times on a simulated GPU mean nothing, and are left out."
        verdicts.append(verdict)
        text += f"\n`python {command}`: {verdict}\n\n````text\n{output}\n````\n"
    worst = next((verdict for verdict in verdicts if verdict != "passed"), "passed")
    missed = ", with targets missed" if "MISSED" in text else ""
    return f"## {name}: {worst}{missed}\n\nRun on {datetime.now(UTC):%Y-%m-%d %H:%M} UTC.\n{text}"


def write_report(folder: Path, title: str, ranks: str) -> Path:
    files = {name: folder / "parts" / f"{name}.md" for name in PARTS}
    sections = [f.read_text() if f.exists() else f"## {n}: not run\n" for n, f in files.items()]
    verdicts = "".join(f"- {section.splitlines()[0].removeprefix('## ')}\n" for section in sections)
    report = folder / "report.md"
    report.write_text("\n".join([f"# {title}\n\n```text\n{ranks}\n```\n", verdicts, *sections]))
    return report


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check", help="a folder")
    parser.add_argument("--simulated-gpu", action="store_true")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; there are {', '.join(PARTS)}")
    simulated, paths = options.simulated_gpu, [ROOT, os.environ.get("PYTHONPATH")]
    paths += [ROOT / "tests/simulated_gpu/site"] * simulated
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    verdict, ranks = run(["-c", DESCRIBE], SECONDS)
    if verdict != "passed":
        sys.exit(f"No ranks start on a GPU, so nothing was run:\n{ranks.splitlines()[-1]}")

    folder = options.out.resolve() / ("simulated" if simulated else "")
    (folder / "parts").mkdir(parents=True, exist_ok=True)
    title = "collab on a simulated GPU" if simulated else "collab on a GPU"
    failed = False
    for name in options.parts or PARTS:
        print(f"{name}: ", end="", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            section = run_part(name, Path(scratch) if simulated else folder, simulated)
        (folder / "parts" / f"{name}.md").write_text(section)
        report = write_report(folder, title, ranks)
        print(verdict := section.splitlines()[0].partition(": ")[2])
        failed |= not verdict.startswith("passed")
    print(report)
    sys.exit(failed)


if __name__ == "__main__":
    main()
