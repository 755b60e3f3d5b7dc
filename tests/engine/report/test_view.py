"""The server of `stainline view`, and its pages in Chromium."""

import base64
import json
import re
import shutil
import subprocess
import sys
from contextlib import closing
from urllib.parse import urlsplit

import httpx2
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from stainline.engine.common.errors import StainlineError
from stainline.engine.report.batch_server import BatchSite
from stainline.engine.report.details import read_details
from stainline.engine.report.source_locator import SourceLocator

VIEWER_PATH = "viewer/scan-a.svs/"


@pytest.fixture(scope="module")
def url(case_scores):
    command = [sys.executable, "-m", "stainline", "view", case_scores]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://\S+", process.stderr.readline())[0]
        finally:
            process.terminate()
        assert (process.stderr.read(), process.wait()) == ("", 0)


def find_elements(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def press_keys(browser, *keys):
    ActionChains(browser).send_keys(*keys).perform()


def focus_with_tab(browser, selector):
    for _ in range(30):
        press_keys(browser, Keys.TAB)
        if browser.execute_script("return document.activeElement.matches(arguments[0])", selector):
            return
    pytest.fail(f"Tab does not reach {selector}")


def wait_until(browser, condition):
    WebDriverWait(browser, 60, poll_frequency=0.1).until(lambda _: condition())


def read_view_box(browser):
    """Return the centre's x and y, and the height, in level-0 pixels."""
    box = find_elements(browser, "#overlay")[0].get_dom_attribute("viewBox") or "0 0 0 0"
    x, y, width, height = map(float, box.split())
    return x + width / 2, y + height / 2, height


def test_errors_are_pages_and_other_hosts_are_refused(url, run_cli, case_scores):
    with httpx2.Client(base_url=url, trust_env=False) as client:
        for path in ("absent.html", "slides.csv", f"{VIEWER_PATH}tiles/8/9_9.jpg", "viewer/x/"):
            response = client.get(path)
            assert response.status_code == 404 and "Page not found" in response.text
        response = client.get("viewer/low-a.h5/")  # It was extracted from tile images.
        assert response.status_code == 409 and "Page not available" in response.text
        assert client.get("", headers={"Host": "other.test"}).status_code == 403
    output = run_cli("view", case_scores, "--port", urlsplit(url).port, exit_code=1)
    assert "change --port" in output
    assert "has no slides.csv" in run_cli("view", case_scores.parent, exit_code=1)


def test_pages_follow_changes_of_the_results_and_the_slide(tmp_path, case_scores):
    scores = shutil.copytree(case_scores, tmp_path / "scores")
    with closing(BatchSite(scores, SourceLocator())) as site:
        assert b"MSS-AI" in site.get_resource("/").content
        shutil.rmtree(scores / "details/low-a.h5")
        assert b"MSS-AI" not in site.get_resource("/").content
        path = scores / "details/scan-a.svs/result.json"
        digest = read_details(path.parent).result.typed_provenance.content_digest
        path.write_text(path.read_text().replace(digest, "0" * 32))
        page = site.get_resource("/scan-a.svs.html").content.decode()
        assert "has changed since it was scored" in page and VIEWER_PATH not in page
        with pytest.raises(StainlineError, match="has changed since it was scored"):
            site.get_resource(f"/{VIEWER_PATH}tiles/8/0_0.jpg")


def test_the_keyboard_reaches_a_slide_and_returns_to_the_same_search(browser, url):
    def list_visible_cases():
        return [a.text for a in find_elements(browser, ".cases th a") if a.is_displayed()]

    browser.get(url)
    focus_with_tab(browser, "[name=search]")
    press_keys(browser, "-B")
    assert list_visible_cases() == ["mixed", "low"]
    press_keys(browser, Keys.TAB, Keys.DOWN)
    assert list_visible_cases() == ["mixed"]
    for selector, expected_title in (
        (".cases th a", "Case mixed"),
        ("#slides a", "mixed-a.h5"),
        ("#case-link", "Case mixed"),
        ("#index-link", "Batch monday"),
    ):
        focus_with_tab(browser, selector)
        press_keys(browser, Keys.ENTER)
        wait_until(browser, lambda title=expected_title: browser.title.startswith(title))
    wait_until(browser, lambda: list_visible_cases() == ["mixed"])
    assert find_elements(browser, "#matches")[0].text == "Showing 1 of 6 cases."
    find_elements(browser, ".groups .no-result")[0].click()
    assert len(list_visible_cases()) == 6


def test_the_viewer_jumps_zooms_and_switches_overlays(browser, url, case_scores):
    details = read_details(case_scores / "details/scan-a.svs")
    corners, (first, second, *_) = details.get_top_corners_px(), details.top_tiles

    def wait_for_tile(top):
        expected = pytest.approx(
            [corners[top.row][0] + 256.5, corners[top.row][1] + 256.5, 769.5], abs=2
        )
        wait_until(browser, lambda: read_view_box(browser) == expected)

    browser.get(f"{url}scan-a.svs.html")
    assert browser.execute_script("return [...document.images].every(i => i.naturalWidth)")
    browser.get_log("performance")
    find_elements(browser, ".tops a")[0].click()
    wait_for_tile(first)
    is_stained = """const canvas = document.querySelector("#slide canvas");
        const [red, green] = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height)
            .data.reduce((sums, value, index) => (sums[index % 4] += value, sums), [0, 0, 0, 0]);
        return red > 1.1 * green"""
    wait_until(browser, lambda: browser.execute_script(is_stained))
    focus_with_tab(browser, "#slide [role=application]")
    ActionChains(browser).key_down("=").pause(0.2).key_up("=").perform()
    wait_until(browser, lambda: read_view_box(browser)[2] < 760)
    press_keys(browser, "0")
    wait_until(browser, lambda: read_view_box(browser)[2] > 4 * 513)
    focus_with_tab(browser, "[name=layer]")
    for expected_title in ("Attention.", "Score."):
        press_keys(browser, Keys.DOWN)
        assert expected_title in find_elements(browser, "#controls")[0].text
        assert len(find_elements(browser, "#layers image:not([hidden])")) == 1
    focus_with_tab(browser, ".jumps a")
    press_keys(browser, Keys.TAB, Keys.ENTER)
    wait_for_tile(second)
    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = {e["params"]["request"]["url"] for e in events if e["method"].endswith("WillBeSent")}
    assert all(address.startswith((url, "data:")) for address in urls)
    assert any("/tiles/12/" in address for address in urls), "the full resolution"


def test_each_label_is_inside_its_own_tile(browser, url, case_scores):
    details = read_details(case_scores / "details/scan-a.svs")
    viewport = details.build_viewport()
    corners = viewport.compute_corners_px(details.tiles)
    browser.get(f"{url}scan-a.svs.html")
    labels = browser.execute_script(
        """return [...document.querySelectorAll("text.label")].map((text) => {
            const { x, y, width, height } = text.getBBox();
            return [text.textContent, [[x, y], [x + width, y + height]]];
        })"""
    )
    for top in details.top_tiles:
        [box] = [box for text, box in labels if top.label in text]
        offsets = box - corners[top.row]
        assert offsets.min() > 0 and offsets.max() < viewport.side_px


@pytest.mark.parametrize("width_px", [600, 768, 1280])
def test_no_page_is_wider_than_the_window(browser, url, width_px):
    metrics = {"width": width_px, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    try:
        for path in ("", "case-low.html", "scan-a.svs.html", VIEWER_PATH):
            browser.get(url + path)
            script = (
                "const root = document.documentElement; return root.scrollWidth - root.clientWidth"
            )
            assert browser.execute_script(script) == 0, path
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


@pytest.mark.parametrize(
    ("path", "expected_parts"),
    [
        ("", ["Test needed", "No test needed", "No result yet", "gap-absent", "Do the usual test"]),
        ("case-low.html", ["No test needed", "MSS-AI", "low-control", "Threshold", "Signature"]),
    ],
)
def test_the_index_and_a_case_print_on_one_page(browser, url, find_program, path, expected_parts):
    browser.get(url + path)
    pdf = browser.execute_cdp_cmd("Page.printToPDF", {"paperWidth": 8.27, "paperHeight": 11.69})
    command = [find_program("pdftotext"), "-", "-"]
    text = subprocess.check_output(command, input=base64.b64decode(pdf["data"])).decode()
    assert text.count("\f") == 1 and "All cases" not in text and "All groups" not in text
    assert [part for part in expected_parts if part not in text] == []
