"""Grouping other tools' PyTorch heads, one file for each fold, into ensembles."""

import dataclasses
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from stainline.engine.bundle.feature_space import NIEHUES_SPACE
from stainline.engine.common.errors import StainlineError
from stainline.engine.inputs.label_polarity import detect_label_inversion
from stainline.models.heads.ensemble import Ensemble
from stainline.models.heads.task import PredictionTask
from stainline.models.importers import published
from stainline.models.importers.checkpoints import CheckpointHead, read_checkpoint_head
from stainline.models.importers.labels import HeadLabels
from stainline.models.importers.marugoto import MarugotoHead, read_marugoto_head

log = logging.getLogger(__name__)


def load_checkpoint_ensembles(
    paths: Sequence[Path], labels: HeadLabels, *, published_only: bool
) -> list[Ensemble]:
    """Return one ensemble for each head of Wagner et al., and one for each target of the rest."""
    ensembles, by_target = [], defaultdict(list)
    for path in paths:
        wagner_labels = published.identify_wagner_head(path)
        if published_only and not wagner_labels:
            raise StainlineError(f"{path} is not one of the paper's published heads")
        head = read_checkpoint_head(path)
        if not wagner_labels:
            by_target[head.target].append(head)
            continue
        wagner_labels = dataclasses.replace(wagner_labels, trained_on=labels.trained_on)
        task = wagner_labels.build_task(path, head.model, head.width, head.output_count)
        task = replace(task, space=task.space or published.WAGNER_SPACE)
        ensembles.append(Ensemble(task, [head.network]))
    return ensembles + [_build_checkpoint_ensemble(heads, labels) for heads in by_target.values()]


def _build_checkpoint_ensemble(heads: list[CheckpointHead], labels: HeadLabels) -> Ensemble:
    first = heads[0]
    layouts = [(head.model, head.width, head.output_count, head.classes) for head in heads]
    _require_equal_layouts([head.path for head in heads], layouts)
    if first.classes and labels.classes not in ((), first.classes):
        raise StainlineError(f"{first.path} has the classes {first.classes}; omit --class")
    labels = dataclasses.replace(
        labels, target=labels.target or first.target, classes=labels.classes or first.classes
    )
    task = labels.build_task(first.path, first.model, first.width, first.output_count)
    return Ensemble(task, [head.network for head in heads])


def load_marugoto_ensembles(paths: Sequence[Path], *, published_only: bool) -> list[Ensemble]:
    by_target = defaultdict(list)
    for head in map(read_marugoto_head, paths):
        if published_only and not published.is_published(head):
            raise StainlineError(f"{head.path} is not one of the paper's published heads")
        by_target[head.target, bool(head.clinical)].append(head)
    return [_build_marugoto_ensemble(heads) for heads in by_target.values()]


def _build_marugoto_ensemble(heads: list[MarugotoHead]) -> Ensemble:
    first = heads[0]
    layouts = [
        (h.classes, h.model.width, [(item.name, item.categories) for item in h.clinical])
        for h in heads
    ]
    _require_equal_layouts([head.path for head in heads], layouts)
    if all(map(published.is_published, heads)) and not first.clinical:
        threshold, source = published.THRESHOLDS[first.target], "Niehues et al. 2023"
    else:
        kind = f"{first.target} multi-input" if first.clinical else first.target
        log.warning("The %s heads come with no threshold, so they never rule out", kind)
        threshold, source = None, "none"
    inputs = tuple(
        replace(
            items[0],
            low=float(math.floor(min(item.low for item in items))),
            high=float(math.ceil(max(item.high for item in items))),
        )
        for items in zip(*(head.clinical for head in heads), strict=True)
    )
    # The file does not name its encoder, but RetCCL is marugoto's only one of this width.
    width = first.model.width - sum(item.width for item in inputs)
    space = NIEHUES_SPACE if width == NIEHUES_SPACE.width else None
    # The file names no positive class, and its alphabetical order puts 0 and "negative" first.
    positive = min(
        first.classes, key=lambda c: bool(detect_label_inversion(first.target, first.classes, c))
    )
    task = PredictionTask(first.target, first.classes, positive, space, threshold, source)
    return Ensemble(replace(task, clinical=inputs), [head.model for head in heads])


def _require_equal_layouts(paths: Sequence[Path], layouts: Sequence[object]) -> None:
    for path, layout in zip(paths, layouts, strict=True):
        if layout != layouts[0]:
            raise StainlineError(f"{path} and {paths[0]} differ in their classes or inputs")
