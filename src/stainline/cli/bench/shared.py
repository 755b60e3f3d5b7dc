"""The options and the output that the `bench` commands share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from stainline.cli import options

output_option = options.add_output_option("Directory for the JSON and the plot.", default="bench")


def add_count_option[F: Callable[..., Any]](
    *names: str, default: int, limits: tuple[int, int | None] = (1, None), help: str | None = None
) -> Callable[[F], F]:
    kind = click.IntRange(*limits)
    return click.option(*names, type=kind, default=default, show_default=True, help=help)


def add_benchmark_options[F: Callable[..., Any]](
    *,
    tile_count: int,
    max_tile_count: int = 100_000,
    repeats: int | None = None,
    slide_type: click.Path = options.EXISTING_PATH,
) -> Callable[[F], F]:
    """Add `[SLIDE]...`, `--output`, `--tiles` and, if `repeats` gives its default, `--repeats`."""
    limits, help_text = (1, max_tile_count), "Tiles per generated slide."
    return options.combine_options(
        click.argument("slides", metavar="[SLIDE]...", nargs=-1, type=slide_type),
        output_option,
        add_count_option(
            "--tiles", "tile_count", default=tile_count, limits=limits, help=help_text
        ),
        *([add_count_option("--repeats", default=repeats)] if repeats else []),
    )


def report_rows(
    output_directory: Path,
    name: str,
    bundle: Path | None,
    measurements: Iterable[Any],
    plot_columns: Sequence[str],
) -> list[dict[str, Any]]:
    """Write the dataclasses in `measurements` as JSON and a plot, print them, and return them."""
    from stainline.benchmarks.output import format_table, write_benchmark_report

    rows = [asdict(measurement) for measurement in measurements]
    write_benchmark_report(output_directory, name, bundle, rows, plot_columns)
    click.echo(format_table(rows))
    return rows
