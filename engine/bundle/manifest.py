"""The schema of a bundle's `manifest.json`."""

from typing import Annotated

import msgspec

from stainline.engine.bundle.feature_space import FeatureSpace
from stainline.engine.common.choices import Precision
from stainline.engine.common.model_choices import POOLING_BY_MODEL, ModelName, Pooling
from stainline.engine.inputs.clinical import ClinicalInput
from stainline.engine.inputs.label_polarity import detect_label_inversion

MANIFEST_FORMAT = 4
MAX_FEATURE_ERROR = 0.01
MAX_PROBABILITY_ERROR = 0.01

Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]
FileName = Annotated[str, msgspec.Meta(pattern=r"\A\w[\w.-]*\Z")]
"""It has no path separator, so it cannot refer to a file outside the bundle."""


class _StrictStruct(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Parity(_StrictStruct, frozen=True):
    """The worst errors against PyTorch float32 that export measured."""

    feature_error: float
    """The error of an input's mean feature vector, relative to its norm."""
    probability_error: float | None
    """None in a bundle without heads."""
    known_answer_error: float
    measured_on: str

    @property
    def passed(self) -> bool:
        return (
            self.feature_error <= MAX_FEATURE_ERROR
            and (self.probability_error or 0) <= MAX_PROBABILITY_ERROR
        )

    def __str__(self) -> str:
        text = f"mean feature off by {self.feature_error:.2%}"
        if self.probability_error is None:
            return text
        return f"{text}, probability by {self.probability_error:.4f}"


class GraphEntry(_StrictStruct, frozen=True):
    file: FileName
    parity: Parity | None
    """None if the exporting machine could not run this precision."""


class EncoderEntry(_StrictStruct, frozen=True):
    input_px: int
    precisions: dict[Precision, GraphEntry]
    gate_inputs: str
    gpu_int8: GraphEntry | None
    """A separate int8 graph for TensorRT, whose quantisation rules lose accuracy on a CPU."""
    weights: FileName | None = None
    """The PyTorch weights of an encoder that Stainline trained, for the benchmarks' reference."""


class Target(_StrictStruct, frozen=True):
    """One biomarker: an ensemble of heads, and the rule that turns its score into a call."""

    name: str
    classes: tuple[str, ...]
    positive: str
    threshold: Probability | None
    """Below this probability of `positive`, no test is needed. None never rules out."""
    threshold_source: str
    rule_out: str
    """The call below the threshold."""
    folds: int
    graph: FileName | None
    """None for a transformer, which the engine runs from `weights`."""
    weights: FileName | None
    """The heads' PyTorch weights. None for a head that was given as a graph."""
    model: ModelName = "attmil"
    clinical: tuple[ClinicalInput, ...] = ()
    slide_networks: FileName | None = None
    """Chowder's layers after its pooling."""
    suffix: str = ""
    """The suffix of `name` that distinguishes it from another model of the same biomarker."""
    has_batch_axis: bool = False
    """Whether the graph of an `onnx` head takes (1, tiles, width). Since format 4."""

    def __post_init__(self) -> None:
        if self.positive not in self.classes:
            raise ValueError(f"{self.positive!r} is not a class of {self.name}")
        if (self.pooling == "extremes") != bool(self.slide_networks):
            raise ValueError(f"Chowder, and no other model, has slide networks: {self.name}")
        if (self.model == "transformer") == bool(self.graph):
            raise ValueError(f"a transformer, and no other model, has no graph: {self.name}")
        if self.model.startswith("onnx") == bool(self.weights):
            raise ValueError(f"an ONNX head, and no other model, has no weights: {self.name}")
        # With inverted labels, a threshold would rule out the patients who have the finding.
        if detect_label_inversion(self.biomarker, self.classes, self.positive):
            msgspec.structs.force_setattr(self, "threshold", None)

    @property
    def biomarker(self) -> str:
        return self.name.removesuffix(self.suffix)

    @property
    def positive_index(self) -> int:
        return self.classes.index(self.positive)

    @property
    def pooling(self) -> Pooling:
        return POOLING_BY_MODEL[self.model]

    @property
    def columns(self) -> list[str]:
        return [f"{self.name}_{name}" for name in self.classes]

    @property
    def call_column(self) -> str:
        return f"{self.name}_call"


class PixelClassifierSpec(_StrictStruct, frozen=True):
    """The tiles that a tumour classifier on pixels takes, without stain normalisation."""

    input_px: Annotated[int, msgspec.Meta(gt=0)]
    tile_um: Annotated[float, msgspec.Meta(gt=0)]
    sha256: str
    """The SHA-256 of the checkpoint that the graph was exported from."""

    @property
    def max_mpp(self) -> float:
        """The coarsest resolution that it accepts: 0.6 um/px, if it was trained at 0.5."""
        return 1.2 * self.tile_um / self.input_px


class QcModel(_StrictStruct, frozen=True):
    graph: FileName
    held_out: str
    """A description of its held-out accuracy and sample size, or of its origin."""
    pixels: PixelClassifierSpec | None = None
    """Set for a tumour classifier that takes pixels, not features. Since format 3."""
    false_positive_rate: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0
    """The share of other tissue that a tumour classifier calls tumour. Since format 3."""


class Manifest(_StrictStruct, frozen=True):
    format: int
    space: FeatureSpace
    encoder: EncoderEntry | None
    targets: tuple[Target, ...]
    files: dict[FileName, str]
    """The SHA-256 of each file."""
    provenance: dict[str, str]
    qc: dict[str, QcModel] = {}
    """A "tumour" classifier on the features or on pixels, and a "matter" U-Net."""
