"""`score_batch` and `extract_batch`: one job for each input, then the tables."""

import logging
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from stainline.engine.common.choices import CoordsUnit
from stainline.engine.common.directory_lock import DirectoryLock, lock_directory
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import remove_stale_files
from stainline.engine.common.tables import normalise_cell
from stainline.engine.inputs.batch_plan import BatchPlan, filter_sources, plan_batch
from stainline.engine.inputs.clinical import ClinicalValues
from stainline.engine.inputs.cohort import (
    CellsByColumn,
    attach_clinical_values,
    attach_resolutions,
    read_labels,
)
from stainline.engine.inputs.discovery import Source, find_sources
from stainline.engine.inputs.exclusions import EXCLUSION_COLUMNS, EXCLUSIONS_FILE, ExclusionLog
from stainline.engine.inputs.input_filter import ACCEPT_ALL, InputFilter
from stainline.engine.inputs.table_mapping import DEFAULT_MAPPING, TableMapping
from stainline.engine.results import writers
from stainline.engine.results.case_index import CaseEntry, read_case_index, write_case_index
from stainline.engine.results.cases import CaseResult
from stainline.engine.results.report_ledger import remove_report
from stainline.engine.results.result import RESULT_FORMAT, ResultRecord, SlideResult
from stainline.engine.scoring import earlier_results
from stainline.engine.scoring.batch_cases import CaseCollector, make_case_entry
from stainline.engine.scoring.batch_runner import BatchObserver, JobExecutor, Shard, run_jobs
from stainline.engine.scoring.case_bags import BagFeatureStore
from stainline.engine.scoring.duplicates import find_patient_conflicts
from stainline.engine.scoring.job import CompletedJobs, Job, JobOutcome
from stainline.engine.scoring.scorer import Scorer
from stainline.engine.scoring.scorer_info import ScorerInfo

log = logging.getLogger(__name__)

_SCORE_TABLES = {
    "slides.csv": writers.SLIDE_COLUMNS,
    "patients.csv": writers.PATIENT_COLUMNS,
    EXCLUSIONS_FILE: EXCLUSION_COLUMNS,
}
_EXTRACT_TABLES = {"extract.csv": writers.SLIDE_COLUMNS}


def score_batch(
    scorer: Scorer | JobExecutor,
    inputs: Sequence[Path],
    output_directory: Path,
    *,
    slide_table: Path | None = None,
    clini_table: Path | None = None,
    table_mapping: TableMapping = DEFAULT_MAPPING,
    input_filter: InputFilter = ACCEPT_ALL,
    shard: Shard | None = None,
    overwrite: bool = False,
    observer: BatchObserver | None = None,
) -> list[SlideResult]:
    """Write `slides.csv`, `details/`, `left-out.csv` and, with a slide table, `patients.csv`.

    A shard writes only its details. A later run without `shard` reuses them, and writes the tables.
    Unless `overwrite`, a run that would drop or replace another slide's result is refused.
    """
    info, observer = scorer.info, observer or BatchObserver()
    info.require_heads()
    exclusions, discovered = ExclusionLog(), find_sources(inputs, skip=output_directory / "details")
    plan = plan_batch(discovered, input_filter, slide_table, table_mapping, exclusions)
    exclusions.log_warnings()
    labels = _read_target_labels(info, clini_table, table_mapping) if clini_table else {}
    plan, values = _attach_clinical_inputs(info, plan, clini_table, table_mapping)
    store = writers.DetailsStore(output_directory.absolute())
    jobs, slides_csv = (
        _create_score_jobs(plan, values, store, info),
        output_directory / "slides.csv",
    )
    excluded = [s for s in discovered if input_filter.is_excluded(s.name, s.path.absolute())]
    with _lock_output("score", info, output_directory, shard) as lock:
        statuses = _check_earlier_run(slides_csv, jobs, overwrite=overwrite)
        if not overwrite:
            names = (source.name for source in (*plan.sources, *excluded))
            earlier_results.require_earlier_rows(slides_csv, statuses, names)
        _clear_tables(output_directory, _SCORE_TABLES)
        completed_jobs = run_jobs(scorer, jobs, lock, shard, observer)
        if shard:
            return _collect_results(completed_jobs)
        directories = [store.get_output_path(job.source) for job in jobs]
        with closing(CaseCollector(plan.patients, directories, info, observer)) as collector:
            outcomes = _collect_outcomes(completed_jobs, collector)
            conflicts = find_patient_conflicts(outcomes, plan.patients, info.manifest.targets)
            results, cases = collector.finish_cases(conflicts)
        entries = [make_case_entry(p, results) for p in (*plan.patients, *plan.absent_patients)]
        _remove_outdated_report(output_directory, statuses, outcomes, results, entries)
        _update_records(store, plan.sources, outcomes, results, conflicts.keys())
        write_case_index(output_directory, entries)
        _write_score_tables(output_directory, info, results, cases, labels, exclusions, slide_table)
    return results


