"""The decision function, on evidence alone."""

import math
from dataclasses import fields, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.results.decision import (
    UNDETERMINED,
    Rule,
    SlideEvidence,
    SlideState,
    decide_call,
)

RULE = Rule("MSIH", 0.2, "training", "", ("MSIH", "nonMSIH"), "MSS-AI")
SITE_RULE = Rule("MSIH", 0.2, "site", "", ("MSIH", "nonMSIH"), "MSS-AI", scanner_models=("GT450",))
NO_EVIDENCE = SlideEvidence(SlideState.SCORED)
NEGATIVE = SlideEvidence(
    SlideState.SCORED, 0.1, qc_passed=True, tumour_detected=True, scanner_model="GT450"
)
EVIDENCE_FIELDS = [
    f.name
    for f in fields(SlideEvidence)
    if f.name not in ("state", "score_error", "unscanned_share")
]

scores = st.sampled_from([0.0, 0.05, 0.1, 0.19, 0.2, 0.5, 1.0, math.nan, None])
rules = st.sampled_from([RULE, SITE_RULE, Rule("MSIH", None, "training", "", rule_out="MSS-AI")])


@st.composite
def generate_slide(draw):
    """A negative slide with at most two changes, so that most cases are near a rule-out."""
    changes = {
        "state": st.sampled_from(SlideState),
        "score": scores,
        "score_error": st.sampled_from([0.01, 0.15, math.nan]),
        "qc_passed": st.just(False),
        "qc_waived": st.just(True),
        "tumour_detected": st.just(False),
        "tumour_confirmed": st.just(True),
        "scanner_model": st.sampled_from(["AT2", "", None]),
    }
    names = draw(st.sets(st.sampled_from(sorted(changes)), max_size=2))
    return replace(NEGATIVE, **{name: draw(changes[name]) for name in sorted(names)})


cases = st.lists(generate_slide(), min_size=1, max_size=3)
pooled_scores = st.just(0.1) | scores
many_examples = settings(max_examples=500)


def is_ruled_out(rule, case, pooled_score):
    return decide_call(rule, case, pooled_score).call != UNDETERMINED


@many_examples
@given(rules, cases, pooled_scores)
def test_removing_evidence_never_creates_a_rule_out(rule, case, pooled_score):
    assert not is_ruled_out(rule, case, None)
    if is_ruled_out(rule, case, pooled_score):
        return
    for index, slide in enumerate(case):
        reduced = [replace(slide, **{name: getattr(NO_EVIDENCE, name)}) for name in EVIDENCE_FIELDS]
        reduced += [SlideEvidence(SlideState.MISSING), NO_EVIDENCE]
        for replacement in reduced:
            changed_case = [*case[:index], replacement, *case[index + 1 :]]
            assert not is_ruled_out(rule, changed_case, pooled_score)


@many_examples
@given(rules, cases, pooled_scores, pooled_scores)
def test_adding_a_failed_or_pending_slide_prevents_a_rule_out(rule, case, score, pooled_score):
    for state in (SlideState.NOT_SCORED, SlideState.PENDING, SlideState.MISSING):
        assert not is_ruled_out(
            rule, [*case, replace(NEGATIVE, state=state, score=score)], pooled_score
        )


@many_examples
@given(rules, cases, st.floats(0, 1), st.floats(0, 0.1), st.floats(0, 1))
def test_adding_a_higher_scoring_tumour_slide_never_creates_a_rule_out(
    rule, case, pooled_score, increase, weight
):
    known = [s.score for s in case if s.state is SlideState.SCORED and s.score is not None]
    if known and not is_ruled_out(rule, case, pooled_score):
        score = max(pooled_score, *known) + increase
        new_pooled_score = pooled_score + weight * (score - pooled_score)
        assert not is_ruled_out(rule, [*case, replace(NEGATIVE, score=score)], new_pooled_score)


@many_examples
@given(rules, cases, pooled_scores, generate_slide())
def test_an_excluded_slide_changes_nothing(rule, case, pooled_score, slide):
    excluded = replace(slide, state=SlideState.EXCLUDED)
    expected = decide_call(rule, case, pooled_score)
    assert decide_call(rule, [excluded, *reversed(case)], pooled_score) == expected


@pytest.mark.parametrize("rule", [RULE, SITE_RULE])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"qc_passed": False, "qc_waived": True},
        {"tumour_detected": False, "tumour_confirmed": True},
    ],
)
def test_complete_evidence_rules_out(rule, changes):
    decision = decide_call(rule, [replace(NEGATIVE, **changes), NEGATIVE], 0.1)
    assert (decision.call, decision.reason_codes) == ("MSS-AI", (ReasonCode.RULED_OUT,))


@pytest.mark.parametrize(
    ("changes", "expected_code"),
    [
        ({"score": 0.2}, ReasonCode.ABOVE_THRESHOLD),
        ({"score": math.nan}, ReasonCode.NO_SCORE),
        ({"score": -math.inf}, ReasonCode.NO_SCORE),
        ({"score_error": 0.1}, ReasonCode.WITHIN_SCORE_ERROR),
        ({"score_error": math.nan}, ReasonCode.WITHIN_SCORE_ERROR),
        ({"unscanned_share": 0.06}, ReasonCode.INCOMPLETE_SCAN),
        ({"qc_passed": False}, ReasonCode.NO_QC_EVIDENCE),
        ({"tumour_detected": False}, ReasonCode.NO_TUMOUR_EVIDENCE),
        ({"scanner_model": "AT2"}, ReasonCode.OTHER_SCANNER),
        ({"scanner_model": ""}, ReasonCode.OTHER_SCANNER),
        ({"state": SlideState.EXCLUDED}, ReasonCode.NO_SCORE),
    ],
)
def test_each_gap_in_the_evidence_has_its_code(changes, expected_code):
    decision = decide_call(SITE_RULE, [replace(NEGATIVE, **changes)], 0.05)
    assert (decision.call, decision.reason_codes) == (UNDETERMINED, (expected_code,))


def test_the_pooled_bag_and_each_slide_must_be_below_the_threshold():
    rule = Rule("MSIH", 0.5, "training", "", rule_out="MSS-AI")
    discordant = [replace(NEGATIVE, score=0.990), replace(NEGATIVE, score=0.002)]
    decision = decide_call(rule, discordant, 0.408)
    assert decision.call == UNDETERMINED
    assert decision.reason_codes == (ReasonCode.ABOVE_THRESHOLD, ReasonCode.DISCORDANT_SLIDES)
    assert decide_call(rule, [NEGATIVE, NEGATIVE], 0.6).call == UNDETERMINED
