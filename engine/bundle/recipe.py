"""Recipes: every setting between a slide and the encoder's input."""

from typing import Literal

import msgspec
from msgspec import UNSET, UnsetType

from stainline.engine.common.choices import RecipeName, ResizeFilter, Stain


class InputTransform(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Resize a tile to `resize_px`, then crop its centre to the encoder's input size."""

    resize_px: int
    interpolation: ResizeFilter

    @classmethod
    def from_crop_fraction(
        cls, input_px: int, crop_fraction: float, interpolation: ResizeFilter
    ) -> "InputTransform":
        """`crop_fraction` is timm's `crop_pct`, and the size is rounded as timm rounds it."""
        return cls(int(input_px / crop_fraction), interpolation)

    def compute_crop(self, input_px: int) -> slice:
        """Return the rows, or columns, that torchvision's `CenterCrop` keeps."""
        start = round((self.resize_px - input_px) / 2)
        return slice(start, start + input_px)


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How tiles are cut, chosen and normalised. docs/recipes.md gives each step."""

    name: RecipeName
    tile_um: float
    tile_px: int
    stain: Stain
    max_brightness: int = 660
    """The sum of the medians of R, G and B above which a tile is glass."""
    min_edge_share: float = 0.04
    """The share of a tile's pixels that must be Canny edges."""
    colour_profile: Literal["ignore"] = "ignore"
    """Embedded ICC profiles are ignored, as in the training of the published heads."""
    input_transform: InputTransform | UnsetType = UNSET
    """Unset for a bilinear resize without a crop. It is then omitted from JSON and from digests."""

    def get_input_transform(self, input_px: int) -> InputTransform:
        return self.input_transform or InputTransform(input_px, "bilinear")

    def replace_input_transform(self, transform: InputTransform, input_px: int) -> "Recipe":
        is_default = transform == InputTransform(input_px, "bilinear")
        return msgspec.structs.replace(self, input_transform=UNSET if is_default else transform)

    @property
    def follows_authors_code(self) -> bool:
        """Whether to follow the authors' code, including its bugs, rather than their paper."""
        return self.name == "niehues-2023"

    @property
    def fill_level(self) -> int:
        """The grey level of unscanned or transparent pixels."""
        return 0 if self.follows_authors_code else 255

    def __str__(self) -> str:
        details, original = [f"stain: {self.stain}"], RECIPES[self.name]
        if (self.tile_um, self.tile_px) != (original.tile_um, original.tile_px):
            details.append(f"tiles: {self.tile_um:g} um at {self.tile_px} px")
        if transform := self.input_transform:
            details.append(f"resize: {transform.interpolation} to {transform.resize_px} px")
        return f"{self.name} ({', '.join(details)})"


RECIPES: dict[RecipeName, Recipe] = {
    recipe.name: recipe
    for recipe in (
        Recipe("standard", tile_um=256.0, tile_px=512, stain="macenko"),
        Recipe("niehues-2023", tile_um=256.0, tile_px=512, stain="macenko"),
        Recipe("msintuit", tile_um=112.0, tile_px=224, stain="none"),
    )
}
