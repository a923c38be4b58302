"""What the CPU kernels are made of: vector operations for Numba, their loop, and compiling."""
