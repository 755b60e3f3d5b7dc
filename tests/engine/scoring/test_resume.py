"""A rerun skips a slide only if its content, the bundle and the options are the same."""

import dataclasses
import json
import os
import shutil

import numpy as np
import pytest

from stainline import StainlineError
from stainline.engine.common.storage import write_directory_atomically, write_file_atomically
from stainline.engine.report.details import read_batch_details
from stainline.engine.scoring.job import _compute_cache_key

REUSED = "from an earlier run"


def build_command(name):
    return [name, "--no-qc", "--tumour-confirmed"] if name == "score" else [name]


@pytest.mark.parametrize("command", ["score", "extract"])
def test_changed_content_invalidates_the_cache(
    tmp_path, run_batch, bundle, scene, write_tiff, command
):
    plain = {"aperio": False, "compression": None}
    path = write_tiff(tmp_path / "a.tif", scene[:1024, :1024], **plain)
    arguments = [*build_command(command), bundle, path, "-o", tmp_path / "out"]
    assert REUSED not in run_batch(*arguments)
    os.utime(path, (0, 0))
    assert REUSED in run_batch(*arguments)
    size = path.stat().st_size
    os.utime(write_tiff(path, scene[500:1524, :1024], **plain), (0, 0))
    assert path.stat().st_size == size
    assert REUSED not in run_batch(*arguments)


def test_changed_options_or_bundle_invalidate_the_cache(tmp_path, run_cli, bundle, slide):
    def is_reused(*options, bundle=bundle):
        return REUSED in run_cli("extract", bundle, slide, *options, "-o", tmp_path / "out")

    options = ["--precision", "fp32"]
    assert not is_reused(*options)
    assert is_reused(*options, "--workers", 1)
    # Each run differs from the previous one in exactly one option.
    for option in (["--mpp", 0.51], ["--backend", "onnxruntime"], ["--precision", "fp16"]):
        options += option
        assert not is_reused(*options)
    other = shutil.copytree(bundle, tmp_path / "other")
    manifest = json.loads((other / "manifest.json").read_text())
    manifest["targets"][0]["threshold"] = 0.001
    (other / "manifest.json").write_text(json.dumps(manifest))
    assert not is_reused(*options, bundle=other)


def test_a_rerun_writes_the_same_tables(tmp_path, run_batch, bundle, cohort):
    inputs = [cohort / "features", "--slide-table", cohort / "slide.csv"]
    arguments = [*build_command("score"), bundle, *inputs, "-o", tmp_path]
    run_batch(*arguments)
    first = {path: path.read_text() for path in tmp_path.glob("*.csv")}
    assert run_batch(*arguments).count(REUSED) == 40
    assert {path: path.read_text() for path in tmp_path.glob("*.csv")} == first


@pytest.mark.parametrize(
    ("command", "output"), [("score", "details/one.svs/result.json"), ("extract", "one.h5")]
)
def test_a_truncated_output_is_made_again(tmp_path, run_batch, bundle, slide, command, output):
    arguments = [*build_command(command), bundle, slide, "-o", tmp_path]
    run_batch(*arguments)
    os.truncate(tmp_path / output, 200)
    assert REUSED not in run_batch(*arguments)
    assert REUSED in run_batch(*arguments)


def test_a_slide_that_now_fails_loses_its_stored_call(tmp_path, run_score, bundle, slide):
    (tmp_path / "table.csv").write_text("PATIENT,FILENAME\np,one\n")
    path, output_directory = shutil.copy(slide, tmp_path), tmp_path / "out"
    run_score(bundle, path, "--slide-table", tmp_path / "table.csv", "-o", output_directory)
    os.truncate(path, 100)
    run_score(bundle, path, "-o", output_directory, exit_code=3)
    assert sorted(file.name for file in output_directory.rglob("*") if file.is_file()) == [
        "result.json",
        "slides.csv",
    ]
    assert (
        "calls"
        not in json.loads((output_directory / "details/one.svs/result.json").read_text())["result"]
    )


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with (
        pytest.raises(StainlineError, match=r"cannot write .*a: disk full"),
        write_file_atomically(tmp_path / "a") as temporary_path,
    ):
        temporary_path.write_text("half")
        raise OSError("disk full")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a", "old")]


def test_features_of_a_replaced_slide_are_renamed_to_stale(tmp_path, run_batch, bundle, slide):
    path, output_directory = shutil.copy(slide, tmp_path), tmp_path / "out"
    run_batch("extract", bundle, path, "-o", output_directory)
    (tmp_path / "coarse.csv").write_text("FILENAME,MPP\none.svs,5")
    run_batch(
        "extract",
        bundle,
        path,
        "--slide-table",
        tmp_path / "coarse.csv",
        "-o",
        output_directory,
        exit_code=3,
    )
    assert (output_directory / "one.h5").exists()
    run_batch("extract", bundle, output_directory / "one.h5", "-o", output_directory, exit_code=3)
    assert (output_directory / "one.h5").exists(), (
        "another input of the same stem must not affect this slide"
    )
    os.truncate(path, 0)
    assert "empty" in run_batch("extract", bundle, path, "-o", output_directory, exit_code=3)
    assert sorted(file.name for file in output_directory.iterdir()) == [
        "extract.csv",
        "one.h5.stale",
    ]


