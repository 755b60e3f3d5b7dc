"""`export`. Like the commands that train, it needs the train extra."""

from pathlib import Path
from typing import Any, get_args

import click

from stainline.cli import experiment, options, train, train_qc
from stainline.engine.common.choices import ResizeFilter
from stainline.engine.common.model_choices import FeatureBlock, PublishedName, TokenPooling


def _print_encoders(context: click.Context, _: click.Parameter, is_requested: bool) -> None:
    if is_requested:
        from stainline.models.encoders.definitions import ENCODER_DEFINITIONS

        for name, item in ENCODER_DEFINITIONS.items():
            click.echo(f"{name:<19}{item.access:<17}{item.licence} ({item.url})")
        context.exit()


@click.command("export")
@click.option(
    "--encoder",
    metavar="NAME",
    help="A name from --list-encoders, a timm model's hub name, an .onnx file, or a "
    "directory from `pretrain`.",
)
@click.option(
    "--list-encoders",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_encoders,
    help="Print the encoders' names, licences and gating, and exit.",
)
@click.option("--weights", type=options.EXISTING_FILE, help="The encoder's checkpoint.")
@train.mean_option
@train.std_option
@click.option(
    "--pooling",
    type=click.Choice(get_args(TokenPooling)),
    help="The tokens of a ViT that form the features.  [default: the encoder's own]",
)
@click.option("--input-px", type=click.IntRange(32, 1024), help="[default: the encoder's own]")
@click.option(
    "--resize-px",
    type=click.IntRange(32, 2048),
    help="Resize tiles to this, then crop them to --input-px.  [default: the encoder's own]",
)
@click.option(
    "--interpolation",
    type=click.Choice(get_args(ResizeFilter)),
    help="The filter of that resize.  [default: the encoder's own]",
)
@click.option(
    "--block",
    type=click.Choice(get_args(FeatureBlock)),
    help="The stage that outputs the features.  [default: the heads' own, else last]",
)
@click.option("--recipe", type=train.RECIPE_CHOICE, help="[default: the heads' own, else standard]")
@click.option("--stain", type=train.STAIN_CHOICE, help="[default: the recipe's own]")
@click.option(
    "--tile-um",
    type=click.IntRange(32, 1024),
    help="A tile's side in microns.  [default: the recipe's own]",
)
@click.option(
    "--tile-px",
    type=click.IntRange(64, 2048),
    help="A tile's side in pixels.  [default: at the recipe's resolution, 0.5 um/px]",
)
@click.option(
    "--heads",
    type=options.EXISTING_PATH,
    multiple=True,
    help="A training run, a marugoto .pkl, a STAMP or CLAM checkpoint, or a directory of them; "
    "or an .onnx file.",
)
@click.option("--target", metavar="NAME", help="What a CLAM or ONNX head predicts.")
@click.option(
    "--class",
    "classes",
    multiple=True,
    metavar="NAME",
    help="Each class of a CLAM or ONNX head, in the order of its outputs.",
)
@click.option(
    "--positive",
    metavar="CLASS",
    help="The class of an imported head that must not be missed.  [default: from the names]",
)
@click.option(
    "--trained-on",
    type=options.EXISTING_FILE,
    help="One of the feature files that a STAMP, CLAM or ONNX head was trained on.",
)
@click.option(
    "--calibration",
    type=options.EXISTING_PATH,
    multiple=True,
    help="Slides or tile directories on which to measure parity, and to calibrate int8.",
)
@click.option(
    "--qc",
    type=options.EXISTING_PATH,
    multiple=True,
    help="A directory from `train-qc`, or TIAToolbox's resnet18-kather100k.pth.",
)
@options.mpp_option
@click.option(
    "--published",
    type=click.Choice(get_args(PublishedName)),
    help="A paper's models and a tumour classifier: downloaded, or read from --weights, "
    "--heads and --qc.",
)
@click.option(
    "--multi-input",
    is_flag=True,
    help="With --published niehues-2023, the heads that also take side, sex, organ and age.",
)
@options.add_output_option("Directory for the bundle.")
def run_export(output_directory: Path, published: PublishedName | None, **settings: Any) -> None:
    """Export PyTorch models to a bundle, and measure its parity with them.

    A bundle with only an encoder can run `extract`. One with only heads can score feature files.
    The training run of an INPT or iDaRS model includes its encoder.
    """
    if settings["multi_input"] and published != "niehues-2023":
        raise click.UsageError("--multi-input needs --published niehues-2023")
    if not (settings["encoder"] or published):
        if settings["weights"]:
            raise click.UsageError("--weights needs --encoder")
        if not settings["heads"]:
            raise click.UsageError("give --encoder, --heads or --published")
    from stainline.engine.bundle.feature_space import EncoderOptions
    from stainline.export import exporter, model_card
    from stainline.export.recipe_options import RecipeOptions
    from stainline.models.importers.labels import HeadLabels

    settings["encoder_options"] = EncoderOptions(
        *map(settings.pop, EncoderOptions.__struct_fields__)
    )
    settings["recipe_options"] = RecipeOptions(
        *map(settings.pop, RecipeOptions.__dataclass_fields__)
    )
    settings["labels"] = HeadLabels(*map(settings.pop, HeadLabels.__dataclass_fields__))
    manifest = exporter.export_bundle(output_directory, published=published, **settings)
    click.echo("\n".join(model_card.summarise_manifest(manifest)))


COMMANDS = (*train.COMMANDS, *experiment.COMMANDS, train_qc.train_qc, run_export)
