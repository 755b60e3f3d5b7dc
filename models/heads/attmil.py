"""Attention-based multiple-instance learning, in the layout of the paper's published heads."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from stainline.models.heads.base import TileHead


class AttMIL(TileHead):
    OUTPUTS: ClassVar = ["attention", "logits"]
    INPUT_LAYER, OUTPUT_LAYER = "encoder.0", "head.3"

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(width, 256), nn.ReLU())
        self.attention = nn.Sequential(nn.Linear(256, 128), nn.Tanh(), nn.Linear(128, 1))
        self.head = nn.Sequential(
            nn.Flatten(), nn.BatchNorm1d(256), nn.Dropout(0.5), nn.Linear(256, class_count)
        )

    def compute_tile_outputs(self, tiles: Tensor) -> tuple[Tensor, ...]:
        hidden = self.encoder(tiles)
        return self.attention(hidden)[:, 0], self.head(hidden)

    def forward(self, tiles: Tensor, bag_sizes: list[int]) -> Tensor:
        hidden = self.encoder(tiles)
        attention = self.attention(hidden)[:, 0]
        bags = zip(attention.split(bag_sizes), hidden.split(bag_sizes), strict=True)
        # Pool in float32, because the means of different bags differ only slightly.
        with torch.autocast(tiles.device.type, enabled=False):
            pooled = [scores.float().softmax(dim=0) @ bag.float() for scores, bag in bags]
            return self.head(torch.stack(pooled))
