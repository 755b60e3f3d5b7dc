"""The user's headings (`--column`) and label replacements (`--map`)."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stainline.engine.common.columns import FILENAME_COLUMN, PATIENT_COLUMN, Column
from stainline.engine.common.tables import is_missing, normalise_key, normalise_label

_COLUMN_ALIASES = {
    "patient": PATIENT_COLUMN.aliases,
    "filename": FILENAME_COLUMN.aliases,
    "gender": ("sex",),
    "sex": ("gender",),
    "tumour": ("tumor",),
    "left_right": ("leftright sidedness side",),
}


@dataclass(frozen=True)
class TableMapping:
    columns: Mapping[str, str] = field(default_factory=dict)
    """The user's heading, by standard column name."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """Replacement values, keyed by `CELL` for a target, or by `COLUMN:CELL` for any column."""

    def get_column(self, name: str) -> Column:
        key = normalise_key(name)
        heading = next(
            (new for old, new in self.columns.items() if normalise_key(old) == key), None
        )
        # PATIENT is in both tables, and the user's heading may apply to only one.
        if heading and name == PATIENT_COLUMN.key:
            return Column(heading, ("patient", *PATIENT_COLUMN.aliases))
        return Column(name, _COLUMN_ALIASES.get(key, ()), heading)

    def map_label(self, column: str, cell: str) -> str:
        """Return the mapped label, or "" for a missing value such as NA."""
        label = self.map_value(column, cell)
        key = normalise_label(label)
        label = next(
            (new for old, new in self.labels.items() if normalise_label(old) == key), label
        )
        return "" if is_missing(label) else label

    def map_value(self, column: str, cell: str) -> str:
        for key, replacement in self.labels.items():
            name, colon, original = key.partition(":")
            is_for_column = colon and normalise_key(name) == normalise_key(column)
            if is_for_column and normalise_label(original) == normalise_label(cell):
                return replacement
        return cell


DEFAULT_MAPPING = TableMapping()
