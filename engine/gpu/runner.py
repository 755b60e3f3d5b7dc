"""Runs an encoder on a GPU, through fixed buffers that are bound to the back end once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from stainline.engine.common.arrays import Floats
from stainline.engine.common.choices import Precision
from stainline.engine.common.errors import StainlineError
from stainline.engine.gpu.cuda import DeviceArray, Gpu
from stainline.engine.inference.runners import Runner

ENCODER_BATCH_SIZES = (64, 256)
"""The pipeline chooses one of these, and `stainline build --for` builds a plan for each."""


class GpuBackend(Protocol):
    name: str
    precisions: Sequence[Precision]
    """Fastest first, ending with float32."""

    def bind_buffers(
        self, gpu: Gpu, graph: Path, precision: Precision, tiles: DeviceArray, features: DeviceArray
    ) -> Callable[[], None]:
        """Return a function that enqueues inference on the stream that is current now."""


@dataclass(frozen=True)
class GpuRuntime:
    """Each runner is bound to the stream that is current during `load_graph`."""

    gpu: Gpu
    backend: GpuBackend
    input_px: int
    width: int
    batch_size: int
    """Constant, because a CUDA graph has fixed shapes and cuDNN tunes itself for each shape."""

    @property
    def name(self) -> str:
        return self.backend.name

    @property
    def fast_precisions(self) -> Sequence[Precision]:
        return self.backend.precisions

    def load_graph(self, graph: Path, precision: Precision, /) -> Runner:
        if precision not in self.fast_precisions:
            raise StainlineError(
                f"{self.name} on a GPU runs {', '.join(self.fast_precisions)}, not {precision}"
            )
        xp, batch_size = self.gpu.xp, self.batch_size
        inputs = xp.zeros((batch_size, self.input_px, self.input_px, 3), np.uint8)
        outputs = xp.zeros((batch_size, self.width), np.float32)
        launch = self.backend.bind_buffers(self.gpu, graph, precision, inputs, outputs)

        def run_encoder(batch: DeviceArray, /) -> list[Floats]:
            tiles = xp.asarray(batch)
            features = xp.empty((len(tiles), self.width), np.float16)  # The host casts slowly.
            for start in range(0, len(tiles), batch_size):
                # In a partial batch, the rows after `count` hold stale data and are ignored.
                count = min(batch_size, len(tiles) - start)
                inputs[:count] = tiles[start : start + count]
                launch()
                features[start : start + count] = outputs[:count]
            return [self.gpu.download(features)]

        return run_encoder
