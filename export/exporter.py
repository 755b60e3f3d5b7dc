"""`stainline export`: load an encoder and heads, check their compatibility, and bundle them."""

import dataclasses
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from msgspec import UNSET
from msgspec.structs import replace

from stainline.engine.bundle.feature_space import EncoderOptions, FeatureSpace
from stainline.engine.bundle.manifest import Manifest
from stainline.engine.bundle.recipe import RECIPES, InputTransform, Recipe
from stainline.engine.common.choices import ResizeFilter
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.model_choices import FeatureBlock, PublishedName
from stainline.export import external_spaces
from stainline.export.bundle_writer import write_bundle
from stainline.export.onnx_encoder import OnnxEncoder
from stainline.export.recipe_options import RecipeOptions, resolve_recipe
from stainline.models.encoders.definitions import ENCODER_FILE, find_definition
from stainline.models.heads.task import HeadEnsemble
from stainline.models.importers import published as paper
from stainline.models.importers.ensembles import CHECKPOINT_MODELS, load_ensembles
from stainline.models.importers.labels import NO_LABELS, HeadLabels

if TYPE_CHECKING:  # These import torch, which a bundle of ONNX models does not need.
    from stainline.models.encoders.pretrained import TileEncoder
    from stainline.models.qc.networks import TrainedQcModel

log = logging.getLogger(__name__)


def export_bundle(
    output_directory: Path,
    *,
    encoder: str | None = None,
    weights: Path | None = None,
    block: FeatureBlock | None = None,
    encoder_options: EncoderOptions = EncoderOptions(),  # noqa: B008
    recipe_options: RecipeOptions = RecipeOptions(),  # noqa: B008
    heads: Sequence[Path] = (),
    calibration: Sequence[Path] = (),
    mpp: float | None = None,
    published: PublishedName | None = None,
    labels: HeadLabels = NO_LABELS,
    multi_input: bool = False,
    qc: Sequence[Path] = (),
) -> Manifest:
    """Export a bundle. The parameters are the options of `stainline export`.

    With `published`, the paper's encoder is downloaded unless `weights` is given, its heads unless
    `heads` is given, and a tumour classifier unless `qc` includes one.
    """
    if published:
        encoder = encoder or paper.ENCODER_NAMES[published]
    needs_weights = (
        published and not weights and str(encoder).lower() == paper.ENCODER_NAMES[published]
    )
    needs_network = bool(needs_weights or not heads)
    qc_models = list(map(_load_qc_model, qc))
    if encoder and (definition := find_definition(encoder)):
        log.info(
            "Licence of the %s weights: %s (%s; %s)",
            *(definition.name, definition.licence, definition.access, definition.url),
        )
    with tempfile.TemporaryDirectory() as directory:
        if published:
            heads = heads or paper.fetch_heads(published, Path(directory), multi_input=multi_input)
        ensembles = load_ensembles(heads, labels, published=published)
        if multi_input and not (ensembles := [e for e in ensembles if e.task.clinical]):
            raise StainlineError("--heads gives no multi-input heads (Wang+attMIL+tabular)")
        if published and needs_weights:
            weights = paper.fetch_encoder(published, Path(directory))
        # A clinical-only head takes no features, so it is compatible with any feature space.
        image_ensembles = [ensemble for ensemble in ensembles if ensemble.feature_width]
        run_encoder = next((ensemble.encoder for ensemble in ensembles if ensemble.encoder), None)
        candidates = image_ensembles if encoder or run_encoder else ensembles
        space = next(filter(None, (ensemble.task.space for ensemble in candidates)), None)
        model: TileEncoder | OnnxEncoder | None = run_encoder
        recipe = RECIPES["standard"]
        if encoder:
            model, recipe = _load_encoder(encoder, weights, encoder_options, space)
            if image_ensembles and not (space or find_definition(encoder)):
                # marugoto and CLAM give an ImageNet model the whole tile.
                recipe = replace(recipe, input_transform=UNSET)
            if not space and any(e.task.model in CHECKPOINT_MODELS for e in ensembles):
                recipe = replace(recipe, stain="none")
        elif encoder_options != EncoderOptions():
            raise StainlineError("--mean, --std, --input-px and --pooling need --encoder")
        recipe = space.recipe if space and space.recipe else recipe
        recipe = resolve_recipe(recipe, recipe_options, model.input_px if model else None)
        if model:
            model = _select_block(model, block, space)
            space = model.get_feature_space(recipe)
        elif calibration or block:
            raise StainlineError("--calibration and --block need --encoder")
        elif space is None:
            raise StainlineError(
                "these heads do not record which encoder they need; pass --encoder"
            )
        elif recipe_options != RecipeOptions():
            space = replace(space, recipe=recipe)
        for index, ensemble in enumerate(ensembles):
            if not ensemble.feature_width:
                continue
            required_space = ensemble.task.space or replace(space, width=ensemble.feature_width)
            if model and not required_space.recipe:
                space = external_spaces.join_external_space(space, required_space)
                ensembles[index] = _drop_threshold(ensemble)
            else:
                needed_by = f"the {ensemble.task.target} heads"
                required_space.require_compatible(space, needed_by=needed_by)
        if published and all(qc_model.record.kind != "tumour" for qc_model in qc_models):
            qc_models += paper.fetch_tumour_classifier(Path(directory), required=needs_network)
    return write_bundle(
        output_directory, space, model, ensembles, calibration=calibration, mpp=mpp, qc=qc_models
    )


