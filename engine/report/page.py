"""One slide's report: its HTML page, and the files that are written next to it."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jinja2 import Template

from stainline.engine.common.errors import StainlineError
from stainline.engine.common.worker_process import IsolatedDecoder
from stainline.engine.inputs.discovery import Source
from stainline.engine.report import images, layers
from stainline.engine.report.details import SlideDetails, TopTile, read_details
from stainline.engine.report.geometry import Viewport
from stainline.engine.report.gradcam import GradCam, render_overlay
from stainline.engine.report.guidance import UNUSABLE_RESULT, get_slide_guidance
from stainline.engine.report.images import ReportImages
from stainline.engine.report.qupath import encode_geojson
from stainline.engine.report.rendering import render_template
from stainline.engine.report.source_locator import SourceLocator
from stainline.engine.results.decision import Rule

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PageLinks:
    """The URLs of a page's navigation bar. An empty URL has no link."""

    index_url: str = ""
    case_name: str = ""
    case_url: str = ""
    report_url: str = ""
    viewer_url: str = ""


NO_LINKS = PageLinks()


def slide_page(
    details: Path, *, slides: Path | None = None, bundle: Path | None = None, grad_cam: bool = False
) -> str:
    """Return the self-contained HTML page of one `details/<slide>` directory."""
    with closing(ReportRenderer(slides=slides, bundle=bundle, grad_cam=grad_cam)) as renderer:
        return renderer.render_report(read_details(details))["html"].decode()


def render_linked_page(
    details: SlideDetails,
    *,
    links: PageLinks = NO_LINKS,
    template: str | Template = "slide.html",
    context: Mapping[str, Any] | None = None,
) -> str:
    """Return a slide's page for a server, without reading the slide.

    Its pictures of the tissue are URLs below `links.viewer_url`, and are omitted without that.
    `template` may extend slide.html, with the values in `context`.
    """
    viewport, background, tile_urls = details.build_viewport(), None, {}
    if links.viewer_url and viewport and viewport.geometry.unit == "px":
        prefix = links.viewer_url.partition("?")[0]
        background = prefix + build_region_path(viewport.box, max(viewport.size_px))
        for row, box in details.get_top_boxes_px(viewport.geometry).items():
            tile_urls[row] = prefix + build_region_path(box, images.DISPLAY_TILE_PX)
    rules = details.result.rules
    views = _list_map_views(details, viewport, rules, bool(background))
    values = {"links": links, "grad_cams": {}, "omissions": [], **(context or {})}
    return _render_page(template, details, rules, viewport, views, background, tile_urls, values)


def build_region_path(box: Sequence[int], long_side_px: int) -> str:
    """Return the path below a viewer's URL of the JPEG of `box`."""
    return f"regions/{'_'.join(map(str, box))}/{long_side_px}.jpg"


