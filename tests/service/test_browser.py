"""The worklist in Chromium."""

import json
import threading
import time
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
import pytest
from msgspec.structs import replace
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.report.case_view import CaseGroup
from stainline.service import drift
from stainline.service.database import Database

MARKUP_NAME = "<img src=x onerror=alert(1)>\"'&amp;{{7*7}} #?.svs"


def find_elements(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def list_case_names(browser, group=""):
    script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)"
    return browser.execute_script(script, f"{group and '#' + group} .cases th a")


def read_text(browser, selector="main"):
    return browser.execute_script("return document.querySelector(arguments[0]).innerText", selector)


def follow_link(harness, browser, text):
    before = browser.current_url
    browser.find_element(By.LINK_TEXT, text).click()
    harness.wait_until(lambda: browser.current_url != before and find_elements(browser, "main"))


def press_keys(browser, *keys):
    ActionChains(browser).send_keys(*keys).perform()


def press_tab_until(browser, accessible_name):
    for _ in range(40):
        press_keys(browser, Keys.TAB)
        if browser.switch_to.active_element.accessible_name.strip() == accessible_name:
            return
    pytest.fail(f"the keyboard does not reach {accessible_name!r}")


def wait_for_text(harness, browser, text, selector="main"):
    """Trigger the page's own update, instead of waiting for its timer."""

    def has_text():
        browser.execute_script("document.dispatchEvent(new Event('visibilitychange'))")
        time.sleep(0.2)
        return text in read_text(browser, selector)

    harness.wait_until(has_text)


@pytest.fixture
def client(stepper, browser):
    """A service with a case in each group."""
    stepper.start_service()
    stepper.write_slide(f"S4_{MARKUP_NAME}", ReasonCode.QC_FOCUS)
    stepper.finish_case(S1_A=0.1, S2_A=0.9, S2_B=0.1, S3_A=ReasonCode.MISSING_RESOLUTION)
    with stepper.serve_http() as client:
        browser.get_log("performance"), browser.get_log("browser")
        browser.get(str(client.base_url))
        yield client
        browser.get("about:blank")


def test_links_keep_the_search_and_the_filter(harness, browser, client):
    groups = {group: list_case_names(browser, group) for group in CaseGroup}
    assert groups == {"test-needed": ["S2"], "no-test-needed": ["S1"], "no-result": ["S4", "S3"]}
    follow_link(harness, browser, "Needs action")
    assert list_case_names(browser) == ["S2", "S4", "S3"]
    browser.find_element(By.ID, "search").send_keys(MARKUP_NAME[1:-3].upper(), Keys.ENTER)
    harness.wait_until(lambda: list_case_names(browser) == ["S4"])
    worklist_url = browser.current_url
    for text in ("S4", f"S4_{MARKUP_NAME}", "Case S4", "All cases"):
        follow_link(harness, browser, text)
        assert "out of focus" in read_text(browser) and not find_elements(browser, "[onerror]")
    assert unquote(browser.current_url) == unquote(worklist_url) and "show=action" in worklist_url
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = {e["params"]["request"]["url"] for e in events if e["method"].endswith("WillBeSent")}
    assert all(url.startswith((str(client.base_url), "data:")) for url in urls)
    assert browser.get_log("browser") == []


def test_actions_work_by_keyboard_and_update_the_page_in_place(harness, stepper, browser, client):
    browser.execute_script("window.isSameDocument = true")
    press_tab_until(browser, "Acknowledge S2")
    press_keys(browser, Keys.ENTER)
    harness.wait_until(lambda: "Acknowledged" in read_text(browser, "#test-needed"))
    press_tab_until(browser, "Microns per pixel")
    press_keys(browser, "0.2")
    stepper.finish_case(S5_A=ReasonCode.MISSING_RESOLUTION)
    wait_for_text(harness, browser, "S5_A.svs")
    press_keys(browser, "5", Keys.ENTER)
    harness.wait_until(lambda: read_text(browser, "#outcome") == "S3_A.svs is queued again.")
    stepper.finish_case()
    wait_for_text(harness, browser, "S3", "#no-test-needed")
    assert harness.get_slides()["S3_A.svs"].probabilities["isMSIH_MSIH"] == pytest.approx(0.25)
    assert browser.find_element(By.NAME, "mpp").get_property("value") == ""
    (harness.watch_directory / f"S4_{MARKUP_NAME}").unlink()
    assert browser.execute_script("return window.isSameDocument")
    follow_link(harness, browser, "S4")
    browser.find_element(By.XPATH, "//button[.='Retry']").send_keys(Keys.ENTER)
    harness.wait_until(lambda: "cannot be reached" in read_text(browser, "#outcome"))


