"""A report's content, its handling of missing or damaged inputs, and the files that it replaces."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest
from bs4 import BeautifulSoup
from PIL import Image

from stainline.benchmarks.synthetic.slides import write_slide
from stainline.engine.common import worker_process
from stainline.engine.inputs.discovery import find_single_source
from stainline.engine.report.details import read_details
from stainline.engine.report.layers import QC_KIND_COLOURS
from stainline.engine.report.page import render_linked_page, slide_page

STORED = Path(__file__).parents[2] / "stored/format-1"
CALLS = ("MSS-AI", "Undetermined")


def read_page(path):
    return BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")


def get_text(page, selector="main"):
    return " ".join(page.select_one(selector).get_text().split())


def edit_result(path, **changes):
    record = json.loads(path.read_text())
    record["result"] |= changes
    path.write_text(json.dumps(record))
    if calls := changes.get("calls"):
        table = path.parents[2] / "slides.csv"
        table.write_text(re.sub("|".join(CALLS), calls["isMSIH"], table.read_text()))


@pytest.fixture
def scores(tmp_path, run_score, bundle, slide):
    (tmp_path / "in").mkdir()
    run_score(bundle, shutil.copy(slide, tmp_path / "in"), "-o", tmp_path / "scores")
    return tmp_path / "scores"


@pytest.mark.parametrize(
    ("threshold", "origin", "call", "expected"),
    [
        (0.2, "training", "Undetermined", "0.300, is at or above the threshold, 0.200"),
        (0.30001, "site", "MSS-AI", "0.30000, is below the threshold, 0.30001"),
        (None, "training", "Undetermined", "has no threshold"),
    ],
)
def test_the_call_and_its_threshold(tmp_path, run_cli, scores, threshold, origin, call, expected):
    (tmp_path / "in/one.svs").unlink()  # Without pictures, no worker has to start.
    rule = {"positive": "MSIH", "threshold": threshold, "origin": origin, "source": origin}
    outcome = {"calls": {"isMSIH": call}, "probabilities": {"isMSIH_MSIH": 0.3}}
    edit_result(scores / "details/one.svs/result.json", rules={"isMSIH": rule}, **outcome)
    run_cli("report", scores)
    page = read_page(scores / "report/one.svs.html")
    assert get_text(page, ".call") == call and expected in get_text(page, ".verdict")
    assert ("was set at this site" in get_text(page)) == (origin == "site")
    assert "Not done" in get_text(page, ".checks") and "For research use only" in get_text(
        page, "header"
    )
    index = read_page(scores / "report/index.html")
    assert get_text(index, ".cases .tag") == call
    assert "Do not rely" not in get_text(index) + get_text(page)
    page.select_one("nav").decompose()
    standalone = BeautifulSoup(slide_page(scores / "details/one.svs"), "html.parser")
    assert get_text(standalone) == get_text(page) and not standalone.select("a")


def test_every_row_gets_a_page_and_only_a_scored_one_a_call(
    tmp_path, run_cli, run_cli_in_process, read_rows, bundle, slide, scene, write_tiff
):
    inputs = tmp_path / "private directory"
    write_tiff(inputs / "glass.svs", np.full((1100, 1100, 3), 244, np.uint8))
    write_slide(inputs / "index.svs", scene, mpp=0.499, grid_size=(12, 9))
    for name in ("crumb.svs", "twice.svs", "more/twice.svs"):
        (inputs / name).parent.mkdir(exist_ok=True)
        shutil.copy(slide, inputs / name)
    (tmp_path / "table.csv").write_text("PATIENT,FILENAME\np1,index\np2,crumb\n")
    arguments = [inputs, inputs / "gone.svs", "--slide-table", tmp_path / "table.csv"]
    run_cli_in_process("score", bundle, *arguments, "-o", tmp_path / "s", exit_code=3)
    run_cli("report", tmp_path / "s", "-o", tmp_path / "r")
    index, table = read_page(tmp_path / "r/index.html"), read_rows(tmp_path / "s/slides.csv")
    links = index.select(".slides a")
    assert len({link["href"] for link in links}) == 6
    assert {row["status"] for row in table.values()} == {"scored", "not-assessable", "failed"}
    for link in links:
        page, row = read_page(tmp_path / "r" / link["href"]), table[link.text]
        assert "private directory" not in str(page) + str(index) and tmp_path.name not in str(page)
        if row["status"] == "scored":
            assert get_text(page, ".call") == row["isMSIH_call"]
            assert len(page.select(".tops img")) == 10 and page.select(".checks tr.passed")
        else:
            assert "Reason: " in get_text(page, ".verdict") and "Action: " in get_text(
                page, ".verdict"
            )
            assert get_text(page).count("Action: ") == 1
            assert not page.select(".gauge, .tops, .score, .attention")
            assert not any(call in get_text(page) for call in ("MSS-AI", "Undetermined"))
    assert table["crumb.svs"]["isMSIH_MSIH"], "it has a score, which its report withholds"
    assert "isMSIH" not in (tmp_path / "r/crumb.svs.geojson").read_text()
    assert "Action: Choose another block" in get_text(
        read_page(tmp_path / "r/crumb.svs.html"), ".verdict"
    )
    assert read_page(tmp_path / "r/glass.svs.html").select("figure.slide")
    assert [tag.text for tag in index.select(".tag")] == [table["index.svs"]["isMSIH_call"]]
    assert get_text(index, "#slide-counts") == "6 slides: 1 scored, 5 not scored."
    assert len(index.select("#no-result tbody tr")) == 5


def test_the_qc_map_shows_the_pen(tmp_path, run_cli, run_cli_in_process, bundle, scene, write_tiff):
    pixels = scene[:1536, :1536].copy()
    pixels[1024:, 512:1024] = pixels[1024:, 512:1024] * (0.1, 0.7, 0.4)
    run_cli_in_process(
        "score", bundle, write_tiff(tmp_path / "a.svs", pixels), "-o", tmp_path, exit_code=3
    )
    run_cli("report", tmp_path)
    image = np.array(Image.open(tmp_path / "report/a.svs.qc.png").convert("RGB"))
    centre = np.argwhere((image == QC_KIND_COLOURS["pen"]).all(axis=2)).mean(axis=0) / len(image)
    assert centre == pytest.approx([5 / 6, 1 / 2], abs=0.02)
    features = json.loads((tmp_path / "report/a.svs.geojson").read_text())["features"]
    [pen] = [f for f in features if "QC pen" in str(f["properties"])]
    assert pen["geometry"]["coordinates"][0][0] == [512, 1024]
    assert "pen: 1" in get_text(read_page(tmp_path / "report/a.svs.html"), ".key")


def test_pictures_come_only_from_the_slide_that_was_scored(tmp_path, run_cli, scores, scene):
    def count_pictures(*options):
        output = run_cli("report", scores, *options)
        page = read_page(scores / "report/one.svs.html")
        assert page.select("figure.score") and (scores / "report/one.svs.geojson").exists()
        assert bool(page.select(".tops img")) == (scores / "report/one.svs.slide.jpg").exists()
        return len(page.select(".tops img")), output + get_text(page)

    assert count_pictures()[0] == 10
    (tmp_path / "in").rename(tmp_path / "moved")
    count, output = count_pictures("--grad-cam")
    assert count == 0 and output.count("was not found") == output.count("No Grad-CAM") == 2
    write_slide(tmp_path / "in/one.svs", scene[::-1], mpp=0.499, grid_size=(3, 2))
    count, output = count_pictures()
    assert count == 0 and "has changed since it was scored" in output
    assert count_pictures("--slides", tmp_path / "moved")[0] == 10


def test_a_feature_file_gets_pictures_from_its_slide(
    tmp_path, run_cli, run_cli_in_process, run_score, bundle, slide
):
    run_cli_in_process("extract", bundle, shutil.copy(slide, tmp_path), "-o", tmp_path)
    run_score(bundle, tmp_path / "one.h5", "-o", tmp_path / "s")
    run_cli("report", tmp_path / "s", "--grad-cam")
    assert len(read_page(tmp_path / "s/report/one.h5.html").select(".tops img")) == 20
    assert (tmp_path / "s/report/one.h5.geojson").exists(), "the feature file records its slide"
    for name in ("one.svs", "one.h5"):
        (tmp_path / name).unlink()
    run_cli("report", tmp_path / "s")
    page = read_page(tmp_path / "s/report/one.h5.html")
    assert page.select("figure.score") and "No pictures of the tissue" in get_text(page, ".lacks")


def test_tumour_only_tiles_with_positions_in_microns(tmp_path, run_cli, scores):
    (tmp_path / "in/one.svs").unlink()
    edit_result(scores / "details/one.svs/result.json", tiles=3, provenance={"tile_um": "448"})
    (scores / "details/one.svs/tiles.csv").write_text(
        "tile,x_um,y_um,tumour,isMSIH_attention,isMSIH_score\n"
        "0,0,0,0.9,0.7,0.2\n1,896,0,0.1,0,0.99\n2,1792,896,0.8,0.3,0.6\n"
    )
    run_cli("report", scores)
    covered = {
        name: np.count_nonzero(
            Image.open(scores / f"report/one.svs.{name}.png").convert("LA").getchannel("A")
        )
        for name in ("tumour", "isMSIH-score")
    }
    assert covered["tumour"] * 2 == covered["isMSIH-score"] * 3 > 0
    page = read_page(scores / "report/one.svs.html")
    assert (
        "x 1792, y 896 µm" in get_text(page, ".tops figure")
        and len(page.select(".tops figure")) == 4
    )
    assert "No GeoJSON" in get_text(page, ".lacks") and not [*scores.glob("report/*.geojson")]


def test_format_1_results_get_pages(tmp_path, run_cli):
    run_cli("report", STORED / "scores", "-o", tmp_path)
    page = read_page(tmp_path / "tiles.html")
    assert get_text(page, ".call") == "Undetermined" and "isMSIH_MSIH: 0.517" in get_text(page)
    assert "does not record its threshold" in get_text(page) and "No maps" in get_text(page)
    options = ["--slides", STORED / "tiles", "--bundle", STORED / "bundle", "--grad-cam"]
    run_cli("report", STORED / "scores", "-o", tmp_path, *options)
    assert "no slide" in find_single_source(tmp_path).error, "its heatmaps are not tiles"
    page = read_page(tmp_path / "tiles.html")
    assert "The MSIH score" in get_text(page) and len(page.select(".tops img")) == 8


def test_a_format_1_rule_out_without_tumour_evidence_is_marked_unreliable(tmp_path, run_cli):
    scores = shutil.copytree(STORED / "scores", tmp_path / "scores")
    probabilities = {"isMSIH_MSIH": 0.0, "isMSIH_nonMSIH": 1.0}
    path = scores / "details/tiles/result.json"
    edit_result(path, calls={"isMSIH": "MSS-AI"}, probabilities=probabilities)
    (scores / "patients.csv").write_text(
        "PATIENT,status,reason,slides,tiles,isMSIH_MSIH,isMSIH_nonMSIH,isMSIH_call\n"
        "single,scored,,1,2,0,1,MSS-AI\npooled,scored,,2,4,0,1,MSS-AI\n"
        "above,scored,,2,4,1,0,Undetermined\n"
    )
    run_cli("report", scores, "--bundle", STORED / "bundle")
    index, page = read_page(scores / "report/index.html"), read_page(scores / "report/tiles.html")
    rows = {row.th.text: row for row in index.select("#test-needed tbody tr")}
    assert get_text(index, "#slides a") == "tiles"
    for name in ("single", "pooled"):
        assert get_text(rows[name], ".tag") == "MSS-AI (unreliable)"
        assert "Do not rely on this call" in rows[name].text
    assert get_text(rows["above"], ".tag") == "Undetermined" and "rely" not in rows["above"].text
    assert "Do not rely on this call" in get_text(page) and "no need" not in get_text(page)
    assert not index.select(".ruled-out") and not page.select(".ruled-out")

    edit_result(path, tumour_confirmed=True)
    run_cli("report", scores, "--bundle", STORED / "bundle")
    index = read_page(scores / "report/index.html")
    assert len(index.select("#no-test-needed .ruled-out")) == 2 and "rely" not in get_text(index)

    table = scores / "patients.csv"
    table.write_text(table.read_text().replace("pooled,scored,,2,4,0,", "pooled,scored,,2,4,nan,"))
    output = run_cli("report", scores, "--bundle", STORED / "bundle", exit_code=3)
    assert "pooled: its row in patients.csv does not agree" in output


@pytest.fixture
def score_with_faults(tmp_path, crashing_decoder, run_cli_in_process, bundle, slide):
    """Score copies of the slide and `tmp_path/in` in this process, where no fault is injected."""
    (tmp_path / "in").mkdir()

    def score_copies(*names):
        for name in names:
            shutil.copy(slide, tmp_path / "in" / name)
        inputs = sorted((tmp_path / "in").iterdir())
        run_cli_in_process("score", bundle, *inputs, "--no-qc", "-o", tmp_path / "scores")
        return tmp_path / "scores"

    return score_copies


def test_a_decoder_crash_removes_only_that_inputs_pictures(
    tmp_path, monkeypatch, run_cli, score_with_faults, scene
):
    (tmp_path / "in/tiles").mkdir()
    Image.fromarray(scene[:256, :256]).save(tmp_path / "in/tiles/crash.jpg")
    # Only Grad-CAM imports the preprocessor, and grad-cam.svs is the first input of a new worker.
    scores = score_with_faults("crash.svs", "grad-cam.svs", "intact.svs")
    (tmp_path / "in").rename(tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    output = run_cli("report", "scores", "--slides", "moved", "--grad-cam")
    for name, image_count, omission in (
        ("crash.svs", 0, "No pictures of the tissue"),
        ("tiles", 0, "No pictures of the tissue"),
        ("grad-cam.svs", 10, "No Grad-CAM"),
    ):
        page = read_page(scores / f"report/{name}.html")
        message = f"{omission}: the decoder crashed (Segmentation fault)"
        assert message in get_text(page, ".lacks") and f"{name}: {message}" in output
        assert get_text(page, ".call") in CALLS and len(page.select(".tops img")) == image_count
    assert read_page(scores / "report/crash.svs.html").select("figure.score")
    assert len(read_page(scores / "report/intact.svs.html").select(".tops img")) == 20


def test_slide_page_survives_a_crash_or_hang_and_leaves_no_process(monkeypatch, score_with_faults):
    details = score_with_faults("crash.svs", "hang.svs") / "details"
    children = set(psutil.Process().children())
    assert "the decoder crashed (Segmentation fault)" in slide_page(details / "crash.svs")
    monkeypatch.setattr(worker_process, "DEFAULT_STALL_TIMEOUT_S", 3)
    assert "the decoder made no progress for 3 s" in slide_page(details / "hang.svs")
    assert set(psutil.Process().children()) <= children


def test_a_rerun_replaces_only_unedited_report_files(tmp_path, run_cli, run_score, bundle, scores):
    report_directory = scores / "report"
    run_cli("report", scores)
    (report_directory / "one.svs.pdf").write_text("signed")
    (report_directory / "one.svs.geojson").write_text("edited")
    before = {file: file.read_bytes() for file in report_directory.iterdir()}
    assert "one.svs.geojson was not written by" in run_cli("report", scores, exit_code=1)
    assert {file: file.read_bytes() for file in report_directory.iterdir()} == before
    (tmp_path / "in/one.svs").rename(tmp_path / "in/two.svs")
    run_score(bundle, tmp_path / "in", "-o", scores, "--overwrite")
    run_cli("report", scores)
    assert sorted(file.read_text() for file in report_directory.glob("one.*")) == [
        "edited",
        "signed",
    ]
    assert (report_directory / "two.svs.html").exists()
    (tmp_path / "index.html").write_text("mine")
    assert "index.html was not written by" in run_cli("report", scores, "-o", tmp_path, exit_code=1)
    assert "has no slides.csv" in run_cli("report", tmp_path / "in", exit_code=1)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("result.json", lambda text: text[:99]),
        ("result.json", lambda text: text.replace('"scored"', '"failed"')),
        ("result.json", lambda text: re.sub('"isMSIH": "[^"]+"', '"isMSIH": "WT-AI"', text)),
        ("result.json", lambda text: text.replace('"0.499 x 0.499"', '"fine"')),
        ("tiles.csv", lambda text: "\n".join(text.splitlines()[:-1])),
        ("tiles.csv", lambda text: text.rpartition(",")[0] + ",nan"),
    ],
)
def test_damaged_details_give_a_page_without_a_call(run_cli, scores, file, damage):
    path = scores / "details/one.svs" / file
    path.write_text(damage(path.read_text()))
    assert file in run_cli("report", scores, exit_code=3)
    assert get_text(read_page(scores / "report/one.svs.html"), ".call") == "Failed"


def test_the_benchmark_reports_tile_count_and_sizes(tmp_path, run_cli, bundle, scene):
    slide = write_slide(tmp_path / "a.svs", scene, mpp=0.499, grid_size=(12, 9))
    run_cli("bench", "report", bundle, slide, "--tiles", 1, "--repeats", 1, "-o", tmp_path)
    [row] = json.loads((tmp_path / "report.json").read_text())["rows"]
    assert row["tiles"] == 108 and 0.1 < row["page_mb"] < row["all_files_mb"]


def test_report_imports_nothing_from_the_train_extra(scores):
    command = [sys.executable, "-m", "stainline", "report", scores, "--grad-cam"]
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}  # The worker inherits it.
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    lines = process.stderr.splitlines()
    modules = {line.split("|")[-1].strip().split(".")[0] for line in lines}
    assert "openvino" in modules
    assert not modules & {"torch", "timm", "onnx", "openvino_telemetry"}


def test_a_tile_table_that_a_spreadsheet_saved_is_read(scores):
    directory = scores / "details/one.svs"
    expected, path = read_details(directory).tiles, directory / "tiles.csv"
    path.write_text(path.read_text().replace(",", ";").replace(".", ","))
    np.testing.assert_equal(read_details(directory).tiles, expected)


def test_a_blurred_slide_has_one_action(tmp_path, run_cli_in_process, bundle, scene, write_tiff):
    slide = write_tiff(tmp_path / "a.svs", cv2.GaussianBlur(scene[:1100, :1100], (0, 0), 6))
    run_cli_in_process("score", bundle, slide, "-o", tmp_path / "s", exit_code=3)
    details = read_details(tmp_path / "s/details/a.svs")
    assert len({finding.action for finding in details.result.qc.findings} - {None}) > 1
    text = get_text(BeautifulSoup(render_linked_page(details), "html.parser"))
    assert "out of focus. Action: Rescan." in text
    assert text.count("Action") == 1 and "another block" not in text


def test_a_rerun_removes_the_staging_files_of_a_killed_run(run_cli, scores):
    script = (
        "import os; from stainline.cli import main; "
        "from stainline.engine.report import batch_report; "
        "batch_report.commit_staged_files = lambda *_: os._exit(9); main()"
    )
    (scores.parent / "in/one.svs").unlink()
    assert subprocess.run([sys.executable, "-c", script, "report", scores]).returncode == 9
    assert [*scores.glob("report/.*/one.svs.html")]
    (scores / "report/.notes.part").mkdir()
    run_cli("report", scores)
    assert [path.name for path in scores.glob("report/.*")] == [".notes.part"]
