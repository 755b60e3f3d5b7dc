"""Crashes, hangs, signals, full disks and memory limits, with real processes."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import tifffile

from stainline import Scorer, StainlineError
from stainline.benchmarks.synthetic.formats.encoding import encode_jpeg
from stainline.benchmarks.synthetic.slides import write_slide
from stainline.engine.common.retry import RETRY_POLICY, RetryLayer
from stainline.engine.scoring.batch_runner import MAX_CONCURRENT_JOBS

STAINLINE = [sys.executable, "-m", "stainline"]


@pytest.fixture
def copy_slide(tmp_path, slide):
    (tmp_path / "in").mkdir()
    return lambda *names: [shutil.copy(slide, tmp_path / "in" / f"{name}.svs") for name in names]


def test_a_crash_or_hang_fails_that_slide_alone(
    tmp_path, run_cli, read_rows, bundle, copy_slide, crashing_decoder
):
    # The hanging inputs start after the crashing one has finished, so they cannot end its worker.
    # The last input starts after both hangs.
    inputs = copy_slide("a", "crash", "d", "e", "f", "frozen", "hang", "i", "j", "k", "l")
    run_cli("score", bundle, *inputs, "--no-qc", "--patience", 1.5, "-o", tmp_path, exit_code=3)
    pids = crashing_decoder()
    assert len(pids) == len(set(pids)) == 2, "a crashing slide ends exactly two workers"
    table = read_rows(tmp_path / "slides.csv")
    assert RETRY_POLICY[table["crash.svs"]["reason_codes"]] is RetryLayer.SCORER
    assert "crashed (Segmentation fault)" in table.pop("crash.svs")["reason"]
    for name in ("hang.svs", "frozen.svs"):
        assert "no progress for 1.5 s" in table.pop(name)["reason"]
    assert len({(row["status"], row["isMSIH_MSIH"]) for row in table.values()}) == 1
    assert table["d.svs"]["status"] == "scored"


def test_the_python_api_survives_and_leaves_no_process(
    tmp_path, bundle, copy_slide, crashing_decoder, monkeypatch
):
    before, (crash, _) = set(psutil.Process().children()), copy_slide("crash", "good")
    with Scorer(bundle, qc=False) as scorer:
        result = scorer.score(crash)
        assert (result.status, result.calls, len(crashing_decoder())) == ("failed", {}, 2)
        monkeypatch.chdir(tmp_path / "in")
        assert scorer.score("good.svs").features.values.shape[0] == 6
    assert set(psutil.Process().children()) <= before
    with pytest.raises(StainlineError, match="closed"):
        scorer.score("good.svs")


@pytest.fixture(scope="module")
def large(tmp_path_factory, scene):
    """1,600 tiles, from a texture that repeats its stored tiles."""
    path = tmp_path_factory.mktemp("isolation") / "large.svs"
    return write_slide(path, scene[:960, :960], mpp=0.499, grid_size=(40, 40))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_loses_no_finished_slide(tmp_path, run_batch, bundle, slide, large, signal_number):
    # Concurrent jobs run in any order, so these keep `large` from starting before `slide` ends.
    others = [shutil.copy(slide, tmp_path / f"other{i}.svs") for i in range(1, MAX_CONCURRENT_JOBS)]
    inputs = [slide, *others, large]
    command = [*STAINLINE, "extract", bundle, *inputs, "--workers=1", "-o", tmp_path / "out"]

    def restore_sigint():
        """A shell starts a background job with SIGINT ignored."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint
    ) as process:
        next(line for line in process.stderr if line.startswith("one.svs"))
        process.send_signal(signal_number)
        stderr = process.stderr.read()  # Returns only after the worker has exited too.
    assert signal_number == signal.SIGKILL or "Error: stopped. Finished inputs are kept" in stderr
    assert "Traceback" not in stderr
    names = {path.name for path in (tmp_path / "out").glob("*.h5*")}
    assert names - {f"{path.stem}.h5" for path in others} == {"one.h5"}
    assert signal_number == signal.SIGKILL or not any((tmp_path / "out").glob("*.part"))
    assert "from an earlier run" in run_batch("extract", bundle, slide, "-o", tmp_path / "out")


