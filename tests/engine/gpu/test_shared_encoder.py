"""Batches of the encoder that several threads fill."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stainline.engine.gpu.shared_encoder import SharedEncoder
from stainline.engine.inference.encoder import Encoder


def encode_concurrently(gpu, tile_counts, run_batch):
    """Return the future of each caller. All of the pixels of caller i's tile j are 10 i + j."""
    encoder = Encoder(lambda tiles: [run_batch(tiles.get()[:, 0, 0])], "fp32", 4)
    shared = SharedEncoder(gpu, [(gpu.create_stream(), encoder)], batch_size=8, width=3)
    barrier, has_requested = threading.Barrier(len(tile_counts) + 1), threading.Semaphore(0)
    is_batch_ready = shared._is_batch_ready

    def encode_tiles(caller):
        levels = 10 * caller + np.arange(tile_counts[caller], dtype=np.uint8)
        with gpu.use_stream(stream := gpu.create_stream()):
            tiles = gpu.xp.asarray(levels.repeat(48))
            stream.synchronize()
        barrier.wait()
        return shared.encode_tiles(tiles.data.ptr + 48 * np.arange(len(levels)))

    callers = set()

    def record_request():
        if threading.current_thread() not in callers:
            callers.add(threading.current_thread())
            has_requested.release()
        return is_batch_ready()

    shared._is_batch_ready = record_request
    with ThreadPoolExecutor(len(tile_counts)) as executor, shared.expect_tiles():
        futures = [executor.submit(encode_tiles, caller) for caller in range(len(tile_counts))]
        barrier.wait()
        for _ in tile_counts:
            assert has_requested.acquire(timeout=30)
    return futures


def test_batches_are_filled_across_callers_and_each_gets_its_own_rows(gpu):
    batch_sizes, tile_counts = [], [5, 7, 3, 6]

    def run_batch(features):
        batch_sizes.append(len(features))
        return features

    for caller, future in enumerate(encode_concurrently(gpu, tile_counts, run_batch)):
        expected = 10 * caller + np.arange(tile_counts[caller])
        assert future.result().tolist() == expected[:, None].repeat(3, axis=1).tolist()
    assert batch_sizes == [8, 8, 5]


def test_an_error_reaches_every_caller_in_the_batch(gpu):
    def run_batch(_):
        raise RuntimeError("out of memory")

    for future in encode_concurrently(gpu, [2, 3], run_batch):
        with pytest.raises(RuntimeError, match="out of memory"):
            future.result()
