"""Symmetric memory: a buffer on every rank of one host, which the others read directly."""

from collab.communication.symmetric.workspace import SymmetricWorkspace

__all__ = ["SymmetricWorkspace"]
