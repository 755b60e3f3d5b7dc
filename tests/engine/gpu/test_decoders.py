"""Each decoder's regions on the GPU, compared with the CPU path's, and decoder selection."""

import functools
import io
import time
from contextlib import closing, contextmanager

import numpy as np
import pytest
import tifffile
from PIL import Image

from stainline.benchmarks.synthetic.slides import write_slide
from stainline.engine.bundle.recipe import RECIPES
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.gpu.decoder_selection import DecoderSelector
from stainline.engine.gpu.decoders import DECODERS
from stainline.engine.gpu.regions import GpuRegionReader
from stainline.engine.slides.codecs import JpegCodec
from stainline.engine.slides.grid import TileGrid
from stainline.engine.slides.opening import open_slide
from stainline.engine.slides.tiles import StoredSlide

RGB_DECODERS = [name for name in DECODERS if name != "cucim"]
"""On a GPU, cuCIM ignores the TIFF photometric tag, and it does not decode JPEG 2000."""
JPEG_SLIDES = ["cmu-1-small-region.svs", "CMU-1-Small-Region.jpeg.tiff"]
JPEG2000_SLIDE = "tcga-cr-7395-01a-01-ts1.svs"


@contextmanager
def open_stored_slide(path, mpp=0.499):
    with closing(open_slide(path)) as slide:
        grid = TileGrid.from_slide_size(slide.reader.levels_px[0], (mpp, mpp), RECIPES["standard"])
        yield slide, StoredSlide(slide.stored, grid, grid.get_origins_px(), 255, known_dark=False)


@pytest.fixture
def reader(active_gpu, decoder_libraries):
    with closing(ThreadPool(2, backlog=4)) as pool:
        yield GpuRegionReader(active_gpu, active_gpu.stream, pool)


def select_decoder(slide, name, read):
    selector = DecoderSelector([name], read)
    return selector.select_decoder(slide.stored_tiles, np.flatnonzero(slide.stored_tiles.lengths))


def read_regions(reader, slide, name, candidates):
    """Return the regions, and whether the decoder rejected any stored tile."""
    decoded = reader.decode_tiles(name, slide.stored_tiles, slide.find_stored_tiles(candidates))
    reader.stream.synchronize()
    completed, grid = reader.decode_rejected_tiles(decoded), slide.grid
    regions = reader.assemble_regions(
        completed or decoded, slide.origins_px[candidates], grid.size_px, grid.reduction, 255
    )
    return regions.get(), bool(completed)


@pytest.fixture
def check_selection(gpu, reader):
    """Request a decoder, check the pixels of the selected one, and return its name and errors."""

    def check(path, name, mpp=0.499):
        with open_stored_slide(path, mpp) as (slide, stored):
            selected, errors = select_decoder(stored, name, reader.read_stored_tiles)
            indices = np.random.default_rng(0).permutation(len(stored.origins_px))[:12]
            read = slide.make_tile_reader(stored.grid, stored.origins_px[indices], exact=True)
            expected = np.array([read(x, y) for x, y in stored.origins_px[indices].tolist()], int)
            actual, has_rejections = read_regions(reader, stored, selected, indices)
        is_exact, error = selected in ("cpu", "cuda"), np.abs(actual - expected).mean()
        assert error <= (0 if is_exact else 0.001 if "emulated" in gpu.name else 0.5)
        assert not has_rejections
        return selected, errors

    return check


@pytest.fixture
def ycbcr_slide(tmp_path, scene):
    """YCbCr JPEG tiles, which every decoder supports."""
    return write_slide(tmp_path / "ycbcr.svs", scene, mpp=0.499, grid_size=(2, 2), ycbcr=True)


@pytest.mark.parametrize("name", DECODERS)
def test_ycbcr_slide_is_decoded_without_fallback(check_selection, ycbcr_slide, name):
    for mpp in (0.499, 0.2495):
        assert check_selection(ycbcr_slide, name, mpp) == (name, [])


@pytest.mark.parametrize("name", RGB_DECODERS)
def test_rgb_slide_is_decoded_without_fallback(check_selection, slide, name):
    for mpp in (0.499, 0.2495):
        assert check_selection(slide, name, mpp) == (name, [])


@pytest.mark.parametrize("file", ["hamamatsu.ndpi", "mirax.mrxs", "leica.scn", "dp200.bif"])
def test_irregular_layouts_are_decoded_without_fallback(tmp_path, check_selection, scene, file):
    pytest.importorskip("imagecodecs", reason="the slide writers need imagecodecs")
    from stainline.benchmarks.synthetic.formats.catalogue import SLIDE_WRITERS

    path = SLIDE_WRITERS[f"jpeg-{file}"](tmp_path / file, scene, 0.499)
    for mpp in (0.499, 0.2495):
        assert check_selection(path, "cuda", mpp) == ("cuda", [])
    assert check_selection(path, "cpu") == ("cpu", [])


def test_more_overlapping_tiles_than_a_patch_lists(tmp_path, check_selection, scene, write_tiff):
    pytest.importorskip("imagecodecs", reason="tifffile's JPEG needs imagecodecs")
    path = write_tiff(tmp_path / "a.svs", scene[:272, :528], tile=(16, 16))
    assert check_selection(path, "cuda", 1.001) == ("cuda", [])


@pytest.mark.parametrize("name", ["nvimgcodec", "cucim"])
def test_library_decoders_reject_damage_inside_a_tile(reader, ycbcr_slide, name):
    with tifffile.TiffFile(ycbcr_slide) as tiff:
        index = int(np.argmax(tiff.pages.first.databytecounts))
        start = tiff.pages.first.dataoffsets[index] + 1000
    data = ycbcr_slide.read_bytes()
    ycbcr_slide.write_bytes(data[:start] + bytes(500) + data[start + 500 :])
    with open_stored_slide(ycbcr_slide) as (_, slide), pytest.raises(ValueError, match="Corrupt"):
        reader.decode_tiles(name, slide.stored_tiles, np.array([index]))