class ReportRenderer:
    """Owns what the slides of a batch share: the worker process, bundles and located inputs."""

    def __init__(
        self, *, slides: Path | None = None, bundle: Path | None = None, grad_cam: bool = False
    ) -> None:
        self.source_locator, self._grad_cam = SourceLocator(slides, bundle), grad_cam
        self._decoder, self._pool = IsolatedDecoder(), images.create_thread_pool()
        self._grad_cam_by_bundle: dict[str, GradCam] = {}

    def render_report(
        self,
        details: SlideDetails,
        *,
        links: PageLinks = NO_LINKS,
        template: str | Template = "slide.html",
        context: Mapping[str, Any] | None = None,
    ) -> dict[str, bytes]:
        """Return the page and the files next to it by suffix, such as `html` and `slide.jpg`.

        If the input is missing or cannot be decoded, the page has no pictures and says why.
        `template` may extend slide.html, with the values in `context`.
        """
        result = self.source_locator.add_extraction_provenance(details.result)
        details, rules = replace(details, result=result), self.source_locator.get_rules(result)
        source, pictures, omissions = None, ReportImages(), []
        if result.status != "failed":  # Scoring could not read a failed slide either.
            try:
                source = self.source_locator.find_pixels(result)
                pictures = self._load_images(source, details)
            except (StainlineError, OSError) as error:
                omissions.append(f"No pictures of the tissue: {error}.")
                source, pictures = None, self._load_images(None, details)
        grad_cams = self._render_grad_cams(source, details, omissions)
        for omission in omissions:
            log.warning("%s: %s", result.slide, omission)
        views = _list_map_views(details, pictures.viewport, rules, bool(pictures.thumbnail))
        files = {f"{v.target}-{v.kind}.png".lstrip("-"): v.image for v in views if v.image}
        files |= {"slide.jpg": pictures.thumbnail} if pictures.thumbnail else {}
        files |= _build_qupath_files(details, pictures, omissions)
        values = {"links": links, "grad_cams": grad_cams, "omissions": omissions, **(context or {})}
        html = _render_page(
            template,
            details,
            rules,
            pictures.viewport,
            views,
            pictures.thumbnail,
            pictures.tiles,
            values,
        )
        return {"html": html.encode(), **files}

    def close(self) -> None:
        self._decoder.close()
        self._pool.close()

    def _load_images(self, source: Source | None, details: SlideDetails) -> ReportImages:
        """Without `source`, only the viewport is set."""
        if source and source.kind == "slide" and (geometry := details.infer_geometry()):
            positions, corners_px = details.list_positions(geometry), details.get_top_corners_px()
            return self._decoder.call(
                images.decode_slide_images, source, geometry, positions, corners_px
            )
        tiles = {}
        if source and (paths := details.find_top_files(source)):
            tiles = self._decoder.call(images.decode_tile_images, paths)
        return ReportImages(details.build_viewport(), tiles=tiles)

    def _render_grad_cams(
        self, source: Source | None, details: SlideDetails, omissions: list[str]
    ) -> dict[TopTile, bytes]:
        """Return a JPEG for each top tile, and append the cause of any failure to `omissions`."""
        if not (self._grad_cam and details.top_tiles):
            return {}
        try:
            if not source:
                raise StainlineError("it needs the tiles' pixels")
            bundle = self.source_locator.find_bundle(details.result)
            if bundle.digest not in self._grad_cam_by_bundle:
                self._grad_cam_by_bundle[bundle.digest] = GradCam(bundle, self._pool)
            grad_cam = self._grad_cam_by_bundle[bundle.digest]
            tiles = grad_cam.load_input_tiles(self._decoder, source, details)
        except StainlineError as error:
            omissions.append(f"No Grad-CAM: {error}.")
            return {}
        overlays = {}
        for top in (top for top in details.top_tiles if top.row in tiles):
            try:
                gradients = top.sign * grad_cam.compute_gradients(tiles[top.row], top.target)
                overlays[top] = images.encode_report_jpeg(render_overlay(tiles[top.row], gradients))
            except StainlineError as error:
                if (omission := f"No Grad-CAM: {error}.") not in omissions:
                    omissions.append(omission)
        return overlays


def _list_map_views(
    details: SlideDetails, viewport: Viewport | None, rules: Mapping[str, Rule], has_thumbnail: bool
) -> list[layers.MapView]:
    if not viewport:
        return []
    return [layers.MapView("slide")] * has_thumbnail + [
        *layers.generate_map_views(details, viewport, rules)
    ]


def _render_page(
    template: str | Template,
    details: SlideDetails,
    rules: Mapping[str, Rule],
    viewport: Viewport | None,
    views: Sequence[layers.MapView],
    background: bytes | str | None,
    tile_images: Mapping[int, bytes | str],
    values: Mapping[str, Any],
) -> str:
    """An image is a JPEG or its URL."""
    result, markers = details.result, {}
    if viewport:
        corners = viewport.compute_corners_px(details.tiles)
        markers = layers.build_markers(details, corners, [viewport.side_px] * 2)
        background = background or layers.render_silhouette(
            viewport, [details.tiles, details.cells]
        )
    return render_template(
        template,
        result=result,
        details=details,
        guidance=UNUSABLE_RESULT if details.is_placeholder else get_slide_guidance(result),
        rules=rules,
        provenance=result.typed_provenance,
        viewport=viewport,
        background=background,
        views=views,
        markers=markers,
        flagged_cells=layers.count_flagged_cells(details),
        tile_images=tile_images,
        **values,
    )


def _build_qupath_files(
    details: SlideDetails, pictures: ReportImages, omissions: list[str]
) -> dict[str, bytes]:
    """Return no GeoJSON if the scan's bounds are unknown, because its outlines would be offset."""
    if not (details.tiles or details.cells):
        return {}
    if not pictures.viewport:
        omissions.append("No maps: the tiles' positions on the slide are not known.")
        return {}
    geometry = pictures.viewport.geometry
    bounds_px = details.result.typed_provenance.bounds_px or pictures.bounds_px
    if geometry.is_inferred:
        omissions.append("The tile size was not recorded, and is inferred from the tile spacing.")
    if bounds_px is None or geometry.unit != "px":
        omissions.append("No GeoJSON: the scan's bounds, which are QuPath's origin, are not known.")
        return {}
    return {"geojson": encode_geojson(details, geometry.tile_size, bounds_px)}
