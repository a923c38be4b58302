"""Nonlinear least squares by Levenberg and Marquardt's method, for a handful of constants."""

from collections.abc import Callable

import numpy as np

_NUDGE = 1e-4


def least_squares(
    residuals: Callable[[np.ndarray], np.ndarray], start: np.ndarray, most_steps: int = 30
) -> np.ndarray:
    """The point near `start` with the least sum of squared residuals. Steps are at most 1 long."""
    point, now, damping = start, residuals(start), 1.0
    identity = np.eye(len(start))
    for _ in range(most_steps):
        slopes = np.array([residuals(point + _NUDGE * unit) - now for unit in identity]) / _NUDGE
        while True:
            step = np.linalg.solve(slopes @ slopes.T + damping * identity, -slopes @ now)
            step /= max(1, np.abs(step).max())
            tried = residuals(point + step)
            if tried @ tried < now @ now:
                break
            damping *= 5
            if damping > 1e9:
                return point
        gain = 1 - (tried @ tried) / (now @ now)
        point, now, damping = point + step, tried, damping / 5
        if gain < 1e-3:
            break
    return point
