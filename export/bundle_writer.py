"""Writing a bundle from PyTorch or ONNX models. ONNX models are written without torch."""

import logging
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from numpy.typing import NDArray

from stainline import __version__
from stainline.analysis.datasets.training_patients import BUNDLE_FILE_NAME
from stainline.engine.bundle.feature_space import FeatureSpace
from stainline.engine.bundle.loader import KNOWN_ANSWERS_FILE, MANIFEST_FILE
from stainline.engine.bundle.manifest import (
    MANIFEST_FORMAT,
    EncoderEntry,
    GraphEntry,
    Manifest,
    QcModel,
)
from stainline.engine.common.choices import Precision
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import compute_sha256, write_directory_atomically, write_json
from stainline.engine.preprocessing.preprocessor import TilePreprocessor
from stainline.engine.scoring.in_process import InProcessScorer
from stainline.export import large_graphs
from stainline.export.head_writer import write_heads
from stainline.export.model_card import MODEL_CARD_FILE, render_model_card
from stainline.export.onnx_encoder import OnnxEncoder
from stainline.export.parity_gate import ParityGate
from stainline.export.precision_search import search_int8_graph
from stainline.export.quantisation import half_precision
from stainline.export.quantisation.int8 import convert_to_int8
from stainline.export.samples import generate_tile_samples, read_tile_samples
from stainline.export.synthetic import generate_tissue
from stainline.models.encoders.definitions import ENCODER_FILE
from stainline.models.heads.task import HeadEnsemble

if TYPE_CHECKING:
    from stainline.models.encoders.pretrained import TileEncoder
    from stainline.models.qc.networks import TrainedQcModel

log = logging.getLogger(__name__)

_BUNDLE_FILE_PATTERNS = (
    "encoder-*.onnx",
    "encoder-*.data",
    "heads-*.onnx",
    "heads-*.safetensors",
    "heads-*.npz",
    "qc-*.onnx",
    BUNDLE_FILE_NAME.format("*"),
    ENCODER_FILE,
    KNOWN_ANSWERS_FILE,
    MODEL_CARD_FILE,
)
_MAX_CALIBRATION_TILES = 128

type KnownAnswers = dict[str, NDArray[Any]]


def write_bundle(
    output_directory: Path,
    space: FeatureSpace,
    encoder: "TileEncoder | OnnxEncoder | None",
    ensembles: Sequence[HeadEnsemble],
    *,
    calibration: Sequence[Path] = (),
    mpp: float | None = None,
    qc: Sequence["TrainedQcModel"] = (),
) -> Manifest:
    """Write the bundle atomically.

    It is moved to `output_directory` only after the engine has loaded it and reproduced its known
    answers.
    """
    provenance = {"stainline": __version__}
    if torch := sys.modules.get("torch"):
        provenance["torch"] = str(torch.__version__)
    with write_directory_atomically(
        output_directory, marker=MANIFEST_FILE, patterns=_BUNDLE_FILE_PATTERNS
    ) as directory:
        known_answers: KnownAnswers = {}
        entry = None
        targets = write_heads(directory, ensembles, space, known_answers)
        qc_entries = _write_qc_models(directory, qc, space, known_answers) if qc else {}
        if encoder:
            entry = _write_encoder(
                directory, encoder, space, ensembles, known_answers, calibration, mpp
            )
            provenance["encoder_licence"] = encoder.licence
        np.savez(directory / KNOWN_ANSWERS_FILE, allow_pickle=False, **known_answers)
        files = {file.name: compute_sha256(file) for file in sorted(directory.iterdir())}
        manifest = Manifest(MANIFEST_FORMAT, space, entry, targets, files, provenance, qc_entries)
        write_json(directory / MANIFEST_FILE, manifest)
        (directory / MODEL_CARD_FILE).write_text(render_model_card(manifest), encoding="utf-8")
        InProcessScorer(directory, device="cpu").close()
    return manifest


