"""The bandwidth experiment: `sweep` plans it, and `timing` measures each point on the ranks."""
