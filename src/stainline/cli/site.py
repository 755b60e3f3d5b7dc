"""The site validation commands: `calibrate`, `agreement`, `mspath` and `tumour-amount`."""

import re
from pathlib import Path
from typing import Any

import click

from stainline.cli import options, statistics, table_options
from stainline.cli.statistics import FiniteFloatRange, pop_query, print_result, threshold_option


def _validate_name(_context: click.Context, _option: click.Parameter, value: str) -> str:
    if not re.fullmatch(r"\w[\w .,'()/&+#-]{0,59}", value):
        raise click.BadParameter("use up to 60 letters, digits, spaces and .,'()/&+#-")
    return value


_PROBABILITY_RANGE = FiniteFloatRange(0.5, 1, max_open=True)
_scores_argument = click.argument(
    "paths", metavar="SCORES...", type=options.EXISTING_PATH, nargs=-1, required=True
)
_target_options = options.combine_options(
    click.option("--target", "target_name", metavar="NAME", help="Required if BUNDLE has several."),
    statistics.clini_table_option,
    statistics.slide_table_option,
    click.option("--truth", default="", metavar="COL", help="[default: the target's name]"),
    click.option("--positive", default="", metavar="CLASS", help="[default: the target's class]"),
    statistics.label_options,
)


@click.command("calibrate")
@options.bundle_argument
@_scores_argument
@click.option("--site", required=True, callback=_validate_name, help="Shown with every call.")
@click.option("--scanner", required=True, callback=_validate_name, help="Shown with every call.")
@_target_options
@click.option("--all-positive", is_flag=True, help="Every slide is a known positive.")
@click.option(
    "--sensitivity", type=_PROBABILITY_RANGE, default=0.95, show_default=True, help="The minimum."
)
@click.option(
    "--confidence", type=_PROBABILITY_RANGE, help="Of reaching --sensitivity.  [default: 0.95]"
)
@click.option("--msintuit", is_flag=True, help="Use MSIntuit's rule: 1 false negative in 30.")
@click.option(
    "--use",
    "positive_count",
    type=click.IntRange(1),
    metavar="N",
    help="Draw N positives, and hold the rest out for testing.",
)
@click.option("--one-slide-each", is_flag=True, help="Assert that no patient has two slides.")
@click.option("--trust-scores", is_flag=True, help="Accept a table without its result details.")
@statistics.seed_option
@statistics.json_option
@options.add_output_option("Directory for the new bundle.")
def run_calibrate(bundle: Path, paths: tuple[Path, ...], as_json: bool, **settings: Any) -> None:
    """Copy BUNDLE with a threshold for one site and scanner.

    SCORES is the output of `score`, with BUNDLE, for that scanner's slides. The defaults need 59
    known positives from each scanner model, none of whom the heads were trained on.
    """
    sensitivity, confidence = settings.pop("sensitivity"), settings.pop("confidence")
    msintuit = settings.pop("msintuit")
    if msintuit and confidence:
        raise click.UsageError("give --msintuit or --confidence, not both")
    if settings["all_positive"] and settings["clini_tables"]:
        raise click.UsageError("give --all-positive or --clini-table, not both")
    from stainline.analysis.calibration import output, site_calibration
    from stainline.analysis.calibration.threshold_rule import DEFAULT_CONFIDENCE, CalibrationRule
    from stainline.export.model_card import MODEL_CARD_FILE, render_model_card

    rule = CalibrationRule(sensitivity, None if msintuit else confidence or DEFAULT_CONFIDENCE)
    query, documents = pop_query(settings, score=""), {MODEL_CARD_FILE: render_model_card}
    result = site_calibration.calibrate_bundle(
        bundle, paths, query, documents, rule=rule, **settings
    )
    print_result(result, output.format_calibration(result), as_json=as_json)


