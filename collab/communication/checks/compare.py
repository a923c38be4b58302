"""Whether the ranks' descriptions of a call are close enough for it to go ahead."""

import math
from collections.abc import Hashable
from typing import Any

from collab.communication.call.calls import Call, Signature
from collab.communication.checks import wording
from collab.communication.dtypes import STORAGE

#: A rank's signature, its line, what it offers the others, and whether it has `check` on.
Description = tuple[Signature, str, Any, bool]


def require_survivable(call: Call, descriptions: dict[int, Description]) -> None:
    """Signatures differ. That passes only if no rank wants checks, and no library would mind."""
    strict = any(check for *_, check in descriptions.values())
    if strict or len({_on_the_wire(call, each[0]) for each in descriptions.values()}) > 1:
        raise wording.mismatch(call, {rank: each[:2] for rank, each in descriptions.items()})


def _on_the_wire(call: Call, signature: Signature) -> Hashable:
    name, shape, dtype, op, root, path, _ = signature
    if shape is None or dtype is None or call.route.move is not None:
        return signature  # with no data, the description is all that there is to the call
    count, itemsize = math.prod(n for n in shape if n != "*"), STORAGE[dtype].itemsize
    if op is None:
        return name, root, path, count * itemsize
    # NCCL picks its algorithm by the dtype and the op, and collab its own way by what is trusted.
    way = (dtype, op) if "nccl" in path else call.route.backend.reduces(name, dtype, op)
    return name, root, path, count, itemsize, way
