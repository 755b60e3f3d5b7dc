"""Training attMIL, Chowder and transformer heads on bags of frozen features and clinical data."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from stainline.engine.bundle.feature_space import FeatureSpace
from stainline.engine.common.arrays import Floats, Ints
from stainline.models.datasets.bags import BagReader, BagStore, FeatureReader
from stainline.models.datasets.covariates import fit_standardisation
from stainline.models.datasets.plan import Fold, TrainingPlan
from stainline.models.datasets.settings import TrainingSettings
from stainline.models.heads.attmil import AttMIL
from stainline.models.heads.base import Head
from stainline.models.heads.chowder import DEFAULT_MEMBER_COUNT, Chowder
from stainline.models.heads.transformer import Transformer
from stainline.models.training import fitting
from stainline.models.training.fitting import Rng

MAX_BAG_TILES = 512


@dataclass(frozen=True)
class TrainingSchedule:
    batch_size: int
    peak_lr: float
    uses_validation: bool
    """If false, train on the validation patients too, and keep the last epoch."""
    centres_features: bool = False
    """Features are centred, and scaled by one factor to a variance of 1."""
    feature_dropout: float = 0.0
    """The dropout rate of centred features. All tiles of a bag share one mask."""
    attention_lr_factor: float = 1.0
    """Multiplies the attention's learning rate. At 1, the loss converges while the attention is
    still flat.
    """


SCHEDULES = {
    "paper": TrainingSchedule(batch_size=32, peak_lr=1e-4, uses_validation=True),
    "small": TrainingSchedule(
        batch_size=16,
        peak_lr=1e-3,
        uses_validation=False,
        centres_features=True,
        feature_dropout=0.5,
        attention_lr_factor=5,
    ),
}
TRANSFORMER_SCHEDULES = {
    "paper": replace(SCHEDULES["paper"], batch_size=4),
    "small": replace(SCHEDULES["small"], batch_size=4, peak_lr=6e-4),
}


class BagLearner(fitting.Learner):
    weights: Tensor
    mean: Tensor
    model: Head

    def __init__(
        self, bags: BagStore, plan: TrainingPlan, fold: Fold, settings: TrainingSettings
    ) -> None:
        super().__init__(settings.epoch_count, settings.device, settings.precision)
        self._bags, self._labels, self._width = bags, plan.labels, bags[0].shape[1]
        name = settings.select_schedule(len(plan.labels))
        schedules = TRANSFORMER_SCHEDULES if settings.model == "transformer" else SCHEDULES
        self._schedule = schedule = schedules[name]
        train = fold.train if schedule.uses_validation else np.r_[fold.train, fold.valid]
        self._train_indices, self._valid_indices = train, fold.valid
        self.register_buffer("weights", fitting.compute_class_weights(plan.labels[train]))
        mean, self._gain = torch.zeros(self._width), 1.0
        if schedule.centres_features:
            mean, self._gain = self._estimate_scaling()
        self.register_buffer("mean", mean)
        inputs, values = plan.task.clinical, plan.clinical_values
        column_count = sum(item.width - 1 for item in inputs)
        # As in the published heads, the clinical columns together weigh as much as the features.
        rms_norm = math.sqrt(max(column_count, self._width * schedule.centres_features))
        self._scaling = fit_standardisation(inputs, values[train], rms_norm=rms_norm)
        self._clinical = torch.tensor(self._scaling(values), device=self.compute.device).float()
        width, class_count = self._width + column_count, len(plan.task.classes)
        if settings.model == "chowder":
            self.model = Chowder(width, class_count, settings.members or DEFAULT_MEMBER_COUNT)
        elif settings.model == "transformer":
            self.model = Transformer(width, class_count)
        else:
            self.model = AttMIL(width, class_count)
        self._batch_buffer = self._clinical.new_empty(0, width, dtype=self.compute.dtype)

    def get_parameter_groups(self) -> fitting.ParameterGroups:
        groups = defaultdict(list)
        for name, weight in self.model.named_parameters():
            factor = self._schedule.attention_lr_factor if "attention" in name else 1
            groups[self._schedule.peak_lr * factor].append(weight)
        return groups.items()

    def sample_batches(self, epoch: int, rng: Rng) -> Sequence[Ints]:
        order, size = rng.permutation(self._train_indices), self._schedule.batch_size
        if self._schedule.uses_validation:
            return fitting.split_batches(order, size)
        # Equal sizes, because a small last batch distorts BatchNorm's statistics.
        return fitting.split_evenly(order, size)

    def compute_loss(self, batch: Ints, rng: Rng) -> Tensor:
        counts = [min(self._bags.sizes[i], MAX_BAG_TILES) for i in batch]
        samples = (self._bags.sample_rows(i, MAX_BAG_TILES, rng) for i in batch)
        return self._compute_losses(batch, samples, counts).mean()

    def compute_validation_loss(self) -> float | None:
        if not self._schedule.uses_validation:
            return None
        bags, sizes = self._bags, np.array(self._bags.sizes)
        blocks = sizes[self._valid_indices].cumsum() // MAX_BAG_TILES  # Batch small bags together.
        batches = [self._valid_indices[blocks == block] for block in np.unique(blocks)]
        losses = [self._compute_losses(b, (bags[i] for i in b), sizes[b].tolist()) for b in batches]
        return torch.cat(losses).mean().item()

    def get_features(self, patient_index: int) -> Floats:
        return self._bags[patient_index]

    def detach_head(self) -> Head:
        """Move the head to the CPU, and fuse all scaling into it. Call once, after training."""
        head = self.model.cpu()
        weight, bias = head.get_input_parameters()
        weight[:, : self._width] *= self._gain
        head.set_input_parameters(
            weight, bias - weight[:, : self._width] @ self.mean.cpu().double()
        )
        self._scaling.fuse_into_head(head)
        return head

    def _compute_losses(self, patients: Ints, bags: Iterable[Floats], sizes: list[int]) -> Tensor:
        """Return unreduced losses. PyTorch's mean would divide by the summed class weights."""
        tiles = self._assemble_batch(patients, bags, sizes)
        logits = self.model.compute_member_logits(tiles, sizes)
        labels = torch.tensor(self._labels[patients], device=logits.device)
        truth = labels[:, None].expand(-1, logits.shape[2])
        return cross_entropy(logits, truth, self.weights, reduction="none").mean(dim=1)

    def _assemble_batch(self, patients: Ints, bags: Iterable[Floats], sizes: list[int]) -> Tensor:
        """Fill a reused buffer, in blocks that fit the CPU cache."""
        if len(self._batch_buffer) < sum(sizes):
            self._batch_buffer = self._batch_buffer.new_empty(sum(sizes), self.model.width)
        rows, device = self._batch_buffer[: sum(sizes)], self.compute.device
        gains = torch.full((len(sizes), self._width), self._gain, device=device)
        gains = nn.functional.dropout(gains, self._schedule.feature_dropout, self.training)
        for patient, bag, gain, bag_rows in zip(
            patients, bags, gains, rows.split(sizes), strict=True
        ):
            bag_rows[:, self._width :] = self._clinical[patient]
            block_size = 128 if device.type == "cpu" else len(bag)
            blocks = torch.from_numpy(bag).to(device).split(block_size)
            for block, destination in zip(blocks, bag_rows.split(block_size), strict=True):
                values = block.float()
                if self._schedule.centres_features:
                    values.sub_(self.mean).mul_(gain)
                destination[:, : self._width] = values
        return rows

    def _estimate_scaling(self) -> tuple[Tensor, float]:
        rng, sums = np.random.default_rng(0), torch.zeros(2, self._width, dtype=torch.float64)
        for patient in self._train_indices:
            tiles = torch.from_numpy(self._bags.sample_rows(patient, 64, rng)).double()
            sums += torch.stack([tiles.mean(dim=0), tiles.square().mean(dim=0)])
        mean, squares = sums / len(self._train_indices)
        variance = (squares - mean**2).mean().item()
        return mean.float(), variance**-0.5 if variance > 1e-12 else 1.0


class FeatureTrainer:
    """The steps of cross-validation that are specific to models on frozen features."""

    def __init__(self, settings: TrainingSettings) -> None:
        self.settings = settings
        self._reader = FeatureReader(keep_features=settings.model != "clinical-only")

    def create_reader(self, mpp: float | None) -> BagReader:
        return self._reader

    def create_learner(self, bags: BagStore, plan: TrainingPlan, fold: Fold) -> BagLearner:
        return BagLearner(bags, plan, fold, self.settings)

    def merge_folds(self, heads: list[Head], directory: Path) -> FeatureSpace | None:
        """Return the feature space of `heads`, which all folds already share."""
        return self._reader.space
