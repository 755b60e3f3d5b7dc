"""INPT and iDaRS: an ImageNet network, fine-tuned on tiles that take their patient's label."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from timm.models import group_parameters
from torch import Tensor
from torch.nn.functional import cross_entropy

from stainline.engine.bundle.feature_space import EncoderOptions, FeatureSpace
from stainline.engine.common.arrays import Floats, Ints, Pixels
from stainline.models.datasets.bags import BagReader, BagStore, create_tile_reader
from stainline.models.datasets.plan import Fold, TrainingPlan
from stainline.models.datasets.settings import TrainingSettings
from stainline.models.encoders.pretrained import TileEncoder, load_encoder
from stainline.models.encoders.trained import EncoderSpec, write_encoder
from stainline.models.heads.base import Head
from stainline.models.heads.tilewise import TileClassifier
from stainline.models.training import fitting
from stainline.models.training.fitting import OneCycleSchedule, Rng

BATCH_SIZE = 92
PEAK_LR = 1e-3
TOP_TILE_COUNT = 5

_FROZEN_SCHEDULE = OneCycleSchedule(warmup_fraction=0.99)
_FINE_TUNING_SCHEDULE = OneCycleSchedule(10 / 32, start_lr_factor=1 / 5, end_lr_factor=1e-4)
_LOG_ZERO = -4
"""The value of log(0) in the reverse term of the symmetric cross-entropy."""


class InptLearner(fitting.Learner):
    """The first epoch trains only the last layer."""

    DEFAULT_ENCODER = "timm/resnet18.tv_in1k"
    TILES_PER_EPOCH = 512
    """The maximum for each patient."""

    def __init__(
        self,
        encoder: TileEncoder,
        bags: BagStore,
        labels: Ints,
        fold: Fold,
        settings: TrainingSettings,
    ) -> None:
        super().__init__(settings.epoch_count, settings.device, settings.precision)
        self._bags, self._labels, self._fold = bags, labels, fold
        self.encoder, self.model = encoder, TileClassifier(encoder.width, int(labels.max()) + 1)
        self._tile_counts = np.minimum(bags.sizes, self.TILES_PER_EPOCH)
        tile_labels = labels[fold.train].repeat(self._tile_counts[fold.train])
        self._class_weights = fitting.compute_class_weights(tile_labels).to(self.compute.device)

    def get_parameter_groups(self) -> fitting.ParameterGroups:
        network = self.encoder.network
        stages = group_parameters(network, network.group_matcher(coarse=True), return_values=True)
        groups = [*(stages[depth] for depth in sorted(stages)), self.model.parameters()]
        return zip(np.geomspace(PEAK_LR / 100, PEAK_LR, len(groups)).tolist(), groups, strict=True)

    def compute_hyperparameters(self, epochs_done: float) -> tuple[float, float]:
        if epochs_done < 1:
            lr_factor, beta = _FROZEN_SCHEDULE.compute_hyperparameters(epochs_done)
            return 2 * lr_factor, beta
        return _FINE_TUNING_SCHEDULE.compute_hyperparameters((epochs_done - 1) / (self.epochs - 1))

    def sample_batches(self, epoch: int, rng: Rng) -> Sequence[Ints]:
        """Return batches of rows (patient index, tile index, index among the selected tiles)."""
        self.encoder.requires_grad_(epoch > 0)
        rows = [_build_index_rows(p, self.select_tiles(p, rng)) for p in self._fold.train]
        return fitting.split_batches(rng.permutation(np.concatenate(rows)), BATCH_SIZE)

    def select_tiles(self, patient: int, rng: Rng) -> Ints:
        return rng.choice(self._bags.sizes[patient], self._tile_counts[patient], replace=False)

    def compute_loss(self, batch: Ints, rng: Rng) -> Tensor:
        logits = self._compute_logits([augment_tile(self._bags[p][t], rng) for p, t, _ in batch])
        return self.compute_tile_losses(batch, logits).mean()

    def compute_tile_losses(self, batch: Ints, logits: Tensor) -> Tensor:
        return cross_entropy(logits, self._get_labels(batch), self._class_weights, reduction="none")

    def compute_validation_loss(self) -> float | None:
        """Use INPT's sampling and loss in subclasses too, on the same tiles in every epoch."""
        rng, losses = np.random.default_rng(0), []
        rows = [
            _build_index_rows(p, InptLearner.select_tiles(self, p, rng)) for p in self._fold.valid
        ]
        for batch in fitting.split_evenly(np.concatenate(rows), BATCH_SIZE):
            logits = self._compute_logits([self._bags[p][t].copy() for p, t, _ in batch])
            losses.append(InptLearner.compute_tile_losses(self, batch, logits))
        return torch.cat(losses).mean().item()

    def get_features(self, patient_index: int) -> Floats:
        return self.encoder.encode_tiles(self._bags[patient_index]).astype(np.float16)

    def detach_head(self) -> Head:
        return self.model.cpu()

    def _get_labels(self, batch: Ints) -> Tensor:
        return torch.tensor(self._labels[batch[:, 0]], device=self.compute.device)

    def _compute_logits(self, tiles: Sequence[Pixels]) -> Tensor:
        pixels = torch.from_numpy(np.stack(tiles)).to(self.compute.device)
        return self.model.classifier(self.encoder(pixels)).float()


