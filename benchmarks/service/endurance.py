"""Checks that each slide gets one correct result despite slow copies, kills and outages."""

import csv
import random
import shutil
import sqlite3
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from stainline.benchmarks.receivers import MllpReceiver, Received, WebhookReceiver
from stainline.benchmarks.service.process import (
    ServiceBenchmark,
    ServiceMetrics,
    ServiceProcess,
    wait_until,
)
from stainline.benchmarks.synthetic.slides import write_slide
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import compute_content_digest
from stainline.export.synthetic import generate_tissue
from stainline.service.database import DATABASE_FILENAME

FAILURE_METRICS = ("lost", "doubled", "differ_from_score", "undelivered", "delivered_under_two_ids")

_SETTLE_S = 0.3
_NO_QC = "--no-qc"
"""These slides are too small to pass QC."""
_NAME_SUFFIXES = ("a", "ü & |^~", '=1,"2"')


def write_distinct_slides(
    directory: Path, slide_count: int, *, grid_size: tuple[int, int] = (3, 2)
) -> list[Path]:
    """Write `slide_count` slides that all have different pixels."""
    textures = [
        generate_tissue(seed, side_px=960, lymphocyte_density=seed % 2)
        for seed in range(min(slide_count, 4))
    ]
    return [
        write_slide(
            directory / f"S{n:05}_{_NAME_SUFFIXES[n % len(_NAME_SUFFIXES)]}.svs",
            np.roll(textures[n % len(textures)], n, axis=0),
            mpp=0.499,
            grid_size=grid_size,
        )
        for n in range(slide_count)
    ]


def measure_endurance(benchmark: ServiceBenchmark, *flags: str) -> ServiceMetrics:
    """`flags` are given to both `serve` and `score`."""
    directory, slide_count = benchmark.directory, benchmark.slide_count
    originals = write_distinct_slides(directory / "originals", slide_count)
    for index, path in enumerate(originals[3::10]):
        _corrupt_file(path, index)
    metrics = _run_with_kills(benchmark, originals, [_NO_QC, *flags])
    paths = [directory / "originals", "-o", directory / "scores"]
    subprocess.run(benchmark.build_command("score", *paths, _NO_QC, *flags), capture_output=True)
    expected = _read_comparable_rows(directory / "scores/slides.csv")
    differing = _read_comparable_rows(benchmark.output_directory / "slides.csv") ^ expected
    # Swapped results are detectable only among rows that differ.
    metrics["distinct_rows"] = len({row[1:] for row in expected})
    metrics["differ_from_score"] = len({row[0] for row in differing})
    return {"slides": slide_count, "kills": benchmark.kill_count, **metrics}