def _write_encoder(
    directory: Path,
    encoder: "TileEncoder | OnnxEncoder",
    space: FeatureSpace,
    ensembles: Sequence[HeadEnsemble],
    known_answers: KnownAnswers,
    calibration: Sequence[Path],
    mpp: float | None,
) -> EncoderEntry:
    assert space.recipe
    preprocessor = TilePreprocessor(space.recipe, encoder.input_px)
    generated = generate_tile_samples(preprocessor)
    samples = read_tile_samples(calibration, preprocessor, mpp=mpp) if calibration else generated
    tiles = np.concatenate(samples)
    origin = "real" if calibration else "generated"
    gate_inputs = f"{len(tiles)} tiles of {len(samples)} {origin} inputs"
    log.info("Exporting %s, and measuring its parity on %s", encoder.name, gate_inputs)
    # The known answers are always generated tiles, so that a bundle holds no patient's pixels.
    gate = ParityGate(encoder, ensembles, samples, np.stack([generated[0][0], generated[-1][0]]))
    known_answers.update(tiles=gate.known_tiles, features=gate.known_features)

    def write_graph(name: str, precision: Precision, model: onnx.ModelProto) -> GraphEntry:
        file = directory / f"encoder-{name}.onnx"
        log.info("Writing and measuring %s", file.name)
        if is_large:
            large_graphs.save_large_graph(model, file, as_float16=precision == "fp16")
        else:
            onnx.save(model, file)
        parity = gate.measure_parity(file, precision, simulate_int8=name == "int8-gpu")
        return GraphEntry(file.name, parity)

    if isinstance(encoder, OnnxEncoder):
        fp32_graph = encoder.graph
    else:
        from stainline.export.graphs import export_encoder_graph

        fp32_graph = export_encoder_graph(encoder)
    is_large = large_graphs.is_large_graph(fp32_graph)
    entries: dict[Precision, GraphEntry] = {"fp32": write_graph("fp32", "fp32", fp32_graph)}
    if not ((parity := entries["fp32"].parity) and parity.passed):
        raise StainlineError(
            f"the float32 graph of {encoder.name} fails the parity gate ({parity}); "
            "choose another encoder"
        )
    # The bf16 and int8 conversions use torch, and hold several copies of the graph in memory.
    can_quantise, gpu_int8 = not is_large and find_spec("torch"), None
    # Calibrate on at most half of the tiles, so that the gate also measures held-out tiles.
    calibration_tiles = tiles[:: max(2, -(-len(tiles) // _MAX_CALIBRATION_TILES))]
    if can_quantise:
        with _skip_on_error(encoder, "bf16"):
            bf16_graph = half_precision.convert_to_bfloat16(fp32_graph, calibration_tiles)
            entries["bf16"] = write_graph("bf16", "bf16", bf16_graph)
    else:
        reason = "the graph exceeds 2 GB" if is_large else "torch is not installed"
        log.info("Omitting bf16 and int8, because %s", reason)
    with _skip_on_error(encoder, "fp16"):
        fp16_graph = fp32_graph if is_large else half_precision.convert_to_float16(fp32_graph)
        entries["fp16"] = write_graph("fp16", "fp16", fp16_graph)
    if calibration and can_quantise:
        with _skip_on_error(encoder, "int8"):
            cpu_graph, gpu_graph = convert_to_int8(fp32_graph, calibration_tiles)
            entries["int8"] = write_graph("int8", "int8", cpu_graph)
            gpu_int8 = write_graph("int8-gpu", "int8", gpu_graph)
            entries["int8"] = search_int8_graph(
                fp32_graph, calibration_tiles, gate, directory, entries
            )
    weights = shutil.copyfile(encoder.file, directory / ENCODER_FILE).name if encoder.file else None
    return EncoderEntry(encoder.input_px, entries, gate_inputs, gpu_int8, weights)


@contextmanager
def _skip_on_error(encoder: object, precision: Precision) -> Iterator[None]:
    """A user's ONNX graph can have operators that the conversion to `precision` cannot handle."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) or not isinstance(encoder, OnnxEncoder):
            raise
        log.warning("Cannot convert %s to %s: %s", encoder.name, precision, str(error)[-300:])


def _write_qc_models(
    directory: Path,
    models: Sequence["TrainedQcModel"],
    space: FeatureSpace,
    known_answers: KnownAnswers,
) -> dict[str, QcModel]:
    import torch

    from stainline.export import graphs

    entries: dict[str, QcModel] = {}
    for model in models:
        record, kind, axis_count = model.record, model.record.kind, 1
        if kind in entries:
            raise StainlineError(f"--qc gives two {kind} models; pass only one")
        if model.pixels:
            if space.recipe and space.recipe.tile_um < model.pixels.tile_um:
                raise StainlineError(
                    f"the tumour classifier needs tiles of at least {model.pixels.tile_um:g} um; "
                    f"--tile-um is {space.recipe.tile_um:g}"
                )
            side = model.pixels.input_px
            example = np.stack(
                [generate_tissue(i, side_px=side, lymphocyte_density=i) for i in (0, 1)]
            )
        elif record.space:
            record.space.require_compatible(space, needed_by="the tumour classifier's weights")
            example = known_answers["bag"].astype(np.float32)
        else:
            example = np.stack([generate_tissue(seed, side_px=256)[::4, :192:4] for seed in (0, 1)])
            axis_count = 3
        false_positive_rate = 1 - record.figures.get("specificity", 1.0)
        entries[kind] = QcModel(
            f"qc-{kind}.onnx", record.held_out, model.pixels, false_positive_rate
        )
        inputs = torch.from_numpy(example)
        graph = graphs.export_graph(model.network, inputs, "inputs", ["logits"], axis_count)
        onnx.save(graph, directory / entries[kind].graph)
        known_answers[f"{kind}_input"], known_answers[kind] = example, model.network(inputs).numpy()
    return entries
