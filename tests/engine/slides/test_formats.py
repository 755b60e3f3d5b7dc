"""Each format is compared with the array that it was written from, and with another reader."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import czifile
import imagecodecs
import numpy as np
import openslide
import pydicom
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms
from pydicom import encaps, uid

from stainline.benchmarks.synthetic.formats import tiffs
from stainline.benchmarks.synthetic.formats.catalogue import RGB_JPEG_OPTIONS, SLIDE_WRITERS
from stainline.benchmarks.synthetic.formats.containers import CziBlock, write_czi_blocks
from stainline.benchmarks.synthetic.formats.dicom import write_dicom
from stainline.benchmarks.synthetic.formats.encoding import BARCODE, encode_jpeg, encode_jpeg2000
from stainline.benchmarks.synthetic.slides import encode_aperio_jpeg
from stainline.engine.bundle.recipe import RECIPES
from stainline.engine.common.errors import DamagedRegionError, StainlineError
from stainline.engine.common.timing import StageTimer
from stainline.engine.inference.encoder import compute_relative_error
from stainline.engine.inputs.discovery import find_single_source
from stainline.engine.preprocessing.resize import compute_block_means
from stainline.engine.slides import opening
from stainline.engine.slides.formats import czi, dicom
from stainline.engine.slides.grid import TileGrid
from stainline.engine.slides.jpeg2000 import Jpeg2000Codec, halve_resolution
from stainline.export.synthetic import GLASS_LEVEL, generate_tissue

OPENSLIDE_MISMATCHES = {"jpeg.ome.tif", "webp-plain.tif", "jpeg-iscan.bif", "jpeg-dp200.bif"}
SPECIAL_DOWNSAMPLES = {
    "jpeg-dp200.bif": [1],  # OpenSlide rejects the file, so only level 0 is read.
    "jpeg-hamamatsu.ndpi": [1, 2, 4, 8, 16, 32],  # OpenSlide adds reduced-scale JPEG decodes.
}
DIRECT_FORMATS = [name for name in SLIDE_WRITERS if not name.endswith(".czi")]
ONE_FORMAT_PER_READER = ["jpeg-rgb.svs", "jpeg-mirax.mrxs", "zstd.czi"]
"""A regular grid of stored tiles, overlapping stored tiles, and a region reader."""


def open_input(path):
    source = find_single_source(path)
    return closing(opening.open_slide(source.path, series_files=source.files))


def read_direct(slide, x=0, y=0, size=None):
    size, stored = size or slide.reader.levels_px[0], slide.stored
    assert stored, f"expected the direct reader, but the decoder is {slide.decoder}"
    return stored.compose_region(x, y, size, 1, 255, stored.load_tile)


def compute_mean_error(actual, expected):
    return np.abs(actual[: len(expected), : expected.shape[1]].astype(int) - expected).mean()


def read_with_openslide(path, x=0, y=0, size=None):
    with openslide.OpenSlide(path) as slide:
        rgba = slide.read_region((x, y), 0, size or slide.dimensions)
    return np.asarray(Image.alpha_composite(Image.new("RGBA", rgba.size, "white"), rgba))[..., :3]


@pytest.fixture(scope="module")
def source_pixels(scene):
    return scene[:1100, :1500]


@pytest.fixture(scope="module")
def slide_paths(tmp_path_factory, source_pixels):
    directory = tmp_path_factory.mktemp("formats")
    return {
        name: write(directory / name, source_pixels, 0.5) for name, write in SLIDE_WRITERS.items()
    }


@pytest.mark.parametrize("name", SLIDE_WRITERS)
def test_pixels_resolution_and_levels_match_the_source(slide_paths, source_pixels, name):
    with open_input(slide_paths[name]) as slide:
        assert slide.mpp == pytest.approx((0.5, 0.5))
        assert slide.decoder.startswith("direct") == (name in DIRECT_FORMATS)
        actual = read_direct(slide) if slide.stored else slide.reader.read(0, 0, (1500, 1100))
        assert compute_mean_error(actual, source_pixels) < 3.2
        expected_downsamples = SPECIAL_DOWNSAMPLES.get(name, [1, 4])
        assert slide.reader.downsamples == pytest.approx(expected_downsamples, rel=0.01)
        if not name.endswith(".bif"):  # The generated coarse level of a BIF is not stitched.
            coarse = slide.reader.read(0, 0, (375, 275), expected_downsamples.index(4))
            assert compute_mean_error(coarse, compute_block_means(source_pixels, 4)) < 9


@pytest.mark.parametrize("name", sorted({*DIRECT_FORMATS} - OPENSLIDE_MISMATCHES))
def test_direct_regions_match_openslide(slide_paths, name):
    path = find_single_source(slide_paths[name]).path

    @settings(max_examples=15)
    @given(st.integers(0, 1700), st.integers(0, 1300), st.integers(1, 600), st.integers(1, 600))
    def check_region(x, y, width, height):
        actual = read_direct(slide, x, y, (width, height)).astype(int)
        # The two readers round differently in the conversion from YCbCr.
        assert np.abs(actual - read_with_openslide(path, x, y, (width, height))).max() <= (
            "33003" in name
        )

    with open_input(slide_paths[name]) as slide:
        check_region()


@pytest.fixture(scope="module")
def scene_40x():
    return Image.fromarray(generate_tissue(3, side_px=2048, mpp=0.25))


@pytest.mark.parametrize("mpp", [0.23, 0.25, 0.265, 0.5])
def test_one_scene_gives_the_same_tissue_and_features_in_every_format(
    tmp_path, scorer, scene_40x, mpp
):
    """Three cells of tissue and one of glass. The expected features use no reader or codec."""
    recipe = RECIPES["standard"]
    grid = TileGrid.from_slide_size((1, 1), (mpp, mpp), recipe)
    side = grid.size_px[0]
    pixels = np.array(scene_40x.resize((round(512 / mpp),) * 2, Image.Resampling.LANCZOS))
    pixels = np.pad(pixels, [(0, 8), (0, 8), (0, 0)], "edge")[: 2 * side, : 2 * side]
    pixels[:side, side:] = GLASS_LEVEL
    preprocessor = scorer.encoder.make_preprocessor(scorer.bundle.manifest.space, StageTimer())
    corners = [[0, 0], [0, side], [side, side]]

    def compute_mean_feature(image, side, reduction):
        cells = (
            image[y * side :][:side, x * side :][:, :side] for x, y in ((0, 0), (0, 1), (1, 1))
        )
        tiles = [
            preprocessor.process_region(compute_block_means(cell.copy(), reduction))
            for cell in cells
        ]
        return scorer.encoder(np.stack(tiles)).mean(axis=0)

    expected = compute_mean_feature(np.array(scene_40x), 1024, 2)
    # The other resolutions change only the grid, so they need one format for each kind of reader.
    for name in SLIDE_WRITERS if mpp in (0.25, 0.5) else ONE_FORMAT_PER_READER:
        features = scorer.extract(SLIDE_WRITERS[name](tmp_path / name, pixels, mpp)).features
        assert features.layout.origins_px.tolist() == corners, name
        actual = features.values.mean(axis=0, dtype=float)
        assert compute_relative_error(actual, expected) < 0.05, name


def test_a_slide_with_an_untiled_first_image_is_not_a_tile_image(tmp_path, source_pixels):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif", ome=True) as tiff:
        tiff.write(source_pixels[:300, :300], metadata={"Name": "label"})
        tiff.write(source_pixels, tile=(256, 256), metadata={"Name": "macrodissection"})
    assert find_single_source(tmp_path).kind == "slide"
    with open_input(tmp_path) as slide:
        assert slide.reader.levels_px == [(1500, 1100)]


def test_outputs_contain_no_label_data(tmp_path, run_cli, read_rows, bundle, slide_paths):
    slide_directory = slide_paths["zstd.czi"].parent
    run_cli("score", bundle, slide_directory, "--no-qc", "-o", tmp_path / "score")
    run_cli("extract", bundle, slide_directory, "-o", tmp_path / "extract")
    table = read_rows(tmp_path / "score/slides.csv")
    assert table.keys() == SLIDE_WRITERS.keys()
    outputs = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(BARCODE.encode() in path.read_bytes() for path in outputs)
    assert BARCODE.encode() in slide_paths["jpeg.ome.tif"].read_bytes()
    # The label is one tile large, and the scan at least four.
    assert min(int(row["tiles"]) for row in table.values()) >= 4


@pytest.mark.parametrize(
    ("name", "read_expected"),
    [
        ("cmu-1-small-region.svs", read_with_openslide),
        ("small.svs", read_with_openslide),
        ("CMU-1-Small-Region.jpeg.tiff", read_with_openslide),
        ("tcga-cr-7395-01a-01-ts1.svs", read_with_openslide),
        ("sm_image.dcm", read_with_openslide),
        ("CMU-1-Small-Region.webp.tiff", tifffile.imread),
        ("OS-1-detail.ome.tif", tifffile.imread),
    ],
)
def test_real_files_match_another_reader(shared_data, name, read_expected):
    with open_input(shared_data / "slides" / name) as slide:
        assert np.array_equal(read_direct(slide), read_expected(shared_data / "slides" / name))


def test_a_real_dicom_level_matches_openslide(shared_data, monkeypatch):
    monkeypatch.setattr(dicom, "_MAX_FULL_RESOLUTION_MPP", 100)
    [path] = shared_data.glob("slides/multi_frame*.dcm")
    with open_input(path) as slide:
        assert slide.decoder == "direct-jpeg"
        assert np.array_equal(read_direct(slide), read_with_openslide(path))


def test_real_files_are_read_or_refused_with_their_cause(
    tmp_path, run_cli, read_rows, bundle, shared_data
):
    (tmp_path / "mpp.csv").write_text("Filename;MPP\nCMU-1-Small-Region.webp.tiff;0,499\nsmall;\n")
    inputs = [shared_data / "slides", "--slide-table", tmp_path / "mpp.csv"]
    run_cli("extract", bundle, *inputs, "-o", tmp_path, exit_code=3)
    table = read_rows(tmp_path / "extract.csv")
    expected = {
        "cmu-1-small-region.svs": "extracted",
        "CMU-1-Small-Region.webp.tiff": "extracted",
        "CMU-1-Small-Region.jpeg.tiff": "0.00499 x 0.00499 um/px, is implausible",
        "tcga-cr-7395-01a-01-ts1.svs": "states no resolution",
        "OS-1-detail.ome.tif": "smaller than one 256 um tile",
        "small.svs": "smaller than one 256 um tile",
        "sm_image.dcm": "smaller than one 256 um tile",
        "multi_frame_jpeg_camelyon_challenge_image.dcm": "too coarse at 29 um/px",
        "RGB-multichannel.czi": "7 channels",
    }
    assert table.keys() == expected.keys()
    for name, cause in expected.items():
        assert cause in table[name]["status"] + table[name]["reason"]


@pytest.mark.parametrize("subsampling", ["420", "444"])
def test_ycbcr_tiles_labelled_rgb_are_decoded_and_noted(
    tmp_path, scorer, source_pixels, subsampling
):
    def encode(tile):
        return encode_jpeg(tile, subsampling)

    for path in (
        tiffs.write_aperio(
            tmp_path / "a.svs", source_pixels, 0.5, **RGB_JPEG_OPTIONS | {"encode": encode}
        ),
        write_dicom(tmp_path / "a", source_pixels, 0.5, encode=encode, photometric="RGB"),
    ):
        with open_input(path) as slide:
            assert compute_mean_error(read_direct(slide), source_pixels) < 3.2
            assert compute_mean_error(slide.reader.read(0, 0, (1500, 1100)), source_pixels) < 3.2
        assert "labelled RGB, but read as YCbCr" in scorer.extract(path).reason


@pytest.mark.parametrize(
    ("encode", "syntax", "photometric"),
    [
        (lambda t: encode_aperio_jpeg(t, False, 90), uid.JPEGBaseline8Bit, "RGB"),
        (lambda t: encode_jpeg2000(t, reversible=True), uid.JPEG2000Lossless, "YBR_RCT"),
        (encode_jpeg2000, uid.JPEG2000, "RGB"),
    ],
)
def test_dicom_colours_are_converted_once(tmp_path, source_pixels, encode, syntax, photometric):
    options = {"encode": encode, "transfer_syntax": syntax, "photometric": photometric}
    with open_input(
        write_dicom(tmp_path / "a", source_pixels[:500, :500], 0.5, **options)
    ) as slide:
        assert compute_mean_error(read_direct(slide), source_pixels[:500, :500]) < 1.5


def test_sparse_and_split_dicom_with_any_file_names(tmp_path, slide_paths):
    directory = shutil.copytree(slide_paths["jpeg-dicom"], tmp_path / "a")
    dataset = pydicom.dcmread(directory / "1.dcm")
    frames, group = list(encaps.generate_frames(dataset.PixelData)), uid.generate_uid()
    (directory / "1.dcm").unlink()
    for number, indices in enumerate(([29, 0, 1, 8], [7, 13])):
        dataset.SOPInstanceUID, dataset.ConcatenationUID = uid.generate_uid(), group
        dataset.InConcatenationNumber, dataset.ConcatenationFrameOffsetNumber = (
            number + 1,
            4 * number,
        )
        dataset.DimensionOrganizationType, dataset.NumberOfFrames = "TILED_SPARSE", len(indices)
        dataset.PerFrameFunctionalGroupsSequence = [pydicom.Dataset() for _ in indices]
        for item, index in zip(dataset.PerFrameFunctionalGroupsSequence, indices, strict=True):
            item.PlanePositionSlideSequence = [plane := pydicom.Dataset()]
            plane.ColumnPositionInTotalImagePixelMatrix = index % 6 * 256 + 1
            plane.RowPositionInTotalImagePixelMatrix = index // 6 * 256 + 1
        dataset.PixelData = encaps.encapsulate([frames[index] for index in indices])
        dataset.save_as(directory / ["IM0001", "1.2.840.7"][number], enforce_file_format=True)
    with open_input(directory) as slide:
        assert np.count_nonzero(slide.stored.lengths) == 6
        assert np.array_equal(read_direct(slide), read_with_openslide(directory / "2.dcm"))


@pytest.mark.parametrize(
    "options",
    [
        {"tile": None, "rowsperstrip": 7, "compression": "lzw"},
        {"tile": None, "rowsperstrip": 48, "compression": "jpeg"},
        {"planarconfig": "separate", "compression": "zstd"},
        {"compression": "jpeg2000"},
        {"compression": "jpegxl"},
        {"compression": None},
    ],
    ids=str,
)
def test_other_tiff_layouts(tmp_path, write_tiff, source_pixels, options):
    expected = source_pixels[:500, :300]
    data = np.moveaxis(expected, 2, 0) if "planarconfig" in options else expected
    with open_input(write_tiff(tmp_path / "a.tif", data, aperio=False, **options)) as slide:
        assert compute_mean_error(read_direct(slide), expected) < 3


def test_transparent_areas_are_glass(tmp_path, write_tiff, source_pixels):
    rgba = np.dstack([source_pixels, np.full(source_pixels.shape[:2], 255, np.uint8)])
    rgba[:, 700:] = 0
    path = write_tiff(tmp_path / "a.tif", rgba, aperio=False, compression="zlib")
    with open_input(path) as slide:
        assert np.array_equal(read_direct(slide), np.where(rgba[..., 3:], source_pixels, 255))


@pytest.mark.parametrize("compression", ["jpeg", 33005])
def test_no_decoder_applies_a_colour_profile(tmp_path, write_tiff, source_pixels, compression):
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, blue = profile.index(b"rXYZ"), profile.index(b"bXYZ")
    profile[red], profile[blue] = b"br"  # Applying this profile would swap red and blue.
    actual = []
    for icc in (None, bytes(profile)):
        path = write_tiff(
            tmp_path / "a.svs", source_pixels[:300, :300], compression=compression, iccprofile=icc
        )
        with open_input(path) as slide:
            actual.append(read_direct(slide))
    assert np.array_equal(*actual)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"description": "Aperio x\n|AppMag = 40|MPP = 0,2650"}, (0.265, 0.265)),
        ({"description": "Aperio x\n|AppMag = 40"}, None),
        ({"description": "Aperio x\n|MPP = 0.25|MPP = 0.5"}, (0.5, 0.5)),
        ({"resolution": (0.004, 0.002), "imagej": True, "metadata": {"unit": "nm"}}, (0.25, 0.5)),
        ({"description": "|MPP = 0.25", "resolution": (72, 72), "resolutionunit": 2}, (0.25, 0.25)),
        ({"description": "Aperio x", "resolution": (4e4, 4e4), "resolutionunit": 3}, (0.25, 0.25)),
        ({"resolution": (101_600, 50_800), "resolutionunit": "inch"}, (0.25, 0.5)),
        ({"resolution": (4000, 4000), "resolutionunit": "millimeter"}, (0.25, 0.25)),
        ({"resolution": (4, 4), "resolutionunit": "none"}, None),
        ({"resolution": (4, 2), "imagej": True, "metadata": {"unit": "um"}}, (0.25, 0.5)),
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.24, "PhysicalSizeY": 0.25}}, (0.24, 0.25)),
    ],
)
def test_each_resolution_notation_is_parsed(tmp_path, source_pixels, options, expected):
    options = {"metadata": None, "tile": None if "imagej" in options else (64, 64)} | options
    tifffile.imwrite(tmp_path / "a.tif", source_pixels[:64, :64], photometric="rgb", **options)
    with open_input(tmp_path / "a.tif") as slide:
        assert slide.mpp == (expected and pytest.approx(expected))


def test_unequal_axes_cover_the_same_tissue(tmp_path, write_tiff, scorer, scene):
    square = write_tiff(tmp_path / "a.tif", scene[:1024, :1024], aperio=False, compression=None)
    wide = scene[:1024, :1024].repeat(2, axis=1)
    wide = write_tiff(tmp_path / "b.tif", wide, mpp=(0.25, 0.5), aperio=False, compression=None)
    a, b = (scorer.extract(path).features.values.astype(float) for path in (square, wide))
    assert compute_relative_error(b, a) < 0.05


def test_an_offset_scan_keeps_its_coordinates(tmp_path, scorer, source_pixels):
    path = tiffs.write_leica(
        tmp_path / "a.scn", source_pixels[:1024, :1024], 0.5, offset_px=(3072, 7168)
    )
    result = scorer.extract(path)
    provenance = result.typed_provenance
    assert (provenance.bounds_px, provenance.decoder) == ((3072, 7168), "direct-jpeg")
    assert result.features.layout.origins_px.min(axis=0).tolist() == [3072, 7168]
    assert result.tiles == 4


def test_a_layout_mismatch_falls_back_to_openslide(slide_paths, source_pixels, monkeypatch):
    def open_shifted_tiles(*arguments):
        stored = open_mirax_tiles(*arguments)
        stored.boxes += 1
        return stored

    open_mirax_tiles = opening.open_mirax_tiles
    monkeypatch.setattr(opening, "open_mirax_tiles", open_shifted_tiles)
    with open_input(slide_paths["jpeg-mirax.mrxs"]) as slide:
        assert slide.decoder == "openslide"
        assert compute_mean_error(slide.reader.read(0, 0, (1500, 1100)), source_pixels) < 3.2


@pytest.mark.parametrize(
    ("options", "reducible"),
    [
        ({}, True),
        ({"mct": 1}, True),
        ({"irreversible": False}, False),
        ({"progression": "RPCL", "quality_layers": [40, 10], "precinct_size": (64, 64)}, True),
        ({"progression": "LRCP", "quality_layers": [40, 10]}, False),
        ({"progression": "CPRL"}, False),
        ({"tile_size": (128, 128)}, False),
    ],
    ids=str,
)
def test_reduced_jpeg2000_matches_openjpeg(source_pixels, options, reducible):
    Image.fromarray(source_pixels[:240, :256]).save(
        file := io.BytesIO(), "JPEG2000", no_jp2=True, **{"irreversible": True} | options
    )
    pixels, scale = Jpeg2000Codec().decode_tile([file.getvalue()], 0, (256, 240), 4)
    assert scale == (2 if reducible else 1)
    with Image.open(file) as image:
        expected = compute_block_means(np.array(Image.open(io.BytesIO(file.getvalue()))), scale)
        image.reduce = scale - 1
        image.load()
        if reducible:
            assert np.array_equal(
                imagecodecs.jpeg2k_decode(halve_resolution(file.getvalue())), image
            )
        assert (
            compute_mean_error(pixels, expected)
            <= compute_mean_error(np.array(image), expected) / 2
        )


def test_unsupported_files_are_rejected_with_the_cause(
    tmp_path, scorer, write_tiff, slide_paths, source_pixels
):
    small = source_pixels[:600, :600]
    write_tiff(tmp_path / "grey.tif", small[..., 0], aperio=False, photometric="minisblack")
    write_tiff(tmp_path / "deep.tif", small.astype(np.uint16), aperio=False, compression=None)
    write_tiff(tmp_path / "bare.bif", small, aperio=False)
    write_tiff(tmp_path / "label-first.tif", small[:300], aperio=False)
    write_tiff(tmp_path / "label-first.tif", small, aperio=False, append=True)
    for _ in range(2):
        write_tiff(tmp_path / "pages.tif", small, aperio=False, append=True)
    jfif = encode_jpeg(small[:16, :16].copy())[:20]
    ambiguous = RGB_JPEG_OPTIONS | {
        "encode": lambda tile: jfif + encode_aperio_jpeg(tile, False)[2:]
    }
    tiffs.write_aperio(tmp_path / "ambiguous.svs", small, 0.5, **ambiguous)
    stack = {"ome": True, "photometric": "rgb", "metadata": {"axes": "TYXS"}}
    tifffile.imwrite(tmp_path / "stack.ome.tif", np.stack([small] * 3), **stack)
    with tifffile.TiffWriter(tmp_path / "two.ome.tif", ome=True) as tiff:
        for _ in range(2):
            tiff.write(small, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})
    shutil.copy(slide_paths["jpeg-mirax.mrxs"], tmp_path / "alone.mrxs")
    (shutil.copytree(slide_paths["jpeg-dicom"], tmp_path / "no-base") / "1.dcm").unlink()
    for name in ("a.vsi", "a.isyntax"):
        (tmp_path / name).write_bytes(bytes(2000))
    expected = {
        "grey.tif": "greyscale or fluorescence",
        "deep.tif": "16 bits",
        "bare.bif": "Ventana metadata",
        "label-first.tif": "may be a label",
        "pages.tif": "several images",
        "ambiguous.svs": "ambiguous colour space",
        "stack.ome.tif": "3 planes",
        "two.ome.tif": "several scans",
        "alone.mrxs": "alone/Slidedat.ini",
        "no-base": "lacks its full resolution",
        "a.vsi": "Olympus VSI is not supported",
        "a.isyntax": "not a readable slide",
    }
    for name, cause in expected.items():
        result = scorer.score(tmp_path / name)
        assert result.status == "failed" and cause in result.reason, name


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"ImageWidth": 2_000_000}, "1,000,000 a side"),
        ({"TileWidth": 60_000, "TileLength": 60_000}, "4,096 x 4,096"),
        ({"ImageWidth": 900_000, "ImageLength": 900_000}, "the limit is 4,000,000"),
        ({"ImageWidth": 9_000}, "does not fit its size"),
    ],
)
def test_size_limits_are_enforced(tmp_path, write_tiff, source_pixels, tags, cause):
    with tifffile.TiffFile(write_tiff(tmp_path / "a.svs", source_pixels), mode="r+") as tiff:
        for name, value in tags.items():
            tiff.pages.first.tags[name].overwrite(value)
    with pytest.raises(StainlineError, match=cause):
        opening.open_slide(tmp_path / "a.svs")


def test_the_formats_benchmark(tmp_path, run_cli, slide_paths):
    slides = slide_paths["jpeg-rgb.svs"], slide_paths["webp-plain.tif"]
    output = run_cli("bench", "formats", *slides, "--repeats", 1, "-o", tmp_path)
    svs, webp = json.loads((tmp_path / "formats.json").read_text())["rows"]
    assert svs["ratio"] == pytest.approx(svs["tiles_per_s"] / svs["openslide_tiles_per_s"])
    assert (webp["tiles"], webp["ratio"]) == (4, None)
    assert "direct-webp" in output


def make_czi_block(value, x_px, y_px, **options):
    return CziBlock(np.full((40, 40, 3), value, np.uint8), x_px, y_px, **options)


def test_czi_blocks_are_drawn_by_scene_then_mosaic_index(tmp_path):
    blocks = [
        make_czi_block(30, -40, 7, scene=1, mosaic_index=0),
        make_czi_block(20, -70, 7, mosaic_index=2),
        make_czi_block(10, -100, 7, mosaic_index=1),
        make_czi_block(40, 20, 7, scene=1, mosaic_index=1),
    ]
    path = write_czi_blocks(tmp_path / "no-extension", blocks, 0.5)
    with closing(opening.open_slide(path, fill=99)) as slide:
        assert slide.reader.levels_px == [(160, 40)]
        expected = np.repeat([99, 10, 20, 30, 99, 40, 99], [5, 30, 30, 40, 20, 40, 5])
        pixels = slide.reader.read(-5, 39, (170, 2))[..., 0]
        assert np.array_equal(pixels, [expected, np.full(170, 99)])


def test_a_czi_scene_without_a_pyramid_appears_in_coarse_levels(tmp_path, source_pixels):
    blocks = [
        make_czi_block(10, 0, 0),
        make_czi_block(20, 0, 0, downsample=4),
        CziBlock(source_pixels[:160, :160], 200, 0, scene=1),
    ]
    with open_input(write_czi_blocks(tmp_path / "a.czi", blocks, 0.5)) as slide:
        assert slide.reader.downsamples == [1, 4]
        pixels = slide.reader.read(0, 0, (90, 40), 1)
    assert (pixels[:, :40] == 20).all() and (pixels[:, 40:50] == 255).all()
    assert np.array_equal(pixels[:, 50:], source_pixels[:160:4, :160:4])


@pytest.fixture
def czi_decodes(monkeypatch):
    """The file offset of each sub-block that is decoded."""
    offsets, decode = [], czifile.CziSubBlockSegmentData.data

    def record_decode(segment, **options):
        offsets.append(segment.data_offset)
        return decode(segment, **options)

    monkeypatch.setattr(czifile.CziSubBlockSegmentData, "data", record_decode)
    return offsets


def test_threads_decode_each_czi_block_once_and_only_on_demand(
    tmp_path, source_pixels, czi_decodes
):
    origins = [(x, y) for y in range(0, 1000, 100) for x in range(0, 1400, 100)]
    with open_input(
        SLIDE_WRITERS["zstd.czi"](tmp_path / "a.czi", source_pixels, 0.5, side_px=300)
    ) as slide:
        slide.reader.read(0, 0, (100, 100))
        assert len(czi_decodes) == 1
        with ThreadPoolExecutor(8) as pool:
            tiles = list(pool.map(lambda origin: slide.reader.read(*origin, (100, 100)), origins))
    assert len(czi_decodes) == len(set(czi_decodes)) == 24
    for (x, y), tile in zip(origins, tiles, strict=True):
        assert np.array_equal(tile, source_pixels[y : y + 100, x : x + 100])


def test_the_czi_cache_evicts_the_least_recently_used_block(tmp_path, monkeypatch, czi_decodes):
    monkeypatch.setattr(czi, "_CACHE_BYTES", 2 * 40 * 40 * 3)
    blocks = [make_czi_block(index, 40 * index, 0) for index in range(3)]
    with open_input(write_czi_blocks(tmp_path / "a.czi", blocks, 0.5)) as slide:
        for index, decode_count in ((0, 1), (1, 2), (0, 2), (2, 3), (0, 3), (1, 4)):
            assert (slide.reader.read(40 * index, 0, (40, 40)) == index).all()
            assert len(czi_decodes) == decode_count


@pytest.mark.parametrize("jpeg_xr", [False, True])
@pytest.mark.parametrize("offset", [0, 288], ids=["header", "stream"])
def test_a_damaged_czi_block_fails_only_its_own_region(tmp_path, jpeg_xr, offset):
    blocks = [make_czi_block(10, 0, 0), make_czi_block(20, 40, 0)]
    path = write_czi_blocks(tmp_path / "a.czi", blocks, 0.5, jpeg_xr=jpeg_xr)
    data = bytearray(path.read_bytes())
    start = data.index(b"ZISRAWSUBBLOCK") + offset
    data[start : start + 8] = bytes(8)
    path.write_bytes(data)
    with open_input(path) as slide:
        assert slide.reader.read(40, 0, (40, 40)).mean() == pytest.approx(20, abs=2)
        with pytest.raises(DamagedRegionError, match="sub-block at offset 544"):
            slide.reader.read(39, 0, (40, 40))


@pytest.mark.parametrize(
    ("field_offset", "value", "cause"),
    [(2, 4, "not an 8-bit RGB image, but Bgr48"), (14, 1, "several files"), (56, 2, "3 channels")],
)
def test_a_czi_that_is_not_one_rgb_image_is_refused(tmp_path, field_offset, value, cause):
    blocks = [make_czi_block(10, 0, 0), make_czi_block(20, 40, 0)]
    path = write_czi_blocks(tmp_path / "a.czi", blocks, 0.5)
    data = bytearray(path.read_bytes())
    data[data.rindex(b"DV") + field_offset] = value  # In the directory's last entry.
    path.write_bytes(data)
    with pytest.raises(StainlineError, match=cause):
        opening.open_slide(path)


@pytest.mark.parametrize("fraction", [0.5, 0.9999])
def test_a_truncated_czi_is_refused(tmp_path, slide_paths, fraction):
    data = slide_paths["zstd.czi"].read_bytes()
    (tmp_path / "a.czi").write_bytes(data[: int(len(data) * fraction)])
    with pytest.raises(StainlineError, match="cut short"):
        opening.open_slide(tmp_path / "a.czi")
