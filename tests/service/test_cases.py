"""No output shows a rule-out that its case lacks, through arrivals, renames and restarts."""

import json
import logging
import shutil
import socket

import pytest
from msgspec.structs import replace

from stainline.benchmarks.receivers import MllpReceiver, WebhookReceiver
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.inputs.input_filter import InputFilter
from stainline.service import queue, views, watcher
from stainline.service.delivery.routing import DeliveryRouter
from stainline.service.pages.rendering import Navigation
from stainline.service.pages.worklist import render_worklist

LOCAL_OUTPUTS = {"api", "results", "details", "table", "worklist"}
ALL_OUTPUTS = LOCAL_OUTPUTS | {"webhook", "mllp"}
RULE_OUT, UNDETERMINED = "MSS-AI", "Undetermined"


def render_results(stepper):
    return render_worklist(stepper.service, stepper.database, Navigation())


def test_a_rule_out_waits_for_the_default_timeout(harness, stepper):
    stepper.start_service()
    stepper.write_slide("S1_A.svs", 0.1)
    stepper.score_slides()
    stepper.advance_clock(599)
    assert not stepper.find_rule_outs() and not any(stepper.messages.values())
    assert harness.get_slides()["S1_A.svs"].case.provisional
    assert "More slides of the case may arrive" in render_results(stepper)
    stepper.advance_clock(1)
    assert stepper.find_rule_outs() == ALL_OUTPUTS
    assert [m.correction for m in stepper.messages["mllp"]] == [False]


def test_the_site_and_the_scanners_are_in_the_api_and_the_table(harness, stepper):
    stepper.start_service()
    stepper.finish_case(S1_A=0.9)
    stepper.service.tables.refresh_files(stepper.database)
    slide, row = harness.get_slides()["S1_A.svs"], harness.read_rows()["S1_A.svs"]
    assert slide.threshold_site["isMSIH"] == row["threshold_site"] == "Leeds"
    assert slide.threshold_scanner["isMSIH"] == row["threshold_scanner"] == "bench 2"
    assert slide.scanner_model == row["scanner_model"] == "GT450"


def test_the_command_forwards_the_case_options(run_cli, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "stainline.service.server.run_service",
        lambda _, settings, config: calls.append((settings, config.tumour_confirmed)),
    )
    command = ("serve", "bundle", "-o", tmp_path, "--accession", "(.*)")
    run_cli(*command)
    run_cli(*command, "--case-timeout=5", "--include=a", "--exclude=b", "--tumour-confirmed")
    assert [(s.case_timeout_s, s.input_filter, confirmed) for s, confirmed in calls] == [
        (600, InputFilter(), False),
        (5, InputFilter(("a",), ("b",)), True),
    ]
    assert "--case-timeout" in run_cli(*command, "--case-timeout=nan", exit_code=1)


def test_a_rule_out_waits_for_a_queued_slide_however_long(stepper):
    stepper.start_service()
    stepper.write_slide("S1_A.svs", 0.1)
    stepper.score_slides()
    stepper.write_slide("s1_B.svs", 0.2)
    stepper.advance_clock(2000)
    assert not stepper.find_rule_outs()
    stepper.finish_case()
    assert stepper.find_rule_outs() == ALL_OUTPUTS
    assert stepper.messages["mllp"][-1].extra["isMSIH_SCORE"] == "0.200000"


def test_discordant_slides_are_reported_at_once_though_the_pooled_score_is_low(harness, stepper):
    stepper.start_service()
    stepper.write_slide("S1_A.svs", 0.002)
    stepper.write_slide("S1_B.svs", 0.99)
    stepper.score_slides()
    for channel in ("webhook", "mllp"):
        assert stepper.list_sent_calls(channel) == [UNDETERMINED] * 2
    assert "discordant-slides" in stepper.messages["mllp"][-1].extra["REASON_CODES"]
    stepper.advance_clock(600)
    assert not stepper.find_rule_outs() and len(stepper.messages["webhook"]) == 2
    assert harness.get_slides()["S1_A.svs"].case.calls["isMSIH"].pooled_score < 0.5
    assert "discordant-slides" in harness.read_rows()["S1_A.svs"]["reason_codes"]


def test_a_slide_of_no_known_case_does_not_wait_and_its_rescan_retracts(stepper):
    stepper.start_service(accession="")
    stepper.write_slide("a.svs", 0.1)
    stepper.score_slides()
    assert stepper.find_rule_outs() == ALL_OUTPUTS - {"mllp"}
    stepper.write_slide("a.svs", 0.2)
    stepper.poll_directories()
    assert not stepper.find_rule_outs()


