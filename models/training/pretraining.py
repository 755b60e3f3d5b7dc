"""`stainline pretrain`: train an encoder for `export` on directories of tiles."""

import logging
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import torch
from msgspec.structs import replace

from stainline.analysis.datasets.negatives import is_no_result
from stainline.engine.bundle.feature_space import EncoderOptions
from stainline.engine.common.arrays import Ints
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.model_choices import PretrainMethod
from stainline.engine.common.storage import compute_sha256, write_directory_atomically, write_json
from stainline.engine.inputs.discovery import find_sources
from stainline.engine.inputs.exclusions import EXCLUSIONS_FILE, ExclusionLog
from stainline.models.datasets.bags import BagStore, create_tile_reader, load_bags
from stainline.models.datasets.selection import TrainingCase, fingerprint_cases, hash_sources
from stainline.models.datasets.settings import PretrainingOptions
from stainline.models.encoders.definitions import ENCODER_FILE
from stainline.models.encoders.networks import create_network
from stainline.models.encoders.pretrained import TileEncoder, load_encoder
from stainline.models.encoders.trained import EncoderSpec, write_encoder
from stainline.models.training import fitting
from stainline.models.training.pretext import MocoLearner, SupervisedLearner

log = logging.getLogger(__name__)

REPORT_FORMAT = 1
REPORT_FILE = "pretrain.json"

_MIN_TILES = 20
_MAX_HELD_OUT_TILES = 2000


class PretrainingReport(msgspec.Struct, frozen=True):
    format: int
    method: PretrainMethod
    classes: list[str]
    tiles: int
    held_out: int
    measure: str
    before: float
    after: float
    losses: list[float]


def pretrain_encoder(
    tile_directory: Path,
    output_directory: Path,
    options: PretrainingOptions,
    progress: fitting.EpochCallback,
) -> PretrainingReport:
    compute = fitting.ComputeConfig.from_options(options.device, options.precision)
    cases, exclusions = _find_cases(tile_directory, options.method), ExclusionLog()
    is_supervised = options.method == "supervised"
    torch.manual_seed(options.seed)
    encoder, spec = _create_encoder(options)
    weights_digest = options.weights and compute_sha256(options.weights)
    inputs = fingerprint_cases(cases, hash_sources(cases))
    patterns = ENCODER_FILE, EXCLUSIONS_FILE
    output = write_directory_atomically(output_directory, marker=REPORT_FILE, patterns=patterns)
    with output as directory, closing(BagStore(directory)) as bags:
        cases = load_bags(
            bags, cases, create_tile_reader(spec.recipe, spec.input_px, options.mpp), exclusions
        )
        # A slide that fails in only one attempt changes the held-out split.
        loaded = [case.patient for case in cases], bags.sizes
        key = fitting.compute_cache_key(replace(options, device=""), weights_digest, inputs, loaded)
        checkpoints = fitting.CheckpointStore(output_directory, key)
        exclusions.rows = [row for row in exclusions.rows if row[0] == "slide"]
        exclusions.log_warnings()
        exclusions.write_csv(directory)
        classes, codes = np.unique([case.label for case in cases], return_inverse=True)
        if is_supervised and len(classes) < 2:
            raise StainlineError(
                f"{tile_directory} must hold a directory of tiles for each tissue class"
            )
        if (tile_count := sum(bags.sizes)) < _MIN_TILES:
            raise StainlineError(
                f"{tile_directory} has {tile_count} tiles; {_MIN_TILES} are needed"
            )
        rows, held_out = _split_held_out(bags.sizes, codes, options.seed)
        log.info("Training on %d tiles, on %s", len(rows), compute)
        learner_type = SupervisedLearner if is_supervised else MocoLearner
        learner = learner_type(encoder, bags, rows, options)
        before = learner.evaluate_encoder(held_out)
        losses = fitting.fit_learner(learner, options.seed, checkpoints, progress)
        after = learner.evaluate_encoder(held_out)
        counts = classes.tolist() if is_supervised else [], len(rows), len(held_out)
        report = PretrainingReport(
            REPORT_FORMAT, options.method, *counts, learner.METRIC_NAME, before, after, losses
        )
        write_encoder(directory, spec, [encoder])
        write_json(directory / REPORT_FILE, report)
    checkpoints.clear()
    return report


def _find_cases(directory: Path, method: PretrainMethod) -> list[TrainingCase]:
    """A tile's class is the name of its top-level subdirectory."""
    directory = directory.resolve()
    sources = [source for source in find_sources([directory]) if source.kind != "features"]
    if not any(source.files for source in sources):
        raise StainlineError(f"{directory} holds no tile images or slides")

    def get_label(path: Path) -> str:
        parts = path.relative_to(directory).parts
        return "".join(parts[:1]) if method == "supervised" else ""

    names = {get_label(source.path) for source in sources} - {""}
    if no_results := sorted(filter(is_no_result, names)):
        raise StainlineError(
            f"{directory} has directories whose names are no tissue class: "
            f"{', '.join(no_results)}; move or rename them"
        )
    return [TrainingCase(s.name, [s], get_label(s.path), "", {}) for s in sources]


def _create_encoder(options: PretrainingOptions) -> tuple[TileEncoder, EncoderSpec]:
    if options.pretrained or options.weights:
        encoder_options = EncoderOptions(options.mean, options.std)
        initial_encoder = load_encoder(options.encoder, options.weights, encoder_options)
    else:
        network = create_network(options.encoder, pretrained=False)
        config = network.pretrained_cfg
        config |= {"mean": options.mean or config["mean"], "std": options.std or config["std"]}
        initial_encoder = TileEncoder(options.encoder, network, licence="that of its own tiles")
    spec = EncoderSpec.from_encoder(initial_encoder, options.method, options.recipe, options.stain)
    spec = replace(spec, input_px=options.input_px or spec.input_px)
    return spec.build_trainable_encoder(initial_encoder), spec


def _split_held_out(sizes: list[int], codes: Ints, seed: int) -> tuple[Ints, Ints]:
    """Return the training rows and the held-out rows, up to a fifth of each class."""
    bags, rng = np.arange(len(sizes)).repeat(sizes), np.random.default_rng(seed)
    rows = np.stack([bags, np.concatenate([*map(np.arange, sizes)]), codes[bags]], axis=1)
    rows = rng.permutation(rows)
    rows = rows[rows[:, 2].argsort(kind="stable")]
    step = max(5, len(rows) // _MAX_HELD_OUT_TILES)
    is_held_out = np.arange(len(rows)) % step == step - 1
    _, first_indices = np.unique(rows[:, 2], return_index=True)
    is_held_out[first_indices] = False  # Each class keeps a training tile.
    return rows[~is_held_out], rows[is_held_out]
