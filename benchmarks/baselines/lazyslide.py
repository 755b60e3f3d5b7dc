"""The LazySlide baseline."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lazyslide
from lazyslide_models.base import get_default_transform
from wsidata import open_wsi

from stainline.benchmarks.baselines.peers import Baseline, ExtractFunction, LoaderOptions
from stainline.engine.bundle.loader import Bundle
from stainline.engine.slides.grid import choose_mpp


class LazySlideBaseline(Baseline):
    """With `coarse`, tiles are requested at the encoder's input size.

    LazySlide may then read a downsampled level that the recipe does not allow.
    """

    def __init__(
        self, bundle: Bundle, weights: Path | None, mpp: float | None, *, tuned: bool, coarse: bool
    ) -> None:
        super().__init__(bundle, weights, tuned=tuned)
        input_px = self.encoder.input_px
        self._tile_px = input_px if coarse else self.recipe.tile_px
        self._fallback_mpp = mpp
        transform = self.recipe.get_input_transform(input_px)
        self._transform = get_default_transform(
            (input_px, input_px),
            interpolation=transform.interpolation,
            crop_pct=input_px / (transform.resize_px + 0.5),  # It rounds the size down.
            mean=self.encoder.mean,
            std=self.encoder.std,
        )

    @contextmanager
    def tile_slide(self, path: Path, max_tile_count: int | None) -> Iterator[ExtractFunction]:
        wsi = open_wsi(path, store=None)
        stored_mpp = (wsi.properties.mpp, wsi.properties.mpp) if wsi.properties.mpp else None
        (slide_mpp, _), _, _ = choose_mpp(stored_mpp, override=None, fallback=self._fallback_mpp)
        tile_mpp = self.recipe.tile_um / self._tile_px
        lazyslide.pp.find_tissues(wsi)
        lazyslide.pp.tile_tissues(wsi, tile_px=self._tile_px, mpp=tile_mpp, slide_mpp=slide_mpp)
        if max_tile_count:
            wsi.shapes["tiles"] = wsi.shapes["tiles"].iloc[:max_tile_count]

        def extract_features(loader: LoaderOptions) -> int:
            settings = {"device": "cpu", "pbar": False, "return_features": True, **loader}
            return len(
                lazyslide.tl.feature_extraction(
                    wsi, self.encode_images, transform=self._transform, **settings
                )
            )

        yield extract_features
