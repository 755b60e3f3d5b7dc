"""The head of INPT and iDaRS: a network's last layer, and the mean of its tiles' probabilities."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from stainline.models.heads.base import TileHead


class TileClassifier(TileHead):
    OUTPUTS: ClassVar = ["logits"]
    INPUT_LAYER, OUTPUT_LAYER = "classifier", "classifier"

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.classifier = nn.Linear(width, class_count)

    def compute_tile_outputs(self, tiles: Tensor) -> tuple[Tensor, ...]:
        return (self.classifier(tiles),)

    def forward(self, tiles: Tensor, bag_sizes: list[int]) -> Tensor:
        """Return the logarithm of each bag's mean probabilities."""
        bags = self.classifier(tiles).float().log_softmax(dim=1).split(bag_sizes)
        return torch.stack([bag.logsumexp(dim=0) for bag in bags]).log_softmax(dim=1)
