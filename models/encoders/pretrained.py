"""Frozen tile encoders: those of the table of definitions, and any timm model."""

import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stainline.engine.bundle.feature_space import EncoderOptions, FeatureSpace
from stainline.engine.bundle.recipe import Recipe
from stainline.engine.common.arrays import Floats, Pixels
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.model_choices import FeatureBlock
from stainline.engine.common.storage import compute_sha256
from stainline.models.encoders import networks
from stainline.models.encoders.definitions import CUSTOM_SUFFIX, EncoderDefinition, find_definition
from stainline.models.encoders.weights import compute_weights_digest

log = logging.getLogger(__name__)

_NO_OPTIONS = EncoderOptions()


class _PenultimateStage(nn.Module):
    """Global average pooling of a network's penultimate stage."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.inner, self.pretrained_cfg = network, network.pretrained_cfg

    def forward(self, images: Tensor) -> Tensor:
        options = {"stop_early": True, "intermediates_only": True}
        [maps] = self.inner.forward_intermediates(images, indices=[-2], **options)
        return maps.mean(dim=(2, 3))


class TileEncoder(nn.Module):
    """Maps uint8 tiles, (batch, side, side, 3), to features, (batch, width)."""

    offset: Tensor
    scale: Tensor
    file: Path | None = None
    """The weights file, if Stainline trained this encoder."""
    options = _NO_OPTIONS
    """The options that `load_encoder` was given."""

    def __init__(self, name: str, network: Any, licence: str, digest: str | None = None) -> None:
        """`digest` defaults to a hash of the architecture, the input size and the weights."""
        super().__init__()
        config = network.pretrained_cfg
        channels, height, self.input_px = config["input_size"]
        if (channels, height) != (3, self.input_px):
            raise StainlineError(f"{name} does not take square RGB images")
        self.name, self.network, self.licence = name, network, licence
        self.mean, self.std = tuple(config["mean"]), tuple(config["std"])
        self.crop_fraction: float = config.get("crop_pct") or 1.0
        self.interpolation: str = config.get("interpolation") or "bilinear"
        for buffer_name, values in _compute_input_scaling(config).items():
            self.register_buffer(buffer_name, values)
        self.eval().requires_grad_(False)
        features = self(torch.zeros(1, height, height, 3, dtype=torch.uint8))
        shape = tuple(features.shape[1:]) if isinstance(features, Tensor) else None
        if not shape or len(shape) != 1:
            raise StainlineError(
                f"{name} outputs {shape or 'no tensor'} for each tile, not one vector; "
                "for a model that outputs tokens, give --pooling cls, mean or cls+mean"
            )
        self.width: int = shape[0]
        self.digest = digest or _compute_digest(config, height, network.state_dict())

    def forward(self, tiles: Tensor) -> Tensor:
        images = tiles.float().permute(0, 3, 1, 2).contiguous()
        return self.network((images - self.offset) * self.scale)

    @torch.no_grad()
    def encode_tiles(self, tiles: Pixels) -> Floats:
        """Encode any number of tiles in batches, on the device that holds the weights."""
        batches = torch.from_numpy(tiles).split(4 if self.offset.is_cpu else 64)
        return torch.cat([self(batch.to(self.offset.device)).cpu() for batch in batches]).numpy()

    def get_feature_space(self, recipe: Recipe) -> FeatureSpace:
        return FeatureSpace(
            self.name, self.digest, self.width, recipe, encoder_options=self.options
        )

    def select_block(self, block: FeatureBlock) -> "TileEncoder":
        """Return an encoder for the output of `block`, with its own name and digest."""
        if block == "last":
            return self
        digest = _hash_text(f"{self.digest} {block}")
        try:
            network = _PenultimateStage(self.network)
            encoder = TileEncoder(f"{self.name}@{block}", network, self.licence, digest)
        except (AttributeError, AssertionError, TypeError) as error:
            raise StainlineError(
                f"{self.name} does not expose its {block} block; omit --block"
            ) from error
        encoder.file, encoder.options = self.file, self.options
        return encoder


def _compute_input_scaling(config: Mapping[str, Any]) -> dict[str, Tensor]:
    mean, std = (torch.tensor(config[key]).view(1, 3, 1, 1) for key in ("mean", "std"))
    return {"offset": 255 * mean, "scale": 1 / (255 * std)}


def _compute_digest(config: Mapping[str, Any], input_px: int, weights: Mapping[str, Tensor]) -> str:
    tensors = {f"network.{key}": tensor for key, tensor in weights.items()}
    weights_digest = compute_weights_digest(tensors | _compute_input_scaling(config))
    return _hash_text(f"{config['architecture']} {input_px} {weights_digest}")


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def parse_encoder_name(space: FeatureSpace) -> tuple[str, FeatureBlock]:
    name = space.encoder.removesuffix("@penultimate")
    return name, "last" if name == space.encoder else "penultimate"


def load_encoder(
    name: str,
    weights: Path | None = None,
    options: EncoderOptions = _NO_OPTIONS,
    *,
    assume_normalisation: bool = False,
) -> TileEncoder:
    """Load a defined encoder or a timm model, from `weights` or else from the hub.

    `assume_normalisation` lets `weights` take the mean and std of their timm architecture. It is
    for callers that then compare the digest with a stored one, which verifies the assumption.
    """
    pooling, published_digest = options.pooling, None
    if definition := find_definition(name):
        path = weights or networks.download_file(definition, definition.file_name)
        input_px = options.input_px or definition.input_px
        network, tensors = networks.load_defined_network(definition, path, input_px)
        name, pooling = definition.name, pooling or definition.pooling
        network.pretrained_cfg |= _get_defined_config(definition)
        if definition.sha256 and compute_sha256(path) != definition.sha256:
            log.warning(
                "%s is not the published %s; it counts as another encoder",
                *(path, definition.file_name),
            )
            name, network.pretrained_cfg["license"] = name + CUSTOM_SUFFIX, None
        else:
            published_digest = definition.sha256
    else:
        network = networks.create_network(name, pretrained=weights is None)
        input_px = options.input_px or network.pretrained_cfg["input_size"][-1]
        if weights:
            is_stated = assume_normalisation or bool(options.mean and options.std)
            network.pretrained_cfg |= _read_checkpoint_config(network, weights, is_stated=is_stated)
            input_px = options.input_px or network.pretrained_cfg.pop("input_px", input_px)
            state = networks.read_state_dict(weights)
            networks.load_weights_strict(network, weights, state, name, input_px)
        tensors = network.state_dict()
    config = network.pretrained_cfg
    config |= {"mean": options.mean or config["mean"], "std": options.std or config["std"]}
    # Hash before the position embeddings are resampled, as that rounds differently on each CPU.
    digest = _compute_digest(config, input_px, tensors)
    if definition and published_digest:
        actual_input = input_px, (config["mean"], config["std"])
        if actual_input == (definition.input_px, definition.normalisation):
            digest = published_digest
    try:
        networks.set_input_size(network, input_px)
        if pooling and (pooling, getattr(network, "global_pool", None)) != ("cls", "token"):
            network = networks.PooledTokens(network, pooling)
            digest = _hash_text(f"{digest} {pooling}")
        encoder = TileEncoder(name, network, config.get("license") or "not stated", digest)
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        cause = networks.summarise_error(error)
        raise StainlineError(f"cannot run {name} on {input_px} px tiles: {cause}") from error
    encoder.options = options
    return encoder


def _get_defined_config(definition: EncoderDefinition) -> dict[str, Any]:
    return {
        "mean": definition.normalisation[0],
        "std": definition.normalisation[1],
        "crop_pct": definition.crop_fraction,
        "interpolation": definition.interpolation,
        "license": definition.licence,
    }


def _read_checkpoint_config(network: Any, weights: Path, *, is_stated: bool) -> dict[str, Any]:
    """Return the input settings of `weights`. Those of timm's checkpoint do not apply to them."""
    config: dict[str, Any] = {"crop_pct": 1.0, "interpolation": "bilinear", "license": None}
    adjacent_config = networks.read_adjacent_config(weights)
    if adjacent_config.get("architecture") == network.pretrained_cfg["architecture"]:
        stated = adjacent_config.get("pretrained_cfg", {})
        config |= {key: stated[key] for key in (*config, "mean", "std") if key in stated}
        if "input_size" in stated:
            config["input_px"] = stated["input_size"][-1]
    if not (is_stated or {"mean", "std"} <= config.keys()):
        mean, std = (" ".join(map(str, network.pretrained_cfg[key])) for key in ("mean", "std"))
        raise StainlineError(
            f"{weights} does not record the input normalisation that it was trained with; give "
            f"--mean and --std. Those of timm's own checkpoint are --mean {mean} --std {std}"
        )
    return config
