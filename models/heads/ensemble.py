"""One target's heads, and the training run that stores them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from stainline.analysis.datasets.training_patients import TrainingPatients
from stainline.engine.common.arrays import Floats
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.model_choices import POOLING_BY_MODEL, ModelName
from stainline.engine.common.storage import read_json
from stainline.engine.inference.heads import build_head_input
from stainline.engine.inference.pooling import softmax
from stainline.engine.inputs.clinical import (
    ClinicalValues,
    encode_clinical_values,
    make_example_values,
)
from stainline.models.encoders.definitions import ENCODER_FILE
from stainline.models.encoders.pretrained import TileEncoder
from stainline.models.encoders.trained import read_encoder
from stainline.models.heads.attmil import AttMIL
from stainline.models.heads.base import Head
from stainline.models.heads.chowder import Chowder
from stainline.models.heads.clam import Clam
from stainline.models.heads.stored_runs import recompute_threshold, recover_training_patients
from stainline.models.heads.task import RUN_FILE, PredictionTask
from stainline.models.heads.tilewise import TileClassifier
from stainline.models.heads.transformer import Transformer

RUN_FORMAT = 3
HEADS_FILE = "heads.safetensors"

_HEAD_TYPES: dict[ModelName, type[Head]] = {
    "attmil": AttMIL,
    "clinical-only": AttMIL,
    "chowder": Chowder,
    "transformer": Transformer,
    "inpt": TileClassifier,
    "idars": TileClassifier,
    "clam-sb": Clam,
    "clam-mb": Clam,
}


@dataclass(frozen=True)
class Ensemble:
    task: PredictionTask
    heads: list[Head]
    encoder: TileEncoder | None = None
    """Set only for a tile model, which trains its own encoder."""
    training_patients: TrainingPatients | None = None

    @property
    def feature_width(self) -> int:
        return self.heads[0].width - sum(item.width for item in self.task.clinical)

    @torch.no_grad()
    def compute_logits(
        self, features: Floats, clinical_values: ClinicalValues | None = None
    ) -> Floats:
        """Return logits, (folds, classes), for one bag. `clinical_values` default to examples."""
        values = clinical_values or make_example_values(self.task.clinical)
        patient = encode_clinical_values(self.task.clinical, values)
        tiles = torch.from_numpy(build_head_input(self.task.model, features, patient))
        return torch.cat([head.eval()(tiles, [len(tiles)]) for head in self.heads]).numpy()

    def compute_probabilities(self, features: Floats, clinical_values: ClinicalValues) -> Floats:
        return softmax(self.compute_logits(features, clinical_values).astype(float), axis=1)


class RunRecord(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: int
    task: PredictionTask
    training: dict[str, Any]


def save_heads(path: Path, heads: list[Head]) -> None:
    path.write_bytes(save(nn.ModuleList(heads).state_dict()))


def load_heads(path: Path, model: ModelName) -> list[Head]:
    try:
        folds: dict[int, dict[str, Tensor]] = {}
        for key, tensor in load_file(path).items():
            fold, name = key.split(".", 1)
            folds.setdefault(int(fold), {})[name] = tensor
        return [_HEAD_TYPES[model].from_weights(folds[fold]) for fold in sorted(folds)]
    except (OSError, SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise StainlineError(f"cannot read the heads in {path}: {error}") from error


def read_run_record(directory: Path) -> RunRecord:
    """Before format 3 the stored threshold was a mean over folds, so it is recomputed."""
    run = read_json(directory / RUN_FILE, RunRecord, newest_format=RUN_FORMAT)
    if run.format >= 3 or run.task.threshold is None:
        return run
    task, class_counts = run.task, run.training.get("patients")
    threshold = recompute_threshold(
        directory, task.target, task.classes, task.positive, class_counts
    )
    task = replace(task, threshold=threshold.value, threshold_source=threshold.source)
    return replace(run, task=task)


def load_run(directory: Path) -> Ensemble:
    task = read_run_record(directory).task.drop_inverted_threshold()
    is_tile_model = POOLING_BY_MODEL[task.model] == "mean"
    encoder = read_encoder(directory / ENCODER_FILE)[0] if is_tile_model else None
    heads = load_heads(directory / HEADS_FILE, task.model)
    patients = recover_training_patients(directory, directory / HEADS_FILE)
    return Ensemble(task, heads, encoder, patients)
