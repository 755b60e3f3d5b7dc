"""A bundle's calibration record. It stores no plain identifiers, because bundles are shared."""

import hashlib
import math
from typing import Literal

import msgspec

from stainline.engine.bundle.loader import Bundle
from stainline.engine.bundle.manifest import Target
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import read_json
from stainline.engine.common.tables import normalise_key
from stainline.engine.inputs.discovery import strip_slide_suffix

FORMAT = 2
ANCESTORS_KEY = "calibrated_from"
"""In a manifest's provenance: the digests of the bundles that differ only in thresholds."""

_PBKDF2_ITERATIONS = 2000
"""About 1 ms per id: negligible for a cohort, but it slows a brute-force search."""

CalibrationUnit = Literal["slides", "patients"]


class CalibrationRecord(msgspec.Struct, frozen=True):
    format: int
    site: str
    scanner: str
    unit: CalibrationUnit
    n: int
    k: int
    threshold: float
    sensitivity: float
    confidence: float
    """The probability that the true sensitivity is at least `sensitivity`."""
    scores_verified: bool
    tumour_only: bool
    knows_patients: bool
    """False if only the slides' names were known."""
    salt: str
    fingerprints: frozenset[str]
    """Salted hashes of the patients' ids, and of the slides' names and contents."""
    scanner_models: tuple[str, ...] = ()
    """The calibration slides' models. Format 1 has none, so its threshold applies to no scanner."""

    def has_identifier(self, *identifiers: str) -> bool:
        return any(
            compute_fingerprint(name, self.salt) in self.fingerprints
            for name in {*identifiers} - {""}
        )

    @property
    def source(self) -> str:
        caveats = "; for --tumour-only" * self.tumour_only
        caveats += "; scores not verified" * (not self.scores_verified)
        return (
            f"site {self.site}, scanner {self.scanner} (k = {self.k} of n = {self.n} positive "
            f"{self.unit}; {format_floor_percent(self.confidence)} confidence of "
            f"{self.sensitivity * 100:g}% sensitivity{caveats})"
        )


def format_floor_percent(fraction: float) -> str:
    """Round down, so that a confidence is never overstated."""
    return f"{min(math.floor(fraction * 1000), 999) / 10:g}%"


def compute_fingerprint(identifier: str, salt: str) -> str:
    text = normalise_key(strip_slide_suffix(identifier)).encode(errors="backslashreplace")
    return hashlib.pbkdf2_hmac("sha256", text, salt.encode(), _PBKDF2_ITERATIONS, 12).hex()


def get_calibration_filename(bundle: Bundle, target: Target) -> str:
    return f"calibration-{bundle.manifest.targets.index(target)}.json"


def load_calibration_record(bundle: Bundle, target: Target) -> CalibrationRecord | None:
    name = get_calibration_filename(bundle, target)
    if name not in bundle.manifest.files:
        return None
    return read_json(bundle.path / name, CalibrationRecord, newest_format=FORMAT)


def get_lineage(bundle: Bundle) -> list[str]:
    """Return the digests of the bundles that give the same scores as `bundle`, and its own."""
    return [*bundle.manifest.provenance.get(ANCESTORS_KEY, "").split(), bundle.digest]


def select_target(bundle: Bundle, name: str | None) -> Target:
    targets = bundle.manifest.targets
    if not targets:
        raise StainlineError(f"{bundle.path} has no heads; export it with --heads")
    matches = [t for t in targets if not name or normalise_key(t.name) == normalise_key(name)]
    if len(matches) != 1:
        names = ", ".join(target.name for target in targets)
        raise StainlineError(f"give --target one of the targets in {bundle.path}: {names}")
    return matches[0]


def get_score_column(target: Target) -> str:
    return target.columns[target.positive_index]
