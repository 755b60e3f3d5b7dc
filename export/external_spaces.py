"""Reproducing the feature space of STAMP or TRIDENT, so that heads trained in it can score slides.

An extractor's name is not enough: the tools use one name for different weights or poolings, and
their users choose the tile size. So the width and the tile size must match too.
"""

import re

from msgspec.structs import replace

from stainline.engine.bundle.feature_space import EncoderOptions, FeatureSpace
from stainline.engine.bundle.recipe import RECIPES, InputTransform, Recipe
from stainline.engine.common.errors import StainlineError
from stainline.engine.features.external_formats import TRIDENT_EXTRACTOR
from stainline.models.encoders.definitions import ENCODER_DEFINITIONS, EncoderDefinition

_STAMP_DEFAULT_TILE_PX = 224


def find_external_definition(external: FeatureSpace) -> EncoderDefinition:
    """Return the encoder that computed the features of `external`."""
    trident = TRIDENT_EXTRACTOR.fullmatch(external.encoder_digest)
    # Some versions of STAMP append hashes, or write underscores.
    stamp_name = re.sub(r"(-[0-9a-f]{8})+$", "", external.encoder_digest).replace("_", "-")
    for item in ENCODER_DEFINITIONS.values():
        if trident["encoder"] in item.trident_names if trident else stamp_name in item.stamp_names:
            return item
    raise StainlineError(
        f"another encoder or recipe: the heads need {external}, which is not an extractor of "
        "STAMP 2 or TRIDENT that Stainline can reproduce. Omit --encoder to score such feature "
        "files, or train the heads on features from `stainline extract`"
    )


def infer_encoder_options(external: FeatureSpace) -> EncoderOptions:
    """Infer the pooling from the width, because the tools offer CLS with and without the mean."""
    definition = find_external_definition(external)
    if not definition.pooling:
        return EncoderOptions()
    return EncoderOptions(pooling="cls+mean" if external.width == 2 * definition.width else "cls")


def infer_recipe(external: FeatureSpace) -> Recipe:
    """Return a recipe with the tool's tiles. Neither tool normalises stains."""
    definition = find_external_definition(external)
    if not external.tile_um:
        raise StainlineError(f"the heads' features, {external}, do not state their tile size")
    trident = TRIDENT_EXTRACTOR.fullmatch(external.encoder_digest)
    tile_px = int(trident["tile_px"]) if trident else external.tile_px or _STAMP_DEFAULT_TILE_PX
    recipe = replace(RECIPES["standard"], stain="none", tile_um=external.tile_um, tile_px=tile_px)
    transform = InputTransform.from_crop_fraction(
        definition.input_px, definition.crop_fraction, definition.interpolation
    )
    return recipe.replace_input_transform(transform, definition.input_px)


def join_external_space(space: FeatureSpace, external: FeatureSpace) -> FeatureSpace:
    """Return `space`, marked as equivalent to `external`. Raise `StainlineError` if it is not."""
    definition, options = find_external_definition(external), infer_encoder_options(external)
    mean, std = definition.normalisation
    expected_options = replace(options, mean=mean, std=std, input_px=definition.input_px)
    recipe = infer_recipe(external)
    actual = space.encoder, space.width, space.encoder_options.apply_defaults(expected_options)
    if actual != (definition.name, external.width, expected_options) or space.recipe != recipe:
        raise StainlineError(
            f"another encoder or recipe: the features come from {space}, but the heads need "
            f"{external}. That is --encoder {definition.name} with its published weights and "
            f"default options, and the recipe {recipe}"
        )
    return replace(space, external_extractor=external.encoder_digest)
