"""An error never becomes a call, never stops a batch, and never destroys a file."""

import json
import os
import shutil

import h5py
import numpy as np
import pytest
import tifffile

from stainline import StainlineError
from stainline.engine.bundle.loader import Bundle

MSI = "isMSIH_MSIH"


def test_every_input_gets_a_row_and_only_good_ones_a_call(
    tmp_path, run_score, read_rows, bundle, slide, scene, write_tiff
):
    directory = tmp_path / "in"
    write_tiff(directory / "no-mpp.svs", scene, mpp=None)
    write_tiff(directory / "72dpi.tif", scene, mpp=353, aperio=False)
    write_tiff(directory / "glass.svs", np.full_like(scene, 243))
    write_tiff(directory / "black.svs", np.zeros_like(scene))
    write_tiff(directory / "crumb.svs", scene[:300, :300])
    whole = write_tiff(directory / "damaged.svs", scene).read_bytes()
    with tifffile.TiffFile(directory / "damaged.svs") as tiff:
        start, stop = (tiff.pages.first.dataoffsets[index] for index in (8, 12))
    (directory / "damaged.svs").write_bytes(whole[:start] + bytes(stop - start) + whole[stop:])
    (directory / "cut.svs").write_bytes(whole[: len(whole) // 2])
    (directory / "empty.svs").touch()
    (directory / "text.ndpi").write_text("hello")
    (directory / "text.h5").write_text("hello")
    (directory / "hollow").mkdir()
    run_score(
        bundle, directory, tmp_path / "absent.svs", slide, "-o", tmp_path / "out", exit_code=3
    )
    table = read_rows(tmp_path / "out/slides.csv")
    assert table.pop("one.svs")["isMSIH_call"]
    expected = {
        "no-mpp.svs": ("failed", "no resolution"),
        "72dpi.tif": ("failed", "implausible"),
        "glass.svs": ("not-assessable", "no tissue"),
        "black.svs": ("not-assessable", "no tissue"),
        "crumb.svs": ("not-assessable", "smaller than one"),
        "damaged.svs": ("failed", "The first fault is at (256, 256)"),
        "cut.svs": ("failed", "cut short"),
        "empty.svs": ("failed", "not a readable slide"),
        "text.ndpi": ("failed", "not a readable slide"),
        "text.h5": ("failed", "not a readable feature file"),
        "hollow": ("failed", "empty"),
        "absent.svs": ("failed", "no such file"),
    }
    assert table.keys() == expected.keys()
    for name, (status, cause) in expected.items():
        row = table[name]
        assert (row["status"], row["isMSIH_call"], row[MSI]) == (status, "", "")
        assert cause in table[name]["reason"]
    inputs = [directory / "no-mpp.svs", directory / "72dpi.tif"]
    assert "2 scored" in run_score(
        bundle, *inputs, "--mpp", 0.5, "--overwrite", "-o", tmp_path / "out"
    )


@pytest.mark.parametrize(
    ("value", "cause"), [(np.nan, "non-finite"), (np.inf, "non-finite"), (0, "blank")]
)
def test_broken_features_give_no_call(tmp_path, scorer, cohort, value, cause):
    with h5py.File(shutil.copy(cohort / "features/s0.h5", tmp_path), "r+") as file:
        file["feats"][1] = value
    result = scorer.score(tmp_path / "s0.h5")
    assert (result.ok, result.calls, result.probabilities) == (False, {}, {})
    assert cause in result.reason


@pytest.mark.parametrize(
    ("old", "new"), [('"macenko"', '"none"'), ('"encoder_digest":"', '"encoder_digest":"0')]
)
def test_features_from_another_recipe_or_encoder_are_refused(tmp_path, scorer, cohort, old, new):
    with h5py.File(shutil.copy(cohort / "features/s0.h5", tmp_path), "r+") as file:
        file.attrs["stainline_space"] = file.attrs["stainline_space"].replace(old, new)
    result = scorer.score(tmp_path / "s0.h5")
    assert (result.status, result.calls) == ("failed", {})
    assert "another encoder or recipe" in result.reason


def test_a_patient_with_a_missing_or_failed_slide_gets_no_call(
    tmp_path, run_score, read_rows, bundle, cohort
):
    (tmp_path / "bad.svs").write_text("?")
    (tmp_path / "table.csv").write_text("PATIENT,FILENAME\na,s0\na,bad\nb,s1\nb,elsewhere\nc,s2\n")
    inputs = [tmp_path / "bad.svs", *(cohort / f"features/s{index}.h5" for index in range(3))]
    run_score(bundle, *inputs, "--slide-table", tmp_path / "table.csv", "-o", tmp_path, exit_code=3)
    actual = [
        (r["status"], bool(r[MSI]), bool(r["isMSIH_call"]))
        for r in read_rows(tmp_path / "patients.csv").values()
    ]
    assert actual == [
        ("failed", True, False),
        ("not-assessable", True, False),
        ("scored", True, True),
    ]


def test_two_inputs_with_one_name_are_refused(tmp_path, run_batch, bundle, slide):
    for name in ("a.svs", "A.tif"):
        shutil.copy(slide, tmp_path / name)
    assert (
        run_batch("extract", bundle, tmp_path, "-o", tmp_path / "out", exit_code=3).count(
            "same name"
        )
        == 2
    )
    assert not list(tmp_path.glob("out/*.h5"))


def test_special_characters_in_names_are_escaped(tmp_path, run_score, read_rows, bundle, slide):
    (tmp_path / "in").mkdir()
    for name in ("=SUM(1,2).svs", "[bold]病理 ü.svs", os.fsdecode(b"caf\xe9.svs")):
        shutil.copy(slide, tmp_path / "in" / name)
    output = run_score(bundle, tmp_path / "in", "-o", tmp_path / "out")
    assert "[bold]病理 ü.svs: scored" in output
    assert list(read_rows(tmp_path / "out/slides.csv")) == [
        "'=SUM(1,2).svs",
        "[bold]病理 ü.svs",
        "caf\\udce9.svs",
    ]


def test_the_users_files_are_not_overwritten(
    tmp_path, run_cli, run_batch, run_score, bundle, slide, tiny_encoder
):
    (tmp_path / "slides.csv").write_text("PATIENT,FILENAME\np,one\n")
    with h5py.File(tmp_path / "one.h5", "w") as file:
        file["feats"] = np.ones((2, 2))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "not our table" in run_score(bundle, slide, "-o", tmp_path, exit_code=1)
    assert "another tool's file" in run_batch("extract", bundle, slide, "-o", tmp_path, exit_code=3)
    assert "would lose" in run_cli("export", *tiny_encoder, "-o", tmp_path, exit_code=1)
    assert "holds other files" in run_cli("demo", "-o", tmp_path, exit_code=1)
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.update(format=99), "upgrade"),
        (lambda m: m.update(surprise=1), "unknown field"),
        (lambda m: m["files"].update({"heads-0.onnx": "0" * 64}), "wrong hash"),
        (lambda m: m["files"].pop("encoder-fp32.onnx"), "wrong hash"),
        (lambda m: m["targets"][0].update(graph="../heads-0.onnx"), "graph"),
        (lambda m: m["targets"][0].update(threshold=1.5), "threshold"),
    ],
)
def test_a_bad_bundle_is_refused(tmp_path, bundle, change, cause):
    path = shutil.copytree(bundle, tmp_path / "bundle") / "manifest.json"
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))
    with pytest.raises(StainlineError, match=cause):
        Bundle.from_directory(path.parent)


def test_bad_options(tmp_path, run_cli, bundle, cohort, slide):
    common = [slide, "-o", tmp_path / "out"]
    assert "GPU" in run_cli("score", bundle, *common, "--device", "cuda:99", exit_code=1)
    assert "implausible" in run_cli("score", bundle, *common, "--mpp", "40", exit_code=1)
    assert "no heads" in run_cli("score", cohort / "encoder", *common, exit_code=1)
    assert "--calibration" in run_cli(
        "extract", cohort / "encoder", *common, "--precision", "int8", exit_code=1
    )
    assert "not a bundle" in run_cli("score", tmp_path, *common, exit_code=1)
    run_cli("score", bundle, *common, "--device", "tpu", exit_code=2)
    run_cli("export", "-o", tmp_path, exit_code=2)
    assert not (tmp_path / "out").exists()
