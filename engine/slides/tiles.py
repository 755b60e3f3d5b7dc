"""The candidate tiles of one input: a slide, or a directory of tile images."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from PIL import Image

from stainline.engine.common.arrays import Floats, Ints, Pixels
from stainline.engine.common.errors import DamagedRegionError, NotAssessableError, StainlineError
from stainline.engine.common.provenance import MppOrigin, Provenance
from stainline.engine.common.resolution import describe_mpp_conflict
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.inputs.discovery import Source
from stainline.engine.inputs.tile_directory import MAX_TILE_IMAGE_PX, POSITION_PATTERN
from stainline.engine.preprocessing.background import Colour, whiten_background
from stainline.engine.preprocessing.preprocessor import TilePreprocessor
from stainline.engine.preprocessing.tile_layout import TileLayout
from stainline.engine.slides.codecs import JpegCodec
from stainline.engine.slides.damage import DamageTracker
from stainline.engine.slides.grid import TileGrid, choose_mpp
from stainline.engine.slides.jpeg2000 import Jpeg2000Codec
from stainline.engine.slides.opening import open_slide
from stainline.engine.slides.slide import Slide
from stainline.engine.slides.stored_tiles import StoredTiles
from stainline.engine.slides.tissue import choose_coarse_level, find_candidate_cells

TileLoader = Callable[[int], Pixels | None]
"""Return a candidate's encoder input, or None if dropped. Thread-safe; call once per index."""


@dataclass(frozen=True)
class StoredSlide:
    stored_tiles: StoredTiles
    grid: TileGrid
    origins_px: Ints
    fill: int
    known_dark: bool
    background: Colour | None = None

    def find_stored_tiles(self, candidates: Ints) -> Ints:
        origins_px = self.origins_px[candidates]
        return self.stored_tiles.find_overlapping_cells(origins_px, self.grid.size_px)


@dataclass(frozen=True)
class CandidateTiles:
    """The tiles that may contain tissue. The preprocessor drops some of them."""

    count: int
    make_loader: Callable[[Ints], TileLoader]
    """Takes the indices that will be read, so that the loader decodes each stored tile once."""
    layout: TileLayout
    provenance: dict[str, str]
    notes: Sequence[str] = ()
    damage: DamageTracker | None = None
    """Complete once every candidate has been read."""
    stored: StoredSlide | None = None
    """Set if a GPU decoder can read the compressed tiles."""

    @cached_property
    def loader(self) -> TileLoader:
        return self.make_loader(np.arange(self.count))


@contextmanager
def open_tiles(
    source: Source, preprocessor: TilePreprocessor, pool: ThreadPool, *, mpp: float | None
) -> Iterator[CandidateTiles]:
    """`mpp` applies only if neither `source` nor its file has a plausible resolution."""
    source.require_usable()
    if source.kind == "features":
        raise StainlineError("this is a feature file, but pixels are needed; give a slide or tiles")
    if source.kind == "tiles":
        yield _list_image_tiles(source.files, preprocessor)
        return
    with preprocessor.timer("open"):
        slide = open_slide(
            source.path,
            fill=preprocessor.recipe.fill_level,
            series_files=source.files,
            follow_authors_code=preprocessor.recipe.follows_authors_code,
        )
    with closing(slide):
        conflict = describe_mpp_conflict(slide.mpp_sources)
        resolution = choose_mpp(slide.mpp, override=source.mpp, fallback=mpp, conflict=conflict)
        yield _find_slide_tiles(slide, preprocessor, pool, *resolution)


