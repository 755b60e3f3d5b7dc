"""Scoring from the smallest sample and fastest precision that determine the calls and QC."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from stainline.engine.bundle.manifest import Target
from stainline.engine.common.arrays import Ints
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.features.feature_file import Features
from stainline.engine.features.pipeline import Pipeline
from stainline.engine.features.sampling import order_tiles
from stainline.engine.inputs.clinical import ClinicalValues
from stainline.engine.preprocessing.tile_layout import TileLayout
from stainline.engine.results.result import SlideResult, TriageEstimate
from stainline.engine.scoring import early_stopping
from stainline.engine.scoring.classifier import SlideClassifier
from stainline.engine.scoring.execution_plan import Int8FirstPass
from stainline.engine.scoring.input_reader import InputReader


def check_triage_support(targets: Sequence[Target]) -> str:
    """Return why triage cannot sample tiles for `targets`, or "" if it can."""
    if any(target.pooling == "extremes" for target in targets):
        return "Chowder's score depends on the most extreme tiles"
    for target in targets:
        if target.pooling == "whole-bag" or target.model == "clam-mb":
            return f"the {target.model} heads of {target.name} give no error bound for a sample"
    return "no target has a threshold" * all(target.threshold is None for target in targets)


@dataclass(frozen=True)
class Triage:
    classifier: SlideClassifier
    pipeline: Pipeline
    score_error: float
    """The bound on the error in a probability at the precision of `pipeline`."""
    first_pass: Int8FirstPass | None = None

    def __call__(self, reader: InputReader, clinical: ClinicalValues | None) -> SlideResult:
        if cause := check_triage_support([head.target for head in self.classifier.heads]):
            extracted = reader.extract_features(self.pipeline)
            return add_exact_intervals(self.classifier(extracted, clinical, reader.timer), cause)
        result = self._run_pass(reader, clinical, self.first_pass) if self.first_pass else None
        result = result or self._run_pass(reader, clinical, None)
        assert result
        return result

    def _run_pass(
        self, reader: InputReader, clinical: ClinicalValues | None, first_pass: Int8FirstPass | None
    ) -> SlideResult | None:
        """Encode growing samples. Return None if `first_pass` does not determine the calls."""
        pipeline, error = (first_pass or self).pipeline, (first_pass or self).score_error

        def sample_tiles(
            layout: TileLayout, candidate_count: int, get_features: Callable[[], Features]
        ) -> Iterator[Ints]:
            def should_stop() -> bool:
                with reader.timer("triage"):
                    features = get_features()
                    if first_pass and self._is_near_threshold(features, clinical, error):
                        return True
                    return bool(self._compute_certain_intervals(features, reader, clinical, error))

            order = order_tiles(layout, candidate_count)
            parts = early_stopping.iterate_samples(order, should_stop)
            if first_pass:  # It never reads every tile: QC has no error margin on a whole slide.
                return islice(parts, len(early_stopping.get_sample_sizes(candidate_count)))
            return parts

        result = reader.extract_features(pipeline, sample_tiles)
        assert result.features
        if not result.features.sample:
            if first_pass:
                return None
            return add_exact_intervals(self.classifier(result, clinical, reader.timer))
        intervals = self._compute_certain_intervals(result.features, reader, clinical, error)
        if not intervals:
            return None
        return _add_estimated_intervals(self.classifier(result, clinical, reader.timer), intervals)

    def _is_near_threshold(
        self, features: Features, clinical: ClinicalValues | None, error: float
    ) -> bool:
        """Return whether a score is within `error` of its threshold: more tiles would not help."""
        for head in self.classifier.heads if len(features.values) else ():
            target = head.target
            outputs = head.compute_tile_outputs(features.values, self.classifier.pool, clinical)
            score, _ = early_stopping.compute_score_interval(target, *outputs, None)
            if target.threshold is not None and abs(score - target.threshold) < error:
                return True
        return False

    def _compute_certain_intervals(
        self, features: Features, reader: InputReader, clinical: ClinicalValues | None, error: float
    ) -> dict[str, early_stopping.ScoreInterval]:
        """Return the intervals by target, or {} unless every call is certain and QC passes."""
        classifier, sample, intervals = self.classifier, features.sample, {}
        qc = classifier.qc_evaluator
        tumour = qc.predict_tumour(features.values)
        bag = features.values[classifier.select_bag_tiles(features, tumour)]
        if not len(bag):
            return {}
        for head in classifier.heads:
            target = head.target
            outputs = head.compute_tile_outputs(bag, classifier.pool, clinical)
            low, high = early_stopping.compute_score_interval(target, *outputs, sample)
            intervals[target.name] = max(low - error, 0.0), min(high + error, 1.0)
            if not early_stopping.is_call_certain(target, intervals[target.name], sample):
                return {}
        if classifier.config.qc and qc.assess_quality(features, tumour, clinical).failure:
            return {}
        features = reader.add_tumour_estimate(features)  # Last, because it reads pixels.
        has_classes = tumour is not None or features.tumour_estimate is not None
        if has_classes and not qc.detect_tumour(features, tumour, None):
            return {}
        return intervals


def add_exact_intervals(result: SlideResult, cause: str = "") -> SlideResult:
    """Add zero-width intervals, for a result from every tile at the run's own precision."""
    scores = {
        name: result.probabilities[f"{name}_{rule.positive}"]
        for name, rule in result.rules.items()
        if result.probabilities
    }
    triaged = TriageEstimate(result.tiles or 0, {name: (p, p) for name, p in scores.items()})
    note = cause and f"triage read every tile, since {cause}"
    return replace(result, triage=triaged).add_note(note)


def _add_estimated_intervals(
    result: SlideResult, intervals: dict[str, early_stopping.ScoreInterval]
) -> SlideResult:
    assert result.features and result.features.sample and result.tiles
    used_count, tiles = result.tiles, round(result.tiles / result.features.sample.fraction)
    return replace(result, tiles=tiles, triage=TriageEstimate(used_count, intervals)).add_note(
        f"estimated by triage from {used_count} of about {tiles} tiles", ReasonCode.TRIAGE_ESTIMATE
    )
