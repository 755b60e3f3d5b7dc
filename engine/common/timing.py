"""Per-stage timing and progress callbacks."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

ProgressCallback = Callable[[int, int], None]
"""Receives the number of processed candidate tiles and the total number."""

QUEUE_STAGE = "queue"
"""The stage in which an input waits for a shared resource. Its `seconds` exclude this stage."""


class StageTimer:
    """Seconds spent in each named stage, summed over threads."""

    def __init__(
        self,
        on_stage: Callable[[str], None] = lambda _: None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._lock, self._on_stage, self._clock = threading.Lock(), on_stage, clock

    def send_heartbeat(self, stage: str) -> None:
        """Report progress inside a `stage` that may last longer than the stall timeout."""
        self._on_stage(stage)

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        self._on_stage(stage)
        start = self._clock()
        try:
            yield
        finally:
            with self._lock:
                self.seconds[stage] += self._clock() - start
