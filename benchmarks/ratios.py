"""What the benchmarks of 1-bit training share: their table, their verdict and their GPU."""

import math
import os
import statistics
import sys
from collections.abc import Mapping, Sequence

from collab.communication.device.hardware import why_no_gpu


def print_times(seconds: Mapping[str, Sequence[float]], ours: str) -> dict[str, float]:
    """A row for each way. Returns their medians."""
    medians = {name: statistics.median(samples) for name, samples in seconds.items()}
    width = max(map(len, seconds)) + 1
    print(f"  {'':{width}}{'median ms':>11}{'quartiles':>22}{'time / ours':>13}")
    for name, samples in seconds.items():
        low, median, high = statistics.quantiles(samples)
        spread = f"{1e3 * low:.3f} to {1e3 * high:.3f}"
        print(f"  {name:{width}}{1e3 * median:11.3f}{spread:>22}{median / medians[ours]:13.2f}")
    return medians


def print_target(what: str, ratio: float, *, least: float = 0, most: float = math.inf) -> None:
    target = f"at least {least:g}" if least else f"at most {most:g}"
    verdict = "met" if least <= ratio <= most else "MISSED"
    print(f"  {what}: {ratio:.2f} times; the target is {target}: {verdict}")


def use_one_gpu() -> None:
    """Show the ranks the first GPU only, or end with the reason why there is none."""
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if reason := why_no_gpu():
        sys.exit(f"These rows need a GPU, but {reason}. Nothing was measured.")
