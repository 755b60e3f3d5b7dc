"""The terminal text and the output directory of `agreement`."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from stainline.analysis.agreement.scan_agreement import Agreement, ScanPair
from stainline.analysis.agreement.scans import TilePairs
from stainline.analysis.output import text
from stainline.analysis.output.directory import (
    GUIDE_LINE_STYLE,
    SCATTER_STYLE,
    Panel,
    Plots,
    Tables,
    label_axes,
    write_outputs,
)
from stainline.analysis.output.text import format_table, format_value
from stainline.engine.common.arrays import Floats

_MAX_PANELS = 7
_TILE_COLUMNS = ("x_px", "y_px", "scan_x_px", "scan_y_px", "score", "scan_score")


def format_agreement(result: Agreement) -> Iterator[str]:
    scope = f"{result.score} in {result.n} slides, each in {len(result.scans)} scans"
    yield f"{scope}\n{text.INTERVAL_LEGEND}"
    if icc := result.icc:
        f_tests = "".join(
            f"{name}: F({test.df1}, {test.df2}) = {format_value(test.f, '.4g')}, "
            f"p = {format_value(test.p, '.2g')}\n"
            for name, test in (("ICC above 0", icc.slides), ("Scans differ", icc.scans))
        )
        yield (
            f"{icc.form}, absolute agreement of single scans: {format_value(icc.icc)}\n"
            f"{f_tests}Fleiss' kappa: {format_value(result.fleiss_kappa, '.4f')}"
        )
    rows = []
    for pair in result.pairs:
        limits = f"{pair.bland_altman.lower_limit:.4f} to {pair.bland_altman.upper_limit:.4f}"
        bias = pair.bland_altman.bias.value
        rows.append([pair.first, pair.second, pair.pearson, pair.kappa, bias, limits])
    columns = {"First": "", "Second": "", "Pearson": "", "Cohen's kappa": "", "Bias": ".4f"}
    yield format_table(columns | {"Limits of agreement": ""}, rows)
    names = [
        f"{d.slide} (ruled out by {', '.join(filter(d.ruled_out.get, d.ruled_out))})"
        for d in result.discordant
    ]
    yield text.format_name_list("Discordant", names)
    columns = {f"Against {result.scans[0]}": "", "": "", "Matched": ".0%", "Tiles": ""}
    rows = [
        [t.scan, t.slide or "All slides", t.matched, t.tiles, t.pearson, t.bias]
        for t in result.tiles
    ]
    yield format_table(columns | {"Pearson": ".4f", "Bias": ".4f"}, rows)
    yield from text.format_remarks(result.left_out, result.notes)


def save_agreement(
    directory: Path, result: Agreement, scores: Floats, tile_pairs: Sequence[TilePairs]
) -> None:
    tables: Tables = {
        "pairs": result.pairs,
        "discordant": result.discordant,
        "tiles": [
            {"slide": pairs.slide, "scan": pairs.scan, **dict(zip(_TILE_COLUMNS, row, strict=True))}
            for pairs in tile_pairs
            for row in np.hstack([pairs.centres_px.round(1), pairs.scores]).tolist()
        ],
        "left-out": result.left_out,
    }
    # `result.pairs` starts with the first scan's pairs.
    first, *others = scores.T[: _MAX_PANELS + 1]
    panels = list(zip(result.pairs, others, strict=False))
    plots: Plots = {
        "bland-altman": [partial(_plot_bland_altman, result.score, p, first, s) for p, s in panels],
        "correlation": [partial(_plot_correlation, pair, first, second) for pair, second in panels],
    }
    write_outputs(directory, "agreement", result, tables, plots)


def _plot_bland_altman(
    column: str, pair: ScanPair, first: Floats, second: Floats, axes: Panel
) -> None:
    bias, lower, upper = vars(pair.bland_altman).values()
    axes.scatter((first + second) / 2, first - second, **SCATTER_STYLE)
    axes.axhline(bias.value, color="black", lw=1, label=f"Bias {bias.value:.3f}")
    label = f"Limits of agreement {lower:.3f} to {upper:.3f}"
    axes.axhline(lower, color="C3", lw=1, ls="--", label=label)
    axes.axhline(upper, color="C3", lw=1, ls="--")
    title = f"{column}, {len(first)} slides"
    label_axes(axes, title, "Mean of the two", f"{pair.first} minus {pair.second}")


def _plot_correlation(pair: ScanPair, first: Floats, second: Floats, axes: Panel) -> None:
    axes.axline((first[0], first[0]), slope=1, **GUIDE_LINE_STYLE)
    axes.scatter(first, second, label=f"{len(first)} slides", **SCATTER_STYLE)
    label_axes(axes, f"Pearson's r = {pair.pearson.value:.3f}", pair.first, pair.second)
