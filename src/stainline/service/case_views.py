"""A stored case as the pages show it. The calls are the stored ones: nothing is decided here."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec

from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.report.case_view import CaseView, SlideView, build_case_view, restore_case
from stainline.engine.report.guidance import Guidance
from stainline.engine.results.cases import CaseResult
from stainline.engine.results.decision import SlideState
from stainline.engine.results.result import escape_surrogates
from stainline.service.case_summary import CaseSummary
from stainline.service.slide_rows import SlideRow

_WAIT_ACTION = "Wait for the result."
_UNREACHABLE = Guidance("The file cannot be reached.", "Check the scanner's network share.")
_GUIDANCE_BY_STATE = {
    "arriving": Guidance("The file is being copied.", _WAIT_ACTION),
    "unreachable": _UNREACHABLE,
    "queued": Guidance("The slide is in the queue.", _WAIT_ACTION),
    "scoring": Guidance("The slide is being scored.", _WAIT_ACTION),
}
_RENAMED_CAUSE = "The file was renamed, and no longer has this accession number."


def describe_case(
    slides: Sequence[SlideRow],
    *,
    url: str = "",
    get_slide_url: Callable[[SlideRow], str] = lambda _: "",
) -> CaseView:
    """`slides` are all the slides of one case. Its batch is their directories' names."""
    views = [describe_slide(slide, get_slide_url(slide)) for slide in slides]
    batch = ", ".join(dict.fromkeys(slide.identity_path.parent.name for slide in slides))
    name = slides[0].accession or slides[0].label
    return build_case_view(name, _load_case(slides), views, url=url, batch=escape_surrogates(batch))


def describe_slide(slide: SlideRow, url: str = "") -> SlideView:
    if not (result := slide.current_result):
        state = SlideState.PENDING if slide.affects_case else SlideState.EXCLUDED
        return SlideView(slide.label, state, _GUIDANCE_BY_STATE[slide.state])
    view = replace(SlideView.from_result(result, url), name=slide.label)
    if ReasonCode.EXCLUDED_BY_USER in result.reason_codes:
        return replace(view, guidance=Guidance(f"The slide is {result.notes[0]}."))
    if view.guidance and not slide.signature:  # The service has lost track of its files.
        renamed = replace(view.guidance, cause=_RENAMED_CAUSE)
        is_renamed = ReasonCode.PATIENT_CONFLICT in result.reason_codes
        return replace(view, guidance=renamed if is_renamed else _UNREACHABLE)
    return view


def _load_case(slides: Sequence[SlideRow]) -> CaseResult:
    results = [slide.current_result for slide in slides if slide.current_result]
    if len({slide.case_summary for slide in slides}) > 1 or not slides[0].case_summary:
        return restore_case(results, pending=any(slide.is_pending for slide in slides))
    summary = msgspec.json.decode(slides[0].case_summary, type=CaseSummary)
    rules = {target: rule for result in results for target, rule in result.rules.items()}
    probabilities = {
        f"{target}_{rules[target].positive}": each.pooled_score
        for target, each in summary.calls.items()
        if each.pooled_score is not None
    }
    calls = {target: each.call for target, each in summary.calls.items()}
    return CaseResult(
        summary.status, summary.reason, summary.reason_codes, probabilities, calls, results
    )
