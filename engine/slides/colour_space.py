"""Check a tile's stated colour space against its components, where the codestream states none."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import cv2
import numpy as np

from stainline.engine.common.arrays import Pixels
from stainline.engine.common.errors import StainlineError

_SAMPLE_COUNT = 3


def resolve_is_ycbcr(
    samples: Iterable[bytes], decode_components: Callable[[bytes], Pixels], *, stated: bool
) -> bool:
    """Return `stated`, unless the components of the longest `samples` all contradict it."""
    votes = []
    for sample in sorted(samples, key=len, reverse=True)[:_SAMPLE_COUNT]:
        with suppress(Exception):  # A damaged tile is reported when it is read.
            votes.append(classify_components(decode_components(sample)))
    contrary_count = votes.count(not stated)
    if contrary_count <= votes.count(stated):
        return stated
    if stated in votes or contrary_count < len(votes) / 2:
        label, other = _get_names(stated)
        raise StainlineError(
            f"ambiguous colour space: the file states {label}, and some tiles look like {other}"
        )
    return not stated


def classify_components(components: Pixels) -> bool | None:
    """Return True for YCbCr, False for RGB, and None if (height, width, 3) could be either.

    Chroma is near 128 and varies less than luma, and not with it. R, G and B vary together.
    """
    values = np.ascontiguousarray(components[::4, ::4])
    means, deviations = (array.ravel() for array in cv2.meanStdDev(values))
    spread, covariances = deviations[1:].max(), np.cov(values.reshape(-1, 3).T)[0, 1:]
    is_correlated = (covariances > 0.3 * deviations[0] * deviations[1:]).all()
    if means[1:].min() > 192 or (is_correlated and spread > 0.45 * deviations[0]):
        return False
    is_centred = np.abs(means[1:] - 128).max() < 48
    is_flat_colour = deviations[0] < 4 and means[0] <= 192  # Grey is valid in both.
    return True if is_centred and spread < max(deviations[0], 4) and not is_flat_colour else None


def describe_conflict(*, stated: bool, actual: bool) -> str:
    """Return the note for a result, or "" if `stated` and `actual` agree. True means YCbCr."""
    label, other = _get_names(stated)
    return "" if stated == actual else f"the tiles are labelled {label}, but read as {other}"


def convert_ycbcr_to_rgb(components: Pixels) -> Pixels:
    return np.asarray(cv2.cvtColor(components[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB), np.uint8)


def _get_names(is_ycbcr: bool) -> tuple[str, str]:
    return ("YCbCr", "RGB") if is_ycbcr else ("RGB", "YCbCr")
