"""`train-qc tumour`: train a tumour classifier on class directories or annotated slides."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import recall_score

from stainline.analysis.stats.metrics import compute_auroc
from stainline.engine.common.arrays import Floats, Mask, Pixels
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import normalise_key
from stainline.engine.common.timing import StageTimer
from stainline.engine.inputs.discovery import Source, find_sources
from stainline.engine.preprocessing.resize import resize_image
from stainline.engine.scoring.in_process import InProcessScorer
from stainline.engine.scoring.scorer import Scorer
from stainline.engine.slides.tiles import read_tile_image
from stainline.models.qc import networks
from stainline.models.qc.annotations import read_tile_classes
from stainline.models.qc.networks import QC_MODEL_FORMAT, QcModelRecord, TumourNet

log = logging.getLogger(__name__)

_TUMOUR_CLASS_PATTERN = re.compile(r"[\W\d_]*tum(ou?r)?")
_NCT_MPP = 0.5
_HELD_OUT_FRACTION = 0.25
_MOSAIC_COUNT_RANGE = (16, 2000)
"""The minimum and maximum per class, on each side of the training/held-out split."""


@dataclass(frozen=True)
class _LabelledFeatures:
    class_name: str
    features: Floats
    is_held_out: bool
    source_count: int


def train_tumour_model(
    bundle: Path,
    data_directory: Path,
    output_directory: Path,
    *,
    tumour_classes: Sequence[str],
    mpp: float | None,
    seed: int,
) -> QcModelRecord:
    """Measure on a held-out quarter, then train the stored network on all of the data."""
    sources = find_sources([data_directory], skip=output_directory)
    has_only_images = all(source.kind == "tiles" for source in sources)
    # Mosaics need direct access to the encoder. Slides are decoded only in the isolated worker.
    scorer_type = InProcessScorer if has_only_images else Scorer
    rng = np.random.default_rng(seed)
    with (
        networks.write_model_directory(output_directory) as directory,
        scorer_type(bundle, mpp=mpp, qc=False) as scorer,
    ):
        scorer.info.require_encoder()
        if isinstance(scorer, Scorer):
            parts, unit = list(_encode_annotated_slides(sources, scorer, rng)), "slides"
        else:
            # Check the class names before the images are encoded.
            _find_tumour_classes([s.name for s in sources], tumour_classes, data_directory)
            image_mpp, unit = mpp or _NCT_MPP, "images"
            parts = [p for s in sources for p in _encode_class_images(s, scorer, image_mpp, rng)]
        names = _find_tumour_classes([p.class_name for p in parts], tumour_classes, data_directory)
        features = np.concatenate([part.features for part in parts], dtype=np.float32)
        row_counts = [len(part.features) for part in parts]
        is_tumour = np.repeat([part.class_name in names for part in parts], row_counts)
        is_held_out = np.repeat([part.is_held_out for part in parts], row_counts)
        if len({*zip(is_tumour, is_held_out, strict=True)}) < 4:
            raise StainlineError(
                f"{data_directory} has too few {unit}: the training set and the held-out quarter "
                "each need tumour and other tissue"
            )
        network = _fit_classifier(features[~is_held_out], is_tumour[~is_held_out], seed)
        logits, truth = network(torch.tensor(features[is_held_out])).numpy(), is_tumour[is_held_out]
        auroc = compute_auroc(truth, logits)
        specificity, sensitivity = recall_score(truth, logits >= 0, average=None).tolist()
        metrics = {"auroc": auroc, "sensitivity": sensitivity, "specificity": specificity}
        source_count = sum(part.source_count for part in parts if part.is_held_out)
        summary = (
            f"AUROC {auroc:.3f}, sensitivity {sensitivity:.2f} and specificity {specificity:.2f} "
            f"on {is_held_out.sum()} tiles from {source_count} held-out {unit}"
        )
        space = scorer.info.manifest.space
        record = QcModelRecord(QC_MODEL_FORMAT, "tumour", space, summary, metrics)
        networks.TrainedQcModel(record, _fit_classifier(features, is_tumour, seed)).save(directory)
    return record


def _find_tumour_classes(
    names: Sequence[str], requested: Sequence[str], data_directory: Path
) -> set[str]:
    keys = {*map(normalise_key, requested)}
    is_tumour = keys.__contains__ if keys else _TUMOUR_CLASS_PATTERN.fullmatch
    selected = {name for name in names if is_tumour(normalise_key(name))}
    if not selected or selected == {*names} or keys - {*map(normalise_key, names)}:
        raise StainlineError(
            f"{data_directory} has the classes {', '.join(sorted({*names})) or '(none)'}, but "
            "needs tumour and other tissue; name the tumour classes with --tumour"
        )
    return selected


def _fit_classifier(values: Floats, truth: Mask, seed: int) -> TumourNet:
    """Train on balanced batches, regardless of the share of tumour in the data."""
    torch.manual_seed(seed)
    features = torch.from_numpy(values)
    network, rng = TumourNet(features.shape[1]), np.random.default_rng(seed)
    rows_by_class = np.flatnonzero(~truth), np.flatnonzero(truth)
    network.mean = features.mean(dim=0)
    network.gain = 1 / features.var(dim=0).mean().sqrt().clamp(min=1e-6)

    def sample_batch() -> tuple[torch.Tensor, torch.Tensor]:
        indices = np.concatenate([rng.choice(rows, 32) for rows in rows_by_class])
        return features[indices], torch.from_numpy(truth[indices])

    step_count = max(len(features) // 4, 200)
    networks.train_network(network, sample_batch, step_count=step_count, learning_rate=1e-3)
    return network


def _encode_class_images(
    source: Source, scorer: InProcessScorer, mpp: float, rng: np.random.Generator
) -> Iterator[_LabelledFeatures]:
    """Split the images before building mosaics, so that no image is in both sets."""
    encoder = scorer.encoder
    assert encoder
    preprocessor = encoder.make_preprocessor(scorer.info.manifest.space, StageTimer())
    recipe = preprocessor.recipe

    def encode_mosaic(paths: list[Path], seed: int) -> Floats | None:
        mosaic = build_mosaic(paths, round(recipe.tile_um / mpp), np.random.default_rng(seed))
        resized = resize_image(mosaic, recipe.tile_px, "bicubic")
        tile = preprocessor.process_image(resized, is_jpeg=False)
        return None if tile is None else encoder(tile[None])[0]

    files = [source.files[index] for index in rng.permutation(len(source.files))]
    held_out_count = round(_HELD_OUT_FRACTION * len(files))
    for subset, is_held_out in ((files[:held_out_count], True), (files[held_out_count:], False)):
        mosaic_count = np.clip(len(subset), *_MOSAIC_COUNT_RANGE) if subset else 0
        seeds = rng.integers(2**31, size=mosaic_count).tolist()
        results = scorer.pool.map(partial(encode_mosaic, subset), seeds)
        if rows := [row for row in results if row is not None]:
            yield _LabelledFeatures(source.name, np.stack(rows), is_held_out, len(subset))


def build_mosaic(files: Sequence[Path], side_px: int, rng: np.random.Generator) -> Pixels:
    """Tile random images at their own scale. One of NCT-CRC-HE's covers only 112 um."""

    def sample_image() -> Pixels:
        image, _ = read_tile_image(files[int(rng.integers(len(files)))])
        return np.rot90(image, int(rng.integers(4)))

    rows: list[Pixels] = []
    while sum(map(len, rows)) < side_px:
        row = [sample_image()]
        while sum(map(len, row)) < side_px:
            row.append(sample_image())
        rows.append(np.hstack([image[: min(map(len, row))] for image in row])[:, :side_px])
    return np.ascontiguousarray(np.vstack(rows)[:side_px])


