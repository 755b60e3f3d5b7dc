"""The base class of the LazySlide and WSInfer baselines, which run the bundle's PyTorch encoder.

A baseline goes from a slide file to tile features. It does less work than the engine, because it
runs neither stain normalisation nor heads.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import product
from pathlib import Path
from timeit import timeit

import torch

from stainline.benchmarks.baselines.reference import load_bundle_encoder
from stainline.engine.bundle.loader import Bundle
from stainline.engine.common.device import count_usable_cores

type LoaderOptions = dict[str, int]
"""The DataLoader options that differ from the baseline's defaults."""
type ExtractFunction = Callable[[LoaderOptions], int]
"""Encodes a slide's tiles and returns their count."""

_TUNING_TILE_COUNT = 128


class Baseline(ABC):
    """`tuned` selects a bfloat16 channels-last model and the fastest loader options per slide."""

    def __init__(self, bundle: Bundle, weights: Path | None, *, tuned: bool) -> None:
        warnings.simplefilter("ignore")
        assert bundle.manifest.space.recipe
        self.encoder = load_bundle_encoder(bundle, weights)
        self.recipe = bundle.manifest.space.recipe
        self._tuned = tuned
        self._loader_options: LoaderOptions = {}
        if tuned:
            self.encoder.network.to(torch.bfloat16, memory_format=torch.channels_last)

    @abstractmethod
    def tile_slide(
        self, path: Path, max_tile_count: int | None
    ) -> AbstractContextManager[ExtractFunction]:
        """Detect the tissue, and keep up to `max_tile_count` of its tiles."""

    def warm_up(self, path: Path) -> LoaderOptions:
        """Select and return the loader options for `path`. `run` uses them until the next call."""
        grid = product((4, 8, 32), sorted({0, count_usable_cores() // 2, count_usable_cores()}))
        options = [{"batch_size": size, "num_workers": count} for size, count in grid]
        with self.tile_slide(path, _TUNING_TILE_COUNT) as extract:
            extract({})
            if self._tuned:
                self._loader_options = min(
                    options, key=lambda loader: timeit(lambda: extract(loader), number=1)
                )
        return self._loader_options

    def run(self, path: Path) -> int:
        with self.tile_slide(path, None) as extract:
            return extract(self._loader_options)

    def encode_images(self, images: torch.Tensor) -> torch.Tensor:
        if self._tuned:
            images = images.to(torch.bfloat16, memory_format=torch.channels_last)
        features: torch.Tensor = self.encoder.network(images).float()
        return features
