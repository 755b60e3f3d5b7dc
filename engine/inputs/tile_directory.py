"""Distinguish the tile images of one slide from images of several slides or patients."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import tifffile
from PIL import Image

from stainline.engine.common.errors import StainlineError
from stainline.engine.common.resolution import Mpp, is_plausible_mpp, select_mpp
from stainline.engine.inputs.tiff_resolution import read_ome_resolution, read_tiff_resolutions

MAX_TILE_IMAGE_PX = 4096
POSITION_PATTERN = re.compile(r"_\((\d{1,9}), ?(\d{1,9})\)$")

_MAX_TILE_UM = 384
"""One and a half times the largest tile of any recipe."""
_ID_PATTERNS = (
    re.compile(r"(?<![a-z])(tcga-\w\w-\w{4})(?![a-z\d])"),
    re.compile(r"(?<![a-z])(?:patient|case|subject|donor)[-_ ]?([a-z]?\d+)"),
    re.compile(r"(?<![a-z])(?:slide|specimen|core)[-_ ]?([a-z]?\d+)"),
)
_ADVICE = "give each slide a directory of its own, or save each image as a TIFF with its resolution"


def is_tile_tiff(path: Path) -> bool:
    """Whether the TIFF is small and untiled, and states no extent larger than a tile's."""
    try:
        with tifffile.TiffFile(path) as tiff:
            pages = (page.aspage() for page in tiff.pages)  # A slide's first may be its label.
            if not all(not p.is_tiled and max(p.shape) <= MAX_TILE_IMAGE_PX for p in pages):
                return False
            first = tiff.pages.first
            sources = read_tiff_resolutions(first)
            if tiff.is_ome:
                [image, *_] = ElementTree.fromstring(first.description).findall("{*}Image")
                sources = read_ome_resolution(image) | sources
            return not _exceeds_tile((first.imagewidth, first.imagelength), select_mpp(sources))
    except Exception:  # noqa: BLE001 - It is treated as a slide, and gets a failed row.
        return False


def require_one_slide(files: Sequence[Path]) -> None:
    """Raise if the names or resolution of the images `files` show that they are not one slide's."""
    stems = [file.stem.lower() for file in files]
    id_counts = [Counter(m[1] for s in stems if (m := p.search(s))) for p in _ID_PATTERNS]
    prefixes = Counter(s[: m.start()] for s in stems if (m := POSITION_PATTERN.search(s)))
    if len(prefixes) < prefixes.total():  # Otherwise a prefix may be the tile's own name.
        id_counts.append(prefixes)
    for counts in id_counts:
        if len(counts) > 1:
            first, second, *_ = counts
            raise StainlineError(
                f"its images are named after {len(counts)} slides or patients, such as "
                f"'{first}' and '{second}'; {_ADVICE}"
            )
    # An unreadable image is reported when it is decoded.
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(files[0]) as image:
        x_dpi, y_dpi = map(float, image.info.get("dpi", (0, 0)))
        if x_dpi and y_dpi and _exceeds_tile(image.size, (25_400 / x_dpi, 25_400 / y_dpi)):
            raise StainlineError(
                f"{files[0].name} spans {image.width * 25_400 / x_dpi:.0f} um, which is more than "
                "a tile; save each image as a TIFF with its resolution"
            )


def _exceeds_tile(size_px: tuple[int, int], mpp: Mpp | None) -> bool:
    if not (mpp and all(map(is_plausible_mpp, mpp))):
        return False
    return min(size_px[0] * mpp[0], size_px[1] * mpp[1]) > _MAX_TILE_UM
