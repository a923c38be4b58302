"""Reading the output of nccl-tests, OSU, DeepSpeed and `collab bench` as bandwidth results."""

from collab.results.logs.bench import format_table
from collab.results.logs.identify import UnstatedError
from collab.results.logs.reader import TOOLS, read_log

__all__ = ["TOOLS", "UnstatedError", "format_table", "read_log"]
