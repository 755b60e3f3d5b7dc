"""The terminal text and the output directories of `evaluate` and `compare`."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from stainline.analysis.datasets.sample import PatientSample
from stainline.analysis.evaluation import plots
from stainline.analysis.evaluation.single_model import Discrimination, Evaluation
from stainline.analysis.output import text
from stainline.analysis.output.directory import Plots, Tables, write_outputs
from stainline.analysis.output.text import format_table, format_value

if TYPE_CHECKING:  # It imports scipy.stats, which would slow `evaluate` down.
    from stainline.analysis.evaluation.comparison import Comparison


_AREA_COLUMNS = dict.fromkeys(["AUROC", "AUPRC positive", "AUPRC negative"], "")


def format_evaluation(result: Evaluation) -> Iterator[str]:
    classes = [f"{name}: {count}" for name, count in result.classes.items()]
    yield (
        f"{result.score} against {result.truth} = {result.positive}, in {result.n} patients "
        f"({', '.join(classes[: text.MAX_LISTED_COUNT])})\n{text.INTERVAL_LEGEND}"
    )
    rows = [[name, *(f"{x:.4f}" for x in vars(a).values())] for name, a in result.folds.items()]
    yield format_table({"": "", **_AREA_COLUMNS}, [*_format_area_rows(result), *rows])
    yield format_table(
        {"Threshold": "", **text.CALL_COLUMNS},
        ([f"{p.threshold:.4g} ({p.source})", *text.get_call_cells(p)] for p in result.thresholds),
    )
    at_threshold = f"at {result.working_threshold:.4g}"
    yield format_table(
        {f"Subgroup, {at_threshold}": "", "AUROC": "", **text.CALL_COLUMNS},
        (
            [
                f"{g.column} {g.value}",
                g.bootstrap and g.bootstrap.auroc,
                *text.get_call_cells(g.calls),
            ]
            for g in result.subgroups
        ),
    )
    for error in ("false negative", "false positive"):
        names = [f"{m.patient} ({m.score:.3g})" for m in result.misclassified if m.error == error]
        yield text.format_name_list(f"{error.capitalize()}s {at_threshold}", names)
    yield format_table(
        {"Correlation with": "", "n": "", "Pearson": "", "p": ".2g", "Spearman": ".4f"},
        ([c.column, c.n, c.pearson, c.p, c.spearman] for c in result.correlations),
    )
    columns = dict.fromkeys(["Median score", "In the reference", "KS distance", "p"], ".3g")
    yield format_table(
        {"Domain shift": "", **columns},
        ([f"{s.patients}s", s.median, s.reference_median, s.ks, s.p] for s in result.domain_shift),
    )
    yield from text.format_remarks(result.left_out, result.notes)


def format_comparison(result: "Comparison") -> Iterator[str]:
    yield (
        f"{result.truth} = {result.positive}, in the {result.n} patients whom every model scored "
        f"({result.positives} positive)\n{text.INTERVAL_LEGEND}"
    )
    rows = [[name, *row] for name, m in result.models.items() for row in _format_area_rows(m)]
    yield format_table({"Model": "", "": "", **_AREA_COLUMNS}, rows)
    columns = dict.fromkeys(["First", "Second", "AUROC difference"], "")
    columns |= {"DeLong p": ".2g", "Holm": ".2g", "ANOVA p": ".2g", "r": ".3f"}
    yield format_table(columns, (vars(pair).values() for pair in result.pairs))
    if not math.isnan(p_value := result.anova_p):
        yield f"ANOVA of all models' fold AUROCs: F = {result.anova_f:.3g}, p = {p_value:.2g}"
    yield from text.format_remarks(result.left_out, result.notes)


def save_evaluation(
    directory: Path, result: Evaluation, sample: PatientSample, reference: PatientSample | None
) -> None:
    title, models = f"{result.truth} = {result.positive}", {result.score: (sample, result)}
    tables: Tables = {
        "areas": _list_area_rows(models),
        "thresholds": result.thresholds,
        "subgroups": result.subgroups,
        "misclassified": result.misclassified,
        "left-out": result.left_out,
    }
    cohorts = {"Reference": reference, "Test": sample} if reference else {"Patients": sample}
    distributions = [
        partial(plots.plot_distribution, cohorts, result, title, positive)
        for positive in (True, False)
    ]
    figures: Plots = {
        **_get_curve_plots(models, title),
        "scores": [] if reference else distributions,
        "domain-shift": distributions if reference else [],
        "correlation": [
            partial(plots.plot_correlation, sample, result.score, correlation, title)
            for correlation in result.correlations
        ],
    }
    write_outputs(directory, "evaluation", result, tables, figures)


def save_comparison(
    directory: Path, result: "Comparison", samples: Mapping[str, PatientSample]
) -> None:
    models = {name: (sample, result.models[name]) for name, sample in samples.items()}
    areas = _list_area_rows(models)
    tables: Tables = {"areas": areas, "pairs": result.pairs, "left-out": result.left_out}
    figures = _get_curve_plots(models, f"{result.truth} = {result.positive}")
    write_outputs(directory, "comparison", result, tables, figures)


def _format_area_rows(model: Discrimination) -> Iterator[list[str]]:
    score_count = model.scores_per_patient
    heading = f"Mean score of {score_count}" if score_count > 1 else "All patients"
    yield [heading, *map(format_value, vars(model.bootstrap).values())]
    if model.across_folds:
        means = (f"{i.value:.4f} ± {i.margin:.4f}" for i in vars(model.across_folds).values())
        yield [f"Mean of {len(model.folds)} folds", *means]


def _get_curve_plots(models: plots.Models, title: str) -> Plots:
    curves = [partial(plots.plot_precision_recall, models, title, p) for p in (True, False)]
    return {"roc": [partial(plots.plot_roc, models, title)], "precision-recall": curves}


def _list_area_rows(models: plots.Models) -> list[object]:
    rows: list[object] = []
    for name, (_, model) in models.items():
        areas = {"all": model.bootstrap, "mean of folds": model.across_folds, **model.folds}
        rows += [{"model": name, "patients": key, "areas": a} for key, a in areas.items() if a]
    return rows
