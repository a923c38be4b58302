"""Measurements as tables that save, load and draw with no cluster."""

from collab.results.logs import read_log
from collab.results.result import Result, load

__all__ = ["Result", "load", "read_log"]
