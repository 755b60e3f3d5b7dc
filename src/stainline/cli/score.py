"""`score` and `extract`."""

import logging
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from stainline.cli import options, table_options
from stainline.cli.terminal import escape_control_characters
from stainline.engine.common.choices import CoordsUnit
from stainline.engine.common.reason_codes import ADVICE_BY_CODE, ReasonCode

if TYPE_CHECKING:
    from stainline.engine.results.result import SlideResult, Status

log = logging.getLogger(__name__)

_inputs_argument = click.argument(
    "inputs", metavar="INPUT...", nargs=-1, required=True, type=options.ANY_PATH
)
_stall_timeout_option = click.option(
    "--patience",
    type=click.FloatRange(0.1, 86_400),
    default=60,
    show_default=True,
    help="Seconds without progress after which an input counts as hung.",
)


def _parse_shard(
    _context: click.Context, _option: click.Parameter, value: str | None
) -> tuple[int, int] | None:
    if value is None:
        return None
    if not (parts := re.fullmatch(r"(\d+)/(\d+)", value)) or not 0 < int(parts[1]) <= int(parts[2]):
        raise click.BadParameter("use I/N, with I from 1 to N")
    return int(parts[1]), int(parts[2])


_batch_options = options.combine_options(
    click.option(
        "--overwrite",
        is_flag=True,
        help="Run even if that drops or replaces other slides' results in the output directory.",
    ),
    click.option(
        "--json", "as_json", is_flag=True, help="Print a line of JSON for each result, on stdout."
    ),
    options.pipeline_options,
    click.option("--ray", metavar="HOST:PORT", help="Run on the Ray cluster with this head."),
    click.option(
        "--shard",
        metavar="I/N",
        callback=_parse_shard,
        help="Process shard I of N. A final run without --shard writes the tables.",
    ),
)


@click.command("score")
@options.bundle_argument
@_inputs_argument
@options.add_output_option("Directory for slides.csv, patients.csv and each slide's details.")
@click.option(
    "--slide-table",
    type=options.EXISTING_FILE,
    help="Table with PATIENT, FILENAME and optionally MPP and TUMOUR. Enables patients.csv.",
)
@click.option(
    "--clini-table",
    type=options.EXISTING_FILE,
    help="Clinical values for heads that take them, and known labels for patients.csv.",
)
@table_options.column_option
@table_options.label_map_option
@options.input_filter_options
@click.option(
    "--tumour-confirmed",
    is_flag=True,
    help="State that every slide has tumour. A rule-out needs this, or a tumour classifier.",
)
@click.option(
    "--qc/--no-qc",
    default=True,
    help="--no-qc gives calls to slides that would fail, for research.",
)
@click.option(
    "--tumour-only",
    is_flag=True,
    help="Score only the tiles that the bundle's classifier calls tumour.",
)
@click.option(
    "--triage",
    is_flag=True,
    help="Stop reading a slide once a sample of its tiles determines its calls.",
)
@options.add_engine_options()
@_stall_timeout_option
@_batch_options
def run_score(
    slide_table: Path | None,
    clini_table: Path | None,
    columns: dict[str, str],
    labels: dict[str, str],
    **settings: Any,
) -> None:
    """Score slides with the models in BUNDLE.

    An INPUT is a slide, a directory of one slide's tile images, a feature file, or a directory
    of those. A rerun reuses the results of unchanged inputs.
    """
    if clini_table and not slide_table:
        raise click.UsageError(
            "--clini-table needs --slide-table, which gives each slide's patient"
        )
    from stainline.engine.inputs.table_mapping import TableMapping
    from stainline.engine.scoring.batch import score_batch

    tables: dict[str, Any] = {"slide_table": slide_table, "clini_table": clini_table}
    batch = partial(score_batch, table_mapping=TableMapping(columns, labels), **tables)
    _run_batch(batch, "scored", **settings)


@click.command("extract")
@options.bundle_argument
@_inputs_argument
@options.add_output_option("Directory for one .h5 file for each input, and extract.csv.")
@click.option(
    "--slide-table",
    type=options.EXISTING_FILE,
    help="Table with FILENAME and MPP (microns per pixel).",
)
@click.option(
    "--coords",
    type=click.Choice(get_args(CoordsUnit)),
    default="um",
    show_default=True,
    help="The unit of `coords`: microns for STAMP, or level-0 pixels for marugoto's slide overlay.",
)
@table_options.column_option
@options.input_filter_options
@options.add_engine_options()
@_stall_timeout_option
@_batch_options
def run_extract(
    slide_table: Path | None, coords: CoordsUnit, columns: dict[str, str], **settings: Any
) -> None:
    """Write each input's tile features, from the encoder in BUNDLE.

    An INPUT is a slide, a directory of one slide's tile images, or a directory of those. A rerun
    reuses the features of unchanged inputs.
    """
    from stainline.engine.inputs.table_mapping import TableMapping
    from stainline.engine.scoring.batch import extract_batch

    batch = partial(
        extract_batch,
        table_mapping=TableMapping(columns),
        slide_table=slide_table,
        coords_unit=coords,
    )
    _run_batch(batch, "extracted", **settings)


def _run_batch(
    batch: Callable[..., list["SlideResult"]],
    success_status: "Status",
    *,
    bundle: Path,
    inputs: tuple[Path, ...],
    output_directory: Path,
    ray: str | None,
    shard: tuple[int, int] | None,
    overwrite: bool,
    as_json: bool,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    **engine: Any,
) -> None:
    from stainline.cli.progress import show_batch_progress
    from stainline.cluster.executor import ClusterExecutor
    from stainline.engine.inputs.input_filter import InputFilter
    from stainline.engine.scoring.config import DEFAULT_CONFIG
    from stainline.engine.scoring.scorer import Scorer

    input_filter = InputFilter(include, exclude)
    batch = partial(batch, input_filter=input_filter, shard=shard, overwrite=overwrite)
    config = DEFAULT_CONFIG.apply_options(**engine)
    try:
        executor = Scorer(bundle, config) if ray is None else ClusterExecutor(ray, bundle, config)
        with executor as scorer:
            log.info("Running on %s", scorer)
            with show_batch_progress(as_json=as_json) as observer:
                results = batch(scorer, inputs, output_directory, observer=observer)
    except KeyboardInterrupt:
        raise click.ClickException(
            f"stopped. Finished inputs are kept in {output_directory}; "
            "run the same command to resume"
        ) from None
    shard_hint = ". A run without --shard writes the tables" if shard else ""
    _report_summary(results, success_status, f"results are in {output_directory}{shard_hint}")


def _report_summary(results: list["SlideResult"], success_status: "Status", location: str) -> None:
    counts = Counter("excluded" if result.is_excluded else result.status for result in results)
    code_counts = Counter(code for result in results for code in result.reason_codes)
    for code, advice in ADVICE_BY_CODE.items():
        if count := code_counts[code]:
            click.echo(f"{count} of {len(results)} slides cannot be ruled out: {advice}", err=True)
    excluded = f", {counts['excluded']} excluded" if counts["excluded"] else ""
    is_complete = counts[success_status] + code_counts[ReasonCode.EXCLUDED_BY_USER] >= len(results)
    if not is_complete or log.isEnabledFor(logging.INFO):
        click.echo(
            f"{counts[success_status]} {success_status}, "
            f"{counts['not-assessable']} not assessable, {counts['failed']} failed{excluded}; "
            f"{escape_control_characters(location)}",
            err=True,
        )
    if not is_complete:
        raise click.exceptions.Exit(3)


COMMANDS = (run_score, run_extract)
