"""Encoding of a patient's clinical values, which a head appends to each tile's features.

An input is encoded as its number or a one-hot vector, followed by a missing-value indicator.
Scaling and imputation are affine in this encoding, so they are part of a head's first layer.
"""

import math
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from stainline.engine.common.arrays import Floats
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import normalise_label, parse_number
from stainline.engine.inputs.table_mapping import DEFAULT_MAPPING

ClinicalValues = Mapping[str, str | float | None]
"""By input name, matched like a table's headings. None and "" are missing values."""

SEX_ALIASES = {"female": ("f", "w", "woman"), "male": ("m", "man")}
SIDE_ALIASES = {"left": ("l", "leftsided"), "right": ("r", "rightsided")}
_ALL_ALIASES = SEX_ALIASES | SIDE_ALIASES


class ClinicalInput(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    name: str
    categories: tuple[str, ...] = ()
    """Empty for a number."""
    low: float = 0.0
    high: float = 0.0
    """A number outside `low` to `high` has another unit or is a code such as 999, so it fails."""

    @property
    def width(self) -> int:
        return (len(self.categories) or 1) + 1

    def encode_value(self, value: str | float | None) -> list[float]:
        text = "" if value is None else str(value).strip()
        if not text:
            return [0.0] * (self.width - 1) + [1.0]
        if self.categories:
            keys = [normalise_label(category) for category in self.categories]
            key = normalise_label(text)
            if key not in keys:
                key = expand_alias(text)
            if key in keys:
                return [float(key == other) for other in keys] + [0.0]
        elif self.low <= (parsed := parse_number_or_nan(text)) <= self.high:
            return [parsed, 0.0]
        raise StainlineError(
            f"{self.name} must be {self.accepted_values}, and is {text!r}; "
            "only an empty value is missing"
        )

    @property
    def accepted_values(self) -> str:
        return " or ".join(self.categories) or f"a number from {self.low:g} to {self.high:g}"


def encode_clinical_values(
    inputs: Sequence[ClinicalInput], values: ClinicalValues | None
) -> Floats:
    return np.array([x for item in inputs for x in _encode_input(item, values or {})], np.float32)


def _encode_input(item: ClinicalInput, values: ClinicalValues) -> tuple[float, ...]:
    headings = list(values)
    names = [headings[i] for i in DEFAULT_MAPPING.get_column(item.name).find_indices(headings)]
    if not names:
        raise StainlineError(f"the heads take clinical data, and none is given for {item.name}")
    encoded, *others = {tuple(item.encode_value(values[name])) for name in names}
    if others:
        raise StainlineError(f"{' and '.join(names)} both give {item.name}, and they differ")
    return encoded


def make_example_values(inputs: Sequence[ClinicalInput]) -> dict[str, str | float]:
    """Return valid values of a synthetic patient, for self-checks."""
    return {i.name: i.categories[0] if i.categories else (i.low + i.high) / 2 for i in inputs}


def expand_alias(text: str, aliases: Mapping[str, Sequence[str]] = _ALL_ALIASES) -> str:
    """Return the key of `aliases` that `text` equals or abbreviates, or "" if there is none."""
    key = normalise_label(text)
    return next((word for word, short in aliases.items() if key in (word, *short)), "")


def parse_number_or_nan(text: str) -> float:
    try:
        return parse_number(text)
    except ValueError:
        return math.nan
