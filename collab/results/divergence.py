"""When a training run counts as having diverged."""

import numpy as np
import pandas as pd

BLOW_UP = 10  # times the first loss


def loss_ceiling(loss: pd.Series) -> float:
    """The loss above which a run has blown up."""
    finite = loss[np.isfinite(loss)]
    first = float(finite.iloc[0]) if len(finite) else 0.0
    return first + (BLOW_UP - 1) * (abs(first) or 1)


def steps_before_divergence(loss: pd.Series) -> int:
    """How many of a run's rows come before its loss is, for good, not finite or blown up."""
    healthy = np.flatnonzero(np.isfinite(loss) & (loss <= loss_ceiling(loss)))
    return int(healthy[-1]) + 1 if len(healthy) else 0


def has_diverged(loss: pd.Series) -> bool:
    return steps_before_divergence(loss) < len(loss)
