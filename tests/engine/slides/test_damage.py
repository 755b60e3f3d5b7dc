"""Damaged, sparse and corrupted slides: each loses only the damaged area, or gets no call."""

import os
import re
import shutil
from contextlib import closing
from itertools import cycle

import numpy as np
import pytest
import tifffile

from stainline.benchmarks.synthetic.formats import tiffs
from stainline.benchmarks.synthetic.formats.catalogue import SLIDE_WRITERS
from stainline.benchmarks.synthetic.slides import write_slide
from stainline.engine.common.errors import DamagedRegionError
from stainline.engine.inputs.discovery import find_single_source
from stainline.engine.slides import opening
from stainline.engine.slides.damage import MAX_DAMAGED_FRACTION
from stainline.engine.slides.formats import leica
from stainline.engine.slides.stored_tiles import UnsupportedLayoutError

SIDE_PX, STORED_TILE_PX = 432, 64
"""The sizes of the randomly corrupted slides, which have 2 x 2 grid tiles."""


def corrupt_tiles(path, indices, level=0):
    """Zero the middle of these stored tiles."""
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        page = tiff.pages[level]
        for index in indices:
            file.seek(page.dataoffsets[index] + page.databytecounts[index] // 2)
            file.write(bytes(page.databytecounts[index] // 3))
    return path


def zero_tag_entries(path, indices, *tags, level=0):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for tag in (tiff.pages[level].tags[name] for name in tags):
            tag.overwrite([0 if i in indices else value for i, value in enumerate(tag.value)])
    return path


@pytest.mark.parametrize("name", ["jpeg-ycbcr.svs", "j2k-33005.svs", "deflate-plain.tif"])
def test_a_damaged_tile_excludes_only_its_area(tmp_path, scorer, scene, name):
    path = SLIDE_WRITERS[name](tmp_path / name, scene, 0.5)
    intact, result = scorer.score(path), scorer.score(corrupt_tiles(path, [0]))
    side = 256 if name.endswith("tif") else 240
    assert (result.status, result.tiles) == ("scored", 9)
    assert result.damaged_mm2 == pytest.approx((side * 0.5e-3) ** 2)
    assert f"({side**2 / 1536**2:.1%}) is damaged" in result.reason
    assert np.array_equal(result.features.values[1:], intact.features.values[1:])
    result = scorer.score(corrupt_tiles(path, [1, 2]))
    assert (result.status, result.calls) == ("failed", {})
    assert "the limit is 5%" in result.reason


def test_openslide_continues_after_a_damaged_tile(tmp_path, scorer, scene, monkeypatch):
    def reject_layout(*_):
        raise UnsupportedLayoutError("forced by the test")

    monkeypatch.setattr(leica, "_open_level", reject_layout)
    path = tiffs.write_leica(tmp_path / "a.scn", np.tile(scene, (2, 2, 1))[:2560, :2560], 0.5)
    result = scorer.score(corrupt_tiles(path, [2], level=1))
    assert (result.typed_provenance.decoder, result.tiles) == ("openslide", 24)
    assert result.damaged_mm2 == pytest.approx(0.256**2)
    assert "of the tissue is damaged" in scorer.score(corrupt_tiles(path, range(9), level=1)).reason


def test_a_feature_file_records_the_damage(tmp_path, run_cli, scorer, bundle, scene):
    path = corrupt_tiles(tiffs.write_aperio(tmp_path / "a.svs", scene, 0.5), [0])
    run_cli("extract", bundle, path, "-o", tmp_path)
    result = scorer.score(tmp_path / "a.h5")
    assert result.damaged_mm2 > 0 and "is damaged" in result.reason


def test_holes_are_glass_but_missing_lengths_are_damage(tmp_path, scorer, scene):
    path = tiffs.write_philips(tmp_path / "a.tiff", scene[:1536, :1536], 0.5)
    with_hole = zero_tag_entries(
        shutil.copy(path, tmp_path / "b.tiff"), {4}, "TileOffsets", "TileByteCounts"
    )
    result = scorer.score(with_hole)
    assert (result.status, result.tiles, result.damaged_mm2) == ("scored", 8, 0)
    assert "0.066 mm2 inside the tissue was not scanned" in result.reason
    assert (
        "its length is missing"
        in scorer.score(zero_tag_entries(path, {4}, "TileByteCounts")).reason
    )


@pytest.mark.parametrize("fault", ["blank", "half blank", "damaged", "empty"])
def test_a_bad_coarse_level_hides_no_tissue(tmp_path, write_tiff, scorer, scene, fault):
    coarse = scene[::4, ::4].copy()
    coarse[:, {"blank": 0, "half blank": 128}.get(fault, 400) :] = 243
    path = write_tiff(tmp_path / "a.svs", scene)
    write_tiff(path, coarse, append=True)
    if fault == "damaged":
        corrupt_tiles(path, [1], level=1)
    if fault == "empty":
        zero_tag_entries(path, {0}, "TileOffsets", "TileByteCounts", level=1)
    result = scorer.score(path)
    assert (result.tiles, result.damaged_mm2) == (9, 0)


def test_a_damaged_coarse_tile_is_not_read_as_glass(tmp_path, scene):
    path = write_slide(tmp_path / "a.svs", scene, mpp=0.5, grid_size=(2, 2))
    with closing(opening.open_slide(corrupt_tiles(path, [0], level=1))) as slide:
        assert slide.reader.name == "direct"
        assert slide.reader.read(960, 960, (99, 99), 1).std() > 10
        with pytest.raises(DamagedRegionError):
            slide.reader.read(0, 0, (99, 99), 1)
    with closing(opening.open_slide(path, follow_authors_code=True)) as slide:
        assert slide.reader.name == "openslide"


def test_unscanned_tissue_is_noted_and_glass_is_skipped(tmp_path, scorer, scene):
    path = tiffs.write_aperio(tmp_path / "a.svs", scene[:1536, :1536], 0.5, side_px=256)
    result = scorer.score(zero_tag_entries(path, range(24, 36), "TileOffsets", "TileByteCounts"))
    assert result.tiles == 6 and "0.2 mm2 inside the tissue was not scanned" in result.reason
    pixels = np.pad(scene[:512, :512], [(0, 1536), (0, 1536), (0, 0)], constant_values=243)
    for name in ("zstd.czi", "jpeg-mirax.mrxs"):
        counts = set()
        scorer.score(
            SLIDE_WRITERS[name](tmp_path / name, pixels, 0.5),
            progress=lambda _, n, seen=counts: seen.add(n),
        )
        assert counts == {1}


def test_a_file_modified_during_scoring_gets_no_call(tmp_path, scorer, scene):
    path = write_slide(tmp_path / "a.svs", scene, mpp=0.5, grid_size=(1, 1))
    result = scorer.score(path, progress=lambda *_: os.utime(path, (0, 0)))
    assert result.status == "failed" and "changed while being read" in result.reason


def corrupt_bytes(data, rng):
    """Truncate, zero, randomise or flip bytes; half of the time near an end, in the headers."""
    near_end = int(rng.integers(-1500, 1500)) % len(data)
    offset = near_end if rng.random() < 0.5 else int(rng.integers(len(data)))
    length = min(int(2 ** rng.uniform(0, np.log2(len(data)))), len(data) - offset)
    match rng.integers(5):
        case 0:
            return data[:offset]
        case 1:
            return data[:offset] + bytes(len(data) - offset)
        case 2:
            return data[:offset] + bytes(length) + data[offset + length :]
        case 3:
            return data[:offset] + rng.bytes(length) + data[offset + length :]
    return data[:offset] + bytes([data[offset] ^ 1 << rng.integers(8)]) + data[offset + 1 :]


def read_pixels(path):
    source = find_single_source(path)
    with closing(opening.open_slide(source.path, series_files=source.files)) as slide:
        if stored := slide.stored:
            region = stored.compose_region(0, 0, (SIDE_PX, SIDE_PX), 1, 255, stored.load_tile)
        else:
            region = slide.reader.read(0, 0, (SIDE_PX, SIDE_PX))
    return region.astype(np.int16)


def compute_changed_fraction(actual, intact):
    """Return the fraction of 16 px blocks that have changed visibly."""
    blocks = np.abs(actual - intact).reshape(SIDE_PX // 16, 16, SIDE_PX // 16, 3 * 16)
    return (blocks.mean(axis=(1, 3)) > 8).mean()


@pytest.mark.filterwarnings("ignore:::pydicom")
def test_a_thousand_corrupted_slides(tmp_path, run_cli, read_rows, bundle, scene):
    """One batch, through the worker. As on a real slide, no stored tile is 5% of the area.

    Uncompressed DICOM is excluded, because corruption of its pixels cannot be detected.
    """
    source, rng = scene[::2, ::2][:SIDE_PX, :SIDE_PX].copy(), np.random.default_rng(0)
    names, intact, paths = [name for name in SLIDE_WRITERS if name != "raw-dicom"], {}, {}
    for name in names:
        (tmp_path / name).mkdir()
        intact[name] = read_pixels(
            SLIDE_WRITERS[name](tmp_path / name / name, source, 1.185, side_px=STORED_TILE_PX)
        )
    for index, name in zip(range(1000), cycle(names)):
        directory = tmp_path / "in" / str(index)
        shutil.copytree(tmp_path / name, directory, copy_function=os.link)
        for entry in list(directory.rglob("*"))[::-1]:
            if entry.parent == directory or entry.suffix == ".dcm":
                entry.rename(entry.with_name(f"{index}-{entry.name}"))
        files = [file for file in sorted(directory.rglob("*")) if file.is_file()]
        target = files[rng.integers(len(files))]
        data = corrupt_bytes(target.read_bytes(), rng)
        target.unlink()
        target.write_bytes(data)
        # If a DICOM series no longer looks like one, its rows are named after its files.
        paths |= {entry.name: (entry, name) for entry in directory.rglob(f"{index}-*")}
    options = ["--no-qc", "--tumour-confirmed", "--patience", 10, "-o", tmp_path / "out"]
    run_cli("score", bundle, tmp_path / "in", *options, exit_code=3)
    table = read_rows(tmp_path / "out/slides.csv")
    called = [paths[slide] for slide, row in table.items() if row["isMSIH_call"]]
    assert len(table) >= 1000 and 300 < len(called) < 700
    assert {name for _, name in called} == {*names}
    for path, name in called:
        changed = compute_changed_fraction(read_pixels(path), intact[name])
        if changed > MAX_DAMAGED_FRACTION:
            # The stored tile in which a corrupted range starts can decode without an error.
            reported = re.search(r"([\d.]+)%\) is damaged", table[path.name]["reason"])
            assert reported, path.name
            assert float(reported[1]) / 100 <= MAX_DAMAGED_FRACTION, path.name
            assert changed - float(reported[1]) / 100 <= (STORED_TILE_PX / SIDE_PX) ** 2, path.name
