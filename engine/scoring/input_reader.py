"""One input's features and provenance, from its feature file or through a pipeline."""

from dataclasses import dataclass, field, replace
from typing import Self

from stainline import __version__
from stainline.engine.bundle.score_error import estimate_score_error
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.provenance import Provenance
from stainline.engine.common.timing import ProgressCallback, StageTimer
from stainline.engine.features.accumulator import TileSampler
from stainline.engine.features.feature_file import Features, read_features
from stainline.engine.features.pipeline import Pipeline
from stainline.engine.inputs.discovery import CHANGED_INPUT_MESSAGE, Source
from stainline.engine.inputs.tile_directory import require_one_slide
from stainline.engine.qc.evaluator import QcEvaluator
from stainline.engine.qc.tumour_sampler import TumourSampler
from stainline.engine.results.reader import decode_record
from stainline.engine.results.result import SlideResult
from stainline.engine.scoring.scorer_info import ScorerInfo


@dataclass
class InputReader:
    """Triage and rescoring call `extract_features` more than once. Use it as a context manager."""

    source: Source
    info: ScorerInfo
    qc_evaluator: QcEvaluator
    tumour_sampler: TumourSampler | None
    timer: StageTimer
    progress: ProgressCallback | None
    for_scoring: bool
    """False for `extract`, whose files must support any later scoring options."""
    provenance: Provenance = field(init=False)
    """Updated at each step, so that a failed input also has provenance."""

    def __post_init__(self) -> None:
        self.provenance = Provenance(
            version=__version__,
            bundle_digest=self.info.digest,
            bundle_path=self.info.path.absolute(),
            input_path=self.source.path.absolute(),
            device=self.info.device,
            backend=self.info.backend,
        )

    def __enter__(self) -> Self:
        self.source.require_usable()
        self._initial_signature = self.source.read_signature()
        return self

    def __exit__(self, *_: object) -> None:
        if self.tumour_sampler:
            self.tumour_sampler.close()

    def extract_features(
        self, pipeline: Pipeline | None, sampling: TileSampler | None = None
    ) -> SlideResult:
        """Return a result with the status `extracted`. Raises `StainlineError`."""
        if self.source.kind == "features" and self.for_scoring:
            features, origin = self._read_feature_file()
        else:
            features, origin = self._encode_tiles(pipeline, sampling)
        if self.source.read_signature() != self._initial_signature:
            raise StainlineError(CHANGED_INPUT_MESSAGE)
        layout, tile_count = features.layout, len(features.values)
        self.provenance = replace(self.provenance, tile_um=layout.tile_um, tile_px=layout.tile_px)
        if tile_count or not self.for_scoring:  # QC reports the cause of an empty bag.
            features.require_valid()
        score_error = estimate_score_error(
            self.info.manifest,
            features.precision,
            on_cpu=origin.device in (None, "cpu"),
            tile_count=tile_count,
        )
        return SlideResult(
            self.source.name,
            "extracted",
            tiles=tile_count,
            precision=features.precision,
            damaged_mm2=features.damaged_mm2,
            unscanned_share=origin.unscanned_share or 0.0,
            score_error=score_error if self.for_scoring else 0.0,
            scanner_model=origin.scanner_model or "",
            features=features,
        ).add_note(features.note)

    def add_tumour_estimate(self, features: Features) -> Features:
        return self.tumour_sampler.add_estimate(features) if self.tumour_sampler else features

    def _read_feature_file(self) -> tuple[Features, Provenance]:
        """Return the features, and the provenance of their extraction."""
        with self.timer("open"):
            features = read_features(self.source.path)
        self.info.manifest.space.require_compatible(features.space, needed_by="the heads")
        if not features.record_json:
            return features, Provenance()
        extraction = decode_record(features.record_json).result
        return features, replace(
            extraction.typed_provenance,
            scanner_model=extraction.scanner_model,
            unscanned_share=extraction.unscanned_share,
        )

    def _encode_tiles(
        self, pipeline: Pipeline | None, sampling: TileSampler | None
    ) -> tuple[Features, Provenance]:
        self.info.require_encoder()
        assert pipeline
        if self.source.kind == "tiles":
            require_one_slide(self.source.files)
        config = self.info.config
        needs_metrics = config.qc or not self.for_scoring
        collector = self.qc_evaluator.make_metrics_collector() if needs_metrics else None
        features, mapping = pipeline.extract_features(
            self.source, config.mpp, self.timer, self.progress, collector, sampling
        )
        self.provenance = Provenance.from_mapping(self.provenance.to_mapping() | mapping)
        return self.add_tumour_estimate(features), self.provenance
