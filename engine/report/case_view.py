"""What the pages show of a case. It is derived from a `CaseResult`, and makes no call itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum
from typing import Self

from stainline.engine.common.reason_codes import ReasonCode, sort_codes
from stainline.engine.report import guidance
from stainline.engine.report.guidance import Guidance
from stainline.engine.results.cases import CaseResult, decide_case
from stainline.engine.results.decision import UNDETERMINED, Rule, SlideState
from stainline.engine.results.result import SlideResult

_BLOCKING_STATES = (SlideState.NOT_SCORED, SlideState.MISSING, SlideState.PENDING)


class CaseGroup(StrEnum):
    """In the order of display. The values are used in URLs and as CSS classes."""

    TEST_NEEDED = "test-needed"
    NO_TEST_NEEDED = "no-test-needed"
    NO_RESULT = "no-result"

    @property
    def label(self) -> str:
        return "No result yet" if self is self.NO_RESULT else self.replace("-", " ").capitalize()


@dataclass(frozen=True)
class SlideView:
    name: str
    state: SlideState
    guidance: Guidance | None = None
    """None if it was scored."""
    url: str = ""
    """Empty if it has no page."""
    result: SlideResult | None = None

    @classmethod
    def from_result(cls, result: SlideResult, url: str = "") -> Self:
        state = SlideState.SCORED if result.status == "scored" else SlideState.NOT_SCORED
        state = SlideState.EXCLUDED if result.is_excluded else state
        return cls(result.slide, state, guidance.get_slide_guidance(result), url, result)

    @classmethod
    def from_missing(cls, name: str) -> Self:
        return cls(name, SlideState.MISSING, guidance.MISSING_SLIDE)

    @classmethod
    def from_pending(cls, name: str, url: str = "") -> Self:
        return cls(name, SlideState.PENDING, guidance.PENDING_SLIDE, url)

    def get_score(self, target: str) -> float | None:
        """Return None unless it was scored, because other scores could be mistaken for a call."""
        if self.state is SlideState.SCORED and self.result and target in self.result.rules:
            return self.result.probabilities.get(f"{target}_{self.result.rules[target].positive}")
        return None


@dataclass(frozen=True)
class TargetView:
    name: str
    call: str
    """Empty in the group `NO_RESULT`."""
    rule: Rule | None
    """None for a result that stores no rules, if its bundle was not found."""
    pooled_score: float | None


@dataclass(frozen=True)
class CaseView:
    name: str
    url: str
    group: CaseGroup
    guidance: Guidance
    blocking_slide: SlideView | None
    """The slide that `guidance` refers to, if any."""
    targets: tuple[TargetView, ...]
    slides: tuple[SlideView, ...]
    reason_codes: tuple[ReasonCode, ...]
    scored_at: datetime | None
    """The latest among the slides."""
    batch: str
    bundle_digests: tuple[str, ...]
    is_unreliable: bool

    @property
    def is_discordant(self) -> bool:
        return ReasonCode.DISCORDANT_SLIDES in self.reason_codes


def restore_case(
    slides: Sequence[SlideResult], *, missing: Sequence[str] = (), pending: bool = False
) -> CaseResult:
    """Return the decision that stored `slides` hold, or no rule-out if the case is incomplete.

    A complete case keeps its stored calls, because deciding again needs evidence that format 1
    lacks, and Chowder's networks. Slides whose stored calls differ give `UNDETERMINED`.
    """
    case = decide_case(slides, missing=missing, pending=pending)
    if case.status != "scored" or pending:
        return case
    scored = [slide for slide in slides if slide.status == "scored"]
    calls = {
        target: call if all(slide.calls.get(target) == call for slide in scored) else UNDETERMINED
        for target, call in scored[-1].calls.items()
    }
    codes = sort_codes({code for slide in slides for code in slide.reason_codes})
    return replace(case, calls=calls, reason_codes=codes, slides=list(slides))


def classify_case(case: CaseResult) -> CaseGroup:
    """A case needs no test only if every target is ruled out.

    A pending case has no result, unless other evidence already prevents its rule-out.
    """
    codes = case.reason_codes
    is_waiting = ReasonCode.CASE_PENDING in codes and not guidance.find_call_cause(codes)
    if case.status != "scored" or not case.calls or is_waiting:
        return CaseGroup.NO_RESULT
    if UNDETERMINED in case.calls.values() or _is_unreliable_case(case):
        return CaseGroup.TEST_NEEDED
    return CaseGroup.NO_TEST_NEEDED


def build_case_view(
    name: str,
    case: CaseResult,
    slides: Sequence[SlideView],
    *,
    url: str = "",
    batch: str = "",
    fault: Guidance | None = None,
) -> CaseView:
    """`slides` are all of the case's slides, including the missing and pending ones.

    `fault` says why `case` cannot be trusted, and puts the case in the group `NO_RESULT`.
    """
    group = classify_case(case)
    is_incomplete = any(slide.state in _BLOCKING_STATES for slide in slides)
    if fault or (is_incomplete and group is CaseGroup.NO_TEST_NEEDED):
        group = CaseGroup.NO_RESULT
    has_result, blocking_slide = group is not CaseGroup.NO_RESULT, None
    rules = {target: rule for slide in case.slides for target, rule in slide.rules.items()}
    targets = []
    for target in case.calls:
        rule, call = rules.get(target), case.calls[target] if has_result else ""
        score = case.probabilities.get(f"{target}_{rule.positive}") if rule and call else None
        targets.append(TargetView(target, call, rule, score))
    if has_result:
        case_guidance = _describe_call(case)
    elif fault:
        case_guidance = fault
    else:
        blocking_slide, case_guidance = _describe_absent_result(slides)
    provenances = [slide.typed_provenance for slide in case.slides]
    return CaseView(
        name,
        url,
        group,
        case_guidance,
        blocking_slide,
        tuple(targets),
        tuple(slides),
        case.reason_codes,
        max((item.scored_at for item in provenances if item.scored_at), default=None),
        batch,
        tuple(dict.fromkeys(item.bundle_digest for item in provenances if item.bundle_digest)),
        has_result and _is_unreliable_case(case),
    )


def is_unreliable(result: SlideResult) -> bool:
    """Whether `result` has a rule-out without tumour evidence, which format 1 allowed."""
    return bool({*result.calls.values()} - {UNDETERMINED}) and lacks_tumour_evidence(result)


def lacks_tumour_evidence(result: SlideResult) -> bool:
    return result.status == "scored" and not (result.tumour_detected or result.tumour_confirmed)


def _is_unreliable_case(case: CaseResult) -> bool:
    has_rule_out = bool({*case.calls.values()} - {UNDETERMINED})
    return has_rule_out and any(map(lacks_tumour_evidence, case.slides))


def _describe_call(case: CaseResult) -> Guidance:
    if _is_unreliable_case(case):
        return guidance.UNRELIABLE_RULE_OUT
    if not (tested := [target for target, call in case.calls.items() if call == UNDETERMINED]):
        return Guidance("Every score is below the threshold.")
    cause = guidance.find_call_cause(case.reason_codes) or "The case is not ruled out."
    if len(tested) < len(case.calls):
        return Guidance(cause, f"Do the usual test for {', '.join(tested)}.")
    return Guidance(cause, guidance.USUAL_TEST_ACTION)


def _describe_absent_result(slides: Sequence[SlideView]) -> tuple[SlideView | None, Guidance]:
    """Return the first slide that needs an action, or else the first pending one."""
    for state in _BLOCKING_STATES:
        for slide in slides:
            if slide.state is state and slide.guidance:
                return slide, slide.guidance
    if all(slide.state is SlideState.EXCLUDED for slide in slides):
        return None, guidance.ALL_SLIDES_EXCLUDED
    return None, guidance.PENDING_CASE
