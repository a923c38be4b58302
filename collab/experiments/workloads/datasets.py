"""The data of the built-in workloads, as NumPy arrays. Nothing is downloaded."""

from pathlib import Path

import numpy as np

Rows = tuple[np.ndarray, np.ndarray]

ALPHABET = 96  # printable ASCII, and one code for everything else
_TRAINING_DIGITS = 1440


def digits_table() -> np.ndarray:
    """1,797 rows of 8 x 8 pixels from 0 to 16, and the digit. digits.txt has the credit."""
    return np.loadtxt(Path(__file__).with_name("digits.csv.gz"), np.int64, delimiter=",")


def digits(by_label: bool) -> tuple[Rows, Rows]:
    """Training and held-out rows of Alpaydin and Kaynak's handwritten digits."""
    table = np.random.default_rng(0).permutation(digits_table())
    train, held_out = table[:_TRAINING_DIGITS], table[_TRAINING_DIGITS:]
    if by_label:
        train = train[np.argsort(train[:, -1], kind="stable")]

    def pixels_and_labels(rows: np.ndarray) -> Rows:
        return (rows[:, :-1] / 16).astype(np.float32), rows[:, -1].copy()

    return pixels_and_labels(train), pixels_and_labels(held_out)


def least_squares(rows: int = 512, columns: int = 64) -> Rows:
    """A linear problem whose answer drifts along the rows, so that no two shards agree on it."""
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((rows, columns))
    common, drift = rng.standard_normal((2, columns)) / columns**0.5
    answers = common + np.linspace(-0.5, 0.5, rows)[:, None] * drift
    targets = (inputs * answers).sum(axis=1, keepdims=True)
    return inputs.astype(np.float32), targets.astype(np.float32)


def characters(context: int) -> tuple[Rows, Rows]:
    """Windows of Python's language reference, and the same windows one character later."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    codes = np.frombuffer(text.encode("ascii", "replace"), np.uint8).astype(np.int64)
    codes = (codes - ord(" ")).clip(0, ALPHABET - 1)
    windows = codes[: len(codes) - len(codes) % (context + 1)].reshape(-1, context + 1)
    windows = np.random.default_rng(0).permutation(windows)
    held_out, train = np.split(windows, [len(windows) // 10])
    return (train[:, :-1], train[:, 1:]), (held_out[:, :-1], held_out[:, 1:])
