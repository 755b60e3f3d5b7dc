"""Reading and running an experiment file: a grid of targets, models and cohorts.

docs/experiments.md has its keys.
"""

import logging
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import msgspec

from stainline.analysis.stats.intervals import compute_mean_interval
from stainline.engine.common.choices import Stain
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import Cell, write_table
from stainline.engine.results.writers import clear_tables
from stainline.models.datasets.settings import CohortConfig, TrainingSettings
from stainline.models.heads.ensemble import read_run_record
from stainline.models.training.cross_validation import TrainingSummary, train_model
from stainline.models.training.fitting import EpochCallback
from stainline.models.training.validation import ValidationRecord, validate_run

log = logging.getLogger(__name__)

TABLE_FILE = "table-1.csv"
NAME_COLUMNS = ("experiment", "target", "train", "test", "model", "inputs")
AREA_COLUMNS = ("auroc", "auprc_positive", "auprc_negative")
COLUMNS = (
    *NAME_COLUMNS,
    *(name for area in AREA_COLUMNS for name in (area, f"{area}_margin")),
    *("test_stain", "patients", "error"),
)

_DirectoryName = Annotated[str, msgspec.Meta(pattern=r"\A\w[\w. -]*\Z", max_length=60)]
"""A name that is also used as a directory name."""


