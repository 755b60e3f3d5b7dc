"""Runs a batch's jobs, here or on an executor, and reports each outcome as it completes."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol, runtime_checkable

from stainline.engine.common.directory_lock import DirectoryLock, make_removal_error
from stainline.engine.common.tables import normalise_key
from stainline.engine.results.cases import CaseResult
from stainline.engine.results.result import SlideResult
from stainline.engine.scoring.job import CompletedJobs, Job
from stainline.engine.scoring.scorer import Scorer
from stainline.engine.scoring.scorer_info import ScorerInfo

MAX_CONCURRENT_JOBS = 4
"""One input each is opened, waits for the encoder, is encoded, and is classified and written."""

Shard = tuple[int, int]
"""The shard's number, from 1, and the shard count."""


@runtime_checkable
class JobExecutor(Protocol):
    """Runs a batch's jobs elsewhere, as a Ray cluster does."""

    info: ScorerInfo

    def run_jobs(self, jobs: Sequence[Job], output_directory: Path) -> CompletedJobs: ...


class BatchObserver:
    """Receives a batch's progress events. This base class ignores them."""

    def report_start(self, input_count: int) -> None: ...
    def report_progress(self, name: str, done_count: int, tile_count: int) -> None: ...
    def report_result(self, result: SlideResult, *, reused: bool) -> None: ...
    def report_case(self, patient_id: str, case: CaseResult) -> None: ...
    def report_conflict(self, result: SlideResult) -> None:
        """`result` replaces a reported one, because several patients have copies of its slide."""


def run_jobs(
    scorer: Scorer | JobExecutor,
    jobs: Sequence[Job],
    lock: DirectoryLock,
    shard: Shard | None,
    observer: BatchObserver,
) -> CompletedJobs:
    """Run the jobs of `shard`. The indices that are yielded count only those jobs."""
    shard_number, shard_count = shard or (1, 1)
    jobs = _flag_name_collisions(jobs)[shard_number - 1 :: shard_count]
    observer.report_start(len(jobs))
    completed_jobs = (
        scorer.run_jobs(jobs, lock.path.parent)
        if isinstance(scorer, JobExecutor)
        else _run_local_jobs(scorer, jobs, observer)
    )
    saved_jobs = []
    with closing(completed_jobs):
        for index, outcome in completed_jobs:
            lock.require_linked()
            observer.report_result(outcome.result, reused=outcome.reused)
            saved_jobs += [jobs[index]] * outcome.result.ok
            yield index, outcome
    for job in saved_jobs:  # `rm -r DIR/*` leaves the lock file.
        if not (path := job.store.get_output_path(job.source)).exists():
            raise make_removal_error(path)


def _run_local_jobs(scorer: Scorer, jobs: Sequence[Job], observer: BatchObserver) -> CompletedJobs:
    pool = ThreadPoolExecutor(MAX_CONCURRENT_JOBS, thread_name_prefix="stainline")
    try:
        indices = {
            pool.submit(job.run, scorer, partial(observer.report_progress, job.source.name)): index
            for index, job in enumerate(jobs)
        }
        for future in as_completed(indices):
            yield indices[future], future.result()
    finally:  # After Ctrl-C, the pool does not wait: closing the scorer ends the running jobs.
        pool.shutdown(wait=False, cancel_futures=True)


def _flag_name_collisions(jobs: Sequence[Job]) -> list[Job]:
    """Return `jobs` with `error` set on the sources that would share an output path."""
    output_names = [normalise_key(job.store.get_output_path(job.source).name) for job in jobs]
    counts, checked = Counter(output_names), list(jobs)
    for index, job in enumerate(jobs):
        if counts[output_names[index]] > 1:
            error = f"{job.source.path} has the same name as another input"
            checked[index] = replace(job, source=replace(job.source, error=error))
    return checked
