"""Throughput and latency of the engine and the baselines, measured in the same run."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np

from stainline.benchmarks.runner import ENGINE_NAME, BenchmarkConfig, BenchmarkProcess, TimedRun


@dataclass(frozen=True)
class ThroughputRow:
    slide: str
    contender: str
    tiles: int
    tiles_per_s: float
    """The median over the runs in `seconds`."""
    engine_speedup: float
    """The engine's `tiles_per_s` divided by this row's."""
    peak_memory_mb: float | None
    seconds: list[float]
    settings: object
    stage_ms_per_tile: dict[str, float]


@dataclass(frozen=True)
class LatencyRow:
    slide: str
    contender: str
    tiles: int
    cold_median_s: float
    """From process start to the first result, including imports and model loading."""
    cold_p95_s: float
    warm_median_s: float
    warm_p95_s: float
    settings: object
    stage_ms_per_tile: dict[str, float]


def measure_throughput(
    config: BenchmarkConfig, slides: Sequence[Path], names: Sequence[str], repeats: int
) -> Iterator[ThroughputRow]:
    """Interleave the programs' runs, so that a change in machine speed affects them all."""
    with ExitStack() as stack:
        processes = {name: stack.enter_context(BenchmarkProcess(name, config)) for name in names}
        for slide in slides:
            settings = {name: processes[name].warm_up(slide) for name in names}
            runs: dict[str, list[TimedRun]] = {name: [] for name in names}
            for name in [*names] * repeats:
                runs[name].append(processes[name].run(slide))
            rates = {name: median(r.tile_count / r.elapsed_s for r in runs[name]) for name in names}
            for name in names:
                yield ThroughputRow(
                    slide.name,
                    name,
                    runs[name][0].tile_count,
                    rates[name],
                    rates[ENGINE_NAME] / rates[name],
                    processes[name].get_peak_memory_mb(),
                    [run.elapsed_s for run in runs[name]],
                    settings[name],
                    _compute_stage_ms_per_tile(runs[name]),
                )


def measure_latency(
    config: BenchmarkConfig, slides: Sequence[Path], names: Sequence[str], repeats: int
) -> Iterator[LatencyRow]:
    for slide, name in product(slides, names):
        with BenchmarkProcess(name, config) as process:
            settings = process.warm_up(slide)
            warm = [process.run(slide) for _ in range(repeats)]
        cold_seconds = [_time_cold_start(name, config, slide) for _ in range(repeats)]
        yield LatencyRow(
            slide.name,
            name,
            warm[0].tile_count,
            *_compute_median_and_p95(cold_seconds),
            *_compute_median_and_p95([run.elapsed_s for run in warm]),
            settings,
            _compute_stage_ms_per_tile(warm),
        )


def _compute_median_and_p95(seconds: Sequence[float]) -> tuple[float, float]:
    return median(seconds), float(np.percentile(seconds, 95))


def _time_cold_start(name: str, config: BenchmarkConfig, slide: Path) -> float:
    start = time.perf_counter()
    with BenchmarkProcess(name, config) as process:
        process.run(slide)
        return time.perf_counter() - start


def _compute_stage_ms_per_tile(runs: Sequence[TimedRun]) -> dict[str, float]:
    return {
        stage: median(1000 * run.stage_seconds[stage] / run.tile_count for run in runs)
        for stage in runs[0].stage_seconds
    }
