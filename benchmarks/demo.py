"""The generated cohorts and the commands of `stainline demo`."""

from pathlib import Path

import numpy as np
from PIL import Image

from stainline.benchmarks.synthetic.slides import write_slide
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import write_table
from stainline.export.synthetic import generate_tissue

NOT_CLINICAL_NOTICE = (
    "This model was trained on generated images. It is not clinical, "
    "and its scores say nothing about any patient."
)

TRAINING_PATIENT_COUNT, NEW_PATIENT_COUNT = 100, 8

_IMAGES_PER_CLASS = 32
_COMMANDS = (
    "export --encoder {encoder} -o {dir}/encoder",
    "extract {dir}/encoder {dir}/training/slides -o {dir}/features",
    "train {dir}/features --slide-table {dir}/training/slide.csv "
    "--clini-table {dir}/training/clini.csv --target isMSIH --positive MSIH -o {dir}/run",
    "train-qc tumour {dir}/encoder {dir}/tissue-classes -o {dir}/tumour",
    "export --encoder {encoder} --heads {dir}/run --qc {dir}/tumour -o {dir}/bundle",
    "score {dir}/bundle {dir}/new/slides --slide-table {dir}/new/slide.csv "
    "--clini-table {dir}/new/clini.csv -o {dir}/scores",
    "report {dir}/scores",
)


def write_cohorts(directory: Path) -> None:
    marker = directory / "NOT_CLINICAL.txt"
    if not marker.exists() and any(directory.glob("*")):
        raise StainlineError(f"{directory} holds other files; choose another output directory")
    directory.mkdir(parents=True, exist_ok=True)
    marker.write_text(NOT_CLINICAL_NOTICE + "\n")
    _write_cohort(directory / "training", range(TRAINING_PATIENT_COUNT), grid_side=2)
    _write_cohort(directory / "new", range(100, 100 + NEW_PATIENT_COUNT), grid_side=11)
    _write_tissue_classes(directory / "tissue-classes")


def _write_cohort(directory: Path, seeds: range, *, grid_side: int) -> None:
    """Write `slides/`, `slide.csv` and `clini.csv`. MSI patients get more lymphocytes."""
    slides, labels = [], []
    for seed in seeds:
        patient, is_msi = f"patient-{seed:03}", seed % 2 == 0
        lymphocytes = np.random.default_rng(seed).uniform(0, 0.3) + 0.6 * is_msi
        texture = generate_tissue(seed, lymphocyte_density=lymphocytes)
        path = directory / "slides" / f"{patient}.svs"
        write_slide(path, texture, mpp=0.499, grid_size=(grid_side, grid_side))
        slides.append([patient, path.name])
        labels.append([patient, "MSIH" if is_msi else "nonMSIH"])
    write_table(directory / "slide.csv", ["PATIENT", "FILENAME"], slides)
    write_table(directory / "clini.csv", ["PATIENT", "isMSIH"], labels)


def _write_tissue_classes(directory: Path) -> None:
    """Write a directory of 256 um images for each class, as `train-qc tumour` takes them."""
    for name in ("TUM", "STR"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    for index, lymphocytes in enumerate(np.linspace(0, 0.9, _IMAGES_PER_CLASS).tolist()):
        tumour = generate_tissue(1000 + index, side_px=512, lymphocyte_density=lymphocytes)
        Image.fromarray(tumour).save(directory / f"TUM/{index:02}.jpg", quality=70)
        stroma = generate_tissue(2000 + index, side_px=512, lymphocyte_density=0, cellularity=0.03)
        Image.fromarray(stroma).save(directory / f"STR/{index:02}.jpg", quality=70)


def build_demo_commands(directory: Path, encoder: str) -> list[list[str]]:
    """Return the `stainline` commands that train and score on the cohorts in `directory`."""
    return [
        [argument.format(dir=directory, encoder=encoder) for argument in command.split()]
        for command in _COMMANDS
    ]
