"""`train`, `validate` and `pretrain`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from stainline.cli import options, table_options
from stainline.engine.common.choices import RecipeName, Stain
from stainline.engine.common.model_choices import PretrainMethod, ScheduleName, TrainableModel

if TYPE_CHECKING:
    from stainline.analysis.stats.metrics import CurveAreas
    from stainline.models.datasets.settings import CohortConfig

_cohort_options = options.combine_options(
    click.argument("inputs", metavar="FEATURES", type=options.EXISTING_PATH),
    click.option(
        "--clini-table", type=options.EXISTING_FILE, required=True, help="PATIENT and the target."
    ),
    click.option(
        "--slide-table", type=options.EXISTING_FILE, required=True, help="PATIENT and FILENAME."
    ),
    table_options.column_option,
    table_options.label_map_option,
    table_options.negative,
    table_options.add_mapping_option(
        "--where", "where", "COL=VALUE", "Select a subgroup, as in isMSIH=MSIH."
    ),
    options.mpp_option,
)
seed_option = click.option("--seed", type=click.IntRange(0, 2**31), default=0, show_default=True)
mean_option = click.option(
    "--mean",
    type=click.FloatRange(0, 1),
    nargs=3,
    metavar="R G B",
    help="The input normalisation of --weights, on a scale of 0 to 1.",
)
std_option = click.option(
    "--std", type=click.FloatRange(0.001, 1), nargs=3, metavar="R G B", help="See --mean."
)
_device_option = click.option(
    "--device",
    default="auto",
    metavar="auto|cpu|cuda[:N]",
    callback=options._validate_device,
    help="auto is the first GPU that PyTorch sees, else the CPU.",
)
_precision_option = click.option(
    "--precision",
    type=click.Choice(["auto", "fp32"]),
    default="auto",
    help="auto multiplies in bfloat16 where the device has it.",
)
STAIN_CHOICE, RECIPE_CHOICE = click.Choice(get_args(Stain)), click.Choice(get_args(RecipeName))
EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command("train")
@_cohort_options
@click.option("--target", required=True, metavar="COL", help="The column to predict.")
@click.option(
    "--positive", required=True, metavar="CLASS", help="The class that must not be missed."
)
@click.option(
    "--model",
    type=click.Choice(get_args(TrainableModel), case_sensitive=False),
    default="attmil",
    show_default=True,
)
@click.option(
    "--clinical",
    multiple=True,
    metavar="COL",
    help="A clinical input column, for attmil or clinical-only.",
)
@click.option("--folds", type=click.IntRange(2, 100), default=5, show_default=True)
@click.option("--site", metavar="COL", help="Keep each value of this column within one fold.")
@click.option(
    "--schedule",
    type=click.Choice(get_args(ScheduleName)),
    default="auto",
    help="auto is small for features of under 1,000 patients, else the paper's.",
)
@click.option(
    "--epochs", type=click.IntRange(1), help="[default: 32; for idars, 30; for transformer, 8]"
)
@click.option(
    "--members", type=click.IntRange(1, 50), help="Networks in each Chowder fold.  [default: 5]"
)
@click.option(
    "--encoder", metavar="NAME", help="The initial encoder of inpt or idars.  [default: ImageNet]"
)
@click.option("--weights", type=options.EXISTING_FILE, help="The checkpoint of --encoder.")
@mean_option
@std_option
@click.option("--recipe", type=RECIPE_CHOICE, help="For inpt or idars.  [default: standard]")
@click.option("--stain", type=STAIN_CHOICE, help="For inpt or idars.  [default: the recipe's own]")
@click.option("--shuffle-labels", is_flag=True, help="A negative control: permute the labels.")
@seed_option
@_device_option
@_precision_option
@options.add_output_option("Directory for the run: heads, threshold and held-out predictions.")
def run_train(target: str, positive: str, output_directory: Path, **arguments: Any) -> None:
    """Train a model on a directory of FEATURES, cross-validated by patient.

    For inpt and idars, FEATURES holds slides or tile directories. To resume an interrupted run,
    repeat the command.
    """
    from stainline.models.datasets.settings import TrainingSettings
    from stainline.models.training import cross_validation

    cohort = _pop_cohort(arguments)
    with show_epoch_progress() as progress:
        summary = cross_validation.train_model(
            cohort, target, positive, TrainingSettings(**arguments), output_directory, progress
        )
    click.echo(f"Held-out AUROC on {summary.patients} patients: {_format_aurocs(summary.folds)}")
    threshold = summary.threshold
    if threshold.value is None:
        click.echo(f"No threshold, so the run never rules out: {threshold.source}")
    else:
        click.echo(f"Threshold: {threshold.value:.4g}, from {threshold.source}")


@click.command("validate")
@click.argument("run", type=options.EXISTING_PATH)
@_cohort_options
@click.option(
    "--stain",
    type=STAIN_CHOICE,
    help="Stain normalisation for this cohort.  [default: the run's own]",
)
@_device_option
@options.add_output_option("Directory for the ensemble's predictions, and each model's.")
def run_validate(run: Path, output_directory: Path, **arguments: Any) -> None:
    """Test each model of a RUN, and their ensemble, on the FEATURES of another cohort."""
    from stainline.models.training import validation

    result = validation.validate_run(run, _pop_cohort(arguments), output_directory, **arguments)
    click.echo(f"AUROC on {result.patients} patients: {_format_aurocs(result.folds)}")
    click.echo(f"AUROC of the ensemble: {result.ensemble.auroc:.3f}")


@click.command("pretrain")
@click.argument("tiles", type=EXISTING_DIRECTORY)
@click.option("--method", type=click.Choice(get_args(PretrainMethod)), required=True)
@click.option("--encoder", default="resnet50", show_default=True, help="A timm model's name.")
@click.option("--pretrained", is_flag=True, help="Start from its hub weights, not random ones.")
@click.option("--weights", type=options.EXISTING_FILE, help="Start from this checkpoint.")
@mean_option
@std_option
@click.option("--input-px", type=click.IntRange(32, 1024), help="[default: the encoder's own]")
@click.option("--recipe", type=RECIPE_CHOICE, default="standard", show_default=True)
@click.option("--stain", type=STAIN_CHOICE, help="[default: the recipe's own]")
@options.mpp_option
@click.option("--epochs", type=click.IntRange(1), default=50, show_default=True)
@click.option("--batch", type=click.IntRange(8), default=64, show_default=True)
@seed_option
@_device_option
@_precision_option
@options.add_output_option("Directory for the encoder, which `export --encoder` takes.")
def run_pretrain(tiles: Path, output_directory: Path, **arguments: Any) -> None:
    """Train an encoder on a directory of TILES.

    For supervised, TILES has one subdirectory per tissue class. For moco, any layout is accepted.
    """
    from stainline.models.datasets.settings import PretrainingOptions
    from stainline.models.training.pretraining import pretrain_encoder

    with show_epoch_progress() as progress:
        result = pretrain_encoder(
            tiles, output_directory, PretrainingOptions(**arguments), progress
        )
    click.echo(
        f"{result.measure}, on {result.held_out} held-out tiles: "
        f"{result.before:.3f} at the start, {result.after:.3f} now"
    )


@contextmanager
def show_epoch_progress() -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that starts a new progress bar at the first epoch of each run."""
    from stainline.cli.progress import show_progress

    with ExitStack() as bar:
        advance: Callable[[], None]

        def update_progress(done: int, total: int) -> None:
            nonlocal advance
            if done == 1:
                bar.close()
                advance = bar.enter_context(show_progress("Epochs", total))
            advance()

        yield update_progress


def _pop_cohort(arguments: dict[str, Any]) -> "CohortConfig":
    from stainline.models.datasets.settings import CohortConfig

    return CohortConfig(**{name: arguments.pop(name) for name in CohortConfig.__struct_fields__})


def _format_aurocs(folds: Sequence["CurveAreas[float]"]) -> str:
    from stainline.analysis.stats.intervals import compute_mean_interval

    interval = compute_mean_interval([fold.auroc for fold in folds])
    fold_values = ", ".join(f"{fold.auroc:.3f}" for fold in folds)
    return f"{interval.value:.3f} ± {interval.margin:.3f} ({fold_values})"


COMMANDS = (run_train, run_validate, run_pretrain)
