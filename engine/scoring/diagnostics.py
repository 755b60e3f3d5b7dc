"""Checks of an installation. Each one runs the component, and each failure names a fix."""

import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

_REINSTALL_HINT = "in the checkout, run: pip install --force-reinstall ."
_NUMBA_CACHE_HINT = "set NUMBA_CACHE_DIR to an empty, writable directory"
_GPU_PACKAGES = re.compile(
    r"cupy|cucim|tensorrt|onnxruntime.gpu|nvidia.(nvimg|nvjpeg|cudnn|cuda.nvrtc)"
)
_PACKAGES_BY_EXTRA = {
    "train": ("torch", "timm", "onnx"),
    "onnxruntime": ("onnxruntime",),
    "peers": ("lazyslide",),
}


@dataclass(frozen=True)
class Diagnostic:
    subject: str
    state: Literal["ok", "absent", "failed"]
    detail: str

    def __str__(self) -> str:
        return f"{self.state:<7} {self.subject}: {self.detail}"


def run_diagnostics(bundle: Path | None = None) -> Iterator[Diagnostic]:
    yield Diagnostic("Python", "ok", sys.version.split()[0])
    yield _run_check("Processor", _check_processor, _REINSTALL_HINT)
    yield _run_check("OpenSlide", _check_openslide, _REINSTALL_HINT)
    yield _run_check("Decoders", _check_decoders, _REINSTALL_HINT)
    yield _run_check("Kernels", _check_cpu_kernels, _NUMBA_CACHE_HINT)
    yield from _run_gpu_diagnostics()
    for extra, packages in _PACKAGES_BY_EXTRA.items():
        if all(map(_get_version, packages)):
            versions = ", ".join(f"{package} {_get_version(package)}" for package in packages)
            yield Diagnostic(f"Extra: {extra}", "ok", versions)
        else:
            yield Diagnostic(f"Extra: {extra}", "absent", f'optional: pip install ".[{extra}]"')
    if _get_version("onnxruntime") and _get_version("onnxruntime-gpu"):
        fix = "both builds are installed and overwrite each other; uninstall both, then install one"
        yield Diagnostic("ONNX Runtime", "failed", fix)
    if bundle:
        yield _run_check("Bundle", partial(_check_bundle, bundle), "copy or export it again")


def _run_gpu_diagnostics() -> Iterator[Diagnostic]:
    if not find_spec("cupy"):
        yield Diagnostic("GPU", "absent", 'optional: pip install ".[gpu]"')
        return
    fix = "see docs/gpu.md"
    packages = (d for d in metadata.distributions() if _GPU_PACKAGES.match(d.name))
    versions = sorted(f"{package.name} {package.version}" for package in packages)
    yield Diagnostic("GPU libraries", "ok", ", ".join(versions))
    yield (driver := _run_check("GPU driver", _check_gpu_driver, fix))
    if driver.state == "ok":
        yield _run_check("GPU kernels", _check_gpu_kernels, fix)
        yield _run_check("GPU decoder", _check_gpu_decoder, fix)
    yield _run_check("GPU back end", _check_gpu_backend, fix)


def _check_gpu_driver() -> str:
    from stainline.engine.gpu.cuda import find_gpus

    gpus = find_gpus()
    runtime = gpus[0].xp.cuda.runtime
    driver, library = runtime.driverGetVersion(), runtime.runtimeGetVersion()
    if driver // 1000 < library // 1000:
        raise RuntimeError(
            f"the driver is for CUDA {driver // 1000}, and CuPy for {library // 1000}"
        )
    names = ", ".join(f"{gpu}, sm_{gpu.capability}" for gpu in gpus)
    return f"CUDA {driver // 1000}.{driver % 1000 // 10}; {names}"


def _check_gpu_kernels() -> str:
    from stainline.engine.bundle.recipe import RECIPES
    from stainline.engine.gpu.cuda import find_gpus
    from stainline.engine.gpu.pipeline import check_kernels
    from stainline.engine.preprocessing.preprocessor import TilePreprocessor

    for gpu in find_gpus():
        with gpu.use_stream(gpu.create_stream()):
            for recipe in RECIPES.values():
                check_kernels(gpu, TilePreprocessor(recipe, 224))
    return "they compile, and give the CPU's pixels under every recipe"


def _check_gpu_decoder() -> str:
    from stainline.engine.common.thread_pool import ThreadPool
    from stainline.engine.gpu.cuda import find_gpus
    from stainline.engine.gpu.decoders import NvImageCodecDecoder

    NvImageCodecDecoder(find_gpus(0)[0], ThreadPool(1, backlog=1))
    return "nvImageCodec starts; its pixels are checked on each slide"


def _check_gpu_backend() -> str:
    from stainline.engine.gpu.backends import choose_backend

    return f"{choose_backend().name} loads; give a bundle to run it"


def _run_check(subject: str, check: Callable[[], str], fix: str) -> Diagnostic:
    try:
        return Diagnostic(subject, "ok", check())
    except Exception as error:  # noqa: BLE001 - A broken library can raise anything.
        return Diagnostic(subject, "failed", f"{error}. Fix: {fix}")


def _get_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _check_processor() -> str:
    from stainline.engine.common import device, optional_imports
    from stainline.engine.inference import runners

    runtime = runners.CpuRuntime.from_backend()
    return (
        f"{optional_imports.get_cpu_name()}, {device.count_usable_cores()} cores; "
        f"{runtime.name} {_get_version(runtime.name)} runs {', '.join(runtime.fast_precisions)}"
    )


def _check_openslide() -> str:
    import openslide

    return str(openslide.__library_version__)


def _check_decoders() -> str:
    import imagecodecs
    import numpy as np
    import simplejpeg

    pink = np.full((16, 16, 3), (220, 120, 180), np.uint8)
    for decoded in (
        simplejpeg.decode_jpeg(simplejpeg.encode_jpeg(pink, 95)),
        imagecodecs.jpeg2k_decode(imagecodecs.jpeg2k_encode(pink)),
    ):
        if not np.allclose(decoded, pink, atol=3):
            raise RuntimeError("a decoder changed a test colour")
    return f"simplejpeg {_get_version('simplejpeg')}, {imagecodecs.jpeg2k_version()}"


def _check_cpu_kernels() -> str:
    from stainline.engine.preprocessing.preprocessor import warm_up_kernels

    warm_up_kernels()
    return f"compiled by Numba {_get_version('numba')}"


def _check_bundle(path: Path) -> str:
    from stainline.engine.scoring.scorer import Scorer

    with Scorer(path) as scorer:
        targets = ", ".join(t.name for t in scorer.info.manifest.targets) or "no heads"
        precision = f"auto is {scorer}" if scorer.info.precision else "no encoder"
        return f"hashes and known answers match; {targets}; {precision}"
