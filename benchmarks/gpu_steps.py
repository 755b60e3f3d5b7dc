"""The steps of `gpu_check`: python -m stainline.benchmarks.gpu_steps FUNCTION RESULT_FILE [ARG]...

Each function takes the directory of RESULT_FILE, which all steps share, and returns its content.
"""

import json
import shutil
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from stainline.benchmarks.runner import BenchmarkConfig
from stainline.benchmarks.synthetic.slides import generate_slides
from stainline.engine.bundle.loader import Bundle
from stainline.engine.bundle.manifest import MAX_FEATURE_ERROR, MAX_PROBABILITY_ERROR
from stainline.engine.bundle.recipe import RECIPES
from stainline.engine.common.arrays import Ints
from stainline.engine.common.device import count_usable_cores
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import write_json
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.gpu.backends import choose_backend
from stainline.engine.gpu.cuda import find_gpus
from stainline.engine.gpu.decoder_selection import check_decoder
from stainline.engine.gpu.pipeline import LARGE_GPU_SIZES, GpuPipeline, order_candidates
from stainline.engine.gpu.regions import GpuRegionReader
from stainline.engine.gpu.tile_batch import GpuTileBatch
from stainline.engine.inference.encoder import compute_relative_error
from stainline.engine.inputs.discovery import resolve_source
from stainline.engine.preprocessing.preprocessor import TilePreprocessor
from stainline.engine.preprocessing.tile_metrics import TileMetricsCollector
from stainline.engine.scoring.batch import score_batch
from stainline.engine.scoring.diagnostics import run_diagnostics
from stainline.engine.scoring.scorer import Scorer
from stainline.engine.slides.tiles import StoredSlide, open_tiles
from stainline.export.synthetic import generate_tissue

_BATCH_SLIDE_COUNT = 20
_REPEAT_COUNT = 3
_BATCH_SIZE = LARGE_GPU_SIZES.batch_size


def select_backend_name() -> str:
    with suppress(StainlineError):
        return choose_backend().name
    return "torch"


def list_libraries(_: Path) -> list[str]:
    """Return `doctor`'s diagnostics. Failures are ignored: the check needs only some libraries."""
    return [str(diagnostic) for diagnostic in run_diagnostics()]


def write_bundle(directory: Path, encoder: str) -> None:
    from stainline.benchmarks.synthetic.seeded_bundle import write_seeded_bundle

    write_seeded_bundle(directory / "bundle", directory / "weights.safetensors", encoder)


def write_slides(directory: Path, tile_count: str, *slides: str) -> dict[str, int]:
    """Copy the slides that are timed, so that hard links to them can be made, or generate them."""
    (directory / "large").mkdir()
    for slide in slides:
        shutil.copy(slide, directory / "large")
    if not slides:
        generate_slides(directory / "large", int(tile_count))
    generate_slides(directory / "small", min(int(tile_count), 100))
    return {"tile_count": int(tile_count)}


def compare_with_cpu(directory: Path) -> list[dict[str, Any]]:
    """Compare the GPU's results at its default settings with the CPU's at float32."""
    config, rows = _make_config(directory), []
    with (
        config.create_scorer() as gpu,
        config.create_scorer(device="cpu", backend="auto", precision="fp32") as cpu,
    ):
        for slide in sorted((directory / "small").iterdir()):
            actual, expected = gpu.score(slide), cpu.score(slide)
            if not (actual.features and expected.features):
                raise StainlineError(f"{slide.name}: {actual.reason or expected.reason}")
            feature_sets = (actual.features, expected.features)
            feature_error = compute_relative_error(
                *(f.values.astype(float).mean(axis=0) for f in feature_sets)
            )
            probability_error = max(
                abs(p - expected.probabilities[name]) for name, p in actual.probabilities.items()
            )
            origins = [np.asarray(features.layout.origins_px) for features in feature_sets]
            same_tiles = np.array_equal(origins[0], origins[1])
            rows.append(
                {
                    "slide": slide.name,
                    "precision": actual.precision,
                    "decoder": actual.typed_provenance.decoder,
                    "tiles": actual.tiles,
                    "same_tiles": same_tiles,
                    "mean_feature_error": feature_error,
                    "probabilities": expected.probabilities,
                    "probability_error": probability_error,
                    "passed": same_tiles
                    and feature_error <= MAX_FEATURE_ERROR
                    and probability_error <= MAX_PROBABILITY_ERROR,
                }
            )
    if not all(row["passed"] for row in rows):
        raise StainlineError(f"the GPU and the CPU differ: {rows}")
    return rows


