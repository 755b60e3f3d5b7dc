"""The options of `export` that change the recipe."""

from dataclasses import dataclass
from typing import get_args

from msgspec.structs import replace

from stainline.engine.bundle.recipe import RECIPES, InputTransform, Recipe
from stainline.engine.common.choices import RecipeName, ResizeFilter, Stain
from stainline.engine.common.errors import StainlineError


@dataclass(frozen=True)
class RecipeOptions:
    """None keeps the default recipe's value."""

    recipe: RecipeName | None = None
    stain: Stain | None = None
    tile_um: float | None = None
    tile_px: int | None = None
    resize_px: int | None = None
    interpolation: ResizeFilter | None = None


def resolve_recipe(default: Recipe, options: RecipeOptions, input_px: int | None) -> Recipe:
    """Apply `options` to `default`. `input_px` is None for a bundle without an encoder."""
    recipe = default
    if options.recipe and options.recipe != default.name:
        recipe = replace(RECIPES[options.recipe], input_transform=default.input_transform)
    tile_um = float(options.tile_um or recipe.tile_um)
    tile_px = options.tile_px or round(recipe.tile_px * tile_um / recipe.tile_um)
    if recipe.follows_authors_code and (tile_um, tile_px) != (recipe.tile_um, recipe.tile_px):
        raise StainlineError(f"the recipe {recipe.name} has a fixed tile; use --recipe standard")
    recipe = replace(recipe, stain=options.stain or recipe.stain, tile_um=tile_um, tile_px=tile_px)
    if input_px is None:
        if options.resize_px or options.interpolation:
            raise StainlineError("--resize-px and --interpolation need --encoder")
        return recipe
    transform = recipe.get_input_transform(input_px)
    transform = InputTransform(
        options.resize_px or transform.resize_px, options.interpolation or transform.interpolation
    )
    if transform.interpolation not in get_args(ResizeFilter):
        raise StainlineError(
            f"the encoder's interpolation, {transform.interpolation}, is not supported; "
            "give --interpolation bilinear or bicubic"
        )
    if transform.resize_px < input_px:
        raise StainlineError(
            f"a tile resized to {transform.resize_px} px is smaller than the encoder's input; "
            f"give --resize-px {input_px} or more"
        )
    return recipe.replace_input_transform(transform, input_px)
