"""Runs the GPU tests, the parity check and the benchmarks, offline and with a timeout.

Each step runs in its own process, so that a crash or a hang fails only that step.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from stainline.benchmarks import gpu_steps
from stainline.benchmarks.gpu_steps import select_backend_name
from stainline.engine.common.device import count_usable_cores
from stainline.engine.common.storage import write_json
from stainline.engine.gpu.cuda import find_gpus

log = logging.getLogger(__name__)


def run_gpu_check(
    output_path: Path,
    *,
    slides: Sequence[Path],
    test_directory: Path | None,
    tile_count: int,
    timeout_s: int,
    encoder: str,
) -> list[str]:
    """Return the names of the failed steps. `output_path` is rewritten after each step."""
    deadline = time.monotonic() + timeout_s
    steps: dict[str, dict[str, Any]] = {}
    report: dict[str, object] = {
        "gpu": str(find_gpus(0)[0]),
        "backend": select_backend_name(),
        "steps": steps,
    }

    def run_step(arguments: list[Any]) -> dict[str, Any]:
        start = time.monotonic()
        exit_code, output = _run_python(arguments, min(deadline - start, timeout_s / 3))
        return {"ok": exit_code == 0, "seconds": round(time.monotonic() - start), "output": output}

    with TemporaryDirectory() as scratch, ThreadPoolExecutor() as executor:
        for group in _list_steps(Path(scratch), test_directory, [tile_count, *slides], encoder):
            for name, step in zip(group, executor.map(run_step, group.values()), strict=True):
                steps[name] = step
                if (result_file := Path(scratch, f"{name}.json")).exists():
                    step["result"] = json.loads(result_file.read_text())
                log.info("%s: %s\n%s", name, "ok" if step["ok"] else "FAILED", step["output"])
                write_json(output_path, report)
    write_json(output_path, report | {"summary": (summary := _summarise_speed(steps))})
    log.info("summary: %s", json.dumps(summary, indent=2))
    return [name for name, step in steps.items() if not step["ok"]]


def _summarise_speed(steps: dict[str, dict[str, Any]]) -> dict[str, dict[str, float]]:
    """Return each slide's rate, and its ratios to the rates of the steps that succeeded."""
    batch, stages, *loaders = (
        steps[name].get("result", {}) for name in ("batch", "stages", "loader", "cucim loader")
    )
    summary = {}
    for slide, result in batch.get("slides", {}).items():
        summary[slide] = row = {"tiles_per_s": (rate := result["tiles_per_s"])}
        if loader_rates := [loader[slide] for loader in loaders if loader]:
            row["ratio_to_faster_loader"] = rate / max(loader_rates)
        if isinstance(decoder_rate := stages.get(f"decoder cuda, {slide}"), float):
            row["share_of_slower_of_encoder_and_decoder"] = rate / min(
                stages["encoder"], decoder_rate
            )
    return summary


def _list_steps(
    directory: Path, test_directory: Path | None, slide_options: list[Any], encoder: str
) -> Iterator[dict[str, list[Any]]]:
    """Yield groups of steps that may run concurrently, as Python arguments by step name."""

    def build_function_step(name: str, function: str, *arguments: object) -> dict[str, list[Any]]:
        return {name: ["-m", gpu_steps.__name__, function, directory / f"{name}.json", *arguments]}

    def build_test_step(name: str, selection: str) -> dict[str, list[Any]]:
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-k", selection]
        if find_spec("xdist") and count_usable_cores() >= 8:
            options += ["--numprocesses", "4"]
        return {name: ["-m", "pytest", test_directory, *options]} if test_directory else {}

    yield (
        build_function_step("libraries", "list_libraries")
        | build_function_step("bundle", "write_bundle", encoder)
        | build_function_step("slides", "write_slides", *slide_options)
        | build_test_step("tests", "not cucim")
    )
    yield build_function_step("parity", "compare_with_cpu")
    yield build_function_step("batch", "time_batch")
    yield build_function_step("stages", "time_stages")
    yield build_function_step("loader", "time_loader", "openslide")
    yield build_function_step("nvimgcodec", "time_decoders", "nvimgcodec", "nvimgcodec-cuda")
    # Last, because cuCIM can hang.
    yield build_function_step("cucim loader", "time_loader", "cucim")
    yield build_function_step("cucim", "time_decoders", "cucim")
    yield build_test_step("cucim tests", "cucim")


def _run_python(arguments: list[Any], timeout_s: float) -> tuple[int, str]:
    """Return the exit code and the last 4,000 characters of the output."""
    if timeout_s <= 0:
        return 1, "Not started: the timeout (--seconds) had expired."
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        try:
            output = process.communicate(timeout=timeout_s)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = process.communicate()[0] + f"\nKilled after the timeout of {timeout_s:.0f} s."
    return process.returncode, output[-4000:].strip()
