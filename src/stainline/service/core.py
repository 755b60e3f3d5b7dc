"""The service's threads, which watch directories, score slides, write outputs and send messages."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from stainline import __version__
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import remove_stale_files
from stainline.engine.results.result import escape_surrogates
from stainline.engine.scoring.batch_runner import MAX_CONCURRENT_JOBS
from stainline.engine.scoring.scorer import Scorer
from stainline.service import audit, queue
from stainline.service.case_tracker import CaseTracker
from stainline.service.database import Database
from stainline.service.delivery.sender import ChannelSender
from stainline.service.jobs import JobProcessor
from stainline.service.result_store import refresh_details
from stainline.service.settings import ServiceSettings
from stainline.service.startup import reconcile_slides
from stainline.service.tables import ResultTables
from stainline.service.watcher import DirectoryWatcher

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 1.0
_MIN_INTERVAL_S = 0.1
_POLL_STALL_TIMEOUT_S = 300
_TABLE_IDLE_RATIO = 10
"""It limits the time spent on writing slides.csv to about a tenth, at any table size."""


class Service:
    def __init__(self, settings: ServiceSettings, scorer: Scorer, database: Database) -> None:
        """`database` must come from `open_database`, which holds the directory lock."""
        info = scorer.info
        info.require_heads()
        if clinical_names := {item.name for t in info.manifest.targets for item in t.clinical}:
            raise StainlineError(
                f"the heads in {info.path} also take {', '.join(sorted(clinical_names))}, which a "
                "watched directory does not provide; use `stainline score` with --clini-table"
            )
        settings.delivery.hl7_profile.validate_codes(t.name for t in info.manifest.targets)
        self.settings, self.scorer, self._database = settings, scorer, database
        has_cases = bool(settings.delivery.accession_pattern)
        self.tables = ResultTables(database, settings.output_directory, info, has_cases=has_cases)
        self.tracker = CaseTracker(settings, info, self.tables)
        self.queue = queue.JobQueue(settings, self.tracker)
        self.processor = JobProcessor(settings, scorer, self.tracker)
        self.watcher = DirectoryWatcher(settings, self.queue)
        channels = settings.delivery.channels
        self.senders = [ChannelSender(channel, self.watcher.observation) for channel in channels]
        self._queue_condition = threading.Condition()
        self._write_errors = {"table": "", "details": ""}
        self._thread_error: Exception | None = None
        self.stop_event, self.last_poll_time = threading.Event(), time.time()

    def connect(self, *, durable: bool = True) -> closing[Database]:
        """Open a connection for the calling thread, to be used in a `with` statement."""
        return closing(Database(self.settings.output_directory, durable=durable))

    def recover(self) -> None:
        """Bring the output directory up to date after a stop, a kill or a change of options."""
        self.settings.upload_directory.mkdir(exist_ok=True)
        remove_stale_files(self.settings.output_directory)
        for partial_upload in self.settings.upload_directory.glob(".*.part"):
            partial_upload.unlink()
        queue.requeue_interrupted_jobs(self._database, clean_shutdown=False)
        has_mpp = self.scorer.info.config.mpp is not None
        reconcile_slides(self._database, self.settings, self.tracker, has_mpp=has_mpp)
        self.tables.refresh_files(self._database)
        mode = "shadow mode" if self.settings.delivery.is_shadow else "live"
        detail = f"{mode}; Stainline {__version__}; bundle {self.scorer.info.digest}"
        audit.record_event(self._database, "start", None, detail)

    @contextmanager
    def run_threads(self) -> Iterator[None]:
        """Start the threads. If one fails, `stop_event` is set and its error is raised on exit."""
        self.recover()
        # These threads can block on a network share, so they are never joined.
        for step in (self._poll_directories, self._enqueue_stable_slides):
            self._start_thread(step, durable=False)
        steps = [self._refresh_table, self._close_cases]
        steps += [self._score_next_slide] * MAX_CONCURRENT_JOBS
        join_timeouts_s = {self._start_thread(step): 5 for step in steps}
        # A send that is interrupted by the shutdown is retried after the restart.
        join_timeouts_s |= {self._start_thread(sender.run_step): 2 for sender in self.senders}
        try:
            yield
        finally:
            self.stop_event.set()
            self.scorer.close()
            self.notify_workers()
            for thread, timeout_s in join_timeouts_s.items():
                thread.join(timeout_s)
            self._database.require_file()
            # A `StainlineError`, such as a full disk, is not caused by the slides being scored.
            is_clean = isinstance(self._thread_error, StainlineError | None)
            queue.requeue_interrupted_jobs(self._database, clean_shutdown=is_clean)
            self._refresh_table(self._database)
            self._refresh_details(self._database)
        if self._thread_error:
            raise self._thread_error

    def notify_workers(self) -> None:
        self._notify_senders()
        with self._queue_condition:
            self._queue_condition.notify_all()

    def get_readiness_errors(self) -> list[str]:
        """Return the errors that prevent finding slides or writing their results."""
        errors = [*self.watcher.listing_errors.copy().values(), *self._write_errors.values()]
        if self.watcher.listing_errors and self.settings.delivery.accession_pattern:
            errors.append("no case is ruled out until every watched directory can be listed")
        if (elapsed_s := time.time() - self.last_poll_time) > _POLL_STALL_TIMEOUT_S:
            errors.append(f"the poll of the watched directories is stalled for {elapsed_s:.0f} s")
        return [escape_surrogates(message) for message in errors if message]

    def get_warnings(self) -> list[str]:
        """Return the conditions that need attention, but do not prevent scoring."""
        return [self.scorer.info.gpu_error] if self.scorer.info.gpu_error else []

    def _notify_senders(self) -> None:
        for sender in self.senders:
            sender.wake_event.set()

    def _start_thread(
        self, step: Callable[[Database], float], *, durable: bool = True
    ) -> threading.Thread:
        """Call `step` in a loop. It returns the delay in seconds before its next call."""

        def run_loop() -> None:
            try:
                with self.connect(durable=durable) as database:
                    while not self.stop_event.wait(step(database)):
                        self._database.require_file()
            except Exception as error:  # noqa: BLE001 - Any failed thread must stop the service.
                if not self.stop_event.is_set():
                    self._thread_error = error
                    self.stop_event.set()

        thread = threading.Thread(target=run_loop, name=f"stainline{step.__name__}", daemon=True)
        thread.start()
        return thread

    def _poll_directories(self, database: Database) -> float:
        self.watcher.poll(database)
        self.last_poll_time = time.time()
        self._notify_senders()
        return min(_POLL_INTERVAL_S, max(_MIN_INTERVAL_S, self.settings.settle_s))

    def _enqueue_stable_slides(self, database: Database) -> float:
        if self.queue.enqueue_stable_slides(database):
            self.notify_workers()
            return 0
        return _MIN_INTERVAL_S

    def _score_next_slide(self, database: Database) -> float:
        with self._queue_condition:
            if not (slide := queue.claim_job(database)):
                self._queue_condition.wait(0 if self.stop_event.is_set() else _POLL_INTERVAL_S)
                return 0
        self.processor.process_job(database, slide)
        self.notify_workers()  # A job that must run alone may be waiting for this one.
        return 0

    def _close_cases(self, database: Database) -> float:
        closed_count = self.tracker.close_quiet_cases(database, self.watcher.observation)
        if closed_count:
            self._notify_senders()
        self._refresh_details(database)
        return 0 if closed_count else _MIN_INTERVAL_S

    def _refresh_details(self, database: Database) -> None:
        with self._record_write_error("details"):
            refresh_details(database, self.settings.output_directory)

    def _refresh_table(self, database: Database) -> float:
        start = time.perf_counter()
        with self._record_write_error("table"):
            self.tables.refresh_files(database)
        return max(_MIN_INTERVAL_S, _TABLE_IDLE_RATIO * (time.perf_counter() - start))

    @contextmanager
    def _record_write_error(self, output_name: str) -> Iterator[None]:
        """Report a write error through `/ready`, since a spreadsheet can lock a shared file."""
        message = ""
        try:
            yield
        except (StainlineError, OSError) as error:
            message = str(error)
        if message and message != self._write_errors[output_name]:
            log.warning("%s", message)
        self._write_errors[output_name] = message
