"""Tiles as GeoJSON for QuPath, whose origin is the corner of the scan's bounds."""

from collections.abc import Iterator
from typing import Any

import msgspec

from stainline.engine.common.arrays import Floats
from stainline.engine.report.details import SlideDetails
from stainline.engine.report.geometry import get_tile_corners
from stainline.engine.report.layers import DIVERGING_PALETTE, QC_KIND_COLOURS


def encode_geojson(details: SlideDetails, tile_px: Floats, bounds_px: tuple[int, int]) -> bytes:
    width, height = tile_px.astype(int).tolist()

    def build_feature(corner: Floats, properties: dict[str, Any]) -> dict[str, Any]:
        x, y = (corner - bounds_px).astype(int).tolist()
        ring = [(x, y), (x + width, y), (x + width, y + height), (x, y + height), (x, y)]
        geometry = {"type": "Polygon", "coordinates": [ring]}
        return {"type": "Feature", "geometry": geometry, "properties": properties}

    features = [build_feature(*item) for item in _generate_objects(details)]
    return msgspec.json.encode({"type": "FeatureCollection", "features": features})


def _generate_objects(details: SlideDetails) -> Iterator[tuple[Floats, dict[str, Any]]]:
    tiles, corners = details.tiles, get_tile_corners(details.tiles, "px")
    names = [f"{t}_{kind}" for t in details.called_targets for kind in ("attention", "score")]
    columns = {name: tiles[name].tolist() for name in (*names, "tumour") if name in tiles}
    for corner, *values in zip(corners, *columns.values(), strict=True):
        measurements = dict(zip(columns, values, strict=True))
        yield corner, {"objectType": "tile", "measurements": measurements}
    kinds = details.cells["kind"] if "x_px" in details.cells else ()
    for corner, kind in zip(get_tile_corners(details.cells, "px"), kinds, strict=True):
        if kind in QC_KIND_COLOURS and kind != "empty":
            qc_class = {"name": f"QC {kind}", "color": QC_KIND_COLOURS[kind]}
            yield corner, {"objectType": "detection", "classification": qc_class}
    for top in details.top_tiles:
        name, index = ("Top by score", -1) if top.sign > 0 else ("Top by 1 - score", 0)
        group = {"name": name, "color": DIVERGING_PALETTE[index].tolist()}
        properties = {"objectType": "annotation", "name": f"{top.target} {top.label}"}
        yield corners[top.row], properties | {"classification": group, "isLocked": True}
