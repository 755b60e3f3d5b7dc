"""The selectable map layers that overlay a slide, in colour-blind-safe palettes."""

import io
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image, PngImagePlugin

from stainline.engine.common.arrays import Floats, Ints, Mask, Pixels
from stainline.engine.report.details import SlideDetails, compute_relative_attention
from stainline.engine.report.geometry import ColumnTable, Viewport
from stainline.engine.results.decision import Rule

QC_KIND_COLOURS = {
    "blurred": (240, 228, 66),
    "pen": (0, 114, 178),
    "fold": (213, 94, 0),
    "artefact": (20, 20, 20),
    "empty": (200, 205, 210),
}
"""Okabe and Ito's hues, which also differ in lightness. Unflagged tissue is transparent."""

_PALETTE_SIZE = 255
_TRANSPARENT_INDEX = 255
_OUTLINE_COLOUR, _TISSUE_COLOUR = (0, 77, 64), (226, 190, 214)


def _interpolate_palette(*colours: tuple[int, int, int]) -> Pixels:
    positions, stops = np.linspace(0, 1, _PALETTE_SIZE), np.linspace(0, 1, len(colours))
    channels = [np.interp(positions, stops, channel) for channel in zip(*colours, strict=True)]
    return np.column_stack(channels).round().astype(np.uint8)


_VIRIDIS_BGR = cv2.applyColorMap(np.arange(_PALETTE_SIZE, dtype=np.uint8), cv2.COLORMAP_VIRIDIS)
SEQUENTIAL_PALETTE = _VIRIDIS_BGR.astype(np.uint8).reshape(-1, 3)[:, ::-1]
DIVERGING_PALETTE = _interpolate_palette(
    (8, 62, 130), (98, 166, 212), (247, 247, 247), (244, 160, 66), (150, 56, 4)
)


@dataclass(frozen=True)
class ColourScale:
    """A piecewise linear scale. The values in `stops` are evenly spaced along `colours`."""

    colours: Pixels
    stops: tuple[float, ...]

    def compute_palette_indices(self, values: Floats) -> Ints:
        stop_indices = np.linspace(0, _PALETTE_SIZE - 1, len(self.stops))
        return np.interp(values, self.stops, stop_indices).round().astype(np.uint8)

    def render_colour_bar(self) -> bytes:
        return _encode_png(np.arange(_PALETTE_SIZE)[None], self.colours)


@dataclass(frozen=True)
class MapView:
    kind: str
    """`slide`, `qc`, `tumour`, `attention` or `score`. legend.html has the captions."""
    image: bytes | None = None
    scale: ColourScale | None = None
    target: str = ""


@dataclass(frozen=True)
class TileMarker:
    label: str
    """A tile that is among the top of both rankings has both labels."""
    x: float
    y: float
    width: float
    height: float

    @property
    def outline(self) -> str:
        """SVG path data."""
        return f"M{self.x} {self.y}h{self.width}v{self.height}h{-self.width}z"


def build_markers(
    details: SlideDetails, corners: Floats | Ints, size: Sequence[float]
) -> dict[str, list[TileMarker]]:
    """Return the top tiles' markers by target. `corners` has a row for each row of tiles.csv."""
    labels: dict[str, dict[int, str]] = {target: {} for target in details.called_targets}
    for top in details.top_tiles:
        labels[top.target][top.row] = labels[top.target].get(top.row, "") + top.label
    return {
        target: [TileMarker(label, *corners[row].tolist(), *size) for row, label in rows.items()]
        for target, rows in labels.items()
    }


