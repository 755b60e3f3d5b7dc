"""The parts of an HL7 message that each laboratory system defines for itself."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from stainline.engine.common.errors import StainlineError

Components = tuple[str, ...]

ORDER_CODE_NAME = "STAINLINE"
_FIXED_CODE_NAMES = (
    *(ORDER_CODE_NAME, "SLIDE", "STATUS", "REASON", "REASON_CODES"),
    *("THRESHOLD_SITE", "THRESHOLD_SCANNER", "SCANNER_MODEL"),
)
_MAX_COMPONENT_COUNT = 3
_MAX_FIELD_LENGTH = 227
"""The length of MSH-4 to MSH-6 in HL7 2.5.1. OBX-3 and OBR-4 allow 250."""


@dataclass(frozen=True)
class Hl7Profile:
    header_fields: Mapping[int, Components] = field(default_factory=dict)
    """By MSH field number."""
    codes: Mapping[str, Components] = field(default_factory=dict)
    """By the default code that each replaces."""

    @classmethod
    def from_options(
        cls,
        *,
        sending_facility: str = "",
        receiving_application: str = "",
        receiving_facility: str = "",
        codes: Iterable[str] = (),
    ) -> Self:
        """Each of `codes` is `NAME=CODE`, and `^` separates the components of any value."""
        header_options = {
            4: ("--hl7-sending-facility", sending_facility),
            5: ("--hl7-receiving-application", receiving_application),
            6: ("--hl7-receiving-facility", receiving_facility),
        }
        parsed_codes: dict[str, Components] = {}
        for name, _, value in (text.partition("=") for text in codes):
            components = _parse_components("--hl7-code", value)
            if not components[0].strip() or name in parsed_codes:
                raise StainlineError(
                    f"--hl7-code needs one code for {name!r}, as in {name}=CODE^TEXT^SYSTEM"
                )
            parsed_codes[name] = components
        header = {number: _parse_components(*option) for number, option in header_options.items()}
        return cls({number: value for number, value in header.items() if any(value)}, parsed_codes)

    def get_code(self, name: str, default_text: str = "") -> Components:
        return self.codes.get(name, (name, default_text, "L"))

    def validate_codes(self, target_names: Iterable[str]) -> None:
        """Reject unknown names, and shared codes, whose values would overwrite each other."""
        names = [f"{target}_{suffix}" for target in target_names for suffix in ("CALL", "SCORE")]
        names += _FIXED_CODE_NAMES
        if unknown := [name for name in self.codes if name not in names]:
            raise StainlineError(f"--hl7-code has no {unknown[0]!r}; use {', '.join(names)}")
        identifiers = [self.get_code(name)[0] for name in names if name != ORDER_CODE_NAME]
        if shared := [code for code in identifiers if identifiers.count(code) > 1]:
            raise StainlineError(f"--hl7-code gives two observations the code {shared[0]!r}")


def _parse_components(option: str, value: str) -> Components:
    components = tuple(value.split("^"))
    is_too_long = len(components) > _MAX_COMPONENT_COUNT or len(value) > _MAX_FIELD_LENGTH
    if is_too_long or not value.isprintable():
        raise StainlineError(
            f"{option} must be printable, with at most {_MAX_COMPONENT_COUNT} components and "
            f"{_MAX_FIELD_LENGTH} characters, not {value!r}"
        )
    return components
