"""Per-tile Macenko normalisation on the CPU: four compiled passes around the fit.

Each pass does its arithmetic in a loop that vectorises, and its counting in another.
"""

import numpy as np
from numba import njit

from stainline.engine.common.arrays import Floats, Ints, Pixels
from stainline.engine.preprocessing import stain_fit
from stainline.engine.preprocessing.histograms import accumulate_counts, count_levels
from stainline.engine.preprocessing.stain_fit import MAX_ANGLE, MAX_CONCENTRATION

_BIN_COUNT = 65536
"""With 8192, errors of 0.01 of a level grow tenfold in the authors' second JPEG."""

_F32 = np.float32
_MIN_DENSITY, _LASSO_PENALTY = _F32(stain_fit.MIN_DENSITY), _F32(stain_fit.LASSO_PENALTY)
_FASTMATH_FLAGS = {"reassoc", "contract", "arcp", "nnan", "ninf", "nsz"}


@njit(cache=True, nogil=True)
def normalise_tile(tile: Pixels) -> Pixels | None:
    """Return `tile` in the reference stains, or None if two stains cannot be fitted to it."""
    rows, counts = np.ascontiguousarray(tile).reshape(len(tile), -1), count_levels(tile)
    pooled_counts, table = counts[:256] + counts[256:512] + counts[512:], np.empty(256, _F32)
    for level in range(256):
        table[level] = stain_fit.compute_density(level, pooled_counts)
    # Planar: with interleaved rows, LLVM assumes aliasing and does not vectorise unmixing.
    buffer = np.empty((3, tile.shape[0], tile.shape[1]), _F32)
    plane, stains, output_stains = np.empty(6, _F32), np.empty(6, _F32), np.empty(6, _F32)
    if not (
        stain_fit.fit_stain_plane(_compute_densities(rows, table, buffer), plane)
        and stain_fit.fit_stain_vectors(plane, _count_angles(buffer, plane), _BIN_COUNT, stains)
        and stain_fit.fit_output_stains(_unmix_stains(buffer, stains), _BIN_COUNT, output_stains)
    ):
        return None
    output = np.empty_like(rows)
    _restain_pixels(buffer, output_stains, output)
    return output.reshape(tile.shape)


@njit(cache=True, nogil=True, fastmath=_FASTMATH_FLAGS)
def _compute_densities(rows: Pixels, table: Floats, buffer: Floats) -> Floats:
    """Fill `buffer`, (3, height, width), with optical densities; return stained pixels' moments."""
    moments = np.zeros(10)
    for y in range(buffer.shape[1]):
        row, red, green, blue = rows[y], buffer[0, y], buffer[1, y], buffer[2, y]
        for x in range(len(red)):
            red[x] = table[row[3 * x]]
            green[x] = table[row[3 * x + 1]]
            blue[x] = table[row[3 * x + 2]]
        n = sr = sg = sb = rr = rg = rb = gg = gb = bb = _F32(0)
        for x in range(len(red)):
            stained = _F32(1) if max(red[x], green[x], blue[x]) > _MIN_DENSITY else _F32(0)
            r, g, b = red[x] * stained, green[x] * stained, blue[x] * stained
            n, sr, sg, sb = n + stained, sr + r, sg + g, sb + b
            rr, rg, rb = rr + r * r, rg + r * g, rb + r * b
            gg, gb, bb = gg + g * g, gb + g * b, bb + b * b
        for i, total in enumerate((rr, rg, gg, rb, gb, bb, sr, sg, sb, n)):
            moments[i] += total
    return moments


