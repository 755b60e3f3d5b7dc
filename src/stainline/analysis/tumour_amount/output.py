"""The terminal text and the output directory of `tumour-amount`."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from stainline.analysis.output import text
from stainline.analysis.output.directory import Panel, Tables, label_axes, write_outputs
from stainline.analysis.output.text import format_table
from stainline.analysis.tumour_amount.summary import SubsetTrial, TumourAmountResult

_COLUMNS = {
    "mm2": ("area_mm2", ".3g"),
    "Tiles": ("tiles", "d"),
    "Slides": ("slides", "d"),
    "Score change": ("mean_change", ".4f"),
    "Calls changed": ("calls_changed", ".1%"),
    "Newly ruled out": ("newly_ruled_out", ".1%"),
    "AUROC": ("auroc", ".3f"),
    "Of whole": ("whole_auroc", ".3f"),
    "Sensitivity": ("sensitivity", ".1%"),
    "Specificity": ("specificity", ".1%"),
}
"""By heading: a field of `AreaSummary`, and its format."""


def format_tumour_amount(result: TumourAmountResult) -> Iterator[str]:
    yield (
        f"{result.score} on parts of the {result.of} of {result.n} slides; "
        f"means of {result.draws} draws"
    )
    specs, columns = {}, []
    for heading, (field, spec) in _COLUMNS.items():
        values = [getattr(amount, field) for amount in result.amounts]
        if not all(map(math.isnan, values)):
            specs[heading] = spec
            columns.append(values)
    yield format_table(specs, zip(*columns, strict=True))
    yield from text.format_remarks(result.left_out, result.notes)


def save_tumour_amount(
    directory: Path, result: TumourAmountResult, trials: Sequence[SubsetTrial]
) -> None:
    draws = [{k: v for k, v in vars(trial).items() if k != "positive"} for trial in trials]
    tables: Tables = {"amounts": result.amounts, "draws": draws, "left-out": result.left_out}
    series = {"Change in score": {"mean_change": "Mean distance from the whole slide's score"}}
    if not all(math.isnan(amount.auroc) for amount in result.amounts):
        series["AUROC"] = {"auroc": "Of the parts", "whole_auroc": "Of the same slides, whole"}
    panels = [partial(_plot_amounts, result, *item) for item in series.items() if result.amounts]
    write_outputs(directory, "tumour-amount", result, tables, {"amounts": panels})


def _plot_amounts(
    result: TumourAmountResult, y_label: str, labels: dict[str, str], axes: Panel
) -> None:
    """`labels` has the legend entry for each field of `AreaSummary` to plot."""
    areas = [amount.area_mm2 for amount in result.amounts]
    for name, label in labels.items():
        axes.plot(areas, [getattr(a, name) for a in result.amounts], "o-", label=label)
    axes.set_xscale("log")
    axes.minorticks_off()
    axes.set_xticks(areas, [f"{a.area_mm2:.3g}\nn = {a.slides}" for a in result.amounts])
    label_axes(axes, result.score, f"Area of {result.of}, mm²", y_label)
    axes.legend(loc="upper left", bbox_to_anchor=(0, -0.2))  # Below the two-line tick labels.
