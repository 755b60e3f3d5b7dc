"""Escaping of file names and cells, which a terminal must show and not interpret."""

import re

_CONTROL_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
"""C0 and C1 controls other than tab and line feed, and the bidirectional overrides."""


def escape_control_characters(text: str) -> str:
    return _CONTROL_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