def test_cases_are_known_without_any_channel(stepper):
    stepper.start_service(has_channels=False)
    stepper.finish_case(S1_A=0.1)
    assert stepper.find_rule_outs() == LOCAL_OUTPUTS
    stepper.finish_case(S1_B=0.9)
    assert not stepper.find_rule_outs()


@pytest.mark.parametrize("new_name", ["S1_C.svs", "S1_A.svs"], ids=["later slide", "rescan"])
def test_a_slide_retracts_the_rule_out_when_it_is_first_seen(stepper, new_name):
    stepper.start_service()
    stepper.finish_case(S1_A=0.1, S1_B=0.2)
    assert stepper.find_rule_outs() == ALL_OUTPUTS
    stepper.write_slide(new_name, 0.3)
    stepper.poll_directories()
    assert not stepper.find_rule_outs()
    assert all(m.correction for channel in stepper.messages.values() for m in channel[2:])
    stepper.finish_case()
    assert stepper.find_rule_outs() == ALL_OUTPUTS


@pytest.mark.parametrize(
    ("new_name", "old_case_call"),
    [("S1_C.svs", RULE_OUT), ("S2_A.svs", UNDETERMINED), ("review.svs", UNDETERMINED)],
)
def test_a_rename_retracts_the_rule_out(harness, stepper, new_name, old_case_call):
    stepper.start_service()
    stepper.finish_case(S1_A=0.1, S1_B=0.2)
    (harness.watch_directory / "S1_B.svs").rename(harness.watch_directory / new_name)
    stepper.poll_directories()
    assert not stepper.find_rule_outs()
    stepper.finish_case()
    slides = harness.get_slides()
    assert slides["S1_A.svs"].calls == {"isMSIH": old_case_call}
    assert (slides["S1_B.svs"].calls, slides[new_name].calls) == ({}, {"isMSIH": RULE_OUT})


def test_a_move_by_copying_is_found_by_its_content(harness, stepper):
    stepper.start_service()
    stepper.finish_case(S1_A=0.1)
    shutil.copyfile(harness.watch_directory / "S1_A.svs", harness.watch_directory / "S2_A.svs")
    (harness.watch_directory / "S1_A.svs").unlink()
    stepper.score_slides()
    assert not stepper.find_rule_outs()
    assert harness.get_slides()["S1_A.svs"].reason_codes == (ReasonCode.PATIENT_CONFLICT,)


@pytest.mark.parametrize("score", [0.1, 0.9])
def test_one_slide_under_two_accessions_has_no_call_in_either_case(harness, stepper, score):
    stepper.start_service()
    stepper.finish_case(S1_A=score, S1_B=0.1)
    assert stepper.find_rule_outs() == (ALL_OUTPUTS if score < 0.5 else set())
    shutil.copyfile(harness.watch_directory / "S1_A.svs", harness.watch_directory / "S2_A.svs")
    stepper.score_slides()
    assert not stepper.find_rule_outs()
    stepper.start_service()
    stepper.finish_case()
    assert not stepper.find_rule_outs()
    for name in ("S1_A.svs", "S2_A.svs"):
        slide = harness.get_slides()[name]
        assert (slide.state, slide.calls) == ("not-assessable", {})
        assert slide.reason_codes == (ReasonCode.PATIENT_CONFLICT,)
        assert "as S1_A.svs for S1 and as S2_A.svs for S2" in harness.read_rows()[name]["reason"]
        for messages in stepper.messages.values():
            assert [m.status for m in messages if m.slide == name][-1] == "not-assessable"


def test_a_patient_conflict_lasts_until_the_wrong_copy_is_deleted(harness, stepper):
    stepper.start_service()
    path = stepper.write_slide("S1_A.svs", 0.1)
    wrong_copy = shutil.copyfile(path, harness.watch_directory / "S2_A.svs")
    stepper.finish_case()
    for resubmitted_path in (path, wrong_copy):
        stepper.resubmit_slide(resubmitted_path)
    job = queue.claim_job(stepper.database)
    stepper.service.processor.process_job(stepper.database, job)
    stepper.advance_clock(600)
    assert harness.get_slides()["S2_A.svs"].state == "queued" and not stepper.find_rule_outs()
    stepper.finish_case()
    assert RULE_OUT not in stepper.list_sent_calls("webhook")
    wrong_copy.unlink()
    stepper.resubmit_slide(path)
    stepper.finish_case()
    calls = {name: slide.calls for name, slide in harness.get_slides().items()}
    assert calls == {"S1_A.svs": {"isMSIH": RULE_OUT}, "S2_A.svs": {}}


