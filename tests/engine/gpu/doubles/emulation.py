"""A test double for `import_optional`. Its decoders and ONNX Runtime are real, but use the CPU."""

from types import SimpleNamespace

import cupy_double
import numpy as np
import tensorrt_double

from stainline.engine.common.optional_imports import import_optional


class _Proxy:
    """Delegates to `original`, except for the attributes in `overrides`."""

    def __init__(self, original, **overrides):
        vars(self).update(overrides, _original=original)

    def __getattr__(self, name):
        return getattr(self._original, name)


def _add_cuda_interface(image):
    if image is None:
        return None
    return _Proxy(image, __cuda_array_interface__=image.__array_interface__)


def _emulate_nvimgcodec():
    module = import_optional("nvidia.nvimgcodec")

    def create_decoder(**options):
        options["device_id"] = module.NVIMGCODEC_DEVICE_CPU_ONLY
        options["backends"] = [module.Backend(module.BackendKind.CPU_ONLY)]
        inner = module.Decoder(**options)

        def decode(streams, cuda_stream, images=None):
            reused_images = images and [image._original for image in images]
            return [
                *map(
                    _add_cuda_interface, inner.decode(streams, images=reused_images, cuda_stream=0)
                )
            ]

        return SimpleNamespace(decode=decode)

    return _Proxy(module, Decoder=create_decoder)


def _emulate_cucim():
    module = import_optional("cucim.clara")

    def open_slide(path):
        inner = module.CuImage(path)

        def read_region(*arguments, device="cpu", **options):
            result = inner.read_region(*arguments, **options)
            return result if device == "cpu" else map(_add_cuda_interface, result)

        return SimpleNamespace(read_region=read_region)

    return _Proxy(module, CuImage=open_slide)


def _emulate_onnxruntime():
    module = import_optional("onnxruntime")

    def create_session(graph, options, providers):
        inner = module.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        binding = inner.io_binding()
        cpu_binding = SimpleNamespace(
            bind_input=lambda name, kind, index, *rest: binding.bind_input(name, "cpu", 0, *rest),
            bind_output=lambda name, kind, index, *rest: binding.bind_output(name, "cpu", 0, *rest),
        )
        return _Proxy(
            inner,
            get_providers=lambda: [providers[0][0]],
            io_binding=lambda: cpu_binding,
            run_with_iobinding=lambda _, options: inner.run_with_iobinding(binding, options),
        )

    return _Proxy(
        module,
        InferenceSession=create_session,
        get_available_providers=lambda: ["CUDAExecutionProvider"],
    )


def import_emulated(name, *, backends=True):
    doubles = {
        "cupy": lambda: cupy_double,
        "cupyx": lambda: SimpleNamespace(empty_pinned=np.empty),
        "nvidia.nvimgcodec": _emulate_nvimgcodec,
        "cucim.clara": _emulate_cucim,
    }
    if backends:
        doubles["onnxruntime"] = _emulate_onnxruntime
        doubles["tensorrt"] = doubles["tensorrt_rtx_bindings"] = lambda: tensorrt_double
    return doubles[name]() if name in doubles else import_optional(name)
