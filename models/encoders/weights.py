"""Reading PyTorch checkpoints without executing their code, and hashing weights."""

import hashlib
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from stainline.engine.common.errors import StainlineError

_ALLOWED_GLOBALS = {
    ("collections", "OrderedDict"),
    ("torch._utils", "_rebuild_parameter"),
    ("torch._utils", "_rebuild_tensor_v2"),
}


class PickleStub:
    """Replaces any class or function outside `_ALLOWED_GLOBALS`; records arguments and state."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.arguments = args

    def __call__(self, *args: object, **kwargs: object) -> "PickleStub":
        return PickleStub()

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None: ...
    def extend(self, items: object) -> None: ...


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _ALLOWED_GLOBALS:
            return super().find_class(module, name)
        # A new subclass each time, because a pickle can set attributes on a class.
        return type("PickleStub", (PickleStub,), {})


def _load_pickle(file: IO[bytes], **options: Any) -> Any:
    return _RestrictedUnpickler(file, **options).load()


def read_checkpoint(path: Path) -> Any:
    """Load tensors and plain containers unchanged, and any other object as a `PickleStub`.

    `weights_only=True` would reject fastai's and Lightning's files for the objects in them.
    """
    restricted_pickle = ModuleType("restricted_pickle")
    vars(restricted_pickle).update(Unpickler=_RestrictedUnpickler, load=_load_pickle)
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if any(name.endswith("constants.pkl") for name in archive.namelist()):
                    raise ValueError("it is a TorchScript program")
        return torch.load(path, "cpu", restricted_pickle, weights_only=False)
    except Exception as error:
        raise StainlineError(f"cannot read {path} as PyTorch weights: {error}") from error


def decode_array_items(array: PickleStub) -> list[Any]:
    """Return the items of a stubbed NumPy array. Protocol 2 stores its bytes as Latin-1."""
    _, _, dtype, _, content = array.state
    if isinstance(content, list):
        return content
    raw = content.arguments[0].encode("latin-1")
    items: list[Any] = np.frombuffer(raw, dtype.state[1] + dtype.arguments[0]).tolist()
    return items


def compute_weights_digest(weights: Mapping[str, Tensor]) -> str:
    """Hash the names and float32 values of `weights`, independently of their file format."""
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        if tensor.is_floating_point():
            digest.update(name.encode() + tensor.detach().float().numpy().tobytes())
    return digest.hexdigest()
