"""Time and memory of `evaluate`'s bootstrap. Run: python -m stainline.benchmarks.bootstrap"""

import subprocess
import sys
import tempfile
import timeit
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import click
import numpy as np

from stainline.analysis.stats.intervals import BOOTSTRAP_DRAW_COUNT, bootstrap_areas
from stainline.engine.common.tables import write_table

PATIENT_COUNT, MAX_COMMAND_S = 2_500, 2.0
PREVALENCE = 0.15


def measure_median_s(function: Callable[[], object], repeats: int) -> float:
    return median(timeit.repeat(function, number=1, repeat=repeats))


def measure_bootstrap(patient_count: int, repeats: int) -> tuple[float, float, float]:
    """Return the seconds of the bootstrap and of the command, and the bootstrap's peak MB."""
    rng = np.random.default_rng(0)
    truth = np.arange(patient_count) < PREVALENCE * patient_count
    scores = 1 / (1 + np.exp(1 - 2 * truth - rng.normal(size=patient_count)))
    with tempfile.TemporaryDirectory() as directory:
        table = Path(directory, "scores.csv")
        rows = zip(range(patient_count), truth.astype(int).tolist(), scores.tolist(), strict=True)
        write_table(table, ["PATIENT", "truth", "score"], rows)
        command = [sys.executable, "-m", "stainline", "evaluate", str(table)]
        command += ["--truth", "truth", "--positive", "1", "--score", "score"]
        command_s = measure_median_s(
            partial(subprocess.run, command, check=True, capture_output=True), repeats
        )
    bootstrap_s = measure_median_s(partial(bootstrap_areas, truth, scores), repeats)
    tracemalloc.start()
    bootstrap_areas(truth, scores)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return bootstrap_s, command_s, peak / 1e6


@click.command()
@click.option("--repeats", type=click.IntRange(1), default=5, show_default=True)
def main(repeats: int) -> None:
    """Exit with 1 if `evaluate` takes more than 2 s on 2,500 patients."""
    for patient_count in (10 * PATIENT_COUNT, PATIENT_COUNT):
        bootstrap_s, command_s, peak_mb = measure_bootstrap(patient_count, repeats)
        click.echo(
            f"{BOOTSTRAP_DRAW_COUNT} draws on {patient_count} patients: "
            f"{bootstrap_s:.2f} s and {peak_mb:.1f} MB; the whole command {command_s:.2f} s"
        )
    if command_s > MAX_COMMAND_S:
        raise click.ClickException(
            f"evaluate took over {MAX_COMMAND_S} s on {PATIENT_COUNT} patients"
        )


if __name__ == "__main__":
    main()
