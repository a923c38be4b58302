"""Traffic that passes collab by, and so could be mistaken for logged or paced."""

import sys
import weakref
from typing import Any

from collab.communication import source_lines

_warned_of: "weakref.WeakSet[Any]" = weakref.WeakSet()


def warn_of_unseen_traffic() -> None:
    """Once for each default process group that is not collab's."""
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return
    if dist.group.WORLD in _warned_of or (backend := dist.get_backend()) == "collab":
        return
    _warned_of.add(dist.group.WORLD)
    source_lines.warn(
        f"torch.distributed runs on {'its own backends' if backend == 'undefined' else backend}, "
        "whose traffic collab does not see: stock DDP, FSDP and dist.* calls are neither logged "
        'nor slowed by a link. For that, call collab.init_torch(backend="collab"), or start the '
        "script with collab run."
    )
