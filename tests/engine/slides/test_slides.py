"""Grid geometry and pixels, compared with OpenSlide and with the array that was written."""

import subprocess
from collections import Counter
from contextlib import closing

import cv2
import h5py
import imagecodecs
import numpy as np
import pytest
import tifffile

from stainline.engine.bundle.recipe import RECIPES
from stainline.engine.common.errors import StainlineError
from stainline.engine.preprocessing.resize import compute_block_means
from stainline.engine.slides.formats.openslide import OpenSlideReader
from stainline.engine.slides.grid import TileGrid, choose_mpp
from stainline.engine.slides.opening import open_slide
from stainline.engine.slides.slide import Slide
from stainline.engine.slides.stored_tiles import StoredTiles

RGB_JPEG = {"compressionargs": {"outcolorspace": "rgb"}, "subsampling": (1, 1)}


def read_grid(path, mpp=0.499, *, exact=True):
    """Return the decoder's name, its grid tiles, and OpenSlide's grid tiles."""
    with closing(open_slide(path)) as slide:
        grid = TileGrid.from_slide_size(slide.reader.levels_px[0], (mpp, mpp), RECIPES["standard"])
        origins = grid.get_origins_px()
        read = slide.make_tile_reader(grid, origins, exact=exact)
        actual = [read(x, y) for x, y in origins.tolist()]
        reference = OpenSlideReader(path, 255)
        expected = [
            compute_block_means(reference.read(x, y, grid.size_px), grid.reduction)
            for x, y in origins
        ]
        return slide.decoder, np.array(actual, int), np.array(expected, int)


def convert_to_ycbcr(pixels):
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]].copy()


def write_encoded(write_tiff, path, scene, encode, compression):
    tiles = (
        encode(scene[y : y + 320, x : x + 320])
        for y in range(0, 1600, 320)
        for x in range(0, 1600, 320)
    )
    return write_tiff(
        path, tiles, shape=scene.shape, dtype="u1", tile=(320, 320), compression=compression
    )


@pytest.mark.parametrize(
    ("recipe", "mpp", "size", "reduction"),
    [
        ("standard", 0.499, 513, 1),
        ("standard", 0.2527, 1012, 2),
        ("standard", 0.265, 966, 1),
        ("standard", 0.125, 2048, 4),
        ("niehues-2023", 0.2527, 1013, 1),
        ("msintuit", 0.5, 224, 1),
        ("msintuit", 0.25, 448, 2),
    ],
)
def test_tiles_are_defined_in_microns(recipe, mpp, size, reduction):
    grid = TileGrid.from_slide_size((3 * size - 1, size), (mpp, mpp), RECIPES[recipe])
    assert (grid.size_px, grid.reduction) == ((size, size), reduction)
    assert grid.get_origins_px().tolist() == [[0, 0], [size, 0]]


def test_each_axis_has_its_own_resolution():
    grid = TileGrid.from_slide_size((5000, 5000), (0.25, 0.5), RECIPES["standard"])
    assert grid.size_px == (1024, 512)


def test_a_coarse_or_huge_slide_is_refused():
    with pytest.raises(StainlineError, match="too coarse"):
        TileGrid.from_slide_size((5000, 5000), (1.0, 1.0), RECIPES["msintuit"])
    with pytest.raises(StainlineError, match="limit"):
        TileGrid.from_slide_size((10**7, 10**7), (0.5, 0.5), RECIPES["standard"])


@pytest.mark.parametrize(
    "stored", [None, (0.00499, 0.00499), (353, 353), (0.5, 0), (np.nan, np.nan)]
)
def test_resolution_is_never_guessed(stored):
    with pytest.raises(StainlineError, match="--mpp"):
        choose_mpp(stored, override=None, fallback=None)
    assert choose_mpp(stored, override=None, fallback=0.5) == ((0.5, 0.5), "--mpp", "")


def test_overriding_a_plausible_resolution_is_noted():
    assert "overrules" in choose_mpp((0.5, 0.5), override=0.25, fallback=None)[2]


@pytest.mark.parametrize("mpp", [0.499, 0.2495])
@pytest.mark.parametrize(
    ("decoder", "options"),
    [
        ("direct-jpeg", RGB_JPEG),
        ("direct-jpeg", {"tile": (240, 240)}),
        ("direct-jpeg", {"aperio": False, "tile": (1024, 512), "subsampling": (2, 1)}),
        ("direct-jpeg2000", {"compression": 33005}),
        ("direct-adobe_deflate", {"aperio": False, "compression": "zlib"}),
    ],
)
def test_direct_pixels_match_openslide(tmp_path, write_tiff, scene, decoder, options, mpp):
    decoder_name, actual, expected = read_grid(
        write_tiff(tmp_path / "a.tif", scene, **options), mpp
    )
    assert decoder_name == decoder
    assert np.array_equal(actual, expected)
    if mpp == 0.499:
        assert np.abs(actual[4] - scene[513:1026, 513:1026]).mean() < 6


