"""CLAM (Lu et al., 2021) at inference: gated attention, with one branch or one for each class."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

from stainline.models.heads.base import TileHead


class Clam(TileHead):
    """The classifier is affine, so a bag's logits are a weighted mean of its tiles' logits."""

    OUTPUTS: ClassVar = ["attention", "logits"]
    INPUT_LAYER: ClassVar = "encoder"

    def __init__(
        self, width: int, class_count: int, hidden_width: int, gate_width: int, branch_count: int
    ) -> None:
        super().__init__()
        self.encoder = nn.Linear(width, hidden_width)
        self.attention_a = nn.Linear(hidden_width, gate_width)
        self.attention_b = nn.Linear(hidden_width, gate_width)
        self.attention_c = nn.Linear(gate_width, branch_count)
        self.classifier = nn.Linear(hidden_width, class_count)

    def compute_tile_outputs(self, tiles: Tensor) -> tuple[Tensor, ...]:
        """The attention is (tiles,) for one branch, and otherwise (tiles, classes)."""
        hidden = self.encoder(tiles).relu()
        gated = self.attention_a(hidden).tanh() * self.attention_b(hidden).sigmoid()
        return self.attention_c(gated).squeeze(1), self.classifier(hidden)

    def forward(self, tiles: Tensor, bag_sizes: list[int]) -> Tensor:
        attention, logits = self.compute_tile_outputs(tiles)
        bags = zip(
            attention.view(len(tiles), -1).split(bag_sizes), logits.split(bag_sizes), strict=True
        )
        return torch.stack([(scores.softmax(dim=0) * bag).sum(dim=0) for scores, bag in bags])

    @classmethod
    def get_layout(cls, weights: Mapping[str, Tensor]) -> tuple[int, ...]:
        hidden_width, width = weights["encoder.weight"].shape
        branch_count, gate_width = weights["attention_c.weight"].shape
        return width, len(weights["classifier.bias"]), hidden_width, gate_width, branch_count
