"""From an input to a result, in this process. `Scorer` runs it in a worker."""

import logging
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from stainline.engine.bundle.loader import Bundle
from stainline.engine.bundle.score_error import estimate_score_error
from stainline.engine.common.errors import NotAssessableError, StainlineError
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.common.timing import QUEUE_STAGE, ProgressCallback, StageTimer
from stainline.engine.features.pipeline import Pipeline
from stainline.engine.inference.heads import load_heads
from stainline.engine.inputs.clinical import ClinicalValues, encode_clinical_values
from stainline.engine.inputs.discovery import Source, SourceLike, resolve_source
from stainline.engine.qc.evaluator import QcEvaluator
from stainline.engine.qc.tumour_sampler import TumourSampler
from stainline.engine.results.cases import decide_slide
from stainline.engine.results.result import SlideResult
from stainline.engine.results.rules import load_rules
from stainline.engine.scoring.classifier import SlideClassifier
from stainline.engine.scoring.config import DEFAULT_CONFIG, ScoringConfig
from stainline.engine.scoring.execution_plan import (
    load_pipeline_at_precision,
    plan_execution,
    plan_first_pass,
)
from stainline.engine.scoring.input_reader import InputReader
from stainline.engine.scoring.scorer_info import ScorerInfo
from stainline.engine.scoring.triage import Triage, add_exact_intervals, check_triage_support

log = logging.getLogger(__name__)


