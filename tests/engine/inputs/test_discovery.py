"""Discovery and naming of inputs."""

import shutil

import numpy as np
import pytest
from PIL import Image

from stainline.engine.inputs.discovery import find_sources


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"x")


def list_sources(*paths):
    return [(source.name, source.kind) for source in find_sources(paths)]


def test_a_directory_of_slides_tile_directories_and_features(tmp_path):
    create_files(
        tmp_path,
        "a.1.SVS",
        "a.thumb.png",
        "notes.txt",
        "._a.svs",
        "deep/b.ndpi",
        "t.2/0.jpg",
        "f.h5",
    )
    assert list_sources(tmp_path) == [
        ("a.1.SVS", "slide"),
        ("b.ndpi", "slide"),
        ("f.h5", "features"),
        ("t.2", "tiles"),
    ]
    assert [source.stem for source in find_sources([tmp_path])] == ["a.1", "b", "f", "t.2"]


def test_an_input_given_twice_counts_once(tmp_path):
    create_files(tmp_path, "a.svs")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert list_sources(tmp_path, tmp_path / "a.svs") == [("a.svs", "slide")]


def test_an_unreadable_path_is_one_invalid_input(tmp_path):
    create_files(tmp_path, "a.svs")
    bad, good = find_sources([tmp_path / ("x" * 300), tmp_path / "a.svs"])
    assert "too long" in bad.error
    assert not good.error


def test_every_tile_directory_becomes_a_source(tmp_path):
    create_files(tmp_path, "a/0.jpg", "a/a.h5", "b/0.jpg", "b/old/0.jpg")
    sources = [(source.name, bool(source.error)) for source in find_sources([tmp_path])]
    assert sources == [("a", False), ("a.h5", False), ("b", True), ("old", False)]


def test_a_mirax_data_directory_belongs_to_its_slide(tmp_path):
    create_files(tmp_path, "m.mrxs", "m/Slidedat.ini", "m/preview.jpg")
    [source] = find_sources([tmp_path])
    assert [file.name for file in source.files] == ["m.mrxs", "Slidedat.ini", "preview.jpg"]


def test_a_dicom_series_is_one_slide(tmp_path, shared_data):
    (tmp_path / "case").mkdir()
    for name in ("1.dcm", "2.dcm"):
        shutil.copy(shared_data / "slides/sm_image.dcm", tmp_path / "case" / name)
    assert list_sources(tmp_path) == list_sources(tmp_path / "case/2.dcm") == [("case", "slide")]
    shutil.copy(next(shared_data.glob("slides/multi_frame*")), tmp_path / "case/3.dcm")
    assert list_sources(tmp_path) == [("1.dcm", "slide"), ("3.dcm", "slide")]


def test_small_plain_tiffs_are_tiles_and_tiled_ones_slides(tmp_path, write_tiff, scene):
    write_tiff(tmp_path / "slides/a.tif", scene[:256, :256])
    (tmp_path / "tiles").mkdir()
    Image.fromarray(scene[:224, :224]).save(tmp_path / "tiles/a.tif")
    assert list_sources(tmp_path) == [("a.tif", "slide"), ("tiles", "tiles")]


def test_tile_images_score_alike_in_any_lossless_form(tmp_path, scorer, scene):
    tile = Image.fromarray(scene[:300, :300])
    forms = {"a.png": tile, "a.TIF": tile, "b.png": tile.convert("RGBA"), "a_(5,9).bmp": tile}
    results = []
    for index, (name, image) in enumerate(forms.items()):
        (tmp_path / str(index)).mkdir()
        image.save(tmp_path / str(index) / name)
        results.append(scorer.score(tmp_path / str(index)))
    assert all(
        r.status == "scored" and r.probabilities == results[0].probabilities for r in results
    )
    assert results[-1].features.layout.origins_px.tolist() == [[5, 9]]


@pytest.mark.parametrize(
    ("pixels", "status", "cause"),
    [
        (np.zeros((64, 64), np.uint16), "failed", "a.png: it is not an 8-bit colour image"),
        (np.zeros((8, 5000, 3), np.uint8), "failed", "at most 4096 px"),
        (np.full((99, 99, 3), 250, np.uint8), "not-assessable", "no tissue"),
        (np.full((64, 64, 3), 250, np.uint8), "failed", "too few for 256 um"),
    ],
)
def test_unusable_tile_images(tmp_path, scorer, pixels, status, cause):
    Image.fromarray(pixels).save(tmp_path / "a.png")
    result = scorer.score(tmp_path)
    assert (result.status, result.calls) == (status, {})
    assert cause in result.reason
