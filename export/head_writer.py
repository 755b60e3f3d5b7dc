"""Writing a bundle's heads. An ONNX head is written without importing torch."""

import logging
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stainline.analysis.datasets.training_patients import BUNDLE_FILE_NAME
from stainline.engine.bundle.feature_space import FeatureSpace
from stainline.engine.bundle.manifest import Target
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import write_json
from stainline.models.heads.task import HeadEnsemble
from stainline.models.importers.onnx_head import OnnxEnsemble

log = logging.getLogger(__name__)


def write_heads(
    directory: Path,
    ensembles: Sequence[HeadEnsemble],
    space: FeatureSpace,
    known_answers: dict[str, NDArray[Any]],
) -> tuple[Target, ...]:
    """Write each ensemble's files, and add a bag and its logits to `known_answers`."""
    rng = np.random.default_rng(0)
    bag = rng.random((16, space.width)) ** 8 * rng.random((16, 1))
    known_answers["bag"] = bag.astype(np.float16)
    targets: list[Target] = []
    for index, ensemble in enumerate(ensembles):
        task, stem = ensemble.task, f"heads-{index}"
        logits = known_answers[f"logits_{index}"] = ensemble.compute_logits(known_answers["bag"])
        log.info("Exporting %d heads for %s", len(logits), task.target)
        suffix = task.name_suffix * any(target.name == task.target for target in targets)
        is_onnx = isinstance(ensemble, OnnxEnsemble)
        target = Target(
            name=task.target + suffix,
            classes=task.classes,
            positive=task.positive,
            threshold=task.threshold,
            threshold_source=task.threshold_source,
            rule_out=task.rule_out_label,
            folds=len(logits),
            graph=None if task.model == "transformer" else f"{stem}.onnx",
            weights=None if is_onnx else f"{stem}.safetensors",
            model=task.model,
            clinical=task.clinical,
            slide_networks=f"{stem}.npz" if task.model == "chowder" else None,
            suffix=suffix,
            has_batch_axis=isinstance(ensemble, OnnxEnsemble) and ensemble.head.has_batch_axis,
        )
        if isinstance(ensemble, OnnxEnsemble):
            shutil.copyfile(ensemble.head.path, directory / f"{stem}.onnx")
        else:
            _write_torch_heads(directory, ensemble, target)
        if ensemble.training_patients:
            write_json(directory / BUNDLE_FILE_NAME.format(index), ensemble.training_patients)
        targets.append(target)
    columns = Counter(name for target in targets for name in (*target.columns, target.call_column))
    for name, count in columns.items():
        if count > 1:
            raise StainlineError(f"two result columns would be named {name}; rename a class")
    return tuple(targets)


def _write_torch_heads(directory: Path, ensemble: HeadEnsemble, target: Target) -> None:
    import onnx

    from stainline.export.graphs import export_heads_graph
    from stainline.models.heads.base import TileHead
    from stainline.models.heads.chowder import Chowder
    from stainline.models.heads.ensemble import Ensemble, save_heads

    assert isinstance(ensemble, Ensemble) and target.weights
    save_heads(directory / target.weights, ensemble.heads)
    if target.graph:
        graph = export_heads_graph([head for head in ensemble.heads if isinstance(head, TileHead)])
        onnx.save(graph, directory / target.graph)
    if target.slide_networks:
        chowders = [head for head in ensemble.heads if isinstance(head, Chowder)]
        layers = zip(*(head.slide.state_dict().values() for head in chowders), strict=True)
        np.savez(directory / target.slide_networks, *map(np.stack, layers), allow_pickle=False)
