"""`train-qc matter`: train a U-Net to segment usable tissue, from images and their masks."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from stainline.engine.common.arrays import Mask, Pixels
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import normalise_key
from stainline.engine.preprocessing.tile_metrics import SAMPLE_STEP_UM, pad_for_unet
from stainline.models.qc import networks
from stainline.models.qc.networks import QC_MODEL_FORMAT, MatterNet, QcModelRecord

_IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_CROP_PX = 32
_MIN_IMAGES = 4


def train_matter_model(
    image_directory: Path,
    mask_directory: Path,
    output_directory: Path,
    *,
    mpp: float,
    step_count: int,
    seed: int,
) -> QcModelRecord:
    """Hold out a quarter of the images for the Dice score; the stored network omits them."""
    if not 0 < mpp <= 1.5 * SAMPLE_STEP_UM:
        raise StainlineError(
            f"--mpp must be above 0 and at most {1.5 * SAMPLE_STEP_UM:g}, not {mpp:g}, "
            f"because the U-Net runs at {SAMPLE_STEP_UM:g} um/px"
        )
    images, masks = _list_images(image_directory), _list_images(mask_directory)
    if missing := images.keys() - masks.keys():
        raise StainlineError(f"{mask_directory} has no mask for {images[min(missing)].name}")
    if len(images) < _MIN_IMAGES:
        raise StainlineError(
            f"{image_directory} has {len(images)} images; at least {_MIN_IMAGES} are needed"
        )
    with networks.write_model_directory(output_directory) as directory:
        rng, step = np.random.default_rng(seed), max(round(SAMPLE_STEP_UM / mpp), 1)
        pairs = [_read_masked_image(images[n], masks[n], step) for n in rng.permutation([*images])]
        held_out, training = pairs[: len(pairs) // 4], pairs[len(pairs) // 4 :]
        if len({value for pair in training for value in np.unique(pair[..., 3])}) < 2:
            raise StainlineError(
                f"the masks in {mask_directory} must have both matter (non-zero) and 0 pixels"
            )
        torch.manual_seed(seed)
        network, batches = MatterNet(), partial(_sample_batch, training, rng)
        networks.train_network(network, batches, step_count=step_count, learning_rate=5e-3)
        predicted = np.concatenate([_predict_mask(network, pair).ravel() for pair in held_out])
        truth = np.concatenate([pair[..., 3].ravel() > 0 for pair in held_out])
        dice = float(2 * (predicted & truth).sum() / max(predicted.sum() + truth.sum(), 1))
        summary = (
            f"Dice {dice:.3f} on {len(held_out)} held-out images, after {len(training)} others"
        )
        record = QcModelRecord(QC_MODEL_FORMAT, "matter", None, summary, {"dice": dice})
        networks.TrainedQcModel(record, network).save(directory)
    return record


def _list_images(directory: Path) -> dict[str, Path]:
    files = [path for path in sorted(directory.iterdir()) if path.suffix.lower() in _IMAGE_SUFFIXES]
    files = [path for path in files if not path.name.startswith(".")]
    if len(by_stem := {normalise_key(file.stem): file for file in files}) < len(files):
        raise StainlineError(f"{directory} has two images with the same file stem; rename one")
    return by_stem


def _read_masked_image(image_path: Path, mask_path: Path, step: int) -> Pixels:
    """Return (height, width, 4): RGB and the mask. Subsample as QC does, which preserves blur."""
    try:
        with Image.open(image_path) as image, Image.open(mask_path) as mask:
            if image.size != mask.size:
                raise ValueError(f"the mask is {mask.size} px, but the image is {image.size} px")
            mask_values = np.array(mask.convert("RGB") if len(mask.getbands()) > 1 else mask)
            threshold = 127 if mask.format == "JPEG" else 0
            matter = np.atleast_3d(mask_values > threshold).any(axis=2)
            pair = np.dstack([np.array(image.convert("RGB")), matter])[::step, ::step]
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise StainlineError(f"cannot use {image_path}: {error}") from error
    padding = [(0, max(_CROP_PX - side, 0)) for side in pair.shape[:2]]
    return np.pad(pair, [*padding, (0, 0)], "symmetric")


def _sample_batch(pairs: Sequence[Pixels], rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    crops = []
    for index in rng.integers(len(pairs), size=16):
        y, x = rng.integers(np.array(pairs[index].shape[:2]) - _CROP_PX + 1)
        crop = pairs[index][y : y + _CROP_PX, x : x + _CROP_PX]
        crops.append(np.rot90(crop, int(rng.integers(4))))
    batch = np.stack(crops)
    colours = 255 * (batch[..., :3] / 255) ** rng.uniform(0.75, 1.3, (len(batch), 1, 1, 3))
    return torch.from_numpy(colours.astype(np.uint8)), torch.from_numpy(batch[..., 3])


def _predict_mask(network: MatterNet, pair: Pixels) -> Mask:
    logits = network(torch.from_numpy(pad_for_unet(pair[..., :3])[None]))[0].numpy()
    return logits[: len(pair), : pair.shape[1]] > 0
