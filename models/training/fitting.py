"""The training loop: fastai's one-cycle AdamW, resumable after any epoch."""

import copy
import hashlib
import logging
import math
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from stainline import __version__
from stainline.engine.common.arrays import Ints
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.optional_imports import get_cpu_precisions
from stainline.engine.common.storage import write_file_atomically

log = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_S = 60.0

Rng = np.random.Generator
ParameterGroups = Iterable[tuple[float, Iterable[nn.Parameter]]]
"""Each group's peak learning rate and parameters."""
EpochCallback = Callable[[int, int], None]
"""Called with the number of completed epochs and the total."""


@dataclass(frozen=True)
class ComputeConfig:
    device: torch.device
    dtype: torch.dtype
    """For matrix products. Weights, losses and the final predictions are always float32."""

    @classmethod
    def from_options(cls, device_name: str, precision: str) -> "ComputeConfig":
        gpu_count = 0 if device_name == "cpu" else torch.cuda.device_count()
        default_name = "cuda" if gpu_count else "cpu"
        device = torch.device(default_name if device_name == "auto" else device_name)
        if device.type == "cpu":
            supports_bf16 = "bf16" in get_cpu_precisions()
        elif (device.index or 0) < gpu_count:
            supports_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
        else:
            raise StainlineError(f"cannot train on {device_name}: PyTorch sees {gpu_count} GPUs")
        uses_bf16 = supports_bf16 and precision == "auto"
        return cls(device, torch.bfloat16 if uses_bf16 else torch.float32)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    def __str__(self) -> str:
        return f"{self.device} in {str(self.dtype).removeprefix('torch.')}"


def compute_cache_key(*parts: object) -> str:
    """Hash `parts`, which must include everything that the result depends on."""
    return hashlib.sha256(msgspec.json.encode([__version__, parts], enc_hook=str)).hexdigest()


@dataclass(frozen=True)
class CheckpointStore:
    """Checkpoints are stored beside `output_directory` until that is complete."""

    output_directory: Path
    key: str

    def extend_key(self, *parts: object) -> "CheckpointStore":
        """Return a store that resumes only from checkpoints that were made with equal `parts`."""
        return CheckpointStore(self.output_directory, compute_cache_key(self.key, parts))

    def load(self, fold: int) -> dict[str, Any] | None:
        if not (path := self._get_path(fold)).exists():
            return None
        try:
            return torch.load(path, "cpu", weights_only=True)
        except Exception as error:
            raise StainlineError(f"cannot resume from {path}; delete it to start again") from error

    def save(self, fold: int, state: dict[str, Any]) -> None:
        with write_file_atomically(self._get_path(fold)) as path, path.open("wb") as file:
            torch.save(state, file)

    def clear(self) -> None:
        shutil.rmtree(self._get_path(0).parent, ignore_errors=True)

    def _get_path(self, fold: int) -> Path:
        directory = self.output_directory.resolve()
        return directory.with_name(f".{directory.name}.unfinished") / f"{self.key[:32]}-{fold}.pt"


@dataclass(frozen=True)
class OneCycleSchedule:
    """A cosine warm-up and decay, relative to the peak learning rate, with fastai's defaults."""

    warmup_fraction: float = 0.25
    start_lr_factor: float = 1 / 25
    end_lr_factor: float = 1e-5

    def compute_hyperparameters(self, progress: float) -> tuple[float, float]:
        """Return the learning rate factor and Adam's beta1 for `progress` from 0 to 1."""
        if progress < self.warmup_fraction:
            min_factor, fraction = self.start_lr_factor, progress / self.warmup_fraction
        else:
            min_factor, fraction = self.end_lr_factor, (1 - progress) / (1 - self.warmup_fraction)
        cosine = (1 - math.cos(math.pi * fraction)) / 2
        return min_factor + cosine * (1 - min_factor), 0.95 - 0.1 * cosine