def extract_batch(
    scorer: Scorer | JobExecutor,
    inputs: Sequence[Path],
    output_directory: Path,
    *,
    slide_table: Path | None = None,
    table_mapping: TableMapping = DEFAULT_MAPPING,
    input_filter: InputFilter = ACCEPT_ALL,
    shard: Shard | None = None,
    overwrite: bool = False,
    coords_unit: CoordsUnit = "um",
    observer: BatchObserver | None = None,
) -> list[SlideResult]:
    """Write `<name>.h5` for each input and, unless this is a shard, `extract.csv`.

    The table also lists the feature files of earlier runs.
    """
    scorer.info.require_encoder()
    assert scorer.info.manifest.encoder
    discovered = find_sources(inputs, skip=output_directory)
    sources = [s for s in discovered if s.kind != "features" or s.path in inputs] or discovered
    sources = [sources[i] for i in filter_sources(sources, input_filter, ExclusionLog())]
    if slide_table:
        sources = attach_resolutions(slide_table, sources, table_mapping, required=True)
    store = writers.FeatureStore(
        output_directory.absolute(), scorer.info.manifest.encoder.input_px, coords_unit
    )
    jobs = [Job("extract", source.make_absolute(), store) for source in sources]
    extract_csv = output_directory / "extract.csv"
    with _lock_output("extract", scorer.info, output_directory, shard) as lock:
        _check_earlier_run(extract_csv, jobs, overwrite=overwrite)
        _clear_tables(output_directory, _EXTRACT_TABLES)
        results = _collect_results(run_jobs(scorer, jobs, lock, shard, observer or BatchObserver()))
        if not shard:
            rows = [*store.load_other_results(sources), *results]
            writers.write_slides_table(extract_csv, rows, ())
    return results


def _read_target_labels(info: ScorerInfo, table: Path, mapping: TableMapping) -> CellsByColumn:
    names = list(dict.fromkeys(target.biomarker for target in info.manifest.targets))
    labels = read_labels(table, names, mapping, required=False)
    if unknown := [name for name in names if name not in labels]:
        log.warning("Targets without a column in %s: %s", table, ", ".join(unknown))
    return labels


def _attach_clinical_inputs(
    info: ScorerInfo, plan: BatchPlan, table: Path | None, mapping: TableMapping
) -> tuple[BatchPlan, dict[Source, ClinicalValues]]:
    names = list(dict.fromkeys(item.name for t in info.manifest.targets for item in t.clinical))
    if not names:
        return plan, {}
    if not (table and plan.patients):
        raise StainlineError(
            f"the heads in {info.path} also take {', '.join(names)}; "
            "give those with --clini-table and --slide-table"
        )
    sources, values = attach_clinical_values(table, names, plan.sources, plan.patients, mapping)
    return replace(plan, sources=sources), values


def _create_score_jobs(
    plan: BatchPlan,
    values: Mapping[Source, ClinicalValues],
    store: writers.DetailsStore,
    info: ScorerInfo,
) -> list[Job]:
    pooled_store = (
        BagFeatureStore(store.output_directory, info) if info.has_whole_bag_heads else store
    )
    slide_counts = {index: len(p.slide_indices) for p in plan.patients for index in p.slide_indices}
    return [
        Job(
            "score",
            source.make_absolute(),
            pooled_store if slide_counts.get(index, 1) > 1 else store,
            values.get(source),
            every_tile=slide_counts.get(index, 1) > 1,
            has_tumour=plan.has_tumour.get(index),
            pending=index in slide_counts,
        )
        for index, source in enumerate(plan.sources)
    ]