def _load_qc_model(path: Path) -> "TrainedQcModel":
    from stainline.models.qc.kather100k import load_kather100k
    from stainline.models.qc.networks import TrainedQcModel

    return load_kather100k(path) if path.is_file() else TrainedQcModel.from_directory(path)


def _load_encoder(
    name: str, weights: Path | None, options: EncoderOptions, heads_space: FeatureSpace | None
) -> tuple["TileEncoder | OnnxEncoder", Recipe]:
    """Return the encoder `name` and its default recipe. `options` default to the heads' own."""
    if Path(name, ENCODER_FILE).is_file():
        from stainline.models.encoders.trained import read_encoder

        if weights or options != EncoderOptions():
            raise StainlineError(
                f"{name} has its own weights; omit --weights, --mean, --std, --input-px and "
                "--pooling"
            )
        encoder, design = read_encoder(Path(name, ENCODER_FILE))
        return encoder, design.recipe
    external_recipe = None
    if heads_space and heads_space.recipe:
        options = options.apply_defaults(heads_space.encoder_options)
    elif heads_space:
        external_recipe = external_spaces.infer_recipe(heads_space)
        options = options.apply_defaults(external_spaces.infer_encoder_options(heads_space))
    if name.lower().endswith(".onnx"):
        if weights:
            raise StainlineError(f"{name} has its own weights; omit --weights")
        return OnnxEncoder(Path(name), options), RECIPES["standard"]
    from stainline.models.encoders.pretrained import load_encoder

    encoder = load_encoder(name, weights, options, assume_normalisation=bool(heads_space))
    transform = InputTransform.from_crop_fraction(
        encoder.input_px, encoder.crop_fraction, cast(ResizeFilter, encoder.interpolation)
    )
    own_recipe = RECIPES["standard"].replace_input_transform(transform, encoder.input_px)
    return encoder, external_recipe or own_recipe


def _select_block(
    encoder: "TileEncoder | OnnxEncoder",
    block: FeatureBlock | None,
    heads_space: FeatureSpace | None,
) -> "TileEncoder | OnnxEncoder":
    if isinstance(encoder, OnnxEncoder):
        if block == "penultimate":
            raise StainlineError(f"{encoder.name} does not expose its {block} block; omit --block")
        return encoder
    from stainline.models.encoders.pretrained import parse_encoder_name

    heads_block = parse_encoder_name(heads_space)[1] if heads_space else "last"
    return encoder.select_block(block or heads_block)


def _drop_threshold(ensemble: Any) -> HeadEnsemble:
    """Another tool selects and resamples tiles differently, so its scores can differ."""
    if ensemble.task.threshold is None:
        return ensemble
    reason = "its threshold was set on another tool's features; `calibrate` sets a new one"
    task = replace(ensemble.task, threshold=None, threshold_source=reason)
    return dataclasses.replace(ensemble, task=task)
