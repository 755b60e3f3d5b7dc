"""Processing of a claimed slide, which either stores a current result or requeues the slide."""

import errno
import logging
import shutil
import time
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from pathlib import Path

from msgspec import structs

from stainline import __version__
from stainline.engine.common.provenance import Provenance
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.common.retry import RETRY_POLICY, RetryLayer
from stainline.engine.inputs.discovery import Source
from stainline.engine.results.cases import decide_slide
from stainline.engine.results.result import RESULT_FORMAT, ResultRecord, SlideResult
from stainline.engine.results.writers import write_details
from stainline.engine.scoring.job import Job
from stainline.engine.scoring.scorer import Scorer
from stainline.service import drift, queue, result_store
from stainline.service.case_tracker import CaseTracker
from stainline.service.database import Database
from stainline.service.file_signatures import SlideFiles
from stainline.service.settings import ServiceSettings
from stainline.service.slide_identity import update_affected_cases
from stainline.service.slide_rows import PendingState, SlideRow, set_state

log = logging.getLogger(__name__)

_RETRY_DELAY_S = 1.0
_FILE_BUSY_ERRNOS = (errno.EBUSY, errno.ETXTBSY)
"""An SMB share returns these while the scanner has the file open."""
_NUMERIC_LIBRARIES = (
    *("cupy", "imagecodecs", "numba", "numpy", "onnxruntime", "opencv", "openslide-bin"),
    *("openvino", "pillow", "simplejpeg", "tensorrt"),
)


class _SourceChangedError(Exception):
    """The slide's file signatures differ from those with which it was queued."""


@dataclass
class _InMemoryStore:
    """An `OutputStore` for one record, so that nothing is written before the files are verified."""

    record: ResultRecord | None = None

    def get_output_path(self, source: Source) -> Path:
        return source.path

    def load_record(self, source: Source) -> ResultRecord | None:
        return self.record

    def save_result(self, source: Source, key: str, result: SlideResult) -> None:
        self.record = ResultRecord(RESULT_FORMAT, key, result)


@dataclass(frozen=True)
class JobProcessor:
    settings: ServiceSettings
    scorer: Scorer
    tracker: CaseTracker

    def process_job(self, database: Database, slide: SlideRow) -> None:
        start_time = time.time()
        try:
            key, result = _compute_result(self.scorer, slide)
        except _SourceChangedError:
            return _requeue_job(database, slide, "arriving", self.settings.settle_s)
        except OSError as error:
            return _requeue_job(database, slide, "unreachable", _RETRY_DELAY_S, str(error))
        result = _complete_provenance(result, self.scorer, slide.path)
        if _is_same_outcome(slide, key, result):
            self._restore_result(database, slide, result.drop_arrays())
        else:
            self._store_result(database, slide, key, result, start_time)

    def _restore_result(self, database: Database, slide: SlideRow, result: SlideResult) -> None:
        """Make the latest result current again. The statement about tumour may have changed."""
        assert slide.result_id
        with database.begin_transaction():
            if queue.release_job(database, slide.id):
                result_store.update_result(database, slide, result)
                result_store.make_current(database, slide.id, slide.result_id, result)
                update_affected_cases(database, self.tracker, slide.id)

    def _store_result(
        self, database: Database, slide: SlideRow, key: str, result: SlideResult, start_time: float
    ) -> None:
        """Write the details, then commit. After a crash in between, the next try replaces them."""
        output_directory, version = self.settings.output_directory, slide.version + 1
        directory = result_store.get_details_directory(output_directory, slide.id, version)
        shutil.rmtree(directory, ignore_errors=True)
        write_details(directory, key, result)
        result = result.drop_arrays()
        with database.begin_transaction():
            if not queue.release_job(database, slide.id):
                shutil.rmtree(directory)
                # A rename may have used `version`.
                return result_store.mark_details_stale(database, slide.id)
            result_id = result_store.add_result(database, slide, key, result, start_time)
            # Drift is measured for each slide alone, since a pending case has no rule-out.
            decided = decide_slide(result)
            drift.record_result(database, result_id, decided, supersedes=slide.result_id)
            log.info("%r: %s", slide.label, "excluded" if result.is_excluded else result.status)
            update_affected_cases(database, self.tracker, slide.id)


