"""The graph passes behind `collab.training.compile`. These names may change in any release."""

from collab.experimental.history import History
from collab.experimental.tracing import draw

__all__ = ["History", "draw"]
