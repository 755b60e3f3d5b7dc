"""The slide viewer's page, scripts, overlays and tiles, independent of any HTTP framework."""

import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from jinja2 import Template

from stainline.engine.common.errors import StainlineError
from stainline.engine.common.worker_process import IsolatedDecoder
from stainline.engine.inputs.discovery import Source
from stainline.engine.report import layers
from stainline.engine.report.deep_zoom import TILE_PX, DeepZoomSource, NotFoundError
from stainline.engine.report.details import SlideDetails, read_details
from stainline.engine.report.geometry import get_tile_corners
from stainline.engine.report.page import NO_LINKS, PageLinks, build_region_path
from stainline.engine.report.rendering import read_static_file, render_template
from stainline.engine.report.source_locator import SourceLocator
from stainline.engine.results.reader import read_result_record

_TILE_PATH_PATTERN = re.compile(r"tiles/(\d{1,2})/(\d{1,7})_(\d{1,7})\.jpg")
_REGION_PATH_PATTERN = re.compile(r"regions/(\d{1,7})_(\d{1,7})_(\d{1,7})_(\d{1,7})/(\d{1,4})\.jpg")
_PREVIEW_PX = 120
_SCRIPT_NAMES = ("openseadragon.min.js", "viewer.js")
_MAX_CACHED_SLIDES = 16


@dataclass(frozen=True)
class Resource:
    content: bytes
    media_type: str = "text/html; charset=utf-8"


class SlideViewer:
    """Serves the viewer of any `details/<slide>` directory. Threads may share it.

    A server routes every path below one URL prefix for each slide to `get_resource`. The prefix
    ends in `/`, because the page's URLs are relative. One worker process decodes for all slides.
    """

    def __init__(self, source_locator: SourceLocator | None = None) -> None:
        self._source_locator = source_locator or SourceLocator()
        self._decoder = IsolatedDecoder()
        self._get_slot = lru_cache(_MAX_CACHED_SLIDES)(lambda *_key: _SourceSlot())

    def get_resource(
        self,
        details_directory: Path,
        path: str,
        *,
        links: PageLinks = NO_LINKS,
        template: str | Template = "viewer.html",
        context: Mapping[str, Any] | None = None,
        source: Source | None = None,
    ) -> Resource:
        """Return the page if `path` is empty, and otherwise a script or image that pages refer to.

        `template` may extend viewer.html, with the values in `context`. `source` is as in
        `get_tile_source`. Raises `NotFoundError` for an unknown `path`, and `StainlineError` if
        the slide is missing, changed or unreadable.
        """
        if path in _SCRIPT_NAMES:
            return Resource(read_static_file(path).encode(), "text/javascript; charset=utf-8")
        get_source = partial(self.get_tile_source, details_directory, source)
        if match := _TILE_PATH_PATTERN.fullmatch(path):
            return Resource(get_source().read_tile(*map(int, match.groups())), "image/jpeg")
        if match := _REGION_PATH_PATTERN.fullmatch(path):
            *box, long_side_px = map(int, match.groups())
            return Resource(get_source().read_region(box, long_side_px), "image/jpeg")
        if path:
            raise NotFoundError(f"the viewer has no file {path}")
        values = self._build_page_values(read_details(details_directory), get_source())
        return Resource(render_template(template, links=links, **values, **context or {}).encode())

    def get_tile_source(self, directory: Path, source: Source | None = None) -> DeepZoomSource:
        """Find the slide of the result in `directory`, and verify its digest once per version.

        A caller that has verified the slide itself gives it as `source`, with absolute paths.
        """
        try:
            version = (directory / "result.json").stat().st_mtime_ns
            slot = self._get_slot(directory, version, source)
            with slot.lock:
                if not (slot.source and slot.source.is_current()):
                    result = read_result_record(directory / "result.json").result
                    source = source or self._source_locator.find_pixels(result)
                    if source.kind != "slide":
                        raise StainlineError(f"{source.name} is not a whole slide")
                    slot.source = DeepZoomSource(self._decoder, source)
                return slot.source
        except OSError as error:
            raise StainlineError(f"cannot read {error.filename}: {error.strerror}") from error

    def close(self) -> None:
        self._decoder.close()

    def _build_page_values(self, details: SlideDetails, source: DeepZoomSource) -> dict[str, Any]:
        result = self._source_locator.add_extraction_provenance(details.result)
        details, rules = replace(details, result=result), self._source_locator.get_rules(result)
        home, views, markers, tile_boxes = [0, 0, *source.size_px], [], {}, {}
        if (viewport := details.build_viewport()) and viewport.geometry.unit == "px":
            home, tile_boxes = viewport.box, details.get_top_boxes_px(viewport.geometry)
            views = list(layers.generate_map_views(details, viewport, rules))
            corners = get_tile_corners(details.tiles, "px")
            markers = layers.build_markers(details, corners, viewport.geometry.tile_size.tolist())
        mpp = result.typed_provenance.mpp
        return {
            "result": result,
            "details": details,
            "rules": rules,
            "settings": {
                "width": source.size_px[0],
                "height": source.size_px[1],
                "tileSize": TILE_PX,
                "maxLevel": source.max_level,
                "mpp": mpp and mpp[0],
                "home": home,
            },
            "views": views,
            "markers": markers,
            "tile_boxes": tile_boxes,
            "tile_images": {
                r: build_region_path(box, _PREVIEW_PX) for r, box in tile_boxes.items()
            },
            "flagged_cells": layers.count_flagged_cells(details),
        }


class _SourceSlot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.source: DeepZoomSource | None = None
