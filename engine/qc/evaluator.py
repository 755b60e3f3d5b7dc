"""A bundle's QC models: loading them, verifying their known answers, and applying them."""

import numpy as np

from stainline.engine.bundle.loader import Bundle
from stainline.engine.common.arrays import Floats, Mask, compute_sigmoid
from stainline.engine.common.errors import StainlineError
from stainline.engine.features.feature_file import Features
from stainline.engine.features.tumour_estimate import TumourEstimate
from stainline.engine.inference.runners import Runner, Runtime
from stainline.engine.inputs.clinical import ClinicalValues
from stainline.engine.preprocessing.tile_metrics import TileMetricsCollector
from stainline.engine.qc.checks import compute_required_count, run_qc_checks, select_usable_tiles
from stainline.engine.qc.novelty import NoveltyDetector
from stainline.engine.qc.quality import QcResult
from stainline.engine.qc.tumour_sampler import PixelClassifier

TUMOUR_THRESHOLD = 0.5

_BLOCK_TILE_COUNT = 256


class QcEvaluator:
    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        manifest = bundle.manifest
        runner = self._tumour_runner = _load_qc_model(bundle, runtime, "tumour")
        self._matter_runner = _load_qc_model(bundle, runtime, "matter")
        self._false_positive_rate = manifest.qc["tumour"].false_positive_rate if runner else 0.0
        self.pixel_classifier: PixelClassifier | None = None
        if runner and (spec := manifest.qc["tumour"].pixels):
            self.pixel_classifier = PixelClassifier(spec, runner, self._false_positive_rate)
            self._tumour_runner = None  # It takes pixels, not features.
        targets = [target for target in manifest.targets if target.model == "attmil"]
        self._novelty_detectors = [NoveltyDetector.from_target(t, bundle.path) for t in targets]

    def make_metrics_collector(self) -> TileMetricsCollector:
        return TileMetricsCollector(self._matter_runner)

    def predict_tumour(self, features: Floats) -> Floats | None:
        """Return each tile's tumour probability, or None without a classifier on features."""
        if not (classify := self._tumour_runner):
            return None
        starts = range(0, len(features), _BLOCK_TILE_COUNT)
        blocks = (features[start : start + _BLOCK_TILE_COUNT] for start in starts)
        logits = np.concatenate([[], *(classify(b.astype(np.float32))[0] for b in blocks)])
        return compute_sigmoid(logits)

    def detect_tumour(
        self, features: Features, tumour: Floats | None, quality: QcResult | None
    ) -> bool:
        """Whether the bundle's classifier gives evidence of tumour. False without a classifier.

        With QC off (`quality` is None), an input too small for the minimum area counts if most
        of it is tumour.
        """
        if quality:
            return any(f.check == "tumour" and f.state == "passed" for f in quality.findings)
        evidence = self._select_evidence(features, tumour)
        if isinstance(evidence, str):
            return False
        if isinstance(evidence, TumourEstimate):
            count, total = evidence.count_bounds[0], evidence.population_count
            required_count = compute_required_count(
                features, evidence.false_positive_rate, evidence.cells_per_tile
            )
        else:
            usable = select_usable_tiles(features)
            count, total = int((evidence & usable).sum()), int(usable.sum())
            required_count = compute_required_count(features, self._false_positive_rate)
        return count >= required_count or (not features.sample and 2 * count > total)

    def assess_quality(
        self, features: Features, tumour: Floats | None, values: ClinicalValues | None
    ) -> QcResult:
        detectors = self._novelty_detectors if len(features.values) else []
        distances = {d.target.name: d.compute_distance(features.values, values) for d in detectors}
        evidence = self._select_evidence(features, tumour)
        return run_qc_checks(features, evidence, distances, self._false_positive_rate)

    def _select_evidence(
        self, features: Features, tumour: Floats | None
    ) -> Mask | TumourEstimate | str:
        """Return the tumour tiles, or a pixel classifier's estimate, or why there is neither."""
        if tumour is not None:
            return tumour >= TUMOUR_THRESHOLD
        estimate = features.tumour_estimate
        if not self.pixel_classifier:
            return estimate or "the bundle has no tumour classifier"
        spec = self.pixel_classifier.spec
        if estimate and estimate.classifier_sha256 == spec.sha256:
            return estimate
        return (
            f"the tumour classifier needs tissue at {spec.max_mpp:g} um/px or finer, or a feature "
            "file that was extracted with it"
        )


def _load_qc_model(bundle: Bundle, runtime: Runtime, name: str) -> Runner | None:
    if not (model := bundle.manifest.qc.get(name)):
        return None
    runner, answers = runtime.load_graph(bundle.path / model.graph, "fp32"), bundle.known_answers
    if not np.allclose(runner(answers[f"{name}_input"])[0], answers[name], rtol=1e-3, atol=1e-3):
        raise StainlineError(
            f"the {name} model misses the bundle's known answers; export {bundle.path} again"
        )
    return runner
