"""What the state_dict() of every reducer, optimizer and hook has in common."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from collab.communication.dtypes import Array
from collab.compression.compressor import to_host

_PIECE = 1 << 28  # elements; the pickle protocol of torch.save stops at 4 GiB a string


def require_saved_by(state: Any, key: str, owner: str, version: int) -> None:
    """Refuse a state unless it has this format version, and names `owner` under `key`."""
    if not isinstance(state, Mapping) or key not in state:
        raise ValueError(f"this is not a state_dict() of {owner}")
    if state.get("version") != version:
        raise ValueError(
            f"this state has format version {state.get('version')!r}, and this release of collab "
            f"reads version {version}"
        )
    if state[key] != owner:
        raise ValueError(f"this state was saved by {state[key]}, not by {owner}")


def to_bytes(array: Array) -> list[bytes]:
    values = to_host(array).astype("<f4", copy=False)
    return [values[at : at + _PIECE].tobytes() for at in range(0, values.size, _PIECE)]


def from_bytes(pieces: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(pieces), "<f4").astype(np.float32, copy=False)
