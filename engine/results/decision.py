"""The decision function: from typed evidence about a case to its screening call.

Every interface gets its calls from `decide_call`, through `cases.decide_case`. The function is
pure, and each comparison in it is false for NaN, so absent or invalid evidence cannot rule out.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

import msgspec

from stainline.engine.common.reason_codes import ReasonCode, sort_codes

UNDETERMINED = "Undetermined"
"""The call that means: do the usual test."""
MAX_UNSCANNED_SHARE = 0.05


class Rule(msgspec.Struct, frozen=True, omit_defaults=True):
    """One target's threshold, and the conditions under which it applies."""

    positive: str
    threshold: float | None
    origin: Literal["training", "site"]
    source: str
    """Prose for display."""
    classes: tuple[str, ...] = ()
    rule_out: str = UNDETERMINED
    """The call below the threshold."""
    site: str = ""
    scanner: str = ""
    """`site` and `scanner` are the names that were given to `calibrate`."""
    scanner_models: tuple[str, ...] = ()
    """The scanner models of a site's calibration slides. Its threshold applies to no other."""
    tumour_only: bool = False
    """Whether a site's threshold was calibrated on `--tumour-only` scores."""


class SlideState(Enum):
    SCORED = auto()
    NOT_SCORED = auto()
    """Failed, or not assessable."""
    MISSING = auto()
    """Listed for the case, but not among the inputs."""
    PENDING = auto()
    """Arriving, queued or being scored, or one that may still arrive."""
    EXCLUDED = auto()


@dataclass(frozen=True)
class SlideEvidence:
    """The evidence about one slide, for one target. Each default is the absence of evidence."""

    state: SlideState
    score: float | None = None
    """The probability of the rule's positive class."""
    score_error: float = 0.0
    """How far above `score` the float32 score of all tiles may be."""
    unscanned_share: float = 0.0
    """The fraction of the tissue that is missing from the file."""
    qc_passed: bool = False
    qc_waived: bool = False
    """The user turned QC off."""
    tumour_detected: bool = False
    """The bundle's classifier found tumour."""
    tumour_confirmed: bool = False
    """The user stated that the slide has tumour."""
    scanner_model: str | None = None
    """Empty for an input that has no scanner metadata, such as tile images."""


@dataclass(frozen=True)
class Decision:
    call: str
    reason_codes: tuple[ReasonCode, ...]


_STATE_CODES = {
    SlideState.NOT_SCORED: ReasonCode.CASE_SLIDE_NOT_SCORED,
    SlideState.MISSING: ReasonCode.CASE_SLIDE_MISSING,
    SlideState.PENDING: ReasonCode.CASE_PENDING,
}


def decide_call(
    rule: Rule, slides: Sequence[SlideEvidence], pooled_score: float | None
) -> Decision:
    """Return `rule.rule_out` only if the pooled bag and every slide that is not excluded allow it.

    `pooled_score` is the score of the scored slides' tiles as one bag. For any other call, the
    reason codes list everything that prevents the rule-out.
    """
    scored = [slide for slide in slides if slide.state is SlideState.SCORED]
    codes = {_STATE_CODES[slide.state] for slide in slides if slide.state in _STATE_CODES}
    for slide in scored:
        codes.update(_check_slide(rule, slide))
        codes.update(_check_score(rule, pooled_score, slide.score_error))
    if not scored:
        codes.add(ReasonCode.NO_SCORE)
    if rule.threshold is not None:
        scores = [slide.score for slide in scored if slide.score is not None]
        if len({score < rule.threshold for score in scores}) > 1:
            codes.add(ReasonCode.DISCORDANT_SLIDES)
    if codes:
        return Decision(UNDETERMINED, sort_codes(codes))
    return Decision(rule.rule_out, (ReasonCode.RULED_OUT,))


def _check_slide(rule: Rule, slide: SlideEvidence) -> Iterator[ReasonCode]:
    yield from _check_score(rule, slide.score, slide.score_error)
    if not (slide.qc_passed or slide.qc_waived):
        yield ReasonCode.NO_QC_EVIDENCE
    if not (slide.tumour_detected or slide.tumour_confirmed):
        yield ReasonCode.NO_TUMOUR_EVIDENCE
    if not slide.unscanned_share <= MAX_UNSCANNED_SHARE:
        yield ReasonCode.INCOMPLETE_SCAN
    if rule.origin == "site" and slide.scanner_model not in rule.scanner_models:
        yield ReasonCode.OTHER_SCANNER


def _check_score(rule: Rule, score: float | None, error: float) -> Iterator[ReasonCode]:
    if rule.threshold is None:
        yield ReasonCode.NO_THRESHOLD
    elif score is None or not 0 <= score <= 1:
        yield ReasonCode.NO_SCORE
    elif not score < rule.threshold:
        yield ReasonCode.ABOVE_THRESHOLD
    elif not score + abs(error) < rule.threshold:
        yield ReasonCode.WITHIN_SCORE_ERROR
