"""The QC networks, their training loop and their storage format."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate, max_pool2d

from stainline.engine.bundle.feature_space import FeatureSpace
from stainline.engine.bundle.manifest import PixelClassifierSpec
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import read_json, write_directory_atomically, write_json

QC_MODEL_FORMAT = 1
RECORD_FILE, WEIGHTS_FILE = "qc.json", "qc.safetensors"
MIN_HELD_OUT_METRIC = 0.7
"""A model with any held-out metric below this cannot be exported into a bundle."""


class TumourNet(nn.Module):
    """Maps features to a logit through one hidden layer of 256 units."""

    mean: Tensor
    gain: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("gain", torch.ones(()))
        self.layers = nn.Sequential(
            nn.Dropout(0.25), nn.Linear(width, 256), nn.ReLU(), nn.Linear(256, 1)
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.layers((features - self.mean) * self.gain)[:, 0]


class MatterNet(nn.Module):
    """Maps uint8 images, (batch, height, width, 3), to a logit per pixel.

    The height and width must be multiples of 4.
    """

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_build_conv_block, (3, 8, 16), (8, 16, 32)))
        self.up = nn.ModuleList(map(_build_conv_block, (32 + 16, 16 + 8), (16, 8)))
        self.last = nn.Conv2d(8, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        maps = [self.down[0](images.float().permute(0, 3, 1, 2) / 128 - 1)]
        for block in self.down[1:]:
            maps.append(block(max_pool2d(maps[-1], 2)))
        upsampled = maps.pop()
        for block in self.up:
            upsampled = block(torch.cat([interpolate(upsampled, scale_factor=2), maps.pop()], 1))
        return self.last(upsampled)[:, 0]


def _build_conv_block(inputs: int, outputs: int) -> nn.Module:
    layers = [
        (nn.Conv2d(width, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())
        for width in (inputs, outputs)
    ]
    return nn.Sequential(*layers[0], *layers[1])


def train_network(
    network: nn.Module,
    sample_batch: Callable[[], tuple[Tensor, Tensor]],
    *,
    step_count: int,
    learning_rate: float,
) -> None:
    optimiser = torch.optim.AdamW(network.parameters(), learning_rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, step_count)
    network.train()
    for _ in range(step_count):
        inputs, truth = sample_batch()
        optimiser.zero_grad()
        binary_cross_entropy_with_logits(network(inputs), truth.float()).backward()
        optimiser.step()
        schedule.step()
    network.eval().requires_grad_(False)


class QcModelRecord(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: int
    kind: Literal["tumour", "matter"]
    space: FeatureSpace | None
    """The feature space of a tumour classifier's input."""
    held_out: str
    figures: dict[str, float]

    def require_min_metrics(self, directory: Path) -> None:
        failures = [f"{k} {v:.2f}" for k, v in self.figures.items() if not v >= MIN_HELD_OUT_METRIC]
        if failures:
            raise StainlineError(
                f"the {self.kind} model in {directory} is too poor for a bundle: held-out "
                f"{' and '.join(failures)}, but the minimum is {MIN_HELD_OUT_METRIC}. "
                "Check the labels and --mpp, or train on more data"
            )


@dataclass(frozen=True)
class TrainedQcModel:
    record: QcModelRecord
    network: nn.Module
    pixels: PixelClassifierSpec | None = None
    """Set for a tumour classifier that takes pixels, not features."""

    def save(self, directory: Path) -> None:
        (directory / WEIGHTS_FILE).write_bytes(save(self.network.state_dict()))
        write_json(directory / RECORD_FILE, self.record)

    @classmethod
    def from_directory(cls, directory: Path) -> "TrainedQcModel":
        if not (directory / RECORD_FILE).is_file():
            raise StainlineError(
                f"{directory} has no {RECORD_FILE}; create it with `stainline train-qc`"
            )
        record = read_json(directory / RECORD_FILE, QcModelRecord, newest_format=QC_MODEL_FORMAT)
        record.require_min_metrics(directory)
        network = TumourNet(record.space.width) if record.space else MatterNet()
        try:
            network.load_state_dict(load_file(directory / WEIGHTS_FILE))
        except (OSError, SafetensorError, RuntimeError) as error:
            raise StainlineError(f"cannot read {directory / WEIGHTS_FILE}: {error}") from error
        return cls(record, network.eval().requires_grad_(False))


def write_model_directory(path: Path) -> AbstractContextManager[Path]:
    return write_directory_atomically(path, marker=RECORD_FILE, patterns=[WEIGHTS_FILE])
