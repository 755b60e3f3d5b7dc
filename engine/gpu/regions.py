"""Assembly of a slide's regions in GPU memory, from its stored tiles."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stainline.engine.common.arrays import Ints, Pixels
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.gpu.cuda import PATCH_PX, DeviceArray, Gpu
from stainline.engine.gpu.decoders import DECODERS, DecodedTiles, TileDecoder
from stainline.engine.slides.codecs import Size
from stainline.engine.slides.stored_tiles import StoredTiles


@dataclass(frozen=True)
class GpuRegionReader:
    """A CUDA stream and its decoders. It is not thread-safe, and needs its stream to be current."""

    gpu: Gpu
    stream: Any
    pool: ThreadPool
    decoders: dict[str, TileDecoder] = field(default_factory=dict)

    def open_decoder(self, name: str) -> TileDecoder:
        if name not in self.decoders:
            self.decoders[name] = DECODERS[name](self.gpu, self.pool)
        return self.decoders[name]

    def decode_tiles(self, name: str, stored: StoredTiles, indices: Ints) -> DecodedTiles:
        if not len(indices):
            return DecodedTiles(stored, indices, np.zeros(0, np.uint64), None)
        return self.open_decoder(name)(stored, indices)

    def decode_rejected_tiles(self, decoded: DecodedTiles) -> DecodedTiles | None:
        """After a synchronisation, return `decoded` with the CPU's rejected tiles, if any."""
        if decoded.rejected is None or not decoded.rejected.any():
            return None
        mask, addresses = decoded.rejected.any(axis=1), decoded.addresses.copy()
        fallback = self.decode_tiles("cpu", decoded.stored, decoded.indices[mask])
        addresses[mask] = fallback.addresses
        return replace(decoded, addresses=addresses, owner=(decoded, fallback), rejected=None)

    def assemble_regions(
        self, decoded: DecodedTiles, origins_px: Ints, size_px: Size, reduction: int, fill: int
    ) -> DeviceArray:
        """Return the regions at `origins_px`, as the means of blocks of `reduction` px a side."""
        stored = decoded.stored
        width, height = (side // reduction for side in size_px)
        regions = self.gpu.xp.empty((len(origins_px), height, width, 3), np.uint8)
        self.gpu.launch_kernel(
            "assemble_regions",
            (len(origins_px), -(-size_px[0] // PATCH_PX) * -(-size_px[1] // PATCH_PX)),
            self.gpu.upload(decoded.addresses, np.uint64),
            self.gpu.upload(stored.boxes[decoded.indices], np.int32),
            *(len(decoded.indices), *stored.tile_px, *decoded.plane_format),
            self.gpu.upload(origins_px, np.int32),
            *(reduction, fill, width, height, regions),
        )
        return regions

    def read_stored_tiles(self, stored: StoredTiles, name: str, indices: Ints) -> Pixels:
        """Return a host copy of the stored tiles at `indices`. Raise if most were rejected."""

        def download_tiles(decoded: DecodedTiles) -> Pixels:
            origins_px = stored.boxes[indices, :2]
            return self.gpu.download(
                self.assemble_regions(decoded, origins_px, stored.tile_px, 1, 0)
            )

        pixels = download_tiles(decoded := self.decode_tiles(name, stored, indices))
        if decoded.rejected is not None and decoded.rejected.any(axis=1).mean() > 0.5:
            raise StainlineError("most tiles are malformed or differ in header")
        completed = self.decode_rejected_tiles(decoded)
        return download_tiles(completed) if completed else pixels
