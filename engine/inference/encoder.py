"""The bundle's encoder at one precision, checked against PyTorch's known answers."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from stainline.engine.bundle.feature_space import FeatureSpace
from stainline.engine.bundle.loader import Bundle
from stainline.engine.bundle.manifest import MAX_FEATURE_ERROR, GraphEntry, Parity
from stainline.engine.common.arrays import Floats, Pixels
from stainline.engine.common.choices import Precision
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.timing import StageTimer
from stainline.engine.inference.runners import Runner, Runtime
from stainline.engine.preprocessing.preprocessor import TilePreprocessor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Encoder:
    runner: Runner
    precision: Precision
    input_px: int
    note: str = ""
    """Set if this precision has not passed the parity gate."""

    def __call__(self, tiles: Pixels) -> Floats:
        return self.runner(tiles)[0]

    def make_preprocessor(self, space: FeatureSpace, timer: StageTimer) -> TilePreprocessor:
        """At fp32, the reference precision, reduced-scale decoding is disabled too."""
        assert space.recipe
        return TilePreprocessor(space.recipe, self.input_px, self.precision == "fp32", timer)

    def measure_error(self, tiles: Pixels, expected: Floats) -> float:
        """Return the largest relative error of any tile."""
        return compute_relative_error(self(tiles), expected)


def compute_relative_error(actual: Floats, expected: Floats) -> float:
    """Return the largest error of the vectors along the last axis; infinite if any is NaN."""
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return float(np.where(np.isnan(errors), np.inf, errors).max())


def load_encoder(
    bundle: Bundle, graphs: Mapping[Precision, GraphEntry], runtime: Runtime, precision: str
) -> Encoder:
    """`auto` selects the fastest precision that passed the parity gate and the known answers."""
    if precision == "auto":
        passed = {name for name, graph in graphs.items() if graph.parity and graph.parity.passed}
        for name in runtime.fast_precisions[:-1]:
            try:
                if name in passed:
                    return _load_verified_encoder(bundle, graphs[name], runtime, name)
            except StainlineError as error:
                log.warning("%s; trying a higher precision", error)
        precision = "fp32"
    for name, graph in graphs.items():
        if name == precision:
            return _load_verified_encoder(bundle, graph, runtime, name)
    hint = "; int8 needs `export --calibration`" if precision == "int8" else ""
    raise StainlineError(
        f"{bundle.path} has no {precision} encoder, only {', '.join(graphs)}{hint}"
    )


def _load_verified_encoder(
    bundle: Bundle, graph: GraphEntry, runtime: Runtime, precision: Precision
) -> Encoder:
    tiles, features = bundle.known_answers["tiles"], bundle.known_answers["features"]
    runner = runtime.load_graph(bundle.path / graph.file, precision)
    note = _format_parity_note(precision, graph.parity)
    encoder = Encoder(runner, precision, tiles.shape[1], note)
    # Back ends round differently, so allow twice the error at export. Faults are far larger.
    min_tolerance = 0.002 if precision == "fp32" else MAX_FEATURE_ERROR
    tolerance = max(2 * graph.parity.known_answer_error, min_tolerance) if graph.parity else 0.05
    if (error := encoder.measure_error(tiles, features)) > tolerance:
        raise StainlineError(
            f"{runtime.name} at {precision} misses the known answers by {error:.2%}"
        )
    return encoder


def _format_parity_note(precision: Precision, parity: Parity | None) -> str:
    if parity is None:
        return f"{precision} was never measured against the parity gate"
    return "" if parity.passed else f"{precision} failed the parity gate: {parity}"
