"""The result of one input, and the record in which it is stored."""

from collections.abc import Mapping
from functools import partial
from typing import Literal, Self

import msgspec

from stainline.engine.common.arrays import Floats
from stainline.engine.common.provenance import Provenance
from stainline.engine.common.reason_codes import EXCLUSION_CODES, ReasonCode
from stainline.engine.features.feature_file import Features
from stainline.engine.inference.pooling import Bag, TileScores
from stainline.engine.qc.quality import QcResult
from stainline.engine.results.decision import Rule

RESULT_FORMAT = 2

Status = Literal["scored", "extracted", "not-assessable", "failed"]


class TriageEstimate(msgspec.Struct, frozen=True):
    tiles_used: int
    intervals: dict[str, tuple[float, float]]
    """By target, the interval for the positive class's probability from all tiles."""


class SlideResult(msgspec.Struct, frozen=True, omit_defaults=True):
    """Only a `scored` result has calls."""

    slide: str
    status: Status
    reason: str = ""
    """Why it was not scored, or a caveat if it was. For display only: code reads `reason_codes`."""
    reason_codes: tuple[ReasonCode, ...] = ()
    notes: tuple[str, ...] = ()
    """The parts of `reason` that do not depend on the case. Any cause comes first."""
    action: str = ""
    """What to do about an input that is not assessable."""
    tiles: int | None = None
    seconds: float = 0.0
    precision: str = ""
    damaged_mm2: float = 0.0
    """The area of the candidate tiles that could not be decoded."""
    unscanned_share: float = 0.0
    """The fraction of the tissue in a coarse level that is missing from level 0."""
    probabilities: dict[str, float] = {}
    """By `<target>_<class>`."""
    calls: dict[str, str] = {}
    """By target."""
    patient_id: str = ""
    """From the slide table. Its calls are then the patient's."""
    rules: dict[str, Rule] = {}
    score_error: float = 0.0
    """How far `precision` may have moved a probability from its float32 value."""
    tumour_detected: bool = False
    """The bundle's classifier found tumour."""
    tumour_confirmed: bool = False
    """The user stated that the slide has tumour."""
    scanner_model: str = ""
    """Empty for an input without scanner metadata, such as tile images."""
    qc: QcResult | None = None
    """None if QC was off."""
    triage: TriageEstimate | None = None
    """None if triage was off."""
    bags: dict[str, Bag] = {}
    stage_seconds: dict[str, float] = {}
    """Summed over threads."""
    provenance: dict[str, str] = {}
    features: Features | None = None
    tile_scores: dict[str, TileScores] = {}
    tumour: Floats | None = None
    """Each tile's probability, if the bundle has a classifier."""

    def __post_init__(self) -> None:
        """Escape the surrogates of file names that are not valid UTF-8, which cannot be saved."""
        set_field = partial(msgspec.structs.force_setattr, self)
        set_field("slide", escape_surrogates(self.slide))
        set_field("reason", escape_surrogates(self.reason))
        set_field("notes", tuple(escape_surrogates(note) for note in self.notes if note))
        self.provenance.update({key: escape_surrogates(v) for key, v in self.provenance.items()})

    @classmethod
    def from_failure(
        cls, slide: str, cause: str, code: ReasonCode = ReasonCode.INVALID_INPUT
    ) -> Self:
        return cls(slide, "failed", cause, (code,), (cause,))

    @classmethod
    def from_exclusion(cls, slide: str, cause: str) -> Self:
        return cls(slide, "not-assessable", cause, (ReasonCode.EXCLUDED_BY_USER,), (cause,))

    def mark_not_assessable(self, code: ReasonCode, cause: str, action: str = "") -> Self:
        """Return a copy without calls, which keeps any probabilities for research."""
        return msgspec.structs.replace(
            self,
            status="not-assessable",
            reason=join_text(f"{cause}. Action: {action}" if action else cause, *self.notes),
            reason_codes=(code,),
            notes=(cause, *self.notes),
            action=action,
            calls={},
        )

    def add_note(self, note: str, *codes: ReasonCode) -> Self:
        return msgspec.structs.replace(
            self,
            reason=join_text(self.reason, note),
            reason_codes=(*self.reason_codes, *codes),
            notes=(*self.notes, note),
        )

    @property
    def typed_provenance(self) -> Provenance:
        return Provenance.from_mapping(self.provenance)

    @property
    def is_excluded(self) -> bool:
        return not EXCLUSION_CODES.isdisjoint(self.reason_codes)

    @property
    def ok(self) -> bool:
        return self.status in ("scored", "extracted")

    def drop_arrays(self) -> "SlideResult":
        return msgspec.structs.replace(self, features=None, tile_scores={}, tumour=None)


def escape_surrogates(value: str) -> str:
    return value.encode(errors="backslashreplace").decode()


class ResultRecord(msgspec.Struct, frozen=True):
    """A result as stored, with the cache key that determines whether a rerun reuses it."""

    format: int
    key: str
    result: SlideResult


def compute_probabilities(rules: Mapping[str, Rule], bags: Mapping[str, Bag]) -> dict[str, float]:
    """Return the probabilities of `bags`, which are keyed by target, by `<target>_<class>`."""
    return {
        f"{target}_{name}": p
        for target, bag in bags.items()
        for name, p in zip(rules[target].classes, bag.compute_probabilities(), strict=True)
    }


def join_text(*parts: str) -> str:
    return "; ".join(filter(None, parts))