def test_a_table_with_the_users_notes_is_kept(tmp_path, run_score, bundle, slide):
    run_score(bundle, slide, "-o", tmp_path)
    noted = (tmp_path / "slides.csv").read_text().replace("\n", ",note\n")
    (tmp_path / "slides.csv").write_text(noted)
    assert "columns added" in run_score(bundle, slide, "-o", tmp_path, exit_code=1)
    assert (tmp_path / "slides.csv").read_text() == noted


@pytest.mark.parametrize(
    ("command", "table"), [("score", "slides.csv"), ("extract", "extract.csv")]
)
def test_a_mistyped_path_loses_nothing(
    tmp_path, run_batch, read_rows, bundle, slide, command, table
):
    output_directory, typo = tmp_path / "out", tmp_path / "typo" / slide.name

    def read_files():
        return {path: path.read_bytes() for path in output_directory.rglob("*") if path.is_file()}

    for _ in range(2):
        run_batch(*build_command(command), bundle, typo, "-o", output_directory, exit_code=3)
        assert read_rows(output_directory / table)[slide.name]["status"] == "failed"
    run_batch(*build_command(command), bundle, slide, "-o", output_directory)
    before = read_files()
    assert "no such file" in run_batch(
        *build_command(command), bundle, tmp_path / "other", "-o", output_directory, exit_code=1
    )
    assert read_files() == before
    (output_directory / table).unlink()  # As after a run that was stopped.
    del before[output_directory / table]
    assert "left as they were" in run_batch(
        *build_command(command), bundle, typo, "-o", output_directory, exit_code=1
    )
    assert read_files() == before


def test_the_summary_line_counts_each_status(tmp_path, run_score, bundle, slide, scene, write_tiff):
    glass = write_tiff(tmp_path / "glass.svs", np.full_like(scene, 243))
    inputs = [slide, glass, tmp_path / "a.svs", tmp_path / "b.svs"]
    output = run_score(bundle, *inputs, "-o", tmp_path / "out", exit_code=3)
    assert "1 scored, 1 not assessable, 2 failed" in output


@pytest.mark.parametrize("extracted", [False, True])
def test_one_slide_for_two_patients_gets_no_call(
    tmp_path, run_batch, read_rows, bundle, slide, extracted
):
    inputs, output_directory, table = tmp_path / "in", tmp_path / "out", tmp_path / "table.csv"
    inputs.mkdir()
    for name in "ab":
        shutil.copy(slide, inputs / f"{name}.svs")
    if extracted:
        run_batch("extract", bundle, inputs, "-o", inputs := tmp_path / "features")
    command = [*build_command("score"), bundle, inputs, "-o", output_directory]
    assert "copies of one slide" in run_batch(*command)
    table.write_text("PATIENT,FILENAME\np,a\nq,b\n")
    run_batch(*command, "--slide-table", table, exit_code=3)
    for row in (
        *read_rows(output_directory / "slides.csv").values(),
        *read_rows(output_directory / "patients.csv").values(),
    ):
        assert (row["status"], row["isMSIH_call"]) == ("not-assessable", "")
        assert "for p and as b" in row["reason"]
    assert [(d.result.status, d.result.calls) for d in read_batch_details(output_directory)] == [
        ("not-assessable", {})
    ] * 2
    table.write_text("PATIENT,FILENAME\np,a\np,b\n")
    run_batch(*command, "--slide-table", table)
    assert read_rows(output_directory / "patients.csv")["p"]["isMSIH_call"]


def test_the_cache_key_has_the_gpu_model_but_not_its_index(scorer):
    def compute_key(device):
        return _compute_cache_key(dataclasses.replace(scorer.info, device=device), "content", None)

    assert (
        compute_key("cuda:0 (A)")
        == compute_key("cuda:1 (A)")
        == compute_key("cuda:0 (A), cuda:1 (A)")
    )
    assert len({compute_key("cuda:0 (A)"), compute_key("cuda:0 (B)"), compute_key("cpu")}) == 3


def test_an_atomic_directory_write_removes_only_stale_directories(tmp_path):
    old, recent = (tmp_path / f".{letter * 32}.part" for letter in "ab")
    for directory in (old, recent):
        (directory / "inner").mkdir(parents=True)
    old.with_suffix(".lock").touch()
    with write_directory_atomically(tmp_path / "slow", marker="m", patterns=()) as locked_directory:
        for path in {*tmp_path.iterdir()} - {recent}:
            os.utime(path, (0, 0))
        with write_directory_atomically(tmp_path / "quick", marker="m", patterns=()):
            assert locked_directory.is_dir()
    assert {path.name for path in tmp_path.iterdir()} == {recent.name, "quick", "slow"}
