"""The resolutions that a TIFF image states, in its description, its tags and its OME metadata."""

import html
import re
from xml.etree.ElementTree import Element

import tifffile

from stainline.engine.common.resolution import Mpp, MppSources

_TAG_UNIT_UM = {2: 25_400.0, 3: 10_000.0, 4: 1000.0, 5: 1.0}
_UNIT_PATTERNS_UM = {
    # After a wrong text decoding, the micro sign is one or more non-ASCII characters or "?".
    r"(u|mu|[^ -~]+|\?+|\\u00b5|\\u03bc|\\xb5)m|micro(ns?|met(er|re)s?)": 1.0,
    r"nm|nanomet(er|re)s?": 1e-3,
    r"mm|millimet(er|re)s?": 1e3,
    r"cm|centimet(er|re)s?": 1e4,
    r"m|met(er|re)s?": 1e6,
    r"in|inch(es)?": 25_400.0,
}
_MPP_PATTERN = re.compile(r"\bMPP\s*=\s*(\d*[.,]?\d+(?:e-?\d+)?)", re.IGNORECASE)


def read_tiff_resolutions(page: tifffile.TiffPage) -> MppSources:
    sources: MppSources = {}
    if matches := _MPP_PATTERN.findall(page.description):
        mpp = _parse_number(matches[-1])
        sources["the description's MPP"] = (mpp, mpp)
    # ImageJ omits the unit from the tags.
    unit = re.search(r"^unit=(.+)$", page.description, re.MULTILINE)
    unit_um = (unit and parse_unit_um(unit[1])) or _TAG_UNIT_UM.get(page.resolutionunit)
    x, y = (page.tags.valueof(tag, (0, 0)) for tag in ("XResolution", "YResolution"))
    if unit_um and x[0] and y[0]:
        sources["the TIFF resolution tags"] = (unit_um * x[1] / x[0], unit_um * y[1] / y[0])
    if matches and (factor := _compute_resize_factor(page)):
        sources["the description's MPP scaled by its image size"] = (mpp * factor, mpp * factor)
    return sources


def read_ome_resolution(image: Element) -> MppSources:
    stated = {k: v for pixels in image.findall("{*}Pixels") for k, v in pixels.attrib.items()}
    x, y = (
        _parse_number(stated.get(f"PhysicalSize{axis}", "0"))
        * (parse_unit_um(stated.get(f"PhysicalSize{axis}Unit") or "um") or 0)
        for axis in "XY"
    )
    mpp: Mpp = (x, y)
    return {"the OME PhysicalSize": mpp} if x and y else {}


def parse_unit_um(name: str) -> float | None:
    """Return the length of the unit `name` in microns, or None if it is not a known unit."""
    text = html.unescape(name).strip().lower()
    return next((um for key, um in _UNIT_PATTERNS_UM.items() if re.fullmatch(key, text)), None)


def _parse_number(text: str) -> float:
    return float(text.replace(",", "."))


def _compute_resize_factor(page: tifffile.TiffPage) -> float | None:
    """Detect a description that was copied from the same image at another size."""
    header = re.split("[;|]", page.description)[0]
    sizes = re.findall(r"(?<![(\d])(\d+)x(\d+)", header)  # The tile size is in parentheses.
    if not (header.startswith("Aperio") and sizes and page.imagewidth and page.imagelength):
        return None
    x, y = int(sizes[-1][0]) / page.imagewidth, int(sizes[-1][1]) / page.imagelength
    is_cropped = abs(x - y) > 0.01 * x
    return None if is_cropped or x == 1 else x