class _StrictStruct(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class ExperimentTarget(_StrictStruct, frozen=True):
    column: str
    positive: str
    negative: tuple[str, ...] = ()


class _CohortSection(_StrictStruct, frozen=True):
    clini_table: Path
    slide_table: Path
    inputs: dict[str, Path]
    columns: dict[str, str] = {}
    labels: dict[str, str] = msgspec.field(default={}, name="map")
    stain: Stain | None = None
    mpp: float | None = None


class _GridSection(_StrictStruct, frozen=True):
    targets: list[str]
    models: list[str]
    train: str
    test: list[str] = []
    subgroups: list[str] = []


class _ExperimentFile(_StrictStruct, frozen=True):
    targets: dict[_DirectoryName, ExperimentTarget]
    models: dict[_DirectoryName, dict[str, Any]]
    cohorts: dict[_DirectoryName, _CohortSection]
    grid: list[_GridSection]
    subgroups: dict[_DirectoryName, dict[str, str]] = {}
    defaults: dict[str, Any] = {}


@dataclass(frozen=True)
class Experiment:
    names: tuple[str, str, str, str, str]
    """The names of the target, training cohort, test cohort, model and inputs."""
    target: ExperimentTarget
    settings: TrainingSettings
    train_cohort: CohortConfig
    test_cohort: CohortConfig | None
    """None for cross-validation."""
    test_stain: Stain | None


def read_experiments(path: Path) -> list[Experiment]:
    """Expand the file's grids. Relative paths are resolved against the file's directory."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        file = _convert_section(document, _ExperimentFile, path)
        experiments = [item for grid in file.grid for item in _expand_grid(file, grid, path)]
    except (ValueError, StainlineError) as error:
        raise StainlineError(f"cannot read the experiments in {path}: {error}") from error
    if not experiments:
        raise StainlineError(f"{path} has no experiment in its grid")
    return experiments


def list_name_rows(experiments: Sequence[Experiment]) -> list[dict[str, Cell]]:
    """Return each experiment's cells of `NAME_COLUMNS`."""
    numbered = ((number, *experiment.names) for number, experiment in enumerate(experiments, 1))
    return [dict(zip(NAME_COLUMNS, names, strict=True)) for names in numbered]


def run_experiments(
    experiments: Sequence[Experiment], output_directory: Path, progress: EpochCallback
) -> list[dict[str, Cell]]:
    """Rewrite the table after each experiment. A failed one gets a row with the error."""
    cohorts = [c for item in experiments for c in (item.train_cohort, item.test_cohort) if c]
    for cohort in cohorts:
        for path in (cohort.inputs, cohort.clini_table, cohort.slide_table):
            if not path.exists():
                raise StainlineError(f"an experiment needs {path}, which does not exist")
    table_path, rows = output_directory / TABLE_FILE, list_name_rows(experiments)
    clear_tables({table_path: COLUMNS})
    summaries: dict[Path, TrainingSummary] = {}
    for number, (experiment, row) in enumerate(zip(experiments, rows, strict=True), 1):
        log.info("Experiment %d of %d: %s", number, len(experiments), ", ".join(experiment.names))
        try:
            row |= _run_experiment(experiment, output_directory, summaries, progress)
        except StainlineError as error:
            log.warning("Experiment %d failed: %s", number, error)
            row["error"] = str(error)
        write_table(table_path, COLUMNS, ([r.get(c) for c in COLUMNS] for r in rows[:number]))
    return rows


def _run_experiment(
    experiment: Experiment,
    output_directory: Path,
    summaries: dict[Path, TrainingSummary],
    progress: EpochCallback,
) -> dict[str, Cell]:
    target, train, test, model, _ = experiment.names
    run_directory = output_directory / "runs" / train / model / target
    settings, stain = experiment.settings, experiment.test_stain
    if run_directory not in summaries:
        column, positive = experiment.target.column, experiment.target.positive
        summaries[run_directory] = train_model(
            experiment.train_cohort, column, positive, settings, run_directory, progress
        )
    result: TrainingSummary | ValidationRecord = summaries[run_directory]
    if cohort := experiment.test_cohort:
        directory = output_directory / "tests" / test / train / model / target
        result = validate_run(run_directory, cohort, directory, stain=stain, device=settings.device)
        stain = result.stain
    elif (space := read_run_record(run_directory).task.space) and space.recipe:
        stain = space.recipe.stain
    cells: dict[str, Cell] = {"patients": result.patients}
    cells["test_stain"] = None if settings.model == "clinical-only" else stain
    for area in AREA_COLUMNS:
        interval = compute_mean_interval([getattr(fold, area) for fold in result.folds])
        cells |= {area: round(interval.value, 4), f"{area}_margin": round(interval.margin, 4)}
    return cells


def _expand_grid(file: _ExperimentFile, grid: _GridSection, path: Path) -> Iterator[Experiment]:
    choices = grid.subgroups or [""], grid.test or [grid.train], grid.models, grid.targets
    for subgroup, test, model, target_name in product(*choices):
        keys = file.defaults | _get_entry(file.models, model, "[models]")
        inputs = str(keys.pop("inputs", ""))
        try:
            settings = _convert_section(keys, TrainingSettings, path)
            settings.validate_options()
        except (ValueError, StainlineError) as error:
            raise StainlineError(f"[models.{model}]: {error}") from error
        where = _get_entry(file.subgroups, subgroup, "[subgroups]") if subgroup else {}
        target = _get_entry(file.targets, target_name, "[targets]")
        cohorts = {}
        for name in (grid.train, test):
            fields = msgspec.structs.asdict(_get_entry(file.cohorts, name, "[cohorts]"))
            fields["inputs"] = _get_entry(fields["inputs"], inputs, f"the inputs of {name}")
            del fields["stain"]
            cohorts[name] = CohortConfig(**fields, where=where, negatives=target.negative)
        suffix = f"+{subgroup}" if subgroup else ""
        names = target_name, grid.train + suffix, test + suffix, model, inputs
        test_cohort = None if test == grid.train else cohorts[test]
        yield Experiment(
            names, target, settings, cohorts[grid.train], test_cohort, file.cohorts[test].stain
        )


def _get_entry[T](entries: Mapping[str, T], name: str, section_name: str) -> T:
    if name not in entries:
        raise StainlineError(f"{name!r} is not in {section_name}, which has: {', '.join(entries)}")
    return entries[name]


def _convert_section[T](value: object, struct_type: type[T], path: Path) -> T:
    return msgspec.convert(
        value, struct_type, dec_hook=lambda _, text: path.parent / Path(text).expanduser()
    )
