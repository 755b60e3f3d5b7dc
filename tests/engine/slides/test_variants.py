"""Backgrounds, resolutions, focal planes, colour spaces and vendors' variants of the formats."""

import struct
from contextlib import closing
from dataclasses import replace
from functools import partial

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from pydicom import encaps, uid

from stainline.benchmarks.synthetic.formats import containers, tiffs
from stainline.benchmarks.synthetic.formats.dicom import write_dicom
from stainline.benchmarks.synthetic.formats.encoding import encode_jpeg, encode_jpeg2000
from stainline.benchmarks.synthetic.slides import encode_aperio_jpeg
from stainline.engine.bundle.recipe import RECIPES
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.inputs.discovery import find_single_source, find_source_of_file, find_sources
from stainline.engine.preprocessing.preprocessor import TilePreprocessor
from stainline.engine.slides.colour_space import classify_components
from stainline.engine.slides.focal_planes import select_nominal_plane
from stainline.engine.slides.opening import open_slide
from stainline.engine.slides.tiles import open_tiles

Z_STACK_NOTE = "the file is a Z-stack, read at its nominal focal plane (2 of 3)"


def open_input(path):
    source = find_single_source(path)
    source.require_usable()
    return closing(open_slide(source.path, series_files=source.files))


def load_tiles(path, recipe="standard"):
    with (
        closing(ThreadPool(1, backlog=2)) as pool,
        open_tiles(
            find_single_source(path), TilePreprocessor(RECIPES[recipe], 224), pool, mpp=None
        ) as tiles,
    ):
        return np.array([t for t in map(tiles.loader, range(tiles.count)) if t is not None], int)


