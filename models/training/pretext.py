"""Pretraining tasks for a tile encoder: tissue classification and MoCo v2."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from lightly.loss import NTXentLoss
from lightly.models.modules import MoCoProjectionHead
from lightly.models.utils import batch_shuffle, batch_unshuffle, update_momentum
from lightly.transforms import MoCoV2Transform
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize
from torch.optim.swa_utils import update_bn

from stainline.engine.common.arrays import Ints, Pixels
from stainline.models.datasets.bags import BagStore
from stainline.models.datasets.settings import PretrainingOptions
from stainline.models.encoders.pretrained import TileEncoder
from stainline.models.training import fitting
from stainline.models.training.fitting import Rng
from stainline.models.training.tilewise import augment_tile

_PEAK_LR = 3e-3
_KEY_WIDTH = 128
_BATCH_NORM_GROUP_SIZE = 16
"""The number of tiles that share BatchNorm's statistics in MoCo."""


class PretextLearner(fitting.Learner):
    """A batch has one row per tile: (bag index, tile index, class index)."""

    METRIC_NAME: ClassVar[str]

    def __init__(
        self, encoder: TileEncoder, bags: BagStore, rows: Ints, options: PretrainingOptions
    ) -> None:
        super().__init__(options.epochs, options.device, options.precision)
        self.encoder, self._bags, self._rows, self._batch_size = encoder, bags, rows, options.batch
        self.build_layers()

    @abstractmethod
    def build_layers(self) -> None:
        """Add the layers that train with the encoder but are not exported."""

    @abstractmethod
    def compute_metric(self, rows: Ints) -> float: ...

    def get_parameter_groups(self) -> fitting.ParameterGroups:
        return [(_PEAK_LR, (weight for weight in self.parameters() if weight.requires_grad))]

    def sample_batches(self, epoch: int, rng: Rng) -> Sequence[Ints]:
        return self._split_batches(rng.permutation(self._rows))

    @torch.no_grad()
    def evaluate_encoder(self, rows: Ints) -> float:
        """Fit BatchNorm to tiles without augmentation, as in scoring; then measure on `rows`."""
        self.to(self.compute.device)
        sample = np.random.default_rng(0).permutation(self._rows)[:4096]
        update_bn(map(self._stack_tiles, self._split_batches(sample)), self.encoder)
        return self.eval().compute_metric(rows)

    def _split_batches(self, rows: Ints) -> list[Ints]:
        return fitting.split_evenly(rows, self._batch_size)

    def _load_tiles(self, rows: Ints) -> list[Pixels]:
        return [self._bags[bag][tile].copy() for bag, tile, _ in rows]

    def _stack_tiles(self, rows: Ints, augmentation_rng: Rng | None = None) -> Tensor:
        tiles = self._load_tiles(rows)
        if augmentation_rng:
            tiles = [augment_tile(tile, augmentation_rng) for tile in tiles]
        return torch.from_numpy(np.stack(tiles)).to(self.compute.device)


class SupervisedLearner(PretextLearner):
    METRIC_NAME = "Accuracy"

    def build_layers(self) -> None:
        self._class_weights = fitting.compute_class_weights(self._rows[:, 2]).to(
            self.compute.device
        )
        self.classifier = nn.Linear(self.encoder.width, len(self._class_weights))

    def forward(self, rows: Ints, augmentation_rng: Rng | None = None) -> Tensor:
        return self.classifier(self.encoder(self._stack_tiles(rows, augmentation_rng))).float()

    def compute_loss(self, batch: Ints, rng: Rng) -> Tensor:
        labels = torch.tensor(batch[:, 2], device=self.compute.device)
        return cross_entropy(self(batch, rng), labels, self._class_weights)

    def compute_metric(self, rows: Ints) -> float:
        logits = torch.cat([self(batch) for batch in self._split_batches(rows)])
        return float(np.mean(logits.argmax(dim=1).cpu().numpy() == rows[:, 2]))


class MocoLearner(PretextLearner):
    METRIC_NAME = "Chance that a view is nearer to its tile's other view than to another's"

    def build_layers(self) -> None:
        width, side = self.encoder.width, self.encoder.input_px
        self.queries = nn.Sequential(self.encoder, MoCoProjectionHead(width, width, _KEY_WIDTH))
        self.keys = copy.deepcopy(self.queries).requires_grad_(False)
        # MoCo's momentum of 0.999 and queue of 65,536 suit long runs. In a short run, the encoder
        # changes so fast that it would only learn to tell new keys from old ones.
        sample_count = self.epochs * len(self._rows)
        self._momentum = float(np.clip(1 - 20 * self._batch_size / sample_count, 0.9, 0.999))
        queue = min(max(sample_count // 200, 2 * self._batch_size), len(self._rows) // 2, 65536)
        self.contrast = NTXentLoss(0.2, (queue, _KEY_WIDTH))
        for name, buffer in list(self.contrast.memory_bank.named_buffers()):
            # Make it persistent, so that checkpoints include the queue.
            self.contrast.memory_bank.register_buffer(name, buffer)
        self._transform = MoCoV2Transform(
            side,
            cj_strength=0.5,
            min_scale=0.5,
            sigmas=(0.1 * side / 224, 2 * side / 224),
            vf_prob=0.5,
            rr_prob=0.5,
            normalize=None,
        )

    def compute_loss(self, batch: Ints, rng: Rng) -> Tensor:
        """Shuffle the keys across BatchNorm groups, or the statistics would leak the pairs."""
        first, second = self._generate_views(batch, rng)
        groups = max(len(batch) // _BATCH_NORM_GROUP_SIZE, 1)
        update_momentum(self.queries, self.keys, m=self._momentum)
        queries = torch.cat([self.queries(group) for group in first.tensor_split(groups)])
        shuffled, order = batch_shuffle(second)
        keys = torch.cat([self.keys(group) for group in shuffled.tensor_split(groups)])
        return self.contrast(queries.float(), batch_unshuffle(keys, order).float())

    def compute_metric(self, rows: Ints) -> float:
        """Measure on the encoder's features, since the projection head is not exported."""
        torch.manual_seed(0)
        rng = np.random.default_rng(0)
        batches = self._split_batches(rows)
        pairs = [[*map(self.encoder, self._generate_views(batch, rng))] for batch in batches]
        first, second = (normalize(torch.cat(view)) for view in zip(*pairs, strict=True))
        similarity = first @ second.T
        farther_count = (similarity < similarity.diagonal()[:, None]).sum().item()
        return farther_count / len(rows) / (len(rows) - 1)

    def _generate_views(self, rows: Ints, rng: Rng) -> list[Tensor]:
        np.random.seed(rng.integers(2**32))  # lightly draws from NumPy's global generator too.
        pairs = [self._transform(Image.fromarray(tile)) for tile in self._load_tiles(rows)]
        views = (torch.stack(view).to(self.compute.device) for view in zip(*pairs, strict=True))
        return [255 * view.permute(0, 2, 3, 1) for view in views]
