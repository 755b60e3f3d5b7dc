"""The speed-up of triage and the calls that it changes: replayed on features, timed on slides."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from stainline.benchmarks.runner import BenchmarkConfig
from stainline.benchmarks.synthetic.bags import BagBuilder, TileOutputs, generate_tissue_cells
from stainline.benchmarks.synthetic.slides import write_slide
from stainline.engine.common.errors import StainlineError
from stainline.engine.features.feature_file import read_features
from stainline.engine.features.sampling import TileSample, order_tiles
from stainline.engine.inputs.clinical import make_example_values
from stainline.engine.inputs.discovery import Source, find_sources
from stainline.engine.preprocessing.tile_layout import TileLayout
from stainline.engine.scoring import early_stopping
from stainline.engine.scoring.in_process import InProcessScorer
from stainline.engine.scoring.triage import check_triage_support

log = logging.getLogger(__name__)

_BAG_KINDS: dict[str, tuple[float, Callable[[BagBuilder], TileOutputs | None]]] = {
    "built, uneven": (0.75, BagBuilder.build_heterogeneous_bag),
    "built, near the threshold": (0.25, BagBuilder.build_borderline_bag),
    "built, a compact focus decides": (0.25, partial(BagBuilder.build_focal_bag, compact=True)),
    "built, a scattered focus decides": (0.25, partial(BagBuilder.build_focal_bag, compact=False)),
}
"""For each row label, the number of bags as a fraction of `bag_count`, and their builder."""


@dataclass(frozen=True)
class TriageTrial:
    speedup: float
    call_changed: bool
    false_rule_out: bool
    outside_interval: bool


@dataclass(frozen=True)
class TriageSummaryRow:
    slide: str
    precision: str
    bags: int
    median_speedup: float
    """The ratio of encoded tiles for a replay, and of seconds for timed slides."""
    changed_calls: int
    false_rule_outs: int
    outside_interval: int
    speedups: list[float]


def measure_triage(
    config: BenchmarkConfig, inputs: Sequence[Path], *, bag_count: int, tile_count: int
) -> list[TriageSummaryRow]:
    sources, trials_by_label = find_sources(inputs), defaultdict(list)
    with config.create_scorer(qc=True) as scorer:
        scorer.info.require_heads()
        if cause := check_triage_support(scorer.info.manifest.targets):
            raise StainlineError(f"triage reads every tile with {config.bundle}, since {cause}")
        if stored := [_compute_tile_outputs(scorer, s) for s in sources if s.kind == "features"]:
            trials_by_label["stored features", "replayed"] = [replay_triage(*bag) for bag in stored]
            first_outputs = [outputs[0] for outputs, _ in stored]
            for kind, trial in _replay_synthetic_bags(first_outputs, bag_count, tile_count):
                trials_by_label[kind, "replayed"].append(trial)
        if slides := [source for source in sources if source.kind != "features"]:
            with config.create_scorer(qc=True, triage=True) as triage_scorer:
                trials_by_label["slides", str(scorer.info.precision)] = [
                    _time_triage(scorer, triage_scorer, source, tile_count) for source in slides
                ]
    return [
        TriageSummaryRow(
            *label,
            len(trials),
            median(trial.speedup for trial in trials),
            sum(trial.call_changed for trial in trials),
            sum(trial.false_rule_out for trial in trials),
            sum(trial.outside_interval for trial in trials),
            [round(trial.speedup, 2) for trial in trials],
        )
        for label, trials in trials_by_label.items()
    ]


def replay_triage(outputs: Sequence[TileOutputs], layout: TileLayout) -> TriageTrial:
    """Apply the engine's tile order and stopping rule to one bag's `outputs`, one per target."""
    count, read_indices = len(outputs[0].logits), np.empty(0, np.int64)
    intervals: list[early_stopping.ScoreInterval] = []

    def can_stop() -> bool:
        sample = TileSample(len(read_indices), count) if len(read_indices) < count else None
        sampled_outputs = [output.select_tiles(read_indices) for output in outputs]
        intervals[:] = [
            early_stopping.compute_score_interval(s.target, s.attention, s.logits, sample)
            for s in sampled_outputs
        ]
        return all(
            early_stopping.is_call_certain(s.target, interval, sample=sample)
            for s, interval in zip(sampled_outputs, intervals, strict=True)
        )

    for indices in early_stopping.iterate_samples(order_tiles(layout, count), can_stop):
        read_indices = np.concatenate([read_indices, indices])
    if len(read_indices) == count:
        return TriageTrial(1.0, False, False, False)
    full_rule_outs = np.array([output.margin < 0 for output in outputs])
    triage_rule_outs = np.array([o.select_tiles(read_indices).margin < 0 for o in outputs])
    outside = any(
        not low <= o.score <= high for o, (low, high) in zip(outputs, intervals, strict=True)
    )
    call_changed = bool((triage_rule_outs != full_rule_outs).any())
    false_rule_out = bool((triage_rule_outs & ~full_rule_outs).any())
    return TriageTrial(count / len(read_indices), call_changed, false_rule_out, outside)


def _compute_tile_outputs(
    scorer: InProcessScorer, source: Source
) -> tuple[list[TileOutputs], TileLayout]:
    try:
        features = read_features(source.path)
        scorer.info.manifest.space.require_compatible(features.space, needed_by="the heads")
        features.require_valid()
    except StainlineError as error:
        raise StainlineError(f"{source.path}: {error}") from error
    outputs = []
    for head in scorer.heads:
        if head.target.threshold is not None:
            clinical = make_example_values(head.target.clinical)
            attention, logits = head.compute_tile_outputs(features.values, scorer.pool, clinical)
            outputs.append(TileOutputs(head.target, attention, logits))
    return outputs, features.layout


def _replay_synthetic_bags(
    stored: Sequence[TileOutputs], bag_count: int, tile_count: int
) -> Iterator[tuple[str, TriageTrial]]:
    """Build and replay bags from `stored`, the outputs of each input for one target."""
    attention = np.concatenate([output.attention for output in stored])
    logits = np.concatenate([output.logits for output in stored])
    source_tiles, rng = TileOutputs(stored[0].target, attention, logits), np.random.default_rng(0)
    input_ends = np.cumsum([len(output.logits) for output in stored])
    indices_by_input = np.split(np.arange(len(logits)), input_ends[:-1])
    for kind, (fraction, build) in _BAG_KINDS.items():
        for _ in range(round(fraction * bag_count)):
            cells = generate_tissue_cells(tile_count, rng)
            builder = BagBuilder(source_tiles, indices_by_input, cells, rng)
            if bag := build(builder):
                yield kind, replay_triage([bag], builder.layout)


def _time_triage(
    full_scorer: InProcessScorer, triage_scorer: InProcessScorer, source: Source, tile_count: int
) -> TriageTrial:
    """Score `source` both ways. Tile images first become a 20x slide of `tile_count` tiles."""
    clinical = make_example_values([i for head in full_scorer.heads for i in head.target.clinical])
    with TemporaryDirectory() as work_directory:
        slide: Source | Path = source
        if source.kind == "tiles":
            slide = _write_mosaic_slide(source, Path(work_directory, "a.svs"), tile_count)
        full = full_scorer.score(slide, clinical=clinical)
        sampled = triage_scorer.score(slide, clinical=clinical)
    if not (full.probabilities and sampled.triage):
        raise StainlineError(f"cannot time {source.path}: {full.reason}")
    message = "%s: %.1f s, and %.1f s with %d tiles"
    log.info(message, source.name, full.seconds, sampled.seconds, sampled.triage.tiles_used)
    outside = any(
        not low - 1e-4 <= full.probabilities[f"{name}_{full.rules[name].positive}"] <= high + 1e-4
        for name, (low, high) in sampled.triage.intervals.items()
    )
    false_rule_out = any(
        sampled.calls.get(target.name) == target.rule_out != full.calls.get(target.name)
        for target in full_scorer.info.manifest.targets
    )
    speedup = full.seconds / sampled.seconds
    return TriageTrial(speedup, full.calls != sampled.calls, false_rule_out, outside)


def _write_mosaic_slide(source: Source, path: Path, tile_count: int) -> Path:
    from stainline.models.qc.tumour import build_mosaic

    texture = build_mosaic(source.files, 1920, np.random.default_rng(0))
    column_count = round(tile_count**0.5)
    grid_size = column_count, -(-tile_count // column_count)
    return write_slide(path, texture, mpp=0.499, grid_size=grid_size)
