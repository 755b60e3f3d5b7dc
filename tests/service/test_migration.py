"""An output directory whose database has format 1, and a database of format 2."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from stainline.engine.common.errors import StainlineError
from stainline.service.database import DATABASE_FILENAME, open_database
from stainline.service.file_signatures import compute_file_signature

STORED = Path(__file__).parents[1] / "stored/format-2/service"
PATTERN = r"(rescanned|damaged).*"


@pytest.fixture(autouse=True)
def copy_stored_directory(harness):
    shutil.copytree(STORED, harness.output_directory)


def mark_delivered(harness):
    harness.execute_sql("UPDATE outbox SET state = 'delivered'")


def describe_schema(database):
    names = database.fetch_column("SELECT name FROM sqlite_master")
    query = 'SELECT name, type, "notnull", dflt_value, pk FROM pragma_table_info(?)'
    return {name: set(map(tuple, database.fetch_rows(query, name))) for name in names}


def test_the_migrated_schema_is_that_of_a_new_database(harness, tmp_path):
    with (
        open_database(harness.output_directory) as migrated,
        open_database(tmp_path / "new") as new,
    ):
        assert describe_schema(migrated) == describe_schema(new)
        assert not migrated.fetch_rows("PRAGMA foreign_key_check")
    assert harness.execute_sql("PRAGMA user_version") == [(3,)]
    assert harness.execute_sql("SELECT slide_id FROM notices ORDER BY rowid") == [(1,), (1,), (2,)]


def test_a_failed_migration_leaves_format_1(harness):
    harness.execute_sql("CREATE TABLE options (conflict)")
    with (
        pytest.raises(StainlineError, match="already exists"),
        open_database(harness.output_directory),
    ):
        pass
    with closing(sqlite3.connect(harness.output_directory / DATABASE_FILENAME)) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (1,)
        assert len(connection.execute("SELECT result_id FROM notices").fetchall()) == 3


def test_finished_results_are_readable_after_migration(harness, scans):
    mark_delivered(harness)
    table = harness.read_rows()
    assert len(table) == 2
    (harness.output_directory / "slides.csv").unlink()
    with harness.run_http_server() as client:
        assert all(row.items() <= harness.read_rows()[name].items() for name, row in table.items())
        slide = harness.get_slides()["rescanned.svs"]
        assert (slide.calls, slide.reason_codes) == ({"isMSIH": "MSS-AI"}, ("qc-off", "ruled-out"))
        old, new = (client.get(f"/api/v1/results/{n}").json() for n in slide.results)
        assert (old["current"], new["current"]) == (False, True)
        assert "MSS-AI" in client.get(f"/api/v1/results/{new['id']}/report").text
        assert "damaged.svs" in client.get("/").text
        harness.copy_slide(scans[0], "new.svs")
        harness.wait_for_state("new.svs")


def test_a_finished_case_is_unchanged_until_it_gets_a_new_slide(harness, stepper):
    mark_delivered(harness)
    results = harness.execute_sql("SELECT * FROM results")
    stepper.start_service(accession=PATTERN)
    stepper.advance_clock(1000)
    assert harness.execute_sql("SELECT * FROM results") == results and not any(
        stepper.messages.values()
    )
    stepper.write_slide("rescanned_B.svs", 0.1)
    stepper.poll_directories()
    [retraction] = (json.loads(message.body) for message in stepper.messages["webhook"])
    assert retraction["corrects"] == "e75aede720f7a733a504"
    stepper.finish_case()
    assert set(stepper.list_sent_calls("webhook")) == {"Undetermined"}
    assert harness.get_slides()["rescanned.svs"].calls == {"isMSIH": "Undetermined"}


@pytest.mark.parametrize("accession", ["", PATTERN])
def test_an_undelivered_rule_out_is_decided_again(harness, stepper, accession):
    harness.execute_sql("UPDATE outbox SET due = 0")
    stepper.start_service(accession=accession)
    stepper.advance_clock(1000)
    failure, correction = stepper.messages["webhook"]
    assert (failure.id, correction.calls) == ("5c809e5c1646e717658a", {"isMSIH": "Undetermined"})
    assert "no-tumour-evidence" in harness.get_slides()["rescanned.svs"].reason_codes


def test_an_undelivered_rule_out_that_meets_the_new_rules_is_sent(harness, stepper):
    harness.execute_sql(
        "UPDATE results SET result = json_set(CAST(result AS TEXT), '$.tumour_confirmed', "
        "json('true')) WHERE id = 2"
    )
    stepper.start_service(accession="")
    stepper.poll_directories()
    assert stepper.list_sent_calls("webhook") == [None, "MSS-AI"]


def test_an_old_slide_that_is_renamed_is_retracted(harness, stepper):
    mark_delivered(harness)
    path = stepper.write_slide("rescanned.svs", 0.1)
    harness.execute_sql("UPDATE slides SET path = ?1, place = ?1 WHERE id = 1", bytes(path))
    harness.execute_sql(
        "INSERT INTO files VALUES (?, 1, ?)", bytes(path), compute_file_signature(path)
    )
    stepper.start_service(accession=PATTERN)
    stepper.poll_directories()
    assert not stepper.messages["webhook"]
    path.rename(path.with_name("other.svs"))
    stepper.poll_directories()
    assert stepper.list_sent_calls("webhook") == ["Undetermined", None]


def test_discordant_old_cases_are_named_in_the_log(harness, stepper, caplog):
    mark_delivered(harness)
    harness.execute_sql(
        "UPDATE results SET result = json_set(CAST(result AS TEXT), '$.calls', json(?)) "
        "WHERE id = 3",
        '{"isMSIH": "Undetermined"}',
    )
    stepper.start_service(accession=r".*\.(svs)")
    assert "The slides of 'svs' have different calls" in caplog.text


def test_an_old_missing_resolution_is_retried_when_mpp_is_given(harness, stepper):
    harness.spy.override_config(mpp=0.5)
    stepper.start_service(accession="")
    assert harness.get_slides()["damaged.svs"].state == "failed"
    harness.execute_sql(
        "UPDATE results SET result = json_set(CAST(result AS TEXT), '$.reason', ?) WHERE id = 3",
        "the file states no resolution; give it with --mpp",
    )
    stepper.start_service(accession="")
    assert harness.get_slides()["damaged.svs"].state == "queued"


def test_format_2_keeps_its_results_and_gains_cases_and_events(harness, stepper, tmp_path):
    shutil.rmtree(harness.output_directory)
    harness.output_directory.mkdir()
    stored_path = Path(__file__).with_name("data") / "format-2.sqlite"
    shutil.copyfile(stored_path, harness.output_directory / DATABASE_FILENAME)
    queries = [f"SELECT * FROM {table}" for table in ("results", "notices", "outbox")]
    before = list(map(harness.execute_sql, queries))
    stepper.is_delivering = False
    stepper.start_service()
    assert list(map(harness.execute_sql, queries)) == before
    with open_database(tmp_path / "new") as new:
        assert describe_schema(stepper.database) == describe_schema(new)
    assert dict(harness.execute_sql("SELECT accession, case_group FROM cases")) == {
        **dict.fromkeys(["S1", "S5", None], "no-test-needed"),
        **dict.fromkeys(["S2", "S3"], "test-needed"),
        **dict.fromkeys(["S4", "S6"], "no-result"),
    }
    query = "SELECT kind, detail FROM events WHERE accession = 'S3' AND channel IS NULL"
    assert harness.execute_sql(query) == [
        *(("result", "scored"), ("call", "isMSIH: MSS-AI"), ("retraction", "isMSIH: MSS-AI")),
        *(("result", "scored"), ("call", "isMSIH: Undetermined")),
    ]
    assert harness.execute_sql("SELECT count(*) FROM events WHERE kind = 'delivered'") == (
        harness.execute_sql("SELECT count(*) FROM outbox WHERE state = 'delivered'")
    )
    row = harness.read_rows()["S1_A.svs"]
    assert row["scored_at"] and row["bundle"] and row["isMSIH_threshold"] == "0.5"
    assert "S1,scored," in (harness.output_directory / "patients.csv").read_text()
