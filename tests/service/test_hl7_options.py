"""The scan's time, and the header fields and codes that a laboratory sets."""

import os
from datetime import UTC, datetime

import pytest
import tifffile
from hl7apy.parser import parse_message

from stainline.engine.common.errors import StainlineError
from stainline.engine.slides.scanner import parse_scanner_info
from stainline.service import server
from stainline.service.delivery.hl7_profile import Hl7Profile


def get_order(message):
    return parse_message(message.body.decode()).oru_r01_patient_result.oru_r01_order_observation


def test_obr_7_is_the_stated_scan_time_or_else_the_modification_time(
    harness, stepper, scans, scorer
):
    path = harness.copy_slide(scans[0], "S1_A.svs")
    stated = "|Date = 03/14/24|Time = 09:26:53|Time Zone = GMT-05:00"
    tifffile.tiffcomment(path, tifffile.tiffcomment(path) + stated)
    score_text_file = harness.spy.score_hook
    harness.spy.score_hook = lambda source: None if source.path == path else score_text_file(source)
    stepper.start_service()
    modified = datetime(2020, 1, 2, 3, 4, 5, tzinfo=UTC).timestamp()
    os.utime(stepper.write_slide("S2_A.svs", 0.9), (modified, modified))
    stepper.finish_case()
    orders = {m.accession: get_order(m).obr for m in stepper.messages["mllp"]}
    assert orders["S1"].obr_7.value == "20240314092653-0500"
    assert orders["S2"].obr_7.value == "20200102030405+0000" != orders["S2"].obr_22.value


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        ({"aperio.Date": "04/12/2023", "aperio.Time": "08:01:26"}, "2023-04-12T08:01:26"),
        ({"dicom.AcquisitionDateTime": "20240229131415.000000+0100"}, "2024-02-29T13:14:15+01:00"),
        ({"tiff.DateTime": "2021:05:06 07:08:09"}, "2021-05-06T07:08:09"),
        ({"aperio.Date": "31/31/24", "aperio.Time": "08:01:26", "tiff.DateTime": "?"}, None),
    ],
)
def test_scan_times_are_parsed(properties, expected):
    scan_time = parse_scanner_info(properties).scan_time
    assert (scan_time and scan_time.isoformat()) == expected


def test_the_options_set_the_header_and_the_codes(stepper, run_cli, monkeypatch, tmp_path):
    routers = []
    monkeypatch.setattr(server, "run_service", lambda _, s, __: routers.append(s.delivery))
    command = ("serve", "bundle", "-o", tmp_path, "--accession=(.*)")
    options = ("--hl7-sending-facility=PATH|1", "--hl7-receiving-application=LIS^1.2.3^ISO")
    options += ("--hl7-receiving-facility=RVI", "--hl7-code=STAINLINE=77^Pre-screen^99X")
    options += ("--hl7-code=isMSIH_CALL=123^MSI & MMR^99X",)
    assert "need --mllp" in run_cli(*command, *options, exit_code=2)
    run_cli(*command, *options, "--mllp=127.0.0.1:1")
    stepper.start_service(routing={"hl7_profile": routers[0].hl7_profile})
    stepper.finish_case(S1_A=0.1)
    [message] = stepper.messages["mllp"]
    assert message.body.startswith(rb"MSH|^~\&|STAINLINE|PATH\F\1|LIS^1.2.3^ISO|RVI|")
    assert rb"|123^MSI \T\ MMR^99X||MSS-AI|" in message.body and not message.calls
    assert get_order(message).obr.obr_4.value == "77^Pre-screen^99X"


@pytest.mark.parametrize(
    ("codes", "cause"),
    [
        (["STATUS"], "needs one code"),
        (["STATUS=1", "STATUS=2"], "needs one code"),
        (["STATUS=1\rOBX"], "printable"),
        (["BRAF_CALL=1"], "has no 'BRAF_CALL'"),
        (["isMSIH_CALL=STATUS"], "two observations"),
    ],
)
def test_invalid_codes_are_rejected_at_startup(stepper, codes, cause):
    with pytest.raises(StainlineError, match=cause):
        stepper.start_service(routing={"hl7_profile": Hl7Profile.from_options(codes=codes)})
