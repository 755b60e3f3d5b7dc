"""From files in the watched directory to one current result each."""

import errno
import json
import os
import shutil
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest
import tifffile

from stainline.benchmarks.service import speed
from stainline.benchmarks.synthetic.formats.catalogue import SLIDE_WRITERS
from stainline.engine.results.result import SlideResult
from stainline.service import queue
from stainline.service import watcher as watcher_module

SCORE = "isMSIH_MSIH"


def get_file_stats(directory):
    return {path: (path.stat().st_ctime_ns, path.stat().st_size) for path in directory.rglob("*")}


def test_slides_get_the_scorers_results_and_stay_untouched(harness, scans, scorer):
    odd_name = os.fsdecode(b'=1,"\xff\n.svs')
    for name in ("day/a.svs", odd_name, ".hidden.svs", "day/label.jpg", "b.svs.part"):
        harness.copy_slide(scans[0], name)
    tifffile.imwrite(harness.watch_directory / "label.tif", [[0]])
    before, expected = get_file_stats(harness.watch_directory), scorer.score(scans[0])
    with harness.run_service():
        harness.wait_until(lambda: len(harness.read_rows()) == 2)
    assert (
        set(harness.read_rows()) == {"a.svs", "'=1,\"\\udcff\n.svs"}
        and len(harness.get_slides()) == 2
    )
    assert float(harness.read_rows()["a.svs"][SCORE]) == expected.probabilities[SCORE]
    assert harness.read_rows()["a.svs"]["isMSIH_call"] == expected.calls["isMSIH"]
    assert get_file_stats(harness.watch_directory) == before


def test_a_file_waits_until_it_is_stable(harness, scans, monkeypatch):
    path, clock = harness.copy_slide(scans[0], "a.svs"), [0]
    monkeypatch.setattr("time.time", lambda: clock[0])
    with harness.open_idle(settle_s=10) as (service, database):
        service.watcher.poll(database)
        for clock[0], state in (
            (9, "arriving"),
            (11, "arriving"),
            (20, "arriving"),
            (22, "queued"),
        ):
            service.queue.enqueue_stable_slides(database)
            assert harness.get_slides()["a.svs"].state == state
            if clock[0] == 9:
                path.write_bytes(path.read_bytes() + b"more")


def test_a_partial_copy_is_retried_and_a_rescan_supersedes(harness, scans):
    path = harness.watch_directory / "a.svs"
    with harness.run_service():
        path.write_bytes(scans[0].read_bytes()[:1000])
        assert not harness.wait_for_state("a.svs", "failed").calls
        harness.copy_slide(scans[0], "a.svs")
        first = harness.wait_for_state("a.svs")
        harness.copy_slide(scans[1], "a.svs")
        second = harness.wait_for_state("a.svs", result_count=len(first.results) + 1)
    assert second.probabilities != first.probabilities and first.result_id in second.results
    assert float(harness.read_rows()["a.svs"][SCORE]) == second.probabilities[SCORE]
    assert len(list(harness.output_directory.glob("results/*/*/tiles.csv"))) == 2


def test_a_slide_has_no_call_while_its_file_is_replaced(harness, scans):
    path = harness.copy_slide(scans[0], "a.svs")
    with harness.run_service():
        first = harness.wait_for_state("a.svs")
    with harness.run_service(settle_s=1000):
        assert harness.read_rows()["a.svs"]["isMSIH_call"]
        status = path.stat()
        path.write_bytes(bytes(status.st_size))  # Like a copy that preserves size and mtime.
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        waiting = harness.wait_for_state("a.svs", "arriving")
        harness.wait_until(lambda: not harness.read_rows())
    assert (waiting.calls, waiting.result_id, waiting.results) == ({}, None, [first.result_id])


def test_the_same_bytes_are_not_scored_again(harness, scans):
    harness.copy_slide(scans[0], "a.svs")
    with harness.run_service():
        first = harness.wait_for_state("a.svs")
    with harness.run_service():
        harness.copy_slide(scans[0], "a.svs")
        harness.wait_until(lambda: harness.wait_for_state("a.svs").since > first.since)
    assert harness.get_slides()["a.svs"].results == first.results and harness.spy.scored_names == [
        "a.svs"
    ]
    assert harness.read_rows()["a.svs"]["isMSIH_call"]


