"""Running a batch's jobs on a Ray cluster, with one scorer for each GPU or group of cores."""

import logging
import os
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from stainline import __version__
from stainline.cluster.actor import ScorerActor, get_node_settings, require_same_settings
from stainline.cluster.allocation import WorkerAllocation, allocate_workers, connect_to_ray
from stainline.engine.bundle.loader import Bundle
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.common.storage import create_lock_file
from stainline.engine.scoring.config import ScoringConfig
from stainline.engine.scoring.job import CompletedJobs, Job, JobOutcome
from stainline.engine.scoring.scorer_info import ScorerInfo

log = logging.getLogger(__name__)

_MAX_JOBS_PER_WORKER = 2
"""One being scored and one being hashed. More would leave other workers idle at the end."""
_START_TIMEOUT_S = 60
"""How long to wait for the other workers after the first. Slower ones join once loaded."""


@dataclass(eq=False)
class _RemoteWorker:
    name: str
    actor: Any
    job_indices: set[int] = field(default_factory=set)
    is_loading: bool = False


class ClusterExecutor:
    """A `JobExecutor` that runs jobs on Ray actors. The driver process loads no model."""

    def __init__(self, address: str, bundle: str | os.PathLike[str], config: ScoringConfig) -> None:
        self._ray = connect_to_ray(address)
        self._pending_calls: dict[Any, tuple[_RemoteWorker, int | None]] = {}
        """By Ray object reference: the worker, and the job's index (None for a load call)."""
        try:
            path = Path(bundle).absolute()
            allocations = allocate_workers(self._ray.nodes(), config.device, config.workers)
            self._workers = [self._start_worker(item, path, config) for item in allocations]
            self._worker_infos = self._wait_for_workers(Bundle.from_directory(path).digest)
        except BaseException:
            self.close()
            raise
        self.info = self._worker_infos[0]

    def run_jobs(self, jobs: Sequence[Job], output_directory: Path) -> CompletedJobs:
        """Yield each job's index and outcome as it ends. The largest inputs start first.

        Any job in a worker may have killed it, so a lost job is retried once at the end, alone.
        """
        sizes = [_estimate_input_bytes(job) for job in jobs]
        queued = deque(sorted(range(len(jobs)), key=sizes.__getitem__, reverse=True))

        def compute_load(worker: _RemoteWorker) -> tuple[int, int]:
            return len(worker.job_indices), sum(sizes[index] for index in worker.job_indices)

        # A node sees `marker` only if it shares the output directory's file system.
        with create_lock_file(output_directory.absolute()) as marker:
            for job_limit in (_MAX_JOBS_PER_WORKER, 1):
                lost: deque[int] = deque()
                while queued or any(worker.job_indices for worker in self._workers):
                    loaded = (worker for worker in self._workers if not worker.is_loading)
                    worker = min(loaded, key=compute_load, default=None)
                    if queued and worker and len(worker.job_indices) < job_limit:
                        index = queued.popleft()
                        self._submit_job(worker, index, jobs[index], marker)
                    elif completed := self._wait_for_call():
                        index, outcome = completed
                        if outcome:
                            yield index, outcome
                        else:
                            lost.append(index)
                queued = lost
        for index in queued:
            cause = "its worker died, also when this input was tried alone"
            yield index, jobs[index].record_failure(cause, ReasonCode.NODE_LOST)

    def close(self) -> None:
        """Disconnect, which makes Ray terminate the actors."""
        self._ray.shutdown()

    def __str__(self) -> str:
        kinds = Counter(map(str, self._worker_infos))
        return "Ray: " + "; ".join(f"{count} x {kind}" for kind, count in kinds.items())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_worker(
        self, allocation: WorkerAllocation, bundle: Path, config: ScoringConfig
    ) -> _RemoteWorker:
        """Pin the actor to its node, or Ray would queue a dead node's jobs indefinitely."""
        affinity = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        actor_class = self._ray.remote(ScorerActor).options(
            num_cpus=allocation.core_count,
            num_gpus=allocation.gpu_count,
            scheduling_strategy=affinity(allocation.node_id, soft=False),
            max_concurrency=_MAX_JOBS_PER_WORKER,
            max_restarts=-1,
            max_task_retries=0,  # `run_jobs` does the only retry.
        )
        config = config.apply_options(workers=config.workers or max(1, allocation.core_count))
        worker = _RemoteWorker(
            allocation.node_name, actor_class.remote(__version__, bundle, config)
        )
        self._request_load(worker)
        return worker

    def _request_load(self, worker: _RemoteWorker) -> None:
        worker.is_loading = True
        call = worker.actor.load_scorer.options(max_task_retries=5).remote()
        self._pending_calls[call] = worker, None

    def _wait_for_workers(self, digest: str) -> list[ScorerInfo]:
        """Each node's bundle must have `digest`, because the driver pools each patient's slides."""
        calls = list(self._pending_calls)
        while not self._ray.wait(calls, timeout=_START_TIMEOUT_S)[0]:
            log.info("No worker has started yet; run `ray status` to see if the cluster is busy")
        ready: list[ScorerInfo] = []
        for call in self._ray.wait(calls, num_returns=len(calls), timeout=_START_TIMEOUT_S)[0]:
            worker, _ = self._pending_calls.pop(call)
            try:
                with self._attribute_errors(worker):
                    ready.append(self._ray.get(call))
                    expected = get_node_settings(ready[0]) | {"bundle": digest}
                    require_same_settings(get_node_settings(ready[-1]), expected)
            except self._ray.exceptions.RayError as error:
                cause = str(error).strip().rpartition("\n")[2]
                raise StainlineError(
                    f"no worker starts on the node {worker.name} ({cause}); "
                    f"check that it has Stainline {__version__}"
                ) from error
            worker.is_loading = False
        return ready

    def _submit_job(self, worker: _RemoteWorker, index: int, job: Job, marker: Path) -> None:
        shared_paths = [marker, *filter(os.path.exists, job.source.files[:1])]
        call = worker.actor.run_job.remote(job, get_node_settings(self.info), shared_paths)
        self._pending_calls[call] = worker, index
        worker.job_indices.add(index)

    def _wait_for_call(self) -> tuple[int, JobOutcome | None] | None:
        """Return a job's index and outcome (None if it was lost), or None after a load call."""
        if not self._pending_calls:
            raise StainlineError(
                "every node of the Ray cluster has died. Finished inputs are kept; "
                "run the same command again to resume"
            )
        [call], _ = self._ray.wait(list(self._pending_calls))
        worker, index = self._pending_calls.pop(call)
        try:
            with self._attribute_errors(worker):
                result = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            log.debug("Lost a call to %s: %s", worker.name, error)
            result = None
        if index is None:
            worker.is_loading = result is None  # If the load failed, it gets no more jobs.
            if worker.is_loading:
                log.warning("Continuing without a worker on %s", worker.name)
            return None
        worker.job_indices.remove(index)
        if result is None and not worker.is_loading:
            log.warning("A worker on %s has died; waiting for it to restart", worker.name)
            self._request_load(worker)
        return index, result

    @contextmanager
    def _attribute_errors(self, worker: _RemoteWorker) -> Iterator[None]:
        """Add the node's name to an error of the actor's code. Ray's own errors propagate."""
        try:
            yield
        except (self._ray.exceptions.RayTaskError, StainlineError) as error:
            cause = getattr(error, "cause", error)
            raise StainlineError(f"on the node {worker.name}: {cause}") from error


def _estimate_input_bytes(job: Job) -> int:
    """For tile images, extrapolate from the first file, because there may be millions."""
    files = job.source.files
    with suppress(OSError):
        if job.source.kind == "tiles":
            return len(files) * files[0].stat().st_size
        return sum(file.stat().st_size for file in files)
    return 0
