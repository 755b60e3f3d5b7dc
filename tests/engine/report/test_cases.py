"""The groups of a batch's cases, and the content of their pages."""

import shutil
from datetime import UTC, datetime, timedelta

import pytest
from bs4 import BeautifulSoup
from msgspec.structs import replace

from stainline.engine.bundle.loader import Bundle
from stainline.engine.common.tables import write_table
from stainline.engine.report.batch import read_batch
from stainline.engine.report.batch_server import BatchSite
from stainline.engine.report.case_view import CaseGroup, SlideView, build_case_view, restore_case
from stainline.engine.report.details import read_details
from stainline.engine.report.source_locator import SourceLocator

EXPECTED_GROUPS = {
    "low": "no-test-needed",
    **dict.fromkeys(("mixed", "scan"), "test-needed"),
    **dict.fromkeys(("gap", "absent", "broken"), "no-result"),
}


@pytest.fixture
def scores(tmp_path, case_scores):
    return shutil.copytree(case_scores, tmp_path / "monday")


def read_groups(scores):
    batch = read_batch(scores, SourceLocator())
    return {case.name: case.group for case in batch.cases.values()}, batch.fault_count


def read_text(scores, path, selector="main"):
    content = BatchSite(scores, SourceLocator()).get_resource(path).content
    elements = BeautifulSoup(content, "html.parser").select(selector)
    return [" ".join(element.get_text(" ").split()) for element in elements]


def test_every_patient_of_the_slide_table_is_in_one_group(case_scores):
    assert read_groups(case_scores) == (EXPECTED_GROUPS, 0)
    assert read_text(case_scores, "/", "#slide-counts") == [
        "10 slides: 6 scored, 1 not scored, 2 missing, 1 excluded."
    ]
    rows = {row.split()[0]: row for row in read_text(case_scores, "/", "#no-result tbody tr")}
    assert "gap-absent : The slide is listed for the case, but" in rows["gap"]
    assert "Scan or locate the slide" in rows["absent"]
    assert rows["broken"].endswith("cannot be used as a slide. Export or scan the slide again.")
    assert not read_text(case_scores, "/", "#no-result .tag")


def test_case_pages_and_tables_have_the_time_bundle_and_threshold(case_scores, read_rows):
    bundle = Bundle.from_directory(case_scores.parent / "bundle")
    threshold = bundle.manifest.targets[0].threshold
    slides, patient = (
        read_rows(case_scores / "slides.csv"),
        read_rows(case_scores / "patients.csv")["low"],
    )
    for row in (patient, slides["low-a.h5"]):
        assert (row["bundle"], float(row["isMSIH_threshold"])) == (bundle.digest, threshold)
    assert patient["scored_at"] == max(slides[n]["scored_at"] for n in ("low-a.h5", "low-b.h5"))
    scored_at = datetime.fromisoformat(patient["scored_at"])
    assert timedelta(0) <= datetime.now(UTC) - scored_at < timedelta(hours=1)
    assert read_text(case_scores, "/case-low.html", ".facts dd")[:4] == [
        f"{scored_at.astimezone():%Y-%m-%d %H:%M %Z}",
        "monday",
        bundle.digest[:12],
        f"{threshold:.3f}, from training, not from this site",
    ]


@pytest.mark.parametrize(
    ("patient_id", "expected_call", "expected_rows"),
    [
        ("low", "No test needed", ["below the threshold", "below the threshold", "Excluded"]),
        ("mixed", "Test needed", ["below the threshold Discordant", "above the threshold Disc"]),
        ("gap", "No result yet", ["gap-a.h5 Scored", "gap-absent Missing"]),
    ],
)
def test_a_case_page_lists_every_slide(case_scores, patient_id, expected_call, expected_rows):
    call, *rows = read_text(case_scores, f"/case-{patient_id}.html", ".call, #slides tbody tr")
    assert call == expected_call
    assert all(expected in row for expected, row in zip(expected_rows, rows, strict=True))


def remove_table_row(scores):
    lines = (scores / "slides.csv").read_text().splitlines()
    (scores / "slides.csv").write_text("\n".join(x for x in lines if not x.startswith("low-a")))


@pytest.mark.parametrize("has_case_index", [True, False])
@pytest.mark.parametrize(
    "remove_result",
    [
        lambda scores: shutil.rmtree(scores / "details/low-a.h5"),
        lambda scores: (scores / "details/low-a.h5/tiles.csv").unlink(),
        remove_table_row,
    ],
)
def test_a_lost_result_removes_the_rule_out_from_every_page(scores, remove_result, has_case_index):
    assert read_text(scores, "/low-b.h5.html", ".call") == ["MSS-AI"]
    remove_result(scores)
    if not has_case_index:  # As in the output of an earlier release.
        (scores / "stainline-cases.json").unlink()
    groups, fault_count = read_groups(scores)
    assert (groups["low"], groups["gap"]) == ("no-result", "no-result") and fault_count
    for path in ("/", "/case-low.html", "/low-b.h5.html"):
        [text] = read_text(scores, path)
        assert "MSS-AI" not in text and "Score the case again" in text
    if has_case_index:
        assert read_text(scores, "/", "#slide-counts")[0].startswith("10 slides: 5 scored")


@pytest.mark.parametrize(
    ("patient_id", "changes"),
    [
        ("mixed", {"isMSIH_call": "MSS-AI"}),
        ("low", {"isMSIH_call": "Undetermined"}),
        ("low", {"isMSIH_MSIH": "0.999"}),
        ("low", {"status": "failed"}),
        ("gap", {"status": "scored", "isMSIH_call": "MSS-AI"}),
    ],
)
def test_an_edited_patient_row_gives_no_result(scores, read_rows, patient_id, changes):
    table = read_rows(scores / "patients.csv")
    table[patient_id] |= changes
    write_table(scores / "patients.csv", table["low"], [[*row.values()] for row in table.values()])
    assert read_groups(scores) == (EXPECTED_GROUPS | {patient_id: "no-result"}, 1)
    assert "does not agree" in read_text(scores, f"/case-{patient_id}.html", ".cause")[0]


def test_only_a_complete_case_with_every_target_ruled_out_needs_no_test(case_scores):
    low, high = (read_details(case_scores / f"details/{n}.h5").result for n in ("low-b", "mixed-b"))

    def build_view(result, *slides, pending=False):
        case = restore_case([result], pending=pending)
        return build_case_view("a", case, [SlideView.from_result(result), *slides])

    assert build_view(low).group is CaseGroup.NO_TEST_NEEDED
    assert build_view(low, pending=True).group is CaseGroup.NO_RESULT
    assert build_view(low, SlideView.from_pending("b")).group is CaseGroup.NO_RESULT
    assert build_view(high, pending=True).group is CaseGroup.TEST_NEEDED
    view = build_view(replace(low, calls=low.calls | {"BRAF": "Undetermined"}))
    assert (view.group, view.guidance.action) == ("test-needed", "Do the usual test for BRAF.")
