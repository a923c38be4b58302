"""Launches the kernels of the .cu files on CuPy's current stream. A call never waits for them."""

from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from collab.communication.device import current_gpu
from collab.communication.dtypes import Array
from collab.compression._kernels.onebit.stage import TENSOR, AdamStep, Stage

_THREADS = 256
# Fixed, and not fitted to the device, so that sums are added in one order on every GPU.
_MOST_THREAD_BLOCKS = 8192
_DTYPES = {
    np.dtype(dtype): np.int32(code) for code, dtype in enumerate(("float32", "float16", "uint16"))
}
_SETTINGS = np.dtype(
    [(name, np.int64) for name in ("count", "length", "block", "blocks")]
    + [(name, np.int32) for name in ("rms", "shared_scale", "keep", "ranks")]
)


@cache
def _kernel(name: str) -> Any:
    file = "adam.cu" if name in ("encode_momentum", "update") else "kernels.cu"
    source, common = (files(__package__).joinpath(f).read_text() for f in (file, "common.cuh"))
    # Pasted in, because CuPy's cache would not notice a change in an included file.
    return current_gpu().kernel(source.replace('#include "common.cuh"', common), f"onebit_{name}")


def _table(step: AdamStep) -> tuple[Array, np.int32]:
    return step.tensors, np.int32(step.tensors.size // TENSOR.itemsize)


class _Launch:
    """What every launch for one stage needs, worked out once."""

    def __init__(self, stage: Stage, ranks: int) -> None:
        most = max(_MOST_THREAD_BLOCKS // stage.rows, 1)
        self.grid = (max(min(-(-stage.length // (4 * _THREADS)), most), 1), stage.rows)
        self.scales_grid = (min(-(-stage.blocks // (_THREADS // 32)), most), stage.rows)
        self.scratch = stage.xp.zeros(2 + self.grid[0] * self.grid[1], np.float64)
        cut = (stage.count, stage.length, stage.block, stage.blocks)
        # CuPy passes a NumPy array of one element by value, as a struct.
        self.settings = np.array(
            [(*cut, stage.rms, stage.shared_scale, stage.keep, ranks)], _SETTINGS
        )

    def __call__(self, name: str, *arguments: Any, grid: tuple[int, int] | None = None) -> None:
        _kernel(name)(grid or self.grid, (_THREADS,), (*arguments, self.scratch, self.settings))


class CudaKernels:
    def __init__(self, worker: Stage, server: Stage) -> None:
        self._worker, self._server = worker, server
        self._launch = {stage: _Launch(stage, worker.rows) for stage in (worker, server)}

    def prepare(self, dtype: np.dtype) -> None:
        _kernel("encode")

    def prepare_adam(self, step: AdamStep) -> AdamStep:
        """The step with its table on the device, as bytes."""
        _kernel("encode")
        _kernel("update")
        return step._replace(tensors=self._worker.xp.asarray(step.tensors.view(np.uint8)))

    def encode_momentum(self, step: AdamStep, message: Array) -> None:
        momentum = (step.exp_avg, step.packed, np.int32(step.packed.size > 0))
        self._compress(self._worker, message, "encode_momentum", *_table(step), *momentum)

    def encode(self, x: Array, message: Array) -> None:
        self._compress(self._worker, message, "encode", x, _DTYPES[x.dtype])

    def serve(self, received: Array, reply: Array) -> None:
        self._compress(self._server, reply, "serve", received)

    def decode(self, gathered: Array, out: Array) -> None:
        self._finish("decode", gathered, out, _DTYPES[out.dtype])

    def update(self, gathered: Array, step: AdamStep) -> None:
        state = (step.exp_avg, step.denominator, np.int32(step.unpack))
        self._finish("update", gathered, *_table(step), *state)

    @property
    def finite(self) -> bool:
        return not int(self._launch[self._worker].scratch.view(np.int32)[1])

    def squared_error(self, stage: Stage) -> float:
        launch = self._launch[stage]
        launch("squared_error", stage.old.values, stage.old.scales)
        return float(launch.scratch[1])

    def _finish(self, name: str, *arguments: Any) -> None:
        worker, server = self._worker, self._server
        state = (*worker.arrays(), *server.arrays(), np.int64(server.count))
        self._launch[worker](name, *arguments, *state)

    def _compress(self, stage: Stage, message: Array, name: str, *source: Any) -> None:
        launch, new = self._launch[stage], stage.new
        launch(name, *source, *stage.arrays(), message)
        if not stage.shared_scale:
            launch("block_scales", new.values, new.scales, message, grid=launch.scales_grid)
