"""Launches the kernels of kernels.cu on CuPy's current stream. A call never waits for them."""

from functools import cache
from importlib.resources import files
from typing import Any

import cupy
import numpy as np

from collab.communication.dtypes import Array
from collab.compression.onebit.stage import Stage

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
def _module() -> Any:
    source = files(__package__).joinpath("kernels.cu").read_text()
    return cupy.RawModule(code=source, options=("--std=c++17",))


@cache
def _kernel(name: str) -> Any:
    return _module().get_function(f"onebit_{name}")


class _Launch:
    """What every launch for one stage needs, worked out once."""

    def __init__(self, stage: Stage, ranks: int) -> None:
        most = max(_MOST_THREAD_BLOCKS // stage.rows, 1)
        self.grid = (max(min(-(-stage.length // (4 * _THREADS)), most), 1), stage.rows)
        self.scales_grid = (min(-(-stage.blocks // (_THREADS // 32)), most), stage.rows)
        self.scratch = cupy.zeros(2 + self.grid[0] * self.grid[1], np.float64)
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

    def encode(self, x: Array, message: Array) -> None:
        self._compress(self._worker, message, "encode", x, _DTYPES[x.dtype])

    def serve(self, received: Array, reply: Array) -> None:
        self._compress(self._server, reply, "serve", received)

    def decode(self, gathered: Array, out: Array) -> None:
        worker, server = self._worker, self._server
        state = (*worker.arrays(), *server.arrays(), np.int64(server.count))
        self._launch[worker]("decode", gathered, out, _DTYPES[out.dtype], *state)

    @property
    def finite(self) -> bool:
        return not int(self._launch[self._worker].scratch.view(np.int32)[1])

    def squared_error(self, stage: Stage) -> float:
        launch = self._launch[stage]
        launch("squared_error", stage.old.values, stage.old.scales)
        return float(launch.scratch[1])

    def _compress(self, stage: Stage, message: Array, name: str, *source: Any) -> None:
        launch, new = self._launch[stage], stage.new
        launch(name, *source, *stage.arrays(), message)
        if not stage.shared_scale:
            launch("block_scales", new.values, new.scales, message, grid=launch.scales_grid)
