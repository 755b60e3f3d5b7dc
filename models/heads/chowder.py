"""Chowder: one score for each tile, and a small network on a bag's highest and lowest scores."""

from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn

from stainline.models.heads.base import TileHead

EXTREME_COUNT = 10
DEFAULT_MEMBER_COUNT = 5

_HIDDEN_WIDTH = 128


class _MemberLinear(nn.Module):
    """A linear layer for each member, on (members, rows, inputs)."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        weights = [nn.init.xavier_uniform_(torch.empty(inputs, outputs)) for _ in range(members)]
        self.weight = nn.Parameter(torch.stack(weights))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, values: Tensor) -> Tensor:
        return values @ self.weight + self.bias


class Chowder(TileHead):
    """An ensemble whose members train together, each with its own initialisation and loss."""

    OUTPUTS: ClassVar = ["scores"]
    INPUT_LAYER, OUTPUT_LAYER = "hidden", "slide.2"

    def __init__(self, width: int, class_count: int, member_count: int) -> None:
        super().__init__()
        self.members, self.hidden = member_count, nn.Linear(width, member_count * _HIDDEN_WIDTH)
        for member_weight in self.hidden.weight.data.split(_HIDDEN_WIDTH):
            # At the default gain, the extreme tiles stay random for more steps than a small cohort
            # provides.
            nn.init.xavier_uniform_(member_weight, gain=0.1)
        nn.init.zeros_(self.hidden.bias)
        self.score = _MemberLinear(member_count, _HIDDEN_WIDTH, 1)
        sizes = pairwise((2 * EXTREME_COUNT, 128, 64, class_count))
        self.slide = nn.ModuleList(_MemberLinear(member_count, *size) for size in sizes)

    def compute_tile_outputs(self, tiles: Tensor) -> tuple[Tensor, ...]:
        hidden = self.hidden(tiles).sigmoid().reshape(-1, self.members, _HIDDEN_WIDTH)
        # Use a matrix product: OpenVINO 2026.5 miscompiles a reduction followed by a bias.
        return (self.score(hidden.transpose(0, 1))[..., 0].T,)

    def forward(self, tiles: Tensor, bag_sizes: list[int]) -> Tensor:
        return self.compute_member_logits(tiles, bag_sizes).mean(dim=2)

    def compute_member_logits(self, tiles: Tensor, bag_sizes: list[int]) -> Tensor:
        """Select the extreme tiles without gradients, then rescore only those with gradients."""
        with torch.no_grad():
            scores = torch.cat([self.compute_tile_outputs(block)[0] for block in tiles.split(2048)])
            rows = torch.arange(len(tiles), device=tiles.device).split(bag_sizes)
            selected = torch.cat([bag[_select_extremes(scores[bag])] for bag in rows])
            unique_indices, positions = selected.unique(return_inverse=True)
        extremes = self.compute_tile_outputs(tiles[unique_indices])[0].gather(0, positions)
        values = extremes.T.reshape(self.members, len(bag_sizes), 2 * EXTREME_COUNT)
        with torch.autocast(tiles.device.type, enabled=False):
            for index, layer in enumerate(self.slide):
                values = layer(values.sigmoid() if index else values)
        return values.permute(1, 2, 0)


def _select_extremes(scores: Tensor) -> Tensor:
    """Return the indices of the highest scores, descending, then of the lowest, ascending.

    A bag of fewer than `EXTREME_COUNT` tiles repeats its indices.
    """
    count = min(len(scores), EXTREME_COUNT)
    positions = torch.arange(EXTREME_COUNT, device=scores.device) * count // EXTREME_COUNT
    return torch.cat([(sign * scores).topk(count, dim=0).indices[positions] for sign in (1, -1)])
