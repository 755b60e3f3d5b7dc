"""Non-rigid registration of the thumbnails of two scans."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from cv2.typing import MatLike
from scipy import fft, ndimage

from stainline.engine.common.arrays import Floats, Pixels
from stainline.engine.common.errors import StainlineError

_SEARCH_SIZE_PX = 128
_SEARCH_STEP_DEGREES = 3
_SPLINE_SPACING_PX = 128
"""About 1 mm: fine enough for a scanner's stitching errors, too coarse to fit different tissue."""
_LATTICE_SPACING_PX = 16
_WINDOW_PX = 33


@dataclass(frozen=True)
class Registration:
    lattice_px: Floats
    """(2, rows, columns): x and y in the second image of a regular lattice on the first."""
    local_correlation: Floats
    """The correlation of the band-passed images around each pixel of the first."""

    def __call__(self, x: Floats, y: Floats) -> Floats:
        """Map points to the second image, as (2, ...). Pixel centres have integer coordinates."""
        return _interpolate_lattice(self.lattice_px, x, y)


def register_images(first: Pixels, second: Pixels) -> Registration:
    """The images must have about the same scale, and may differ by any rotation."""
    fixed, moving = _compute_inverted_grey(first), _compute_inverted_grey(second)
    if not (fixed.any() and moving.any()):
        raise StainlineError("a scan's thumbnail is blank")
    rigid, (height, width) = _search_rigid_transform(fixed, moving), fixed.shape
    step, flags = _LATTICE_SPACING_PX, cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    lattice = np.mgrid[: height + step : step, : width + step : step]
    rotated = cv2.warpAffine(moving, rigid, (width, height), flags=flags)
    points = _run_elastix(fixed, rotated, lattice[::-1].reshape(2, -1).T)
    lattice_px = (rigid[:, :2] @ points.T + rigid[:, 2:]).reshape(lattice.shape)
    x, y = _interpolate_lattice(lattice_px, *np.mgrid[:height, :width][::-1]).astype(np.float32)
    warped = cv2.remap(moving, x, y, cv2.INTER_CUBIC)
    return Registration(lattice_px, _compute_local_correlation(fixed, warped))


def _interpolate_lattice(lattice_px: Floats, x: Any, y: Any) -> Floats:
    points = np.array([y, x]) / _LATTICE_SPACING_PX
    return np.array(
        [ndimage.map_coordinates(axis, points, order=1, mode="nearest") for axis in lattice_px]
    )


def _compute_inverted_grey(image: Pixels) -> Floats:
    """Glass and unscanned regions become 0."""
    return np.maximum(230 - cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32), 0)


def _apply_band_pass(image: MatLike, coarsest_px: float) -> Floats:
    fine, coarse = (ndimage.gaussian_filter(image, px, mode="constant") for px in (1, coarsest_px))
    return fine - coarse


def _search_rigid_transform(fixed: Floats, moving: Floats) -> Floats:
    """Return the best rotation and shift from `fixed` to `moving`, as a (2, 3) matrix.

    Elastix only finds a local optimum, so this cross-correlates the images at every angle.
    """
    scale = min(_SEARCH_SIZE_PX / max(*fixed.shape, *moving.shape), 1)
    fixed, moving = (
        _apply_band_pass(cv2.resize(i, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA), 6)
        for i in (fixed, moving)
    )
    diagonal = int(np.hypot(*moving.shape)) + 1
    side = fft.next_fast_len(diagonal + max(fixed.shape), real=True)
    spectrum, centre = fft.rfft2(fixed, (side, side)).conj(), np.array(moving.shape[::-1]) / 2

    def evaluate_rotation(degrees: int) -> tuple[float, Floats]:
        matrix = np.array(cv2.getRotationMatrix2D(centre.tolist(), degrees, 1))
        matrix[:, 2] += diagonal / 2 - centre
        rotated = fft.rfft2(cv2.warpAffine(moving, matrix, (diagonal, diagonal)), (side, side))
        correlation = fft.irfft2(rotated * spectrum, (side, side))
        shift = np.array(np.unravel_index(correlation.argmax(), correlation.shape))[::-1]
        matrix[:, 2] -= np.where(shift >= diagonal, shift - side, shift)
        return float(correlation.max()), np.array(cv2.invertAffineTransform(matrix))

    candidates = map(evaluate_rotation, range(0, 360, _SEARCH_STEP_DEGREES))
    _, best = max(candidates, key=lambda candidate: candidate[0])
    offset = np.full(2, (scale - 1) / 2)  # Between the pixel centres of the two scales.
    best[:, 2] = (best[:, :2] @ offset + best[:, 2] - offset) / scale
    return best


def _run_elastix(fixed: Floats, moving: MatLike, points: Any) -> Floats:
    """Map `points`, (n, 2), to `moving`: affine, then B-spline, by Mattes' mutual information."""
    # `itk.ElastixRegistrationMethod` loads over 50 ITK modules, in 13 CPU seconds instead of 5.
    import itk
    from itk.elxParameterObjectPython import elastixParameterObject
    from itk.itkElastixRegistrationMethodPython import itkElastixRegistrationMethodIF2IF2

    settings = elastixParameterObject.New()
    level_count = int(np.clip(np.log2(max(fixed.shape) / 64), 2, 6))
    affine = settings.GetDefaultParameterMap("affine", level_count)
    for stage in (affine, settings.GetDefaultParameterMap("bspline", 2, float(_SPLINE_SPACING_PX))):
        stage["MaximumNumberOfIterations"] = ["200"]
        stage["WriteResultImage"] = ["false"]
        settings.AddParameterMap(stage)
    # With one thread, the result is deterministic. IF2 is a 2-D float32 image.
    method = itkElastixRegistrationMethodIF2IF2.New(
        *map(itk.image_from_array, (fixed, moving)), parameter_object=settings, number_of_threads=1
    )
    try:
        method.Update()
    except RuntimeError as error:
        raise StainlineError(f"Elastix stopped: {str(error).splitlines()[-1]}") from error
    transform = method.GetCombinationTransform()
    return np.array([tuple(transform.TransformPoint(p)) for p in points.astype(float).tolist()])


def _compute_local_correlation(fixed: Floats, warped: MatLike) -> Floats:
    a, b = _apply_band_pass(fixed, 3), _apply_band_pass(warped, 3)
    covariance, *variances = (ndimage.uniform_filter(x, _WINDOW_PX) for x in (a * b, a**2, b**2))
    return covariance / np.sqrt(np.maximum(variances[0] * variances[1], 1e-4))