@pytest.mark.parametrize("step", [1, 2])
def test_ycbcr_jpeg2000_is_converted_once(tmp_path, write_tiff, scene, find_program, step):
    def encode(tile):
        y, cb, cr = convert_to_ycbcr(tile).transpose(2, 0, 1)
        (tmp_path / "t.raw").write_bytes(
            y.tobytes() + cb[:, ::step].tobytes() + cr[:, ::step].tobytes()
        )
        layout = f"320,320,3,8,u@1x1:{step}x1:{step}x1"
        command = [find_program("opj_compress"), *f"-i t.raw -o t.j2k -F {layout} -mct 0".split()]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        return (tmp_path / "t.j2k").read_bytes()

    decoder_name, actual, expected = read_grid(
        write_encoded(write_tiff, tmp_path / "a.svs", scene, encode, 33003)
    )
    assert decoder_name == "direct-jpeg2000"
    assert np.abs(actual - expected).max() <= 1
    assert np.abs(actual[0] - scene[:513, :513]).mean() < 3


@pytest.mark.parametrize(
    "name",
    ["cmu-1-small-region.svs", "tcga-cr-7395-01a-01-ts1.svs", "CMU-1-Small-Region.jpeg.tiff"],
)
def test_direct_pixels_of_real_slides_match_openslide(shared_data, name):
    decoder_name, actual, expected = read_grid(shared_data / "slides" / name)
    assert decoder_name.startswith("direct")
    assert np.array_equal(actual, expected)


def test_reduced_decoding_is_close_to_the_block_mean(tmp_path, write_tiff, scene):
    _, actual, expected = read_grid(
        write_tiff(tmp_path / "a.svs", scene, **RGB_JPEG), 0.25, exact=False
    )
    assert 0 < np.abs(actual - expected).mean() < 0.4


def test_unscanned_tiles_are_glass(tmp_path, write_tiff, scene):
    streams = iter([b"", *[imagecodecs.jpeg2k_encode(scene[:320, :320], codecformat="j2k")] * 24])
    _, actual, _ = read_grid(
        write_encoded(write_tiff, tmp_path / "a.svs", scene, lambda _: next(streams), 33005)
    )
    assert (actual[0, :320, :320] == 255).all()
    assert np.array_equal(actual[0, 320:, :320], scene[:193, :320])


def test_stored_tiles_are_decoded_once_and_only_near_tissue(scorer, slide, monkeypatch):
    calls, load_tile = Counter(), StoredTiles.load_tile

    def count_loads(self, index, *args, **kwargs):
        calls.update([index] * (self.size_px[0] > 2000))  # Level 0 alone.
        return load_tile(self, index, *args, **kwargs)

    monkeypatch.setattr(Slide, "background", None)  # Its detection decodes a few more.
    monkeypatch.setattr(StoredTiles, "load_tile", count_loads)
    assert scorer.score(slide).tiles == 6
    assert set(calls.values()) == {1}
    # Tissue spans x 513 to 2052 and y 513 to 1539; a row has 11 stored tiles of 240 px.
    assert set(calls) == {row * 11 + column for row in range(2, 7) for column in range(2, 9)}


def test_the_pyramid_does_not_change_the_result(tmp_path, scorer, slide):
    with tifffile.TiffFile(slide) as tiff:
        page = tiff.pages.first
        header_end = page.offset + 8 + 20 * len(page.tags)
    data = bytearray(slide.read_bytes())
    data[header_end : header_end + 8] = bytes(8)  # No next level.
    (tmp_path / "flat.svs").write_bytes(data)
    with closing(open_slide(tmp_path / "flat.svs")) as flat:
        assert len(flat.reader.levels_px) == 1
    actual, expected = scorer.score(tmp_path / "flat.svs"), scorer.score(slide)
    assert actual.tiles == expected.tiles == 6 and expected.probabilities
    assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-4)


def test_the_published_recipe_keeps_the_authors_five_tiles(
    tmp_path, run_cli, tiny_encoder, shared_data
):
    run_cli("export", *tiny_encoder, "--recipe", "niehues-2023", "-o", tmp_path / "bundle")
    slide_path = shared_data / "slides/cmu-1-small-region.svs"
    run_cli("extract", tmp_path / "bundle", slide_path, "-o", tmp_path / "f")
    with h5py.File(tmp_path / "f/cmu-1-small-region.h5") as file:
        kept = [[1026, 513], [1026, 1026], [1026, 1539], [513, 2052], [1026, 2052]]
        assert file["coords_px"][:].tolist() == kept
