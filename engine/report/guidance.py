"""The cause and the single action that a page gives for each reason code, in laboratory terms."""

from collections.abc import Collection
from dataclasses import dataclass

from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.results.result import SlideResult


@dataclass(frozen=True)
class Guidance:
    """Two sentences. `cause` may contain a path, and `action` is empty if none is needed."""

    cause: str
    action: str = ""


USUAL_TEST_ACTION = "Do the usual test."
SCORE_CASE_ACTION = "Score the case again."

MISSING_SLIDE = Guidance(
    "The slide is listed for the case, but its scan was not received.",
    "Scan or locate the slide, and score the case again.",
)
PENDING_SLIDE = Guidance("The slide is waiting to be scored.", "Wait for the result.")
PENDING_CASE = Guidance("More slides of the case may arrive.", "Wait for the result.")
ALL_SLIDES_EXCLUDED = Guidance(
    "Every slide of the case is excluded.", "Scan an H&E section that contains tumour."
)
UNRELIABLE_RULE_OUT = Guidance(
    "Do not rely on this call. An earlier version of Stainline made it without evidence of tumour.",
    SCORE_CASE_ACTION,
)
UNUSABLE_RESULT = Guidance("The slide's stored result is missing or damaged.", SCORE_CASE_ACTION)
TABLE_MISMATCH = Guidance(
    "The patient's row in patients.csv does not agree with the stored results.", SCORE_CASE_ACTION
)

_SCORE_AGAIN, _OTHER_BLOCK = "Score the slide again.", "Choose another block."
_GUIDANCE_BY_SLIDE_CODE = {
    ReasonCode.INVALID_INPUT: Guidance(
        "The file cannot be used as a slide.", "Export or scan the slide again."
    ),
    ReasonCode.MISSING_RESOLUTION: Guidance(
        "The scan's resolution is not known.", "Enter the scanner's microns per pixel."
    ),
    ReasonCode.WORKER_LOST: Guidance(
        "Reading the file failed twice, so it is probably damaged.", "Scan the slide again."
    ),
    ReasonCode.NODE_LOST: Guidance("The computer that scored the slide stopped.", _SCORE_AGAIN),
    ReasonCode.INTERNAL_ERROR: Guidance(
        "Stainline had an internal error on this slide.", USUAL_TEST_ACTION
    ),
    ReasonCode.NO_TISSUE: Guidance("No tissue was found in the scan.", _OTHER_BLOCK),
    ReasonCode.BLANK_FEATURES: Guidance("The feature file is blank.", "Extract it again."),
    ReasonCode.UNKNOWN_ENCODER: Guidance(
        "The feature file does not name its encoder.", "Score the slide itself."
    ),
    ReasonCode.PATIENT_CONFLICT: Guidance(
        "The same scan is listed for two patients.", "Find out whose it is, and score again."
    ),
    ReasonCode.QC_STAIN: Guidance("The stain is not a usable H&E.", "Scan an H&E section."),
    ReasonCode.QC_FOCUS: Guidance("The scan is out of focus.", "Rescan the slide."),
    ReasonCode.QC_TISSUE: Guidance("The slide has too little tissue.", _OTHER_BLOCK),
    ReasonCode.QC_TUMOUR: Guidance("The slide has too little tumour.", _OTHER_BLOCK),
    ReasonCode.QC_FEATURES: Guidance(
        "The tissue is unlike that on which the model was trained.", USUAL_TEST_ACTION
    ),
    ReasonCode.EXCLUDED_OTHER_STAIN: Guidance("The stain is not H&E."),
    ReasonCode.EXCLUDED_BY_USER: Guidance("The laboratory excluded the slide."),
}
_DEFAULT_GUIDANCE = Guidance("The slide could not be scored.", USUAL_TEST_ACTION)

_CAUSE_BY_CALL_CODE = {
    ReasonCode.DISCORDANT_SLIDES: "The slides' scores are on both sides of the threshold.",
    ReasonCode.ABOVE_THRESHOLD: "The score is at or above the threshold.",
    ReasonCode.NO_THRESHOLD: "The model has no threshold, so it rules nothing out.",
    ReasonCode.WITHIN_SCORE_ERROR: "The score is too close to the threshold.",
    ReasonCode.OTHER_SCANNER: "The threshold was not calibrated for this scanner model.",
    ReasonCode.INCOMPLETE_SCAN: "Too much of the tissue was not scanned.",
    ReasonCode.NO_TUMOUR_EVIDENCE: "Tumour has not been confirmed.",
    ReasonCode.NO_QC_EVIDENCE: "The quality of the scan was not checked.",
    ReasonCode.NO_SCORE: "The slides' scores cannot be combined.",
    ReasonCode.CASE_NOT_RULED_OUT: "The case as a whole is not ruled out.",
}
"""In order of priority."""


def get_slide_guidance(result: SlideResult) -> Guidance | None:
    """Return None for a scored slide. Of several failed QC checks, only the first has a code."""
    if result.status == "scored":
        return None
    code = next((code for code in result.reason_codes if code in _GUIDANCE_BY_SLIDE_CODE), None)
    guidance = _GUIDANCE_BY_SLIDE_CODE[code] if code else _DEFAULT_GUIDANCE
    if code is ReasonCode.INVALID_INPUT and not result.typed_provenance.input_path:
        # No decoder opened the file, so the fault is in its path, its name or its row in a table.
        return Guidance(f"{result.reason}.", "Correct this, and score the slide again.")
    if result.action and not result.is_excluded:  # It is more specific than the code.
        return Guidance(guidance.cause, f"{result.action[0].upper()}{result.action[1:]}.")
    return guidance


def find_call_cause(codes: Collection[ReasonCode]) -> str:
    """Return the main reason among `codes` why scored slides are not ruled out, or ""."""
    return next((cause for code, cause in _CAUSE_BY_CALL_CODE.items() if code in codes), "")
