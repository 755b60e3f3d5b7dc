"""The worklist's lists, its actions, the audit trail and shadow mode."""

import json
import re
import sqlite3

import pytest

from stainline.engine.common.errors import StainlineError
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.inputs.input_filter import InputFilter
from stainline.engine.report.case_view import CaseGroup
from stainline.service.pages import worklist

API, TOKEN = "/api/v1", "a-token-for-these-tests"
BROWSER_HEADERS = {"Accept": "text/html,*/*"}


def get_cases(client):
    responses = (client.get(f"{API}/cases", params={"group": group}) for group in CaseGroup)
    return {case["name"]: case for response in responses for case in response.json()}


def acknowledge_case(client, case, **options):
    url = f"{API}/cases/{case['id']}/acknowledge"
    return client.post(url, json={"revision": case["revision"]}, **options).status_code


def retry_slide(client, slide, **fields):
    body = {"result_id": slide.result_id, **fields}
    return client.post(f"{API}/slides/{slide.id}/retry", json=body).status_code


def test_an_acknowledgement_lasts_until_the_case_changes(stepper):
    stepper.start_service()
    stepper.finish_case(S1_A=ReasonCode.QC_FOCUS, S2_A=0.1)
    with stepper.serve_http() as client:
        case = get_cases(client)["S1"]
        assert acknowledge_case(client, get_cases(client)["S2"]) == 409
        assert acknowledge_case(client, case) == acknowledge_case(client, case) == 204
        assert "S1_A.svs" not in client.get("/?show=action").text
    stepper.start_service()
    with stepper.serve_http() as client:
        assert get_cases(client)["S1"]["acknowledged"]
        stepper.finish_case(S1_A=0.9)
        assert acknowledge_case(client, case) == 409
        case = get_cases(client)["S1"]
        assert (case["group"], case["acknowledged"]) == ("test-needed", None)
        assert "S1_A.svs" in client.get("/?show=action").text


def test_a_resolution_applies_only_to_the_files_that_lack_one(harness, stepper):
    stepper.start_service()
    stepper.finish_case(S1_A=ReasonCode.MISSING_RESOLUTION, S2_A=0.9)
    with stepper.serve_http() as client:
        slide, scored = harness.get_slides().values()
        assert retry_slide(client, scored, mpp=0.25) == 409
        assert retry_slide(client, slide, mpp=40) == 422
        assert [retry_slide(client, slide, mpp=0.25) for _ in range(2)] == [202, 409]
        stepper.finish_case()
        assert get_cases(client)["S1"]["calls"] == {"isMSIH": "MSS-AI"}
        assert retry_slide(client, harness.get_slides()["S1_A.svs"], mpp=0.75) == 202
        stepper.publish_outputs()
        assert not stepper.find_rule_outs()
        stepper.finish_case()
        assert get_cases(client)["S1"]["group"] == "test-needed"
        stepper.write_slide("S1_A.svs", ReasonCode.MISSING_RESOLUTION)
        assert retry_slide(client, harness.get_slides()["S1_A.svs"], mpp=0.25) == 409
        stepper.finish_case()
        assert get_cases(client)["S1"]["cause"] == "The scan's resolution is not known."


def test_actions_need_the_token_and_the_same_origin(harness, stepper):
    stepper.start_service(token=TOKEN)
    stepper.finish_case(S1_A=ReasonCode.QC_FOCUS)
    [(revision,)] = harness.execute_sql("SELECT revision FROM cases")
    bodies = {"cases/1/acknowledge": {"revision": revision}, "slides/1/retry": {"result_id": 1}}
    with stepper.serve_http() as client:
        for path, body in bodies.items():
            url, options = f"{API}/{path}", {"content": json.dumps(body), "auth": ("kim", TOKEN)}
            assert client.post(url, json=body).status_code == 401
            for headers, status in (
                ({"Origin": "http://other.test"}, 403),
                ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
                ({"Content-Type": "text/plain"}, 422),
            ):
                headers = {"Content-Type": "application/json"} | headers
                assert client.post(url, headers=headers, **options).status_code == status
            assert client.post(url, json=body, auth=("kim", TOKEN)).is_success
        for path in ("/cases/1", "/results/1", "/results/1/viewer/tiles/0/0_0.jpg", f"{API}/audit"):
            assert client.get(path).status_code == 401
    assert harness.execute_sql("SELECT kind, actor FROM events WHERE actor != ''") == [
        ("acknowledgement", "kim at 127.0.0.1"),
        ("retry", "kim at 127.0.0.1"),
    ]


