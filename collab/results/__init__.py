"""Measurements as tables that save, load and draw with no cluster."""

from collab.results.logs import read_log
from collab.results.result import Result, load
from collab.results.step_model.model import explore_step_time

__all__ = ["Result", "explore_step_time", "load", "read_log"]
