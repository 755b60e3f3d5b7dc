"""Table columns and the headings that identify them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Column:
    key: str
    """The key in the records that `read_table` returns, and the heading that is tried first."""
    aliases: tuple[str, ...] = ()
    """Alternative headings in order of priority. Each item is a space-separated group of headings
    of equal priority, in lower case and without spaces, `_`, `-` or `.`.
    """
    user_heading: str | None = None
    """If set, the only heading that matches."""

    @property
    def name(self) -> str:
        return self.user_heading or self.key

    def find_indices(self, header: Sequence[str]) -> list[int]:
        """Return the indices in `header` of all matches with the highest priority."""
        cells = [normalise_key(cell) for cell in header]
        indices = [i for i, cell in enumerate(cells) if cell == normalise_key(self.name)]
        for group in () if self.user_heading else map(str.split, self.aliases):
            indices = indices or [
                i for i, c in enumerate(cells) if re.sub(r"[-_. ]", "", c) in group
            ]
        return indices


PATIENT_COLUMN = Column(
    "PATIENT",
    (
        "patientid patientidentifier patientname bcrpatientbarcode",
        "case caseid casesubmitterid submitterid subject subjectid participant participantid",
        "id pid sample sampleid tumorsamplebarcode",
    ),
)
FILENAME_COLUMN = Column("FILENAME", ("filename", "slide slideid slidename file wsi"))


def normalise_key(text: str) -> str:
    """Return the form in which names are compared: NFKC-normalised, stripped and case-folded."""
    return unicodedata.normalize("NFKC", text).strip().casefold()
