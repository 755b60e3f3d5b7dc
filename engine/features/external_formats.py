"""Infer the encoder and tile geometry from the feature files of marugoto, STAMP and TRIDENT."""

import re
from dataclasses import replace

import h5py
import numpy as np

from stainline.engine.bundle.feature_space import NIEHUES_SPACE, FeatureSpace
from stainline.engine.common.errors import StainlineError
from stainline.engine.preprocessing.tile_layout import TileLayout

# "retcll" is marugoto's own spelling. STAMP used the same encoder on other tiles.
_MARUGOTO_RETCCL = re.compile(r"^(?!.*stamp).*retc[cl]l", re.IGNORECASE)
_STAMP_1_TILE_UM, _STAMP_1_TILE_PX = 256, 224

TRIDENT_EXTRACTOR = re.compile(r"trident-(?P<encoder>.+)-(?P<tile_px>\d+)px-[\d.]+x")
"""Matches the name that `infer_layout_and_space` gives to TRIDENT's features."""


def read_text_attribute(item: h5py.HLObject, name: str) -> str:
    value = item.attrs.get(name, "")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def infer_layout_and_space(
    file: h5py.File, dataset: h5py.Dataset
) -> tuple[TileLayout, FeatureSpace]:
    layout = replace(_read_coordinates(file, dataset), tile_um=_infer_tile_um(file))
    stated, width = read_text_attribute(file, "extractor"), dataset.shape[1]
    from_stamp = "stamp_version" in file.attrs
    if _MARUGOTO_RETCCL.match(stated) and width == NIEHUES_SPACE.width and not from_stamp:
        return layout, NIEHUES_SPACE
    extractor = stated or _infer_trident_extractor(file, dataset)
    name = extractor or "an unnamed extractor"
    tile_px = int(file.attrs.get("tile_size_px", 0)) or None
    return layout, FeatureSpace(name, extractor, width, None, layout.tile_um, tile_px)


def _read_coordinates(file: h5py.File, dataset: h5py.Dataset) -> TileLayout:
    stored = file.get("coords")
    if not isinstance(stored, h5py.Dataset) or stored.shape != (len(dataset), 2):
        return TileLayout()
    coords, extractor = stored[:], read_text_attribute(file, "extractor").lower()
    if unit := read_text_attribute(file, "unit"):
        if unit != "um":
            raise StainlineError(f"the coordinates have the unknown unit {unit!r}; expected 'um'")
        return TileLayout(origins_um=coords.astype(np.float64))
    # STAMP 1 and its predecessor store pixels of a rescaled slide, without a unit attribute.
    coords = coords.astype(np.int64)
    is_level_0 = "marugoto" in extractor or "patch_size" in stored.attrs
    if "stamp" in extractor or (
        not is_level_0 and np.gcd.reduce(coords.ravel()) == _STAMP_1_TILE_PX
    ):
        return TileLayout(origins_um=coords * _STAMP_1_TILE_UM / _STAMP_1_TILE_PX)
    return TileLayout(coords)


def _infer_tile_um(file: h5py.File) -> float | None:
    """TRIDENT stores only a magnification, so its size is nominal. marugoto's is assumed."""
    if tile_um := file.attrs.get("tile_size_um", file.attrs.get("tile_size")):
        return float(tile_um)
    patching = file["coords"].attrs if "coords" in file else {}
    if magnification := patching.get("target_magnification"):
        return float(patching["patch_size"] * 10 / magnification)
    extractor = read_text_attribute(file, "extractor").lower()
    return _STAMP_1_TILE_UM if re.search("marugoto|stamp|retc[cl]l", extractor) else None


def _infer_trident_extractor(file: h5py.File, dataset: h5py.Dataset) -> str:
    """Early TRIDENT versions name the encoder only in the output directory, `savetodir`."""
    match = re.search(r"features_([^/\\]+)[/\\]?$", read_text_attribute(dataset, "savetodir"))
    encoder = read_text_attribute(dataset, "encoder") or (match[1] if match else "")
    if not encoder or "coords" not in file:
        return ""
    size, magnification = (
        file["coords"].attrs.get(key, 0) for key in ("patch_size", "target_magnification")
    )
    return f"trident-{encoder}-{float(size):g}px-{float(magnification):g}x"
