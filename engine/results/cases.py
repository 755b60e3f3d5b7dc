"""A case's result from its slides' results. A slide of no known case is a case of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from stainline.engine.common.reason_codes import ReasonCode, sort_codes
from stainline.engine.inference.chowder import ChowderNetworks
from stainline.engine.inference.heads import merge_bags
from stainline.engine.inference.pooling import Bag
from stainline.engine.results.decision import (
    UNDETERMINED,
    Decision,
    SlideEvidence,
    SlideState,
    decide_call,
)
from stainline.engine.results.result import SlideResult, Status, compute_probabilities, join_text

_DECISION_TEXTS = {
    ReasonCode.RULED_OUT: "",
    ReasonCode.ABOVE_THRESHOLD: "",
    ReasonCode.NO_THRESHOLD: "",
    ReasonCode.NO_SCORE: "the scores cannot be pooled",
    ReasonCode.NO_QC_EVIDENCE: "there is no QC result",
    ReasonCode.NO_TUMOUR_EVIDENCE: "there is no evidence of tumour",
    ReasonCode.INCOMPLETE_SCAN: "too much of the tissue was not scanned",
    ReasonCode.WITHIN_SCORE_ERROR: "the score is within its numerical error of the threshold",
    ReasonCode.OTHER_SCANNER: "the threshold was not calibrated for this scanner model",
    ReasonCode.DISCORDANT_SLIDES: "the case's slides are discordant",
    ReasonCode.CASE_SLIDE_NOT_SCORED: "a slide of the case was not scored",
    ReasonCode.CASE_SLIDE_MISSING: "a slide of the case is missing",
    ReasonCode.CASE_PENDING: "the case may not be complete yet",
    ReasonCode.CASE_NOT_RULED_OUT: "the case as a whole is not ruled out",
}
"""The codes that a decision sets, each with its part of `reason`."""

_CASE_CODES = {
    ReasonCode.DISCORDANT_SLIDES,
    ReasonCode.CASE_SLIDE_NOT_SCORED,
    ReasonCode.CASE_SLIDE_MISSING,
    ReasonCode.CASE_PENDING,
}
"""The codes that each scored slide inherits from its case."""


@dataclass(frozen=True)
class CaseResult:
    status: Status
    """`scored` if every slide that is not excluded is present and scored."""
    reason: str
    reason_codes: tuple[ReasonCode, ...]
    probabilities: dict[str, float]
    """The pooled bag's probabilities, by `<target>_<class>`."""
    calls: dict[str, str]
    """By target. Empty if no slide has scores."""
    slides: list[SlideResult]
    """The results that were given, in order. Each scored one has the case's calls."""

    @property
    def pooled_slides(self) -> list[SlideResult]:
        return select_pooled(self.slides)


def decide_slide(result: SlideResult, *, pending: bool = False) -> SlideResult:
    """Return `result` with the calls of a case that has only this slide."""
    return decide_case([result], pending=pending).slides[0]


def decide_case(
    slides: Sequence[SlideResult],
    *,
    networks: Mapping[str, ChowderNetworks | None] | None = None,
    whole_bags: Mapping[str, Bag] | None = None,
    missing: Sequence[str] = (),
    pending: bool = False,
) -> CaseResult:
    """Decide each target's call from the slides' evidence; their current calls are ignored.

    `networks` are Chowder's, by target. `whole_bags` are the bags of the `whole-bag` heads on all
    the pooled slides' tiles; without one, a case of several slides has no score for that target.
    `missing` names listed slides that have no result.
    `pending` means that the case may get another result.
    """
    pooled = select_pooled(slides)
    rules = pooled[-1].rules if pooled else {}
    probabilities = _pool_probabilities(pooled, networks or {}, whole_bags or {})
    others = [SlideEvidence(SlideState.MISSING)] * len(missing)
    others += [SlideEvidence(SlideState.PENDING)] * pending
    decisions = {
        target: decide_call(
            rule,
            [*(collect_evidence(slide, target) for slide in slides), *others],
            probabilities.get(f"{target}_{rule.positive}"),
        )
        for target, rule in rules.items()
    }
    blocking = [slide for slide in slides if slide.status != "scored" and not slide.is_excluded]
    scored = [slide for slide in slides if slide.status == "scored"]
    status: Status = "not-assessable" if blocking or missing or not scored else "scored"
    if any(slide.status == "failed" for slide in blocking):
        status = "failed"
    codes = [code for slide in slides for code in _get_slide_codes(slide)]
    codes += [code for decision in decisions.values() for code in decision.reason_codes]
    reason_codes = sort_codes(codes + [ReasonCode.CASE_SLIDE_MISSING] * bool(missing))
    texts = [f"{slide.slide}: {slide.reason}" for slide in blocking]
    texts += [f"{name} is not among the inputs" for name in missing]
    if status == "scored":
        texts += [
            *(note for slide in scored for note in slide.notes),
            _describe_codes(reason_codes),
            *(
                f"{target} has a transformer or ONNX head, which was not run on the slides together"
                for target, rule in rules.items()
                if f"{target}_{rule.positive}" not in probabilities
                and pooled[-1].bags[target].pooling == "whole-bag"
            ),
        ]
    texts += [f"{slide.slide} is excluded" for slide in slides if slide.is_excluded]
    return CaseResult(
        status,
        join_text(*dict.fromkeys(texts)),
        reason_codes,
        probabilities,
        {target: decision.call for target, decision in decisions.items()},
        [_apply_decisions(slide, decisions) for slide in slides],
    )