def _find_slide_tiles(
    slide: Slide,
    preprocessor: TilePreprocessor,
    pool: ThreadPool,
    mpp: tuple[float, float],
    mpp_origin: MppOrigin,
    note: str,
) -> CandidateTiles:
    recipe, reader, stored = preprocessor.recipe, slide.reader, slide.stored
    grid = TileGrid.from_slide_size(reader.levels_px[0], mpp, recipe)
    if not grid.row_count * grid.column_count:
        raise NotAssessableError(
            f"no tissue: the slide is smaller than one {recipe.tile_um:g} um tile"
        )

    def map_rows(job: Callable[[int], Floats], rows: Iterable[int]) -> Iterator[Floats]:
        return pool.map(preprocessor.timer("find tissue")(job), rows)

    with preprocessor.timer("find tissue"):
        background = slide.background
    refuses_background = background and recipe.follows_authors_code
    level = choose_coarse_level(reader, grid, recipe)
    cells, hole_count = find_candidate_cells(slide, grid, recipe, level, map_rows)
    origins, known_dark = grid.get_origins_px(cells), recipe.follows_authors_code and level > 0
    damage = DamageTracker(grid, origins, stored)

    def make_loader(indices: Ints) -> TileLoader:
        return partial(
            load_tile, slide.make_tile_reader(grid, origins[indices], exact=preprocessor.exact)
        )

    def load_tile(read: Callable[[int, int], Pixels], index: int) -> Pixels | None:
        try:
            with preprocessor.timer("decode"):
                region = read(*origins[index].tolist())
        except DamagedRegionError as error:
            damage.mark_damaged(index, str(error))
            return None
        tile = preprocessor.process_region(region, index, known_dark=known_dark)
        if tile is not None and background and refuses_background:
            _require_no_background(region, background, recipe.name)
        return tile

    notes = [note, slide.note, stored.codec.note if stored else ""]
    if hole_count:
        notes.append(f"{hole_count * grid.cell_mm2:.2g} mm2 inside the tissue was not scanned")
    provenance = Provenance(
        decoder=slide.decoder,
        slide_format=slide.format,
        mpp=grid.mpp,
        mpp_origin=mpp_origin,
        bounds_px=slide.bounds_px,
        scanner=slide.scanner.name,
        scanner_model=slide.scanner_model,
        scan_time=slide.scanner.scan_time,
        unscanned_share=hole_count / max(hole_count + len(origins), 1),
    ).to_mapping()
    stored_slide = None
    if stored and isinstance(stored.codec, JpegCodec | Jpeg2000Codec) and not refuses_background:
        stored_slide = StoredSlide(stored, grid, origins, recipe.fill_level, known_dark, background)
    layout = TileLayout(origins, grid.mpp, tile_px=grid.size_px, tile_um=recipe.tile_um)
    return CandidateTiles(
        len(origins), make_loader, layout, provenance, notes, damage, stored_slide
    )


def _require_no_background(region: Pixels, colour: Colour, recipe_name: str) -> None:
    if not np.array_equal(whiten_background(region, colour), region):
        raise StainlineError(
            f"the slide has a flat background of RGB {colour}, which the {recipe_name} recipe "
            "would score as tissue; export the slide with a white background"
        )


def _list_image_tiles(files: tuple[Path, ...], preprocessor: TilePreprocessor) -> CandidateTiles:
    min_px = -(-preprocessor.input_px // 2)

    def load_tile(index: int) -> Pixels | None:
        with preprocessor.timer("decode"):
            tile, is_jpeg = read_tile_image(files[index])
        if len(tile) < min_px:  # Its tissue area would be overstated.
            raise StainlineError(
                f"the tile {files[index].name} has {len(tile)} px a side, which is too few for "
                f"{preprocessor.recipe.tile_um:g} um; the minimum is {min_px}"
            )
        return preprocessor.process_image(tile, index, is_jpeg=is_jpeg)

    positions = [match.groups() for file in files if (match := POSITION_PATTERN.search(file.stem))]
    origins = np.array(positions, np.int64) if len(positions) == len(files) else None
    names = [file.name for file in files]
    layout = TileLayout(origins, files=names, tile_um=preprocessor.recipe.tile_um)
    return CandidateTiles(len(files), lambda _: load_tile, layout, {"decoder": "pillow"})


def read_tile_image(path: Path) -> tuple[Pixels, bool]:
    """Return the image's central square, composited over white, and whether it is a JPEG."""
    try:
        with Image.open(path) as image:
            if max(image.size) > MAX_TILE_IMAGE_PX:
                raise ValueError(f"a tile may be at most {MAX_TILE_IMAGE_PX} px a side")
            if image.mode not in ("RGB", "RGBA", "P", "CMYK", "YCbCr"):
                raise ValueError(f"it is not an 8-bit colour image (mode {image.mode})")
            opaque: Image.Image = image
            if image.has_transparency_data:
                glass = Image.new("RGBA", image.size, "white")
                opaque = Image.alpha_composite(glass, image.convert("RGBA"))
            pixels, is_jpeg = np.array(opaque.convert("RGB")), image.format == "JPEG"
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise StainlineError(f"cannot read the tile {path.name}: {error}") from error
    side = min(pixels.shape[:2])
    top, left = ((length - side) // 2 for length in pixels.shape[:2])
    return np.ascontiguousarray(pixels[top : top + side, left : left + side]), is_jpeg
