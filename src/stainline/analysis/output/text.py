"""Text for a terminal. An empty table or list is formatted as "", which the CLI does not print."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from textwrap import fill

from stainline.analysis.datasets.sample import ExcludedRow
from stainline.analysis.stats.intervals import Interval, OperatingPoint

MAX_LISTED_COUNT = 20
INTERVAL_LEGEND = "Brackets hold 95% confidence intervals."
CALL_COLUMNS = {
    **dict.fromkeys(["TP", "FP", "FN", "TN"], ""),
    **dict.fromkeys(["Sensitivity %", "Specificity %", "PPV %", "NPV %"], "%"),
}


def get_call_cells(point: OperatingPoint) -> list[object]:
    """Return the values of `CALL_COLUMNS`."""
    counts = point.tp, point.fp, point.fn, point.tn
    return [*counts, point.sensitivity, point.specificity, point.ppv, point.npv]


def format_value(value: object, spec: str = "") -> str:
    """None and NaN become "-". For an `Interval`, `spec` is either empty or "%"."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    if not isinstance(value, Interval):
        return format(value, spec)
    if math.isnan(value.low):
        return format_value(value.value, ".4f")
    if spec == "%":
        return f"{100 * value.value:.1f} ({100 * value.low:.0f}-{100 * value.high:.0f})"
    return f"{value.value:.4f} ({value.low:.3f} to {value.high:.3f})"


def format_table(columns: Mapping[str, str], rows: Iterable[Iterable[object]]) -> str:
    """`columns` has the `spec` of `format_value` for each heading."""
    cells = [list(map(format_value, row, columns.values())) for row in rows]
    widths = [max(map(len, column)) for column in zip(columns, *cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (columns, *cells))
    return "\n".join(lines) if cells else ""


def format_remarks(exclusions: Sequence[ExcludedRow], notes: Sequence[str]) -> Iterator[str]:
    names_by_heading = defaultdict(list)
    for row in exclusions:
        names_by_heading[f"Left out of {row.table}, {row.reason}"].append(row.name)
    yield from (format_name_list(heading, names) for heading, names in names_by_heading.items())
    yield from (wrap_text(f"Note: {note}") for note in notes)


def format_name_list(heading: str, names: Sequence[str]) -> str:
    text = f"{heading} ({len(names)}): {', '.join(names[:MAX_LISTED_COUNT])}"
    if len(names) > MAX_LISTED_COUNT:
        text += f", and {len(names) - MAX_LISTED_COUNT} more: see -o or --json"
    return wrap_text(text) if names else ""


def wrap_text(text: str) -> str:
    return fill(text, 100, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False)
