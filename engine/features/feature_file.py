"""A slide's feature vectors, and the `.h5` files that hold them."""

import io
import math
from dataclasses import dataclass
from pathlib import Path

import h5py
import msgspec
import numpy as np

from stainline.engine.bundle.feature_space import FeatureSpace
from stainline.engine.common.arrays import Floats
from stainline.engine.common.choices import CoordsUnit
from stainline.engine.common.errors import NotAssessableError, StainlineError
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.common.storage import require_format, write_bytes
from stainline.engine.features import external_formats
from stainline.engine.features.sampling import TileSample
from stainline.engine.features.tumour_estimate import TumourEstimate
from stainline.engine.preprocessing.tile_layout import TileLayout, TileMetrics

FEATURE_FORMAT = 3
MAX_FEATURE_VALUES = 2_000_000_000

_MAX_BLANK_FRACTION = 0.25
"""Faint tiles can round to zero in float16, so some are allowed."""


@dataclass(frozen=True)
class Features:
    values: Floats
    """(tiles, width), in float16 as in feature files, so a slide and its file score identically."""
    layout: TileLayout
    space: FeatureSpace
    precision: str = ""
    """The encoder's precision; empty for another tool's file."""
    note: str = ""
    """Warnings from the extraction, which every result from these features repeats."""
    damaged_mm2: float = 0.0
    tile_metrics: TileMetrics | None = None
    sample: TileSample | None = None
    """Set if triage read only some of the candidates."""
    tumour_estimate: TumourEstimate | None = None
    """From a tumour classifier on pixels, if the bundle that encoded the tiles has one."""
    record_json: str | None = None
    """The `record` that `write_features` stored, if they were read from such a file."""

    def require_valid(self) -> None:
        """Reject blank or non-finite features, to which the heads would give a confident score."""
        if not len(self.values):
            raise NotAssessableError("no tissue: there are no usable tiles")
        # Unsigned float16 values sort like their bit patterns, and integers are ten times faster.
        blocks = np.array_split(self.values.view(np.uint16), len(self.values) // 1024 + 1)
        peaks = np.concatenate([(block & 0x7FFF).max(axis=1) for block in blocks]).view(np.float16)
        if not np.isfinite(peaks).all():
            raise StainlineError("the features have non-finite values (NaN or infinity)")
        blank_count = np.count_nonzero(peaks == 0)
        if blank_count > _MAX_BLANK_FRACTION * len(self.values):
            raise NotAssessableError(
                f"the features are blank: {blank_count} tiles have only zero values",
                "extract them again",
                ReasonCode.BLANK_FEATURES,
            )


def write_features(
    path: Path, features: Features, *, input_px: int, record: bytes, coords_unit: CoordsUnit = "um"
) -> None:
    """Write the layout that marugoto and STAMP read, plus `record`, the run's JSON metadata.

    Both read `coords`. STAMP takes them as microns. marugoto needs integers, and takes them as
    level-0 pixels when it draws its heatmap over the slide.
    """
    layout, count = features.layout, len(features.values)
    space = msgspec.structs.replace(features.space, external_extractor="")
    assert space.recipe
    has_positions = layout.origins_px is not None and layout.mpp is not None
    if coords_unit == "px" and layout.origins_px is not None:
        coords, has_positions = layout.origins_px, True
    elif has_positions:
        coords = np.asarray(layout.origins_px) * np.asarray(layout.mpp)
    else:  # Tile images get nominal positions on a square grid.
        rows, columns = np.divmod(np.arange(count), math.isqrt(count))
        tile_size = space.recipe.tile_px if coords_unit == "px" else space.recipe.tile_um
        coords = np.stack([columns, rows], axis=1) * tile_size
    buffer = io.BytesIO()  # HDF5 can crash the process if a write to disk fails.
    with h5py.File(buffer, "w") as file:
        file["feats"] = features.values
        file["coords"] = np.rint(coords).astype(np.int32)
        if layout.origins_px is not None:
            file["coords_px"] = layout.origins_px
        if layout.files is not None:
            file["tile_files"] = [name.encode(errors="replace") for name in layout.files]
        if layout.tile_px:
            file.attrs["stainline_tile_px"] = layout.tile_px
        if metrics := features.tile_metrics:
            file["survey/measures"], file["survey/scored"] = metrics.values, metrics.scored
            if metrics.layout.origins_px is not None:
                file["survey/coords_px"] = metrics.layout.origins_px
        if estimate := features.tumour_estimate:
            file.attrs["stainline_tumour_estimate"] = msgspec.json.encode(estimate).decode()
        if coords_unit == "um":
            file.attrs["tile_size_um"] = space.recipe.tile_um
        else:  # STAMP then refuses the file, and does not infer microns from the stride.
            file.attrs["tile_size"] = 0
        file.attrs.update(
            extractor=f"stainline-{space.encoder}-{space.digest[:8]}",
            feat_type="tile",
            unit=coords_unit,
            tile_size_px=space.recipe.get_input_transform(input_px).resize_px,
            coords_are_nominal=not has_positions,
            stainline_format=FEATURE_FORMAT,
            stainline_space=msgspec.json.encode(space).decode(),
            stainline_precision=features.precision,
            stainline_note=features.note,
            stainline_damaged_mm2=features.damaged_mm2,
            stainline_record=record.decode(),
        )
    write_bytes(path, buffer.getbuffer())


def read_record_json(path: Path) -> str | None:
    """Return the `record` that `write_features` stored, or None for another tool's file."""
    with h5py.File(path, "r") as file:
        record: str | None = file.attrs.get("stainline_record")
        return record


def read_coords_unit(path: Path) -> str:
    with h5py.File(path, "r") as file:
        return external_formats.read_text_attribute(file, "unit")


def read_features(path: Path) -> Features:
    """Read a feature file of Stainline, marugoto, STAMP or TRIDENT."""
    try:
        with h5py.File(path, "r") as file:
            dataset = _get_feature_dataset(file)
            with np.errstate(over="ignore"):  # `require_valid` rejects the infinities.
                values = dataset[:].astype(np.float16, copy=False)
            if "stainline_format" in file.attrs:
                return _read_native_features(file, values, path)
            layout, space = external_formats.infer_layout_and_space(file, dataset)
            if "augmented" in file:
                is_original = ~file["augmented"][:].astype(bool)
                values = values[is_original]
                layout = layout.select_tiles(np.flatnonzero(is_original).tolist())
            return Features(values, layout, space)
    except (OSError, KeyError, IndexError, ValueError) as error:
        raise StainlineError(f"not a readable feature file: {error}") from error


def _get_feature_dataset(file: h5py.File) -> h5py.Dataset:
    dataset = file.get("feats", file.get("features"))
    if not isinstance(dataset, h5py.Dataset):
        names = ", ".join([*file][:8]) or "nothing"
        contents = "only coordinates, as from patching" if "coords" in file else names
        raise StainlineError(
            f"no features: the file lacks `feats` and `features`; it has {contents}"
        )
    feature_type = external_formats.read_text_attribute(file, "feat_type")
    if dataset.ndim != 2 or feature_type not in ("", "tile"):
        raise StainlineError(
            f"the features (shape {dataset.shape}, feat_type {feature_type!r}) are not one row "
            "for each tile; slide-level and patient-level features are not supported"
        )
    if dataset.dtype.kind != "f" or not dataset.shape[1]:
        raise StainlineError(
            f"no features: expected floats, but found {dataset.shape[1]} columns of {dataset.dtype}"
        )
    if dataset.size > MAX_FEATURE_VALUES:
        raise StainlineError(
            f"the file has {dataset.size:,} values; the limit is {MAX_FEATURE_VALUES:,}"
        )
    return dataset


def _read_native_features(file: h5py.File, values: Floats, path: Path) -> Features:
    attrs = file.attrs
    require_format(attrs["stainline_format"], FEATURE_FORMAT, path)
    space = msgspec.json.decode(attrs["stainline_space"], type=FeatureSpace)
    if values.shape[1] != space.width:
        raise StainlineError(f"the features are {values.shape[1]} wide, but are labelled {space}")
    # Another tool may have removed feature rows without updating these two datasets.
    origins, names = (
        file[key][:] if len(file.get(key, ())) == len(values) > 0 else None
        for key in ("coords_px", "tile_files")
    )
    tile_px = tuple(attrs["stainline_tile_px"].tolist()) if "stainline_tile_px" in attrs else None
    files = None if names is None else [name.decode() for name in names]
    tile_um = space.recipe.tile_um if space.recipe else None
    layout = TileLayout(origins, files=files, tile_px=tile_px, tile_um=tile_um)
    metrics = None
    if group := file.get("survey"):
        metrics_origins = group["coords_px"][:] if "coords_px" in group else None
        metrics_layout = TileLayout(metrics_origins, tile_px=tile_px)
        metrics = TileMetrics(group["measures"][:], group["scored"][:], metrics_layout)
    estimate_json = attrs.get("stainline_tumour_estimate", "null")
    estimate = msgspec.json.decode(estimate_json, type=TumourEstimate | None)
    return Features(
        values,
        layout,
        space,
        precision=attrs["stainline_precision"],
        note=attrs["stainline_note"],
        damaged_mm2=float(attrs.get("stainline_damaged_mm2", 0)),
        tile_metrics=metrics,
        tumour_estimate=estimate if estimate and estimate.bag_size == len(values) else None,
        record_json=attrs.get("stainline_record"),
    )
