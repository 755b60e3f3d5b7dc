"""`experiment`, and `bench training`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from stainline.cli import options
from stainline.cli.bench.commands import bench_group
from stainline.cli.train import show_epoch_progress


@click.command("experiment")
@click.argument("file", type=options.EXISTING_FILE)
@click.option("--list", "only_list", is_flag=True, help="Show the experiments, and run none.")
@options.add_output_option(
    "Directory for table-1.csv, the runs and their tests.", default="experiments"
)
def run_experiment(file: Path, only_list: bool, output_directory: Path) -> None:
    """Run the grid of targets, models and cohorts in a TOML FILE. A rerun skips finished runs."""
    from stainline.benchmarks.output import format_table
    from stainline.engine.common.directory_lock import lock_directory
    from stainline.models.training import experiments

    grid = experiments.read_experiments(file)
    display_rows = experiments.list_name_rows(grid)
    if only_list:
        click.echo(format_table(display_rows))
        return
    with lock_directory(output_directory, "experiment"), show_epoch_progress() as progress:
        rows = experiments.run_experiments(grid, output_directory, progress)
    for line, row in zip(display_rows, rows, strict=True):
        for area in experiments.AREA_COLUMNS:
            failed = "error" in row
            line[area] = "failed" if failed else f"{row[area]:.2f} ± {row[f'{area}_margin']:.2f}"
    click.echo(format_table(display_rows))
    if any("error" in row for row in rows):
        raise click.exceptions.Exit(3)


@bench_group.command("training")
@options.add_output_option("Directory for training.json.", default="bench")
@click.option("--patients", "patient_count", type=click.IntRange(20), default=40, show_default=True)
@click.option(
    "--tiles",
    "tile_count",
    type=click.IntRange(1),
    default=2000,
    show_default=True,
    help="Tiles per patient.",
)
@click.option("--epochs", "epoch_count", type=click.IntRange(1), default=32, show_default=True)
def bench_training(output_directory: Path, **size: Any) -> None:
    """Time five-fold attMIL on generated features against a loader that rereads them each epoch."""
    from stainline.benchmarks.output import format_table
    from stainline.benchmarks.training import measure_training

    click.echo(format_table([asdict(row) for row in measure_training(output_directory, **size)]))


COMMANDS = (run_experiment,)
