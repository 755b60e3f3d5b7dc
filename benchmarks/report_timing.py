"""The time and size of one slide's report, without Grad-CAM."""

import statistics
import subprocess
import sys
import timeit
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from stainline.benchmarks.synthetic.slides import prepare_benchmark_slides
from stainline.engine.common.errors import StainlineError
from stainline.engine.scoring.batch import score_batch
from stainline.engine.scoring.scorer import Scorer


@dataclass(frozen=True)
class ReportTimingRow:
    slide: str
    mpp: float
    tiles: int | None
    median_s: float
    """Median time of the whole command, including starting Python and hashing the slide."""
    page_mb: float
    all_files_mb: float


def measure_reports(
    bundle: Path, slides: Sequence[Path], *, tile_count: int, repeats: int
) -> list[ReportTimingRow]:
    with prepare_benchmark_slides(slides, tile_count) as paths, Scorer(bundle) as scorer:
        return [_measure_report(scorer, path, repeats) for path in paths]


def _measure_report(scorer: Scorer, slide: Path, repeats: int) -> ReportTimingRow:
    with TemporaryDirectory() as directory:
        [result] = score_batch(scorer, [slide], Path(directory))
        if not result.ok:  # Its page would have no heatmaps, so the time would be too low.
            raise StainlineError(f"{slide} gets no call: {result.reason}")
        command = [sys.executable, "-m", "stainline", "report", directory]
        run_report = partial(subprocess.run, command, check=True, capture_output=True)
        median_s = statistics.median(timeit.repeat(run_report, number=1, repeat=repeats))
        sizes = {file: file.stat().st_size / 1e6 for file in Path(directory, "report").iterdir()}
    page_mb = max(size for file, size in sizes.items() if file.suffix == ".html")
    mpp, total_mb = result.typed_provenance.mpp, sum(sizes.values())
    assert mpp
    return ReportTimingRow(result.slide, mpp[0], result.tiles, median_s, page_mb, total_mb)
