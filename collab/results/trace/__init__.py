"""The communication logs of all ranks, and the ways to read them."""

from collab.results.trace.result import TraceResult

__all__ = ["TraceResult"]
