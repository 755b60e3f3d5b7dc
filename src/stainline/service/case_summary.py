"""A case's decision, as the API, the worklist and the messages show it."""

from collections.abc import Sequence
from dataclasses import dataclass

from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.results.cases import CaseResult, collect_evidence
from stainline.engine.results.result import Status


@dataclass(frozen=True)
class CaseCall:
    call: str
    highest_score: float | None = None
    """The maximum over the slides. Both scores are None if the case is unscored or provisional."""
    pooled_score: float | None = None


@dataclass(frozen=True)
class CaseSlide:
    id: int
    slide: str
    status: str
    """A result's status, `excluded` or `pending`."""


@dataclass(frozen=True)
class CaseSummary:
    accession: str | None
    """None for a slide of no known case, which is a case of its own."""
    status: Status
    provisional: bool
    """Its calls are `Undetermined` only because the case may not be complete."""
    reason: str
    reason_codes: tuple[ReasonCode, ...]
    calls: dict[str, CaseCall]
    slides: tuple[CaseSlide, ...]


def summarise_case(
    accession: str | None, case: CaseResult, slides: Sequence[CaseSlide], *, provisional: bool
) -> CaseSummary:
    calls = {target: CaseCall(call) for target, call in case.calls.items()}
    if case.status == "scored" and not provisional:
        for target, rule in case.pooled_slides[-1].rules.items():
            evidence = [collect_evidence(slide, target) for slide in case.pooled_slides]
            scores = [item.score for item in evidence if item.score is not None]
            calls[target] = CaseCall(
                case.calls[target],
                max(scores) if len(scores) == len(evidence) else None,
                case.probabilities.get(f"{target}_{rule.positive}"),
            )
    return CaseSummary(
        accession, case.status, provisional, case.reason, case.reason_codes, calls, tuple(slides)
    )