def test_a_page_reports_a_lost_connection_and_keeps_its_input(harness, stepper, browser):
    stepper.start_service()
    with stepper.serve_http() as client:
        browser.get(str(client.base_url))
        assert str(harness.watch_directory) in read_text(browser, "#first-step")
        assert "Next step" in read_text(browser, "#first-step")
        (search := browser.find_element(By.ID, "search")).send_keys("S24")
    message = browser.find_element(By.ID, "connection")
    harness.wait_until(message.is_displayed)
    stepper.finish_case(S1_A=0.1)
    with stepper.serve_http(client.base_url.port):
        wait_for_text(harness, browser, "S1_A.svs")
        assert not message.is_displayed()
        assert browser.switch_to.active_element == search and search.get_property("value") == "S24"
        browser.get("about:blank")


@pytest.mark.parametrize("path", ["/results/1", "/api/v1/results/1/report"])
def test_an_open_report_says_that_it_is_superseded(harness, stepper, browser, path):
    stepper.start_service()
    stepper.finish_case(S1_A=0.1)
    with stepper.serve_http() as client:
        browser.get(str(client.base_url.join(path)))
        assert "MSS-AI" in read_text(browser) and "Superseded" not in read_text(browser)
        stepper.finish_case(S1_B=0.9)
        wait_for_text(harness, browser, "Superseded: the call has changed")
        stepper.finish_case(S1_A=0.2)
        wait_for_text(harness, browser, "Its call (isMSIH: MSS-AI) was retracted")
        browser.get("about:blank")


def test_nothing_is_cut_off_in_a_narrow_window_or_in_print(browser, client):
    script = """const width = document.documentElement.clientWidth;
    return [...document.querySelectorAll("main :is(td, tbody th, a, button, input)")]
        .filter(each => each.getBoundingClientRect().right > width).length"""
    try:
        for path in ("/", "/cases/3", "/results/1"):
            browser.get(str(client.base_url.join(path)))
            for width in (1280, 820, 600):
                metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
                browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
                assert browser.execute_script(script) == 0, (path, width)
        browser.get(str(client.base_url))
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
        assert "Rescan the slide." in read_text(browser) and "Acknowledge" not in read_text(browser)
    finally:
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": ""})
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_drift_shows_until_its_period_is_restarted(harness, browser, scans, scorer):
    usual = replace(scorer.score(scans[0]), provenance={"scanner": "<b>SS1"})
    with (
        harness.run_http_server() as client,
        closing(Database(harness.output_directory)) as database,
    ):
        with database.begin_transaction():
            for number, noise in enumerate(np.random.default_rng(0).random(260).tolist()):
                score = 0.1 * noise + 0.8 * (number >= 200)
                result = replace(usual, probabilities={"isMSIH_MSIH": score})
                drift.record_result(database, number, result)
        browser.get(str(client.base_url))
        assert "Drift on <b>SS1: isMSIH score" in find_elements(browser, ".drift")[0].text
        assert 'stainline_drift_alarms{scanner="<b>SS1"} 1.0' in client.get("/metrics").text
        [alarm] = client.get("/api/v1/drift").json()["alarms"]
        client.delete("/api/v1/drift", params={"scanner": alarm["scanner"]}).raise_for_status()
        browser.refresh()
        assert not find_elements(browser, ".drift")


def test_a_page_of_another_site_gets_nothing(harness, browser, scans, tmp_path):
    script = """const [url, path, done] = arguments, body = JSON.stringify({path, again: true});
    Promise.allSettled([
        fetch(url),
        fetch(url, {method: "POST", body, mode: "no-cors"}),
        fetch(url, {method: "POST", body, headers: {"Content-Type": "application/json"}}),
    ]).then(all => done(all.map(each => each.value?.ok ?? false)))"""
    (site := tmp_path / "site").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=site)
    with (
        harness.run_http_server(allowed_directories=(scans[0].parent,)) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), handler) as other,
    ):
        threading.Thread(target=other.serve_forever, args=(0.01,), daemon=True).start()

        def send_requests(page, url):
            browser.get(page)
            return browser.execute_async_script(script, url, str(scans[0]))

        service_url, rebound_url = (
            f"http://{h}:{client.base_url.port}" for h in ("127.0.0.1", "other.test")
        )
        for host in ("other.test", "127.0.0.1"):
            assert not any(
                send_requests(f"http://{host}:{other.server_port}", f"{service_url}/api/v1/slides")
            )
        other.shutdown()
        assert not any(send_requests(f"{rebound_url}/health", "/api/v1/slides"))
        assert not harness.get_slides()
        assert send_requests(f"{service_url}/health", "/api/v1/slides") == [True, False, True]
