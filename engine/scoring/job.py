"""The job for one input: hash it while computing its result, or reuse one, and save that."""

import hashlib
import re
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Literal

import msgspec
from msgspec.structs import replace

from stainline import __version__
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.provenance import Provenance
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.common.storage import compute_content_digests
from stainline.engine.common.timing import ProgressCallback
from stainline.engine.inputs.batch_plan import NO_TUMOUR_REASON
from stainline.engine.inputs.clinical import ClinicalValues
from stainline.engine.inputs.discovery import CHANGED_INPUT_MESSAGE, Source
from stainline.engine.results import writers
from stainline.engine.results.cases import decide_slide
from stainline.engine.results.result import RESULT_FORMAT, ResultRecord, SlideResult
from stainline.engine.scoring.scorer import Scorer
from stainline.engine.scoring.scorer_info import ScorerInfo


@dataclass(frozen=True)
class JobOutcome:
    result: SlideResult
    """The result without its arrays."""
    record: ResultRecord
    """The stored record. If it was reused, its calls may differ from those of `result`."""
    reused: bool = False
    bytes_digest: str = ""
    """The digest of the input's bytes, without its file names."""


CompletedJobs = Generator[tuple[int, JobOutcome]]
"""The index and outcome of each of a batch's jobs, in order of completion."""


@dataclass(frozen=True)
class Job:
    method: Literal["score", "extract"]
    source: Source
    store: writers.OutputStore
    clinical: ClinicalValues | None = None
    every_tile: bool = False
    """Disables triage, whose interval is not valid for a slide that is pooled with others."""
    has_tumour: bool | None = None
    """The slide table's statement. False excludes the slide."""
    pending: bool = False
    """Whether its case is decided later. Until then, neither result nor store has a rule-out."""

    def run(self, scorer: Scorer, progress: ProgressCallback | None = None) -> JobOutcome:
        """Save the result immediately, so that it does not wait for a slower job ahead of it."""
        source = self.source
        if self.has_tumour is False:
            return self._save_result("", SlideResult.from_exclusion(source.name, NO_TUMOUR_REASON))
        try:
            source.require_usable()
            previous, signature = self.store.load_record(source), source.read_signature()
        except (StainlineError, OSError) as error:
            return self.record_failure(str(error))
        keywords: dict[str, object] = {} if self.clinical is None else {"clinical": self.clinical}
        if scorer.info.config.triage:
            keywords["every_tile"] = self.every_tile
        compute_result = partial(
            getattr(scorer, self.method), source, progress=progress, **keywords
        )
        is_reusable = previous and (previous.result.ok or previous.result.bags)
        with ThreadPoolExecutor(1) as executor:
            hashing = executor.submit(compute_content_digests, source.files)
            # Only the decision to reuse a result has to wait for the hash.
            result = None if is_reusable else compute_result()
        try:
            content_digest, bytes_digest = hashing.result()
            if result and source.read_signature() != signature:
                return self.record_failure(CHANGED_INPUT_MESSAGE)
        except OSError as error:
            return self.record_failure(str(error))
        key = _compute_cache_key(scorer.info, content_digest, source.mpp, *keywords.values())
        if previous and is_reusable and previous.key == key:
            result = self._apply_calls(previous.result, scorer.info)
            return JobOutcome(result, previous, True, bytes_digest)
        result = result or compute_result()
        digests = Provenance(content_digest=content_digest, bytes_digest=bytes_digest)
        result = replace(result, provenance=result.provenance | digests.to_mapping())
        return self._save_result(key, self._apply_calls(result, scorer.info), bytes_digest)

    def record_failure(self, cause: str, code: ReasonCode = ReasonCode.INVALID_INPUT) -> JobOutcome:
        return self._save_result("", SlideResult.from_failure(self.source.name, cause, code))

    def _apply_calls(self, result: SlideResult, info: ScorerInfo) -> SlideResult:
        """Decide the calls. The tumour statement changes no score, so the cache key omits it."""
        if self.method == "extract":
            return result
        tumour_confirmed = bool(self.has_tumour) or info.config.tumour_confirmed
        result = replace(result, tumour_confirmed=tumour_confirmed, patient_id="")
        return decide_slide(result, pending=self.pending)

    def _save_result(self, key: str, result: SlideResult, bytes_digest: str = "") -> JobOutcome:
        timestamp = Provenance(scored_at=datetime.now(UTC))
        result = replace(result, provenance=result.provenance | timestamp.to_mapping())
        self.store.save_result(self.source, key, result)
        result = result.drop_arrays()
        return JobOutcome(result, ResultRecord(RESULT_FORMAT, key, result), False, bytes_digest)


def _compute_cache_key(
    info: ScorerInfo, content_digest: str, mpp: float | None, *job_options: object
) -> str:
    """Hash everything that a result depends on, including GPU models but not indices or count."""
    device = ", ".join(dict.fromkeys(re.sub(r"cuda:\d+", "cuda:0", info.device).split(", ")))
    settings: list[object] = [device, info.backend, info.decoder, info.precision]
    settings += [mpp, info.config.mpp, info.config.qc, info.config.tumour_only]
    identity = [content_digest, info.digest, settings, __version__, *job_options]
    return hashlib.sha256(msgspec.json.encode(identity)).hexdigest()
