"""A result's provenance as typed values, and the string mapping in which it is stored."""

# ruff: noqa: RUF009 - `_declare_field` returns a `dataclasses.field`.

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Any, Self


class MppOrigin(StrEnum):
    FILE = "the file"
    SLIDE_TABLE = "the slide table's MPP"
    OPTION = "--mpp"


def _declare_field(
    key: str, parse: Callable[[str], object] = str, to_text: Callable[[Any], str] = str
) -> Any:
    """Return a field that is stored under `key`, and is None where the mapping lacks it."""
    return field(default=None, metadata={"key": key, "parse": parse, "to_text": to_text})


def _parse_path(text: str) -> Path:
    """A stored result escapes the bytes of a file name that are not valid UTF-8."""
    return Path(re.sub(r"\\u(dc[0-9a-f]{2})", lambda match: chr(int(match[1], 16)), text))


def _declare_pixel_pair(key: str) -> Any:
    return _declare_field(
        key, lambda text: tuple(map(int, text.split(","))), "{0[0]}, {0[1]}".format
    )


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """Pairs are x, then y. Each field is None if it is not known."""

    version: str | None = _declare_field("stainline")
    scored_at: datetime | None = _declare_field(
        "scored_at", datetime.fromisoformat, lambda time: time.isoformat(timespec="seconds")
    )
    """When a job stored the result, in UTC. A rerun that reuses the result keeps it."""
    bundle_digest: str | None = _declare_field("bundle")
    bundle_path: Path | None = _declare_field("bundle_path", _parse_path)
    input_path: Path | None = _declare_field("path", _parse_path)
    device: str | None = _declare_field("device")
    backend: str | None = _declare_field("backend")
    decoder: str | None = _declare_field("decoder")
    slide_format: str | None = _declare_field("format")
    mpp: tuple[float, float] | None = _declare_field(
        "mpp", lambda text: tuple(map(float, text.split("x"))), "{0[0]:.6g} x {0[1]:.6g}".format
    )
    mpp_origin: MppOrigin | None = _declare_field("mpp_from", MppOrigin)
    bounds_px: tuple[int, int] | None = _declare_pixel_pair("bounds_px")
    """The level-0 corner of the scanned area."""
    scanner: str | None = _declare_field("scanner")
    """The scanner's model and serial number."""
    scanner_model: str | None = _declare_field("scanner_model")
    scan_time: datetime | None = _declare_field(
        "scan_time", datetime.fromisoformat, datetime.isoformat
    )
    """As the file states it, which may be without a time zone."""
    unscanned_share: float | None = _declare_field("unscanned_share", float, "{:.4g}".format)
    """The fraction of the tissue in a coarse level that is missing from level 0."""
    tile_um: float | None = _declare_field("tile_um", float, "{:g}".format)
    tile_px: tuple[int, int] | None = _declare_pixel_pair("tile_px")
    content_digest: str | None = _declare_field("content_xxh3")
    """The digest of the input's file names and bytes."""
    bytes_digest: str | None = _declare_field("bytes_xxh3")
    """The digest of the bytes alone, which is the same for a renamed copy."""
    libraries: str | None = _declare_field("libraries")

    @classmethod
    def from_mapping(cls, mapping: Mapping[str, str]) -> Self:
        values = {
            item.name: item.metadata["parse"](text)
            for item in fields(cls)
            if (text := mapping.get(item.metadata["key"]))
        }
        return cls(**values)

    def to_mapping(self) -> dict[str, str]:
        return {
            item.metadata["key"]: item.metadata["to_text"](value)
            for item in fields(self)
            if (value := getattr(self, item.name))
        }
