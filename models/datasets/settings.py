"""The options of a training run. `TrainingSettings`' field names are stored in run.json."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from stainline.engine.bundle.feature_space import ChannelValues
from stainline.engine.common.choices import DEVICE_PATTERN, RecipeName, Stain
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.model_choices import (
    POOLING_BY_MODEL,
    PretrainMethod,
    ScheduleName,
    TrainableModel,
)
from stainline.engine.inputs.table_mapping import TableMapping

SMALL_COHORT_LIMIT = 1000


class CohortConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A cohort's paths, and the options for reading its tables."""

    inputs: Path
    """Feature files; for a tile model, slides or tile directories."""
    clini_table: Path
    slide_table: Path
    columns: dict[str, str] = {}
    labels: dict[str, str] = {}
    where: dict[str, str] = {}
    """A subgroup: the label that a patient must have in each of these columns."""
    mpp: float | None = None
    negatives: tuple[str, ...] = ()
    """The target's labels that were declared to count as negative."""

    @property
    def table_mapping(self) -> TableMapping:
        return TableMapping(self.columns, self.labels)


class TrainingSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    model: TrainableModel = "attmil"
    clinical: tuple[str, ...] = ()
    folds: Annotated[int, msgspec.Meta(ge=2, le=100)] = 5
    site: str | None = None
    """A column; patients with the same value stay in the same fold."""
    seed: Annotated[int, msgspec.Meta(ge=0, le=2**31)] = 0
    shuffle_labels: bool = False
    schedule: ScheduleName = "auto"
    epochs: Annotated[int, msgspec.Meta(ge=1)] | None = None
    members: Annotated[int, msgspec.Meta(ge=1, le=50)] | None = None
    device: Annotated[str, msgspec.Meta(pattern=rf"\A({DEVICE_PATTERN})\Z")] = "auto"
    precision: Literal["auto", "fp32"] = "auto"
    encoder: str | None = None
    weights: Path | None = None
    mean: ChannelValues | None = None
    std: ChannelValues | None = None
    recipe: RecipeName | None = None
    stain: Stain | None = None

    @property
    def uses_tiles(self) -> bool:
        return POOLING_BY_MODEL[self.model] == "mean"

    @property
    def epoch_count(self) -> int:
        """Includes a tile model's extra first epoch, which trains only the last layer."""
        default = {"idars": 30, "transformer": 8}.get(self.model, 32)
        return (self.epochs or default) + (1 if self.uses_tiles else 0)

    def select_schedule(self, patient_count: int) -> ScheduleName:
        if self.schedule != "auto":
            return self.schedule
        return "paper" if self.uses_tiles or patient_count >= SMALL_COHORT_LIMIT else "small"

    def validate_options(self) -> None:
        """Reject any option that the model would ignore."""
        applies = {
            "clinical": POOLING_BY_MODEL[self.model] == "attention",
            "members": self.model == "chowder",
            **dict.fromkeys(
                ("encoder", "weights", "mean", "std", "recipe", "stain"), self.uses_tiles
            ),
        }
        for name, allowed in applies.items():
            if getattr(self, name) and not allowed:
                raise StainlineError(f"--{name} does not apply to the model {self.model}")
        if self.schedule == "small" and self.uses_tiles:
            raise StainlineError(f"--schedule small does not apply to the model {self.model}")
        if self.model == "clinical-only" and not self.clinical:
            raise StainlineError("the model clinical-only needs its columns; give --clinical")


class PretrainingOptions(msgspec.Struct, frozen=True):
    method: PretrainMethod
    encoder: str
    pretrained: bool
    weights: Path | None
    input_px: int | None
    recipe: RecipeName
    stain: Stain | None
    mpp: float | None
    epochs: int
    batch: int
    seed: int
    device: str
    precision: str
    mean: ChannelValues | None = None
    std: ChannelValues | None = None
