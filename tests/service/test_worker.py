"""The running service with a real `Scorer`, which has a worker process and QC."""

import signal

import pytest

from stainline import Scorer
from stainline.benchmarks.synthetic.slides import write_slide
from stainline.engine.common.reason_codes import ReasonCode

# The worker imports this as `sitecustomize`. It logs its pid and crashes when it opens crash.svs.
CRASH_HOOK = """
import os, resource, signal, sys

def on_audit_event(event, arguments):
    if event == "open" and str(arguments[0]).endswith("/crash.svs"):
        with open({log_path!r}, "a") as log:
            print(os.getpid(), file=log)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.raise_signal(signal.SIGSEGV)

sys.addaudithook(on_audit_event)
"""


def test_a_crashing_slide_ends_exactly_two_workers_and_the_next_one_runs_qc(
    harness, bundle, scene, scans, tmp_path, monkeypatch
):
    log_path = tmp_path / "crashed_pids"
    (tmp_path / "sitecustomize.py").write_text(CRASH_HOOK.format(log_path=str(log_path)))
    monkeypatch.syspath_prepend(tmp_path)
    large_path = write_slide(tmp_path / "large.svs", scene, mpp=0.499, grid_size=(10, 11))
    with (
        Scorer(bundle, device="cpu", precision="fp32") as scorer,
        harness.run_http_server(scorer=scorer) as client,
    ):
        harness.copy_slide(scans[0], "crash.svs")
        crashed = harness.wait_for_state("crash.svs", "failed")
        harness.copy_slide(scans[0], "small.svs")
        harness.copy_slide(large_path, "large.svs")
        small = harness.wait_for_state("small.svs", "not-assessable")
        large = harness.wait_for_state("large.svs")
        result = client.get(f"/api/v1/results/{large.result_id}").json()["result"]
    assert (crashed.reason_codes, crashed.calls) == ((ReasonCode.WORKER_LOST,), {})
    assert signal.strsignal(signal.SIGSEGV) in crashed.reason
    assert len(set(log_path.read_text().split())) == 2
    assert (small.reason_codes, small.calls) == ((ReasonCode.QC_TISSUE,), {})
    assert result["qc"]["tissue_mm2"] == pytest.approx(110 * 0.256**2, rel=0.1)
    assert large.calls == {"isMSIH": "Undetermined"}
    assert ReasonCode.NO_TUMOUR_EVIDENCE in large.reason_codes
    assert (harness.output_directory / f"results/{large.id}/1/qc.csv").exists()
