"""Runs each benchmarked program in its own process, so that none shares threads or memory."""

import logging
import multiprocessing
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from stainline.engine.bundle.loader import Bundle
from stainline.engine.common.errors import StainlineError
from stainline.engine.features.pipeline import CpuPipeline, split_into_batches
from stainline.engine.inputs.clinical import make_example_values
from stainline.engine.scoring.in_process import InProcessScorer
from stainline.engine.scoring.scorer import Scorer

log = logging.getLogger(__name__)

ENGINE_NAME = "stainline"

_ENCODER_ONLY_TILE_COUNT = 300
"""The number of tiles that `encoder-only` encodes. It reads no slide."""


@dataclass(frozen=True)
class BenchmarkConfig:
    bundle: Path
    weights: Path | None
    scorer_options: dict[str, Any]
    """The keyword arguments of `Scorer`. Unlike in `ScoringConfig`, `backend` may be "torch"."""

    def create_scorer(self, **overrides: Any) -> InProcessScorer:
        options = {"qc": False, "tumour_confirmed": True, **self.scorer_options, **overrides}
        if options.get("backend") == "torch":
            from stainline.benchmarks.baselines.torch_cuda import TorchBackend

            options["backend"] = TorchBackend(Bundle.from_directory(self.bundle), self.weights)
        return InProcessScorer(self.bundle, **options)


@dataclass(frozen=True)
class TimedRun:
    tile_count: int
    elapsed_s: float
    stage_seconds: dict[str, float]
    """Empty for a baseline."""


def list_installed_programs() -> list[str]:
    """Return the engine and the default baselines that are installed."""
    if not find_spec("timm"):
        return [ENGINE_NAME]
    peers = ["lazyslide", "lazyslide-bf16"] if find_spec("lazyslide") else []
    return [ENGINE_NAME, "reference", *peers]


class BenchmarkProcess(ProcessPoolExecutor):
    def __init__(self, name: str, config: BenchmarkConfig) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.name = name
        self.submit(_load_program, name, config).result()

    def warm_up(self, slide: Path) -> object:
        return self.submit(_warm_up_program, slide).result()

    def run(self, slide: Path) -> TimedRun:
        """Time the program from the slide's path to its result."""
        run = self.submit(_time_program, slide).result()
        log.info("%s, %s: %d tiles in %.2f s", slide.name, self.name, run.tile_count, run.elapsed_s)
        return run

    def get_peak_memory_mb(self) -> float | None:
        return self.submit(read_peak_memory_mb).result()


# The rest runs in the child process.


@dataclass(frozen=True)
class _Program:
    run: Callable[[Path], int]
    """Processes a slide, and returns its tile count."""
    warm_up: Callable[[Path], object]
    """Returns the settings in use, for the report."""
    stage_seconds: dict[str, float] = field(default_factory=dict)
    """Those of the latest `run`."""


_program: _Program


def _load_program(name: str, config: BenchmarkConfig) -> None:
    global _program
    # Python 3.14 defaults to forkserver, with which a baseline's DataLoader workers would repeat
    # their imports for every slide. A user who tunes the baseline would select fork.
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)
    if name.startswith(ENGINE_NAME):
        _program = _load_engine(config, qc=name == ENGINE_NAME)
    elif name == "encoder-only":
        _program = _load_encoder(config)
    else:
        _program = _load_baseline(name, config)


def _load_engine(config: BenchmarkConfig, *, qc: bool) -> _Program:
    """Score in a worker process, as users do. Only the "torch" backend runs in this process."""
    if config.scorer_options.get("backend") == "torch":
        scorer: Scorer | InProcessScorer = config.create_scorer(qc=qc)
    else:
        scorer = Scorer(config.bundle, qc=qc, **config.scorer_options)
    scorer.info.require_encoder()
    targets = scorer.info.manifest.targets
    clinical = make_example_values([item for target in targets for item in target.clinical])
    process_slide = partial(scorer.score, clinical=clinical) if targets else partial(scorer.extract)
    stage_seconds: dict[str, float] = {}

    def run(slide: Path) -> int:
        result = process_slide(slide)
        if not (result.ok or result.probabilities):  # A small slide is scored, but fails QC.
            raise StainlineError(f"cannot time {slide}: {result.reason}")
        stage_seconds.clear()
        stage_seconds.update(result.stage_seconds)
        return result.tiles or 0

    def warm_up(slide: Path) -> str:
        return f"{scorer}, decoder {process_slide(slide).provenance.get('decoder')}"

    return _Program(run, warm_up, stage_seconds)


def _load_encoder(config: BenchmarkConfig) -> _Program:
    """Run only the encoder, with the engine's threads and batch sizes, on preprocessed tiles."""
    scorer = config.create_scorer()
    scorer.info.require_encoder()
    if not isinstance(scorer.pipeline, CpuPipeline):
        raise StainlineError("encoder-only is measured on the CPU; give --device cpu")
    encoder, pool = scorer.pipeline.encoder, scorer.pool
    indices = list(split_into_batches(np.arange(_ENCODER_ONLY_TILE_COUNT), pool.worker_count))
    known_tiles = scorer.bundle.known_answers["tiles"]
    tiles_by_size = {len(batch): known_tiles[batch % len(known_tiles)] for batch in indices}
    batches = [tiles_by_size[len(batch)] for batch in indices]

    def run(_: Path) -> int:
        return sum(map(len, pool.map(encoder, batches)))

    return _Program(run, lambda slide: run(slide) and str(scorer.info))


def _load_baseline(name: str, config: BenchmarkConfig) -> _Program:
    from stainline.benchmarks.baselines.peers import Baseline
    from stainline.benchmarks.baselines.reference import ReferencePipeline

    bundle, weights = Bundle.from_directory(config.bundle), config.weights
    mpp, tuned = config.scorer_options.get("mpp"), "bf16" in name
    if name == "reference":
        reference = ReferencePipeline(bundle, weights)
        return _Program(lambda s: len(reference.score_slide(s, mpp).origins), lambda _: "fp32")
    if name == "loader-fp16":
        from stainline.benchmarks.baselines.torch_cuda import DataLoaderBaseline

        loader = DataLoaderBaseline(bundle, weights, mpp)
        return _Program(loader.run, lambda slide: loader.run(slide) and str(loader))
    if name.startswith("wsinfer"):
        from stainline.benchmarks.baselines.wsinfer import WsInferBaseline

        peer: Baseline = WsInferBaseline(bundle, weights, mpp, tuned=tuned)
    else:
        from stainline.benchmarks.baselines.lazyslide import LazySlideBaseline

        peer = LazySlideBaseline(bundle, weights, mpp, tuned=tuned, coarse="coarse" in name)
    return _Program(peer.run, peer.warm_up)


def _warm_up_program(slide: Path) -> object:
    return _program.warm_up(slide)


def _time_program(slide: Path) -> TimedRun:
    start = time.perf_counter()
    tile_count = _program.run(slide)
    return TimedRun(tile_count, time.perf_counter() - start, _program.stage_seconds)


def read_peak_memory_mb() -> float | None:
    """Return the sum of the peak RSS of this process and its running children. Linux only."""
    if sys.platform != "linux":
        return None
    children = " ".join(f.read_text() for f in Path("/proc/self/task").glob("*/children")).split()
    statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in ("self", *children))
    return round(sum(map(int, re.findall(r"VmHWM:\s*(\d+)", statuses))) * 1.024e-3)
