"""An open slide, whatever its format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from stainline.engine.common.arrays import Ints, Pixels
from stainline.engine.common.resolution import Mpp, MppSources, select_mpp
from stainline.engine.preprocessing.background import Colour, whiten_background
from stainline.engine.preprocessing.resize import compute_block_means
from stainline.engine.slides.background_detection import detect_background
from stainline.engine.slides.grid import TileGrid
from stainline.engine.slides.mosaic import MosaicReader
from stainline.engine.slides.scanner import ScannerInfo
from stainline.engine.slides.stored_tiles import StoredTiles


class RegionReader(Protocol):
    """Reads any region of any level, from any thread. It never opens a label or macro image."""

    name: str
    fill: int
    """The grey level of unscanned areas."""

    @property
    def levels_px(self) -> Sequence[tuple[int, int]]: ...

    @property
    def downsamples(self) -> Sequence[float]: ...

    def read(self, x_px: int, y_px: int, size: tuple[int, int], level: int = 0) -> Pixels:
        """Read `size` pixels of `level` at a level-0 origin. May raise `DamagedRegionError`."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Slide:
    format: str
    reader: RegionReader
    mpp_sources: MppSources
    stored: StoredTiles | None = None
    """Level 0, where its tiles can be decoded without `reader`."""
    bounds_px: tuple[int, int] = (0, 0)
    """The scanned area's corner, which is QuPath's origin. Stainline's is level 0's corner."""
    scanner: ScannerInfo = field(default_factory=ScannerInfo)
    note: str = ""
    """Names the focal plane that is read, if there are several."""

    @property
    def mpp(self) -> Mpp | None:
        """The value that the file states, which may be implausible."""
        return select_mpp(self.mpp_sources)

    @cached_property
    def background(self) -> Colour | None:
        """The flat, dark colour of stored pixels that were not scanned, if there are any."""
        colour = detect_background(self.reader.read, self.reader.levels_px[0], self.stored)
        return colour if self.stored or colour != (self.reader.fill,) * 3 else None

    def whiten_background(self, region: Pixels) -> Pixels:
        """Make the background glass, unless the recipe reads unscanned areas as black."""
        colour = self.background if self.reader.fill else None
        return whiten_background(region, colour) if colour else region

    @property
    def scanner_model(self) -> str:
        """If the file names no model, its format and any serial number identify the scanner."""
        return self.scanner.model or f"{self.format} {self.scanner.name}".strip()

    @property
    def decoder(self) -> str:
        return f"direct-{self.stored.codec.name}" if self.stored else self.reader.name

    def make_tile_reader(
        self, grid: TileGrid, origins_px: Ints, *, exact: bool
    ) -> Callable[[int, int], Pixels]:
        """Return a function that reads each of `origins_px` once, at the grid's reduction."""
        reader = self.reader

        def read(x_px: int, y_px: int) -> Pixels:
            return compute_block_means(reader.read(x_px, y_px, grid.size_px), grid.reduction)

        if self.stored:
            read = MosaicReader(self.stored, grid, origins_px, fill=reader.fill, exact=exact).read
        return lambda x, y: self.whiten_background(read(x, y))

    def close(self) -> None:
        self.reader.close()
        if self.stored:
            self.stored.close()
