"""The `bench` group, and its commands for parity, speed, formats, reports, triage, QC and GPUs."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from stainline.cli import options
from stainline.cli.bench.shared import (
    add_benchmark_options,
    add_count_option,
    output_option,
    report_rows,
)

_BASELINE_NAMES = [
    "reference",
    "lazyslide",
    "lazyslide-bf16",
    "lazyslide-bf16-coarse",
    "wsinfer",
    "wsinfer-bf16",
    "encoder-only",
    "loader-fp16",
    "stainline-no-qc",
    "none",
]


_engine_options = options.combine_options(
    click.option(
        "--weights", type=options.EXISTING_FILE, help="The encoder's checkpoint, if export had one."
    ),
    options.add_engine_options("torch"),
)
_against_option = click.option(
    "--against",
    type=click.Choice(_BASELINE_NAMES),
    multiple=True,
    help="[default: the first three, where installed]",
)


@click.group("bench")
def bench_group() -> None:
    """Compare the engine with a plain PyTorch reference, LazySlide and WSInfer.

    Most commands take slides, or generate a 20x and a 40x slide, and write JSON and a plot.
    """


@bench_group.command("parity")
@options.bundle_argument
@add_benchmark_options(tile_count=48)
@_engine_options
def bench_parity(**settings: Any) -> None:
    """Compare tile selection, pixels, features, probabilities and calls with the reference.

    Exits with 1 if a mean feature differs by more than 1%, or a probability by more than 0.002 at
    float32 or 0.01 at a lower precision.
    """
    from stainline.benchmarks.parity import measure_parity

    plot_columns = ["pixel_error", "mean_feature_error", "probability_error"]
    rows = _run_and_report("parity", measure_parity, plot_columns, **settings)
    if not all(row["passed"] for row in rows):
        raise click.ClickException("the engine and the reference differ by more than the limits")


@bench_group.command("throughput")
@options.bundle_argument
@add_benchmark_options(tile_count=300, repeats=3)
@_engine_options
@_against_option
def bench_throughput(against: Sequence[str], repeats: int, **settings: Any) -> None:
    """Measure tiles per second from slide file to score, with the model loaded."""
    from stainline.benchmarks.timing import measure_throughput

    measure = partial(measure_throughput, names=_select_programs(against), repeats=repeats)
    _run_and_report("throughput", measure, ["tiles_per_s"], **settings)


@bench_group.command("latency")
@options.bundle_argument
@add_benchmark_options(tile_count=12, repeats=5)
@_engine_options
@_against_option
def bench_latency(against: Sequence[str], repeats: int, **settings: Any) -> None:
    """Measure the time to score one slide in a new process (cold) and a loaded one (warm)."""
    from stainline.benchmarks.timing import measure_latency

    measure = partial(measure_latency, names=_select_programs(against), repeats=repeats)
    _run_and_report("latency", measure, ["cold_median_s", "warm_median_s"], **settings)


@bench_group.command("formats")
@add_benchmark_options(tile_count=100, max_tile_count=400, repeats=3)
@options.mpp_option
def bench_formats(slides: Sequence[Path], output_directory: Path, **settings: Any) -> None:
    """Measure tiles read per second from each slide format, against OpenSlide."""
    from stainline.benchmarks.format_throughput import measure_read_throughput

    rows = measure_read_throughput(slides, **settings)
    report_rows(output_directory, "formats", None, rows, ["tiles_per_s", "ratio"])


@bench_group.command("report")
@options.bundle_argument
@add_benchmark_options(tile_count=3000, repeats=3)
def bench_report(bundle: Path, output_directory: Path, **settings: Any) -> None:
    """Measure the time and size of one slide's report, including process start-up."""
    from stainline.benchmarks.report_timing import measure_reports

    rows = measure_reports(bundle, **settings)
    report_rows(output_directory, "report", bundle, rows, ["median_s", "all_files_mb"])


@bench_group.command("triage")
@options.bundle_argument
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=options.EXISTING_PATH)
@output_option
@click.option(
    "--bags",
    "bag_count",
    type=click.IntRange(0, 100_000),
    default=0,
    help="Also build this many bags from the features, and half as many with a small focus.",
)
@click.option(
    "--tiles",
    "tile_count",
    type=click.IntRange(100, 100_000),
    default=3000,
    show_default=True,
    help="Tiles per generated bag or slide.",
)
@options.add_engine_options()
def bench_triage(
    bundle: Path,
    inputs: tuple[Path, ...],
    output_directory: Path,
    bag_count: int,
    tile_count: int,
    **scorer_options: Any,
) -> None:
    """Measure the speed-up of --triage with your model, and count the calls that it changes.

    Triage is replayed on feature files. Slides are timed with and without it. Each directory of
    tile images is first assembled into a mosaic slide.
    """
    from stainline.benchmarks.runner import BenchmarkConfig
    from stainline.benchmarks.triage import measure_triage

    config = BenchmarkConfig(bundle, None, scorer_options)
    rows = measure_triage(config, inputs, bag_count=bag_count, tile_count=tile_count)
    report_rows(output_directory, "triage", bundle, rows, ["median_speedup", "changed_calls"])