def test_copies_conflict_only_once_their_accessions_differ(harness, stepper):
    stepper.start_service()
    shutil.copyfile(stepper.write_slide("S1_A.svs", 0.1), harness.watch_directory / "s1_B.svs")
    stepper.finish_case()
    assert stepper.find_rule_outs() == ALL_OUTPUTS
    stepper.start_service(accession=r"(.*)\.svs")
    stepper.finish_case()
    stepper.finish_case()
    assert not stepper.find_rule_outs()
    assert {slide.reason_codes for slide in harness.get_slides().values()} == {
        (ReasonCode.PATIENT_CONFLICT,)
    }


def test_a_positive_slide_that_is_renamed_and_then_deleted_still_blocks(harness, stepper):
    stepper.start_service()
    stepper.finish_case(S1_A=0.1, S1_B=0.9)
    path = (harness.watch_directory / "S1_B.svs").rename(harness.watch_directory / "S1_C.svs")
    stepper.poll_directories()
    path.unlink()
    stepper.finish_case()
    assert not stepper.find_rule_outs() and harness.get_slides()["S1_C.svs"].state == "unreachable"


def test_a_file_that_disappears_before_it_settles_does_not_block(stepper):
    stepper.start_service()
    stepper.finish_case(S1_A=0.1)
    path = stepper.write_slide("S1_temporary.svs", 0.1)
    stepper.poll_directories()
    path.unlink()
    stepper.finish_case()
    assert stepper.list_sent_calls("mllp") == [RULE_OUT, UNDETERMINED, RULE_OUT]


@pytest.mark.parametrize("restart", [False, True])
def test_an_undelivered_rule_out_is_never_sent_after_its_case_changes(stepper, restart):
    stepper.start_service()
    stepper.is_delivering = False
    stepper.finish_case(S1_A=0.1)
    assert stepper.find_rule_outs() == LOCAL_OUTPUTS
    stepper.write_slide("S1_B.svs", 0.9)
    stepper.is_delivering = True
    if restart:
        stepper.start_service()
    stepper.finish_case()
    for channel in ("webhook", "mllp"):
        assert set(stepper.list_sent_calls(channel)) == {UNDETERMINED}


def test_time_while_the_service_is_down_is_not_quiet_time(stepper):
    stepper.start_service()
    stepper.write_slide("S1_A.svs", 0.1)
    stepper.score_slides()
    stepper.now += 10_000
    stepper.start_service()
    stepper.poll_directories()
    stepper.advance_clock(599)
    assert not stepper.find_rule_outs()
    stepper.advance_clock(1)
    assert stepper.find_rule_outs() == ALL_OUTPUTS
    stepper.start_service()
    stepper.advance_clock(1000)
    assert stepper.list_sent_calls("mllp") == [RULE_OUT]


@pytest.mark.parametrize("outage", ["missing", "hung", "unmounted before a restart"])
def test_time_while_a_directory_is_unreachable_is_not_quiet_time(
    harness, stepper, monkeypatch, outage
):
    moved = harness.watch_directory.with_name("moved")
    monkeypatch.setattr("os.path.ismount", lambda _: not moved.exists())
    stepper.start_service()
    stepper.write_slide("S1_A.svs", 0.1)
    stepper.score_slides()
    if outage == "hung":
        stepper.now += 1000
    else:
        harness.watch_directory.rename(moved)
        if outage != "missing":
            harness.watch_directory.mkdir()
            stepper.start_service()
        stepper.advance_clock(1000)
        assert "no case is ruled out" in stepper.service.get_readiness_errors()[-1]
        moved.replace(harness.watch_directory)
    stepper.poll_directories()
    stepper.advance_clock(599)
    assert not stepper.find_rule_outs()
    stepper.advance_clock(1)
    assert stepper.find_rule_outs() == ALL_OUTPUTS


