"""The service's speed, with many results already stored."""

import math
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from itertools import product
from pathlib import Path

import numpy as np
import tifffile

from stainline.benchmarks.service.endurance import write_distinct_slides
from stainline.benchmarks.service.process import ServiceBenchmark, ServiceMetrics, ServiceProcess
from stainline.engine.report.deep_zoom import TILE_PX
from stainline.engine.scoring.batch import score_batch
from stainline.engine.scoring.scorer import Scorer
from stainline.service.core import Service
from stainline.service.database import open_database
from stainline.service.settings import ServiceSettings
from stainline.service.watcher import DirectoryWatcher

_SETTLE_S = 1
_BATCH_SLIDE_COUNT = 12
_SINGLE_SLIDE_REPEATS = 5
_REQUEST_COUNT = 40
_TILES_PER_ROUND = 5
_ENDPOINTS = {
    "status": "/api/v1/slides/{}",
    "result": "/api/v1/results/{}",
    "list": "/api/v1/slides",
    "search": "/api/v1/slides?search=S{}_",
    "worklist": "/",
    "worklist_search": "/?search=S{}_",
    "worklist_action": "/?show=action",
    "case_page": "/cases/{}",
    "slide_page": "/results/1",
    "viewer_page": "/results/1/viewer/",
    "metrics": "/metrics",
}


def measure_speed(benchmark: ServiceBenchmark) -> ServiceMetrics:
    """Time `score` and the service alternately on the same slides, with the model loaded."""
    directory, watch_directory = benchmark.directory, benchmark.watch_directory
    side, stored_count = round(benchmark.tile_count**0.5), benchmark.stored_count
    slides = write_distinct_slides(
        directory / "originals", _BATCH_SLIDE_COUNT, grid_size=(side, side)
    )
    with benchmark.run_service(f"--settle={_SETTLE_S}") as service:
        _time_slides(service, slides[:1], watch_directory / "first")
    _replicate_rows(benchmark.output_directory, stored_count)
    with (
        benchmark.run_service(f"--settle={_SETTLE_S}") as service,
        Scorer(benchmark.bundle, **benchmark.scorer_options) as scorer,
    ):
        scorer.score(slides[0])
        singles = [
            _time_slides(service, slides[:1], watch_directory / f"lone{n}")[0]
            for n in range(_SINGLE_SLIDE_REPEATS)
        ]
        score_s, service_s = [], []
        for repeat in range(benchmark.repeats):
            start = time.perf_counter()
            score_batch(scorer, slides, directory / f"scores{repeat}")
            score_s.append(time.perf_counter() - start)
            times = _time_slides(service, slides, watch_directory / f"batch{repeat}")
            service_s.append(max(t["finished"] for t in times) - min(t["complete"] for t in times))
        latencies_ms = _time_requests_under_load(
            service, slides, watch_directory / "requests", stored_count
        )
    return {
        "results_stored": stored_count,
        "score_s": statistics.median(score_s),
        "service_s": statistics.median(service_s),
        "throughput_over_scores": statistics.median(score_s) / statistics.median(service_s),
        "complete_to_started_max_s": max(t["started"] - t["complete"] for t in singles),
        "settled_to_started_max_s": max(t["started"] - t["copied"] - _SETTLE_S for t in singles),
        "requests_of_each": len(latencies_ms["status"]),
        **{f"{name}_p95_ms": float(np.percentile(ms, 95)) for name, ms in latencies_ms.items()},
    }


def measure_polling(benchmark: ServiceBenchmark) -> ServiceMetrics:
    """Time the polls of a directory whose slides are all registered already."""
    settings = ServiceSettings(
        output_directory=benchmark.output_directory, watch_directories=(benchmark.watch_directory,)
    )
    file_count = benchmark.stored_count // 2
    for index in range(file_count):
        (benchmark.watch_directory / f"{index}.svs").touch()
    with open_database(settings.output_directory) as database:
        with Scorer(benchmark.bundle, **benchmark.scorer_options) as scorer:
            service = Service(settings, scorer, database)
        service.recover()
        database.execute("PRAGMA synchronous = NORMAL")  # As in the service's polling thread.
        service.watcher.poll(database)
        watcher, seconds = DirectoryWatcher(settings, service.queue), []
        for _ in range(51):
            start = time.perf_counter()
            watcher.poll(database)
            seconds.append(time.perf_counter() - start)
    return {
        "files_watched": file_count,
        "poll_after_restart_s": seconds[0],
        "poll_mean_ms": 1000 * statistics.mean(seconds[1:]),
    }


