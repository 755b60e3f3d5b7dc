"""Finding the input and the bundle of a result. Each must have the digest that was recorded."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from msgspec import DecodeError, structs

from stainline.engine.bundle.loader import Bundle, find_bundle
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import compute_content_digest
from stainline.engine.common.tables import normalise_cell
from stainline.engine.inputs.discovery import Source, find_sources
from stainline.engine.results.decision import Rule
from stainline.engine.results.reader import read_extraction_result
from stainline.engine.results.result import SlideResult
from stainline.engine.results.rules import load_rules


class SourceLocator:
    """Searches `slides` and `bundle`, as well as the paths that a result records."""

    def __init__(self, slides: Path | None = None, bundle: Path | None = None) -> None:
        self._slide_directory, self._find_recorded_bundle = slides, cache(find_bundle)
        self._explicit_bundle = Bundle.from_directory(bundle) if bundle else None

    def find_source(self, result: SlideResult) -> Source:
        """Return the input with absolute paths, as the worker needs. Raises `StainlineError`."""
        provenance, cause = result.typed_provenance, "was not found (see --slides)"
        recorded = find_sources([provenance.input_path] if provenance.input_path else [])
        for source in (*recorded, *self._sources_by_name.get(normalise_cell(result.slide), ())):
            with suppress(OSError):
                if source.files:
                    if compute_content_digest(source.files) == provenance.content_digest:
                        return source.make_absolute()
                    cause = "has changed since it was scored"
        raise StainlineError(f"{result.slide} {cause}")

    def find_pixels(self, result: SlideResult) -> Source:
        """Like `find_source`, but return the input that a feature file was extracted from."""
        source = self.find_source(result)
        return self.find_source(_read_extraction(source)) if source.kind == "features" else source

    def add_extraction_provenance(self, result: SlideResult) -> SlideResult:
        """Return `result` unchanged, unless its input is a feature file from `extract`."""
        with suppress(StainlineError):
            if result.slide.lower().endswith((".h5", ".hdf5")):
                extraction = _read_extraction(self.find_source(result))
                return structs.replace(result, provenance=extraction.provenance | result.provenance)
        return result

    def find_bundle(self, result: SlideResult) -> Bundle:
        digest, path = result.typed_provenance.bundle_digest, result.typed_provenance.bundle_path
        if self._explicit_bundle and self._explicit_bundle.digest == digest:
            return self._explicit_bundle
        with suppress(StainlineError, OSError):
            if bundle := self._find_recorded_bundle(path, digest):
                return bundle
        raise StainlineError("the bundle that gave this result was not found (see --bundle)")

    def get_rules(self, result: SlideResult) -> Mapping[str, Rule]:
        """Results of version 0.1 store no rules, so theirs are read from the bundle if found."""
        with suppress(StainlineError):
            if result.calls and not result.rules:
                return load_rules(self.find_bundle(result))
        return result.rules

    @cached_property
    def _sources_by_name(self) -> Mapping[str, list[Source]]:
        by_name: dict[str, list[Source]] = {}
        for source in find_sources([self._slide_directory] if self._slide_directory else []):
            by_name.setdefault(normalise_cell(source.name), []).append(source)
        return by_name


def _read_extraction(source: Source) -> SlideResult:
    with suppress(OSError, DecodeError):
        if extraction := read_extraction_result(source.path):
            return extraction
    raise StainlineError("a feature file holds no pixels")
