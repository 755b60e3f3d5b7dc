"""The interface that training, export and the reference pipeline need from a head."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from torch import Tensor, nn


class Head(nn.Module, ABC):
    INPUT_LAYER: ClassVar[str]
    """The name of the only layer that reads the input features."""
    OUTPUT_LAYER: ClassVar[str]

    @abstractmethod
    def forward(self, tiles: Tensor, bag_sizes: list[int]) -> Tensor:
        """Return logits, (bags, classes), for bags of `bag_sizes` concatenated in `tiles`.

        The result equals that of padding and masking, without computing on the padding.
        """

    def compute_member_logits(self, tiles: Tensor, bag_sizes: list[int]) -> Tensor:
        """Return logits, (bags, classes, members). Each member has its own loss."""
        return self.forward(tiles, bag_sizes)[..., None]

    @classmethod
    def get_layout(cls, weights: Mapping[str, Tensor]) -> tuple[int, ...]:
        """Return the constructor's arguments: the input width, the class count, and any others."""
        width = weights[f"{cls.INPUT_LAYER}.weight"].shape[1]
        # Chowder's bias is (members, 1, classes); any other is (classes,).
        *member_axes, class_count = weights[f"{cls.OUTPUT_LAYER}.bias"].shape
        return width, class_count, *member_axes[:1]

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor]) -> Self:
        head = cls(*cls.get_layout(weights))
        head.load_state_dict(weights, strict=True)
        return head.eval()

    @property
    def width(self) -> int:
        return self.get_parameter(f"{self.INPUT_LAYER}.weight").shape[1]

    def get_input_parameters(self) -> tuple[Tensor, Tensor]:
        """Return float64 copies of the input layer's weight and bias."""
        layer: Any = self.get_submodule(self.INPUT_LAYER)
        return layer.weight.detach().double(), layer.bias.detach().double()

    def set_input_parameters(self, weight: Tensor, bias: Tensor) -> None:
        """`weight` may have another input width."""
        layer = self.get_submodule(self.INPUT_LAYER)
        layer.weight, layer.bias = nn.Parameter(weight.float()), nn.Parameter(bias.float())


class TileHead(Head):
    """A head whose result is pooled from outputs that each depend on one tile."""

    OUTPUTS: ClassVar[list[str]]
    """The names of the outputs of `compute_tile_outputs`."""

    @abstractmethod
    def compute_tile_outputs(self, tiles: Tensor) -> tuple[Tensor, ...]:
        """Return the per-tile outputs of the exported graph, which the engine pools."""
