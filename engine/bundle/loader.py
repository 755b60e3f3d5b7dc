"""A bundle on disk, validated and verified."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from stainline.engine.bundle.manifest import MANIFEST_FORMAT, Manifest
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import compute_sha256, read_json

MANIFEST_FILE = "manifest.json"
KNOWN_ANSWERS_FILE = "known-answers.npz"


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest
    digest: str
    """The SHA-256 of the manifest, which contains the SHA-256 of every other file."""
    known_answers: dict[str, NDArray[Any]]

    @classmethod
    def from_directory(cls, path: Path) -> "Bundle":
        if not (path / MANIFEST_FILE).is_file():
            raise StainlineError(
                f"{path} is not a bundle: it has no {MANIFEST_FILE}. `stainline export` makes one"
                " from an encoder, or with --heads from a training run"
            )
        manifest = read_json(path / MANIFEST_FILE, Manifest, newest_format=MANIFEST_FORMAT)
        entry = manifest.encoder
        graphs = filter(None, (*entry.precisions.values(), entry.gpu_int8) if entry else ())
        names = {KNOWN_ANSWERS_FILE, *manifest.files, *(graph.file for graph in graphs)}
        for target in manifest.targets:
            names.update(filter(None, (target.graph, target.weights, target.slide_networks)))
        names.update(model.graph for model in manifest.qc.values())
        if entry and entry.weights:
            names.add(entry.weights)

        def verify_file(name: str) -> None:
            if not (path / name).is_file():
                raise StainlineError(f"the bundle is damaged: {path / name} is missing")
            if compute_sha256(path / name) != manifest.files.get(name):
                raise StainlineError(f"the bundle is damaged: {path / name} has the wrong hash")

        with ThreadPoolExecutor() as threads:
            list(threads.map(verify_file, sorted(names)))
        with np.load(path / KNOWN_ANSWERS_FILE, allow_pickle=False) as answers:
            if entry and (shape := answers["features"].shape[1:]) != (manifest.space.width,):
                raise StainlineError(
                    f"the encoder in {path} outputs {shape} for each tile, not one vector; "
                    "export it again with --pooling"
                )
            compact = msgspec.json.format((path / MANIFEST_FILE).read_bytes(), indent=-1)
            return cls(path, manifest, hashlib.sha256(compact).hexdigest(), dict(answers))


def find_bundle(path: str | Path | None, digest: str | None) -> Bundle | None:
    """Return the bundle at `path` if there is one and it has `digest`.

    Both arguments come from a result's provenance. A damaged bundle raises `StainlineError`.
    """
    if not (path and Path(path, MANIFEST_FILE).is_file()):
        return None
    bundle = Bundle.from_directory(Path(path))
    return bundle if bundle.digest == digest else None
