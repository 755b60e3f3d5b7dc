"""Selection of each slide's decoder, by comparison with the CPU decoder and by speed."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from stainline.engine.common.arrays import Ints, Pixels
from stainline.engine.slides.stored_tiles import StoredTiles

log = logging.getLogger(__name__)

_CHECKED_TILE_COUNT = 3
_MAX_PIXEL_ERROR = 0.5
"""The mean absolute difference from the CPU's pixels, in 8-bit levels, that rounding may cause.

A wrong colour space gives tens of levels.
"""
_BENCHMARK_PX = 256 * 240 * 240

ReadFunction = Callable[[StoredTiles, str, Ints], Pixels]
"""Takes a decoder name and stored tile indices, and returns the tiles' pixels."""


class DecoderSelector:
    """It times the decoders once for each codec and tile size. It is not thread-safe."""

    def __init__(self, names: Sequence[str], read: ReadFunction) -> None:
        """A single decoder in `names` is used if it is correct, and otherwise "cpu".

        With several, "cuda" is used if it is correct, and otherwise the fastest correct decoder
        among them and "cpu".
        """
        self.candidates = [name for name in names if name != "cpu"]
        self._read, self._is_automatic = read, len(names) > 1
        self._durations_s: dict[object, dict[str, float]] = {}

    def select_decoder(self, stored: StoredTiles, indices: Ints) -> tuple[str, list[str]]:
        """Return a decoder that is correct on a sample of `indices`, and the others' errors."""
        errors: list[str] = []
        for name in self._iterate_decoders(stored, indices):
            if not (error := check_decoder(name, stored, indices, self._read)):
                return name, errors
            log.warning("%s: %s; using another decoder", stored.path.name, error)
            errors.append(error)
        return "cpu", errors

    def _iterate_decoders(self, stored: StoredTiles, indices: Ints) -> Iterator[str]:
        if self._is_automatic and stored.codec.name == "jpeg":
            yield "cuda"
        yield from self._rank_decoders(stored, indices) if self._is_automatic else self.candidates

    def _rank_decoders(self, stored: StoredTiles, indices: Ints) -> list[str]:
        """Return the decoders that are faster than "cpu", fastest first."""
        key, count = (stored.codec, stored.tile_px), -(-_BENCHMARK_PX // math.prod(stored.tile_px))
        if key not in self._durations_s:
            if len(indices) < count:
                return []
            self._durations_s[key] = {
                name: self._time_decoder(name, stored, indices[:count])
                for name in ("cpu", *self.candidates)
            }
        names = sorted(self._durations_s[key], key=self._durations_s[key].__getitem__)
        return names[: names.index("cpu")]

    def _time_decoder(self, name: str, stored: StoredTiles, indices: Ints) -> float:
        # The check also warms the decoder up.
        if error := check_decoder(name, stored, indices, self._read, len(indices)):
            log.debug("%s: %s", stored.path.name, error)
            return math.inf
        start = time.perf_counter()
        self._read(stored, name, indices)
        return time.perf_counter() - start


def check_decoder(
    name: str,
    stored: StoredTiles,
    indices: Ints,
    read: ReadFunction,
    tile_count: int = _CHECKED_TILE_COUNT,
) -> str:
    """Compare `name` with the CPU decoder on the longest tiles. Return an error message, or ""."""
    indices = np.sort(indices[stored.lengths[indices].argsort()[-tile_count:]])
    expected = read(stored, "cpu", indices)
    try:
        actual = read(stored, name, indices)
        if np.array_equal(actual, expected):
            return ""
        difference = np.abs(actual.astype(np.int16) - expected).mean(axis=(1, 2, 3)).max()
    except Exception as error:  # noqa: BLE001 - Any error falls back to another decoder.
        return f"{name} failed: {error}"
    if difference > _MAX_PIXEL_ERROR:
        return f"{name} differs from the CPU decoder by {difference:.1f} of 255"
    return ""
