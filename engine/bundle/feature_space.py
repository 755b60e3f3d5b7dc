"""The identity of a feature space. Heads accept only the space that they were trained in."""

import hashlib

import msgspec

from stainline.engine.bundle.recipe import RECIPES, Recipe
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.model_choices import TokenPooling

ChannelValues = tuple[float, float, float]


class EncoderOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The options of `export` that change the encoder. None takes the encoder's own value."""

    mean: ChannelValues | None = None
    std: ChannelValues | None = None
    input_px: int | None = None
    pooling: TokenPooling | None = None

    def apply_defaults(self, defaults: "EncoderOptions") -> "EncoderOptions":
        pairs = zip(*map(msgspec.structs.astuple, (self, defaults)), strict=True)
        return EncoderOptions(*(value or default for value, default in pairs))


class FeatureSpace(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """An encoder and the recipe that feeds it."""

    encoder: str
    """For display only, because one encoder can have several names."""
    encoder_digest: str
    """Covers weights, input size, normalisation and pooling. Empty if a file names no encoder."""
    width: int
    recipe: Recipe | None
    """None for another tool's features."""
    tile_um: float | None = None
    """The tile size, if another tool's file states it."""
    tile_px: int | None = None
    """The tile's side in pixels, if another tool's file states it."""
    external_extractor: str = ""
    """In a bundle that reproduces another tool's features, that tool's name for them."""
    encoder_options: EncoderOptions = EncoderOptions()
    """For loading the encoder again. `encoder_digest` covers their effect."""

    @property
    def digest(self) -> str:
        identity = msgspec.json.encode([self.encoder_digest, self.width, self.recipe])
        return hashlib.sha256(identity).hexdigest()

    def require_compatible(self, actual: "FeatureSpace", *, needed_by: str) -> None:
        """Raise `StainlineError` if `actual` is a different space."""
        expected = self
        if (name := self.external_extractor) and self.recipe and not actual.recipe:
            tile_size = self.recipe.tile_um, self.recipe.tile_px
            expected = FeatureSpace(name, name, self.width, None, *tile_size)
        tile_sizes = {actual.tile_um, expected.tile_um}, {actual.tile_px, expected.tile_px}
        if actual.digest != expected.digest or any(len(sizes - {None}) > 1 for sizes in tile_sizes):
            raise StainlineError(
                f"another encoder or recipe: the features come from {actual}, "
                f"but {needed_by} need {expected}"
            )

    def __str__(self) -> str:
        recipe = f"recipe {self.recipe}" if self.recipe else "an unknown recipe"
        recipe += f" for {self.tile_um:g} um tiles" if self.tile_um else ""
        recipe += f" at {self.tile_px} px" if self.tile_px else ""
        return f"{self.encoder} with {recipe} [{self.width} wide, id {self.digest[:8]}]"


RETCCL_SHA256 = "931956f31d3f1a3f6047f3172b9e59ee3460d29f7c0c2bb219cbc8e9207795ff"
CTRANSPATH_SHA256 = "7c998680060c8743551a412583fac689db43cec07053b72dfec6dcd810113539"

NIEHUES_SPACE = FeatureSpace("retccl", RETCCL_SHA256, 2048, RECIPES["niehues-2023"])
"""The space of the paper's published heads, and of marugoto's RetCCL feature files."""
