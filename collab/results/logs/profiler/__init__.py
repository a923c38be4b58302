"""Reading torch.profiler's traces, one for each rank, as one timeline."""

from collab.results.logs.profiler.reader import read_traces
from collab.results.logs.profiler.stream import is_trace

__all__ = ["is_trace", "read_traces"]
