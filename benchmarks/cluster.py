"""The overhead of Ray: `score` in one process, and on two nodes that share the same cores."""

import logging
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from stainline.benchmarks.local_ray import RAY_ADDRESS, LocalRayCluster, open_local_cluster
from stainline.benchmarks.synthetic.slides import prepare_benchmark_slides
from stainline.engine.common.device import count_usable_cores
from stainline.engine.common.errors import StainlineError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClusterOverheadRow:
    slide: str
    contender: str
    command_s: float
    """Median time of the whole command, including joining the cluster and loading the model."""
    scoring_s: float
    """Median time from the end of model loading until the tables are written."""
    command_overhead_percent: float
    scoring_overhead_percent: float
    runs_s: list[tuple[float, float]]


def measure_cluster_overhead(
    bundle: Path,
    slides: Sequence[Path],
    *,
    tile_count: int,
    copy_count: int,
    repeats: int,
    precision: str,
) -> list[ClusterOverheadRow]:
    """Alternate the two modes. Ray's servers run throughout, as they do on a real cluster."""
    core_count = max(1, count_usable_cores() // 2)
    mode_options = {
        "one process": ["--workers", str(2 * core_count)],
        "two Ray nodes": ["--ray", RAY_ADDRESS],
    }
    with (
        prepare_benchmark_slides(slides, tile_count) as paths,
        TemporaryDirectory() as work_directory,
        open_local_cluster() as cluster,
    ):
        input_directory, output_directory = Path(work_directory, "in"), Path(work_directory, "out")
        input_directory.mkdir()
        for index, path in enumerate(paths * copy_count):
            (input_directory / f"{index}-{path.name}").symlink_to(path.absolute())
        for _ in range(2):
            cluster.add_node(core_count)
        score = ["score", bundle, input_directory, "-o", output_directory]
        score += ["--device", "cpu", "--precision", precision]
        runs: dict[str, list[tuple[float, float]]] = {name: [] for name in mode_options}
        for name in list(mode_options) * repeats:
            runs[name].append(_time_command(cluster, [*score, *mode_options[name]]))
            log.info("%s: %.1f s, of which scoring %.1f s", name, *runs[name][-1])
            shutil.rmtree(output_directory)
    return _build_rows(f"{len(paths) * copy_count} slides", runs)


def _time_command(cluster: LocalRayCluster, arguments: Sequence[object]) -> tuple[float, float]:
    start = time.perf_counter()
    process = cluster.start_python("-m", "stainline", *arguments)
    lines = [(time.perf_counter(), line) for line in process.stdout or ()]
    process.wait()
    command_s = time.perf_counter() - start
    ready_time, end_time = (
        next((timestamp for timestamp, line in lines if marker in line), None)
        for marker in ("Running on", " 0 failed; results are in")
    )
    if not (ready_time and end_time):
        raise StainlineError(f"`score` failed: {''.join(line for _, line in lines[-10:])}")
    return command_s, end_time - ready_time


def _build_rows(
    batch: str, runs: Mapping[str, list[tuple[float, float]]]
) -> list[ClusterOverheadRow]:
    medians = {name: [*map(median, zip(*times, strict=True))] for name, times in runs.items()}
    baseline = medians["one process"]
    return [
        ClusterOverheadRow(
            batch,
            name,
            command_s,
            scoring_s,
            100 * (command_s / baseline[0] - 1),
            100 * (scoring_s / baseline[1] - 1),
            runs[name],
        )
        for name, (command_s, scoring_s) in medians.items()
    ]