def test_a_result_is_dropped_if_the_file_changed_during_scoring(harness, scans, scorer):
    def rescan(source):
        harness.spy.score_hook, stale = lambda _: None, scorer.score(source)
        harness.copy_slide(scans[1], "a.svs")
        return stale

    harness.spy.score_hook = rescan
    harness.copy_slide(scans[0], "a.svs")
    with harness.run_service():
        slide = harness.wait_for_state("a.svs")
    assert slide.probabilities == scorer.score(scans[1]).probabilities and len(slide.results) == 1


def test_one_name_in_two_patients_directories_is_two_slides(harness, scans):
    with harness.run_service():
        harness.copy_slide(scans[0], "P1/a.svs")
        harness.wait_for_state("a.svs")
        harness.copy_slide(scans[1], "P2/a.svs")
        harness.wait_for_state("P2/a.svs")
    assert [len(slide.results) for slide in harness.get_slides().values()] == [1, 1]
    assert len({row[SCORE] for row in harness.read_rows().values()}) == 2


@pytest.mark.parametrize(
    ("name", "last"),
    [("jpeg-mirax.mrxs", "jpeg-mirax/Data0000.dat"), ("jpeg-dicom", "jpeg-dicom/1.dcm")],
)
def test_a_slide_of_several_files_is_one_slide(harness, tmp_path, scene, scorer, name, last):
    (tmp_path / "whole").mkdir()
    expected = scorer.score(SLIDE_WRITERS[name](tmp_path / "whole" / name, scene, 0.499))
    shutil.copytree(tmp_path / "whole", harness.watch_directory, dirs_exist_ok=True)
    (harness.watch_directory / last).unlink()
    with harness.run_service():
        harness.wait_for_state(name, "failed")
        harness.copy_slide(tmp_path / "whole" / last, last)
        assert harness.wait_for_state(name).probabilities == expected.probabilities != {}
    assert list(harness.read_rows()) == [name]


def test_a_dicom_series_keeps_its_identity_when_another_joins_it(harness, tmp_path, scene):
    other = SLIDE_WRITERS["jpeg-dicom"](tmp_path / "other", scene[:600, :600], 0.499)
    SLIDE_WRITERS["jpeg-dicom"](harness.watch_directory / "case", scene[:600, :600], 0.499)
    with harness.run_service():
        first = harness.wait_for_state("case")
    for file in other.iterdir():
        harness.copy_slide(file, f"case/b{file.name}")
    (harness.watch_directory / "case/0.dcm").touch()
    with harness.run_service():
        harness.wait_for_state("b0.dcm")
        harness.wait_until(lambda: harness.wait_for_state("case").since > first.since)
    assert (
        list(harness.read_rows()) == ["case", "b0.dcm"]
        and harness.get_slides()["case"].results == first.results
    )


def test_a_share_outage_loses_no_slide(harness, scans):
    moved_path = harness.watch_directory.with_name("away")

    def move_share(_):
        harness.spy.score_hook = lambda _: None
        harness.watch_directory.rename(moved_path)

    harness.copy_slide(scans[0], "done.svs")
    with harness.run_service() as service:
        harness.wait_for_state("done.svs")
        harness.spy.score_hook = move_share
        harness.copy_slide(scans[1], "cut-off.svs")
        harness.wait_for_state("cut-off.svs", "unreachable")
        assert str(harness.watch_directory) in harness.wait_until(service.get_readiness_errors)[0]
        assert harness.get_slides()["done.svs"].calls
        shutil.copy(scans[0], moved_path / "meanwhile.svs")
        moved_path.rename(harness.watch_directory)
        for name in ("cut-off.svs", "meanwhile.svs", "done.svs"):
            harness.wait_for_state(name, result_count=1)
        harness.wait_until(lambda: not service.get_readiness_errors())
    assert harness.spy.scored_names.count("done.svs") == 1


def test_an_empty_mount_point_is_reported(harness, scans):
    path = harness.copy_slide(scans[0], "a.svs")
    with harness.open_idle() as (service, database):
        watcher = service.watcher
        watcher.poll(database)
        watcher._listings[
            harness.watch_directory
        ].device += 1  # As if a share had been mounted there.
        path.unlink()
        watcher.poll(database)
        assert "still mounted?" in watcher.listing_errors[harness.watch_directory]
        harness.copy_slide(scans[0], "a.svs")
        watcher.poll(database)
    assert harness.watch_directory not in watcher.listing_errors


