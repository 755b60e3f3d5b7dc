"""The message about a result. `ResultMessage` is also the webhook's JSON body."""

import secrets
from datetime import UTC, datetime
from typing import Self

import msgspec

from stainline.engine.common.reason_codes import EXCLUSION_CODES, ReasonCode
from stainline.engine.results.decision import UNDETERMINED
from stainline.engine.results.result import SlideResult, Status
from stainline.service.case_summary import CaseSummary

FORMAT = 1

_AUDIT_PROVENANCE_KEYS = ("stainline", "bundle", "backend", "device", "scanner", "content_xxh3")


class TargetCall(msgspec.Struct, frozen=True):
    call: str
    """The call of the slide's case."""
    score: float | None = None
    """The positive class's probability, for this slide."""
    threshold: float | None = None
    threshold_site: str = ""
    threshold_scanner: str = ""


class ResultMessage(msgspec.Struct, frozen=True, kw_only=True):
    """The fields after `provenance` have defaults, because older stored messages lack them."""

    format: int
    id: str
    result_id: int
    time: datetime
    slide: str
    accession: str | None = None
    correction: bool
    corrects: str | None
    """The id of the corrected message, unless it was never queued."""
    status: Status
    reason: str
    calls: dict[str, TargetCall]
    """By target. Empty unless `scored`: an unfit slide's low score would read as a negative."""
    provenance: dict[str, str]
    reason_codes: tuple[ReasonCode, ...] = ()
    scanner_model: str = ""
    case: CaseSummary | None = None

    @classmethod
    def from_result(cls, result_id: int, result: SlideResult, case: CaseSummary) -> Self:
        """Return a message that is no correction."""
        calls = {}
        for target, call in result.calls.items() if result.status == "scored" else ():
            rule = result.rules[target]
            score = result.probabilities[f"{target}_{rule.positive}"]
            calls[target] = TargetCall(call, score, rule.threshold, rule.site, rule.scanner)
        return cls(
            format=FORMAT,
            # 20 characters fill MSH-10. A counter would repeat on another server or database.
            id=secrets.token_hex(10),
            result_id=result_id,
            time=datetime.now(UTC),
            slide=result.slide,
            accession=case.accession,
            correction=False,
            corrects=None,
            status=result.status,
            reason=result.reason,
            calls=calls,
            provenance={k: v for k, v in result.provenance.items() if k in _AUDIT_PROVENANCE_KEYS},
            reason_codes=result.reason_codes,
            scanner_model=result.scanner_model,
            case=case,
        )

    @property
    def excluded(self) -> bool:
        return not EXCLUSION_CODES.isdisjoint(self.reason_codes)

    @property
    def rule_outs(self) -> set[str]:
        """The targets for which any part of the message shows a rule-out."""
        calls = [(target, each.call) for target, each in self.calls.items()]
        if self.case:
            calls += [(target, each.call) for target, each in self.case.calls.items()]
        return {target for target, call in calls if call != UNDETERMINED}