def test_a_rule_out_waits_until_every_directory_has_been_listed(harness, stepper, monkeypatch):
    monkeypatch.setattr(watcher, "_MAX_RECENT_PATHS", 0)
    monkeypatch.setattr(watcher, "_SCAN_BATCH_SIZE", 1)
    for index in range(10):
        (harness.watch_directory / f"day{index}").mkdir()
    stepper.start_service(case_timeout_s=1)
    stepper.write_slide("S1_A.svs", 0.1)
    stepper.score_slides()
    stepper.write_slide("day9/S1_B.svs", 0.9)
    stepper.advance_clock(2000)
    assert len(harness.get_slides()) == 2 and not any(stepper.messages.values())


def test_another_stain_neither_gives_nor_blocks_nor_erases_a_call(harness, stepper):
    stepper.start_service()
    stepper.write_slide("S1_0.svs", ReasonCode.EXCLUDED_OTHER_STAIN)
    stepper.score_slides()
    assert not any(stepper.messages.values())
    stepper.finish_case(S1_A=0.1)
    stepper.finish_case(S1_Z=ReasonCode.EXCLUDED_OTHER_STAIN)
    assert stepper.find_rule_outs() == ALL_OUTPUTS
    assert {m.slide for m in stepper.messages["mllp"]} == {"S1_A.svs"}
    slide = harness.get_slides()["S1_Z.svs"]
    assert (slide.excluded, slide.calls) == (True, {})
    assert render_results(stepper).count(">excluded</small>") == 2
    assert not views.query_slides(stepper.database, "no-call", search="", limit=9)
    stepper.finish_case(S1_B=ReasonCode.QC_FOCUS)
    assert not stepper.find_rule_outs()


@pytest.mark.parametrize("globs", [{"exclude": ("*_ihc*",)}, {"include": ("*_HE*",)}])
def test_a_filtered_slide_is_listed_and_counts_only_once_the_filter_is_removed(
    harness, stepper, globs
):
    stepper.start_service(input_filter=InputFilter(**globs))
    stepper.finish_case(S1_HE=0.1)
    stepper.finish_case(S1_IHC=0.9)
    assert stepper.list_sent_calls("mllp") == [RULE_OUT]
    assert harness.get_slides()["S1_IHC.svs"].excluded and harness.spy.scored_names == ["S1_HE.svs"]
    stepper.start_service()
    assert not stepper.find_rule_outs()
    stepper.finish_case()
    assert not stepper.find_rule_outs() and harness.get_slides()["S1_IHC.svs"].state == "scored"


def test_missing_tumour_evidence_is_reported_once(harness, stepper, caplog):
    harness.spy.override_config(tumour_confirmed=False)
    stepper.start_service()
    with caplog.at_level(logging.INFO):
        stepper.finish_case(S1_A=0.1, S2_A=0.1)
    assert not stepper.find_rule_outs() and RULE_OUT not in caplog.text
    assert caplog.text.count("--tumour-confirmed") == 1
    assert render_results(stepper).count("--tumour-confirmed") == 1
    assert "no-tumour-evidence" in json.loads(stepper.messages["webhook"][0].body)["reason_codes"]


def test_a_missing_resolution_is_retried_when_mpp_is_given(harness, stepper):
    stepper.start_service()
    stepper.finish_case(S1_A=ReasonCode.MISSING_RESOLUTION, S2_A=ReasonCode.QC_FOCUS)
    stepper.start_service()
    assert queue.claim_job(stepper.database) is None
    harness.spy.override_config(mpp=0.5)
    stepper.start_service()
    assert [slide.state for slide in harness.get_slides().values()] == ["queued", "not-assessable"]


def test_a_corrected_pattern_forms_cases_of_held_slides(harness, stepper):
    stepper.start_service()
    stepper.finish_case(H7_A=0.1, H7_B=0.9, H8_A=0.1)
    assert not any(stepper.messages.values())
    stepper.start_service(accession=r"([SH]\d+)_.*")
    assert not stepper.find_rule_outs()
    stepper.poll_directories()
    stepper.finish_case()
    for messages in stepper.messages.values():
        calls = sorted((m.accession, m.calls["isMSIH"]) for m in messages)
        assert calls == [("H7", UNDETERMINED), ("H7", UNDETERMINED), ("H8", RULE_OUT)]


def test_a_first_pattern_retracts_only_what_its_cases_lack(stepper):
    stepper.start_service(accession="")
    stepper.finish_case(S1_A=0.1, S1_B=0.9, S2_A=0.1)
    stepper.start_service()
    stepper.finish_case()
    later = [(m.slide, m.calls["isMSIH"]) for m in stepper.messages["webhook"][3:]]
    assert later == [("S1_A.svs", UNDETERMINED)]


