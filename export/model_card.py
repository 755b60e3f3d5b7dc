"""The model card: a human-readable summary of a bundle's manifest."""

from collections.abc import Iterator

from stainline.analysis.datasets.training_patients import BUNDLE_FILE_NAME
from stainline.engine.bundle.manifest import MAX_FEATURE_ERROR, MAX_PROBABILITY_ERROR, Manifest
from stainline.engine.inputs.label_polarity import detect_label_inversion

MODEL_CARD_FILE = "MODEL_CARD.md"


def render_model_card(manifest: Manifest) -> str:
    lines = [
        "# Stainline bundle",
        "",
        "For research use only. This is not a medical device, and has not been validated as one.",
        "",
        *(f"- {line}" for line in summarise_manifest(manifest)),
        *(f"- {key}: {value}" for key, value in manifest.provenance.items()),
    ]
    return "\n".join(lines) + "\n"


def summarise_manifest(manifest: Manifest) -> Iterator[str]:
    yield f"Features: {manifest.space}"
    for index, target in enumerate(manifest.targets):
        if target.threshold is None:
            inversion = detect_label_inversion(target.biomarker, target.classes, target.positive)
            source = target.threshold_source
            reason = inversion or ("it has no threshold" if source == "none" else source)
            rule = f"never rules out, since {reason}"
        else:
            rule = (
                f"{target.rule_out} where {target.positive} is below {target.threshold:.4g}, "
                f"from {target.threshold_source}"
            )
        model = "attMIL" if target.model == "attmil" else target.model
        yield f"{target.name}: {target.folds} {model} heads; {rule}"
        if BUNDLE_FILE_NAME.format(index) not in manifest.files:
            yield f"{target.name} has no record of its training patients"
        for item in target.clinical:
            yield f"{target.name} takes {item.name}: {item.accepted_values}"
    for kind, qc_model in manifest.qc.items():
        yield f"QC, {kind}: {qc_model.held_out}"
    if manifest.encoder:
        yield (
            f"Gate: mean feature within {MAX_FEATURE_ERROR:.0%} and probability within "
            f"{MAX_PROBABILITY_ERROR} of PyTorch float32, on {manifest.encoder.gate_inputs}"
        )
        gpu_graph = "int8 for TensorRT", manifest.encoder.gpu_int8
        for name, graph in (*manifest.encoder.precisions.items(), gpu_graph):
            if graph and (parity := graph.parity):
                outcome = "passed" if parity.passed else "FAILED"
                yield f"{name}: {outcome}; {parity} ({parity.measured_on})"
            elif graph:
                yield f"{name}: not measured, as the exporting processor cannot run it"
