"""Heads from the checkpoints of STAMP, CLAM and HistoBistro. No code in them is executed.

STAMP's checkpoints also hold the ids of the training patients, which are discarded.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stainline.engine.common.errors import StainlineError
from stainline.engine.common.model_choices import ModelName
from stainline.models.encoders.weights import PickleStub, decode_array_items, read_checkpoint
from stainline.models.heads.base import Head
from stainline.models.heads.clam import Clam
from stainline.models.heads.transformer import HEAD_COUNT, Transformer

_WAGNER_KEYS = {
    r"projection\.0": "projection",
    r"cls_token": "class_token",
    r"transformer\.layers\.(\d+)\.0\.norm": r"layers.\1.norm1",
    r"transformer\.layers\.(\d+)\.0\.fn\.to_qkv": r"layers.\1.qkv",
    r"transformer\.layers\.(\d+)\.0\.fn\.to_out\.0": r"layers.\1.merge",
    r"transformer\.layers\.(\d+)\.1\.norm": r"layers.\1.norm2",
    r"transformer\.layers\.(\d+)\.1\.fn\.net\.0": r"layers.\1.fc1",
    r"transformer\.layers\.(\d+)\.1\.fn\.net\.3": r"layers.\1.fc2",
    r"norm": "norms.0",
    r"mlp_head\.0": "norms.1",
    r"mlp_head\.1": "classifier",
}
_STAMP_KEYS = {
    r"project_features\.0": "projection",
    r"transformer\.layers\.(\d+)\.0\.norm": r"layers.\1.norm1",
    r"transformer\.layers\.(\d+)\.0\.mhsa\.in_proj_": r"layers.\1.qkv.",
    r"transformer\.layers\.(\d+)\.0\.mhsa\.out_proj": r"layers.\1.merge",
    r"transformer\.layers\.(\d+)\.1\.0": r"layers.\1.norm2",
    r"transformer\.layers\.(\d+)\.1\.1": r"layers.\1.fc1",
    r"transformer\.layers\.(\d+)\.1\.4": r"layers.\1.fc2",
    r"transformer\.norm": "norms.0",
    r"mlp_head\.0": "classifier",
}
_CLAM_KEYS = {
    r"attention_net\.0": "encoder",
    r"attention_net\.[23]\.(attention_[abc])(\.0)?": r"\1",
    r"classifiers(?=\.[a-z])": "classifier",
}
_STAMP_REQUIRED_SETTINGS = {
    "model_name": "vit",
    "task": "classification",
    "supported_features": "tile",
    "use_alibi": False,
}


@dataclass(frozen=True)
class CheckpointHead:
    path: Path
    model: ModelName
    network: Head
    output_count: int
    """The number of logits in the file. If that is 1, `network` appends a logit of 0."""
    target: str = ""
    classes: tuple[str, ...] = ()
    """Only STAMP stores `target` and `classes`."""

    @property
    def width(self) -> int:
        return self.network.width


def read_checkpoint_head(path: Path) -> CheckpointHead:
    checkpoint = read_checkpoint(path)
    try:
        state = checkpoint.get("state_dict", checkpoint)
        if weights := _select_weights(state, r"(model|vision_transformer)\."):
            if "cls_token" in weights:
                head = _convert_wagner(path, weights)
            else:
                head = _convert_stamp(path, weights, checkpoint["hyper_parameters"])
        elif any("attention_net." in name for name in state):
            head = _convert_clam(path, state)
        else:
            raise ValueError("it has none of their weights")
        if not all(tensor.isfinite().all() for tensor in head.network.parameters()):
            raise ValueError("it has non-finite weights")
        head.network(torch.zeros(1, head.width), [1])  # The head count must divide the width.
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise StainlineError(
            f"{path} is not a supported STAMP, CLAM or HistoBistro head ({cause[:300]})"
        ) from error
    return head


def _convert_wagner(path: Path, stored: Mapping[str, Tensor]) -> CheckpointHead:
    weights = _rename_weights(stored, _WAGNER_KEYS)
    weights["class_token"] = weights["class_token"].flatten()
    for name in [name for name in weights if name.endswith(".qkv.weight")]:
        weights[name.removesuffix("weight") + "bias"] = torch.zeros(len(weights[name]))
    if (output_count := len(weights["classifier.bias"])) == 1:
        for name in ("classifier.weight", "classifier.bias"):
            weights[name] = torch.cat([weights[name], torch.zeros_like(weights[name])])
    if (width := len(weights["class_token"])) != 64 * HEAD_COUNT:
        raise ValueError(f"its tokens are {width} wide, so its attention head count is unknown")
    weights.update(head_count=torch.tensor(HEAD_COUNT), uses_gelu=torch.tensor(False))
    return CheckpointHead(path, "transformer", Transformer.from_weights(weights), output_count)


def _convert_stamp(
    path: Path, stored: Mapping[str, Tensor], settings: Mapping[str, Any]
) -> CheckpointHead:
    for name, expected in _STAMP_REQUIRED_SETTINGS.items():
        if (actual := _decode_text(settings.get(name, expected))) != str(expected):
            raise ValueError(f"its {name} is {actual}; only {expected} is supported")
    weights = _rename_weights(stored, _STAMP_KEYS)
    weights.update(head_count=torch.tensor(settings["n_heads"]), uses_gelu=torch.tensor(True))
    categories = settings["categories"]
    names = decode_array_items(categories) if isinstance(categories, PickleStub) else categories
    target, classes = _decode_text(settings["ground_truth_label"]), tuple(map(_decode_text, names))
    network, output_count = Transformer.from_weights(weights), len(weights["classifier.bias"])
    if len(classes) != output_count or output_count < 2:
        raise ValueError(f"it has {len(classes)} categories and {output_count} outputs")
    return CheckpointHead(path, "transformer", network, output_count, target, classes)


def _convert_clam(path: Path, state: Mapping[str, Tensor]) -> CheckpointHead:
    state = {re.sub(r"^module\.|\.module\b", "", name): tensor for name, tensor in state.items()}
    stored = _select_weights(state, r"(?!instance_loss_fn\.|instance_classifiers\.)")
    weights = _rename_weights(stored, _CLAM_KEYS)
    branch_count = len(weights["attention_c.bias"])
    for kind in ("weight", "bias") if branch_count > 1 else ():
        rows = [weights.pop(f"classifiers.{index}.{kind}") for index in range(branch_count)]
        weights[f"classifier.{kind}"] = torch.cat(rows)
    if (output_count := len(weights["classifier.bias"])) < 2:
        raise ValueError("it has only one class")
    model: ModelName = "clam-mb" if branch_count > 1 else "clam-sb"
    return CheckpointHead(path, model, Clam.from_weights(weights), output_count)


def _select_weights(state: Mapping[str, Tensor], prefix_pattern: str) -> dict[str, Tensor]:
    """Return the weights whose keys start with `prefix_pattern`, without that prefix."""
    matches = ((re.match(prefix_pattern, name), name) for name in state)
    return {name[match.end() :]: state[name] for match, name in matches if match}


def _rename_weights(weights: Mapping[str, Tensor], names: Mapping[str, str]) -> dict[str, Tensor]:
    """Replace each key's prefix by its first match in `names`. Loading rejects any other key."""

    def rename_key(key: str) -> str:
        for pattern, replacement in names.items():
            if match := re.match(pattern, key):
                return match.expand(replacement) + key[match.end() :]
        return key

    return {rename_key(key): tensor for key, tensor in weights.items()}


def _decode_text(value: object) -> str:
    """Return a scalar as text. A pickled enum member or NumPy string arrives as a stub."""
    if isinstance(value, PickleStub):
        value = value.arguments[-1]
    if isinstance(value, PickleStub):  # Protocol 2 stores bytes as Latin-1.
        value = value.arguments[0].encode("latin-1").decode("utf-32-le")
    if not isinstance(value, str | int | float):
        raise ValueError(f"expected a name or a number, and found a {type(value).__name__}")
    return str(value)