@contextmanager
def _lock_output(
    command: str, info: ScorerInfo, output_directory: Path, shard: Shard | None
) -> Iterator[DirectoryLock]:
    """Shards share the lock if they have the same bundle and shard count."""
    if shard:
        command += f" --shard I/{shard[1]} (bundle {info.digest[:12]})"
    with lock_directory(output_directory, command, shared=bool(shard)) as lock:
        if (output_directory / writers.SERVICE_DATABASE_FILENAME).exists():
            raise StainlineError(
                f"{output_directory} is the output directory of `stainline serve`; "
                "choose another -o"
            )
        yield lock
        lock.require_linked()


def _check_earlier_run(table: Path, jobs: Sequence[Job], *, overwrite: bool) -> dict[str, str]:
    """Return the status of each slide in the earlier run's `table`."""
    with suppress(FileNotFoundError):  # Another shard is clearing it.
        writers.require_own_tables({table: writers.SLIDE_COLUMNS})
    statuses = earlier_results.read_earlier_statuses(table)
    earlier_results.require_usable_input(jobs, statuses, table.parent)
    if statuses and not overwrite:
        earlier_results.require_same_slides(jobs)
    return statuses


def _clear_tables(output_directory: Path, tables: Mapping[str, Sequence[str]]) -> None:
    with suppress(FileNotFoundError):  # Another shard is clearing them too.
        writers.clear_tables({output_directory / name: tables[name] for name in tables})
    remove_stale_files(output_directory)


def _collect_outcomes(
    completed_jobs: CompletedJobs, collector: CaseCollector | None = None
) -> list[JobOutcome]:
    """Return the outcomes in the order of their jobs."""
    outcomes = {}
    with closing(completed_jobs):
        for index, outcome in completed_jobs:
            outcomes[index] = outcome
            if collector:
                collector.add_result(index, outcome.result)
    return [outcomes[index] for index in range(len(outcomes))]


def _collect_results(completed_jobs: CompletedJobs) -> list[SlideResult]:
    return [outcome.result for outcome in _collect_outcomes(completed_jobs)]


def _remove_outdated_report(
    output_directory: Path,
    earlier_statuses: Mapping[str, str],
    outcomes: Sequence[JobOutcome],
    results: list[SlideResult],
    entries: list[CaseEntry],
) -> None:
    """Without an earlier table, a shard or an interrupted run may have changed any result."""
    is_current = False
    with suppress(StainlineError):  # The case index is damaged.
        is_current = (
            earlier_statuses.keys() == {normalise_cell(result.slide) for result in results}
            and results == [o.record.result if o.reused else None for o in outcomes]
            and entries == read_case_index(output_directory)
        )
    if not is_current and remove_report(directory := output_directory / "report"):
        log.warning("Removed the outdated report in %s; run `report` again", directory)


def _update_records(
    store: writers.DetailsStore,
    sources: Sequence[Source],
    outcomes: Sequence[JobOutcome],
    results: Sequence[SlideResult],
    conflict_indices: Container[int],
) -> None:
    for index, (outcome, result) in enumerate(zip(outcomes, results, strict=True)):
        if result != outcome.record.result:
            key = "" if index in conflict_indices else outcome.record.key  # Never reused.
            store.update_record(sources[index], ResultRecord(RESULT_FORMAT, key, result))


def _write_score_tables(
    output_directory: Path,
    info: ScorerInfo,
    results: Sequence[SlideResult],
    cases: Mapping[str, CaseResult],
    labels: CellsByColumn,
    exclusions: ExclusionLog,
    slide_table: Path | None,
) -> None:
    targets, triage = info.manifest.targets, info.config.triage
    writers.write_slides_table(output_directory / "slides.csv", results, targets, triage=triage)
    if slide_table:
        writers.write_patients_table(output_directory / "patients.csv", cases, targets, labels)
    for result in results:
        if result.is_excluded:
            exclusions.add_entry("slide", result.slide, result.notes[0])
    if slide_table or exclusions.rows:
        exclusions.write_csv(output_directory)
