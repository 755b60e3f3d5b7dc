"""Worker threads behind a bounded queue. The expensive calls all release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait


class ThreadPool:
    def __init__(self, worker_count: int, *, backlog: int, detach: bool = False) -> None:
        """With `detach`, a `map` that ends early does not wait for its running jobs."""
        self._executor = ThreadPoolExecutor(worker_count, thread_name_prefix="stainline")
        self.worker_count, self._backlog, self._detach = worker_count, backlog, detach

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yield results in order, with at most `backlog` jobs queued, running or uncollected."""
        pending: deque[Future[R]] = deque()

        def pop_oldest_result() -> R:
            result = pending[0].result()  # It stays pending if this wait is interrupted.
            pending.popleft()
            return result

        try:
            for item in items:
                if len(pending) == self._backlog:
                    yield pop_oldest_result()
                pending.append(self._executor.submit(function, item))
            while pending:
                yield pop_oldest_result()
        finally:
            running = [future for future in pending if not future.cancel()]
            if not self._detach:  # The caller is about to close the files that they read.
                wait(running)

    def close(self) -> None:
        self._executor.shutdown(wait=not self._detach, cancel_futures=True)
