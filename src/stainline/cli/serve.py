"""The commands `serve` and `bench service`."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from stainline.cli import options, score
from stainline.cli.bench import commands
from stainline.cli.delivery_options import add_delivery_options, pop_delivery_router, read_secret
from stainline.cli.options import F

_TOKEN_ENV_VAR = "STAINLINE_TOKEN"
_SHARED_SCORE_OPTIONS = ("--qc", "--tumour-confirmed", "--tumour-only", "--triage", "--patience")
_BENCHMARK_PARTS = ("endurance", "memory", "speed", "polling")
_BENCHMARK_SIZES = ("slide_count", "kill_count", "stored_count", "tile_count", "repeats")
_EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@click.command("serve")
@options.bundle_argument
@click.option(
    "--watch", type=_EXISTING_DIRECTORY, multiple=True, help="A directory to watch. Repeatable."
)
@options.add_output_option(
    "Directory on a local disk, for slides.csv, the queue, results and uploads."
)
@click.option(
    "--settle",
    type=click.FloatRange(0, 86_400),
    default=10,
    show_default=True,
    help="Seconds for which a slide's files must be unchanged to count as complete.",
)
@click.option(
    "--case-timeout",
    type=click.FloatRange(0),
    default=600,
    show_default=True,
    help="Seconds for which a case of --accession must be quiet before it can be ruled out.",
)
@options.input_filter_options
@click.option(
    "--urgent",
    metavar="GLOB",
    multiple=True,
    help="Score a slide first if its path in the watched directory matches, such as 'urgent/*'.",
)
@click.option(
    "--allow", type=_EXISTING_DIRECTORY, multiple=True, help="Also accept API paths from here."
)
@click.option(
    "--host", default="127.0.0.1", show_default=True, help="A non-loopback address needs a token."
)
@click.option("--port", type=click.IntRange(0, 65_535), default=8000, show_default=True)
@click.option(
    "--token-file",
    type=options.EXISTING_FILE,
    help=f"A file with the API token.  [default: the variable {_TOKEN_ENV_VAR}]",
)
@click.option(
    "--tls", type=options.EXISTING_FILE, help="For HTTPS: one PEM file with key and certificate."
)
@add_delivery_options
@options.add_engine_options()
@options.pipeline_options
def run_serve(
    bundle: Path,
    output_directory: Path,
    watch: tuple[Path, ...],
    settle: float,
    case_timeout: float,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    urgent: tuple[str, ...],
    allow: tuple[Path, ...],
    host: str,
    port: int,
    token_file: Path | None,
    tls: Path | None,
    **scorer_options: Any,
) -> None:
    """Score slides as they appear in a directory, with a worklist page and an HTTP API.

    It runs until it is stopped. Run the same command again to resume the queue.
    """
    from stainline.engine.inputs.input_filter import InputFilter
    from stainline.engine.scoring.config import DEFAULT_CONFIG
    from stainline.service import server
    from stainline.service.settings import ServiceSettings

    delivery = pop_delivery_router(scorer_options)
    token = read_secret(token_file, _TOKEN_ENV_VAR)
    if token_file and not token:
        raise click.UsageError(f"{token_file} is empty; write the token to it")
    settings = ServiceSettings(
        output_directory=output_directory.resolve(),
        watch_directories=watch,
        allowed_directories=allow,
        settle_s=settle,
        case_timeout_s=case_timeout,
        input_filter=InputFilter(include, exclude),
        urgent_patterns=urgent,
        host=host,
        port=port,
        token=token,
        tls_pem_path=tls,
        delivery=delivery,
    )
    server.add_log_timestamps()
    with suppress(KeyboardInterrupt):
        server.run_service(bundle, settings, DEFAULT_CONFIG.apply_options(**scorer_options))


run_serve.params += [
    option for option in score.run_score.params if option.opts[0] in _SHARED_SCORE_OPTIONS
]


def _add_count_option(
    flag: str, name: str, minimum: int, default: int, help_text: str
) -> Callable[[F], F]:
    count_type = click.IntRange(minimum)
    return click.option(
        flag, name, type=count_type, default=default, show_default=True, help=help_text
    )


@commands.bench_group.command("service")
@options.bundle_argument
@options.add_output_option("Directory for the JSON files.", default="bench")
@click.option(
    "--part", "parts", type=click.Choice(_BENCHMARK_PARTS), multiple=True, help="[default: all]"
)
@_add_count_option("--slides", "slide_count", 4, 200, "Slides, for endurance and memory.")
@_add_count_option("--kills", "kill_count", 0, 20, "Kills of the service, for endurance.")
@_add_count_option("--stored", "stored_count", 2, 100_000, "Results, for speed. Half for polling.")
@_add_count_option("--tiles", "tile_count", 1, 100, "Tiles in each slide, for speed.")
@_add_count_option("--repeats", "repeats", 1, 3, "Timed batches, for speed.")
@options.add_engine_options()
def bench_service(
    bundle: Path, output_directory: Path, parts: tuple[str, ...], **scorer_options: Any
) -> None:
    """Run the service through kills and outages, and time it beside `score`.

    Exits 1 if a result is lost, duplicated, undelivered or different from that of `score`.
    """
    from stainline.benchmarks.service import endurance, speed
    from stainline.benchmarks.service.process import ServiceBenchmark
    from stainline.engine.common.storage import write_json

    sizes = {name: scorer_options.pop(name) for name in _BENCHMARK_SIZES}
    if sizes["kill_count"] >= sizes["slide_count"]:
        raise click.UsageError(f"--kills must be fewer than --slides ({sizes['slide_count']})")
    measure_by_part = {
        "endurance": endurance.measure_endurance,
        "memory": endurance.measure_memory,
        "speed": speed.measure_speed,
        "polling": speed.measure_polling,
    }
    for part in parts or _BENCHMARK_PARTS:
        with TemporaryDirectory() as directory:
            benchmark = ServiceBenchmark(bundle, Path(directory).resolve(), scorer_options, **sizes)
            metrics = measure_by_part[part](benchmark)
        write_json(output_directory / f"service-{part}.json", metrics)
        click.echo("\n".join(f"{name}: {value:.6g}" for name, value in metrics.items()))
        if failed_names := [name for name in endurance.FAILURE_METRICS if metrics.get(name)]:
            raise click.ClickException(
                f"these metrics must be 0, but are not: {', '.join(failed_names)}"
            )


COMMANDS = (run_serve,)
