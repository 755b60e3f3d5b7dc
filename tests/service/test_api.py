"""The HTTP API and its access control."""

import dataclasses
import json
import socket

from prometheus_client.parser import text_string_to_metric_families

from stainline import __version__
from stainline.benchmarks.receivers import WebhookReceiver
from stainline.engine.common.storage import compute_content_digest
from stainline.service import settings as limits
from stainline.service.delivery.routing import DeliveryRouter

API, TOKEN = "/api/v1", "a-token-for-these-tests"


def get_metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def list_result_ids(receiver):
    return [json.loads(message.body)["result_id"] for message in receiver.accepted]


def test_an_upload_gives_a_status_a_result_and_a_report(harness, scans, scorer):
    with harness.run_http_server() as client:
        chunks = iter(scans[0].read_bytes().splitlines(keepends=True))
        response = client.put(f"{API}/uploads/ü 1.svs", content=chunks)
        assert response.status_code == 202
        harness.wait_for_state("ü 1.svs")
        status = client.get(f"{API}/slides/{response.json()['id']}").json()
        assert status["probabilities"] == scorer.score(scans[0]).probabilities
        assert client.get(f"{API}/slides", params={"search": "Ü"}).json() == [status]
        assert client.get(f"{API}/slides", params={"search": "%"}).json() == []
        url = f"{API}/results/{status['result_id']}"
        provenance = client.get(url).json()["result"]["provenance"]
        assert provenance["content_xxh3"] == compute_content_digest(
            [harness.output_directory / "uploads/ü 1.svs"]
        )
        assert (provenance["bundle"], provenance["stainline"]) == (scorer.info.digest, __version__)
        assert provenance["backend"] == "openvino" and "openvino 20" in provenance["libraries"]
        report = client.get(f"{url}/report").text
        assert status["calls"]["isMSIH"] in report and "No pictures" not in report
        assert "<b>Superseded" not in report
        assert get_metrics(client)["stainline_slides", "scored"] == 1

        client.put(f"{API}/uploads/ü 1.svs?rescan=true", content=scans[1].read_bytes())
        assert client.get(url).json()["current"] is False
        assert "<b>Superseded.</b>" in client.get(f"{url}/report").text
        harness.wait_for_state("ü 1.svs", result_count=2)
        assert [period["slides"] for period in client.get(f"{API}/drift").json()["periods"]] == [1]
        assert client.get(f"{API}/results/99").status_code == 404
        assert client.get(f"{API}/slides/{2**70}").status_code == 422