def test_the_audit_trail_keeps_each_step_of_a_rescan(harness, stepper):
    stepper.start_service()
    stepper.finish_case(S1_A=0.1)
    stepper.finish_case(S1_A=0.9)
    with stepper.serve_http() as client:
        events = client.get(f"{API}/audit").json()
        assert client.get(f"{API}/audit?after=2&limit=1").json() == events[2:3]
        page = client.get("/cases/1").text
    assert [
        (e["kind"], e["result_id"], e["detail"]) for e in events[1:] if e["channel"] != "mllp"
    ] == [
        ("result", 1, "scored"),
        *((kind, 1, "isMSIH: MSS-AI") for kind in ("call", "delivered", "retraction")),
        ("delivered", 1, "isMSIH: Undetermined"),
        ("result", 2, "scored"),
        *((kind, 2, "isMSIH: Undetermined") for kind in ("call", "delivered")),
    ]
    delivered_ids = [event["message_id"] for event in events if event["channel"] == "mllp"]
    assert delivered_ids == [message.id for message in stepper.messages["mllp"]]
    assert "Call retracted" in page and 'href="../results/1"' in page
    for query in ("DELETE FROM events", "UPDATE events SET time = 0"):
        with pytest.raises(sqlite3.IntegrityError, match="append-only"):
            harness.execute_sql(query)


def test_a_slide_that_is_renamed_to_another_accession_leaves_no_call_there(harness, stepper):
    stepper.start_service()
    stepper.finish_case(S1_A=0.1)
    (harness.watch_directory / "S1_A.svs").rename(harness.watch_directory / "S2_A.svs")
    stepper.finish_case()
    with stepper.serve_http() as client:
        cases = get_cases(client)
    assert (cases["S1"]["group"], cases["S2"]["group"]) == ("no-result", "no-test-needed")
    assert "renamed" in cases["S1"]["cause"] and cases["S1"]["needs_action"]
    assert [m.calls["isMSIH"] for m in stepper.messages["mllp"] if m.accession == "S1"] == [
        *("MSS-AI", "Undetermined", "Not assessed")
    ]


def test_a_new_pattern_regroups_the_worklist(stepper):
    stepper.start_service(accession="")
    stepper.finish_case(S1_A=0.1, S1_B=0.9, other=0.1)
    stepper.start_service()
    with stepper.serve_http() as client:
        groups = {name: case["group"] for name, case in get_cases(client).items()}
    assert groups == {"S1": "test-needed", "other.svs": "no-test-needed"}
    assert stepper.database.fetch_value("SELECT count(*) FROM cases") == 2


def test_every_queued_slide_and_every_file_that_is_passed_over_is_listed(
    harness, stepper, monkeypatch
):
    stepper.start_service(input_filter=InputFilter(exclude=("ihc*",)))
    stepper.finish_case(ihc=0.1)
    names = [f"S{number}_A.svs" for number in range(12)]
    for name in (*names, "day/S1.svs.part", "notes.txt"):
        stepper.write_slide(name, 0.1)
    (harness.watch_directory / "link").symlink_to(harness.watch_directory / "day")
    stepper.poll_directories()
    with stepper.serve_http() as client:
        queue, _, files = client.get("/").text.partition('id="queue"')[2].partition("passed-over")
        assert all(f">{name}<" in queue for name in names)
        assert all(f">{name}<" in files for name in ("day/S1.svs.part", "link", "ihc.svs"))
        assert "notes.txt" in client.get("/?search=NOTES").text
        (harness.watch_directory / "notes.txt").unlink()
        stepper.poll_directories()
        assert "notes.txt" not in client.get("/").text
        monkeypatch.setattr(worklist, "_PAGE_SIZE", 5)
        for show in ("queue", "no-result"):
            pages = [client.get(f"/?show={show}&offset={n}").text for n in (0, 5, 10)]
            assert all(sum(f">{name}<" in page for page in pages) == 1 for name in names)
            assert [">Next<" in page for page in pages] == [True, True, False]