def _copy_atomically(slides: Sequence[Path], directory: Path) -> float:
    """Make all `slides` appear in `directory` at once, and return that time."""
    hidden = directory.with_name(".hidden")
    hidden.mkdir(parents=True)
    for slide in slides:
        shutil.copy(slide, hidden)
    hidden.rename(directory)
    return time.time()


def _time_slides(
    service: ServiceProcess, slides: Sequence[Path], directory: Path
) -> list[dict[str, float]]:
    """Copy `slides` into `directory`, and return the timestamps of each slide's steps."""
    initial_count = service.get_result_count()
    copied = _copy_atomically(slides, directory)
    service.wait_for_results(initial_count + len(slides), poll_interval_s=2)
    results = (service.get_json(f"results/{initial_count + n + 1}") for n in range(len(slides)))
    steps = ("complete", "started", "finished")
    return [
        {"copied": copied, **{step: datetime.fromisoformat(r[step]).timestamp() for step in steps}}
        for r in results
    ]


def _time_requests_under_load(
    service: ServiceProcess, slides: Sequence[Path], directory: Path, stored_count: int
) -> dict[str, list[float]]:
    rng, latencies_ms = np.random.default_rng(0), defaultdict[str, list[float]](list)
    tile_paths = _list_tile_paths(slides[0])
    service.get_bytes(tile_paths[0])  # Starts the viewer's worker process.
    while (request_count := len(latencies_ms["status"])) < _REQUEST_COUNT:
        initial_count = service.get_result_count()
        _copy_atomically(slides, directory / str(request_count))
        service.wait_for_results(initial_count + 1)
        while True:
            tiles = [("tile", str(path)) for path in rng.choice(tile_paths, _TILES_PER_ROUND)]
            for name, endpoint in (*_ENDPOINTS.items(), *tiles):
                start = time.perf_counter()
                service.get_bytes(endpoint.format(rng.integers(stored_count) + 1))
                latencies_ms[name].append(1000 * (time.perf_counter() - start))
            if service.get_result_count() == initial_count + len(slides):
                break
    return latencies_ms


def _list_tile_paths(slide: Path) -> list[str]:
    """Return the viewer's tiles of result 1, which is of `slide`, at its five finest levels."""
    with tifffile.TiffFile(slide) as tiff:
        side_px = tiff.pages.first.imagewidth
    max_level = (side_px - 1).bit_length()
    return [
        f"/results/1/viewer/tiles/{max_level - step}/{column}_{row}.jpg"
        for step in range(5)
        for column, row in product(range(math.ceil(side_px / (TILE_PX << step))), repeat=2)
    ]


def _replicate_rows(output_directory: Path, count: int) -> None:
    """Copy the first slide's rows under other names, until `count` results are stored."""
    numbers = "WITH RECURSIVE ids(n) AS (VALUES (2) UNION ALL SELECT n + 1 FROM ids WHERE n < ?)"
    with open_database(output_directory) as database, database.begin_transaction():
        database.execute("PRAGMA defer_foreign_keys = ON")
        query = f"""{numbers} INSERT INTO slides
            (id, place, path, label, folded, state, since, result_id, line, case_id, case_summary)
            SELECT n, CAST(n AS BLOB), path, 'S' || n || '_a.svs', 's' || n || '_a.svs', state,
            since, n, line, n, case_summary FROM ids, slides WHERE id = 1"""
        database.execute(query, count)
        query = f"""{numbers} INSERT INTO cases
            (id, folded, case_group, needs_action, revision, changed)
            SELECT n, 's' || n || '_a.svs', iif(n % 2, 'test-needed', 'no-test-needed'), n % 2,
            revision, changed FROM ids, cases WHERE id = 1"""
        database.execute(query, count)
        query = f"""{numbers} INSERT INTO events (time, kind, slide_id, result_id, detail)
            SELECT time, kind, n, n, detail FROM ids, events WHERE slide_id = 1"""
        database.execute(query, count)
        query = f"""{numbers} INSERT INTO results SELECT n, n, version, key, complete, started,
            finished, result FROM ids, results WHERE id = 1"""
        database.execute(query, count)