def test_a_submitted_path_must_be_in_an_allowed_directory(harness, scans, tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    (allowed / "link.svs").symlink_to(scans[0])
    for path in (allowed / "a.svs", tmp_path / "allowed-not.svs"):
        path.write_bytes(scans[0].read_bytes())
    (allowed / "tiles").mkdir()
    (allowed / "tiles/0.jpg").symlink_to(scans[0])
    with harness.run_http_server(allowed_directories=(allowed,)) as client:

        def submit_path(path, **fields):
            return client.post(f"{API}/slides", json={"path": str(path), **fields})

        outside = ("link.svs", "tiles", "../allowed-not.svs", "../absent.svs")
        for path in (*(allowed / name for name in outside), tmp_path / "allowed-not.svs", "a.svs"):
            assert submit_path(path).status_code == 403, path
        for path in (allowed / "absent.svs", f"{allowed}/\0"):
            assert submit_path(path).status_code == 422
        invalid_utf8 = {
            "content": rb'{"path": "/\udcff"}',
            "headers": {"Content-Type": "application/json"},
        }
        assert client.post(f"{API}/slides", **invalid_utf8).status_code in (403, 422)
        assert not harness.get_slides()
        assert submit_path(allowed / "a.svs", urgent=True).status_code == 202
        first = harness.wait_for_state("a.svs")
        assert submit_path(allowed / "a.svs").json()["result_id"] == first.result_id
        submit_path(allowed / "a.svs", again=True)
        assert harness.wait_for_state("a.svs").since > first.since and harness.spy.scored_names == [
            "a.svs"
        ]


def test_an_urgent_submission_gives_a_watched_slide_priority(harness, scans, monkeypatch):
    monkeypatch.setattr("stainline.service.queue.claim_job", lambda _: None)
    paths = [harness.copy_slide(scans[0], name) for name in ("a.svs", "b.svs")]
    with harness.run_http_server() as client:
        harness.wait_for_state("a.svs", "queued"), harness.wait_for_state("b.svs", "queued")
        client.post(f"{API}/slides", json={"path": str(paths[1]), "urgent": True})
        waiting = client.get(f"{API}/slides?show=waiting").json()
        assert [slide["slide"] for slide in waiting] == ["b.svs", "a.svs"]
        monkeypatch.setattr(limits, "MAX_PENDING_SUBMISSIONS", 1)
        assert client.post(f"{API}/slides", json={"path": str(paths[0])}).status_code == 429
        assert client.put(f"{API}/uploads/c.svs", content=b"1").status_code == 429


def test_a_bad_upload_keeps_and_replaces_nothing(harness, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UPLOAD_BYTES", 100)
    monkeypatch.setattr(limits, "MAX_CONCURRENT_UPLOADS", 1)
    with harness.run_http_server() as client:

        def upload_slide(name, content=b"1"):
            return client.put(f"{API}/uploads/{name}", content=content).status_code

        assert upload_slide("a.svs", b"first") == upload_slide("a.svs", b"first") == 202
        assert upload_slide("a.svs", b"another patient's") == 409
        for name in (".a.svs", "a.exe", "a.mrxs", "a%00.svs", "..%5Ca.svs", "a" * 300 + ".svs"):
            assert upload_slide(name) == 422, name
        assert upload_slide("..%2Fa.svs") == 404 and upload_slide("a.svs", b"") == 422
        assert (
            upload_slide("a.svs", bytes(101)) == upload_slide("a.svs", iter([bytes(60)] * 2)) == 413
        )
        with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
            head = f"PUT {API}/uploads/a.svs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9"
            connection.sendall(f"{head}\r\n\r\nhalf".encode())
            harness.wait_until(lambda: list(harness.output_directory.glob("uploads/.*")))
            assert (upload_slide("a.svs"), upload_slide("b.svs")) == (409, 429)
        harness.wait_until(lambda: not list(harness.output_directory.glob("uploads/.*")))
        monkeypatch.setattr(limits, "MIN_FREE_BYTES", 10**18)
        assert upload_slide("b.svs") == 507
        assert client.post(f"{API}/slides", json={"path": "a" * 70_000}).status_code == 413
    assert {p.name: p.read_bytes() for p in harness.output_directory.glob("uploads/*")} == {
        "a.svs": b"first"
    }


def test_cross_site_requests_are_rejected(harness):
    foreign_headers = [
        {"Host": "rebound.test"},
        {"Host": "localhost.rebound.test:80", "Origin": "http://localhost.rebound.test:80"},
        {"Origin": "http://other.test"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"},
    ]
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    with harness.run_http_server() as client:
        for headers in foreign_headers:
            assert client.get(f"{API}/slides", headers=headers).status_code == 403, headers
        for headers in (*foreign_headers, link):
            assert (
                client.put(f"{API}/uploads/a.svs", content=b"1", headers=headers).status_code == 403
            )
        for headers in (link, {"Host": "localhost:1"}, {"Host": "[::1]:1"}):
            assert client.get("/", headers=headers).status_code == 200
    assert not harness.get_slides()


def test_every_route_except_health_requires_the_token(harness):
    with harness.run_http_server(token=TOKEN) as client:
        for path in ("/", "/ready", "/metrics", "/openapi.json", f"{API}/slides"):
            for bad_headers in (
                {},
                {"Authorization": "Bearer no"},
                {"Authorization": b"Basic \xff"},
            ):
                assert client.get(path, headers=bad_headers).status_code == 401
            assert client.get(path, auth=("anyone", TOKEN)).status_code == 200
        remote_headers = {"Authorization": f"Bearer {TOKEN}", "Host": "edge.test"}
        assert client.get("/", headers=remote_headers).status_code == 200
        assert (
            client.get("/", headers=remote_headers | {"Origin": "http://other.test"}).status_code
            == 403
        )
        assert client.get("/health").status_code == 200


def test_openapi_and_readiness(harness):
    with harness.run_http_server() as client:
        paths = client.get("/openapi.json").json()["paths"]
        assert "application/octet-stream" in str(paths[API + "/uploads/{name}"]["put"])
        operation_ids = {op["operationId"] for path in paths.values() for op in path.values()}
        assert operation_ids == {
            "submit_api_v1_slides_post",
            "upload_api_v1_uploads__name__put",
            "list_slides_api_v1_slides_get",
            "status_api_v1_slides__slide_id__get",
            "result_api_v1_results__result_id__get",
            "report_api_v1_results__result_id__report_get",
            "undelivered_api_v1_undelivered_get",
            "dismiss_api_v1_undelivered__channel___message_id__delete",
            "drifting_api_v1_drift_get",
            "restart_api_v1_drift_delete",
            "list_cases_api_v1_cases_get",
            "acknowledge_case_api_v1_cases__case_id__acknowledge_post",
            "retry_slide_api_v1_slides__slide_id__retry_post",
            "list_events_api_v1_audit_get",
            "health_health_get",
            "ready_ready_get",
            "prometheus_metrics_get",
        }
        assert client.get("/docs").status_code == client.get("/redoc").status_code == 404
        assert client.get("/ready").status_code == 200
        harness.watch_directory.rmdir()
        harness.wait_until(lambda: client.get("/ready").status_code == 503)
        assert get_metrics(client)["stainline_ready",] == 0 and "Not ready" in client.get("/").text


def test_an_unusable_gpu_is_a_warning_and_the_service_stays_ready(harness):
    with harness.run_http_server() as client:
        assert client.get("/ready").json()["warnings"] == []
        error = "Using the CPU, since a GPU cannot be used: no driver"
        harness.spy.info = dataclasses.replace(harness.spy.info, gpu_error=error)
        assert client.get("/ready").json() == {"ready": True, "problems": [], "warnings": [error]}
        assert error in client.get("/").text


def test_a_rescan_is_delivered_as_a_correction_and_a_held_message_shows(harness, scans):
    with WebhookReceiver() as receiver:
        delivery = DeliveryRouter(webhook=receiver.url, accession=r"(S\d+)\.svs")
        with harness.run_http_server(delivery=delivery, case_timeout_s=0) as client:
            for count, scan in enumerate(scans, 1):
                client.put(f"{API}/uploads/S1.svs?rescan=true", content=scan.read_bytes())
                harness.wait_until(lambda count=count: count in list_result_ids(receiver))
            harness.copy_slide(scans[0], "nameless.svs")
            harness.wait_for_state("nameless.svs")
            assert get_metrics(client)["stainline_undelivered", "webhook", "held"] == 1
            [held] = client.get(f"{API}/undelivered").json()[0]["problems"]
            assert held["id"] in client.get("/").text
            assert (
                client.delete(f"{API}/undelivered/{held['channel']}/{held['id']}").status_code
                == 204
            )
            assert held["id"] not in client.get("/").text
    first, *later = ((m.accession, m.correction) for m in receiver.accepted)
    assert (first, set(later)) == (("S1", False), {("S1", True)})
