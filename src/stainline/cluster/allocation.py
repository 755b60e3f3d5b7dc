"""Joining a Ray cluster, and dividing its nodes among workers."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from stainline.engine.common import optional_imports
from stainline.engine.common.device import parse_device
from stainline.engine.common.errors import StainlineError

_CONNECT_TIMEOUT_S = 5


@dataclass(frozen=True)
class WorkerAllocation:
    """The part of a node's resources that one worker reserves."""

    node_id: str
    node_name: str
    core_count: int
    gpu_count: int


def connect_to_ray(address: str) -> Any:
    """Connect to the head node at `address` (HOST:PORT), and return the `ray` module."""
    # By default, Ray retries a wrong port, such as the dashboard's, for many minutes.
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")
    os.environ.setdefault("RAY_py_gcs_connect_timeout_s", str(_CONNECT_TIMEOUT_S))
    ray = optional_imports.import_optional("ray")
    try:
        url = urlsplit(f"//{address}")
        if not (url.hostname and url.port) or url.path:
            raise ValueError("it is not HOST:PORT")
        socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_S).close()
    except (OSError, ValueError) as error:
        raise StainlineError(
            f"no Ray cluster answers at {address} ({error}); "
            "give the address that `ray start --head` printed"
        ) from error
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise StainlineError(
            f"cannot join a Ray cluster at {address} ({error}); "
            "check the port, and run this on one of its nodes, with the same Ray and Python"
        ) from error
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, sigterm_handler)  # Ray installs its own handler.
    return ray


def allocate_workers(
    nodes: Sequence[Mapping[str, Any]], device: str, workers: int | None
) -> list[WorkerAllocation]:
    """Allocate one worker per GPU of `nodes`; on CPUs, one per node or per `workers` cores."""
    requested = parse_device(device, workers)
    if requested.gpu_index is not None:
        raise StainlineError(f"Ray gives each worker its GPU; use --device cuda, not {device}")
    usable = [node for node in nodes if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
    on_gpus = requested.kind == "cuda" or (
        requested.kind == "auto" and any(node["Resources"].get("GPU") for node in usable)
    )
    allocations = []
    for node in usable:
        core_count, gpu_count = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
        count = gpu_count if on_gpus else max(1, core_count // (workers or core_count))
        name = f"{node['NodeManagerHostname']} ({node['NodeName']})"
        for _ in range(count):
            allocations.append(
                WorkerAllocation(node["NodeID"], name, core_count // count, int(on_gpus))
            )
    if not allocations:
        raise StainlineError(f"no node of the Ray cluster offers {'a GPU' if on_gpus else 'a CPU'}")
    return allocations