class InProcessScorer:
    """A loaded bundle and the threads that run it. Its interface is that of `Scorer`."""

    def __init__(
        self, bundle: str | os.PathLike[str], config: ScoringConfig = DEFAULT_CONFIG, **options: Any
    ) -> None:
        self.config = config = config.apply_options(**options)
        self.bundle = Bundle.from_directory(Path(bundle))
        if config.tumour_only:
            _require_feature_classifier(self.bundle)
        worker_count = config.requested_device.worker_count
        self.pool = ThreadPool(worker_count, backlog=3 * worker_count)
        self.execution_plan = plan = plan_execution(self.bundle, self.pool, config)
        self.pipeline = plan.pipeline
        self.encoder = self.pipeline.encoder if self.pipeline else None
        self.heads = load_heads(self.bundle, plan.head_runtime, self.pool)
        self._qc_evaluator = QcEvaluator(self.bundle, plan.head_runtime)
        self._classifier = SlideClassifier(
            self.heads, load_rules(self.bundle), self._qc_evaluator, self.pool, config
        )
        self._triage = self._load_triage() if config.triage else None
        self._fp32_pipeline: Pipeline | None = None
        self._fp32_lock = threading.Lock()
        self.info = ScorerInfo(
            path=self.bundle.path,
            manifest=self.bundle.manifest,
            digest=self.bundle.digest,
            config=config,
            device=plan.device,
            backend=plan.backend,
            decoder=plan.decoder,
            precision=self.encoder.precision if self.encoder else None,
            workers=worker_count,
            gpu_error=plan.gpu_error,
        )

    def score(
        self,
        source: SourceLike,
        *,
        clinical: ClinicalValues | None = None,
        progress: ProgressCallback | None = None,
        timer: StageTimer | None = None,
        every_tile: bool = False,
        tumour_confirmed: bool | None = None,
        rescore: bool = True,
    ) -> SlideResult:
        """Without `rescore`, a score near its threshold is kept, and is `Undetermined`."""
        self.info.require_heads()

        def score_all_tiles(reader: InputReader, pipeline: Pipeline | None) -> SlideResult:
            result = self._classifier(reader.extract_features(pipeline), clinical, reader.timer)
            return add_exact_intervals(result) if self.config.triage else result

        def score_input(reader: InputReader) -> SlideResult:
            for head in self.heads:  # Invalid values must fail before the slide is read.
                encode_clinical_values(head.target.clinical, clinical)
            has_pixels = reader.source.kind != "features"
            if self._triage and has_pixels and not every_tile:
                result = self._triage(reader, clinical)
            else:
                result = score_all_tiles(reader, self.pipeline)
            if not (rescore and _is_near_threshold(result)):
                return result
            if not has_pixels:
                return result.add_note("for a call, extract it again with --precision fp32")
            note = f"scored again at fp32, as the {result.precision} score was near the threshold"
            result = score_all_tiles(reader, self._get_fp32_pipeline(reader.timer))
            return result.add_note(note, ReasonCode.RESCORED_AT_FP32)

        result = self._process_input(source, score_input, progress, timer, for_scoring=True)
        if tumour_confirmed is None:
            tumour_confirmed = self.config.tumour_confirmed
        return decide_slide(replace(result, tumour_confirmed=tumour_confirmed))

    def extract(
        self,
        source: SourceLike,
        *,
        progress: ProgressCallback | None = None,
        timer: StageTimer | None = None,
    ) -> SlideResult:
        self.info.require_encoder()
        extract_input = partial(InputReader.extract_features, pipeline=self.pipeline)
        return self._process_input(source, extract_input, progress, timer, for_scoring=False)

    def close(self) -> None:
        self.pool.close()
        for pipeline in filter(None, (self.pipeline, self._fp32_pipeline)):
            pipeline.close()
        if self._triage and self._triage.first_pass:
            self._triage.first_pass.pipeline.close()

    def __str__(self) -> str:
        return str(self.info)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _process_input(
        self,
        given: SourceLike,
        process: Callable[[InputReader], SlideResult],
        progress: ProgressCallback | None,
        timer: StageTimer | None,
        *,
        for_scoring: bool,
    ) -> SlideResult:
        """The job boundary: any exception in `process` becomes a result without a call."""
        source, timer, start = resolve_source(given), timer or StageTimer(), time.perf_counter()
        sampler = self._create_tumour_sampler(source, timer, for_scoring=for_scoring)
        reader = InputReader(
            source, self.info, self._qc_evaluator, sampler, timer, progress, for_scoring
        )
        try:
            with reader:
                result = process(reader)
        except NotAssessableError as error:
            result = SlideResult(source.name, "not-assessable", tiles=0).mark_not_assessable(
                error.code, str(error), error.action if for_scoring else ""
            )
        except StainlineError as error:
            result = SlideResult.from_failure(source.name, str(error), error.code)
        except Exception as error:
            log.debug("%s failed", source.path, exc_info=True)
            cause = f"{type(error).__name__}: {error}"
            result = SlideResult.from_failure(source.name, cause, ReasonCode.INTERNAL_ERROR)
        return replace(
            result,
            seconds=time.perf_counter() - start - timer.seconds.pop(QUEUE_STAGE, 0.0),
            stage_seconds=dict(timer.seconds),
            provenance=reader.provenance.to_mapping(),
        )

    def _load_triage(self) -> Triage | None:
        if not self.pipeline:
            return None
        manifest, first_pass = self.bundle.manifest, None
        if self.config.precision == "auto" and not check_triage_support(manifest.targets):
            first_pass = plan_first_pass(self.bundle, self.pool, self.config, self.execution_plan)
        precision, on_cpu = self.pipeline.encoder.precision, self.execution_plan.device == "cpu"
        error = estimate_score_error(manifest, precision, on_cpu=on_cpu)
        return Triage(self._classifier, self.pipeline, error, first_pass)

    def _get_fp32_pipeline(self, timer: StageTimer) -> Pipeline:
        """Load on first use, in `QUEUE_STAGE`: a TensorRT build can exceed the stall timeout."""
        with timer(QUEUE_STAGE), self._fp32_lock:
            self._fp32_pipeline = self._fp32_pipeline or load_pipeline_at_precision(
                self.bundle, self.pool, self.config, self.execution_plan, "fp32"
            )
            return self._fp32_pipeline

    def _create_tumour_sampler(
        self, source: Source, timer: StageTimer, *, for_scoring: bool
    ) -> TumourSampler | None:
        """An extracted file may be scored with or without QC, so its estimate must support both."""
        classifier, recipe = self._qc_evaluator.pixel_classifier, self.bundle.manifest.space.recipe
        if not (classifier and recipe):
            return None
        settle_majority = not (for_scoring and self.config.qc)
        return TumourSampler(
            classifier, source, recipe, self.pool, timer, settle_majority=settle_majority
        )


def _require_feature_classifier(bundle: Bundle) -> None:
    if "tumour" not in bundle.manifest.qc:
        raise StainlineError(f"{bundle.path} has no tumour classifier; `export --qc` adds one")
    if bundle.manifest.qc["tumour"].pixels:
        raise StainlineError(
            "--tumour-only needs the class of every tile, and the tumour classifier in "
            f"{bundle.path} only samples tiles; export it with one from `train-qc tumour`"
        )


def _is_near_threshold(result: SlideResult) -> bool:
    """Return whether float32 could change a call. A triage interval already includes that error."""
    if result.status != "scored" or ReasonCode.TRIAGE_ESTIMATE in result.reason_codes:
        return False
    return result.score_error > 0 and any(
        abs(result.probabilities[f"{target}_{rule.positive}"] - rule.threshold)
        <= result.score_error
        for target, rule in result.rules.items()
        if rule.threshold is not None
    )
