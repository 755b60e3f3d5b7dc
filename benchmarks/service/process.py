"""`stainline serve` as a child process, and a client for it."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil

from stainline.engine.common.errors import StainlineError

ServiceMetrics = dict[str, float]


@dataclass
class ServiceBenchmark:
    """The options of `bench service`, and the empty `directory` in which one part runs."""

    bundle: Path
    directory: Path
    scorer_options: Mapping[str, Any]
    slide_count: int
    kill_count: int
    stored_count: int
    tile_count: int
    repeats: int

    def __post_init__(self) -> None:
        self.watch_directory = self.directory / "scanner"
        self.output_directory = self.directory / "out"
        self.watch_directory.mkdir()

    def build_command(self, name: str, *arguments: object) -> list[str]:
        command = [sys.executable, "-m", "stainline", name, self.bundle, *arguments]
        command += [f"--{k}={v}" for k, v in self.scorer_options.items() if v is not None]
        return list(map(str, command))

    @contextmanager
    def run_service(self, *flags: str) -> Iterator["ServiceProcess"]:
        directories = ["--watch", self.watch_directory, "-o", self.output_directory]
        command = self.build_command("serve", *directories, "--port=0", *flags)
        log_path = self.directory / "service.log"
        with log_path.open("wb") as log, subprocess.Popen(command, stderr=log) as process:
            try:
                yield ServiceProcess(process, log_path)
            finally:
                process.terminate()


def wait_until[T](
    condition: Callable[[], T | None], *, timeout_s: float = 600, poll_interval_s: float = 0.05
) -> T:
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise StainlineError(f"timed out after {timeout_s:g} s while waiting for the service")
        time.sleep(poll_interval_s)
    return value


@dataclass
class ServiceProcess:
    process: subprocess.Popen[bytes]
    log_path: Path

    @cached_property
    def port(self) -> int:
        """The listening port. It blocks until the service has logged its URL."""
        return int(wait_until(self._find_logged_url)[1])

    def get_bytes(self, path: str) -> bytes:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            connection.request("GET", path)
            if (response := connection.getresponse()).status != 200:
                raise StainlineError(f"{path} gave {response.status}: {response.read()!r}")
            return response.read()

    def get_json(self, path: str) -> Any:
        return json.loads(self.get_bytes(f"/api/v1/{path}"))

    def get_metric(self, name: str) -> float:
        """Return the sum of the metric `name` over all its labels."""
        lines = self.get_bytes("/metrics").decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if re.match(rf"{name}[ {{]", line))

    def get_result_count(self) -> int:
        return int(self.get_metric("stainline_results_total"))

    def wait_for_results(self, result_count: int, *, poll_interval_s: float = 0.05) -> None:
        wait_until(lambda: self.get_result_count() >= result_count, poll_interval_s=poll_interval_s)

    def get_memory_mb(self) -> float:
        """Return the resident memory of the service and its worker."""
        parent = psutil.Process(self.process.pid)
        return sum(each.memory_info().rss for each in (parent, *parent.children())) / 1e6

    def kill(self) -> None:
        """Send SIGKILL to the service only. Its worker must detect that and exit."""
        self.process.kill()
        self.process.wait()

    def _find_logged_url(self) -> re.Match[str] | None:
        text = self.log_path.read_text(errors="replace")
        if self.process.poll() is not None:
            raise StainlineError(f"the service ended: {text}")
        return re.search(r"http://127\.0\.0\.1:(\d+)/", text)