@pytest.mark.parametrize("name", RGB_DECODERS)
@pytest.mark.parametrize("file", JPEG_SLIDES)
def test_real_jpeg_slide_is_decoded_without_fallback(check_selection, shared_data, file, name):
    assert check_selection(shared_data / "slides" / file, name) == (name, [])


@pytest.mark.parametrize("name", RGB_DECODERS)
def test_real_jpeg2000_slide_falls_back_only_from_cuda(check_selection, shared_data, name):
    pytest.importorskip("imagecodecs", reason="JPEG 2000 needs imagecodecs")
    fallback = ("cpu", ["cuda failed: only JPEG tiles are supported, not jpeg2000"])
    actual = check_selection(shared_data / "slides" / JPEG2000_SLIDE, name)
    assert actual == (fallback if name == "cuda" else (name, []))


@pytest.mark.parametrize("file", [*JPEG_SLIDES, JPEG2000_SLIDE])
def test_cucim_on_real_slides_is_correct_or_rejected(gpu, check_selection, shared_data, file):
    if file == JPEG2000_SLIDE:
        pytest.importorskip("imagecodecs", reason="JPEG 2000 needs imagecodecs")
    selected, errors = check_selection(shared_data / "slides" / file, "cucim")
    assert selected == ("cpu" if errors else "cucim")
    if "emulated" in gpu.name:  # cuCIM's CPU decoders support all of them.
        assert errors == []


@pytest.mark.parametrize(
    ("file", "message"),
    [("inverted.svs", "cucim differs from the CPU decoder"), ("missing.svs", "cucim failed")],
)
def test_cucim_falls_back_to_the_cpu(tmp_path, reader, ycbcr_slide, scene, file, message):
    write_slide(tmp_path / "inverted.svs", 255 - scene, mpp=0.499, grid_size=(2, 2), ycbcr=True)
    with open_stored_slide(ycbcr_slide) as (_, stored):
        stored.stored_tiles.path = tmp_path / file  # Only cuCIM reads from this path.
        selected, [error] = select_decoder(stored, "cucim", reader.read_stored_tiles)
    assert selected == "cpu"
    assert error.startswith(message)


def test_jpeg2000_and_unscanned_tiles_match_their_source(tmp_path, reader, scene):
    def encode_tile(x, y):
        file = io.BytesIO()
        Image.fromarray(scene[y : y + 320, x : x + 320]).save(file, "JPEG2000", no_jp2=True)
        return file.getvalue() if (x, y) != (320, 0) else b""

    tiles = (encode_tile(x, y) for y in (0, 320) for x in (0, 320))
    layout = {"shape": (640, 640, 3), "dtype": "u1", "tile": (320, 320), "photometric": "rgb"}
    tifffile.imwrite(tmp_path / "a.svs", tiles, **layout, description="Aperio test", metadata=None)
    with tifffile.TiffFile(tmp_path / "a.svs", mode="r+") as tiff:
        tiff.pages.first.tags["Compression"].overwrite(33005)
    expected = scene[:513, :513].copy()
    expected[:320, 320:] = 255
    with open_stored_slide(tmp_path / "a.svs") as (_, stored):
        assert np.array_equal(read_regions(reader, stored, "nvimgcodec", [0])[0][0], expected)


def test_rgb_decoded_as_ycbcr_is_rejected(reader, slide):
    """Without the Adobe marker that we add, nvImageCodec silently decodes RGB tiles as YCbCr."""
    with open_stored_slide(slide) as (_, marked), open_stored_slide(slide) as (_, unmarked):
        unmarked.stored_tiles.codec = JpegCodec()

        def read(_, name, indices):
            stored = (marked if name == "cpu" else unmarked).stored_tiles
            return reader.read_stored_tiles(stored, name, indices)

        selected, [error] = select_decoder(marked, "nvimgcodec", read)
    assert selected == "cpu"
    assert error.startswith("nvimgcodec differs from the CPU decoder")


@pytest.mark.parametrize(
    ("delays_s", "faulty", "expected"),
    [
        ({"nvimgcodec": 0, "other": 0.2, "cpu": 0.1}, None, "nvimgcodec"),
        ({"nvimgcodec": 0.2, "other": 0.2, "cpu": 0}, None, "cpu"),
        ({"nvimgcodec": 0, "other": 0.1, "cpu": 0.2}, "nvimgcodec", "other"),
    ],
)
def test_fastest_correct_decoder_is_selected_if_cuda_fails(slide, delays_s, faulty, expected):
    batch_sizes = []

    def read(_, name, indices):
        if name == "cuda":
            raise RuntimeError("unsupported")
        batch_sizes.append(len(indices))
        time.sleep(delays_s[name] / 4)
        return np.full((len(indices), 4, 4, 3), 100 + (name == faulty), np.uint8)

    selector = DecoderSelector(["nvimgcodec", "other"], read)
    with open_stored_slide(slide) as (_, stored):
        select = functools.partial(selector.select_decoder, stored.stored_tiles)
        assert select(np.arange(10)) == ("cpu", ["cuda failed: unsupported"])
        assert select(np.arange(256) % 10) == (expected, ["cuda failed: unsupported"])
        batch_sizes.clear()
        assert select(np.arange(10))[0] == expected
        assert batch_sizes == [3] * (1 if expected == "cpu" else 3), "checked, but not timed again"
