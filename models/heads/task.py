"""What a set of heads predicts, and the interface that export needs. It imports no torch."""

import logging
import re
from typing import TYPE_CHECKING, Protocol

import msgspec
from msgspec.structs import replace

from stainline.analysis.datasets.training_patients import TrainingPatients
from stainline.engine.bundle.feature_space import FeatureSpace
from stainline.engine.common.arrays import Floats
from stainline.engine.common.model_choices import ModelName
from stainline.engine.inputs.clinical import ClinicalInput
from stainline.engine.inputs.label_polarity import detect_label_inversion

if TYPE_CHECKING:
    from stainline.models.encoders.pretrained import TileEncoder

log = logging.getLogger(__name__)

RUN_FILE = "run.json"


class PredictionTask(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The target and the inputs of a set of heads."""

    target: str
    classes: tuple[str, ...]
    positive: str
    space: FeatureSpace | None
    """None if the heads' file does not identify its feature space."""
    threshold: float | None
    threshold_source: str
    """For display: where `threshold` comes from, or why it is None."""
    model: ModelName = "attmil"
    clinical: tuple[ClinicalInput, ...] = ()

    @property
    def name_suffix(self) -> str:
        """Distinguishes this model in a bundle from an image-only model of the same target."""
        if self.model == "clinical-only":
            return "-clinical-only"
        return "+clinical" if self.clinical else ""

    @property
    def label_inversion(self) -> str:
        """Why the class names show that a low score must not rule out; otherwise empty."""
        return detect_label_inversion(self.target, self.classes, self.positive)

    def drop_inverted_threshold(self) -> "PredictionTask":
        """Remove the threshold if it would rule out the patients who need the test."""
        if not self.label_inversion:
            return self
        log.warning(
            "The %s heads never rule out, since %s. For screening, train with --positive as the "
            "class that must not be missed",
            self.target,
            self.label_inversion,
        )
        return replace(self, threshold=None, threshold_source="none")

    @property
    def rule_out_label(self) -> str:
        """MSIntuit's "MSS-AI", and the same form for other targets."""
        if re.fullmatch(r"msi[-_ ]?(h|high)?|dmmr", self.positive, re.IGNORECASE):
            return "MSS-AI"
        others = [name for name in self.classes if name != self.positive]
        return f"{others[0]}-AI" if len(others) == 1 else f"not-{self.positive}-AI"


class HeadEnsemble(Protocol):
    """One target's heads, in PyTorch or as an ONNX graph."""

    @property
    def task(self) -> PredictionTask: ...

    @property
    def feature_width(self) -> int: ...

    @property
    def encoder(self) -> "TileEncoder | None": ...

    @property
    def training_patients(self) -> TrainingPatients | None: ...

    def compute_logits(self, features: Floats) -> Floats:
        """Return logits, (folds, classes), for one bag and example clinical values."""