def test_a_full_disk_leaves_no_half_written_file(tmp_path, run_batch, bundle, slide, scene):
    run_batch("extract", bundle, slide, "-o", tmp_path / "out")
    max_file_bytes = (tmp_path / "out/one.h5").stat().st_size + 1000
    large = write_slide(tmp_path / "large.svs", scene, mpp=0.499, grid_size=(8, 8))
    result = subprocess.run(
        [*STAINLINE, "extract", bundle, slide, large, "-o", tmp_path / "out"],
        preexec_fn=lambda: resource.setrlimit(
            resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes)
        ),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "cannot write" in result.stderr
    assert {path.name for path in (tmp_path / "out").iterdir()} - {"extract.csv"} == {"one.h5"}


def test_a_rerun_removes_stale_temporary_files(tmp_path, run_batch, bundle, slide):
    old, recent, users = (
        tmp_path / name for name in (f".{'a' * 32}.part", f".{'b' * 32}.part", ".x.part")
    )
    for path in (old, recent, users):
        path.touch()
    for path in (old, users):
        os.utime(path, (0, 0))
    run_batch("score", bundle, slide, "-o", tmp_path, exit_code=3)
    assert [path.exists() for path in (old, recent, users)] == [False, True, True]


def write_square_slide(path, tiles, side_px):
    options = {"shape": (side_px, side_px, 3), "dtype": "u1", "tile": (256, 256), "metadata": None}
    tifffile.imwrite(path, tiles, compression="jpeg", description="Aperio |MPP = 0.5", **options)


def write_sparse_slide(directory, scene):
    """200,000 px a side, with 4 x 4 cells of tissue in the far corner."""
    tile = encode_jpeg(scene[:256, :256].copy())
    tiles = (tile if min(xy) >= 772 and max(xy) < 780 else b"" for xy in np.ndindex(782, 782))
    write_square_slide(directory / "a.svs", tiles, 200_000)
    return [16]


def write_one_level_slide(directory, scene):
    """20,000 px a side, which is 1.2 GB decoded: glass, and one band of tissue."""
    glass = encode_jpeg(np.full((256, 256, 3), 243, np.uint8))
    tile = encode_jpeg(scene[:256, :256].copy())
    tiles = (tile if row in (40, 41) else glass for row, _ in np.ndindex(79, 79))
    write_square_slide(directory / "a.svs", tiles, 20_000)
    return [39]


def write_many_slides(directory, scene):
    first = write_slide(directory / "0.svs", scene, mpp=0.499, grid_size=(1, 1))
    for number in range(1, 300):
        os.link(first, directory / f"{number}.svs")
    return [1] * 300


def run_with_limits(command, *, limit_bytes=10**9, limit_s=120):
    """Fail if `command` and its children exceed `limit_bytes` of RSS in total, or `limit_s`."""
    process, peak, start = psutil.Popen(command, stderr=subprocess.DEVNULL), 0, time.monotonic()
    while process.poll() is None:
        try:
            peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children())))
        except psutil.NoSuchProcess:
            continue
        if peak > limit_bytes or time.monotonic() - start > limit_s:
            process.kill()
        time.sleep(0.01)
    assert process.returncode == 0, f"{peak / 1e6:.0f} MB after {time.monotonic() - start:.0f} s"


@pytest.mark.parametrize("write", [write_sparse_slide, write_one_level_slide, write_many_slides])
def test_large_inputs_stay_under_a_gigabyte(tmp_path, read_rows, bundle, scene, write):
    (tmp_path / "in").mkdir()
    expected_tile_counts = write(tmp_path / "in", scene)
    run_with_limits(
        [*STAINLINE, "score", "--no-qc", bundle, tmp_path / "in", "--workers", "2", "-o", tmp_path]
    )
    assert [
        int(row["tiles"]) for row in read_rows(tmp_path / "slides.csv").values()
    ] == expected_tile_counts
