"""The terminal output of `calibrate`, by paragraph."""

from collections.abc import Iterator

from stainline.analysis.calibration.groups import format_scanner_models
from stainline.analysis.calibration.site_calibration import CalibrationResult
from stainline.analysis.output import text
from stainline.analysis.output.text import format_table, format_value
from stainline.engine.bundle.calibration import format_floor_percent


def format_calibration(result: CalibrationResult) -> Iterator[str]:
    previous = "none" if result.earlier_threshold is None else f"{result.earlier_threshold:.4g}"
    yield (
        f"Wrote {result.bundle}. The threshold of {result.target} is {result.threshold:.4g} "
        f"(it was {previous}), from\n{result.threshold_source}\n"
        f"It applies only to these scanner models: {format_scanner_models(result.scanner_models)}"
    )
    interval = result.true_sensitivity
    yield text.wrap_text(
        f"It is score number {result.k}, in ascending order, of {result.n} positive {result.unit}. "
        f"The confidence that sensitivity is at least {result.sensitivity * 100:g}% is "
        f"{format_floor_percent(result.confidence)}. The true sensitivity has a median of "
        f"{interval.value:.1%}, and a 95% range of {interval.low:.1%} to {interval.high:.1%}."
    )
    if result.negatives:
        specificity = format_value(result.specificity, "%")
        yield f"Specificity on the {result.negatives} negatives, %: {specificity}"
    if summary := result.redraw:
        metrics = {"Threshold": summary.threshold, "Sensitivity": summary.sensitivity}
        if result.negatives:
            metrics |= {"Specificity": summary.specificity, "AUROC": summary.auroc}
        heading = f"{summary.draws} redraws of n = {summary.n}, k = {summary.k}"
        yield format_table({heading: "", "Mean (central 95%)": ""}, metrics.items())
    yield from text.format_remarks(result.left_out, result.notes)