def test_an_unreachable_slide_fails_until_it_returns(harness, scans, monkeypatch):
    monkeypatch.setattr(queue, "UNREACHABLE_TIMEOUT_S", 0)
    directory, moved_path = (
        harness.copy_slide(scans[0], "day/a.svs").parent,
        harness.output_directory.with_name("away"),
    )
    harness.spy.score_hook = lambda _: directory.rename(moved_path) and None
    with harness.run_service():
        assert "cannot be reached" in harness.wait_for_state("a.svs", "failed").reason
        harness.spy.score_hook = lambda _: None
        moved_path.rename(directory)
        harness.wait_for_state("a.svs", result_count=2)


def test_a_transient_read_error_is_retried(harness, scans):
    failures = [SlideResult.from_failure("a.svs", "Input/output error")]
    harness.spy.score_hook = lambda _: failures.pop() if failures else None
    harness.copy_slide(scans[0], "a.svs")
    with harness.run_service():
        harness.wait_for_state("a.svs", result_count=1)
    assert not failures and harness.spy.scored_names == ["a.svs"] * 2


def test_a_file_that_the_scanner_holds_open_is_waited_for(harness, scans, monkeypatch):
    path, closed, original_open = (
        harness.copy_slide(scans[0], "a.svs"),
        threading.Event(),
        Path.open,
    )

    def open_locked(self, *arguments, **keywords):
        if self == path and not closed.is_set():
            raise OSError(errno.EBUSY, "busy")
        return original_open(self, *arguments, **keywords)

    monkeypatch.setattr(Path, "open", open_locked)
    with harness.run_service():
        harness.wait_for_state("a.svs", "unreachable")
        closed.set()
        harness.wait_for_state("a.svs", result_count=1)


def test_a_temporary_name_leaves_no_slide(harness, scans):
    with harness.open_idle(settle_s=0) as (service, database):
        watcher, path = service.watcher, harness.copy_slide(scans[0], "tmp1.svs")
        watcher.poll(database)
        path.rename(harness.watch_directory / "a.svs")
        watcher.poll(database)
        service.queue.enqueue_stable_slides(database)
    assert list(harness.get_slides()) == ["a.svs"]
    assert harness.execute_sql("SELECT * FROM counts WHERE slides") == [("queued", 1)]


def test_the_output_directory_may_be_inside_the_watched_one(harness, scans):
    harness.output_directory = harness.watch_directory / "out"
    for name in ("out/stray.svs", "z.svs"):
        harness.copy_slide(scans[0], name)
    with harness.open_idle() as (service, database):
        service.watcher.poll(database)
    assert list(harness.get_slides()) == ["z.svs"]


def test_a_poll_checks_a_bounded_number_of_files_and_a_round_checks_all(harness, monkeypatch):
    monkeypatch.setattr(watcher_module, "_MAX_RECENT_PATHS", 5)
    monkeypatch.setattr(watcher_module, "_SCAN_BATCH_SIZE", 10)
    for number in range(100):
        (harness.watch_directory / f"{number:03}.svs").touch()
    checked_paths, signature = [], watcher_module.compute_file_signature
    with harness.open_idle() as (service, database):
        service.watcher.poll(database)
        harness.execute_sql("UPDATE slides SET state = 'failed'")
        with monkeypatch.context() as patch:
            patch.setattr(
                watcher_module,
                "find_source_of_file",
                lambda _: pytest.fail("a restart opened a file"),
            )
            watcher = watcher_module.DirectoryWatcher(service.settings, service.queue)
            watcher.poll(database)
        monkeypatch.setattr(
            watcher_module,
            "compute_file_signature",
            lambda p: checked_paths.append(p) or signature(p),
        )
        (harness.watch_directory / "080.svs").write_text("overwritten in place")
        (harness.watch_directory / "new.svs").touch()
        os.utime(harness.watch_directory, (1, 1))
        watcher.poll(database)
        assert 0 < len(checked_paths) <= 16 and "new.svs" in harness.get_slides()
        for _ in range(11):
            watcher.poll(database)
    assert harness.execute_sql("SELECT label FROM slides WHERE state = 'arriving' ORDER BY id") == [
        ("080.svs",),
        ("new.svs",),
    ]


def test_bench_service_writes_the_polling_metrics(run_cli, bundle, tmp_path, harness, monkeypatch):
    monkeypatch.setattr(speed, "Scorer", lambda *_, **__: nullcontext(harness.spy))
    run_cli("bench", "service", bundle, "--part=polling", "--stored=6", "-o", tmp_path)
    metrics = json.loads((tmp_path / "service-polling.json").read_text())
    assert metrics["files_watched"] == 3 and metrics["poll_mean_ms"] > 0
