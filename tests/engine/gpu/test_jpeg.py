"""The `decode_jpeg` kernel against libjpeg, on intact and on corrupted tiles."""

import io
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from stainline import StainlineError
from stainline.benchmarks.synthetic.slides import encode_aperio_jpeg
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.gpu.regions import GpuRegionReader
from stainline.engine.slides.codecs import JpegCodec
from stainline.engine.slides.segments import SegmentTable
from stainline.engine.slides.stored_tiles import StoredTiles

WIDTH, HEIGHT = 112, 80


def encode_jpeg(pixels, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", **options)
    return file.getvalue()


@pytest.fixture
def images(scene):
    """Tissue, noise, a flat tile whose periodic scan never resynchronises, and half of each."""
    tissue = scene[:HEIGHT, :WIDTH]
    noise = np.random.default_rng(0).integers(0, 256, tissue.shape, np.uint8)
    flat = np.full_like(tissue, (240, 200, 230))
    return [tissue, noise, flat, np.vstack([flat[:37], noise[37:]]), scene[-HEIGHT:, -WIDTH:]]


@pytest.fixture
def compare_decoders(tmp_path, active_gpu):
    """Assert that both decoders agree, and return the indices of rejected and of damaged tiles."""

    def compare(streams, *, rgb=False, size_px=(WIDTH, HEIGHT)):
        # In reverse order and with gaps of growing length, so that reads are sorted and split.
        offsets, data = np.zeros((len(streams), 1), int), b""
        for index in reversed(range(len(streams))):
            offsets[index], data = len(data), data + streams[index] + bytes(30 * (index % 5))
        (tmp_path / "tiles").write_bytes(data)
        segments = SegmentTable(
            [tmp_path / "tiles"], offsets, np.array([[len(s)] for s in streams])
        )
        codec = JpegCodec.from_samples(streams[:1], rgb=rgb)

        def read_regions(decoder):
            slide_px, indices = (size_px[0] * len(streams), size_px[1]), np.arange(len(streams))
            with closing(StoredTiles(segments, codec, slide_px, size_px)) as stored:
                decoded = reader.decode_tiles(decoder, stored, indices)
                reader.stream.synchronize()
                completed = reader.decode_rejected_tiles(decoded) or decoded
                regions = reader.assemble_regions(completed, stored.boxes[:, :2], size_px, 1, 255)
                return regions.get(), sorted(stored.tile_errors), decoded.rejected

        with closing(ThreadPool(2, backlog=4)) as pool:
            reader = GpuRegionReader(active_gpu, active_gpu.stream, pool)
            actual, damaged, rejected = read_regions("cuda")
            expected, expected_damaged, _ = read_regions("cpu")
        assert damaged == expected_damaged
        assert np.array_equal(actual, expected)
        return np.flatnonzero(rejected).tolist(), damaged

    return compare


@pytest.mark.parametrize("quality", [10, 70, 100])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
def test_ycbcr_tiles_are_exact(compare_decoders, images, subsampling, quality):
    streams = [encode_jpeg(image, quality=quality, subsampling=subsampling) for image in images]
    assert compare_decoders(streams) == ([], [])


def test_aperio_rgb_tiles_are_exact(compare_decoders, images):
    streams = [encode_aperio_jpeg(image, ycbcr=False) for image in images]
    assert compare_decoders(streams, rgb=True) == ([], [])


def test_optimised_huffman_tables_and_padding_after_the_end_marker(compare_decoders, images):
    for image in images:
        stream = encode_jpeg(image, optimize=True)
        assert compare_decoders([stream, stream + b"\0"]) == ([], [])


def test_a_tile_with_another_header_falls_back_to_the_cpu(compare_decoders, images):
    streams = [encode_jpeg(image) for image in images]
    streams[2] = encode_jpeg(images[2], quality=30)
    assert compare_decoders(streams) == ([2], [])


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize("size_px", [(100, 75), (85, 66)])
def test_partial_mcus_are_exact(compare_decoders, images, subsampling, size_px):
    streams = [encode_jpeg(i[: size_px[1], : size_px[0]], subsampling=subsampling) for i in images]
    assert compare_decoders(streams, size_px=size_px) == ([], [])


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:0"])
@pytest.mark.parametrize("interval", [1, 4, 14, 1000])
def test_restart_intervals_are_exact(compare_decoders, images, subsampling, interval):
    options = {"subsampling": subsampling, "restart_marker_blocks": interval}
    assert compare_decoders([encode_jpeg(image, **options) for image in images]) == ([], [])


@pytest.mark.parametrize(
    "options", [{"subsampling": "4:4:4"}, {"subsampling": "4:2:0"}, {"restart_marker_blocks": 3}]
)
def test_corrupted_scans_match_the_cpu_in_pixels_and_errors(compare_decoders, images, options):
    intact, longest = (encode_jpeg(image, **options) for image in images[:2])
    random, streams = np.random.default_rng(0), [longest]
    for trial in range(120):
        start = int(random.integers(intact.index(b"\xff\xda"), len(intact)))
        head, tail, count = intact[:start], intact[start:], int(random.integers(1, 40))
        corruptions = [
            head + bytes([tail[0] ^ 1 << count % 8]) + tail[1:],
            head + bytes(count) + tail[count:],
            head + random.bytes(count) + tail,
            head + b"\xff\xd9",
            head + b"\xff\xd0" + tail,
            intact[: trial + 1],
        ]
        streams += [corruptions[trial % len(corruptions)], intact]
    rejected, damaged = compare_decoders(streams)
    assert len(damaged) > 60
    assert all(index % 2 for index in rejected)


def test_progressive_tiles_raise(compare_decoders, images):
    with pytest.raises(StainlineError, match="only baseline"):
        compare_decoders([encode_jpeg(images[0], progressive=True)])
