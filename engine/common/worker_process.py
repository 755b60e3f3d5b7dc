"""A child process that runs the code which decodes slides, so that a crash or hang ends only it.

Parent and child exchange pickles over the child's standard input and output. Unlike
`multiprocessing`, this never imports the user's script a second time.
"""

import itertools
import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from logging.handlers import QueueHandler
from typing import IO, Any, Concatenate, Literal, cast

from stainline.engine.common.errors import StainlineError
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.common.timing import QUEUE_STAGE, ProgressCallback, StageTimer

DEFAULT_STALL_TIMEOUT_S = 60.0

_HEARTBEAT_INTERVAL_S = 0.1
_EXIT_TIMEOUT_S = 5

type _Message = tuple[Literal["stage", "progress", "item", "return", "error", "lost"], Any]
_LOST_MESSAGE: _Message = ("lost", None)


class WorkerLostError(StainlineError):
    """The process ended during a call."""

    code = ReasonCode.WORKER_LOST


@dataclass(frozen=True)
class Monitor:
    """The first argument of a function that runs in the worker. Each use of it is a heartbeat."""

    timer: StageTimer
    """In `QUEUE_STAGE`, the stall timeout is suspended."""
    progress: ProgressCallback


class WorkerProcess:
    """One child process. Threads may share it, and each call runs on a thread of its own."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as worker; worker.serve_calls()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(sys.path),
                "OPENBLAS_NUM_THREADS": "1",  # BLAS's threads would spin against the encoder's.
            },
        )
        self._requests = _Pipe(self._process.stdin)
        self._reply_queues: dict[int, queue.SimpleQueue[_Message]] = {}
        self._call_ids = itertools.count()
        self.exit_cause = ""
        """Empty while the process runs; then a phrase such as "crashed (Segmentation fault)"."""
        threading.Thread(target=self._route_replies, name="stainline-worker", daemon=True).start()

    def call[T](
        self,
        function: Callable[[Monitor], T],
        *,
        stall_timeout_s: float | None,
        progress: ProgressCallback | None = None,
    ) -> T:
        """Run `function`, which must be picklable, in the child.

        Kills the child and raises `WorkerLostError` after `stall_timeout_s` without a heartbeat.
        """
        [result] = self.iterate(
            partial(_yield_result, function), stall_timeout_s=stall_timeout_s, progress=progress
        )
        return result

    def iterate[T](
        self,
        function: Callable[[Monitor], Iterator[T]],
        *,
        stall_timeout_s: float | None,
        progress: ProgressCallback | None = None,
    ) -> Generator[T]:
        """Like `call`, for a generator function."""
        call_id, timeout_s = next(self._call_ids), stall_timeout_s
        replies = self._reply_queues[call_id] = queue.SimpleQueue()
        try:
            self._requests.send(call_id, function)
            while True:
                kind, value = _LOST_MESSAGE if self.exit_cause else replies.get(timeout=timeout_s)
                timeout_s = None if kind == "stage" and value == QUEUE_STAGE else stall_timeout_s
                if kind == "item":
                    yield value
                elif kind == "progress" and progress:
                    progress(*value)
                elif kind in ("return", "error", "lost"):
                    break
        except queue.Empty:
            self._kill(f"made no progress for {stall_timeout_s:g} s")
            kind = "lost"
        except BaseException:  # Ctrl-C, or an abandoned iterator: no caller would detect a hang.
            self._kill("was interrupted")
            raise
        finally:
            del self._reply_queues[call_id]
        if kind == "lost":
            raise WorkerLostError(f"the decoder {self.exit_cause}")
        if kind == "error":
            raise value

    def close(self) -> None:
        self._kill("was closed")
        with suppress(subprocess.TimeoutExpired):  # A read from a dead share ignores SIGKILL.
            self._process.wait(_EXIT_TIMEOUT_S)

    def _kill(self, cause: str) -> None:
        """The child writes no output files, so it needs no clean shutdown."""
        self.exit_cause = self.exit_cause or cause
        self._process.kill()
        for reply_queue in list(self._reply_queues.values()):
            reply_queue.put(_LOST_MESSAGE)

    def _route_replies(self) -> None:
        assert self._process.stdout
        with suppress(OSError), self._process as process:
            try:
                while True:
                    call_id, kind, value = pickle.load(self._process.stdout)
                    if kind == "log":
                        if (log := logging.getLogger(value.name)).isEnabledFor(value.levelno):
                            log.handle(value)
                    elif reply_queue := self._reply_queues.get(call_id):
                        reply_queue.put((kind, value))
            except (EOFError, pickle.UnpicklingError):  # The child has ended.
                pass
            except Exception as error:  # noqa: BLE001 - No caller may be left waiting.
                self._kill(f"sent a reply that cannot be read ({error})")
            code = process.wait()
            self._kill(f"crashed ({signal.strsignal(-code) if code < 0 else f'exit code {code}'})")


class IsolatedDecoder:
    """A worker for commands that decode slides without scoring them, such as `report`.

    It starts on the first call, is replaced after a crash or hang, and ends with this object. Give
    it absolute paths. A call that ends the worker raises `WorkerLostError` and is not retried.
    """

    def __init__(self) -> None:
        self._worker: WorkerProcess | None = None
        self._lock = threading.Lock()

    def call[**P, T](
        self, function: Callable[Concatenate[Monitor, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        bound = partial(_call_with_monitor, function, args, kwargs)
        return cast(T, self._get_worker().call(bound, stall_timeout_s=DEFAULT_STALL_TIMEOUT_S))

    def iterate[**P, T](
        self,
        function: Callable[Concatenate[Monitor, P], Iterator[T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Generator[T]:
        bound = partial(_call_with_monitor, function, args, kwargs)
        return self._get_worker().iterate(bound, stall_timeout_s=DEFAULT_STALL_TIMEOUT_S)

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def _get_worker(self) -> WorkerProcess:
        with self._lock:
            if not self._worker or self._worker.exit_cause:
                self._worker = WorkerProcess()
                weakref.finalize(self, self._worker.close)
            return self._worker


class _Pipe:
    def __init__(self, stream: IO[bytes] | None) -> None:
        assert stream
        self._stream, self._lock = stream, threading.Lock()

    def send(self, *message: object) -> None:
        """Ignores a closed pipe, which the reader at this end detects."""
        with self._lock, suppress(OSError, ValueError):
            pickle.dump(message, self._stream, pickle.HIGHEST_PROTOCOL)
            self._stream.flush()

    def put_nowait(self, record: logging.LogRecord) -> None:
        """The queue interface that `QueueHandler` needs."""
        self.send(None, "log", record)


# The rest runs in the child.


def serve_calls() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    replies = _Pipe(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # A library's standard output must not corrupt the replies.
    log = logging.getLogger("stainline")
    log.setLevel(logging.DEBUG)
    log.addHandler(QueueHandler(cast(Any, replies)))
    log.propagate = False

    def run_call(call_id: int, function: Callable[[Monitor], Iterator[object]]) -> None:
        send = partial(replies.send, call_id)
        try:
            for item in function(_create_monitor(send)):
                send("item", item)
            send("return", None)
        except Exception as error:
            log.debug("The call to %s failed", function, exc_info=True)
            is_user_error = isinstance(error, StainlineError)
            send(
                "error",
                error if is_user_error else StainlineError(f"{type(error).__name__}: {error}"),
            )

    with suppress(EOFError):
        while True:
            threading.Thread(target=run_call, args=pickle.load(sys.stdin.buffer)).start()
    os._exit(0)  # The parent has exited, and a hung thread must not keep this process alive.


def _yield_result[T](function: Callable[[Monitor], T], monitor: Monitor) -> Iterator[T]:
    yield function(monitor)


def _call_with_monitor(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], monitor: Monitor
) -> Any:
    return function(monitor, *args, **kwargs)


def _create_monitor(send: Callable[..., None]) -> Monitor:
    next_heartbeat = 0.0

    def send_heartbeat(stage: str) -> None:
        nonlocal next_heartbeat
        if stage == QUEUE_STAGE or time.monotonic() > next_heartbeat:
            send("stage", stage)
            next_heartbeat = (
                0.0 if stage == QUEUE_STAGE else time.monotonic() + _HEARTBEAT_INTERVAL_S
            )

    return Monitor(StageTimer(send_heartbeat), lambda *counts: send("progress", counts))
