"""The queue, the database and slides.csv, through stops and kills."""

import dataclasses

import pytest
from msgspec.structs import replace

from stainline.benchmarks.receivers import WebhookReceiver
from stainline.benchmarks.service.endurance import FAILURE_METRICS, measure_endurance
from stainline.benchmarks.service.process import ServiceBenchmark
from stainline.engine.common.errors import StainlineError
from stainline.engine.inputs.clinical import ClinicalInput
from stainline.service import queue
from stainline.service.database import DATABASE_FILENAME, open_database
from stainline.service.delivery.routing import DeliveryRouter
from stainline.service.schema import FORMAT


def enqueue_slides(harness, service, database, names):
    for name in names:
        harness.copy_slide(__file__, name)
    service.watcher.poll(database)
    service.queue.enqueue_stable_slides(database)


def override_target(harness, **changes):
    manifest = harness.spy.info.manifest
    manifest = replace(manifest, targets=(replace(manifest.targets[0], **changes),))
    harness.spy.info = dataclasses.replace(harness.spy.info, manifest=manifest)


def test_kills_and_outages_lose_and_duplicate_nothing(tmp_path, bundle):
    sizes = {"slide_count": 6, "kill_count": 1, "stored_count": 0, "tile_count": 0, "repeats": 0}
    benchmark = ServiceBenchmark(bundle, tmp_path, {"device": "cpu", "precision": "fp32"}, **sizes)
    metrics = measure_endurance(benchmark, "--tumour-confirmed")
    assert {name: metrics[name] for name in FAILURE_METRICS} == dict.fromkeys(FAILURE_METRICS, 0)
    assert (metrics["without_a_call"], metrics["distinct_rows"]) == (1, 6)


def test_urgent_slides_are_claimed_first(harness):
    with harness.open_idle(settle_s=0, urgent_patterns=("*/stat/*",)) as (service, database):
        enqueue_slides(harness, service, database, ["a.svs", "b.svs", "z/STAT/c.svs"])
        assert [queue.claim_job(database).label for _ in range(3)] == ["c.svs", "a.svs", "b.svs"]
        assert queue.claim_job(database) is None


def test_only_the_slide_that_crashes_the_service_is_failed(harness, scans):
    with harness.open_idle(settle_s=0) as (service, database):
        enqueue_slides(harness, service, database, ["fatal.svs", "innocent.svs"])
        runs = []
        while sum("fatal.svs" in run for run in runs) < queue.MAX_TRIES:
            runs.append([job.label for job in iter(lambda: queue.claim_job(database), None)])
            if runs[-1] == ["innocent.svs"]:
                harness.execute_sql("UPDATE slides SET state = 'scored', busy = 0 WHERE busy")
            queue.requeue_interrupted_jobs(database, clean_shutdown=False)
    assert [len(run) for run in runs] == [2, 2, 1, 1, 1, 1]
    with harness.run_service():
        assert harness.wait_for_state("fatal.svs", "failed").reason.startswith("set aside")
        assert harness.spy.scored_names == []
        harness.copy_slide(scans[0], "fatal.svs")
        harness.wait_for_state("fatal.svs")


@pytest.mark.parametrize(("error", "tries"), [(StainlineError, 0), (ZeroDivisionError, 1)])
def test_a_failed_thread_stops_the_service_and_keeps_the_slide(harness, scans, error, tries):
    def raise_error(_):
        raise error

    harness.spy.score_hook = raise_error
    harness.copy_slide(scans[0], "a.svs")
    with pytest.raises(error), harness.run_service() as service:
        harness.wait_until(service.stop_event.is_set)
    assert harness.execute_sql("SELECT state, busy, tries FROM slides") == [("queued", 0, tries)]


def test_invalid_options_and_databases_are_rejected_at_startup(
    harness, run_cli, bundle, monkeypatch
):
    def get_startup_error(*options):
        return run_cli(
            "serve", bundle, "-o", harness.output_directory, "--port", 0, *options, exit_code=1
        )

    monkeypatch.delenv("STAINLINE_TOKEN", raising=False)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("it would listen"))
    with open_database(harness.output_directory):
        assert "another `stainline serve`" in get_startup_error()
    assert "needs a token" in get_startup_error("--host", "0.0.0.0")
    assert "cannot also be the output" in get_startup_error("--watch", harness.output_directory)
    harness.execute_sql(f"PRAGMA user_version = {FORMAT + 1}")
    assert "upgrade it" in get_startup_error()
    (harness.output_directory / DATABASE_FILENAME).write_text("something else" * 100)
    assert "not a database" in get_startup_error()
    monkeypatch.setenv("STAINLINE_TOKEN", "short")
    assert "16 or more" in get_startup_error()


def test_heads_that_take_clinical_values_are_refused(harness):
    override_target(harness, clinical=(ClinicalInput("AGE"),))
    with pytest.raises(StainlineError, match="also take AGE"), harness.run_service():
        pass


def test_a_foreign_or_edited_table_is_not_overwritten(harness):
    harness.output_directory.mkdir()
    (table := harness.output_directory / "slides.csv").write_text(
        "slide,status\nfrom score,scored\n"
    )
    with pytest.raises(StainlineError, match="not this service's"), harness.run_service():
        pass
    table.unlink()
    with harness.run_service():
        header = table.read_text().strip()
    table.write_text(edited := f"{header},my notes\n")
    with harness.run_service():
        assert table.read_text().strip() == header
    assert [path.read_text() for path in harness.output_directory.glob("slides-edited-*.csv")] == [
        edited
    ]


def test_another_bundle_adds_columns_and_keeps_the_results(harness, scans):
    harness.copy_slide(scans[0], "a.svs")
    with harness.run_service():
        harness.wait_for_state("a.svs")
    before = harness.read_rows()["a.svs"]
    override_target(harness, name="BRAF")
    with harness.run_service():
        added = dict.fromkeys(["BRAF_MSIH", "BRAF_nonMSIH", "BRAF_call", "BRAF_threshold"], "")
        assert harness.read_rows() == {"a.svs": before | added}


def test_a_removed_output_directory_stops_the_service_before_it_delivers(harness, slide):
    def remove_output_directory(source):
        harness.output_directory.rename(harness.output_directory.with_name("removed"))

    harness.spy.score_hook = remove_output_directory
    with (
        WebhookReceiver() as webhook,
        pytest.raises(StainlineError, match="out was removed"),
        harness.run_service(delivery=DeliveryRouter(webhook=webhook.url)) as service,
    ):
        harness.copy_slide(slide, "a.svs")
        harness.wait_until(service.stop_event.is_set)
    assert not webhook.received


def test_serve_takes_a_config_file(tmp_path, run_cli, bundle, monkeypatch):
    calls = []
    monkeypatch.setattr("stainline.service.server.run_service", lambda *a: calls.append(a))
    (tmp_path / "scanner").mkdir()
    (tmp_path / "serve.toml").write_text('output = "out"\nwatch = ["scanner"]\ntriage = true\n')
    run_cli("serve", bundle, "--config", tmp_path / "serve.toml", "--quiet")
    [(_, settings, config)] = calls
    assert (settings.watch_directories, config.triage) == ((tmp_path / "scanner",), True)
