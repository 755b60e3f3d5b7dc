"""Other tools' feature files, and a resolution for each slide."""

import h5py
import numpy as np
import pytest

from stainline import StainlineError
from stainline.engine.bundle.feature_space import NIEHUES_SPACE
from stainline.engine.features.feature_file import read_features

COORDS = np.array([[0, 448], [224, 448], [672, 0]])
MARUGOTO = "marugoto-extract-v0.3.0_xiyuewang-retcll-931956f3"


def write_h5(
    path, attrs, *, name="feats", values=None, dataset_attrs=(), coords_attrs=(), **datasets
):
    with h5py.File(path, "w") as file:
        values = np.ones((3, 2048), "f4") if values is None else values
        file.update({name: values, "coords": COORDS} | datasets)
        file.attrs.update(attrs)
        file[name].attrs.update(dataset_attrs)
        file["coords"].attrs.update(coords_attrs)
    return path


@pytest.mark.parametrize(
    ("attrs", "um_per_unit"),
    [
        ({"extractor": MARUGOTO}, None),
        ({"extractor": "STAMP-extract-1.0_ctranspath"}, 256 / 224),
        ({}, 256 / 224),
        ({"extractor": "uni", "stamp_version": "2.0", "unit": "um", "tile_size": 256}, 1),
        ({"extractor": "uni", "stamp_version": "2.5", "unit": "um", "feat_type": "tile"}, 1),
    ],
)
def test_coordinates_keep_their_unit(tmp_path, attrs, um_per_unit):
    layout = read_features(write_h5(tmp_path / "a.h5", attrs)).layout
    if um_per_unit:
        assert layout.origins_px is None and np.allclose(layout.origins_um, COORDS * um_per_unit)
    else:
        assert layout.origins_um is None and np.array_equal(layout.origins_px, COORDS)


def test_stamp_tile_size_must_match_the_heads(tmp_path):
    default, small, unstated = (
        read_features(write_h5(tmp_path / "a.h5", {"extractor": "uni", "unit": "um"} | size)).space
        for size in ({"tile_size_um": 256}, {"tile_size_um": 64}, {})
    )
    unstated.require_compatible(default, needed_by="the heads")
    with pytest.raises(StainlineError, match="64 um tiles"):
        default.require_compatible(small, needed_by="the heads")


def test_stamp_tile_pixels_must_match_the_heads(tmp_path):
    attrs = {"extractor": "uni", "unit": "um", "tile_size_um": 256}
    default, fine, unstated = (
        read_features(write_h5(tmp_path / "a.h5", attrs | size)).space
        for size in ({"tile_size_px": 224}, {"tile_size_px": 512}, {})
    )
    assert default.digest == unstated.digest
    unstated.require_compatible(default, needed_by="the heads")
    with pytest.raises(StainlineError, match="at 512 px"):
        default.require_compatible(fine, needed_by="the heads")


def test_coords_suit_the_readers_of_stamp_and_marugoto(tmp_path, run_cli_in_process, bundle, slide):
    for unit, units_per_px in (("um", 0.499), ("px", 1)):
        run_cli_in_process("extract", bundle, slide, "--coords", unit, "-o", tmp_path)
        with h5py.File(tmp_path / "one.h5") as file:
            coords, origins_px, attrs = file["coords"][:], file["coords_px"][:], dict(file.attrs)
        assert np.abs(coords - origins_px * units_per_px).max() <= 0.5
        # marugoto indexes an array with these cells. STAMP takes microns from `tile_size_um`.
        cells = coords // min(np.diff(np.unique(axis)).min() for axis in coords.T)
        heatmap = np.zeros(cells.max(axis=0) + 1)
        heatmap[*cells.T] = 1
        assert heatmap.sum() == len(coords) == 6
        assert attrs.get("tile_size_um") == (256 if unit == "um" else None)
        assert read_features(tmp_path / "one.h5").layout.tile_um == 256


