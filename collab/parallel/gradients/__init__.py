"""The gradient check.

Read in this order:

    check    one step of a parallel model, and the same step in one process
    pieces   which piece of the whole model each of a rank's parameters is
    causes   from the way in which a gradient is wrong, to the likely mistake
"""
