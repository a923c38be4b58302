"""Pipeline parallelism: each rank keeps some of the layers.

Read in this order. The first two need no torch.

    schedules   GPipe, 1F1B, interleaved and zero bubble, as lists of actions
    actions     what an action waits for, and the check for a deadlock
    runner      `Pipeline`, which runs a rank's actions
    batches     the micro-batches, and their shares of the loss
    messages    activations one way, and their gradients the other
    backward    the backward pass, whole or as B and W
    tied        weights that several stages share
    timed       a stage that waits in place of computing
"""