def _compute_result(scorer: Scorer, slide: SlideRow) -> tuple[str, SlideResult]:
    """Return the cache key and the result, which has no rule-out until its case is decided.

    Raises `_SourceChangedError`, or OSError if the files are unreachable.
    """
    if result := _get_result_without_scoring(slide):
        return "", result
    store, source = _InMemoryStore(), _resolve_unchanged_source(slide)
    # A patient conflict is never reused, since it may have been resolved.
    if slide.result and ReasonCode.PATIENT_CONFLICT not in slide.result.reason_codes:
        store.save_result(source, slide.key, slide.result)
    # A slide with an accession may be pooled later, which a triage estimate does not allow.
    every_tile = slide.accession is not None
    job = Job(
        "score", source, store, every_tile=every_tile, has_tumour=slide.has_tumour, pending=True
    )
    for _ in range(2):
        outcome = job.run(scorer)
        _resolve_unchanged_source(slide)
        if RetryLayer.SERVICE not in map(RETRY_POLICY.get, outcome.result.reason_codes):
            break
        _require_files_closed(source)
    assert store.record
    return store.record.key, outcome.result if outcome.reused else store.record.result


def _get_result_without_scoring(slide: SlideRow) -> SlideResult | None:
    name = slide.identity_path.name
    if slide.filtered:
        return SlideResult.from_exclusion(name, "excluded by --include or --exclude")
    if slide.has_tumour is False:
        cause = "excluded, because it was submitted with has_tumour false"
        return SlideResult.from_exclusion(name, cause)
    if slide.note:  # Set after `queue.UNREACHABLE_TIMEOUT_S`.
        return SlideResult.from_failure(name, f"its files cannot be reached: {slide.note}")
    if slide.tries > queue.MAX_TRIES:
        cause = f"set aside: the service went down {queue.MAX_TRIES} times while scoring it"
        return SlideResult.from_failure(name, cause, ReasonCode.WORKER_LOST)
    return None


def _resolve_unchanged_source(slide: SlideRow) -> Source:
    files = SlideFiles.from_path(slide.path)
    if files.combined_signature != slide.signature:
        raise _SourceChangedError
    return replace(files.source, name=slide.identity_path.name, mpp=slide.mpp)


def _require_files_closed(source: Source) -> None:
    try:
        for file in source.files:
            file.open("rb").close()
    except OSError as error:
        if error.errno in _FILE_BUSY_ERRNOS:
            raise


def _complete_provenance(result: SlideResult, scorer: Scorer, path: Path) -> SlideResult:
    """A result from a crashed worker has no provenance of its own."""
    defaults = Provenance(
        version=__version__,
        bundle_digest=scorer.info.digest,
        input_path=path,
        device=scorer.info.device,
        backend=scorer.info.backend,
        libraries=_format_library_versions(),
    )
    return structs.replace(result, provenance=defaults.to_mapping() | result.provenance)


@cache
def _format_library_versions() -> str:
    """Return the names and versions of the installed libraries that affect a score."""
    installed = {f"{package.name} {package.version}" for package in metadata.distributions()}
    return ", ".join(sorted(name for name in installed if name.startswith(_NUMERIC_LIBRARIES)))


def _is_same_outcome(slide: SlideRow, key: str, result: SlideResult) -> bool:
    """True after a file was only touched or copied again, which is no correction."""
    if not slide.result or (slide.key, slide.result.status) != (key, result.status):
        return False
    # A scored result's codes depend on its case.
    return result.ok or slide.result.reason_codes == result.reason_codes


def _requeue_job(
    database: Database, slide: SlideRow, state: PendingState, delay_s: float, note: str = ""
) -> None:
    with database.begin_transaction():
        if queue.release_job(database, slide.id):
            set_state(database, slide.id, state, delay_s=delay_s, note=note)
