"""The bag of a patient with several slides, for heads whose bags do not merge.

A transformer's tiles attend to each other across slides, as in training. So each slide's features
are stored in its details, and the heads run again on their concatenation.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from stainline.engine.bundle.loader import find_bundle
from stainline.engine.common.arrays import Floats
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import (
    compute_content_digest,
    read_json,
    write_file_atomically,
    write_json,
)
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.common.timing import QUEUE_STAGE
from stainline.engine.common.worker_process import IsolatedDecoder, Monitor
from stainline.engine.inference.heads import Head, load_heads
from stainline.engine.inference.pooling import Bag
from stainline.engine.inference.runners import CpuRuntime
from stainline.engine.inputs.discovery import Source
from stainline.engine.results.result import ResultRecord, SlideResult
from stainline.engine.results.writers import BAG_FILE, DetailsStore
from stainline.engine.scoring.scorer_info import ScorerInfo

log = logging.getLogger(__name__)

_CASE_FILE, _CASE_FORMAT = "case-bags.json", 1


@dataclass(frozen=True)
class BagFeatureStore(DetailsStore):
    """Also stores the features of the tiles that the heads pooled."""

    info: ScorerInfo

    def load_record(self, source: Source) -> ResultRecord | None:
        """A record without stored features has no cache key, so it is not reused."""
        record = super().load_record(source)
        has_features = (self.get_output_path(source) / BAG_FILE).is_file()
        return replace(record, key="") if record and not has_features else record

    def save_result(self, source: Source, key: str, result: SlideResult) -> None:
        super().save_result(source, key, result)
        if result.bags:
            output = write_file_atomically(self.get_output_path(source) / BAG_FILE)
            with output as path, path.open("wb") as file:
                np.save(file, _select_bag_features(result, self.info), allow_pickle=False)


class _CaseRecord(msgspec.Struct, frozen=True):
    """Stored with the case's first slide, so that a rerun does not repeat the computation."""

    format: int
    key: str
    bags: dict[str, Bag]


class CaseBagScorer:
    """Computes the `whole_bags` of `decide_case`. If it cannot, the case has no score.

    The heads run in a worker process, so that running out of memory affects only one patient.
    """

    def __init__(self, info: ScorerInfo) -> None:
        self._info, self._worker = info, IsolatedDecoder()

    def pool_results(self, results: Sequence[SlideResult]) -> dict[str, Bag]:
        """`results` must still have their arrays."""
        if len(results) < 2 or not self._info.has_whole_bag_heads:
            return {}
        features = [_select_bag_features(result, self._info) for result in results]
        return self._run_heads([result.slide for result in results], features)

    def pool_stored_slides(self, directories: Sequence[Path]) -> dict[str, Bag]:
        """`directories` are the details that a `BagFeatureStore` wrote."""
        if len(directories) < 2 or not self._info.has_whole_bag_heads:
            return {}
        paths, record_path = [path / BAG_FILE for path in directories], directories[0] / _CASE_FILE
        key = f"{self._info.digest} {compute_content_digest(paths)}"
        with suppress(StainlineError):
            record = read_json(record_path, _CaseRecord, newest_format=_CASE_FORMAT)
            if record.key == key:
                return record.bags
        if bags := self._run_heads([directory.name for directory in directories], paths):
            write_json(record_path, _CaseRecord(_CASE_FORMAT, key, bags))
        return bags

    def close(self) -> None:
        self._worker.close()

    def _run_heads(self, names: Sequence[str], parts: Sequence[Floats | Path]) -> dict[str, Bag]:
        info = self._info
        try:
            return self._worker.call(_compute_bags, info.path, info.digest, info.workers, parts)
        except StainlineError as error:
            log.warning("Cannot score %s as one bag: %s", ", ".join(names), error)
            return {}


def _select_bag_features(result: SlideResult, info: ScorerInfo) -> Floats:
    assert result.features
    if not (info.config.tumour_only and result.tumour is not None):
        return result.features.values
    from stainline.engine.qc.evaluator import TUMOUR_THRESHOLD  # It imports the decoders.

    return result.features.values[result.tumour >= TUMOUR_THRESHOLD]


# The rest runs in the worker.


def _compute_bags(
    monitor: Monitor, bundle: Path, digest: str, thread_count: int, parts: Sequence[Floats | Path]
) -> dict[str, Bag]:
    with monitor.timer(QUEUE_STAGE):  # Verifying a large bundle can exceed the stall timeout.
        heads, pool = _load_whole_bag_heads(bundle, digest, thread_count)
    with monitor.timer("heads"):
        features = np.concatenate([np.load(p) if isinstance(p, Path) else p for p in parts])
        heartbeat = partial(monitor.timer.send_heartbeat, "heads")
        return {h.target.name: h.compute_whole_bag(features, pool, heartbeat)[0] for h in heads}


@cache
def _load_whole_bag_heads(
    bundle_path: Path, digest: str, thread_count: int
) -> tuple[list[Head], ThreadPool]:
    if not (bundle := find_bundle(bundle_path, digest)):
        raise StainlineError(f"{bundle_path} has changed since the slides were scored")
    pool = ThreadPool(thread_count, backlog=3 * thread_count)
    heads = load_heads(bundle, CpuRuntime.from_backend(), pool)
    return [head for head in heads if head.bag_model], pool