@bench_group.command("qc")
@options.bundle_argument
@click.argument(
    "directories", metavar="TILES...", nargs=-1, required=True, type=options.EXISTING_PATH
)
@add_count_option("--mosaics", "mosaic_count", default=5, help="Fault-free mosaics per directory.")
def bench_qc(bundle: Path, directories: Sequence[Path], mosaic_count: int) -> None:
    """Count QC errors on mosaics of H&E TILES, with and without injected faults."""
    from stainline.benchmarks.qc_errors import run_qc_trials

    trials = list(run_qc_trials(bundle, directories, mosaic_count=mosaic_count))
    for trial in trials:
        if not trial.is_correct:
            click.echo(
                f"{trial.tile_set_name}, fault {trial.fault}: {trial.status}; {trial.reason}"
            )
    clean = [trial for trial in trials if trial.fault == "none"]
    faulty = [trial for trial in trials if trial.fault != "none"]
    click.echo(f"Refused: {sum(not t.is_correct for t in clean)} of {len(clean)} good slides")
    click.echo(f"Called: {sum(t.status == 'scored' for t in faulty)} of {len(faulty)} unfit slides")
    click.echo(f"Right reason: {sum(t.is_correct for t in faulty)} of {len(faulty)}")


@bench_group.command("host")
@options.bundle_argument
@add_benchmark_options(tile_count=3000, repeats=5)
@options.mpp_option
def bench_host(
    bundle: Path, slides: Sequence[Path], output_directory: Path, tile_count: int, **settings: Any
) -> None:
    """Measure the host's time per tile in the GPU pipeline. It needs no GPU."""
    from stainline.benchmarks.host_time import measure_host_time
    from stainline.benchmarks.synthetic.slides import prepare_benchmark_slides

    with prepare_benchmark_slides(slides, tile_count) as paths:
        rows = measure_host_time(bundle, paths, **settings)
        report_rows(output_directory, "host", bundle, rows, ["host_us_per_tile"])


@bench_group.command("gpu")
@click.argument("slides", metavar="[SLIDE]...", nargs=-1, type=options.EXISTING_FILE)
@options.add_output_option("Directory for gpu-check.json.", default="bench")
@click.option(
    "--tests",
    "test_directory",
    type=options.EXISTING_PATH,
    help="A directory of GPU tests to run first.",
)
@add_count_option("--tiles", "tile_count", default=3000, help="Tiles per timed slide.")
@add_count_option("--seconds", "timeout_s", default=460, help="Timeout for all steps together.")
@click.option("--encoder", default="resnet50", show_default=True, help="A timm architecture.")
def bench_gpu(output_directory: Path, **settings: Any) -> None:
    """Check a GPU from end to end, offline: tests, parity with the CPU, and speed."""
    from stainline.benchmarks.gpu_check import run_gpu_check

    if failed := run_gpu_check(output_directory / "gpu-check.json", **settings):
        raise click.ClickException(f"these steps failed: {', '.join(failed)}")


def _select_programs(against: Sequence[str]) -> list[str]:
    from stainline.benchmarks.runner import ENGINE_NAME, list_installed_programs

    if not against:
        return list_installed_programs()
    return [ENGINE_NAME, *(name for name in dict.fromkeys(against) if name != "none")]


def _run_and_report(
    name: str,
    measure: Callable[..., Iterable[Any]],
    plot_columns: Sequence[str],
    *,
    bundle: Path,
    slides: Sequence[Path],
    output_directory: Path,
    tile_count: int,
    weights: Path | None,
    **scorer_options: Any,
) -> list[dict[str, Any]]:
    from stainline.benchmarks.runner import BenchmarkConfig
    from stainline.benchmarks.synthetic.slides import prepare_benchmark_slides

    with prepare_benchmark_slides(slides, tile_count) as paths:
        measurements = list(measure(BenchmarkConfig(bundle, weights, scorer_options), paths))
    rows = report_rows(output_directory, name, bundle, measurements, plot_columns)
    for row in rows:
        if stages := row.get("stage_ms_per_tile"):
            times = ", ".join(f"{stage} {ms:.2f}" for stage, ms in stages.items())
            click.echo(f"{row['slide']}, {row['settings']}; thread ms per tile: {times}")
    return rows