def time_batch(directory: Path) -> dict[str, object]:
    """Time `stainline score` after start-up, on hard links to each large slide.

    Hashing, QC, the worker process and the outputs are included. The files are in the page cache.
    """
    config, start = _make_config(directory), time.perf_counter()
    options = config.scorer_options | {"backend": _load_backend(config)}
    with Scorer(config.bundle, **options) as scorer:
        start_up_s, rows = time.perf_counter() - start, {}
        for slide in _list_large_slides(directory):
            rows[slide.name] = _time_links(scorer, slide, directory / "batch" / slide.stem)
    return {"start_up_s": start_up_s, "slides": rows}


def _time_links(scorer: Scorer, slide: Path, directory: Path) -> dict[str, object]:
    (inputs := directory / "inputs").mkdir(parents=True)
    tile_count = scorer.score(slide).tiles or 0  # Also warms up.
    slide_count = min(_BATCH_SLIDE_COUNT, 1 + tile_count // 100)  # Fewer for a rehearsal's slides.
    for index in range(slide_count):
        (inputs / f"{index}{slide.suffix}").hardlink_to(slide)
    rates, stage_seconds = [], Counter[str]()
    for repeat in range(_REPEAT_COUNT):
        start = time.perf_counter()
        results = score_batch(scorer, [inputs], directory / f"results-{repeat}")
        tile_count = sum(result.tiles or 0 for result in results)
        rates.append(tile_count / (time.perf_counter() - start))
        if failed := [result for result in results if not result.probabilities]:
            raise StainlineError(f"cannot time {slide.name}: {failed[0].reason}")
    for result in results:
        stage_seconds.update(result.stage_seconds)
    return {
        "slides": slide_count,
        "tiles": tile_count,
        "decoders": sorted({str(result.typed_provenance.decoder) for result in results}),
        "tiles_per_s": median(rates),
        "tiles_per_s_by_repeat": rates,
        "one_slide_s": _time_call(partial(scorer.score, slide)),
        "thread_us_per_tile": {name: 1e6 * s / tile_count for name, s in stage_seconds.items()},
    }


def time_stages(directory: Path) -> dict[str, object]:
    """Return the tiles per second of each stage alone, on one stream, with data in GPU memory."""
    with _make_config(directory).create_scorer() as scorer:
        assert isinstance(scorer.pipeline, GpuPipeline)
        [shared], count = scorer.pipeline.encoders, _count_batch_tiles(directory)
        gpu, (stream, encoder) = shared.gpu, shared.instances[0]
        pixels = np.stack([generate_tissue(seed, side_px=513) for seed in range(4)])
        steps: dict[str, Callable[[GpuTileBatch], object]] = {
            "brightness rule": lambda batch: batch.drop_bright_tiles(660),
            "resize to 512 px": lambda batch: batch.resize_tiles(512, "bicubic"),
            "qc": lambda batch: batch.collect_metrics(TileMetricsCollector(), 256),
            "edge rule": lambda batch: batch.drop_smooth_tiles(512 * 512 // 25),
            "macenko": lambda batch: batch.normalise_stains(),
            "resize to input": lambda batch: batch.resize_tiles(encoder.input_px, "bilinear"),
            "encoder": lambda batch: encoder(batch.tiles),
        }
        seconds = defaultdict(list)
        with gpu.use_stream(stream):
            for _ in range(2 * _REPEAT_COUNT + 1):
                regions = gpu.xp.asarray(pixels[np.arange(count) % 4])
                batch = GpuTileBatch(gpu, regions, np.arange(count))
                for name, step in steps.items():
                    stream.synchronize()
                    start = time.perf_counter()
                    step(batch)
                    stream.synchronize()
                    seconds[name].append(time.perf_counter() - start)
    rates = {name: count / median(values) for name, values in seconds.items()}
    return rates | time_decoders(directory, "cuda", "cpu")


def time_decoders(directory: Path, *names: str) -> dict[str, object]:
    """Return each decoder's tiles per second from file to regions on one stream, or its error."""
    [gpu], rates = find_gpus(0), dict[str, object]()
    preprocessor = TilePreprocessor(RECIPES["standard"], 224)
    with closing(ThreadPool(count_usable_cores(), backlog=3 * count_usable_cores())) as pool:
        reader = GpuRegionReader(gpu, gpu.create_stream(), pool)
        for path in _list_large_slides(directory):
            with (
                open_tiles(resolve_source(path), preprocessor, pool, mpp=None) as tiles,
                gpu.use_stream(reader.stream),
            ):
                slide = tiles.stored
                assert slide
                batch = order_candidates(slide, np.arange(tiles.count))[:_BATCH_SIZE]
                stored, indices = slide.stored_tiles, slide.find_stored_tiles(batch)
                for name in names:
                    error = check_decoder(name, stored, indices, reader.read_stored_tiles)
                    read = partial(_read_regions, reader, name, slide, batch)
                    rates[f"decoder {name}, {path.name}"] = error or len(batch) / _time_call(read)
    return rates


def _read_regions(reader: GpuRegionReader, name: str, slide: StoredSlide, batch: Ints) -> None:
    decoded = reader.decode_tiles(name, slide.stored_tiles, slide.find_stored_tiles(batch))
    origins_px, grid = slide.origins_px[batch], slide.grid
    reader.assemble_regions(decoded, origins_px, grid.size_px, grid.reduction, slide.fill)
    reader.stream.synchronize()


def time_loader(directory: Path, reader: str) -> dict[str, float]:
    """Return the PyTorch data loader's tiles per second. `reader` is "openslide" or "cucim"."""
    from stainline.benchmarks.baselines.torch_cuda import DataLoaderBaseline

    config, rates = _make_config(directory), {}
    loader = DataLoaderBaseline(
        Bundle.from_directory(config.bundle), config.weights, None, use_cucim=reader == "cucim"
    )
    for slide in _list_large_slides(directory):
        tile_count = loader.run(slide)
        rates[slide.name] = tile_count / _time_call(partial(loader.run, slide), warm_up=False)
    return rates


def _make_config(directory: Path) -> BenchmarkConfig:
    options = {"device": "cuda:0", "backend": select_backend_name()}
    return BenchmarkConfig(directory / "bundle", directory / "weights.safetensors", options)


def _load_backend(config: BenchmarkConfig) -> Any:
    """Return the back end's name, or a `TorchBackend`, which is pickled to the worker."""
    if config.scorer_options["backend"] != "torch":
        return config.scorer_options["backend"]
    from stainline.benchmarks.baselines.torch_cuda import TorchBackend

    return TorchBackend(Bundle.from_directory(config.bundle), config.weights)


def _list_large_slides(directory: Path) -> list[Path]:
    return sorted((directory / "large").iterdir())


def _count_batch_tiles(directory: Path) -> int:
    return min(_BATCH_SIZE, json.loads((directory / "slides.json").read_text())["tile_count"])


def _time_call(function: Callable[[], object], *, warm_up: bool = True) -> float:
    """Return the median duration of `function` in seconds."""
    seconds = []
    for _ in range(warm_up + _REPEAT_COUNT):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return median(seconds[warm_up:])


if __name__ == "__main__":
    result_file = Path(sys.argv[2])
    if result := globals()[sys.argv[1]](result_file.parent, *sys.argv[3:]):
        write_json(result_file, result)
        sys.stdout.write(f"{json.dumps(result)}\n")
