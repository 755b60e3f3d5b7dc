"""Building networks and loading their weights strictly.

Every network follows timm's interface: `pretrained_cfg` describes its input, and a ViT has
`forward_features`, `num_prefix_tokens` and `set_input_size`.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # Read when timm imports the hub client.

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from timm.layers.mlp import SwiGLUPacked
from timm.models import swin_transformer
from torch import Tensor, nn

from stainline.engine.common.errors import StainlineError
from stainline.engine.common.model_choices import TokenPooling
from stainline.models.encoders.definitions import EncoderDefinition, strip_hub_prefix
from stainline.models.encoders.weights import read_checkpoint

CONFIG_FILE = "config.json"


class PooledTokens(nn.Module):
    """A ViT's class token, the mean of its patch tokens, or both. Registers are excluded."""

    def __init__(self, network: Any, pooling: TokenPooling) -> None:
        super().__init__()
        self.inner, self.pretrained_cfg = network, network.pretrained_cfg
        self._parts = pooling.split("+")
        if not hasattr(network, "num_prefix_tokens"):
            raise ValueError("it does not output tokens; omit --pooling")
        if "cls" in self._parts and getattr(network, "cls_token", None) is None:
            raise ValueError("it has no class token; use --pooling mean")

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.inner.forward_features(images)
        patches = tokens[:, self.inner.num_prefix_tokens :]
        pooled = [tokens[:, 0] if part == "cls" else patches.mean(dim=1) for part in self._parts]
        return torch.cat(pooled, dim=1)


class _TransformersVit(nn.Module):
    """Adapts a ViT of transformers to timm's interface."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, config = model, model.config
        self.num_prefix_tokens = 1 + getattr(config, "num_register_tokens", 0)
        size = (3, config.image_size, config.image_size)
        self.pretrained_cfg = {"architecture": config.model_type, "input_size": size}

    @property
    def cls_token(self) -> Tensor:
        return self.model.embeddings.cls_token

    def forward_features(self, images: Tensor) -> Tensor:
        return self.model(images).last_hidden_state

    @torch.no_grad()
    def set_input_size(self, size: tuple[int, int]) -> None:
        """Interpolate the position embeddings once, so that the graph has no such operator."""
        embeddings, config = self.model.embeddings, self.model.config
        tokens = torch.empty(1, 1 + (size[0] // config.patch_size) ** 2, config.hidden_size)
        positions = embeddings.interpolate_pos_encoding(tokens, *size)
        embeddings.position_embeddings = nn.Parameter(positions)
        embeddings.image_size = embeddings.patch_embeddings.image_size = size


class _ConvolutionalStem(nn.Module):
    """CTransPath's replacement for Swin's patch embedding. The output is channels-last."""

    def __init__(self, img_size: tuple[int, int], embed_dim: int, **_: object) -> None:
        super().__init__()
        self.grid_size = (img_size[0] // 4, img_size[1] // 4)
        layers: list[nn.Module] = []
        for in_width, out_width in ((3, embed_dim // 8), (embed_dim // 8, embed_dim // 4)):
            convolution = nn.Conv2d(in_width, out_width, 3, stride=2, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(out_width), nn.ReLU()]
        self.proj = nn.Sequential(*layers, nn.Conv2d(embed_dim // 4, embed_dim, 1))
        self.norm = nn.LayerNorm(embed_dim)

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(self.proj(images).permute(0, 2, 3, 1))


class _AttentionPooling(nn.Module):
    """One learnt query that attends to every token."""

    def __init__(self, token_width: int, width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.randn(1, width))
        self.ln_q, self.ln_k = nn.LayerNorm(width), nn.LayerNorm(token_width)
        self.attn = nn.MultiheadAttention(
            width, 8, kdim=token_width, vdim=token_width, batch_first=True
        )

    def forward(self, tokens: Tensor) -> Tensor:
        queries, keys = self.ln_q(self.query).expand(tokens.shape[0], 1, -1), self.ln_k(tokens)
        return self.attn(queries, keys, keys, need_weights=False)[0][:, 0]


class _ConchImageTower(nn.Module):
    """CONCH's image features before their projection and L2 normalisation."""

    def __init__(self, trunk: Any, width: int) -> None:
        super().__init__()
        self.trunk, self.ln_contrast = trunk, nn.LayerNorm(width)
        self.attn_pool_contrast = _AttentionPooling(trunk.num_features, width)
        unused_layers = ("proj_contrast", "attn_pool_caption", "ln_caption")
        self.pretrained_cfg = trunk.pretrained_cfg | {"classifier": unused_layers}

    def forward(self, images: Tensor) -> Tensor:
        return self.ln_contrast(self.attn_pool_contrast(self.trunk.forward_features(images)))


_LOADER_ARGUMENTS: dict[str, dict[str, Any]] = {
    "timm-swiglu": {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU},
    "ctranspath": {"embed_layer": _ConvolutionalStem},
}


def create_network(name: str, *, pretrained: bool, **arguments: Any) -> Any:
    """Create a timm model without a classifier, with its hub weights or random ones."""
    short_name = strip_hub_prefix(name)
    model = f"hf-hub:{short_name}" if "/" in short_name and ":" not in short_name else short_name
    try:
        if not pretrained:
            return timm.create_model(model, pretrained=False, num_classes=0, **arguments)
        # timm loads strictly only if `num_classes` is the checkpoint's own.
        network: Any = timm.create_model(model, pretrained=True, **arguments)
        if network.num_classes:
            network.reset_classifier(0)
        return network
    except Exception as error:
        raise StainlineError(
            f"cannot load the encoder {name}: {summarise_error(error)}. Give a name from "
            "`export --list-encoders`, or a timm model's hub name such as timm/resnet50.tv_in1k"
        ) from error