def test_a_bad_link_gives_a_browser_a_page_and_a_program_json(stepper):
    stepper.start_service()
    statuses = {"/x/y": 404, "/cases/9": 404, "/results/x": 422, f"{API}/results/9/report": 404}
    with stepper.serve_http() as client:
        for path, status in statuses.items():
            response = client.get(path, headers=BROWSER_HEADERS)
            assert response.status_code == status and "Search for the case" in response.text
            assert f'href="{"../" * (path.count("/") - 1)}"' in response.text
            assert "detail" in client.get(path).json()


def test_the_viewer_serves_tiles_only_of_the_files_that_were_scored(harness, stepper, scans):
    harness.spy.score_hook = lambda _: None
    stepper.start_service()
    harness.copy_slide(scans[0], "S1_A.svs")
    stepper.finish_case()
    tile_url = "/results/1/viewer/tiles/9/0_0.jpg"
    with stepper.serve_http() as client:
        page = client.get("/results/1?search=s").text
        assert 'href="../results/1/viewer/?search=s"' in page
        region_url = re.search(r'"\.\.(/results/1/viewer/regions/[^"]+)"', page)[1]
        assert client.get(region_url).content.startswith(b"\xff\xd8")
        assert 'href="../../../cases/1?search=s"' in client.get("/results/1/viewer/?search=s").text
        assert client.get(tile_url).content.startswith(b"\xff\xd8")
        assert client.get("/results/1/viewer/tiles/9/99_0.jpg").status_code == 404
        harness.copy_slide(scans[1], "S1_A.svs")
        assert client.get(tile_url).status_code == 410
        stepper.finish_case()
        assert client.get(tile_url).status_code == 410
        page = client.get("/results/1").text
        assert "<b>Superseded.</b>" in page and "/viewer/" not in page


def test_shadow_mode_sends_nothing_and_evaluate_joins_its_cases(
    harness, stepper, run_cli, tmp_path
):
    stepper.start_service(routing={"shadow": True})
    scores = {"S1_A": 0.1, "S1_B": 0.2, "S2_A": 0.3, "S3_A": 0.8, "S4_A": 0.25}
    stepper.finish_case(**scores, S5_A=ReasonCode.QC_FOCUS)
    assert stepper.find_rule_outs() == {"api", "results", "details", "table", "worklist"}
    assert not stepper.service.senders and not harness.execute_sql("SELECT * FROM outbox")
    with stepper.serve_http() as client:
        assert all(
            "Shadow mode" in client.get(path).text for path in ("/", "/cases/1", "/results/1")
        )
    (laboratory := tmp_path / "laboratory.csv").write_text(
        "PATIENT,MMR\nS1,pMMR\nS2,pMMR\nS3,dMMR\nS4,dMMR\nS5,dMMR\n"
    )
    options = ("--truth=MMR", "--positive=dMMR", "--score=isMSIH_MSIH", "--draws=100", "--json")
    output = run_cli("evaluate", harness.output_directory, "--clini-table", laboratory, *options)
    assert json.loads(output).items() >= {"n": 4, "positives": 2, "auroc": 0.75}.items()
    stepper.start_service()
    stepper.finish_case(S6_A=0.1)
    assert [message.accession for message in stepper.messages["mllp"]] == ["S6"]
    with pytest.raises(StainlineError, match="could not retract"):
        stepper.start_service(routing={"shadow": True})