class IdarsLearner(InptLearner):
    """INPT on each patient's top-ranked tiles of the last epoch, plus a random sample."""

    DEFAULT_ENCODER = "timm/resnet34.tv_in1k"
    TILES_PER_EPOCH = TOP_TILE_COUNT + 45

    used: Tensor
    """The tile indices of the last epoch, (patients, TILES_PER_EPOCH)."""
    suspicion: Tensor
    """The positive-class probability of each tile in `used`; -1 for an empty slot."""

    def __init__(
        self,
        encoder: TileEncoder,
        bags: BagStore,
        labels: Ints,
        fold: Fold,
        settings: TrainingSettings,
    ) -> None:
        super().__init__(encoder, bags, labels, fold, settings)
        shape = len(labels), self.TILES_PER_EPOCH
        self.register_buffer("used", torch.zeros(shape, dtype=torch.int64))
        self.register_buffer("suspicion", torch.full(shape, -1.0))

    def select_tiles(self, patient: int, rng: Rng) -> Ints:
        top = self.suspicion[patient].topk(TOP_TILE_COUNT)
        kept = self.used[patient, top.indices[top.values >= 0]].cpu().numpy()
        self.suspicion[patient] = -1
        sampled = super().select_tiles(patient, rng)
        return np.r_[kept, sampled[~np.isin(sampled, kept)]][: len(sampled)]

    def compute_tile_losses(self, batch: Ints, logits: Tensor) -> Tensor:
        patients, tiles, slots = torch.tensor(batch.T, device=logits.device)
        probabilities, truth = logits.softmax(dim=1), self._get_labels(batch)
        self.used[patients, slots] = tiles
        self.suspicion[patients, slots] = probabilities[:, 0].detach()
        reverse = -_LOG_ZERO * (1 - probabilities.gather(1, truth[:, None])[:, 0])
        return super().compute_tile_losses(batch, logits) + self._class_weights[truth] * reverse


class TileTrainer:
    """The steps of cross-validation that are specific to models that train their own encoder."""

    def __init__(self, settings: TrainingSettings) -> None:
        self.settings = settings
        self._learner_type = IdarsLearner if settings.model == "idars" else InptLearner
        name = settings.encoder or self._learner_type.DEFAULT_ENCODER
        self._initial_encoder = load_encoder(
            name, settings.weights, EncoderOptions(settings.mean, settings.std)
        )
        self._spec = EncoderSpec.from_encoder(
            self._initial_encoder, settings.model, settings.recipe or "standard", settings.stain
        )
        self._spec.build_trainable_encoder(self._initial_encoder)  # Fail before slides are read.
        self._encoders: list[TileEncoder] = []

    def create_reader(self, mpp: float | None) -> BagReader:
        return create_tile_reader(self._spec.recipe, self._spec.input_px, mpp)

    def create_learner(self, bags: BagStore, plan: TrainingPlan, fold: Fold) -> InptLearner:
        self._encoders.append(self._spec.build_trainable_encoder(self._initial_encoder))
        return self._learner_type(self._encoders[-1], bags, plan.labels, fold, self.settings)

    def merge_folds(self, heads: list[Head], directory: Path) -> FeatureSpace:
        """Write the folds' encoders as one, and zero each head's weights for the other folds."""
        weights, biases = zip(*(head.get_input_parameters() for head in heads), strict=True)
        padded_weights = torch.block_diag(*weights).chunk(len(heads))
        for head, weight, bias in zip(heads, padded_weights, biases, strict=True):
            head.set_input_parameters(weight, bias)
        encoder = write_encoder(directory, self._spec, self._encoders)
        return encoder.get_feature_space(self._spec.recipe)


def augment_tile(tile: Pixels, rng: Rng) -> Pixels:
    """Rotate by a random angle with p=0.75, reflecting at the border; flip with p=0.5."""
    side = len(tile)
    angle = rng.uniform(0, 360) * (rng.random() < 0.75)
    rotation = cv2.getRotationMatrix2D(((side - 1) / 2,) * 2, angle, 1)
    rotated = cv2.warpAffine(tile, rotation, (side, side), borderMode=cv2.BORDER_REFLECT)
    return np.asarray(rotated[::-1] if rng.random() < 0.5 else rotated, np.uint8)


def _build_index_rows(patient: int, tiles: Ints) -> Ints:
    return np.stack([np.full_like(tiles, patient), tiles, np.arange(len(tiles))], axis=1)
