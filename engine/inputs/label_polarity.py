"""Inference, from class names, of which class has the finding that a test detects."""

import re
from collections.abc import Collection

from stainline.engine.common.tables import normalise_key, normalise_label

MSI_LABELS = {"msi", "msih", "msihigh", "dmmr", "mmrd", "high", "unstable", "instable"}
MUTATED_LABELS = {"mut", "mutant", "mutated", "mutation", "mt"}
YES_LABELS = {"1", "yes", "y", "true", "pos", "positive", "+"}

_NO_LABELS = {"0", "no", "n", "false", "neg", "negative", "-", "absent", "none"}
_NEGATIVE_PATTERN = re.compile(
    r"mss.*|.*(mss|pmmr|mmrp|wt|wild|wildtype|neg|negative|-|proficient|intact|retained)"
    r"|msil|msilow|(ms|msi|microsatellite)?stable|normal|unmutated"
)
_POSITIVE_PATTERN = re.compile(
    r".*(msih|msihigh|dmmr|mut|mutant|mutated|deficient|v600e)|loss|lost|present"
)


def strip_label_punctuation(label: str) -> str:
    """A leading or trailing sign is kept, because MSI- is not MSI+."""
    return re.sub(r"[^\w+-]|_|(?<=\w)[+-](?=\w)", "", normalise_label(label))


def is_negative_label(label: str, classes: Collection[str] = ()) -> bool:
    """Return whether `label` names the absence of the finding; False if it is ambiguous."""
    word = strip_label_punctuation(label)
    negated_names = {
        no + name for no in ("no", "non", "not") for name in map(strip_label_punctuation, classes)
    }
    return bool(
        word in _NO_LABELS | negated_names
        or _NEGATIVE_PATTERN.fullmatch(word)
        or re.match(r"no[nt]?([-_ ]|msi|mut|dmmr)", normalise_key(label))
    )


def detect_label_inversion(column: str, classes: Collection[str], positive: str) -> str:
    """Return why the names show that `positive` is not the class with the finding, or "".

    A low score for such a class would rule out the patients who need the test.
    """
    word = strip_label_punctuation(positive)
    heading = re.sub(r"^is[-_ ]?", "", normalise_key(column))
    # Under a heading such as isMSS, "yes" is the patient without the finding.
    if word in YES_LABELS | _NO_LABELS and is_negative_label(heading):
        lacks_finding = word in YES_LABELS
    else:
        lacks_finding = is_negative_label(positive, classes)
    if lacks_finding:
        return f"{column} = {positive} is a patient without the finding"
    if word not in _NO_LABELS and not _is_positive_label(positive, classes):
        # 1 may be only the first of some numbered classes.
        for other in (name for name in classes if strip_label_punctuation(name) != "1"):
            if _is_positive_label(other, classes):
                return f"the patients with the finding are {column} = {other}, not {positive}"
    return ""


def _is_positive_label(label: str, classes: Collection[str]) -> bool:
    word = strip_label_punctuation(label)
    named = word in MSI_LABELS | MUTATED_LABELS | YES_LABELS or _POSITIVE_PATTERN.fullmatch(word)
    return bool(named) and not is_negative_label(label, classes)
