"""Which labels count as negative. A failed test or a misspelled positive never does."""

import re
from collections.abc import Collection, Mapping

from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import is_missing, normalise_key, normalise_label
from stainline.engine.inputs import label_polarity

_MAX_LISTED_COUNT = 20
_SYNONYMS = (label_polarity.MSI_LABELS, label_polarity.MUTATED_LABELS, label_polarity.YES_LABELS)
_NO_RESULT_WORDS = re.compile(
    r"(qc|test|assay|pcr|ihc)?(fail|failed|failure|error|invalid|pending|cancell?ed).*"
    r"|(not|non|un)(done|tested|performed|assessed|assessable|evaluated|evaluable|determined"
    r"|interpretable|informative|applicable|available|reported|known|clear|certain).*"
    r"|no(result|data|test|call|tissue|tumou?r|sample|material)s?"
    r"|(indetermin|inconclusive|equivocal|insufficient|inadequate|awaiting|missing|unknown).*"
    r"|na|nd|nt|qns|tbd|unk"
)
_NO_RESULT_SIGNS = re.compile(r"[?./*_\s]+|#[a-z/0]+[!?]|.*\?")
"""The second alternative is a spreadsheet's error value, such as #REF!."""
_DASHES = re.compile(r"[-\N{EN DASH}\N{EM DASH}]+")


def is_no_result(label: str) -> bool:
    """Whether `label` says that a test failed, was not done or was unclear."""
    text = normalise_key(label)
    return bool(
        is_missing(label)
        or _NO_RESULT_SIGNS.fullmatch(text)
        or _NO_RESULT_WORDS.fullmatch(re.sub(r"[\W_]", "", text))
    )


def require_known_negatives(
    class_counts: Mapping[str, int], positive: str, negatives: Collection[str], source: str
) -> None:
    """Raise unless every label in `class_counts` but `positive` can be counted as negative.

    `negatives` are the declared labels. If it is empty, the second of two labels is negative.
    `source` names the table and column in the error.
    """
    declared_keys = {normalise_label(label) for label in negatives}
    if normalise_label(positive) in declared_keys:
        raise StainlineError(f"{source}: {positive} is given as both --positive and --negative")
    others = [
        label for label in class_counts if normalise_label(label) != normalise_label(positive)
    ]
    undeclared = [label for label in others if normalise_label(label) not in declared_keys]
    no_results = [label for label in others if is_no_result(label)]
    if positive != "+":  # Unless it is the opposite of +, a dash may mean an empty cell.
        no_results += [label for label in undeclared if _DASHES.fullmatch(label)]
    values = _format_labels([f"{label!r} ({count})" for label, count in class_counts.items()])
    if no_results:
        raise StainlineError(
            f"{source} has the values {values}. These are no test result, and cannot count as "
            f"negative: {_format_labels([*map(repr, no_results)])}. Leave those patients out with "
            f"--map '{no_results[0]}=', or give the class that is meant after the ="
        )
    for label in others:
        polarities = {label_polarity.is_negative_label(x, class_counts) for x in (label, positive)}
        is_ambiguous = len(others) > 1 and label in undeclared
        if len(polarities) == 1 and _is_variant(label, positive, fuzzy=is_ambiguous):
            raise StainlineError(
                f"{source} has {label!r} ({class_counts[label]}), which looks like {positive} but "
                f"would count as negative. Correct it, give --map '{label}=CLASS' with the "
                f"intended class, or give --map '{label}=' to leave those patients out"
            )
    if undeclared and (declared_keys or len(class_counts) > 2):
        raise StainlineError(
            f"{source} has the values {values}, and only {positive} is positive. Say what these "
            f"are: {_format_labels([*map(repr, undeclared)])}. For each, give --negative VALUE, "
            "--map 'VALUE=CLASS', or --map 'VALUE=' to leave its patients out"
        )


def _is_variant(label: str, positive: str, *, fuzzy: bool) -> bool:
    """Whether the labels are synonyms, or with `fuzzy`, also anagrams or one within the other."""
    label, positive = map(label_polarity.strip_label_punctuation, (label, positive))
    if any({label, positive} <= synonyms for synonyms in _SYNONYMS):
        return True
    is_negated = re.search(r"^no|(-|neg|negative|low|wt)$", label) or label == "msil"
    shorter, longer = sorted((label, positive), key=len)
    is_substring = len(shorter) >= 3 and shorter in longer and not is_negated
    return fuzzy and (is_substring or sorted(label) == sorted(positive))


def _format_labels(labels: list[str]) -> str:
    omitted_count = len(labels) - _MAX_LISTED_COUNT
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(labels[:_MAX_LISTED_COUNT]) + suffix
