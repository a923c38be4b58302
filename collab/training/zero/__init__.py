"""ZeRO: each rank holds one n-th of the optimizer's state, the gradients and the parameters."""
