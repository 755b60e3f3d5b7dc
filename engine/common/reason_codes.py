"""Machine-readable reasons for a result's status and calls. docs/calls.md lists them."""

from collections.abc import Collection
from enum import StrEnum


class ReasonCode(StrEnum):
    # Why an input failed.
    INVALID_INPUT = "invalid-input"
    MISSING_RESOLUTION = "missing-resolution"
    WORKER_LOST = "worker-lost"
    NODE_LOST = "node-lost"
    INTERNAL_ERROR = "internal-error"

    # Why an input is not assessable.
    NO_TISSUE = "no-tissue"
    BLANK_FEATURES = "blank-features"
    UNKNOWN_ENCODER = "unknown-encoder"
    PATIENT_CONFLICT = "patient-conflict"
    QC_STAIN = "qc-stain"
    QC_FOCUS = "qc-focus"
    QC_TISSUE = "qc-tissue"
    QC_TUMOUR = "qc-tumour"
    QC_FEATURES = "qc-features"
    EXCLUDED_OTHER_STAIN = "excluded-other-stain"
    EXCLUDED_BY_USER = "excluded-by-user"

    # How a score was computed.
    QC_OFF = "qc-off"
    TUMOUR_ONLY = "tumour-only"
    TRIAGE_ESTIMATE = "triage-estimate"
    RESCORED_AT_FP32 = "rescored-at-fp32"

    # The outcome of `decision.decide_call`.
    RULED_OUT = "ruled-out"
    ABOVE_THRESHOLD = "above-threshold"
    NO_THRESHOLD = "no-threshold"
    NO_SCORE = "no-score"
    NO_QC_EVIDENCE = "no-qc-evidence"
    NO_TUMOUR_EVIDENCE = "no-tumour-evidence"
    INCOMPLETE_SCAN = "incomplete-scan"
    WITHIN_SCORE_ERROR = "within-score-error"
    OTHER_SCANNER = "other-scanner"
    DISCORDANT_SLIDES = "discordant-slides"
    CASE_SLIDE_NOT_SCORED = "case-slide-not-scored"
    CASE_SLIDE_MISSING = "case-slide-missing"
    CASE_PENDING = "case-pending"
    CASE_NOT_RULED_OUT = "case-not-ruled-out"


EXCLUSION_CODES = frozenset({ReasonCode.EXCLUDED_OTHER_STAIN, ReasonCode.EXCLUDED_BY_USER})
"""A slide with one of these codes neither contributes to nor blocks its case's call."""

ADVICE_BY_CODE = {
    ReasonCode.NO_TUMOUR_EVIDENCE: (
        "there is no evidence of tumour. If a pathologist has found tumour on them, give "
        "--tumour-confirmed, or yes in the slide table's TUMOUR column; or add a tumour classifier "
        "to the bundle with `export --qc`"
    ),
    ReasonCode.OTHER_SCANNER: (
        "the site's threshold was not calibrated for their scanner model. Run `calibrate` on "
        "slides from that scanner"
    ),
}
"""Advice for codes that usually affect a whole batch. A command prints each at most once."""

CELL_SEPARATOR = ";"
"""The separator of the codes in a table's `reason_codes` cell."""


def sort_codes(codes: Collection[str]) -> tuple[ReasonCode, ...]:
    """Return the known codes among `codes`, once each, in the order of their declaration."""
    return tuple(code for code in ReasonCode if code in codes)
