"""`train-qc`, which needs the train extra."""

from pathlib import Path
from typing import Any

import click

from stainline.cli import options
from stainline.cli.train import EXISTING_DIRECTORY, seed_option

_common_options = options.combine_options(
    seed_option, options.add_output_option("Directory for the model, which `export --qc` takes.")
)


@click.group("train-qc")
def train_qc() -> None:
    """Train a model for quality control."""


@train_qc.command("tumour")
@options.bundle_argument
@click.argument("data", type=EXISTING_DIRECTORY)
@click.option(
    "--tumour",
    "tumour_classes",
    metavar="CLASS",
    multiple=True,
    help="A tumour class.  [default: TUM, Tumor or Tumour]",
)
@click.option("--mpp", type=float, help="Microns per pixel of the data.  [default: 0.5 for images]")
@_common_options
def run_train_tumour(bundle: Path, data: Path, output_directory: Path, **settings: Any) -> None:
    """Train a tumour classifier on the features of BUNDLE's encoder.

    DATA holds one directory of images per class, as NCT-CRC-HE does, or slides that each have
    QuPath's annotations beside them as <name>.geojson.
    """
    from stainline.models.qc.tumour import train_tumour_model

    record = train_tumour_model(bundle, data, output_directory, **settings)
    click.echo(record.held_out)
    record.require_min_metrics(output_directory)


@train_qc.command("matter")
@click.argument("images", type=EXISTING_DIRECTORY)
@click.argument("masks", type=EXISTING_DIRECTORY)
@click.option("--mpp", type=float, required=True, help="Microns per pixel of the images.")
@click.option("--steps", "step_count", type=click.IntRange(1), default=2000, show_default=True)
@_common_options
def run_train_matter(images: Path, masks: Path, output_directory: Path, **settings: Any) -> None:
    """Train a U-Net that separates tissue from glass, blur, folds and ink.

    Each image in IMAGES needs a mask of the same name in MASKS, with 0 outside usable tissue.
    """
    from stainline.models.qc.matter import train_matter_model

    record = train_matter_model(images, masks, output_directory, **settings)
    click.echo(record.held_out)
    record.require_min_metrics(output_directory)
