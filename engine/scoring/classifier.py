"""From an input's features to its probabilities and QC result, the evidence for its calls."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from msgspec.structs import replace

from stainline.engine.common.arrays import Floats, Mask
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.common.timing import StageTimer
from stainline.engine.features.feature_file import Features
from stainline.engine.inference.heads import Head
from stainline.engine.inference.pooling import Bag, TileScores
from stainline.engine.inputs.clinical import ClinicalValues
from stainline.engine.qc.evaluator import TUMOUR_THRESHOLD, QcEvaluator
from stainline.engine.qc.quality import QcResult
from stainline.engine.results.decision import Rule
from stainline.engine.results.result import SlideResult, compute_probabilities
from stainline.engine.scoring.config import ScoringConfig


@dataclass(frozen=True)
class SlideClassifier:
    heads: list[Head]
    rules: dict[str, Rule]
    qc_evaluator: QcEvaluator
    pool: ThreadPool
    config: ScoringConfig

    def __call__(
        self, result: SlideResult, clinical: ClinicalValues | None, timer: StageTimer
    ) -> SlideResult:
        """Run QC and the heads on `result.features`, which must be valid or empty."""
        features = result.features
        assert features
        for rule in self.rules.values():
            if rule.origin == "site" and rule.tumour_only != self.config.tumour_only:
                preposition = "without" if self.config.tumour_only else "with"
                raise StainlineError(
                    f"this site's threshold was calibrated {preposition} --tumour-only"
                )
        evaluator, quality = self.qc_evaluator, None
        with timer("qc"):
            tumour = evaluator.predict_tumour(features.values)
            if self.config.qc:
                quality = evaluator.assess_quality(features, tumour, clinical)
        bag_mask = self.select_bag_tiles(features, tumour)
        bags, tile_scores = {}, {}
        for head in self.heads if bag_mask.any() else ():
            with timer("heads"):
                outputs = self._run_head(head, features.values, bag_mask, clinical, timer)
            bags[head.target.name], tile_scores[head.target.name] = outputs
        result = replace(
            result,
            qc=quality,
            tumour=tumour,
            rules=self.rules,
            tumour_detected=evaluator.detect_tumour(features, tumour, quality),
            probabilities=compute_probabilities(self.rules, bags),
            bags=bags,
            tile_scores=tile_scores,
        )
        if failure := _find_failure(features, quality, bag_mask):
            return result.mark_not_assessable(*failure)
        result = replace(result, status="scored").add_note(_describe_threshold_origins(self.rules))
        if quality:
            result = result.add_note(_describe_skipped_checks(quality))
        else:
            result = result.add_note("QC was off", ReasonCode.QC_OFF)
        if self.config.tumour_only:
            result = result.add_note("tumour tiles only", ReasonCode.TUMOUR_ONLY)
        return result

    def select_bag_tiles(self, features: Features, tumour: Floats | None) -> Mask:
        """Return the mask of the tiles that the heads pool."""
        if self.config.tumour_only and tumour is not None:
            return tumour >= TUMOUR_THRESHOLD
        return np.ones(len(features.values), bool)

    def _run_head(
        self,
        head: Head,
        values: Floats,
        bag_mask: Mask,
        clinical: ClinicalValues | None,
        timer: StageTimer,
    ) -> tuple[Bag, TileScores]:
        heartbeat = partial(timer.send_heartbeat, "heads")
        bag, tiles = head(values, self.pool, clinical, heartbeat)
        if bag_mask.all():
            return bag, tiles
        bag, bag_tiles = head(values[bag_mask], self.pool, clinical, heartbeat)
        attention = np.zeros(len(values))
        attention[bag_mask] = bag_tiles.attention
        return bag, TileScores(attention, tiles.probability)


def _find_failure(
    features: Features, quality: QcResult | None, bag_mask: Mask
) -> tuple[ReasonCode, str, str] | None:
    """Return the code, cause and action of an input that is not assessable."""
    if quality and (failure := quality.failure):
        cause = f"excluded, {failure.detail}" if failure.other_stain else failure.detail
        return failure.reason_code, cause, failure.action or ""
    if not len(bag_mask):
        return ReasonCode.NO_TISSUE, "no tissue: there are no usable tiles", ""
    if not bag_mask.any():
        return ReasonCode.QC_TUMOUR, "no tumour tiles", ""
    if not features.space.encoder_digest:
        cause = "the file does not name its encoder (`extractor`), so that cannot be checked"
        return ReasonCode.UNKNOWN_ENCODER, cause, ""
    return None


def _describe_threshold_origins(rules: dict[str, Rule]) -> str:
    origins = {
        name: f"from this site ({rule.site}, scanner {rule.scanner})"
        if rule.origin == "site"
        else "from training"
        for name, rule in rules.items()
        if rule.threshold is not None
    }
    if len({*origins.values()}) == 1:
        return f"threshold {origins.popitem()[1]}"
    return ", ".join(f"{name} threshold {origin}" for name, origin in origins.items())


def _describe_skipped_checks(quality: QcResult) -> str:
    names = [finding.check for finding in quality.findings if finding.state == "not checked"]
    return f"{', '.join(names)} not checked" if names else ""
