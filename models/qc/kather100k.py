"""TIAToolbox's `resnet18-kather100k` tissue classifier, as a tumour classifier on pixels."""

from pathlib import Path

import timm
import torch
from torch import Tensor, nn

from stainline.engine.bundle.manifest import PixelClassifierSpec
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import compute_sha256
from stainline.models.encoders.weights import read_checkpoint
from stainline.models.qc.networks import QC_MODEL_FORMAT, QcModelRecord, TrainedQcModel

CLASSES = ("BACK", "NORM", "DEB", "TUM", "ADI", "MUC", "MUS", "STR", "LYM")
INPUT_PX, TILE_UM = 224, 112.0

_TUMOUR_INDEX = CLASSES.index("TUM")
_ASSUMED_METRICS = {"specificity": 0.99}
"""TIAToolbox reports an F1 of 0.990, and no specificity."""


class Kather100kNet(nn.Module):
    """Maps uint8 RGB tiles, (batch, 224, 224, 3), to the log-odds of TUM against the rest."""

    def __init__(self) -> None:
        super().__init__()
        trunk = [*timm.create_model("resnet18").children()][:-2]  # As torchvision orders them.
        self.feat_extract = nn.Sequential(*trunk)
        self.classifier = nn.Linear(512, len(CLASSES))

    def forward(self, tiles: Tensor) -> Tensor:
        maps = self.feat_extract(tiles.float().permute(0, 3, 1, 2) / 255)
        logits = self.classifier(maps.mean(dim=(2, 3)))
        others = torch.cat([logits[:, :_TUMOUR_INDEX], logits[:, _TUMOUR_INDEX + 1 :]], dim=1)
        largest = others.amax(dim=1)  # Not every runtime's ReduceLogSumExp avoids overflow.
        log_sum = largest + (others - largest[:, None]).exp().sum(dim=1).log()
        return logits[:, _TUMOUR_INDEX] - log_sum


def load_kather100k(path: Path) -> TrainedQcModel:
    """Load a checkpoint that has exactly the expected tensors. No code in the file runs."""
    weights, network = read_checkpoint(path), Kather100kNet()
    if problem := _find_layout_problem(weights, network.state_dict()):
        raise StainlineError(
            f"{path} is not a checkpoint of TIAToolbox's resnet18-kather100k: {problem}"
        )
    network.load_state_dict(dict(weights))
    spec = PixelClassifierSpec(INPUT_PX, TILE_UM, compute_sha256(path))
    description = (
        "TIAToolbox's resnet18-kather100k (TIA Centre, University of Warwick; trained on "
        "NCT-CRC-HE-100K of Kather, Halama and Marx), CC BY 4.0, converted to ONNX. The checkpoint "
        f"had SHA-256 {spec.sha256}; its makers publish no hash to verify that against. "
        "Stainline has not measured its accuracy"
    )
    record = QcModelRecord(QC_MODEL_FORMAT, "tumour", None, description, _ASSUMED_METRICS)
    return TrainedQcModel(record, network.eval().requires_grad_(False), spec)


def _find_layout_problem(weights: object, expected: dict[str, Tensor]) -> str:
    if not isinstance(weights, dict):
        return "it holds no state dict"
    for name, tensor in expected.items():
        actual = weights.get(name)
        if actual is None and name.endswith("num_batches_tracked"):
            continue
        if not isinstance(actual, Tensor):
            return f"it lacks the tensor {name}"
        if actual.shape != tensor.shape:
            return f"{name} has the shape {tuple(actual.shape)}, not {tuple(tensor.shape)}"
        if not actual.isfinite().all():
            return f"{name} has non-finite values"
    return next((f"it has the unexpected key {n}" for n in weights if n not in expected), "")
