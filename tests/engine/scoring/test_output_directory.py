"""No command loses another's results in an output directory, or outlives that directory."""

import errno
import fcntl
import shutil
import subprocess
import sys

import pytest

from stainline import StainlineError
from stainline.engine.common.directory_lock import lock_directory
from stainline.engine.common.storage import write_bytes, write_directory_atomically
from stainline.engine.scoring.batch import score_batch
from stainline.engine.scoring.batch_runner import BatchObserver

HOLD_LOCK = """
import pathlib, sys
from stainline.engine.common.directory_lock import lock_directory
with lock_directory(pathlib.Path(sys.argv[1]), "score"):
    print(flush=True)
    input()
"""


class ResultCallback(BatchObserver):
    """Calls `callback` while the batch runs, at its first result."""

    def __init__(self, callback):
        self.callbacks = [callback]

    def report_result(self, result, *, reused):
        if self.callbacks:
            self.callbacks.pop()()


@pytest.fixture
def features(cohort):
    return [cohort / f"features/s{index}.h5" for index in range(3)]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_running_batch_excludes_other_commands(
    tmp_path, scorer, run_score, run_cli, read_rows, bundle, cohort, features
):
    outputs = []

    def run_other_commands():
        outputs.append(run_score(bundle, features[1], "-o", tmp_path, exit_code=1))
        with pytest.raises(StainlineError, match="is using"):
            score_batch(scorer, features, tmp_path, shard=(1, 2))

    score_batch(scorer, features[:1], tmp_path, observer=ResultCallback(run_other_commands))
    assert f"another `stainline score` is using {tmp_path}" in outputs[0]
    assert list(read_rows(tmp_path / "slides.csv")) == ["s0.h5"]
    with lock_directory(tmp_path / "other", "serve"):
        for command in (["evaluate", cohort / "run", "--draws", 100], ["report", tmp_path]):
            assert "is using" in run_cli(*command, "-o", tmp_path / "other", exit_code=1)
    with lock_directory(tmp_path, "score"):
        assert "is using" in run_cli("report", tmp_path, exit_code=1)


def test_only_shards_of_one_run_share_the_lock(tmp_path, scorer, features):
    def run_other_batches():
        assert [r.slide for r in score_batch(scorer, features, tmp_path, shard=(2, 2))] == ["s1.h5"]
        for shard in (None, (1, 3)):
            with pytest.raises(StainlineError, match="--shard I/2"):
                score_batch(scorer, features, tmp_path, shard=shard)

    observer = ResultCallback(run_other_batches)
    assert len(score_batch(scorer, features, tmp_path, shard=(1, 2), observer=observer)) == 2


def test_the_lock_of_a_killed_process_is_released(tmp_path):
    command = [sys.executable, "-c", HOLD_LOCK, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(StainlineError, match="is using"), lock_directory(tmp_path):
            pass
        process.kill()
    with write_directory_atomically(tmp_path, marker="m", patterns=()) as directory:
        (directory / "m").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_a_file_system_without_locks_is_usable(tmp_path, scorer, features, monkeypatch):
    def refuse_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse_flock)
    assert score_batch(scorer, features[:1], tmp_path)[0].ok


@pytest.mark.parametrize("removed", ["out", "out/details"])
def test_a_removed_output_directory_stops_the_batch(tmp_path, scorer, features, removed):
    observer = ResultCallback(lambda: (tmp_path / removed).rename(tmp_path / "moved"))
    with pytest.raises(StainlineError, match=f"{removed}.* was removed"):
        score_batch(scorer, features[:1], tmp_path / "out", observer=observer)
    assert not (tmp_path / "out/slides.csv").exists()


def test_other_slides_do_not_replace_earlier_rows(tmp_path, run_score, read_rows, bundle, features):
    def score(*arguments, exit_code=0):
        output = run_score(bundle, *arguments, "-o", tmp_path / "out", exit_code=exit_code)
        return output if exit_code == 1 else list(read_rows(tmp_path / "out/slides.csv"))

    score(features[0], tmp_path / "typo.svs", exit_code=3)
    before = read_files(tmp_path / "out")
    for arguments in ([features[1]], [*features, "--include", "s1*"]):
        assert "would lose 1 of its 2 rows, such as s0.h5" in score(*arguments, exit_code=1)
    namesake = shutil.copy(features[1], tmp_path / "s0.h5")
    assert "another slide with that name" in score(namesake, exit_code=1)
    assert read_files(tmp_path / "out") == before
    assert score(shutil.copy(features[0], namesake), features[1]) == ["s0.h5", "s1.h5"]
    assert score(*features[:2], "--exclude", "s0*") == ["s1.h5"]
    assert score(features[2], "--overwrite") == ["s2.h5"]
    (tmp_path / "out/service.sqlite").touch()
    assert "of `stainline serve`" in score(features[2], exit_code=1)


def test_extract_keeps_the_earlier_rows(tmp_path, run_cli_in_process, read_rows, bundle, cohort):
    for name in ("s0", "s1"):
        run_cli_in_process("extract", bundle, cohort / "tiles" / name, "-o", tmp_path)
    statuses = {name: row["status"] for name, row in read_rows(tmp_path / "extract.csv").items()}
    assert statuses == {"s0": "extracted", "s1": "extracted"}


def test_a_result_changed_by_a_shard_removes_the_report(
    tmp_path, run_score, run_cli, bundle, features
):
    command = [bundle, shutil.copy(features[0], tmp_path / "a.h5"), "-o", tmp_path / "out"]
    run_score(*command)
    run_cli("report", tmp_path / "out")
    shutil.copy(features[1], tmp_path / "a.h5")
    run_score(*command, "--shard", "1/1")
    run_score(*command)
    assert not (tmp_path / "out/report/index.html").exists()


def test_file_names_stay_text(tmp_path, run_score, run_cli, bundle, features):
    names = ["'=1+1.h5", "=1+1.h5", "a\x1b]0;title\x07\nb.h5"]
    paths = [shutil.copy(f, tmp_path / name) for f, name in zip(features, names, strict=True)]
    for _ in range(2):
        output = run_score(bundle, *paths, "-o", tmp_path / "out")
    assert r"a\x1b]0;title\x07\nb.h5: scored" in output
    assert "Reported on 3 slides" in run_cli("report", tmp_path / "out")
    assert r"such as a\x1b]0" in run_score(bundle, *paths[:2], "-o", tmp_path / "out", exit_code=1)


@pytest.mark.parametrize("is_atomic", [False, True])
def test_a_full_disk_names_the_output_directory(tmp_path, monkeypatch, is_atomic):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", raise_disk_full)
    with (
        pytest.raises(StainlineError, match=f"cannot write {tmp_path}/bundle: No space"),
        write_directory_atomically(tmp_path / "bundle", marker="m", patterns=()) as directory,
    ):
        write_bytes(directory / "m", b"") if is_atomic else (directory / "m").write_bytes(b"")
    assert not any(tmp_path.iterdir())
