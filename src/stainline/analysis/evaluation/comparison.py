"""The `compare` command: significance tests between several models of one target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from stainline.analysis.datasets.reader import ScoreQuery
from stainline.analysis.datasets.sample import (
    ExcludedRow,
    PatientSample,
    load_sample,
    require_both_classes,
)
from stainline.analysis.datasets.training_overlap import check_training_overlap
from stainline.analysis.evaluation.single_model import (
    FORMAT,
    Discrimination,
    build_notes,
    compute_discrimination,
)
from stainline.analysis.stats.intervals import Interval
from stainline.analysis.stats.significance import (
    apply_holm_correction,
    compute_correlation,
    run_anova,
    run_delong_test,
)
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import normalise_label

MAX_MODELS = 100


@dataclass(frozen=True)
class ModelScores:
    name: str
    path: Path
    """A table, or a directory of fold tables."""
    score_column: str


@dataclass(frozen=True)
class ModelPair:
    first: str
    second: str
    auroc_difference: Interval
    delong_p: float
    delong_p_holm: float
    anova_p: float
    pearson: float


@dataclass(frozen=True)
class Comparison:
    n: int
    positives: int
    truth: str
    positive: str
    draws: int
    seed: int
    models: dict[str, Discrimination]
    anova_f: float
    anova_p: float
    pairs: list[ModelPair]
    left_out: list[ExcludedRow]
    notes: list[str]
    format: int = FORMAT


def compare_models(
    models: Sequence[ModelScores], query: ScoreQuery, *, draw_count: int, seed: int
) -> tuple[Comparison, dict[str, PatientSample]]:
    """Return the comparison on the patients whom every model scored, and each model's sample.

    Each model's `score_column` replaces `query.score`.
    """
    if not 2 <= len({model.name for model in models}) == len(models) <= MAX_MODELS:
        raise StainlineError(f"a comparison takes 2 to {MAX_MODELS} models with different names")
    samples = _load_paired_samples(models, query)
    results = {name: compute_discrimination(samples[name], draw_count, seed) for name in samples}
    aurocs = {name: [fold.auroc for fold in r.folds.values()] for name, r in results.items()}
    scores = {name: sample.truth_and_scores[1] for name, sample in samples.items()}
    truth, _ = samples[models[0].name].truth_and_scores
    tests = {
        (a, b): run_delong_test(truth, scores[a], scores[b]) for a, b in combinations(samples, 2)
    }
    adjusted = apply_holm_correction([p for _, p in tests.values()])
    pairs = [
        ModelPair(
            *(a, b, *tests[a, b], p_holm),
            anova_p=run_anova([aurocs[a], aurocs[b]])[1],
            pearson=compute_correlation(scores[a], scores[b])[0].value,
        )
        for (a, b), p_holm in zip(tests, adjusted, strict=True)
    ]
    notes: list[str] = []
    for model in models:
        sample, column = samples[model.name], model.score_column
        _, model_notes = check_training_overlap(sample.rows_by_name, column)
        model_notes += build_notes(sample, results[model.name], replace(query, score=column))
        notes += (f"{model.name}: {note}" for note in model_notes)
    if min(map(len, aurocs.values())) < 2:
        notes.append("ANOVA compares the folds' AUROCs, so it needs two folds from each model.")
    result = Comparison(
        *(len(truth), int(truth.sum()), query.truth, query.positive, draw_count, seed, results),
        *run_anova(list(aurocs.values())),
        pairs=pairs,
        left_out=list(dict.fromkeys(row for s in samples.values() for row in s.exclusions)),
        notes=notes,
    )
    return result, samples


def _load_paired_samples(
    models: Sequence[ModelScores], query: ScoreQuery
) -> dict[str, PatientSample]:
    """Return each model's sample of the patients that all share, in the same order."""
    samples = [
        load_sample([model.path], replace(query, score=model.score_column)) for model in models
    ]
    keys = sorted(set.intersection(*(set(sample.cases) for sample in samples)))
    paired = {}
    for model, sample in zip(models, samples, strict=True):
        if not sample.has_ids and any(other.path != model.path for other in models):
            raise StainlineError(
                f"{model.path} has no column of patients, so its rows cannot be paired with "
                "another table's; name it with --column PATIENT=HEADING"
            )
        for case, first in ((sample.cases[key], samples[0].cases[key]) for key in keys):
            if normalise_label(case.label) != normalise_label(first.label):
                raise StainlineError(
                    f"{case.name} has conflicting labels for {query.truth}: "
                    f"{first.label} in {models[0].path} and {case.label} in {model.path}"
                )
        paired[model.name] = sample.select(keys, "not scored by every model")
    paths = ", ".join(dict.fromkeys(str(model.path) for model in models))
    require_both_classes(paired[models[0].name], query, f"the intersection of {paths}")
    return paired