def measure_memory(benchmark: ServiceBenchmark) -> ServiceMetrics:
    """Measure the memory of one service process after each quarter of the slides."""
    originals = write_distinct_slides(benchmark.directory / "originals", benchmark.slide_count)
    metrics = {}
    with benchmark.run_service(_NO_QC, f"--settle={_SETTLE_S}") as service:
        for start, end in pairwise(len(originals) * quarter // 4 for quarter in range(5)):
            for path in originals[start:end]:
                shutil.copy(path, benchmark.watch_directory)
            service.wait_for_results(end)
            metrics[f"memory_mb_after_{end}"] = service.get_memory_mb()
    return metrics


def _run_with_kills(
    benchmark: ServiceBenchmark, originals: Sequence[Path], flags: list[str]
) -> ServiceMetrics:
    """Copy a batch of `originals` in each run of the service, and kill all runs but the last."""
    rng, copies, interrupted_count = random.Random(0), [], 0
    *batches, last_batch = np.array_split(np.arange(len(originals)), benchmark.kill_count + 1)
    with WebhookReceiver() as webhook, MllpReceiver() as mllp, ThreadPoolExecutor(4) as copiers:

        def copy_slide(index: int) -> None:
            _copy_slowly(originals[index], benchmark.watch_directory, index)

        flags += [f"--webhook={webhook.url}", f"--mllp={mllp.address}", r"--accession=(S\d+)_.*"]
        flags += [f"--case-timeout={_SETTLE_S}", f"--settle={_SETTLE_S}"]
        for run_index, batch in enumerate(batches):
            webhook.start() if run_index % 4 else webhook.stop()
            mllp.start() if run_index % 3 else mllp.stop()
            with benchmark.run_service(*flags) as service:
                kill_at_startup = run_index % 7 == 6
                result_count = 0 if kill_at_startup else service.get_result_count()
                copies.append(copiers.map(copy_slide, batch))
                if not kill_at_startup:
                    service.wait_for_results(result_count + 1 + rng.randrange(len(batch) - 1 or 1))
                time.sleep(rng.uniform(0, 2 if kill_at_startup else 0.05))
                service.kill()
            if not kill_at_startup:
                interrupted_count += _has_claimed_job(benchmark.output_directory)
        webhook.start()
        mllp.start()
        with benchmark.run_service(*flags) as service:
            service.get_result_count()  # Waits until the service has started.
            list(chain(*copies, copiers.map(copy_slide, last_batch)))
            metrics = _audit_results(service, originals, webhook.accepted, mllp.accepted)
    return {"kills_while_scoring": interrupted_count, **metrics}


def _corrupt_file(path: Path, variant: int) -> None:
    data = path.read_bytes()
    third = len(data) // 3
    variants = (data[:third], data[:third] + bytes(third) + data[2 * third :], data[::-1], b"")
    path.write_bytes(variants[variant % len(variants)])


def _copy_slowly(path: Path, watch_directory: Path, index: int) -> None:
    """Depending on `index`, copy at once, in slow chunks, or with a pause above `--settle`."""
    chunk_count, pause_s = {1: (8, _SETTLE_S / 3), 2: (2, 2 + _SETTLE_S)}.get(index % 8, (1, 0))
    data = path.read_bytes()
    with (watch_directory / path.name).open("wb", buffering=0) as file:
        offsets = (len(data) * n // chunk_count for n in range(chunk_count + 1))
        for start, end in pairwise(offsets):
            time.sleep(pause_s if start else 0)
            file.write(data[start:end])


def _has_claimed_job(output_directory: Path) -> bool:
    """Open the database read-only, so that the service itself has to recover it."""
    uri = f"{(output_directory / DATABASE_FILENAME).as_uri()}?mode=ro"
    with closing(sqlite3.connect(uri, uri=True)) as connection:
        return bool(connection.execute("SELECT 1 FROM slides WHERE busy").fetchone())


def _audit_results(
    service: ServiceProcess, originals: Sequence[Path], *inboxes: Sequence[Received]
) -> ServiceMetrics:
    digests = {compute_content_digest([path]) for path in originals}

    def get_complete_results() -> list[dict[str, Any]]:
        """Return the results of completely copied files."""
        count = service.get_result_count()
        stored = (service.get_json(f"results/{index + 1}") for index in range(count))
        return [r for r in stored if r["result"]["provenance"].get("content_xxh3") in digests]

    def is_idle() -> bool:
        metric_names = ("stainline_undelivered", "stainline_open_cases")
        is_waiting = service.get_json("slides?show=waiting")
        return not (is_waiting or any(map(service.get_metric, metric_names)))

    def count_current_results() -> int:
        return sum(result["current"] for result in get_complete_results())

    with suppress(StainlineError):  # After a timeout, missing results are counted below.
        wait_until(lambda: is_idle() and count_current_results() >= len(originals))
        wait_until(is_idle)
    complete_results, results = get_complete_results(), service.get_result_count()
    names = Counter(each["result"]["slide"] for each in complete_results)
    current = [each for each in complete_results if each["current"]]
    ids = [{message.id for message in inbox} for inbox in inboxes]
    slides = [service.get_json(f"slides/{each['slide_id']}") for each in current]
    return {
        "lost": len({path.name for path in originals} - {r["result"]["slide"] for r in current}),
        "doubled": sum(count - 1 for count in names.values()),
        "without_a_call": sum(not each["result"].get("calls") for each in complete_results),
        "results_of_half_copies": results - len(complete_results),
        "undelivered": sum(_count_outdated(slides, inbox) for inbox in inboxes),
        "delivered_under_two_ids": sum(map(_count_duplicates, inboxes)),
        "repeats": sum(map(len, inboxes)) - sum(map(len, ids)),
    }


def _count_outdated(slides: Sequence[dict[str, Any]], inbox: Sequence[Received]) -> int:
    """Count the slides whose last message is missing, or differs from the API's state and calls."""
    last = {message.slide: message for message in inbox}
    return sum(
        not (message := last.get(slide["slide"]))
        or message.status != slide["state"]
        or not slide["calls"].items() <= message.calls.items()
        for slide in slides
    )


def _count_duplicates(inbox: Sequence[Received]) -> int:
    """Count ids with a second body, and slides with a second message that is no correction."""
    messages = {(message.id, message.body): message for message in inbox}.values()
    first_slides = [message.slide for message in messages if not message.correction]
    changed_count = len(messages) - len({message.id for message in messages})
    return changed_count + len(first_slides) - len(set(first_slides))


def _read_comparable_rows(table: Path) -> set[tuple[str, ...]]:
    """Read all cells as text, except `seconds` and `reason`, which can contain a directory."""
    with table.open(newline="", encoding="utf-8") as file:
        return {
            tuple(
                cell for name, cell in row.items() if name not in ("seconds", "reason", "scored_at")
            )
            for row in csv.DictReader(file)
        }
