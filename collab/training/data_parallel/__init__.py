"""Data parallelism: every rank has the whole model, and backward() averages the gradients.

Read `naive.py` first, and then `overlapped.py`, which does the same in buckets while the backward
pass is still running.
"""

from collab.training.data_parallel.naive import NaiveDataParallel
from collab.training.data_parallel.overlapped import DataParallel

__all__ = ["DataParallel", "NaiveDataParallel"]
