"""Each statistic against an independent calculation."""

import math
import tracemalloc
from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import average_precision_score, roc_auc_score

from stainline.analysis.stats.intervals import (
    bootstrap_areas,
    compute_mean_interval,
    compute_proportion_interval,
)
from stainline.analysis.stats.metrics import (
    compute_areas,
    compute_confusion_matrix,
    find_threshold_at_sensitivity,
)
from stainline.analysis.stats.significance import apply_holm_correction, run_anova, run_delong_test


def generate_cohort(n, seed=0):
    """The scores are rounded to create ties."""
    truth = np.arange(n) % 4 == 0
    return truth, (np.random.default_rng(seed).normal(size=n) + truth).round(1)


@given(st.lists(st.tuples(st.booleans(), st.integers(-4, 4)), min_size=2, max_size=30))
def test_areas_match_scikit_learn(patients):
    truth, scores = map(np.array, zip(*patients, strict=True))
    assume(0 < truth.sum() < len(truth))
    assert astuple(compute_areas(truth, scores)) == pytest.approx(
        [
            roc_auc_score(truth, scores),
            average_precision_score(truth, scores),
            average_precision_score(~truth, -scores),
        ]
    )


@given(st.integers(1, 300), st.sampled_from([80, 90, 95, 100]))
def test_the_threshold_is_the_highest_that_reaches_the_sensitivity(n, percent):
    scores = np.arange(float(n))
    threshold = find_threshold_at_sensitivity(scores[::-1], percent / 100)
    assert 100 * (scores >= threshold).sum() >= percent * n > 100 * (scores > threshold).sum()


def test_nan_is_never_a_negative():
    truth, scores = np.array([True, False]), np.array([0.9, math.nan])
    for function in (
        compute_areas,
        bootstrap_areas,
        lambda *both: compute_confusion_matrix(*both, 0.5),
    ):
        with pytest.raises(ValueError, match="finite"):
            function(truth, scores)


def test_bootstrap_matches_scipy():
    truth, scores = generate_cohort(120)

    def compute_reference_areas(positives, negatives):
        def compute_precision(in_class, others):
            hits, misses = ((of >= in_class[:, None]).sum(1) for of in (in_class, others))
            return (hits / (hits + misses)).mean()

        wins = np.sign(positives[:, None] - negatives).mean() / 2 + 0.5
        return (
            wins,
            compute_precision(positives, negatives),
            compute_precision(-negatives, -positives),
        )

    groups = scores[truth], scores[~truth]
    expected = stats.bootstrap(
        groups, compute_reference_areas, n_resamples=6000, method="percentile", random_state=1
    ).confidence_interval
    _, lows, highs = np.transpose(astuple(bootstrap_areas(truth, scores)))
    # A 90% interval would be 8% of the width away.
    assert (abs(np.array([lows, highs]) - expected) < 0.03 * (highs - lows)).all()


def test_bootstrap_depends_on_seed_but_not_row_order():
    truth, scores = generate_cohort(50)
    first = bootstrap_areas(truth, scores, draw_count=200)
    assert first == bootstrap_areas(truth[::-1], scores[::-1], draw_count=200)
    assert first != bootstrap_areas(truth, scores, draw_count=200, seed=1)


def test_bootstrap_memory_does_not_grow_with_draw_count():
    truth, scores = generate_cohort(25_000)
    tracemalloc.start()
    bootstrap_areas(truth, scores, draw_count=300)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 300 * 25_000


def test_intervals_of_a_mean_and_of_a_proportion():
    folds = [0.91, 0.95, 0.93, 0.97, 0.9]
    expected = stats.t.interval(0.95, 4, np.mean(folds), stats.sem(folds))
    assert astuple(compute_mean_interval(folds))[1:] == pytest.approx(expected)
    for successes, failures in ((236, 9), (0, 5), (5, 0)):
        expected = stats.binomtest(successes, successes + failures).proportion_ci()
        assert astuple(compute_proportion_interval(successes, failures))[1:] == pytest.approx(
            tuple(expected)
        )


def test_delong_against_the_jackknife():
    """Within each class, the jackknife's variance of an AUROC is DeLong's."""
    truth, first = generate_cohort(60)
    second = (first + generate_cohort(60, seed=1)[1]).round(0)

    def compute_difference(keep):
        t = truth[keep]
        u = [stats.mannwhitneyu(s[keep][t], s[keep][~t]).statistic for s in (first, second)]
        return (u[0] - u[1]) / t.sum() / (~t).sum()

    jackknife = np.array([compute_difference(np.arange(60) != i) for i in range(60)])
    error = math.sqrt(sum((c.sum() - 1) * jackknife[c].var() for c in (truth, ~truth)))
    difference, p = run_delong_test(truth, first, second)
    assert difference.value == pytest.approx(compute_difference(slice(None)))
    assert difference.margin == pytest.approx(1.959964 * error)
    assert p == pytest.approx(math.erfc(abs(difference.value) / error / math.sqrt(2)))
    assert run_delong_test(truth, first, 2 * first)[1] == 1


def test_anova_and_holm():
    first, second = [0.9, 0.92, 0.95], [0.85, 0.91, 0.86]
    assert run_anova([first, second])[1] == pytest.approx(stats.ttest_ind(first, second).pvalue)
    assert math.isnan(run_anova([first, []])[1])
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
