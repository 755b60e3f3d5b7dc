"""PyTorch on a GPU: a substitute back end for the engine, and a `DataLoader` baseline."""

import copy
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import openslide
import torch
from PIL import Image
from timm.models.resnet import Bottleneck
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.utils.data import DataLoader, Dataset
from torch.utils.dlpack import from_dlpack

from stainline.benchmarks.baselines.reference import create_input_transform, load_bundle_encoder
from stainline.engine.bundle.loader import Bundle
from stainline.engine.common import optional_imports
from stainline.engine.common.choices import Precision
from stainline.engine.common.device import count_usable_cores
from stainline.engine.gpu.cuda import DeviceArray, Gpu
from stainline.models.encoders.pretrained import TileEncoder


class _FusedBottleneck(nn.Module):
    """Runs a BatchNorm-folded ResNet block as cuDNN calls that fuse bias, residual and ReLU."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block
        if block.downsample:  # Move its bias, which would need a separate kernel launch.
            projection = block.downsample[0]
            block.conv3.bias.data += projection.bias.data
            projection.bias = None

    @staticmethod
    def can_fuse(block: nn.Module) -> bool:
        layer_types = {type(layer) for layer in block.modules()} - {Bottleneck, nn.Sequential}
        return type(block) is Bottleneck and layer_types == {nn.Conv2d, nn.Identity, nn.ReLU}

    def forward(self, maps: Tensor) -> Tensor:
        def get_geometry(conv: Any) -> tuple[Any, Any, Any, int]:
            return conv.stride, conv.padding, conv.dilation, conv.groups

        block, last = self.block, self.block.conv3
        residual = block.downsample(maps) if block.downsample else maps
        for conv in (block.conv1, block.conv2):
            maps = torch.cudnn_convolution_relu(maps, conv.weight, conv.bias, *get_geometry(conv))
        return torch.cudnn_convolution_add_relu(
            maps, last.weight, residual, 1, last.bias, *get_geometry(last)
        )


def _fold_batch_norms(encoder: TileEncoder) -> TileEncoder:
    model = copy.deepcopy(encoder)
    for parent in list(model.modules()):
        for (first, conv), (second, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, first, fuse_conv_bn_eval(conv, norm))
                setattr(parent, second, nn.Identity())
    return model


def _fuse_bottlenecks(model: nn.Module) -> None:
    for name, block in list(model.named_modules()):
        if _FusedBottleneck.can_fuse(block):
            model.set_submodule(name, _FusedBottleneck(block))


def _optimise_encoder(
    encoder: TileEncoder, device: torch.device, dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    """Return `encoder` with BatchNorm folded into its convolutions, in channels-last layout."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    model = _fold_batch_norms(encoder)
    if device.type == "cuda" and dtype == torch.float16:
        _fuse_bottlenecks(model)
    model.to(device)
    network = model.network.to(dtype=dtype, memory_format=torch.channels_last)

    @torch.no_grad()
    def encode_tiles(tiles: Tensor) -> Tensor:
        return network(((tiles.permute(0, 3, 1, 2) - model.offset) * model.scale).to(dtype)).float()

    return encode_tiles


class TorchBackend:
    """A `GpuBackend` for benchmark hosts that have neither TensorRT nor onnxruntime-gpu."""

    name = "torch"
    precisions: Sequence[Precision] = ("fp16", "fp32")

    def __init__(self, bundle: Bundle, weights: Path | None) -> None:
        self._encoder = load_bundle_encoder(bundle, weights)

    def bind_buffers(
        self, gpu: Gpu, graph: Path, precision: Precision, tiles: DeviceArray, features: DeviceArray
    ) -> Callable[[], None]:
        inputs, outputs = from_dlpack(tiles), from_dlpack(features)
        dtype = torch.float16 if precision == "fp16" and inputs.is_cuda else torch.float32
        encode = _optimise_encoder(self._encoder, inputs.device, dtype)

        def run_encoder() -> None:
            outputs.copy_(encode(inputs))

        if not inputs.is_cuda:  # The emulated GPU.
            return run_encoder
        torch.cuda.synchronize(gpu.index)
        stream = torch.cuda.ExternalStream(gpu.stream.ptr, gpu.index)
        cuda_graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            for _ in range(3):  # Warm up: cuDNN's autotuning cannot be captured.
                run_encoder()
        gc.collect()  # Freeing GPU memory during a capture would invalidate the capture.
        with torch.cuda.graph(cuda_graph, stream=stream, capture_error_mode="relaxed"):
            run_encoder()

        def launch_graph(_keep_alive: object = run_encoder) -> None:
            with torch.cuda.stream(stream):
                cuda_graph.replay()

        return launch_graph


