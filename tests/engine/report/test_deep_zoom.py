"""Deep Zoom tiles and regions show the slide's pixels."""

import shutil
from contextlib import closing

import cv2
import numpy as np
import pytest
import simplejpeg

from stainline.engine.common.errors import StainlineError
from stainline.engine.common.worker_process import IsolatedDecoder, WorkerLostError
from stainline.engine.inputs.discovery import find_single_source
from stainline.engine.report.deep_zoom import DeepZoomSource, NotFoundError

SIZE_PX = (3001, 2100)


@pytest.fixture(scope="module")
def decoder():
    with closing(IsolatedDecoder()) as isolated_decoder:
        yield isolated_decoder


@pytest.fixture(scope="module")
def pixels():
    """Blocks of random colours, so that any offset or wrong scale changes a tile."""
    colours = np.random.default_rng(0).integers(0, 256, (14, 20, 3), np.uint8)
    return cv2.resize(colours, SIZE_PX, interpolation=cv2.INTER_LINEAR)


@pytest.fixture(scope="module", params=[(1,), (1, 4)], ids=["flat", "pyramid"])
def tile_source(request, tmp_path_factory, decoder, pixels, write_tiff):
    path = tmp_path_factory.mktemp("slide") / "a.svs"
    for factor in request.param:
        size = [side // factor for side in SIZE_PX]
        write_tiff(path, cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), append=True)
    return DeepZoomSource(decoder, find_single_source(path))


def compute_error(jpeg, expected):
    actual = simplejpeg.decode_jpeg(jpeg)
    assert actual.shape == expected.shape
    return cv2.absdiff(actual, expected).mean()


@pytest.mark.parametrize(
    ("level", "column", "row"), [(12, 0, 0), (12, 11, 8), (11, 2, 3), (10, 2, 1), (8, 0, 0)]
)
def test_a_tile_is_its_part_of_the_reduced_slide(tile_source, pixels, level, column, row):
    assert (tile_source.size_px, tile_source.max_level) == (SIZE_PX, 12)
    size = [-(-side // 2 ** (12 - level)) for side in SIZE_PX]
    reduced = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    expected = reduced[256 * row : 256 * (row + 1), 256 * column : 256 * (column + 1)]
    assert compute_error(tile_source.read_tile(level, column, row), expected) < 10


def test_a_region_is_white_past_the_slide(tile_source, pixels):
    padded = np.pad(pixels, ((0, 1000), (0, 1000), (0, 0)), constant_values=255)
    expected = cv2.resize(padded[700:2300, 1300:3700], (600, 400), interpolation=cv2.INTER_AREA)
    assert compute_error(tile_source.read_region((1300, 700, 2400, 1600), 600), expected) < 5


def test_an_address_outside_the_pyramid_is_not_found(tile_source):
    for address in ((13, 0, 0), (12, 12, 0), (12, 0, 9), (8, 1, 0), (12, -1, 0)):
        with pytest.raises(NotFoundError):
            tile_source.read_tile(*address)
    for box, side_px in (((3001, 0, 9, 9), 9), ((0, 0, 0, 9), 9), ((0, 0, 9, 9), 1401)):
        with pytest.raises(NotFoundError):
            tile_source.read_region(box, side_px)


def test_a_slide_that_has_changed_gives_no_tile(tmp_path, decoder, slide):
    shutil.copy2(slide, tmp_path / "a.svs")
    source = DeepZoomSource(decoder, find_single_source(tmp_path / "a.svs"))
    assert source.read_tile(8, 0, 0)
    shutil.copy(slide, tmp_path / "a.svs")
    with pytest.raises(StainlineError, match=r"a\.svs has changed since it was scored"):
        source.read_tile(8, 0, 0)


def test_a_decoder_crash_does_not_affect_another_slide(tmp_path, crashing_decoder, slide):
    with closing(IsolatedDecoder()) as decoder:
        intact = DeepZoomSource(decoder, find_single_source(slide))
        expected = intact.read_tile(8, 0, 0)
        with pytest.raises(WorkerLostError):
            DeepZoomSource(decoder, find_single_source(shutil.copy(slide, tmp_path / "crash.svs")))
        assert intact.read_tile(8, 0, 0) == expected
