"""The report pages, rendered in Chromium."""

import base64
import json
import os
import shutil
import subprocess

import pytest
from selenium.webdriver.common.by import By

from stainline.benchmarks.synthetic.slides import write_slide

SPECIAL_NAMES = [
    "<img src=x onerror=alert(1)><h2>\"'&amp;{{7*7}}.svs",
    "=SUM(A1) #?%41 javascript:ü.svs",
    os.fsdecode(b" not-text-\xff.svs"),
]


@pytest.fixture(scope="module")
def report(tmp_path_factory, run_cli, run_cli_in_process, bundle, slide, scene):
    directory = tmp_path_factory.mktemp("report")
    write_slide(directory / "in/large.svs", scene, mpp=0.499, grid_size=(12, 9))
    for name in SPECIAL_NAMES:
        shutil.copy(slide, directory / "in" / name)
    (directory / "table.csv").write_text("PATIENT,FILENAME\n<h2>=p1,large\n")
    table = ["--slide-table", directory / "table.csv"]
    run_cli_in_process(
        "score", bundle, directory / "in", *table, "-o", directory / "scores", exit_code=3
    )
    run_cli("report", directory / "scores", "--grad-cam")
    return directory / "scores/report"


def find_elements(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def test_maps_switch_with_no_error_and_no_request(browser, report):
    browser.get_log("performance")
    browser.get(url := (report / "large.svs.html").as_uri())
    screenshots = set()
    for label in find_elements(browser, "label[for]"):
        label.click()
        [visible] = [
            figure for figure in find_elements(browser, ".viewer figure") if figure.is_displayed()
        ]
        assert visible.get_attribute("class") == label.text.lower()
        assert visible.size["width"] == find_elements(browser, ".viewer")[0].size["width"]
        screenshots.add(visible.find_element(By.TAG_NAME, "svg").screenshot_as_base64)
    find_elements(browser, "#through")[0].click()
    screenshots.add(visible.find_element(By.TAG_NAME, "svg").screenshot_as_base64)
    assert len(screenshots) == 5, "slide, QC, attention, score, and the last one made translucent"
    assert browser.execute_script("return [...document.images].every(i => i.naturalWidth)")
    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requested = [
        e["params"]["request"]["url"] for e in events if e["method"].endswith("WillBeSent")
    ]
    assert [address for address in requested if not address.startswith("data:")] == [url]


def test_the_content_security_policy_blocks_scripts_and_other_files(browser, report, tmp_path):
    injected = '<script>document.title = "ran"</script><img id="other" src="other.png"></main>'
    shutil.copy(report / "large.svs.qc.png", tmp_path / "other.png")
    (tmp_path / "a.html").write_text(
        (report / "index.html").read_text().replace("</main>", injected)
    )
    browser.get((tmp_path / "a.html").as_uri())
    assert browser.title != "ran" and not find_elements(browser, "#other")[0].get_property(
        "naturalWidth"
    )
    assert "Content Security Policy" in str(browser.get_log("browser"))


def test_the_search_of_a_local_index_is_kept_while_a_case_is_open(browser, report):
    browser.get((report / "index.html").as_uri())
    find_elements(browser, "[name=search]")[0].send_keys("LARGE")
    [link] = [a for a in find_elements(browser, ".cases th a") if a.is_displayed()]
    link.click()
    assert find_elements(browser, "h1")[0].text == "Case <h2>=p1"
    find_elements(browser, "#index-link")[0].click()
    assert find_elements(browser, "#matches")[0].text == "Showing 1 of 4 cases."
    browser.execute_script("sessionStorage.clear()")


def test_markup_in_names_is_escaped(browser, report):
    browser.get((report / "index.html").as_uri())
    assert "<h2>=p1" in [link.text for link in find_elements(browser, ".cases th a")]
    links = {a.text: a.get_property("href") for a in find_elements(browser, ".slides a")}
    assert set(links) == {"large.svs", *SPECIAL_NAMES[:2], r"not-text-\udcff.svs"}
    for name, url in links.items():
        browser.get(url)
        assert (
            find_elements(browser, "h1")[0].text == name and browser.title == f"{name} · Stainline"
        )
        assert not find_elements(browser, "[onerror]") and find_elements(browser, "figure.slide")
    assert browser.get_log("browser") == []


def test_a_slide_prints_on_two_pages(browser, report, find_program):
    browser.get((report / "large.svs.html").as_uri())
    pdf = browser.execute_cdp_cmd("Page.printToPDF", {"paperWidth": 8.27, "paperHeight": 11.69})
    text = subprocess.check_output(
        [find_program("pdftotext"), "-", "-"], input=base64.b64decode(pdf["data"])
    )
    first, second = text.decode().split("\f")[:-1]
    assert all("large.svs" in page and "For research use only" in page for page in (first, second))
    assert all(
        part in first for part in ("Screening call", "Slide.", "QC.", "Attention.", "Score.")
    )
    assert all(part in second for part in ("Top tiles by", "Provenance", "Signature"))