def test_augmented_rows_and_their_coordinates_are_dropped(tmp_path):
    features = read_features(
        write_h5(tmp_path / "a.h5", {"extractor": MARUGOTO}, augmented=[0, 1, 0])
    )
    assert features.space == NIEHUES_SPACE
    assert (len(features.values), features.layout.origins_px.tolist()) == (2, [[0, 448], [672, 0]])


def test_tridents_encoder_and_scale_are_part_of_its_identity(tmp_path):
    def read_trident_file(dataset_attrs, magnification=20):
        coords_attrs = {"patch_size": 224, "target_magnification": magnification}
        return read_features(
            write_h5(
                tmp_path / "a.h5",
                {},
                name="features",
                dataset_attrs=dataset_attrs,
                coords_attrs=coords_attrs,
            )
        )

    uni = read_trident_file({"encoder": "uni_v1"})
    assert np.array_equal(uni.layout.origins_px, COORDS)
    assert (
        read_trident_file({"savetodir": "job/20x_224px_0px_overlap/features_uni_v1"}).space
        == uni.space
    )
    for other in (
        read_trident_file({"encoder": "retccl"}),
        read_trident_file({"encoder": "uni_v1"}, magnification=10),
        read_trident_file({}),
    ):
        assert other.space != NIEHUES_SPACE
        with pytest.raises(StainlineError, match="another encoder"):
            uni.space.require_compatible(other.space, needed_by="the heads")


@pytest.mark.parametrize(
    ("attrs", "options", "cause"),
    [
        ({"feat_type": "slide"}, {}, "not one row for each tile"),
        ({}, {"name": "features", "values": np.ones(768, "f4")}, "not one row for each tile"),
        ({}, {"values": np.ones((3, 8), int)}, "int64"),
        ({}, {"name": "imgs"}, "only coordinates"),
        ({"unit": "inch"}, {}, "unknown unit"),
    ],
)
def test_other_files_are_refused_with_the_cause(tmp_path, attrs, options, cause):
    with pytest.raises(StainlineError, match=cause):
        read_features(write_h5(tmp_path / "a.h5", attrs, **options))


def test_a_huge_dataset_is_rejected_before_reading(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("feats", (10**9, 2048), "f2", chunks=True)
    with pytest.raises(StainlineError, match="the limit is"):
        read_features(tmp_path / "a.h5")


def test_real_stamp_and_clam_files(scorer, shared_data):
    [stamp], [clam] = shared_data.glob("features/TCGA-A6*"), shared_data.glob("features/TCGA-2V*")
    origins = read_features(stamp).layout.origins_um
    assert len(origins) == 774 and np.diff(np.unique(origins[:, 0])).min() == 256
    assert "the features come from STAMP-extract" in scorer.score(stamp).reason
    assert "only coordinates" in scorer.score(clam).reason


def test_the_slide_table_gives_each_slide_its_resolution(
    tmp_path, run_batch, read_rows, bundle, write_tiff, scene
):
    for name, mpp in {"none": None, "wrong": 0.25, "own": 0.5, "typo": 0.5, "twice": 0.5}.items():
        write_tiff(tmp_path / "in" / f"{name}.svs", scene[:1024, :1024], mpp=mpp)
    table = tmp_path / "table.csv"

    def score_slides(mpp):
        cells = f"a;none;{mpp}\nb;WRONG.svs;0.5\nc;own;NA\nd;typo;40x\ne;twice;0.5\ne;twice;0.25"
        table.write_text("PATIENT;FILENAME;mpp\n" + cells)
        options = ["--no-qc", "--slide-table", table, "-o", tmp_path]
        run_batch("score", bundle, tmp_path / "in", *options, exit_code=3)
        return read_rows(tmp_path / "slides.csv")

    rows = score_slides("0,5")
    assert [rows[f"{name}.svs"]["tiles"] for name in ("none", "wrong", "own")] == ["4"] * 3
    assert "the slide table's MPP 0.5 overrules the file's 0.25" in rows["wrong.svs"]["reason"]
    assert "40x, is not 0.08 to 10" in rows["typo.svs"]["reason"]
    assert "two MPPs" in rows["twice.svs"]["reason"]
    assert score_slides("0,25")["none.svs"]["tiles"] == "1", "a rerun must use the new MPP"
