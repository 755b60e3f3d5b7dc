"""QuPath's annotations, from GeoJSON, as a class for each tile."""

from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np

from stainline.engine.common.arrays import Floats, Ints
from stainline.engine.common.errors import StainlineError

_PX_PER_CELL = 8


def read_tile_classes(
    path: Path, origins_px: Ints, tile_px: tuple[int, int], bounds_px: tuple[int, int]
) -> list[str]:
    """Return the class that covers over half of each tile, or an empty string.

    QuPath's coordinates are relative to `bounds_px`.
    """
    side, cells = _PX_PER_CELL, origins_px // tile_px
    columns, rows = cells.max(axis=0) + 1
    class_map, names = np.zeros((rows * side, columns * side), np.int32), [""]
    # Draw the largest first, so that a nested annotation overrides the one around it.
    polygons = _read_polygons(path)
    polygons.sort(key=lambda polygon: -cv2.contourArea(polygon[1][0].astype(np.float32)))
    for name, rings in polygons:
        names += [name] * (name not in names)
        points = [np.rint((r + bounds_px) * side / tile_px - 0.5).astype(np.int32) for r in rings]
        cv2.fillPoly(class_map, points, (names.index(name),))
    blocks = class_map.reshape(rows, side, columns, side)[cells[:, 1], :, cells[:, 0]]
    counts = [np.bincount(block.ravel()) for block in blocks]
    return [names[count.argmax()] if count.max() > side**2 / 2 else "" for count in counts]


def _read_polygons(path: Path) -> list[tuple[str, list[Floats]]]:
    """Return each classified annotation's class name and rings: the outline, then the holes."""
    try:
        document: Any = msgspec.json.decode(path.read_text(encoding="utf-8-sig"))
        features = document if isinstance(document, list) else document.get("features", [document])
        polygons = []
        for feature in features:
            geometry, properties = feature["geometry"], feature.get("properties") or {}
            classification = properties.get("classification") or {}
            name = classification.get("name") or ": ".join(classification.get("names", ()))
            coordinates = geometry.get("coordinates")
            shapes = {"Polygon": [coordinates], "MultiPolygon": coordinates}
            if name and properties.get("objectType", "annotation") == "annotation":
                for rings in shapes.get(geometry["type"], ()):
                    polygons.append((name, [np.array(ring, float)[:, :2] for ring in rings]))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise StainlineError(f"{path} is not GeoJSON as QuPath exports it: {error!r}") from error
    return polygons