def create_defined_network(definition: EncoderDefinition) -> Any:
    """Create the network of a definition that timm builds, with random weights."""
    arguments = {**_LOADER_ARGUMENTS.get(definition.loader, {}), **definition.arguments}
    network = create_network(definition.architecture, pretrained=False, **arguments)
    if side_px := arguments.get("img_size"):
        network.pretrained_cfg["input_size"] = (3, side_px, side_px)
    return _ConchImageTower(network, definition.width) if definition.loader == "conch" else network


def load_defined_network(
    definition: EncoderDefinition, path: Path, input_px: int
) -> tuple[Any, Mapping[str, Tensor]]:
    """Return the network with the weights in `path`, and the tensors that identify it."""
    state = read_state_dict(path)
    if definition.loader == "transformers":
        # The file's tensors identify it, because the library renames them between its versions.
        return _load_transformers_vit(definition, path, state), state
    network = create_defined_network(definition)
    load_weights_strict(network, path, state, definition.name, input_px, definition.key_prefix)
    return network, network.state_dict()


def _load_transformers_vit(
    definition: EncoderDefinition, path: Path, state: Mapping[str, Tensor]
) -> _TransformersVit:
    """Use the library's own class for the architecture, never code from the repository."""
    import transformers  # It takes seconds to import.

    settings = read_adjacent_config(path) or _read_config(download_file(definition, CONFIG_FILE))
    transformers.logging.disable_progress_bar()
    # Under the name "sdpa", an exported graph would apply an all-true mask in every block.
    transformers.AttentionInterface.register("unmasked", transformers.AttentionInterface()["sdpa"])
    try:
        config = transformers.CONFIG_MAPPING[definition.architecture].from_dict(
            {key: value for key, value in settings.items() if key not in ("model_type", "auto_map")}
        )
        model_class: Any = transformers.MODEL_MAPPING[type(config)]
        arguments = {"add_pooling_layer": False} if definition.architecture == "vit" else {}
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=dict(state),
            dtype=torch.float32,
            attn_implementation="unmasked",
            output_loading_info=True,
            **arguments,
        )
        # The pooler is the counterpart of a classifier.
        unexpected_keys = [k for k in report["unexpected_keys"] if not k.startswith("pooler.")]
        if report["missing_keys"] or unexpected_keys:
            raise ValueError(
                f"missing keys {sorted(report['missing_keys'])}, unexpected keys {unexpected_keys}"
            )
    except Exception as error:
        raise _create_weights_error(path, definition.name, error) from error
    return _TransformersVit(model)


def download_file(definition: EncoderDefinition, file_name: str) -> Path:
    if not definition.is_on_hub:
        raise StainlineError(
            f"{definition.name} needs --weights: get {file_name} from {definition.url}"
        )
    try:
        return Path(hf_hub_download(definition.source, file_name))
    except Exception as error:
        gating = "The model is gated: request access there, and run `hf auth login`. "
        raise StainlineError(
            f"cannot download {file_name} from {definition.url}: {summarise_error(error)}. "
            f"{gating if definition.gated else ''}Offline, pass --weights, with the "
            f"repository's {CONFIG_FILE} in the same directory"
        ) from error


def read_adjacent_config(weights_path: Path) -> dict[str, Any]:
    """Return the `config.json` next to `weights_path`, as in a hub repository, or else {}."""
    path = weights_path.with_name(CONFIG_FILE)
    return _read_config(path) if path.is_file() else {}


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise StainlineError(f"cannot read {path} as a JSON object: {error}") from error


def read_state_dict(path: Path) -> dict[str, Any]:
    try:
        checkpoint = load_file(path) if path.suffix == ".safetensors" else read_checkpoint(path)
        state: Any = checkpoint.get("state_dict", checkpoint.get("model", checkpoint))
        return dict(state)
    except StainlineError:
        raise
    except Exception as error:
        raise _create_weights_error(path, "an encoder", error) from error


def load_weights_strict(
    network: Any, path: Path, state: Mapping[str, Any], name: str, input_px: int, prefix: str = ""
) -> None:
    """Require every weight of `network`, and reject any extra key except a classifier's."""
    classifier = network.pretrained_cfg.get("classifier") or ()
    layers = [classifier] if isinstance(classifier, str) else classifier
    classifier_prefixes = tuple(f"{layer}." for layer in layers)
    try:
        state = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        if isinstance(network, swin_transformer.SwinTransformer):  # It may have the original keys.
            state = swin_transformer.checkpoint_filter_fn(dict(state), network)
        if "pos_embed" in state and state["pos_embed"].shape != network.pos_embed.shape:
            set_input_size(network, input_px)
        state = {k: v for k, v in state.items() if not f"{k}.".startswith(classifier_prefixes)}
        network.load_state_dict(state, strict=True)
    except Exception as error:
        raise _create_weights_error(path, name, error) from error


def set_input_size(network: Any, input_px: int) -> None:
    """Resample a ViT's position embeddings, as its library does."""
    size = (input_px, input_px)
    if tuple(network.pretrained_cfg["input_size"][1:]) != size:
        if hasattr(network, "set_input_size"):
            network.set_input_size(size)
        network.pretrained_cfg["input_size"] = (network.pretrained_cfg["input_size"][0], *size)


def summarise_error(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")


def _create_weights_error(path: Path, name: str, error: Exception) -> StainlineError:
    return StainlineError(f"{path} does not hold the weights of {name}: {summarise_error(error)}")
