"""Salted hashes of the patients and inputs that a target's heads were trained on."""

import hashlib
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import msgspec

from stainline.engine.bundle.loader import Bundle
from stainline.engine.bundle.manifest import Target
from stainline.engine.common.storage import read_json
from stainline.engine.common.tables import normalise_key
from stainline.engine.inputs.discovery import strip_slide_suffix

FORMAT = 1
RUN_FILE_NAME = "training-patients.json"
BUNDLE_FILE_NAME = "training-patients-{}.json"
"""A format string for the target's index."""

KeyKind = Literal["patient", "slide", "content"]
Key = tuple[KeyKind, str]
"""A patient id, a slide name or a content digest."""


class TrainingPatients(msgspec.Struct, frozen=True, dict=True):
    format: int
    salt: str
    hashes: tuple[str, ...]
    """Sorted, so that they do not reveal the table's order."""

    @classmethod
    def from_keys(cls, keys: Iterable[Key], salt: str) -> Self:
        return cls(FORMAT, salt, tuple(sorted({_hash_key(key, salt) for key in keys if key[1]})))

    def contains_any(self, keys: Iterable[Key]) -> bool:
        return any(key[1] and _hash_key(key, self.salt) in self._hash_set for key in keys)

    @cached_property
    def _hash_set(self) -> frozenset[str]:
        return frozenset(self.hashes)


def read_training_patients(path: Path) -> TrainingPatients:
    return read_json(path, TrainingPatients, newest_format=FORMAT)


def load_training_patients(bundle: Bundle, target: Target) -> TrainingPatients | None:
    """Return None for imported heads, and for a bundle exported before 0.3.0."""
    name = BUNDLE_FILE_NAME.format(bundle.manifest.targets.index(target))
    return read_training_patients(bundle.path / name) if name in bundle.manifest.files else None


def _hash_key(key: Key, salt: str) -> str:
    kind, value = key
    text = f"{salt}\0{kind}\0{normalise_key(strip_slide_suffix(value))}"
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:24]
