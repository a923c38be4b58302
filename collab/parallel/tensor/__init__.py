"""Tensor parallelism: each rank keeps a slice of every weight matrix.

Read in this order:

    linear       the column and the row layer
    between      the norms and dropouts around them
    vocabulary   the embedding and the cross entropy
    slices       how a layer takes its part of a whole parameter
"""
