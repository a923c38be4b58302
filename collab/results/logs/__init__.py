"""Reading the output of nccl-tests, OSU, DeepSpeed and `collab bench` as bandwidth results,
and that of torch.profiler as a trace.
"""

from collab.results.logs.bench import format_table
from collab.results.logs.identify import UnstatedError
from collab.results.logs.reader import read_log

__all__ = ["UnstatedError", "format_table", "read_log"]
