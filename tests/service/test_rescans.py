"""A rescan that arrives under the same name in another directory."""

import os

import pytest

from stainline.engine.common.reason_codes import ReasonCode

RULE_OUT, UNDETERMINED = "MSS-AI", "Undetermined"


def write_scan(stepper, name, value, modification_time):
    os.utime(path := stepper.write_slide(name, value), (modification_time, modification_time))
    return path


def list_calls(harness):
    return [slide.calls.get("isMSIH") for slide in harness.get_slides().values()]


@pytest.mark.parametrize(
    ("first", "second", "is_rescan"),
    [
        ("2025-03-14", "2025-03-17", True),
        ("scans_20250314", "scans_20250317", True),
        ("Friday", "Monday", True),
        ("P20250314", "P20250317", False),
        ("2025-03-14 P1", "2025-03-17 P2", False),
    ],
)
def test_without_an_accession_only_another_day_is_a_rescan(
    harness, stepper, first, second, is_rescan
):
    stepper.start_service(accession="")
    write_scan(stepper, f"{first}/a.svs", 0.1, 1000)
    stepper.score_slides()
    write_scan(stepper, f"{second}/a.svs", 0.9, 2000)
    stepper.poll_directories()
    assert bool(stepper.find_rule_outs()) != is_rescan
    stepper.score_slides()
    assert list_calls(harness) == [None if is_rescan else RULE_OUT, UNDETERMINED]


@pytest.mark.parametrize(
    ("earlier", "later", "expected"),
    [
        (ReasonCode.QC_FOCUS, 0.1, [None, RULE_OUT]),
        (0.1, 0.9, [None, UNDETERMINED]),
        (0.8, 0.9, [None, UNDETERMINED]),
        (0.1, ReasonCode.QC_FOCUS, [None, None]),
        (0.9, 0.1, [UNDETERMINED, UNDETERMINED]),
    ],
)
def test_in_a_case_the_later_scan_supersedes_unless_it_would_hide_a_positive_score(
    harness, stepper, earlier, later, expected
):
    stepper.start_service()
    write_scan(stepper, "rack1/S1_A.svs", earlier, 1000)
    stepper.finish_case()
    write_scan(stepper, "rack2/S1_A.svs", later, 2000)
    stepper.finish_case()
    assert list_calls(harness) == expected
    assert ("superseded" in harness.get_slides()["S1_A.svs"].reason) == (expected[0] is None)
    assert bool(stepper.find_rule_outs()) == (RULE_OUT in expected)


@pytest.mark.parametrize("accession", ["", r"(S\d+)_.*"])
def test_an_earlier_scan_never_supersedes_whenever_it_is_scored(harness, stepper, accession):
    stepper.start_service(accession=accession)
    write_scan(stepper, "monday/S1_A.svs", 0.9, 2000)
    stepper.finish_case()
    path = write_scan(stepper, "friday/S1_A.svs", 0.1, 1000)
    for _ in range(2):
        stepper.finish_case()
        assert list_calls(harness) == [UNDETERMINED, None]
        stepper.resubmit_slide(path)
    assert RULE_OUT not in stepper.list_sent_calls("webhook")
