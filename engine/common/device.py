"""Parsing of `--device` and `--workers`."""

import os
import re
from dataclasses import dataclass

from stainline.engine.common.choices import DEVICE_PATTERN
from stainline.engine.common.errors import StainlineError


@dataclass(frozen=True)
class DeviceSpec:
    kind: str
    """auto, cpu or cuda."""
    gpu_index: int | None
    """None selects every GPU."""
    worker_count: int


def parse_device(name: str = "auto", workers: int | None = None) -> DeviceSpec:
    if not re.fullmatch(DEVICE_PATTERN, name):
        raise StainlineError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    if workers is not None and workers < 1:
        raise StainlineError(f"workers must be at least 1, not {workers}")
    kind, _, index = name.partition(":")
    return DeviceSpec(kind, int(index) if index else None, workers or count_usable_cores())


def count_usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
