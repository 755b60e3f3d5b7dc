"""The log of the patients and slides that a run excludes, with the reasons."""

import logging
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from stainline.engine.common.tables import write_table

log = logging.getLogger(__name__)

EXCLUSIONS_FILE = "left-out.csv"
EXCLUSION_COLUMNS = ("kind", "name", "reason")


@dataclass
class ExclusionLog:
    rows: list[tuple[str, str, str]] = field(default_factory=list)

    def add_entry(self, kind: Literal["patient", "slide"], name: str, reason: str) -> None:
        self.rows.append((kind, name, reason))

    def log_warnings(self) -> None:
        by_reason = defaultdict(list)
        for kind, name, reason in self.rows:
            by_reason[kind, reason].append(name)
        for (kind, reason), names in by_reason.items():
            more = f" and {len(names) - 10} more in {EXCLUSIONS_FILE}" if len(names) > 10 else ""
            log.warning(
                "%ss left out (%s): %s%s", kind.title(), reason, ", ".join(names[:10]), more
            )

    def write_csv(self, output_directory: Path) -> None:
        write_table(output_directory / EXCLUSIONS_FILE, EXCLUSION_COLUMNS, self.rows)
