"""The file format of encoders trained by `pretrain` or as the folds of a tile model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
import torch
from msgspec.structs import replace
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from stainline.engine.bundle.recipe import RECIPES, Recipe
from stainline.engine.common.choices import RecipeName, Stain
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import require_format
from stainline.models.encoders.definitions import ENCODER_FILE
from stainline.models.encoders.networks import create_network, set_input_size
from stainline.models.encoders.pretrained import TileEncoder

ENCODER_FORMAT = 1


class EncoderSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The metadata that is needed, with the weights, to rebuild the encoder."""

    format: int
    name: str
    architecture: str
    input_px: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    licence: str
    recipe: Recipe
    """The recipe of the training tiles."""
    copies: int = 1

    @classmethod
    def from_encoder(
        cls, encoder: TileEncoder, method: str, recipe_name: RecipeName, stain: Stain | None
    ) -> Self:
        recipe = replace(RECIPES[recipe_name], stain=stain or RECIPES[recipe_name].stain)
        architecture = encoder.network.pretrained_cfg["architecture"]
        name, input_spec = f"{method}-{architecture}", (encoder.input_px, encoder.mean, encoder.std)
        return cls(ENCODER_FORMAT, name, architecture, *input_spec, encoder.licence, recipe)

    def build_network(self) -> Any:
        network = create_network(self.architecture, pretrained=False)
        if isinstance(network, VisionTransformer):
            set_input_size(network, self.input_px)
        size = (3, self.input_px, self.input_px)
        network.pretrained_cfg |= {"input_size": size, "mean": self.mean, "std": self.std}
        return network

    def build_trainable_encoder(self, initial_encoder: TileEncoder) -> TileEncoder:
        """Build a copy as `read_encoder` will, so that an incompatibility fails before training."""
        try:
            network = self.build_network()
            network.load_state_dict(initial_encoder.network.state_dict())
            encoder = TileEncoder(self.name, network, self.licence, digest="unfinished")
        except (RuntimeError, AssertionError) as error:
            raise StainlineError(
                f"{initial_encoder.name} cannot be trained as timm's {self.architecture} "
                f"at {self.input_px} px"
            ) from error
        encoder.network.to(memory_format=torch.channels_last)
        return encoder.requires_grad_(True)


class _ConcatenatedNetworks(nn.Module):
    def __init__(self, networks: Sequence[Any]) -> None:
        super().__init__()
        self.networks, self.pretrained_cfg = nn.ModuleList(networks), networks[0].pretrained_cfg

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([network(images) for network in self.networks], dim=1)


def write_encoder(
    directory: Path, spec: EncoderSpec, encoders: Sequence[TileEncoder]
) -> TileEncoder:
    """Write one encoder that concatenates the features of `encoders`, and read it back."""
    weights = nn.ModuleList(encoder.network for encoder in encoders).state_dict()
    metadata = msgspec.json.encode(replace(spec, copies=len(encoders)))
    cpu_weights = {key: tensor.cpu().contiguous() for key, tensor in weights.items()}
    (directory / ENCODER_FILE).write_bytes(save(cpu_weights, {"stainline": metadata.decode()}))
    return read_encoder(directory / ENCODER_FILE)[0]


def read_encoder(path: Path) -> tuple[TileEncoder, EncoderSpec]:
    try:
        with safe_open(path, "pt") as file:
            metadata = (file.metadata() or {})["stainline"]
        require_format(msgspec.json.decode(metadata)["format"], ENCODER_FORMAT, path)
        spec = msgspec.json.decode(metadata, type=EncoderSpec)
        networks = [spec.build_network() for _ in range(spec.copies)]
        nn.ModuleList(networks).load_state_dict(load_file(path))
    except (OSError, SafetensorError, KeyError, RuntimeError, msgspec.DecodeError) as error:
        raise StainlineError(f"cannot read the encoder in {path}: {str(error)[:300]}") from error
    network = networks[0] if spec.copies == 1 else _ConcatenatedNetworks(networks)
    encoder = TileEncoder(spec.name, network, spec.licence)
    encoder.file = path
    return encoder, spec
