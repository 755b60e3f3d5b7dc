"""The WSInfer baseline: the steps of `wsinfer run` with a local model, so it needs no network."""

import io
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import h5py
import torch
from torchvision.transforms import InterpolationMode

from stainline.benchmarks.baselines.peers import Baseline, ExtractFunction, LoaderOptions
from stainline.engine.bundle.loader import Bundle
from stainline.engine.common.device import count_usable_cores
from stainline.engine.common.errors import StainlineError

# On import, WSInfer 0.6 patches a class that zarr 3 removed. It reads slides with OpenSlide.
with mock.patch("zarr.storage.KVStore", dict, create=True):
    from wsinfer import patchlib
    from wsinfer.modellib import run_inference
    from wsinfer.modellib.models import LocalModelTorchScript
    from wsinfer_zoo.client import ModelConfiguration, TransformConfigurationItem

_DEFAULT_LOADER_OPTIONS = {"batch_size": 32, "num_workers": min(count_usable_cores(), 8)}
"""The defaults of `wsinfer run`."""


class _FeatureCollector(torch.nn.Module):
    """Keeps the features and outputs one value, because WSInfer writes every output as text."""

    def __init__(self, encode: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._encode = encode
        self.features: list[torch.Tensor] = []

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        self.features.append(self._encode(images))
        return self.features[-1][:, :1]


class WsInferBaseline(Baseline):
    def __init__(
        self, bundle: Bundle, weights: Path | None, mpp: float | None, *, tuned: bool
    ) -> None:
        if mpp:
            raise StainlineError("WSInfer takes the resolution only from the file; omit --mpp")
        super().__init__(bundle, weights, tuned=tuned)
        os.environ["WSINFER_FORCE_CPU"] = "1"
        encoder, side_px = self.encoder, self.encoder.input_px
        resize = self.recipe.get_input_transform(side_px)
        mode = InterpolationMode(resize.interpolation)
        transform = [
            TransformConfigurationItem("Resize", {"size": resize.resize_px, "interpolation": mode}),
            TransformConfigurationItem("ToTensor", None),
            TransformConfigurationItem("Normalize", {"mean": encoder.mean, "std": encoder.std}),
        ]
        # WSInfer's transforms have no crop, so `encode_images` applies it.
        self._crop, spacing_um = (
            resize.compute_crop(side_px),
            self.recipe.tile_um / resize.resize_px,
        )
        self._config = ModelConfiguration(
            encoder.name, 1, ["first"], resize.resize_px, spacing_um, transform
        )

    def encode_images(self, images: torch.Tensor) -> torch.Tensor:
        return super().encode_images(images[..., self._crop, self._crop])

    @contextmanager
    def tile_slide(self, path: Path, max_tile_count: int | None) -> Iterator[ExtractFunction]:
        size_px, spacing_um = self._config.patch_size_pixels, self._config.spacing_um_px
        with TemporaryDirectory() as name:
            # WSInfer takes a directory of slides. A MIRAX slide also has a data directory.
            results, slides = Path(name), Path(name, "slides")
            slides.mkdir()
            for part in {path, *filter(Path.is_dir, [path.with_suffix("")])}:
                (slides / part.name).symlink_to(part.absolute())
            patchlib.segment_and_patch_one_slide(slides / path.name, results, size_px, spacing_um)
            if not (patches := results / patchlib.PATCHES_DIR / f"{path.stem}.h5").is_file():
                raise StainlineError(f"cannot time {path}: WSInfer finds no tissue")
            if max_tile_count:
                with h5py.File(patches) as file:
                    origins = file["coords"][:max_tile_count]
                    read_px = file["coords"].attrs["patch_size"]
                patchlib.save_hdf5(patches, origins, read_px, spacing_um)
            yield partial(self._extract_features, slides, results)

    def _extract_features(self, slides: Path, results: Path, loader: LoaderOptions) -> int:
        model, settings = _FeatureCollector(self.encode_images), _DEFAULT_LOADER_OPTIONS | loader
        with (
            # Otherwise it would load the model for each slide.
            mock.patch.object(run_inference, "get_pretrained_torch_module", return_value=model),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            run_inference.run_inference(
                *(slides, results, LocalModelTorchScript(self._config, "")),
                batch_size=settings["batch_size"],
                num_workers=settings["num_workers"],
            )
        shutil.rmtree(results / "model-outputs-csv")  # WSInfer skips a slide that has a CSV file.
        return len(torch.cat(model.features))
