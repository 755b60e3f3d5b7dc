"""Heads from marugoto's `export.pkl`, a pickled fastai learner.

The file also holds patients' labels, file names and predictions. Only the weights, the target's
name, its classes and the scaling of any clinical columns are taken.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.linalg import block_diag
from torch import Tensor

from stainline.engine.common.errors import StainlineError
from stainline.engine.inputs.clinical import ClinicalInput
from stainline.models.datasets.covariates import ClinicalScaling
from stainline.models.encoders.weights import (
    PickleStub,
    compute_weights_digest,
    decode_array_items,
    read_checkpoint,
)
from stainline.models.heads.attmil import AttMIL

_INVALID_CATEGORIES = {"AppendiNA", "Duplicate"}
"""Data-entry errors that some published folds have a column for. As an input, one would be scaled
about 30-fold.
"""


@dataclass(frozen=True)
class MarugotoHead:
    path: Path
    target: str
    classes: tuple[str, ...]
    model: AttMIL
    """Takes the engine's encoding of `clinical`, regardless of the columns of its own fold."""
    clinical: tuple[ClinicalInput, ...]
    digest: str
    """The digest of the weights as stored, before any scaling is fused into them."""


def read_marugoto_head(path: Path) -> MarugotoHead:
    learner = read_checkpoint(path)
    try:
        state = learner.state
        loader = state["dls"].state["loaders"][0].state
        datasets = loader["__stored_args__"]["dataset"].state["_datasets"]
        classes = tuple(decode_array_items(datasets[-1].state["encode"].state["categories_"][0]))
        weights = dict(_iter_named_tensors(state["model"]))
        names = (state["target_label"], *classes)
        are_named = all(isinstance(name, str) for name in names)
        if len(classes) != len(weights["head.3.bias"]) or not are_named:
            raise ValueError("its classes are not named")
        model, digest = AttMIL.from_weights(weights), compute_weights_digest(weights)
        categorical, numeric = state.get("cat_labels") or [], state.get("cont_labels") or []
        inputs: tuple[ClinicalInput, ...] = ()
        if categorical or numeric:
            inputs, scaling = _parse_clinical_inputs(categorical, numeric, datasets[1])
            scaling.fuse_into_head(model)
        return MarugotoHead(path, state["target_label"], classes, model, inputs, digest)
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        cause = f"{type(error).__name__}: {error}"[:200]
        raise StainlineError(f"{path} is not a marugoto attMIL export ({cause})") from error


def _parse_clinical_inputs(
    categorical: list[str], numeric: list[str], dataset: PickleStub
) -> tuple[tuple[ClinicalInput, ...], ClinicalScaling]:
    """A missing category has every indicator at 0, and a missing number is imputed once scaled."""
    fitted = [dict(part.state["encode"].state["steps"]) for part in dataset.state["_datasets"]]
    scalers = [steps["standardscaler"].state for steps in fitted]
    means, scales = (
        np.concatenate([decode_array_items(scaler[key]) for scaler in scalers])
        for key in ("mean_", "scale_")
    )
    inputs, blocks = [], []
    for index, name in enumerate(categorical):
        columns = decode_array_items(fitted[0]["onehotencoder"].state["categories_"][index])
        categories = [c for c in columns if isinstance(c, str) and c not in _INVALID_CATEGORIES]
        inputs.append(ClinicalInput(name, tuple(categories)))
        blocks.append([[float(c == column) for c in categories] + [0.0] for column in columns])
    for index, name in enumerate(numeric):
        mean, scale = means[index - len(numeric)], scales[index - len(numeric)]
        imputed = decode_array_items(fitted[-1]["simpleimputer"].state["statistics_"])[index]
        inputs.append(ClinicalInput(name, (), float(mean - 6 * scale), float(mean + 6 * scale)))
        blocks.append([[1.0, mean + imputed * scale]])
    return tuple(inputs), ClinicalScaling(block_diag(*blocks) / scales[:, None], -means / scales)


def _iter_named_tensors(module: PickleStub, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, tensor in (module.state["_parameters"] | module.state["_buffers"]).items():
        yield prefix + name, tensor
    for name, child in module.state["_modules"].items():
        yield from _iter_named_tensors(child, f"{prefix}{name}.")
