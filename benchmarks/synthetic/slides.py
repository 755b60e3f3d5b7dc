"""Generated slides of any size, as Aperio SVS files."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import product, starmap
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tifffile
from PIL import Image

from stainline.engine.common.arrays import Pixels
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import write_file_atomically
from stainline.engine.inputs.discovery import find_sources
from stainline.engine.preprocessing.resize import compute_block_means
from stainline.export.synthetic import GLASS_LEVEL, generate_tissue

TILE_UM = 256
_STORED_TILE_PX = 240
_MPP_BY_MAGNIFICATION = {"20x": 0.499, "40x": 0.2495}


def write_slide(
    path: Path, texture: Pixels, *, mpp: float, grid_size: tuple[int, int], ycbcr: bool = False
) -> Path:
    """Repeat `texture` over `grid_size` (columns, rows) tiles of 256 um, inside one tile of glass.

    The layout is that of Aperio scanners: 240 px JPEG tiles, RGB-coded unless `ycbcr` (4:2:0), and
    levels downsampled by 4 and 16. The sides of `texture` must be multiples of 16.
    """
    cell_px = int(TILE_UM / mpp)
    width, height = ((count + 2) * cell_px for count in grid_size)
    with write_file_atomically(path) as temporary_path:
        for factor in (1, 4, 16):
            level = compute_block_means(texture, factor)
            shape = (height // factor, width // factor)
            tifffile.imwrite(
                temporary_path,
                _encode_stored_tiles(level, shape, cell_px // factor, ycbcr),
                shape=(*shape, 3),
                dtype=np.uint8,
                tile=(_STORED_TILE_PX, _STORED_TILE_PX),
                photometric="rgb",
                compression="zlib",
                description=f"Aperio Image Library (generated)\n{width}x{height}|MPP = {mpp}",
                metadata=None,
                bigtiff=True,
                append=True,
            )
        # tifffile requires an encoder for the declared compression even if the tiles are already
        # encoded, so the pages are written as zlib and then relabelled.
        with tifffile.TiffFile(temporary_path, mode="r+") as tiff:
            for page in tiff.pages:
                page.aspage().tags["Compression"].overwrite(tifffile.COMPRESSION.JPEG)
                page.aspage().tags["PhotometricInterpretation"].overwrite(6 if ycbcr else 2)
    return path


@contextmanager
def prepare_benchmark_slides(inputs: Sequence[Path], tile_count: int) -> Iterator[list[Path]]:
    """Yield the slides in `inputs`, or else a 20x and a 40x slide of about `tile_count` tiles."""
    sources = find_sources(inputs)
    for source in sources:
        if source.error or source.kind != "slide":
            raise StainlineError(f"{source.path}: {source.error or 'benchmarks need slides'}")
    with TemporaryDirectory() as directory:
        yield [source.path for source in sources] or generate_slides(Path(directory), tile_count)


def generate_slides(directory: Path, tile_count: int) -> list[Path]:
    column_count = int(np.ceil(np.sqrt(tile_count * 4 / 3)))
    grid_size, paths = (column_count, -(-tile_count // column_count)), []
    for name, mpp in _MPP_BY_MAGNIFICATION.items():
        side_px = round(min(960, column_count * TILE_UM) / mpp / _STORED_TILE_PX) * _STORED_TILE_PX
        texture = generate_tissue(0, side_px=side_px, mpp=mpp)
        path = directory / f"generated-{name}.svs"
        paths.append(write_slide(path, texture, mpp=mpp, grid_size=grid_size))
    return paths


def _encode_stored_tiles(
    texture: Pixels, shape: tuple[int, int], margin_px: int, ycbcr: bool
) -> Iterator[bytes]:
    wrapped = np.pad(texture, ((0, _STORED_TILE_PX), (0, _STORED_TILE_PX), (0, 0)), mode="wrap")

    @lru_cache(maxsize=2048)  # Tiles repeat if the texture's side is a multiple of theirs.
    def encode_tile(down: tuple[int, int, int], across: tuple[int, int, int]) -> bytes:
        (top, y0, y1), (left, x0, x1) = down, across
        tile = np.full((_STORED_TILE_PX, _STORED_TILE_PX, 3), GLASS_LEVEL, np.uint8)
        tile[y0:y1, x0:x1] = wrapped[top + y0 : top + y1, left + x0 : left + x1]
        return encode_aperio_jpeg(tile, ycbcr)

    def compute_spans(length: int, period: int) -> list[tuple[int, int, int]]:
        """Return each stored tile's texture offset, and the start and end of its tissue."""
        starts = np.arange(0, length, _STORED_TILE_PX)
        tissue_px = np.clip([margin_px - starts, length - margin_px - starts], 0, _STORED_TILE_PX)
        return list(zip((starts % period).tolist(), *tissue_px.tolist(), strict=True))

    return starmap(encode_tile, product(*map(compute_spans, shape, texture.shape)))


def encode_aperio_jpeg(tile: Pixels, ycbcr: bool, quality: int = 70) -> bytes:
    """Encode as Aperio does: an RGB stream has no Adobe marker, and component ids 0, 1 and 2."""
    file = io.BytesIO()
    Image.fromarray(tile).save(file, "JPEG", quality=quality, keep_rgb=not ycbcr)
    data = bytearray(file.getvalue())
    if not ycbcr:
        frame, scan = data.index(b"\xff\xc0") + 10, data.index(b"\xff\xda") + 5
        data[frame : frame + 7 : 3] = data[scan : scan + 5 : 2] = bytes([0, 1, 2])
        del data[2:18]
    return bytes(data)
