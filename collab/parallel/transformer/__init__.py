"""One small transformer, split in every way at once.

Read in this order:

    model      the transformer for one process
    on_mesh    a rank's stages, and a step of them
    layers     one layer, split along tp, cp and ep
    replicas   data parallelism or ZeRO around a stage
"""