@njit(cache=True, nogil=True, fastmath=_FASTMATH_FLAGS, error_model="numpy")
def _count_angles(buffer: Floats, plane: Floats) -> Ints:
    """Return the cumulative histogram of the stained pixels' angles in `plane`."""
    ur, ug, ub, vr, vg, vb = plane
    counts = np.zeros(_BIN_COUNT + 1, np.int32)  # The last bin takes unstained pixels.
    bins = np.empty(buffer.shape[2], np.uint32)
    for y in range(buffer.shape[1]):
        red, green, blue = buffer[0, y], buffer[1, y], buffer[2, y]
        for x in range(len(bins)):
            r, g, b = red[x], green[x], blue[x]
            u, v = r * ur + g * ug + b * ub, r * vr + g * vg + b * vb
            angle = v / (abs(u) + abs(v) + _F32(1e-20))
            if u < 0:
                angle = (_F32(-MAX_ANGLE) if v < 0 else _F32(MAX_ANGLE)) - angle
            position = min(
                angle * _F32(_BIN_COUNT / 2 / MAX_ANGLE) + _F32(_BIN_COUNT / 2),
                _F32(_BIN_COUNT - 1),
            )
            bins[x] = np.int32(
                max(position, _F32(0)) if max(r, g, b) > _MIN_DENSITY else _F32(_BIN_COUNT)
            )
        for x in range(len(bins)):
            counts[bins[x]] += 1
    return accumulate_counts(counts[:_BIN_COUNT])


@njit(cache=True, nogil=True, fastmath=_FASTMATH_FLAGS, error_model="numpy")
def _unmix_stains(buffer: Floats, stains: Floats) -> Ints:
    """Overwrite the first two planes with concentrations; return their cumulative histograms.

    With two unit vectors, the non-negative lasso has a closed form.
    """
    hr, hg, hb, er, eg, eb = stains
    cosine = hr * er + hg * eg + hb * eb
    gain = _F32(1) / (_F32(1) - cosine * cosine)
    counts = np.zeros(2 * _BIN_COUNT, np.int32)
    h_counts, e_counts = counts[:_BIN_COUNT], counts[_BIN_COUNT:]
    h_bins, e_bins = np.empty(buffer.shape[2], np.uint32), np.empty(buffer.shape[2], np.uint32)
    for y in range(buffer.shape[1]):
        red, green, blue = buffer[0, y], buffer[1, y], buffer[2, y]
        for x in range(len(red)):
            along_h = red[x] * hr + green[x] * hg + blue[x] * hb - _LASSO_PENALTY
            along_e = red[x] * er + green[x] * eg + blue[x] * eb - _LASSO_PENALTY
            h, e = (along_h - cosine * along_e) * gain, (along_e - cosine * along_h) * gain
            mixed = min(h, e) >= 0
            h = h if mixed else max(along_h, _F32(0)) * _F32(along_h > along_e)
            e = e if mixed else max(along_e, _F32(0)) * _F32(along_h <= along_e)
            red[x], green[x] = h, e
            h_bins[x] = np.int32(
                min(h * _F32(_BIN_COUNT / MAX_CONCENTRATION), _F32(_BIN_COUNT - 1))
            )
            e_bins[x] = np.int32(
                min(e * _F32(_BIN_COUNT / MAX_CONCENTRATION), _F32(_BIN_COUNT - 1))
            )
        for x in range(len(red)):
            h_counts[h_bins[x]] += 1
            e_counts[e_bins[x]] += 1
    accumulate_counts(h_counts)
    accumulate_counts(e_counts)
    return counts


@njit(cache=True, nogil=True, fastmath=_FASTMATH_FLAGS)
def _restain_pixels(buffer: Floats, output_stains: Floats, rows: Pixels) -> None:
    hr, hg, hb, er, eg, eb = output_stains
    for y in range(buffer.shape[1]):
        haematoxylin, eosin, row = buffer[0, y], buffer[1, y], rows[y]
        for x in range(len(eosin)):
            h, e = haematoxylin[x], eosin[x]
            row[3 * x] = _convert_density_to_level(h * hr + e * er)
            row[3 * x + 1] = _convert_density_to_level(h * hg + e * eg)
            row[3 * x + 2] = _convert_density_to_level(h * hb + e * eb)


@njit(cache=True, nogil=True, fastmath=_FASTMATH_FLAGS, inline="always")
def _convert_density_to_level(density: np.float32) -> np.int32:
    """255 exp(-density), truncated: a series raised to the 16th power, since that vectorises."""
    t = min(density, _F32(6)) * _F32(-1 / 16)
    light = _F32(1) + t * (_F32(1) + t * (_F32(1 / 2) + t * (_F32(1 / 6) + t * _F32(1 / 24))))
    for _ in range(4):
        light *= light
    return np.int32(light * _F32(255))
