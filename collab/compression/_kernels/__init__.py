"""Fused, vectorised and CUDA versions of what the files above say in plain array operations."""