def generate_map_views(
    details: SlideDetails, viewport: Viewport, rules: Mapping[str, Rule]
) -> Iterator[MapView]:
    tiles = details.tiles

    def render_heatmap(values: Floats, scale: ColourScale, is_visible: Mask | bool) -> bytes:
        indices = np.where(is_visible, scale.compute_palette_indices(values), _TRANSPARENT_INDEX)
        image = viewport.paint_tiles(tiles, indices, _TRANSPARENT_INDEX)
        return _encode_png(image, scale.colours, viewport)

    if f"x_{viewport.geometry.unit}" in details.cells:
        yield MapView("qc", _render_qc_map(viewport, details.cells))
    if "tumour" in tiles:
        scale = ColourScale(SEQUENTIAL_PALETTE, (0, 1))
        yield MapView("tumour", render_heatmap(tiles["tumour"], scale, True), scale)
    for target in details.called_targets:
        weights = compute_relative_attention(tiles, target)
        # From the slide's lowest weight to its highest, as in Niehues et al.
        weight_range = float(weights[weights > 0].min()), float(weights.max())
        for kind, values, scale in (
            ("attention", weights, ColourScale(SEQUENTIAL_PALETTE, weight_range)),
            ("score", tiles[f"{target}_score"], build_score_scale(rules.get(target))),
        ):
            yield MapView(kind, render_heatmap(values, scale, weights > 0), scale, target)


def count_flagged_cells(details: SlideDetails) -> list[tuple[str, str, int]]:
    """Return the name, CSS colour and count of each kind of cell that QC flagged."""
    counts = Counter(details.cells.get("kind", ()))
    return [
        (kind, f"#{bytes(colour).hex()}", counts[kind])
        for kind, colour in QC_KIND_COLOURS.items()
        if counts[kind]
    ]


def build_score_scale(rule: Rule | None) -> ColourScale:
    """Return a scale that is white at the threshold, or at 0.5 without one."""
    midpoint = 0.5 if not rule or rule.threshold is None else rule.threshold
    return ColourScale(DIVERGING_PALETTE, (0, midpoint, 1))


def render_silhouette(viewport: Viewport, tables: Sequence[ColumnTable]) -> bytes:
    """Return a PNG of the area that the tiles cover, which replaces a missing thumbnail."""
    indices = np.minimum.reduce([viewport.paint_tiles(t, 0, _TRANSPARENT_INDEX) for t in tables])
    return _encode_png(indices, np.array([_TISSUE_COLOUR]), viewport)


def _render_qc_map(viewport: Viewport, cells: ColumnTable) -> bytes:
    """Return a PNG of the flagged cells in their colours, with an outline of the scored ones."""
    index_by_kind = {kind: index for index, kind in enumerate(QC_KIND_COLOURS)}
    cell_indices = [index_by_kind.get(kind, _TRANSPARENT_INDEX) for kind in cells["kind"]]
    indices = viewport.paint_tiles(cells, cell_indices, _TRANSPARENT_INDEX)
    scored = viewport.paint_tiles(cells, cells["scored"] > 0, 0)
    kernel_px = 2 * max(max(viewport.size_px) // 250, 1) + 1
    interior = cv2.erode(scored, np.ones((kernel_px, kernel_px), np.uint8), borderValue=(0,))
    indices[scored > interior] = len(QC_KIND_COLOURS)
    return _encode_png(indices, np.array([*QC_KIND_COLOURS.values(), _OUTLINE_COLOUR]), viewport)


def _encode_png(indices: Ints, colours: Ints, viewport: Viewport | None = None) -> bytes:
    image = Image.fromarray(indices.astype(np.uint8, copy=False))
    image.putpalette(colours.astype(np.uint8).tobytes().ljust(768, b"\xff"))
    metadata, file = PngImagePlugin.PngInfo(), io.BytesIO()
    if viewport:
        size, unit = viewport.geometry.tile_size, viewport.geometry.unit
        metadata.add_text(f"origin_{unit}", "{:.9g}, {:.9g}".format(*viewport.origin_cell * size))
        metadata.add_text(f"pixel_{unit}", "{:.9g}, {:.9g}".format(*size / viewport.side_px))
    image.save(file, "PNG", transparency=_TRANSPARENT_INDEX, pnginfo=metadata, compress_level=2)
    return file.getvalue()
