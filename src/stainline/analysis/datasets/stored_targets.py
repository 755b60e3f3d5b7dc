"""The defaults of `--truth`, `--positive` and `--score`, from the records beside a score table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from stainline.analysis.datasets.negatives import is_no_result
from stainline.analysis.datasets.reader import ScoreQuery, find_score_tables, get_id_column
from stainline.analysis.datasets.rows import ScoreTable
from stainline.engine.bundle.loader import find_bundle
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import normalise_key, normalise_label, read_table

_OPTION_NAMES = ("truth", "positive", "score")


@dataclass(frozen=True)
class _StoredTarget:
    name: str
    biomarker: str
    classes: Sequence[str]
    positive: str

    @property
    def classes_by_column(self) -> dict[str, str]:
        return {normalise_key(f"{self.name}_{label}"): label for label in self.classes}


class _Task(msgspec.Struct):
    target: str
    classes: list[str]
    positive: str


class _RunRecord(msgspec.Struct):
    """The fields that every format of `run.json` has."""

    task: _Task


def complete_query(query: ScoreQuery, path: Path) -> ScoreQuery:
    """Fill the empty `truth`, `positive` and `score` from the model whose scores are in `path`."""
    if not (absent := [f"--{name}" for name in _OPTION_NAMES if not getattr(query, name)]):
        return query
    table = find_score_tables([path])[0]
    targets = _read_run_target(table.with_name("run.json")) or _read_scored_targets(table)
    if query.score:
        targets = [t for t in targets if normalise_key(query.score) in t.classes_by_column]
    if not targets:
        if query.truth and query.positive:  # The name that `validate` and marugoto give it.
            return replace(query, score=f"{query.truth}_{query.positive}")
        raise StainlineError(
            f"{path} has no record of `train` or `score` that names its target and class; "
            f"give {' and '.join(absent)}"
        )
    target = _select_target(targets, query, table)
    classes_by_label = {normalise_label(label): label for label in target.classes}
    scored_class = target.classes_by_column.get(normalise_key(query.score))
    scored_class = scored_class or classes_by_label.get(normalise_label(query.positive))
    scored_class = scored_class or target.positive
    negatives = [c for c in target.classes if c != scored_class and not is_no_result(c)]
    return replace(
        query,
        truth=query.truth or target.biomarker,
        positive=query.positive or scored_class,
        score=query.score or f"{target.name}_{scored_class}",
        # Of two labels, the second is negative by default, however the cohort spells it.
        negatives=query.negatives or (negatives if len(target.classes) > 2 else ()),
    )


def _read_run_target(path: Path) -> list[_StoredTarget]:
    if not path.is_file():
        return []
    try:
        task = msgspec.json.decode(path.read_bytes(), type=_RunRecord).task
    except msgspec.DecodeError as error:
        raise StainlineError(f"cannot read {path}: {error}") from error
    return [_StoredTarget(task.target, task.target, task.classes, task.positive)]


def _read_scored_targets(table: Path) -> list[_StoredTarget]:
    if not (slide := next(ScoreTable(table).iterate_slides(), None)):
        return []
    bundle = find_bundle(slide.provenance.bundle_path, slide.provenance.bundle_digest)
    biomarkers = {t.name: t.biomarker for t in bundle.manifest.targets} if bundle else {}
    return [
        _StoredTarget(name, biomarkers.get(name, name), rule.classes, rule.positive)
        for name, rule in slide.result.rules.items()
    ]


def _select_target(targets: list[_StoredTarget], query: ScoreQuery, table: Path) -> _StoredTarget:
    """Of several targets, return the only one that `truth` names or that has a label column."""
    if len(targets) == 1:
        return targets[0]
    labelled = {query.truth}
    columns = [query.table_mapping.get_column(target.biomarker) for target in targets]
    for path in () if query.truth else (table, *query.clini_tables):
        rows = read_table(path, [get_id_column(query.table_mapping)], optional=columns)
        labelled |= {name for row in rows for name, cell in row.items() if cell}
    keys = set(map(normalise_key, labelled))
    matches = [target for target in targets if normalise_key(target.biomarker) in keys]
    if len(matches) != 1:
        columns_text = ", ".join(f"{t.name}_{t.positive}" for t in matches or targets)
        raise StainlineError(
            f"{table} has the scores of several targets; give --score with one of {columns_text}"
        )
    return matches[0]
