"""The output directory of an analysis command: its JSON, tables and plots."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING, Any

from stainline.analysis.stats.intervals import Interval
from stainline.engine.common.storage import write_directory_atomically, write_json
from stainline.engine.common.tables import Cell, write_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GUIDE_LINE_STYLE: dict[str, Any] = {"color": "0.6", "linestyle": ":", "linewidth": 1}
SCATTER_STYLE: dict[str, Any] = {"s": 12, "alpha": 0.6, "linewidths": 0}

_RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # A column name with dollar signs must stay plain text.
    "text.usetex": False,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "legend.fontsize": "small",
    "legend.frameon": False,
}
_PLOT_SUFFIXES = (".png", ".svg")

type Panel = Axes
type Tables = Mapping[str, Sequence[object]]
type Plots = Mapping[str, Sequence[Callable[[Panel], None]]]
"""A plot is a row of panels, each with a function that draws it."""


def write_outputs(path: Path, name: str, result: object, tables: Tables, plots: Plots) -> None:
    """Replace the directory `path` with `result` as `<name>.json`, and with `tables` and `plots`.

    Their keys are file stems. An empty table or plot is not written, but its key allows that file
    of an earlier run to be replaced.
    """
    patterns = [f"{stem}.csv" for stem in tables]
    patterns += [stem + suffix for stem in plots for suffix in _PLOT_SUFFIXES]
    with write_directory_atomically(path, marker=f"{name}.json", patterns=patterns) as directory:
        write_json(directory / f"{name}.json", result)
        for stem, records in tables.items():
            if rows := [dict(_flatten_record(record)) for record in records]:
                header = max(map(list, rows), key=len)
                cells = ([row.get(column) for column in header] for row in rows)
                write_table(directory / f"{stem}.csv", header, cells)
        for stem, draw_functions in plots.items():
            if draw_functions:
                _save_plot(draw_functions, directory / stem)


def label_axes(axes: Panel, title: str, x_label: str, y_label: str) -> None:
    axes.set(title=fill(title, 45), xlabel=fill(x_label, 45), ylabel=fill(y_label, 45))
    axes.legend(loc="upper left", bbox_to_anchor=(0, -0.14))


def _save_plot(draw_functions: Sequence[Callable[[Panel], None]], path: Path) -> None:
    from matplotlib import rc_context  # Deferred, since most runs only print text.
    from matplotlib.figure import Figure

    with rc_context(_RC_PARAMS):
        figure = Figure(figsize=(4.6 * len(draw_functions), 4.6))
        grid = figure.add_gridspec(1, len(draw_functions), wspace=0.3)
        for index, draw_panel in enumerate(draw_functions):
            draw_panel(figure.add_subplot(grid[index]))
        for suffix in _PLOT_SUFFIXES:
            figure.savefig(path.with_suffix(suffix), dpi=150, bbox_inches="tight")


def _flatten_record(value: object, column: str = "") -> Iterator[tuple[str, Cell]]:
    """Yield the column name and cell of each scalar in nested dataclasses and dictionaries."""
    if isinstance(value, Interval):
        for suffix, number in zip(("", "_low", "_high"), vars(value).values(), strict=True):
            yield from _flatten_record(number, column + suffix)
    elif is_dataclass(value):
        for name, item in vars(value).items():
            yield from _flatten_record(item, name)
    elif isinstance(value, dict):
        for key, item in value.items():  # The prefix keeps a user's column from replacing a field.
            yield from _flatten_record(item, f"{column}_{key}" if column else key)
    elif isinstance(value, str | int | float):
        yield column, None if isinstance(value, float) and math.isnan(value) else value
