"""`bench cluster`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from stainline.cli import options
from stainline.cli.bench.shared import add_benchmark_options, report_rows


@click.command("cluster")
@options.bundle_argument
@add_benchmark_options(tile_count=1000, repeats=3, slide_type=options.EXISTING_FILE)
@click.option(
    "--copies",
    "copy_count",
    type=click.IntRange(1),
    default=4,
    show_default=True,
    help="Copies of each slide.",
)
@options.precision_option
def bench_cluster(
    bundle: Path, slides: Sequence[Path], output_directory: Path, **settings: Any
) -> None:
    """Measure the overhead of `score --ray` on two local nodes, relative to one process."""
    from stainline.benchmarks.cluster import measure_cluster_overhead

    rows = measure_cluster_overhead(bundle, slides, **settings)
    report_rows(output_directory, "cluster", bundle, rows, ["command_s", "scoring_s"])
