"""One bit per element: the plain version, and the fused kernels that do the same faster."""
