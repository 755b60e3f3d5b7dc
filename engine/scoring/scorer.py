"""The entry point of every interface: from a path to a result, in an isolated worker process."""

import gc
import logging
import os
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from msgspec.structs import replace

from stainline.engine.common.errors import StainlineError
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.common.timing import ProgressCallback
from stainline.engine.common.worker_process import Monitor, WorkerLostError, WorkerProcess
from stainline.engine.inputs.clinical import ClinicalValues
from stainline.engine.inputs.discovery import Source, SourceLike, resolve_source
from stainline.engine.results.cases import CaseResult, decide_case, select_pooled
from stainline.engine.results.result import SlideResult
from stainline.engine.scoring.case_bags import CaseBagScorer
from stainline.engine.scoring.config import DEFAULT_CONFIG, ScoringConfig
from stainline.engine.scoring.scorer_info import ScorerInfo

if TYPE_CHECKING:
    from stainline.engine.scoring.in_process import InProcessScorer

log = logging.getLogger(__name__)

_SLOT_COUNT = 4
"""The maximum number of concurrent inputs in the worker."""


class Scorer:
    """A bundle, loaded in a worker process that is replaced if an input crashes or hangs it.

    A bad bundle or option raises `StainlineError` here. A bad input never raises: its result
    has the cause. Threads may share one scorer.
    """

    def __init__(
        self, bundle: str | os.PathLike[str], config: ScoringConfig = DEFAULT_CONFIG, **options: Any
    ) -> None:
        """`options` override `config`, and are named as the options of `stainline score`.

        They are `device`, `precision`, `backend`, `decoder`, `mpp`, `workers`, `qc`,
        `tumour_only`, `tumour_confirmed`, `triage` and `patience`.
        """
        self._bundle_path, self._config = Path(bundle).absolute(), config.apply_options(**options)
        self._admission_lock, self._slots = threading.Lock(), threading.Semaphore(_SLOT_COUNT)
        self._is_closed = False
        self.info = self._start_worker(is_restart=False)
        self._bag_scorer = CaseBagScorer(self.info)

    def score(
        self,
        source: SourceLike,
        *,
        clinical: ClinicalValues | None = None,
        progress: ProgressCallback | None = None,
        every_tile: bool = False,
        tumour_confirmed: bool | None = None,
    ) -> SlideResult:
        """Score a slide, a directory of one slide's tile images, or a feature file.

        Heads that take clinical data need a value in `clinical` for each input; None is missing.
        `every_tile` exempts this input from triage. `tumour_confirmed` overrides the scorer's.
        """
        self.info.require_heads()
        if tumour_confirmed is not None:
            self._config.apply_options(tumour_confirmed=tumour_confirmed)  # Validates it.
        if not isinstance(clinical, Mapping | None):
            raise TypeError(f"clinical must map names to values, as in {{'AGE': 70}}: {clinical!r}")
        values = {name: None if v is None else str(v) for name, v in (clinical or {}).items()}
        return self._run_in_worker(
            "score",
            source,
            progress,
            clinical=values,
            every_tile=every_tile,
            tumour_confirmed=tumour_confirmed,
        )

    def score_case(
        self,
        sources: Iterable[SourceLike],
        *,
        clinical: ClinicalValues | None = None,
        tumour_confirmed: bool | None = None,
    ) -> CaseResult:
        """Score one patient's slides, and decide the calls from all of them, as a batch does.

        `clinical` and `tumour_confirmed` apply to every slide. A repeated path counts once.
        """
        if isinstance(sources, str | os.PathLike):
            raise TypeError(f"sources must be a list of slides, as in [{str(sources)!r}]")
        resolved = (resolve_source(source).make_absolute() for source in sources)
        if not (slides := {source.path: source for source in resolved}):
            raise StainlineError("a case needs at least one slide, and sources is empty")
        score_slide = partial(
            self.score,
            clinical=clinical,
            every_tile=len(slides) > 1,
            tumour_confirmed=tumour_confirmed,
        )
        with closing(ThreadPool(_SLOT_COUNT, backlog=_SLOT_COUNT, detach=True)) as pool:
            results = list(pool.map(score_slide, slides.values()))
        bags = self._bag_scorer.pool_results(select_pooled(results))
        return decide_case(results, networks=self.info.load_slide_networks(), whole_bags=bags)

    def extract(
        self, source: SourceLike, *, progress: ProgressCallback | None = None
    ) -> SlideResult:
        """Like `score`, but return the features without running the heads."""
        self.info.require_encoder()
        return self._run_in_worker("extract", source, progress)

    def close(self) -> None:
        self._is_closed = True
        self._bag_scorer.close()
        self._worker.close()

    def __str__(self) -> str:
        return str(self.info)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_worker(self, *, is_restart: bool) -> ScorerInfo:
        config = self._config.apply_options(is_restart=is_restart)
        self._worker = worker = WorkerProcess()
        try:
            load = partial(_load_scorer, self._bundle_path, config)
            return worker.call(load, stall_timeout_s=None)
        except WorkerLostError:
            raise StainlineError(
                f"the worker {worker.exit_cause} while loading {self._bundle_path}"
            ) from None
        except StainlineError:
            worker.close()
            raise

    def _run_in_worker(
        self,
        method: Literal["score", "extract"],
        given: SourceLike,
        progress: ProgressCallback | None,
        **keywords: Any,
    ) -> SlideResult:
        """Call `method` in the worker. If the worker is lost, retry once (see `RETRY_POLICY`).

        Any concurrent input may have ended the worker, so the retry acquires every slot.
        """
        source, start = resolve_source(given).make_absolute(), time.perf_counter()
        function = partial(_call_scorer, method, source, keywords)
        for slot_count in (1, _SLOT_COUNT):
            with ExitStack() as slots:
                with self._admission_lock:
                    for _ in range(slot_count):
                        slots.enter_context(self._slots)
                    worker = self._get_running_worker()
                try:
                    timeout_s = self._config.stall_timeout_s
                    return worker.call(function, stall_timeout_s=timeout_s, progress=progress)
                except WorkerLostError as error:
                    self._require_open()
                    log.debug("%s: %s", source.path, error)
                    cause = f"{error} on this input, also when it was tried alone"
        result = SlideResult.from_failure(source.name, cause, WorkerLostError.code)
        return replace(result, seconds=time.perf_counter() - start)

    def _get_running_worker(self) -> WorkerProcess:
        self._require_open()
        if self._worker.exit_cause and self._start_worker(is_restart=True) != self.info:
            self._worker.close()
            raise StainlineError(
                f"{self._bundle_path} or the device has changed since it was loaded"
            )
        return self._worker

    def _require_open(self) -> None:
        if self._is_closed:
            self._worker.close()  # Another thread may have started it during `close`.
            raise StainlineError("the scorer is closed")


# The rest runs in the worker, which alone imports the decoders and the inference runtime.

_worker_scorer: "InProcessScorer"


def _load_scorer(bundle_path: Path, config: ScoringConfig, _: Monitor) -> ScorerInfo:
    gc.disable()  # Collections during the imports would take a sixth of the start-up time.
    from stainline.engine.scoring.in_process import InProcessScorer

    global _worker_scorer
    _worker_scorer = InProcessScorer(bundle_path, config)
    gc.freeze()
    gc.enable()
    return _worker_scorer.info


def _call_scorer(
    method: str, source: Source, keywords: dict[str, Any], monitor: Monitor
) -> SlideResult:
    run = getattr(_worker_scorer, method)
    return run(source, timer=monitor.timer, progress=monitor.progress, **keywords)
