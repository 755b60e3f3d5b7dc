"""Drift's false alarms and delays, on streams drawn from slides that the engine scored."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from msgspec.structs import replace
from PIL import Image

from stainline.engine.common.arrays import Floats, Pixels
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.inputs.discovery import find_sources
from stainline.engine.results.cases import decide_slide
from stainline.engine.results.result import SlideResult
from stainline.engine.scoring.in_process import InProcessScorer
from stainline.engine.slides.tiles import read_tile_image
from stainline.service.drift_measures import (
    PERIOD_SLIDE_COUNT,
    STAIN_VECTORS,
    WINDOW_SIZES,
    DriftMeasure,
    compute_deviations,
    compute_readings,
)

_STAINING_SD = 0.1
_SLIDES_PER_DAY = 20
_POST_CHANGE_SLIDE_COUNT = 1000


@dataclass(frozen=True)
class Perturbation:
    haematoxylin_gain: float = 1.0
    eosin_gain: float = 1.0
    blur_px: float = 0.0


@dataclass(frozen=True)
class StreamConfig:
    day_sd: float = 0.0
    """The standard deviation of a day's stain and focus offset, relative to that of slides."""
    max_slides_per_case: int = 1
    """A case has 1 to this many slides, with identical readings as the worst case."""


PERTURBATIONS = {
    "eosin 10% weaker": Perturbation(eosin_gain=0.9),
    "eosin 20% weaker": Perturbation(eosin_gain=0.8),
    "eosin 30% weaker": Perturbation(eosin_gain=0.7),
    "haematoxylin 30% stronger": Perturbation(haematoxylin_gain=1.3),
    "blur of 0.6 px": Perturbation(blur_px=0.6),
}
STREAM_CONFIGS = {
    "independent slides": StreamConfig(),
    "days differ by 0.3 SD": StreamConfig(day_sd=0.3),
    "days differ by 0.5 SD": StreamConfig(day_sd=0.5),
    "days differ by 1 SD": StreamConfig(day_sd=1),
    "1 to 3 slides a case": StreamConfig(max_slides_per_case=3),
}


@dataclass(frozen=True)
class DriftScenarioResult:
    name: str
    is_perturbed: bool
    alarm_delays: Floats
    """For each stream, the slides until an alarm, from the change or the period's end; or inf."""


def simulate_drift(
    bundle: Path, tile_directory: Path, *, stream_count: int, slide_count: int
) -> Iterator[DriftScenarioResult]:
    """`tile_directory` contains a directory of tile images for each slide."""
    slide_files = [
        source.files for source in find_sources([tile_directory]) if source.kind == "tiles"
    ]
    if len(slide_files) < 2:
        raise StainlineError(
            f"{tile_directory} needs a directory of tile images for each of 2 or more slides"
        )
    random = np.random.default_rng(0)
    with InProcessScorer(bundle, tumour_confirmed=True) as scorer:

        def measure_population(perturbation: Perturbation) -> list[dict[DriftMeasure, float]]:
            images = ([read_tile_image(file)[0] for file in files] for files in slide_files)
            return list(map(compute_readings, score_perturbed_slides(scorer, images, perturbation)))

        baseline = measure_population(Perturbation())
        measures = [measure for measure in baseline[0] if all(measure in each for each in baseline)]
        before = _build_measure_matrix(baseline, measures)
        for name, config in STREAM_CONFIGS.items():
            streams = (
                _sample_stream(before, measures, config, slide_count, random)
                for _ in range(stream_count)
            )
            delays = [compute_alarm_delay(measures, s, PERIOD_SLIDE_COUNT) for s in streams]
            yield DriftScenarioResult(name, False, np.array(delays))
        change_index = PERIOD_SLIDE_COUNT + max(WINDOW_SIZES)
        for name, perturbation in PERTURBATIONS.items():
            after = _build_measure_matrix(measure_population(perturbation), measures)
            parts = ((before, change_index), (after, _POST_CHANGE_SLIDE_COUNT))
            streams = (
                np.vstack([random.choice(*part) for part in parts]) for _ in range(stream_count)
            )
            delays = [compute_alarm_delay(measures, s, change_index) for s in streams]
            yield DriftScenarioResult(name, True, np.array(delays))


def score_perturbed_slides(
    scorer: InProcessScorer, slides: Iterable[Sequence[Pixels]], perturbation: Perturbation
) -> Iterator[SlideResult]:
    """Score each slide with random stain gains, since public tiles are often normalised already.

    A few tiles are too little tissue for a call, so only the tissue check of QC is overridden.
    """
    random = np.random.default_rng(0)
    for images in slides:
        median_gains = (perturbation.haematoxylin_gain, perturbation.eosin_gain)
        gains = random.lognormal(0, _STAINING_SD, 2) * median_gains
        with TemporaryDirectory() as directory:
            for index, image in enumerate(images):
                pixels = _restain_image(image, gains, perturbation.blur_px)
                Image.fromarray(pixels).save(Path(directory, f"{index}.bmp"))
            result = scorer.score(directory)
        if result.qc and result.qc.failure and result.qc.failure.check == "tissue" and result.bags:
            waived = replace(result, status="scored", reason_codes=(ReasonCode.QC_OFF,))
            result = decide_slide(replace(waived, tumour_confirmed=True))
        yield result


def compute_alarm_delay(
    measures: Sequence[DriftMeasure], stream: Floats, start_index: int
) -> float:
    """Count the slides from row `start_index` to the first alarm. Each column is a measure."""
    period, later = stream[:PERIOD_SLIDE_COUNT], stream[PERIOD_SLIDE_COUNT:]
    offset = start_index - PERIOD_SLIDE_COUNT
    deviations = [
        compute_deviations(measure.kind, period_column, later_column)[:, offset:]
        for measure, period_column, later_column in zip(measures, period.T, later.T, strict=True)
    ]
    alarmed = (np.abs(deviations) >= 1).any(axis=(0, 1))
    return float(alarmed.argmax() + 1) if alarmed.any() else np.inf


def _restain_image(image: Pixels, gains: Floats, blur_px: float) -> Pixels:
    amounts = -np.log(image.clip(1) / np.float32(255)) @ np.linalg.pinv(STAIN_VECTORS)
    pixels = image * np.exp(-(amounts * (gains - 1).astype(np.float32)) @ STAIN_VECTORS)
    blurred = cv2.GaussianBlur(pixels, (0, 0), blur_px) if blur_px else pixels
    return blurred.clip(0, 255).round().astype(np.uint8)


def _build_measure_matrix(
    slides: Sequence[dict[DriftMeasure, float]], measures: Sequence[DriftMeasure]
) -> Floats:
    """Omit slides that lack a measure because QC rejected them, which can only delay an alarm."""
    complete = (slide for slide in slides if {*measures} <= {*slide})
    return np.array([[slide[measure] for measure in measures] for slide in complete])


def _sample_stream(
    table: Floats,
    measures: Sequence[DriftMeasure],
    config: StreamConfig,
    slide_count: int,
    random: np.random.Generator,
) -> Floats:
    count = PERIOD_SLIDE_COUNT + slide_count
    repeats = random.integers(1, config.max_slides_per_case + 1, count)
    days = random.normal(0, config.day_sd, (count // _SLIDES_PER_DAY + 1, len(measures)))
    days *= table.std(axis=0) * [measure.kind == "appearance" for measure in measures]
    sampled = random.choice(table, count).repeat(repeats, axis=0)[:count]
    return sampled + days.repeat(_SLIDES_PER_DAY, axis=0)[:count]
