"""Decoders that turn a slide's stored tiles into pixels in GPU memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from stainline.engine.common import optional_imports
from stainline.engine.common.arrays import Ints
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.gpu.cuda import DECODE_THREADS, DeviceArray, Gpu
from stainline.engine.gpu.jpeg import JpegHeader, measure_header, parse_header
from stainline.engine.slides.stored_tiles import StoredTiles

_CHUNK_TILE_COUNT = 16
_MAX_CACHED_HEADERS = 8


@dataclass(frozen=True)
class DecodedTiles:
    stored: StoredTiles
    indices: Ints
    """Ascending, since that is the order in which overlapping tiles are drawn."""
    addresses: Ints
    """Each tile's device address, as `assemble_regions` takes it: even for a C-contiguous
    (height, width, 3) uint8 array, odd for JPEG planes, and 0 if the tile is damaged."""
    owner: object
    """A reference that keeps the memory at `addresses` allocated."""
    plane_format: tuple[int, int, int] = (1, 1, 0)
    """For JPEG planes: the luma blocks across and down an MCU, and whether they are RGB."""
    rejected: NDArray[np.uint8] | None = None
    """Flags, (tiles, scans of a tile), of what was not decoded. Valid after a synchronisation."""


class TileDecoder(Protocol):
    """Decodes the tiles at `indices` on the current stream, and may return before it finishes."""

    def __call__(self, stored: StoredTiles, indices: Ints, /) -> DecodedTiles: ...


class CpuDecoder:
    """Decodes on CPU threads into pinned memory, then uploads the batch in one copy."""

    def __init__(self, gpu: Gpu, pool: ThreadPool) -> None:
        self._gpu, self._pool = gpu, pool

    def __call__(self, stored: StoredTiles, indices: Ints, /) -> DecodedTiles:
        tile_bytes = 3 * stored.tile_px[0] * stored.tile_px[1]
        shape = (len(indices), tile_bytes + tile_bytes % 2)
        pinned, tiles = self._gpu.allocate_pinned(shape), self._gpu.xp.empty(shape, np.uint8)
        addresses = tiles.data.ptr + shape[1] * np.arange(len(indices))

        def decode_chunk(start: int) -> None:
            chunk = indices[start : start + _CHUNK_TILE_COUNT].tolist()
            for offset, segments in enumerate(stored.read_segments(chunk)):
                if (pixels := stored.decode_tile(segments, chunk[offset])) is None:
                    addresses[start + offset] = 0
                else:
                    pinned[start + offset, :tile_bytes] = pixels.ravel()

        list(self._pool.map(decode_chunk, range(0, len(indices), _CHUNK_TILE_COUNT)))
        tiles.set(pinned, self._gpu.stream)
        return DecodedTiles(stored, indices, addresses, (tiles, pinned))


class CudaJpegDecoder:
    """The `decode_jpeg` kernel, which gives libjpeg's pixels for baseline JPEG tiles.

    It rejects a tile whose header differs from that of the batch's longest tile, or whose scan is
    malformed. `CpuDecoder` decodes the rejected tiles, so it alone decides which are damaged.
    """

    def __init__(self, gpu: Gpu, pool: ThreadPool) -> None:
        self._gpu = gpu
        self._headers: dict[bytes, tuple[JpegHeader, DeviceArray, DeviceArray]] = {}

    def __call__(self, stored: StoredTiles, indices: Ints, /) -> DecodedTiles:
        if stored.codec.name != "jpeg":
            raise StainlineError(f"only JPEG tiles are supported, not {stored.codec.name}")
        xp, count, lengths = self._gpu.xp, len(indices), stored.lengths[indices]
        if lengths.sum() >= 1 << 30:
            raise StainlineError(f"a batch of {lengths.sum()} bytes exceeds the limit of 1 GiB")
        pinned, spans = stored.read_packed(indices, self._gpu.allocate_pinned)
        sample = [pinned[start:][:length].tobytes() for start, length in spans[lengths.argmax()]]
        stream = stored.codec.build_stream(sample)
        header_length = measure_header(stream)
        if (key := stream[:header_length]) not in self._headers:
            # `parse_header` requires a header that libjpeg accepts.
            stored.codec.decode_tile(sample, 0, stored.tile_px, 1)
            self._upload_header(key)
        header, huffman_tables, quantisation_tables = self._headers[key]
        if header.size_px != stored.tile_px:
            raise StainlineError(f"a tile has {header.size_px} px, not {stored.tile_px}")
        # The restart intervals that are stacked into a tile have no header of their own.
        prefix = sample[0][: header_length - len(stream)] if len(sample) == 1 else b""

        data = xp.empty(pinned.shape, np.uint8)
        data.set(pinned, self._gpu.stream)
        mcu_px = 8 * np.array(header.luma_blocks)
        tile_bytes = 3 * int(np.prod(header.size_px + -np.array(header.size_px) % mcu_px))
        planes = xp.empty((count, tile_bytes), np.uint8)
        flags = xp.empty(spans.shape[:2], np.uint8)
        plane_format = (*header.luma_blocks, int(header.is_rgb))
        self._gpu.launch_kernel(
            "decode_jpeg",
            (count * len(sample), 1),
            *(data, self._gpu.upload(spans, np.int32)),
            *(self._gpu.upload(np.frombuffer(prefix, np.uint8)), len(prefix)),
            *(huffman_tables, quantisation_tables, header.table_period, header.restart_interval),
            *(len(sample), *header.size_px, *plane_format, planes, flags),
            thread_count=DECODE_THREADS,
        )
        addresses = planes.data.ptr + 1 + tile_bytes * np.arange(count)
        rejected = self._gpu.enqueue_download(flags)
        return DecodedTiles(stored, indices, addresses, (planes, pinned), plane_format, rejected)

    def _upload_header(self, data: bytes) -> None:
        if len(self._headers) == _MAX_CACHED_HEADERS:
            self._headers.clear()
        header, upload = parse_header(data), self._gpu.upload
        tables = upload(header.huffman_tables), upload(header.quantisation_tables)
        self._headers[data] = header, *tables


class NvImageCodecDecoder:
    """Decodes a batch of stored tiles in one call to nvJPEG or nvJPEG2000.

    With `use_hardware`, the GPU's hardware JPEG engines decode every tile that they support.
    nvImageCodec's CPU back ends are disabled, so that provenance names the decoder that ran.
    """

    def __init__(self, gpu: Gpu, pool: ThreadPool, *, use_hardware: bool = True) -> None:
        self._gpu, self._pool = gpu, pool
        self._library = optional_imports.import_optional("nvidia.nvimgcodec")
        kinds = ["HW_GPU_ONLY"] * use_hardware + ["GPU_ONLY", "HYBRID_CPU_GPU"]
        self._decoder = self._library.Decoder(
            device_id=gpu.index,
            max_num_cpu_threads=max(pool.worker_count // 2, 1),  # For each stream.
            backends=[self._library.Backend(getattr(self._library.BackendKind, k)) for k in kinds],
            options=":fancy_upsampling=1",  # As libjpeg does.
        )
        self._images: list[Any] = []  # Reused, to avoid an allocation per tile.

    def __call__(self, stored: StoredTiles, indices: Ints, /) -> DecodedTiles:
        data = _read_intact_streams(stored, indices, self._pool)
        streams = [self._library.CodeStream(tile) for tile in data]
        decode = partial(self._decoder.decode, cuda_stream=self._gpu.stream.ptr)
        reused_images = self._images[: len(streams)]
        images = (
            decode(streams[: len(reused_images)], images=reused_images) if reused_images else []
        )
        if remaining := streams[len(reused_images) :]:
            images += decode(remaining)
        if len(images) != len(indices) or any(image is None for image in images):
            raise StainlineError(f"nvImageCodec could not decode all {len(indices)} tiles")
        self._images[: len(images)] = images
        addresses = np.array([_get_device_address(image, stored, ()) for image in images])
        return DecodedTiles(stored, indices, addresses, data)


class CuCimDecoder:
    """cuCIM opens the file itself, and reads one region for each stored tile."""

    def __init__(self, gpu: Gpu, pool: ThreadPool) -> None:
        self._gpu, self._pool = gpu, pool
        self._library = optional_imports.import_optional("cucim.clara")

    def __call__(self, stored: StoredTiles, indices: Ints, /) -> DecodedTiles:
        if not stored.is_regular_grid:
            raise StainlineError("only a regular grid of tiles is supported")
        _read_intact_streams(stored, indices, self._pool)
        origins = stored.boxes[indices, :2].tolist()
        origins += origins[:1]  # For one location, `read_region` returns no iterator.
        slide = self._library.CuImage(str(stored.path))
        [batch] = slide.read_region(
            origins,
            stored.tile_px,
            0,
            num_workers=self._pool.worker_count,
            batch_size=len(origins),
            device=f"cuda:{self._gpu.index}",
        )
        self._gpu.xp.cuda.Device(self._gpu.index).synchronize()  # cuCIM uses its own stream.
        start = _get_device_address(batch, stored, (len(origins),))
        addresses = start + 3 * stored.tile_px[0] * stored.tile_px[1] * np.arange(len(indices))
        return DecodedTiles(stored, indices, addresses, (batch, slide))


DECODERS: dict[str, Callable[[Gpu, ThreadPool], TileDecoder]] = {
    "cpu": CpuDecoder,
    "cuda": CudaJpegDecoder,
    "nvimgcodec": NvImageCodecDecoder,
    "nvimgcodec-cuda": partial(NvImageCodecDecoder, use_hardware=False),
    "cucim": CuCimDecoder,
}
AUTO_DECODERS = ("nvimgcodec", "nvimgcodec-cuda", "cucim")
"""The rivals of "cpu" on a slide that "cuda" does not support."""


def _read_intact_streams(stored: StoredTiles, indices: Ints, pool: ThreadPool) -> list[bytes]:
    """Raise for a damaged tile, which a library's GPU decoder may accept without an error."""

    def read_chunk(start: int) -> list[bytes]:
        tiles = stored.read_segments(indices[start : start + _CHUNK_TILE_COUNT].tolist())
        streams = [stored.codec.build_stream(segments) for segments in tiles]
        for stream in streams:
            if stored.codec.name == "jpeg":  # At 1/8 scale, libjpeg still checks every code.
                simplejpeg.decode_jpeg(stream, min_width=1, min_height=1)
            if b"\xff\xd9" not in stream[-8:]:
                raise StainlineError("a tile lacks its end marker")
        return streams

    chunks = pool.map(read_chunk, range(0, len(indices), _CHUNK_TILE_COUNT))
    return [stream for chunk in chunks for stream in chunk]


def _get_device_address(image: Any, stored: StoredTiles, batch_shape: tuple[int, ...]) -> int:
    """Validate the shape, dtype and strides of `image`, since kernels do not check bounds."""
    view, (width, height) = image.__cuda_array_interface__, stored.tile_px
    strides = (*(3 * width * height for _ in batch_shape), 3 * width, 3, 1)
    expected = ((*batch_shape, height, width, 3), "|u1", strides)
    actual = (view["shape"], view["typestr"], view.get("strides") or strides)
    if actual != expected:
        raise StainlineError(f"the decoded (shape, dtype, strides) is {actual}, not {expected}")
    if 3 * width * height % 2:
        raise StainlineError("tiles with an odd pixel count are not supported")
    return int(view["data"][0])