def collect_evidence(result: SlideResult, target: str) -> SlideEvidence:
    if result.is_excluded:
        return SlideEvidence(SlideState.EXCLUDED)
    if result.status != "scored" or target not in result.rules:
        return SlideEvidence(SlideState.NOT_SCORED)
    score = result.probabilities.get(f"{target}_{result.rules[target].positive}")
    error = result.score_error
    if result.triage and score is not None:
        error = max(error, result.triage.intervals[target][1] - score)
    return SlideEvidence(
        SlideState.SCORED,
        score,
        error,
        result.unscanned_share,
        qc_passed=result.qc is not None and result.qc.failure is None,
        qc_waived=ReasonCode.QC_OFF in result.reason_codes,
        tumour_detected=result.tumour_detected,
        tumour_confirmed=result.tumour_confirmed,
        scanner_model=result.scanner_model,
    )


def select_pooled(slides: Sequence[SlideResult]) -> list[SlideResult]:
    """Slides that failed QC are pooled too, for research; their case gets no rule-out."""
    return [slide for slide in slides if slide.bags and not slide.is_excluded]


def _pool_probabilities(
    slides: Sequence[SlideResult],
    networks: Mapping[str, ChowderNetworks | None],
    whole_bags: Mapping[str, Bag],
) -> dict[str, float]:
    """Empty if the slides were scored with different bundles, whose bags do not merge."""
    if len({slide.typed_provenance.bundle_digest for slide in slides}) != 1:
        return {}
    if len(slides) == 1:
        return slides[0].probabilities
    rules = slides[-1].rules
    bags = {}
    for target in rules:
        pooling = slides[-1].bags[target].pooling
        if pooling == "whole-bag":
            if target in whole_bags:
                bags[target] = whole_bags[target]
        elif pooling != "extremes" or networks.get(target):
            bags[target] = merge_bags([s.bags[target] for s in slides], networks.get(target))
    return compute_probabilities(rules, bags)


def _apply_decisions(result: SlideResult, case_decisions: Mapping[str, Decision]) -> SlideResult:
    if result.status != "scored":
        return result
    calls, codes = {}, _get_slide_codes(result)
    for target, rule in result.rules.items():
        evidence = collect_evidence(result, target)
        slide_decision = decide_call(rule, [evidence], evidence.score)
        case = case_decisions.get(target, Decision(UNDETERMINED, ()))
        calls[target] = case.call
        if ReasonCode.RULED_OUT in slide_decision.reason_codes and case.call == UNDETERMINED:
            codes.append(ReasonCode.CASE_NOT_RULED_OUT)
        else:
            codes += slide_decision.reason_codes
        codes += _CASE_CODES.intersection(case.reason_codes)
    reason_codes = sort_codes(codes)
    reason = join_text(*result.notes, _describe_codes(reason_codes))
    return replace(result, calls=calls, reason_codes=reason_codes, reason=reason)


def _get_slide_codes(result: SlideResult) -> list[ReasonCode]:
    return [code for code in result.reason_codes if code not in _DECISION_TEXTS]


def _describe_codes(codes: Sequence[ReasonCode]) -> str:
    if _CASE_CODES.intersection(codes):
        codes = [code for code in codes if code is not ReasonCode.CASE_NOT_RULED_OUT]
    texts = [text for code in codes if (text := _DECISION_TEXTS.get(code))]
    return f"no rule-out, because {' and '.join(texts)}" if texts else ""