def test_another_pattern_retracts_under_the_old_accession_and_none_is_refused(stepper):
    stepper.start_service()
    stepper.finish_case(S1_A=0.1)
    with pytest.raises(StainlineError, match="give --accession"):
        stepper.start_service(accession="")
    stepper.start_service(accession=r"S(\d+)_.*")
    stepper.poll_directories()
    stepper.finish_case()
    calls = [(m.accession, m.calls["isMSIH"]) for m in stepper.messages["mllp"]]
    assert calls == [("S1", RULE_OUT), ("S1", UNDETERMINED), ("1", RULE_OUT)]


def test_the_cost_of_a_case_does_not_grow_with_stored_results(stepper):
    def count_instructions(accession):
        ticks = []
        stepper.database.connection.set_progress_handler(lambda: ticks.append(None), 10)
        stepper.finish_case(**{f"{accession}_A": 0.1})
        stepper.finish_case(**{f"{accession}_B": 0.9})
        stepper.database.connection.set_progress_handler(None, 0)
        return len(ticks)

    stepper.start_service()
    initial_count = count_instructions("S1")
    stepper.database.connection.executescript(
        """CREATE TEMP TABLE ids AS WITH RECURSIVE ids(n) AS
            (VALUES (10) UNION ALL SELECT n + 1 FROM ids WHERE n < 5000) SELECT n FROM ids;
        INSERT INTO slides (id, place, path, label, folded, state, since, accession, content)
            SELECT n, n, n, n, n, 'scored', 0, n, n FROM ids;
        INSERT INTO results SELECT n, n, 1, '', 0, 0, 0, '' FROM ids;
        INSERT INTO notices SELECT n, n, n, n, n, '' FROM ids;
        INSERT INTO outbox (id, channel, lane, state, queued)
            SELECT n, 'mllp', n, 'delivered', 0 FROM ids;"""
    )
    assert count_instructions("S2") < 2 * initial_count


def test_the_running_service_retracts_when_an_upload_starts(harness, scans, scorer):
    def score_with_high_threshold(source):
        result = scorer.score(source)
        return replace(result, rules={"isMSIH": replace(result.rules["isMSIH"], threshold=1.0)})

    harness.spy.score_hook = score_with_high_threshold
    harness.spy.override_config(tumour_confirmed=False)
    with WebhookReceiver() as webhook, MllpReceiver() as mllp:

        def wait_for_call(call):
            for receiver in (webhook, mllp):
                harness.wait_until(
                    lambda r=receiver: r.accepted and r.accepted[-1].calls["isMSIH"] == call
                )
            slide = client.get("/api/v1/slides/1").json()
            assert slide["calls"]["isMSIH"] == slide["case"]["calls"]["isMSIH"]["call"] == call
            report = client.get(f"/api/v1/results/{slide['result_id']}/report").text
            assert ('class="verdict ruled-out"' in report) == (call == RULE_OUT)
            return slide["reason_codes"]

        delivery = DeliveryRouter(webhook=webhook.url, mllp=mllp.address, accession=r"(S\d+)_.*")
        with harness.run_http_server(delivery=delivery, case_timeout_s=0) as client:
            submission = {"path": str(harness.copy_slide(scans[0], "S1_A.svs"))}
            assert "no-tumour-evidence" in wait_for_call(UNDETERMINED)
            client.post("/api/v1/slides", json=submission | {"has_tumour": True})
            assert "ruled-out" in wait_for_call(RULE_OUT)
            with socket.create_connection((client.base_url.host, client.base_url.port)) as upload:
                head = "PUT /api/v1/uploads/S1_B.svs HTTP/1.1\r\nHost: localhost"
                upload.sendall(f"{head}\r\nContent-Length: 9\r\n\r\nhalf".encode())
                assert "case-pending" in wait_for_call(UNDETERMINED)
                assert "stainline_open_cases 1.0" in client.get("/metrics").text
            wait_for_call(RULE_OUT)
            client.put("/api/v1/uploads/S1_C.svs?has_tumour=false", content=b"never read")
            assert harness.wait_for_state("S1_C.svs", "not-assessable").excluded
            harness.wait_until(lambda: harness.get_slides()["S1_A.svs"].calls["isMSIH"] == RULE_OUT)
    assert harness.spy.scored_names == ["S1_A.svs"]
