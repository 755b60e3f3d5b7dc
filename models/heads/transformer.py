"""The transformer of Wagner et al. 2023: a class token and the tiles attend to each other."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

from stainline.models.heads.base import Head

TOKEN_WIDTH = 512
HEAD_COUNT = 8


class _TransformerLayer(nn.Module):
    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.fc1, self.fc2 = nn.Linear(width, hidden_width), nn.Linear(hidden_width, width)

    def forward(self, bags: list[Tensor], head_count: int, *, is_last: bool) -> list[Tensor]:
        """Map each bag's tokens to the next ones. The last layer updates only the class token."""
        contexts = []
        for qkv in self.qkv(self.norm1(torch.cat(bags))).split([len(bag) for bag in bags]):
            # With four axes, PyTorch selects a kernel that does not store the attention matrix.
            queries, keys, values = qkv.view(1, len(qkv), 3, head_count, -1).permute(2, 0, 3, 1, 4)
            queries = queries[:, :, :1] if is_last else queries
            context = scaled_dot_product_attention(queries, keys, values)
            contexts.append(context[0].transpose(0, 1).flatten(1))
        tokens = torch.cat([bag[:1] if is_last else bag for bag in bags])
        tokens = tokens + self.merge(torch.cat(contexts))
        tokens = tokens + self.fc2(gelu(self.fc1(self.norm2(tokens))))
        return list(tokens.split([len(context) for context in contexts]))


class Transformer(Head):
    """It has no per-tile outputs: the engine runs it from its weights."""

    INPUT_LAYER: ClassVar = "projection"
    head_count: Tensor
    uses_gelu: Tensor
    """Whether GELU follows the projection, as in STAMP, instead of ReLU."""

    def __init__(
        self,
        width: int,
        class_count: int,
        token_width: int = TOKEN_WIDTH,
        hidden_width: int = TOKEN_WIDTH,
        layer_count: int = 2,
        norm_count: int = 1,
    ) -> None:
        super().__init__()
        self.projection = nn.Linear(width, token_width)
        self.class_token = nn.Parameter(0.02 * torch.randn(token_width))
        layers = (_TransformerLayer(token_width, hidden_width) for _ in range(layer_count))
        self.layers = nn.ModuleList(layers)
        self.norms = nn.Sequential(*(nn.LayerNorm(token_width) for _ in range(norm_count)))
        self.classifier = nn.Linear(token_width, class_count)
        self.register_buffer("head_count", torch.tensor(HEAD_COUNT))
        self.register_buffer("uses_gelu", torch.tensor(False))

    def forward(self, tiles: Tensor, bag_sizes: list[int]) -> Tensor:
        tokens = (gelu if self.uses_gelu else torch.relu)(self.projection(tiles)).float()
        bags = [torch.cat([self.class_token[None], bag]) for bag in tokens.split(bag_sizes)]
        for layer in self.layers:
            bags = layer(bags, int(self.head_count), is_last=layer is self.layers[-1])
        with torch.autocast(tiles.device.type, enabled=False):
            return self.classifier(self.norms(torch.cat(bags)))

    @classmethod
    def get_layout(cls, weights: Mapping[str, Tensor]) -> tuple[int, ...]:
        hidden_width, token_width = weights["layers.0.fc1.weight"].shape
        return (
            weights["projection.weight"].shape[1],
            len(weights["classifier.bias"]),
            token_width,
            hidden_width,
            sum(name.endswith(".qkv.weight") for name in weights),
            sum(name.startswith("norms.") for name in weights) // 2,
        )
