"""ZeRO with its communication as nodes in the forward and backward graphs."""

from collab.training.graph.module import compile

__all__ = ["compile"]
