"""The CPU stands in for the GPU, so torch must choose for it the kernels that a GPU would get."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from collab.communication import source_lines
from collab.torch_private import dispatch
from collab.training.alerts import module_of

NO_GPU = 'a dry run has no GPU, and "cpu" stands in for it: write comm.device for the device'


def _attention(*args: Any, **options: Any) -> Tensor:
    """With dropout, the fifth argument, the CPU would store all the scores."""
    args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
    return torch.ops.aten.scaled_dot_product_attention.default.decompose(*args, **options)


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """One kernel, and a mask of bytes."""
    return torch.native_dropout(x, p, train)[0] if train and p else x


@contextmanager
def choosing_like_a_gpu() -> Iterator[None]:
    def autocast(
        self: Any,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        *args: Any,
        **options: Any,
    ) -> None:
        if enabled and device_type != "cpu":  # it would leave everything in float32
            raise ValueError(f"{NO_GPU}, in autocast too\n  at {source_lines.where()}")
        real_autocast(self, device_type, dtype, enabled, *args, **options)

    real_autocast = torch.autocast.__init__
    with (
        dispatch.replacing(scaled_dot_product_attention=_attention, dropout=_dropout),
        dispatch.foreach_by_default(),
        dispatch.without_whole_layers(),
        patch.object(torch.autocast, "__init__", autocast),
    ):
        try:
            yield
        except Exception as error:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            if module_of(frames[-1]).startswith("torch.cuda"):
                raise ValueError(f"{NO_GPU}\n  at {source_lines.of_error(error)}") from error
            raise