def assert_pixels_match(slide, expected, origin_px=(0, 0)):
    """Check level 0 through both of the slide's readers, and the first coarse level."""
    size = expected.shape[1::-1]
    regions = [slide.reader.read(*origin_px, size)]
    if stored := slide.stored:
        regions.append(stored.compose_region(*origin_px, size, 1, 255, stored.load_tile))
    for region in regions:
        assert np.abs(region.astype(int) - expected).mean() < 4
    if len(slide.reader.downsamples) > 1:
        factor = round(slide.reader.downsamples[1])
        coarse = slide.reader.read(*origin_px, (size[0] // factor, size[1] // factor), 1)
        assert np.abs(coarse.astype(int) - Image.fromarray(expected).reduce(factor)).mean() < 9


def create_dataset(**attributes):
    dataset = pydicom.Dataset()
    dataset.update(attributes)
    return dataset


@pytest.fixture(scope="module")
def tissue(scene):
    return scene[:512, :512].copy()


@pytest.fixture(scope="module")
def planes(tissue):
    """Three focal planes that differ everywhere. The central one is `tissue`."""
    return [tissue[::-1].copy(), tissue, tissue[:, ::-1].copy()]


def surround_with(colour, scene):
    """Tissue covers 80% of one grid tile and 30% of the other, off the JPEG block boundaries."""
    pixels = np.full((512, 1024, 3), colour, np.uint8)
    pixels[:, 101:667] = scene[:512, :566]
    return pixels


@pytest.mark.parametrize("colour", [(0, 0, 0), (0, 255, 0), (128, 128, 128), (200, 200, 200)])
@pytest.mark.parametrize(
    ("name", "write", "max_error"),
    [
        ("a.tif", partial(tiffs.write_plain_tiff, encode=None, compression="zstd"), 0.5),
        ("a.svs", tiffs.write_aperio, 4),
        ("a.czi", containers.write_czi, 0.5),
    ],
)
def test_a_flat_background_is_glass(tmp_path, scene, colour, name, write, max_error):
    actual = load_tiles(write(tmp_path / name, surround_with(colour, scene), 0.5))
    expected = load_tiles(write(tmp_path / f"white-{name}", surround_with(255, scene), 0.5))
    assert len(actual) == len(expected) == 1
    assert np.abs(actual - expected).mean() < max_error


def test_black_is_detected_inside_the_image_but_ink_and_dim_glass_are_not(
    tmp_path, write_tiff, scene
):
    black, ink, glass = (scene[:1024, :1024].copy() for _ in range(3))
    black[256:400, 256:512], ink[256:512, 256:512] = 0, (25, 20, 35)
    glass[:256], glass[-256:] = 212, 215
    for pixels, expected in ((black, (0, 0, 0)), (ink, None), (glass, None)):
        with open_input(write_tiff(tmp_path / "a.svs", pixels)) as slide:
            assert slide.background == expected


def test_the_authors_recipe_refuses_a_background_only_in_its_tiles(tmp_path, scene):
    path = tiffs.write_aperio(tmp_path / "a.svs", surround_with(0, scene), 0.5)
    with pytest.raises(StainlineError, match=r"flat background of RGB \(0, 0, 0\)"):
        load_tiles(path, "niehues-2023")
    pixels = np.pad(scene[:512, :512], [(0, 0), (0, 256), (0, 0)], constant_values=243)
    path = tiffs.write_aperio(path, np.pad(pixels, [(0, 0), (0, 768), (0, 0)]), 0.5)
    assert len(load_tiles(path, "niehues-2023")) == 1


HALF_MICRON_TAGS = {"resolution": (2e4, 2e4), "resolutionunit": "centimeter"}


@pytest.mark.parametrize(
    ("options", "source"),
    [
        (HALF_MICRON_TAGS | {"description": "Aperio x\n|MPP = 0.25"}, "TIFF resolution tags"),
        (HALF_MICRON_TAGS | {"description": "|MPP = 0.25"}, "description's MPP"),
        ({"description": "Aperio x\n1024x1024 (256x256) JPEG|MPP = 0.25"}, "its image size"),
        (
            HALF_MICRON_TAGS
            | {"ome": True, "metadata": {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}},
            "OME PhysicalSize",
        ),
    ],
)
def test_conflicting_resolutions_need_the_slide_table(tmp_path, scorer, tissue, options, source):
    tifffile.imwrite(tmp_path / "a.tif", tissue, tile=(256, 256), **{"metadata": None} | options)
    result = scorer.score(tmp_path / "a.tif")
    assert result.status == "failed" and source in result.reason
    assert "0.25 x 0.25 um/px" in result.reason and "0.5 x 0.5 um/px" in result.reason
    assert scorer.score(replace(find_single_source(tmp_path / "a.tif"), mpp=0.5)).tiles == 1


def test_a_cropped_image_keeps_its_resolution(tmp_path, tissue):
    description = "Aperio x\n1024x700 (256x256) JPEG|MPP = 0.5"
    tifffile.imwrite(tmp_path / "a.tif", tissue, description=description, metadata=None)
    assert len(load_tiles(tmp_path / "a.tif")) == 1


def test_dicom_and_scn_resolutions_are_checked_against_their_extents(tmp_path, tissue):
    dataset = pydicom.dcmread(path := write_dicom(tmp_path / "a", tissue, 0.5) / "1.dcm")
    dataset.ImagedVolumeWidth = dataset.ImagedVolumeHeight = 0.128
    dataset.save_as(path)
    with pytest.raises(StainlineError, match=r"0.25 x 0.25 um/px from ImagedVolumeWidth"):
        load_tiles(path)
    with tifffile.TiffFile(
        path := tiffs.write_leica(tmp_path / "a.scn", tissue, 0.5), mode="r+"
    ) as tiff:
        tiff.pages[1].tags["XResolution"].overwrite((40_000, 1))
    with pytest.raises(StainlineError, match=r"0.5 x 0.5 um/px from the size of the SCN view"):
        load_tiles(path)


@pytest.mark.parametrize(
    "unit", ["µm", "μm", "Âµm", "Î¼m", "?m", "\ufffdm", "&amp;#181;m", "Microns", "micrometer"]
)
def test_spellings_of_the_micron(tmp_path, tissue, unit):
    metadata = {f"PhysicalSize{k}{s}": v for k in "XY" for s, v in (("", 0.25), ("Unit", "UNIT"))}
    tifffile.imwrite(tmp_path / "a.ome.tif", tissue[:64, :64], tile=(64, 64), metadata=metadata)
    xml = tifffile.tiffcomment(tmp_path / "a.ome.tif")
    tifffile.tiffcomment(tmp_path / "a.ome.tif", xml.replace("UNIT", unit).encode())
    with open_input(tmp_path / "a.ome.tif") as slide:
        assert slide.mpp == (0.25, 0.25)


@pytest.mark.parametrize(
    ("side_px", "options", "expected"),
    [
        (1024, HALF_MICRON_TAGS, ["slide"] * 2),
        (
            1024,
            {"ome": True, "metadata": {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}},
            ["slide"] * 2,
        ),
        (512, HALF_MICRON_TAGS, ["tiles"]),
        (1024, {}, ["tiles"]),
    ],
)
def test_untiled_tiffs_larger_than_a_tile_are_slides(tmp_path, scene, side_px, options, expected):
    for name in ("a.tif", "b.tif"):
        tifffile.imwrite(tmp_path / name, scene[:side_px, :side_px], **options)
    assert [source.kind for source in find_sources([tmp_path])] == expected


@pytest.mark.parametrize(
    ("stems", "dpi", "cause"),
    [
        (["patient-001", "patient-002"], 72, "named after 2 slides or patients"),
        (["blk-A-TCGA-AA-0001-01Z", "blk-B-TCGA-AA-0002-01Z"], 72, "'tcga-aa-0001' and"),
        (["x_(0,0)", "x_(0,512)", "y_(0,0)"], 72, "'x' and 'y'"),
        (["0", "1"], 25_400, "spans 512 um"),
        (["case7_tile1_(0,0)", "case7_tile2_(0,512)"], 50_800, None),
    ],
)
def test_images_of_several_slides_are_not_pooled(tmp_path, scorer, tissue, stems, dpi, cause):
    for stem in stems:
        Image.fromarray(tissue).save(tmp_path / f"{stem}.jpg", dpi=(dpi, dpi))
    result = scorer.score(tmp_path)
    assert result.status == ("failed" if cause else "scored")
    assert not cause or cause in result.reason


@pytest.mark.parametrize(
    ("offsets", "expected"), [([-1, 0, 1, 2, 3], 0), ([0, 1, 2], 1), ([-2, 0], 0), ([5, 6], 5)]
)
def test_the_nominal_plane(offsets, expected):
    assert select_nominal_plane(offsets) == expected


def write_svs_stack(path, planes):
    with tifffile.TiffWriter(path) as tiff:
        for z_offset, plane in zip((-1.5, 0, 1.5), planes, strict=True):
            for level in (plane, np.array(Image.fromarray(plane).reduce(4))):
                description = f"Aperio x\n|MPP = 0.5|OffsetZ = {z_offset}"
                tiff.write(level, tile=(64, 64), description=description, metadata=None)
    return path


def write_volume_svs(path, planes):
    options = {"description": "Aperio x\n|MPP = 0.5", "metadata": None, "photometric": "rgb"}
    tifffile.imwrite(path, np.stack(planes), volumetric=True, tile=(1, 256, 256), **options)
    return path


def write_ome_stack(path, planes):
    stack, options = np.stack(planes), {"tile": (64, 64), "photometric": "rgb"}
    with tifffile.TiffWriter(path, ome=True) as tiff:
        metadata = {"axes": "ZYXS", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
        tiff.write(stack, subifds=1, metadata=metadata, **options)
        coarse = np.stack([Image.fromarray(plane).reduce(4) for plane in planes])
        tiff.write(coarse, subfiletype=1, **options)
    return path


def write_czi_stack(path, planes):
    blocks = [containers.CziBlock(plane, 0, 0, focal_plane=z) for z, plane in enumerate(planes)]
    return containers.write_czi_blocks(path, blocks, 0.5)


def write_ndpi_stack(path, planes, offsets=(-900, 0, 900), **options):
    stack = dict(zip(offsets, planes, strict=True))
    return containers.write_ndpi_planes(path, stack, 0.5, 256, **options)


def write_scn(path, planes, macro_px=128):
    """The Versa's layout: the macro image is offset and smaller than the collection."""

    def format_image(offset_nm, size_nm, dimensions):
        return (
            f'<image><device model="Versa"/><pixels>{dimensions}</pixels><view sizeX="{size_nm}" '
            f'sizeY="{size_nm}" offsetX="{offset_nm}" offsetY="{offset_nm}"/><scanSettings>'
            "<objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>"
            "<illuminationSource>brightfield</illuminationSource></illuminationSettings>"
            "</scanSettings></image>"
        )

    pages = [planes[0][:macro_px, :macro_px]]
    pages += [np.array(Image.fromarray(plane).reduce(f)) for plane in planes for f in (1, 4)]
    macro, *levels = (
        f'<dimension sizeX="{len(page)}" sizeY="{len(page)}" z="{max(i - 1, 0) // 2}" ifd="{i}"/>'
        for i, page in enumerate(pages)
    )
    images = format_image(9_000, 500_000, macro) + format_image(256_000, 256_000, "".join(levels))
    xml = (
        '<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01"><collection sizeX="600000" '
        f'sizeY="600000">{images}<supplementalImage type="label" ifd="{len(pages)}"/>'
        "</collection></scn>"
    )
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for page in (*pages, planes[0]):
            tiff.write(page, tile=(64, 64), description=xml, metadata=None)
    return path


def write_dicom_stack(path, planes, layout, z_offsets_um=(-1, 0, 1)):
    """Write level 0 alone. A sparse one lists its frames in reverse, in three fragments each."""
    path.mkdir()
    frames = []
    for index, plane in enumerate(planes):
        source = write_dicom(path.with_name(f"plane-{index}"), plane, 0.5)
        dataset = pydicom.dcmread(source / "1.dcm")
        frames += encaps.generate_frames(dataset.PixelData)
        dataset.SeriesInstanceUID = "1.2.3"
        origin = create_dataset(ZOffsetInSlideCoordinateSystem=z_offsets_um[index])
        dataset.TotalPixelMatrixOriginSequence = [origin]
        if layout == "instances":
            dataset.save_as(path / f"{index}.dcm")
    if layout == "full":
        dataset.TotalPixelMatrixFocalPlanes = len(planes)
    elif layout != "instances":
        dataset.DimensionOrganizationType, frames = "TILED_SPARSE", frames[::-1]
        positions = [
            create_dataset(
                ColumnPositionInTotalImagePixelMatrix=x + 1,
                RowPositionInTotalImagePixelMatrix=y + 1,
                ZOffsetInSlideCoordinateSystem=z + (x + y) / 64 * (layout == "tilted"),
            )
            for z in z_offsets_um
            for y in (0, 256)
            for x in (0, 256)
        ]
        groups = [create_dataset(PlanePositionSlideSequence=[p]) for p in positions[::-1]]
        dataset.PerFrameFunctionalGroupsSequence = groups
    if layout != "instances":
        dataset.NumberOfFrames = len(frames)
        dataset.PixelData = encaps.encapsulate(frames, 1 if layout == "full" else 3, has_bot=False)
        dataset.save_as(path / "0.dcm")
    return path


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.svs", write_svs_stack),
        ("volume.svs", write_volume_svs),
        ("a.ome.tif", write_ome_stack),
        ("a.czi", write_czi_stack),
        ("a.scn", write_scn),
        ("a.ndpi", write_ndpi_stack),
        ("offset.ndpi", partial(write_ndpi_stack, offsets=(-800, 100, 1000))),
        ("jpeg-xr.ndpi", partial(write_ndpi_stack, jpeg_xr=True)),
        *(
            (layout, partial(write_dicom_stack, layout=layout))
            for layout in ("instances", "full", "sparse", "tilted")
        ),
    ],
)
def test_a_z_stack_is_read_at_its_nominal_plane(tmp_path, scorer, planes, name, write):
    path = write(tmp_path / name, planes)
    with open_input(path) as slide:
        assert_pixels_match(slide, planes[1], slide.bounds_px)
    result = scorer.score(path)
    assert result.tiles == 1 and Z_STACK_NOTE in result.reason


@pytest.mark.parametrize(
    ("name", "write"), [("a.svs", write_svs_stack), ("a.ndpi", write_ndpi_stack)]
)
def test_a_z_stack_truncated_after_its_first_plane_is_refused(tmp_path, planes, name, write):
    with tifffile.TiffFile(path := write(tmp_path / name, planes)) as tiff:
        end = tiff.pages[2].offset
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(StainlineError, match="cut short"):
        open_slide(path)


def test_a_dicom_stack_that_lacks_its_nominal_instance_is_refused(tmp_path, planes):
    path = write_dicom_stack(tmp_path / "a", planes, "instances")
    for index in range(3):
        dataset = pydicom.dcmread(tmp_path / f"plane-{index}/2.dcm")
        dataset.SeriesInstanceUID = "1.2.3"
        origin = create_dataset(ZOffsetInSlideCoordinateSystem=index - 1)
        dataset.TotalPixelMatrixOriginSequence = [origin]
        dataset.save_as(path / f"coarse-{index}.dcm")
    (path / "1.dcm").unlink()
    with pytest.raises(StainlineError, match="3 focal planes, but only 2"):
        open_input(path)


@pytest.mark.parametrize("layout", ["instances", "sparse"])
def test_dicom_frames_at_one_position_and_plane_are_refused(tmp_path, planes, layout):
    with pytest.raises(StainlineError, match="several frames at one position"):
        open_input(write_dicom_stack(tmp_path / "a", planes, layout, z_offsets_um=(0, 0, 0)))


def convert_to_ycbcr(tile):
    return np.array(Image.fromarray(tile).convert("YCbCr"))


def encode_untransformed_jpeg2000(tile):
    return bytes(imagecodecs.jpeg2k_encode(tile, 44, codecformat="j2k", mct=False))


encode_ycbcr_jpeg2000 = partial(encode_jpeg2000, ycbcr=True)


@pytest.mark.parametrize(
    ("encode", "syntax", "photometric", "note"),
    [
        (encode_ycbcr_jpeg2000, uid.JPEG2000, "YBR_ICT", "are read as YCbCr"),
        (encode_ycbcr_jpeg2000, uid.JPEG2000, "YBR_FULL", ""),
        (encode_ycbcr_jpeg2000, uid.JPEG2000, "RGB", "but read as YCbCr"),
        (encode_untransformed_jpeg2000, uid.JPEG2000, "YBR_ICT", "but read as RGB"),
        (encode_untransformed_jpeg2000, uid.JPEG2000, "RGB", ""),
        (
            lambda t: encode_aperio_jpeg(t, False, 90),
            uid.JPEGBaseline8Bit,
            "YBR_FULL_422",
            "but read as RGB",
        ),
        (
            lambda t: b"\xff\xd8" + encode_jpeg(t, "444")[20:],
            uid.JPEGBaseline8Bit,
            "RGB",
            "but read as YCbCr",
        ),
        (np.ndarray.tobytes, uid.ExplicitVRLittleEndian, "YBR_FULL", "but read as RGB"),
        (lambda t: convert_to_ycbcr(t).tobytes(), uid.ExplicitVRLittleEndian, "YBR_FULL", ""),
    ],
)
def test_dicom_colour_spaces(tmp_path, tissue, encode, syntax, photometric, note):
    options = {"encode": encode, "transfer_syntax": syntax, "photometric": photometric}
    with open_input(write_dicom(tmp_path / "a", tissue, 0.5, **options)) as slide:
        assert_pixels_match(slide, tissue)
        assert note in slide.stored.codec.note and bool(note) == bool(slide.stored.codec.note)


def test_ycbcr_jpeg2000_under_aperios_rgb_compression(tmp_path, tissue):
    options = {"encode": encode_ycbcr_jpeg2000, "compression": 33005}
    with open_input(tiffs.write_aperio(tmp_path / "a.svs", tissue, 0.5, **options)) as slide:
        assert_pixels_match(slide, tissue)


def test_no_real_tile_is_assigned_the_wrong_colour_space(shared_data):
    tiles = [np.array(Image.open(p).convert("RGB")) for p in shared_data.glob("tiles/**/*.jpg")]
    rgb_votes = [classify_components(tile) for tile in tiles]
    ycbcr_votes = [classify_components(convert_to_ycbcr(tile)) for tile in tiles]
    assert True not in rgb_votes and False not in ycbcr_votes
    assert min(rgb_votes.count(False), ycbcr_votes.count(True)) > 0.9 * len(tiles) > 0


def test_flat_grey_is_no_evidence_of_a_colour_space():
    assert classify_components(np.full((64, 64, 3), 128, np.uint8)) is None


def test_versa_scn(tmp_path, tissue):
    with open_input(write_scn(tmp_path / "a.scn", [tissue])) as slide:
        assert (slide.bounds_px, slide.mpp, slide.scanner_model) == (
            (512, 512),
            (0.5, 0.5),
            "Versa",
        )
        assert_pixels_match(slide, tissue, (512, 512))
    with pytest.raises(StainlineError, match=r"scans at 0.5 and 0.977 um/px"):
        open_input(write_scn(tmp_path / "b.scn", [tissue], macro_px=512))


def test_objects_beside_a_dicom_slide_are_ignored(tmp_path, tissue):
    directory = write_dicom(tmp_path / "a", tissue, 0.5)
    for path in sorted(directory.iterdir()):
        dataset = pydicom.dcmread(path)
        dataset.StudyInstanceUID = "1.2.3"
        if "LABEL" in dataset.ImageType:
            dataset.SeriesInstanceUID = uid.generate_uid()
        dataset.save_as(path)
    for modality, sop_class in (
        ("SR", uid.ComprehensiveSRStorage),
        ("SEG", uid.SegmentationStorage),
    ):
        dataset.Modality, dataset.SOPClassUID = modality, sop_class
        dataset.SeriesInstanceUID = uid.generate_uid()
        dataset.save_as(directory / f"{modality}.dcm")
    [source] = find_sources([tmp_path])
    assert (source.name, [file.name for file in source.files]) == ("a", ["1.dcm", "2.dcm"])
    assert find_source_of_file(directory / "SR.dcm") is None
    with pytest.raises(StainlineError, match="no whole-slide image"):
        open_input(directory / "SR.dcm")


def test_an_unsupported_transfer_syntax_is_named(tmp_path, tissue):
    with pytest.raises(
        StainlineError, match="'JPEG-LS Lossless Image Compression' is not supported"
    ):
        open_input(write_dicom(tmp_path / "a", tissue, 0.5, transfer_syntax=uid.JPEGLSLossless))


def test_a_displaced_czi_directory_entry_is_refused(tmp_path, tissue):
    path = containers.write_czi(tmp_path / "a.czi", tissue, 0.5, side_px=300)
    data = bytearray(path.read_bytes())
    struct.pack_into(
        "<i", data, data.index(b"X\0\0\0", data.index(b"ZISRAWDIRECTORY")) + 4, -90_064
    )
    path.write_bytes(data)
    with pytest.raises(StainlineError, match="offset 544 and its directory entry differ"):
        open_slide(path)
