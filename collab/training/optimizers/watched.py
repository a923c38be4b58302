"""An optimizer that knows whether anybody outside has its state.

After the freeze the momentum is signs and a scale, and a fused step is quickest if it stays so.
Whoever reads `optimizer.state` may keep or edit tensors, so from then on each step writes them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from collab.training.optimizers.blocks import Block


class WatchedOptimizer(torch.optim.Optimizer):
    _main: Block
    _watched = False

    @property
    def state(self) -> Any:
        self._watched = True
        return self._state

    @state.setter
    def state(self, state: Any) -> None:
        vars(self)["state"] = state  # where torch's load_state_dict puts it too

    @property
    def _state(self) -> Any:
        """The state, up to date, for a use that hands none of its tensors out."""
        if hasattr(self, "_main") and self._main.momentum:
            self._main.momentum.unpack()
        return vars(self)["state"]

    @contextmanager
    def _only_copying(self) -> Iterator[None]:
        watched = self._watched
        try:
            yield
        finally:
            self._watched = watched