class DataLoaderBaseline:
    """A typical PyTorch pipeline, at float16 and without Macenko normalisation.

    It finds tissue on a thumbnail, and reads tiles with OpenSlide and Pillow in worker processes.
    With `use_cucim`, the workers read with cuCIM's CPU decoder instead of OpenSlide.
    """

    def __init__(
        self, bundle: Bundle, weights: Path | None, mpp: float | None, *, use_cucim: bool = False
    ) -> None:
        self._open_slide = _open_with_cucim if use_cucim else _open_with_openslide
        encoder, recipe = load_bundle_encoder(bundle, weights), bundle.manifest.space.recipe
        assert recipe
        self._recipe, self._mpp = recipe, mpp
        self._transform = create_input_transform(recipe, encoder.input_px)
        has_cuda = torch.cuda.is_available()
        self._device = torch.device("cuda" if has_cuda else "cpu")
        self._worker_count = min(count_usable_cores(), 16)
        dtype = torch.float16 if has_cuda else torch.float32
        self._encode = _optimise_encoder(encoder, self._device, dtype)

    def __str__(self) -> str:
        return f"{self._device}, {self._worker_count} workers"

    def run(self, path: Path) -> int:
        with openslide.OpenSlide(path) as slide:
            mpp = self._mpp or float(slide.properties["openslide.mpp-x"])
            side_px = int(self._recipe.tile_um / mpp)
            columns, rows = (length // side_px for length in slide.dimensions)
            thumbnail = slide.get_thumbnail((8 * columns, 8 * rows))
        cells = np.asarray(thumbnail.resize((columns, rows), Image.Resampling.BOX))
        origins = np.argwhere(cells.sum(axis=2) <= self._recipe.max_brightness)[:, ::-1] * side_px
        tiles = _TileDataset(path, origins.tolist(), side_px, self._transform, self._open_slide)
        loader = DataLoader(
            tiles, 32, num_workers=self._worker_count, pin_memory=self._device.type == "cuda"
        )
        features = [self._encode(batch.to(self._device, non_blocking=True)) for batch in loader]
        return len(torch.cat(features).cpu())


ReadRegion = Callable[[list[int], tuple[int, int]], Image.Image]


def _open_with_openslide(path: Path) -> ReadRegion:
    slide: Any = openslide.OpenSlide(path)
    return lambda origin, size: slide.read_region(origin, 0, size).convert("RGB")


def _open_with_cucim(path: Path) -> ReadRegion:
    slide = optional_imports.import_optional("cucim.clara").CuImage(str(path))
    return lambda origin, size: Image.fromarray(np.asarray(slide.read_region(origin, size, 0)))


@dataclass
class _TileDataset(Dataset[Tensor]):
    path: Path
    origins: list[list[int]]
    side_px: int
    transform: Callable[[Image.Image], Image.Image]
    open_slide: Callable[[Path], ReadRegion]
    read_region: ReadRegion | None = None
    """Each worker opens the slide itself."""

    def __len__(self) -> int:
        return len(self.origins)

    def __getitem__(self, index: int) -> Tensor:
        self.read_region = self.read_region or self.open_slide(self.path)
        region = self.read_region(self.origins[index], (self.side_px, self.side_px))
        return torch.from_numpy(np.array(self.transform(region)))
