"""The parity gate: each precision of the encoder against PyTorch float32."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx

from stainline.engine.bundle.manifest import Parity
from stainline.engine.common import optional_imports
from stainline.engine.common.arrays import Floats, Pixels
from stainline.engine.common.choices import Precision
from stainline.engine.common.device import count_usable_cores
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.inference.encoder import Encoder, compute_relative_error
from stainline.engine.inference.pooling import softmax
from stainline.engine.inference.runners import CpuRuntime
from stainline.export.quantisation.int8 import convert_to_float_arithmetic
from stainline.models.heads.task import HeadEnsemble

if TYPE_CHECKING:
    from stainline.export.onnx_encoder import OnnxEncoder
    from stainline.models.encoders.pretrained import TileEncoder


class ParityGate:
    """Compares graphs with PyTorch on `samples`, which holds one array of tiles per input."""

    def __init__(
        self,
        encoder: "TileEncoder | OnnxEncoder",
        ensembles: Sequence[HeadEnsemble],
        samples: list[Pixels],
        known_tiles: Pixels,
    ) -> None:
        self._input_px, self._ensembles, self._samples = encoder.input_px, ensembles, samples
        self._expected_features = [encoder.encode_tiles(tiles) for tiles in samples]
        self.known_tiles, self.known_features = known_tiles, encoder.encode_tiles(known_tiles)

    def measure_parity(
        self, graph: Path | bytes, precision: Precision, *, simulate_int8: bool = False
    ) -> Parity | None:
        """Run the graph on the engine's CPU runtime. Return None if that lacks `precision`.

        `simulate_int8` is for TensorRT's graph, whose parity must not depend on this CPU's kernels.
        """
        runtime = CpuRuntime.from_backend(thread_count=count_usable_cores())
        if not runtime.can_run(precision):
            return None
        if simulate_int8:
            assert isinstance(graph, Path)
            graph = convert_to_float_arithmetic(onnx.load(graph)).SerializeToString()
        encoder = Encoder(runtime.load_graph(graph, precision), precision, self._input_px)
        with closing(ThreadPool(runtime.thread_count, backlog=4 * runtime.thread_count)) as pool:
            features = [np.concatenate(list(pool.map(encoder, t[:, None]))) for t in self._samples]
        means = [
            np.stack([bag.mean(axis=0) for bag in bags])
            for bags in (features, self._expected_features)
        ]
        stored_features: list[Floats] = [bag.astype(np.float16) for bag in features]
        probability_errors = [
            np.abs(
                _compute_probabilities(ensemble, stored_features)
                - _compute_probabilities(ensemble, self._expected_features)
            ).max()
            for ensemble in self._ensembles
        ]
        is_widened = simulate_int8 or (
            precision == "fp16" and "fp16" not in runtime.fast_precisions
        )
        return Parity(
            feature_error=_clamp_error(compute_relative_error(*means)),
            probability_error=_clamp_error(float(np.max(probability_errors)))
            if probability_errors
            else None,
            known_answer_error=_clamp_error(
                encoder.measure_error(self.known_tiles, self.known_features)
            ),
            measured_on=f"{runtime.name}, {optional_imports.get_cpu_name()}"
            + (", widened to float32" if is_widened else ""),
        )


def _clamp_error(error: float) -> float:
    """Limit `error` to 1, because JSON has neither infinity nor NaN."""
    return error if error < 1 else 1.0


def _compute_probabilities(ensemble: HeadEnsemble, bags: Sequence[Floats]) -> Floats:
    return np.stack([softmax(ensemble.compute_logits(bag), axis=1).mean(axis=0) for bag in bags])
