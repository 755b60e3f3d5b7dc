"""A benchmark's rows as JSON, a plot and a table."""

import platform
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from stainline.engine.bundle.loader import Bundle
from stainline.engine.common.device import count_usable_cores
from stainline.engine.common.optional_imports import get_cpu_name, get_cpu_precisions
from stainline.engine.common.storage import write_file_atomically, write_json

type BenchmarkRow = Mapping[str, Any]

_REPORTED_PACKAGES = {
    *("stainline", "openvino", "onnxruntime", "numba", "openslide-bin"),
    *("torch", "lazyslide", "wsinfer"),
}


def write_benchmark_report(
    output_directory: Path,
    name: str,
    bundle: Path | None,
    rows: Sequence[BenchmarkRow],
    plot_columns: Sequence[str],
) -> None:
    """Write `<name>.json`, and `<name>.png` with one panel for each of `plot_columns`."""
    report: dict[str, object] = {
        "benchmark": name,
        "machine": {
            "cpu": get_cpu_name(),
            "cores": count_usable_cores(),
            "arithmetic": sorted(get_cpu_precisions()),
            "system": f"{platform.system()} {platform.machine()}",
        },
        "versions": {
            d.name: d.version for d in metadata.distributions() if d.name in _REPORTED_PACKAGES
        },
    }
    if bundle:
        manifest = Bundle.from_directory(bundle).manifest
        report |= {"features": manifest.space, "targets": [t.name for t in manifest.targets]}
    write_json(output_directory / f"{name}.json", report | {"rows": rows})
    title = f"{name}: {get_cpu_name()}, {count_usable_cores()} cores"
    _plot_rows(output_directory / f"{name}.png", rows, plot_columns, title)


def format_table(rows: Sequence[BenchmarkRow]) -> str:
    """Format the scalar columns, except `settings`, as aligned text."""
    columns = [k for k, v in rows[0].items() if k != "settings" and not isinstance(v, dict | list)]
    lines = [columns] + [
        [f"{row[c]:.4g}" if isinstance(row[c], float) else str(row[c]) for c in columns]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _plot_rows(
    path: Path, rows: Sequence[BenchmarkRow], columns: Sequence[str], title: str
) -> None:
    from matplotlib.figure import Figure

    figure = Figure((3 + 4 * len(columns), 1.3 + 0.35 * len(rows)), layout="constrained")
    figure.suptitle(title)
    kinds = [row.get("contender") or row.get("precision") or f"{row['mpp']:.3g}" for row in rows]
    colours = [f"C{list(dict.fromkeys(kinds)).index(kind)}" for kind in kinds]
    labels = [f"{row['slide']}: {kind}" for row, kind in zip(rows, kinds, strict=True)]
    panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    for panel, column in zip(panels, columns, strict=True):
        bars = panel.barh(range(len(rows)), [row[column] or 0 for row in rows], color=colours)
        panel.bar_label(bars, fmt="%.3g", padding=3)
        panel.margins(x=0.2)
        panel.locator_params(axis="x", nbins=4)
        panel.set_xlabel(column.replace("_", " "))
    panels[0].set_yticks(range(len(rows)), labels, parse_math=False)
    panels[0].invert_yaxis()
    with write_file_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=120)
