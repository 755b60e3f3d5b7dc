"""One GPU's encoder, whose batches are filled from every stream and slide in progress."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from stainline.engine.common.arrays import Floats, Ints
from stainline.engine.gpu.cuda import ROW_BLOCK_COUNT, Gpu
from stainline.engine.inference.encoder import Encoder


@dataclass
class _Request:
    addresses: Ints
    features: Floats
    taken_count: int = 0
    finished_count: int = 0
    error: Exception | None = None


class SharedEncoder:
    """Thread-safe. It has no thread of its own: a waiting caller runs the oldest tiles."""

    def __init__(
        self, gpu: Gpu, instances: Sequence[tuple[Any, Encoder]], batch_size: int, width: int
    ) -> None:
        """Each of `instances` is a stream, and an encoder that is bound to it."""
        self.gpu, self.instances, self.batch_size, self._width = gpu, instances, batch_size, width
        self._idle_instances, self._requests = [*instances], deque[_Request]()
        self._condition, self._producer_count = threading.Condition(), 0

    @contextmanager
    def expect_tiles(self) -> Iterator[None]:
        """Make a partial batch wait for the tiles that the caller is preparing.

        The caller must not call `encode_tiles` inside this context.
        """
        with self._condition:
            self._producer_count += 1
        try:
            yield
        finally:
            with self._condition:
                self._producer_count -= 1
                self._condition.notify_all()

    def encode_tiles(self, addresses: Ints) -> Floats:
        """Return the float16 features of the complete input tiles at device `addresses`."""
        request = _Request(addresses, np.empty((len(addresses), self._width), np.float16))
        with self._condition:
            self._requests.append(request)
            while request.finished_count < len(addresses):
                if self._is_batch_ready():
                    self._run_next_batch()
                else:
                    self._condition.wait()
        if request.error:
            raise request.error
        return request.features

    def _is_batch_ready(self) -> bool:
        count = sum(len(request.addresses) - request.taken_count for request in self._requests)
        is_idle = not self._producer_count and len(self._idle_instances) == len(self.instances)
        return bool(self._idle_instances) and count >= (1 if is_idle else self.batch_size)

    def _run_next_batch(self) -> None:
        """The caller holds `_condition`, which is released while the GPU runs."""
        parts, count = [], 0
        while self._requests and count < self.batch_size:
            request = self._requests[0]
            taken = min(len(request.addresses) - request.taken_count, self.batch_size - count)
            parts.append((request, slice(request.taken_count, request.taken_count + taken), count))
            request.taken_count, count = request.taken_count + taken, count + taken
            if request.taken_count == len(request.addresses):
                self._requests.popleft()
        instance = self._idle_instances.pop()
        self._condition.release()
        try:
            addresses = np.concatenate([request.addresses[rows] for request, rows, _ in parts])
            features = self._run_encoder(*instance, addresses)
            for request, rows, start in parts:
                request.features[rows] = features[start : start + rows.stop - rows.start]
        except Exception as error:  # noqa: BLE001 - Each request's own thread raises it.
            for request, _, _ in parts:
                request.error = error
        finally:
            self._condition.acquire()
        for request, rows, _ in parts:
            request.finished_count += rows.stop - rows.start
        self._idle_instances.append(instance)
        self._condition.notify_all()

    def _run_encoder(self, stream: Any, encoder: Encoder, addresses: Ints) -> Floats:
        gpu, side_px = self.gpu, encoder.input_px
        with gpu.use_stream(stream):
            tiles = gpu.xp.empty((len(addresses), side_px, side_px, 3), np.uint8)
            table = gpu.upload(addresses, np.uint64)
            gpu.launch_kernel("gather_tiles", (len(tiles), ROW_BLOCK_COUNT), table, side_px, tiles)
            return encoder(tiles)