def _encode_annotated_slides(
    sources: Sequence[Source], scorer: Scorer, rng: np.random.Generator
) -> Iterator[_LabelledFeatures]:
    held_out = rng.permutation(len(sources)) < max(round(_HELD_OUT_FRACTION * len(sources)), 1)
    for source in sources:
        source.require_usable()
        path = _get_annotation_path(source)
        if source.kind != "slide" or not path.is_file():
            raise StainlineError(f"{source.path} is not a slide with {path} beside it")
    for source, is_held_out in zip(sources, held_out.tolist(), strict=True):
        log.info("Reading %s", source.name)
        result = scorer.extract(source)
        if not (features := result.features):
            raise StainlineError(f"{source.path}: {result.reason}")
        layout, bounds_px = features.layout, result.typed_provenance.bounds_px
        assert layout.origins_px is not None and layout.tile_px and bounds_px
        path = _get_annotation_path(source)
        names = np.array(read_tile_classes(path, layout.origins_px, layout.tile_px, bounds_px))
        for index, name in enumerate(sorted({*names.tolist()} - {""})):
            values = features.values[names == name]
            yield _LabelledFeatures(name, values, is_held_out, source_count=int(index == 0))


def _get_annotation_path(source: Source) -> Path:
    slide_path = source.path if source.name == source.path.name else source.path.parent
    return slide_path.with_name(f"{source.stem}.geojson")