class Learner(nn.Module, ABC):
    """A model under training. Its state dict must hold all state that lasts across epochs."""

    def __init__(self, epochs: int, device_name: str, precision: str) -> None:
        super().__init__()
        self.epochs, self.compute = epochs, ComputeConfig.from_options(device_name, precision)

    @abstractmethod
    def get_parameter_groups(self) -> ParameterGroups: ...

    @abstractmethod
    def sample_batches(self, epoch: int, rng: Rng) -> Sequence[Ints]: ...

    @abstractmethod
    def compute_loss(self, batch: Ints, rng: Rng) -> Tensor: ...

    def compute_hyperparameters(self, epochs_done: float) -> tuple[float, float]:
        return OneCycleSchedule().compute_hyperparameters(epochs_done / self.epochs)

    def compute_validation_loss(self) -> float | None:
        """`fit_learner` keeps the epoch with the lowest value, or the last epoch if it is None."""
        return None


def fit_learner(
    learner: Learner,
    seed: int,
    checkpoints: CheckpointStore,
    progress: EpochCallback,
    fold: int = 0,
    fold_count: int = 1,
) -> list[float]:
    """Return each epoch's mean loss. Epochs are seeded separately, so resuming is exact."""
    optimiser = _create_optimiser(learner.to(learner.compute.device))
    state: dict[str, Any] = checkpoints.load(fold) or {"losses": [], "lowest": math.inf}
    if state["losses"]:
        log.info("Resuming with %d of %d epochs done", len(state["losses"]), learner.epochs)
    if "optimiser" in state:
        learner.load_state_dict(state["latest"])
        optimiser.load_state_dict(state["optimiser"])
    last_save_time = time.monotonic()
    for epoch in range(learner.epochs):
        if epoch == len(state["losses"]):
            rng = np.random.default_rng([seed, fold, epoch])
            state["losses"].append(_train_epoch(learner, optimiser, epoch, rng))
            with torch.no_grad(), learner.compute.autocast():
                loss = learner.eval().compute_validation_loss()
            if loss is None:
                state["best"] = learner.state_dict()
            elif loss < state["lowest"]:
                state.update(best=copy.deepcopy(learner.state_dict()), lowest=loss)
            if epoch + 1 == learner.epochs:
                resume_keys = {"latest", "optimiser"}
                checkpoints.save(fold, {key: state[key] for key in state.keys() - resume_keys})
            elif time.monotonic() - last_save_time >= CHECKPOINT_INTERVAL_S:
                state.update(latest=learner.state_dict(), optimiser=optimiser.state_dict())
                checkpoints.save(fold, state)
                last_save_time = time.monotonic()
        progress(fold * learner.epochs + epoch + 1, fold_count * learner.epochs)
    if "best" not in state or not all(t.isfinite().all() for t in state["best"].values()):
        raise StainlineError("training diverged: its loss or weights are not finite")
    learner.load_state_dict(state["best"])
    learner.eval().zero_grad()
    return state["losses"]


def compute_class_weights(labels: Ints) -> Tensor:
    """Return inverse class frequencies that sum to 1."""
    inverse = 1 / np.bincount(labels)
    return torch.tensor(inverse / inverse.sum(), dtype=torch.float32)


def split_batches(rows: Ints, batch_size: int) -> list[Ints]:
    """Drop a last batch of one row, which BatchNorm cannot normalise."""
    return [rows[start : start + batch_size] for start in range(0, len(rows) - 1, batch_size)]


def split_evenly(rows: Ints, max_size: int) -> list[Ints]:
    return np.array_split(rows, math.ceil(len(rows) / max_size))


def _create_optimiser(learner: Learner) -> torch.optim.Optimizer:
    """Exempt biases and normalisation layers from weight decay."""
    groups = []
    for peak_lr, parameters in learner.get_parameter_groups():
        weights = list(parameters)
        for decay in (0.01, 0.0):
            selected = [w for w in weights if (w.ndim > 1) == bool(decay)]
            groups.append({"params": selected, "weight_decay": decay, "peak": peak_lr})
    return torch.optim.AdamW(groups, eps=1e-5, fused=True)


def _train_epoch(learner: Learner, optimiser: torch.optim.Optimizer, epoch: int, rng: Rng) -> float:
    torch.manual_seed(int(rng.integers(2**63)))
    batches, losses = learner.train().sample_batches(epoch, rng), []
    for step, batch in enumerate(batches):
        lr_factor, beta = learner.compute_hyperparameters(epoch + step / len(batches))
        for group in optimiser.param_groups:
            group.update(lr=lr_factor * group["peak"], betas=(beta, 0.99))
        optimiser.zero_grad()
        with learner.compute.autocast():
            loss = learner.compute_loss(batch, rng)
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses).mean().item()
