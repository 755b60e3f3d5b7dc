"""The `evaluate` and `compare` commands."""

import math
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stainline.cli import options, table_options
from stainline.cli.terminal import escape_control_characters

if TYPE_CHECKING:
    from stainline.analysis.datasets.reader import ScoreQuery


class FiniteFloatRange(click.FloatRange):
    """`FloatRange` accepts NaN, whatever its bounds."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number", param, ctx)
        return number


output_option = options.add_output_option("Directory for the JSON, tables and plots.", default=None)
sheet_option = click.option(
    "--sheet",
    metavar="NAME",
    help="The workbook's sheet.  [default: the first that has the columns]",
)
clini_table_option = click.option(
    "--clini-table",
    "clini_tables",
    type=options.EXISTING_FILE,
    multiple=True,
    help="A table by patient, with the labels or other columns that the score tables lack.",
)
slide_table_option = click.option(
    "--slide-table", type=options.EXISTING_FILE, help="A table of PATIENT and FILENAME."
)
calibrated_option = click.option(
    "--calibrated",
    "calibrated_bundle",
    type=options.EXISTING_PATH,
    metavar="BUNDLE",
    help="A calibrated bundle, whose calibration patients are left out. `evaluate` also uses its "
    "threshold.  [default: the bundle that made the scores]",
)
label_options = options.combine_options(
    table_options.column_option, table_options.label_map_option, table_options.negative
)
seed_option = click.option("--seed", type=click.IntRange(0, 2**31), default=0, show_default=True)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of text.")
draws_option = partial(click.option, "--draws", "draw_count", show_default=True)
threshold_option = partial(
    click.option,
    "--threshold",
    "thresholds",
    type=FiniteFloatRange(),
    metavar="FLOAT",
    multiple=True,
)
_input_options = options.combine_options(
    click.argument(
        "paths", metavar="TABLE...", type=options.EXISTING_PATH, nargs=-1, required=True
    ),
    click.option("--truth", default="", metavar="COL", help="The column of known labels."),
    click.option("--positive", default="", metavar="CLASS", help="The class that scores high."),
)
_shared_options = options.combine_options(
    clini_table_option,
    slide_table_option,
    label_options,
    sheet_option,
    draws_option(
        type=click.IntRange(100, 1_000_000), default=10_000, help="The number of bootstrap draws."
    ),
    seed_option,
    json_option,
    output_option,
)


@click.command("evaluate")
@_input_options
@click.option("--score", default="", metavar="COL", help="The column of scores.")
@click.option("--logits", is_flag=True, help="The scores are logits, not probabilities.")
@threshold_option(help="A threshold from another cohort, in the score's own units.")
@click.option(
    "--reference",
    "references",
    type=options.EXISTING_PATH,
    multiple=True,
    help="The training cohort's held-out scores, for its threshold and the domain shift.",
)
@calibrated_option
@click.option(
    "--by", "subgroup_columns", multiple=True, metavar="COL", help="Report each value of COL."
)
@click.option(
    "--correlate",
    "correlation_columns",
    multiple=True,
    metavar="COL",
    help="Correlate with the scores in COL.",
)
@_shared_options
def run_evaluate(
    paths: tuple[Path, ...], output_directory: Path | None, as_json: bool, **settings: Any
) -> None:
    """AUROC, AUPRC, sensitivity and specificity of the scores in a TABLE.

    Several tables are the folds of a cross-validation, or several models' scores for the same
    patients. A TABLE may also be the output directory of `train`, `validate` or `score`. That of
    `train` or `score` gives the defaults of --truth, --positive and --score.
    """
    from stainline.analysis.datasets.stored_targets import complete_query
    from stainline.analysis.evaluation import output, single_model

    query = complete_query(pop_query(settings), paths[0])
    result, sample, reference = single_model.evaluate_model(paths, query, **settings)
    if output_directory:
        output.save_evaluation(output_directory, result, sample, reference)
    print_result(result, output.format_evaluation(result), as_json=as_json)


@click.command("compare")
@_input_options
@click.option(
    "--score",
    "scores",
    multiple=True,
    metavar="COL",
    help="The column of scores: one for all tables, or one for each model.",
)
@click.option("--name", "names", multiple=True, help="A name for each model, in order.")
@_shared_options
def run_compare(
    paths: tuple[Path, ...],
    scores: tuple[str, ...],
    names: tuple[str, ...],
    output_directory: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Test whether models differ in AUROC, by DeLong's test and by ANOVA.

    Each TABLE, or directory of fold tables, is one model. With one TABLE, each --score is a model.
    """
    scores = scores or ("",)
    count = max(len(paths), len(scores))
    if count < 2 or not {len(paths), len(scores)} <= {1, count} or len(names) not in (0, count):
        raise click.UsageError(
            "give two or more models; each of TABLE, --score and --name that differs between "
            "them must be given once for each"
        )
    from stainline.analysis.datasets.stored_targets import complete_query
    from stainline.analysis.evaluation import comparison, output

    query, models = complete_query(pop_query(settings, score=scores[0]), paths[0]), []
    for i in range(count):
        path, score = paths[i % len(paths)], scores[i % len(scores)] or query.score
        parts = [str(path)] * (len(paths) > 1) + [score] * (len(scores) > 1)
        models.append(comparison.ModelScores(names[i] if names else " ".join(parts), path, score))
    result, samples = comparison.compare_models(models, query, **settings)
    if output_directory:
        output.save_comparison(output_directory, result, samples)
    print_result(result, output.format_comparison(result), as_json=as_json)


def pop_query(settings: dict[str, Any], **extra_fields: Any) -> "ScoreQuery":
    """Remove the options that are `ScoreQuery` fields from `settings`, and return the query."""
    from stainline.analysis.datasets.reader import ScoreQuery
    from stainline.engine.inputs.table_mapping import TableMapping

    mapping = TableMapping(settings.pop("columns"), settings.pop("labels", {}))
    fields = {name: settings.pop(name) for name in ScoreQuery.__match_args__ if name in settings}
    return ScoreQuery(**fields, **extra_fields, table_mapping=mapping)


def print_result(result: object, paragraphs: Iterable[str], *, as_json: bool) -> None:
    import msgspec

    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(result)))
    else:
        click.echo(escape_control_characters("\n\n".join(filter(None, paragraphs))))


COMMANDS = (run_evaluate, run_compare)
