"""A bundle's thresholds and calibrations, as the rules that the decision function takes."""

import msgspec

from stainline.engine.bundle.calibration import load_calibration_record
from stainline.engine.bundle.loader import Bundle
from stainline.engine.results.decision import Rule


def load_rules(bundle: Bundle) -> dict[str, Rule]:
    """Return each target's rule, by the target's name."""
    rules = {}
    for target in bundle.manifest.targets:
        rule = Rule(
            target.positive,
            target.threshold,
            "training",
            target.threshold_source,
            target.classes,
            target.rule_out,
        )
        if record := load_calibration_record(bundle, target):
            rule = msgspec.structs.replace(
                rule,
                origin="site",
                site=record.site,
                scanner=record.scanner,
                scanner_models=record.scanner_models,
                tumour_only=record.tumour_only,
            )
        rules[target.name] = rule
    return rules
