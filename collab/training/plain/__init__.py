"""Each idea in a screen or two: the versions that the lessons show, and the tests' oracles.

They really train, but trust their caller. All ranks must start from the same weights, and every
parameter must get a gradient in every backward pass. After an error, make a new one.
"""

from collab.training.plain.data_parallel import Buckets
from collab.training.plain.onebit_adam import OneBitAdam
from collab.training.plain.powersgd import PowerSGD
from collab.training.plain.zero import Gather, Zero1, Zero2, Zero3

__all__ = ["Buckets", "Gather", "OneBitAdam", "PowerSGD", "Zero1", "Zero2", "Zero3"]