@click.command("agreement")
@_scores_argument
@click.option("--score", required=True, metavar="COL", help="The positive class's column.")
@click.option("--name", "scan_names", multiple=True, help="A name for each scan, in order.")
@click.option(
    "--slide-table",
    type=options.EXISTING_FILE,
    help="FILENAME, and the glass slide's id as PATIENT; with one SCORES, SCAN too.",
)
@table_options.column_option
@threshold_option(help="Replaces the tables' calls. Give one for all scans, or one for each.")
@click.option(
    "--tiles",
    "tile_bundle",
    type=options.EXISTING_PATH,
    metavar="BUNDLE",
    help="Also register the scans, and score the same tiles of each with this bundle.",
)
@click.option(
    "--sample",
    "sample_size",
    type=click.IntRange(3),
    default=300,
    show_default=True,
    help="Tiles to compare per slide.",
)
@statistics.seed_option
@statistics.json_option
@statistics.output_option
def run_agreement(
    paths: tuple[Path, ...], output_directory: Path | None, as_json: bool, **settings: Any
) -> None:
    """Measure how well scans of the same slides agree, between scanners or rescans.

    Each SCORES is the output of `score` for one scan of every slide.
    """
    if len(paths) == 1 and not settings["slide_table"]:
        raise click.UsageError("give two or more SCORES, or a --slide-table with a SCAN column")
    from stainline.analysis.agreement import output, scan_agreement

    query = pop_query(settings, truth="", positive="")
    result, scores, tile_pairs = scan_agreement.compute_agreement(paths, query, **settings)
    if output_directory:
        output.save_agreement(output_directory, result, scores, tile_pairs)
    print_result(result, output.format_agreement(result), as_json=as_json)


@click.command("mspath")
@click.argument("table", type=options.EXISTING_FILE)
@click.option(
    "--scores", type=options.EXISTING_PATH, help="An output of `score`, with patients.csv."
)
@click.option(
    "--call",
    "score",
    default="",
    metavar="COL",
    help="The model's calls, in --scores or else in TABLE.  [default with --scores: isMSIH_call]",
)
@click.option("--truth", default="", metavar="COL", help="TABLE's labels, to measure accuracy.")
@click.option("--positive", default="", metavar="CLASS", help="The class that is MSI.")
@statistics.calibrated_option
@statistics.label_options
@statistics.sheet_option
@statistics.json_option
@statistics.output_option
def run_mspath(table: Path, output_directory: Path | None, as_json: bool, **settings: Any) -> None:
    """Compute MSPath from a pathology TABLE, alone or combined with the model.

    TABLE has PATIENT, AGE, SITE, HISTOLOGY, GRADE, CROHN and TIL.
    """
    if bool(settings["truth"]) != bool(settings["positive"]):
        raise click.UsageError("give both --truth and --positive, or neither")
    from stainline.analysis.mspath import assessment, output

    if settings["scores"] and not settings["score"]:
        settings["score"] = "isMSIH_call"
    result = assessment.evaluate_mspath(table, pop_query(settings), **settings)
    if output_directory:
        output.save_mspath(output_directory, result)
    print_result(result, output.format_mspath(result), as_json=as_json)


@click.command("tumour-amount")
@options.bundle_argument
@click.argument("scores", type=options.EXISTING_PATH)
@click.option(
    "--features",
    "feature_directory",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The output of `extract` for these slides. Not needed if feature files were scored.",
)
@_target_options
@click.option(
    "--area",
    "areas_mm2",
    type=FiniteFloatRange(0, 10_000, min_open=True),
    multiple=True,
    metavar="MM2",
    help="[default: 0.125, 0.627, 6.27, 62.7, 125]",
)
@statistics.draws_option(type=click.IntRange(1, 1000), default=5, help="Random subsets per area.")
@statistics.seed_option
@statistics.json_option
@statistics.output_option
def run_tumour_amount(
    bundle: Path, scores: Path, output_directory: Path | None, as_json: bool, **settings: Any
) -> None:
    """Score areas of each slide's tumour, to see how much the model needs.

    SCORES is the output directory of `score` with BUNDLE.
    """
    from stainline.analysis.tumour_amount import output, subsampling

    query = pop_query(settings, score="")
    result, trials = subsampling.analyse_tumour_amount(bundle, scores, query, **settings)
    if output_directory:
        output.save_tumour_amount(output_directory, result, trials)
    print_result(result, output.format_tumour_amount(result), as_json=as_json)


COMMANDS = (run_calibrate, run_agreement, run_mspath, run_tumour_amount)
