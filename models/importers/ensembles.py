"""From the paths given to `--heads` to one ensemble for each target."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from stainline.engine.common.errors import StainlineError
from stainline.engine.common.model_choices import PublishedName
from stainline.models.heads.task import RUN_FILE, HeadEnsemble
from stainline.models.importers.labels import NO_LABELS, HeadLabels
from stainline.models.importers.onnx_head import OnnxEnsemble, read_onnx_head

CHECKPOINT_MODELS = ("transformer", "clam-sb", "clam-mb")
"""The models of STAMP 2, CLAM and HistoBistro, none of which normalises stain at inference."""

_SEARCH_PATTERNS = (RUN_FILE, "*.pkl", "model.ckpt", "s_*_checkpoint.pt", "*_CRC_model.pth")
_CLAM_RESULTS_PATTERN = "split_*_results.pkl"
_CHECKPOINT_SUFFIXES = (".ckpt", ".pt", ".pth")


def load_ensembles(
    paths: Sequence[Path],
    labels: HeadLabels = NO_LABELS,
    *,
    published: PublishedName | None = None,
) -> list[HeadEnsemble]:
    """Load training runs and other tools' heads, searching directories recursively.

    With `published`, refuse any head that is not that paper's. Image-only ensembles come first in
    the result. ONNX heads need no torch.
    """
    runs, graphs, checkpoints, pickles = _find_head_files(paths)
    if labels != NO_LABELS and (published or not (graphs or checkpoints)):
        raise StainlineError(
            "--target, --class, --positive and --trained-on apply only to --heads from STAMP or "
            "CLAM, or in ONNX, without --published"
        )
    unpublished = [*runs, *graphs, *(pickles if published == "wagner-2023" else checkpoints)]
    if published and unpublished:
        raise StainlineError(f"{unpublished[0]} is not one of the paper's published heads")
    ensembles: list[HeadEnsemble] = []
    if runs or checkpoints or pickles:
        from stainline.models.heads.ensemble import load_run
        from stainline.models.importers import folds

        ensembles += map(load_run, runs)
        ensembles += folds.load_marugoto_ensembles(pickles, published_only=bool(published))
        ensembles += folds.load_checkpoint_ensembles(
            checkpoints, labels, published_only=bool(published)
        )
    for head in map(read_onnx_head, graphs):
        task = labels.build_task(head.path, head.model, head.width, head.output_count)
        ensembles.append(OnnxEnsemble(task, head))
    for name, count in Counter(e.task.target + e.task.name_suffix for e in ensembles).items():
        if count > 1:
            raise StainlineError(f"--heads gives {count} models for {name}; a bundle takes one")
    return sorted(ensembles, key=lambda ensemble: ensemble.task.name_suffix)


def _find_head_files(paths: Sequence[Path]) -> list[list[Path]]:
    """Return the run directories, the ONNX graphs, the checkpoints and marugoto's pickles."""
    files: dict[Path, Path] = {}
    for path in paths:
        matches = [file for pattern in _SEARCH_PATTERNS for file in path.rglob(pattern)]
        matches = sorted(file for file in matches if not file.match(_CLAM_RESULTS_PATTERN))
        if path.is_dir() and not matches:
            raise StainlineError(
                f"{path} holds neither a training run nor any of {', '.join(_SEARCH_PATTERNS[1:])}"
            )
        files.update({file.resolve(): file for file in matches or [path]})
    runs, graphs, checkpoints, pickles = groups = [list[Path]() for _ in range(4)]
    for file in files.values():
        if file.name == RUN_FILE:
            runs.append(file.parent)
        elif file.suffix.lower() == ".onnx":
            graphs.append(file)
        else:
            (checkpoints if file.suffix.lower() in _CHECKPOINT_SUFFIXES else pickles).append(file)
    return groups
