"""Drift monitoring, which compares each scanner's recent slides with its calibration period.

No query's cost grows with the number of results.
"""

import logging
import time
from dataclasses import dataclass

import numpy as np

from stainline.engine.results.result import SlideResult
from stainline.service import drift_measures
from stainline.service.database import Database
from stainline.service.drift_measures import PERIOD_SLIDE_COUNT, WINDOW_SIZES, DriftMeasure

log = logging.getLogger(__name__)

_STORAGE_DTYPE = np.dtype("<f8")


@dataclass(frozen=True)
class Alarm:
    scanner: str
    measure: str
    since: float
    """Seconds since 1970."""
    usual: float
    """The calibration period's median, or its rate."""
    recent: float
    recent_slides: int

    @property
    def detail(self) -> str:
        return (
            f"{self.measure} is {self.recent:.3g} over the last {self.recent_slides} slides, "
            f"and was {self.usual:.3g} in the calibration period"
        )


@dataclass(frozen=True)
class Period:
    scanner: str
    started: float
    slides: int
    """The number of slides since `started`."""

    @property
    def remaining_warmup_count(self) -> int:
        """The number of further slides that are needed before an alarm is possible."""
        return max(PERIOD_SLIDE_COUNT + min(WINDOW_SIZES) - self.slides, 0)


def list_alarms(database: Database) -> list[Alarm]:
    rows = database.fetch_rows(
        "SELECT scanner, measure, alarm_since, usual, recent, recent_slides "
        "FROM drift_periods JOIN drift_measures ON period = id "
        "WHERE ended IS NULL AND alarm_since IS NOT NULL ORDER BY scanner, measure"
    )
    return [Alarm(*row) for row in rows]


def list_periods(database: Database) -> list[Period]:
    query = "SELECT scanner, started, slides FROM drift_periods WHERE ended IS NULL ORDER BY 1"
    return [Period(*row) for row in database.fetch_rows(query)]


def restart_period(database: Database, scanner: str) -> bool:
    """End the period and the alarms of `scanner`. Returns False if it has no current period."""
    query = "UPDATE drift_periods SET ended = ? WHERE scanner = ? AND ended IS NULL"
    return database.execute(query, time.time(), scanner) > 0


def record_result(
    database: Database, result_id: int, result: SlideResult, *, supersedes: int | None = None
) -> None:
    """Add a result's readings, in the transaction that stores it.

    A slide counts once in a period, with its first readable scan. If a rescan replaced that
    reading, a scanner that blurs every second slide would not be detected.
    """
    query = "SELECT period FROM drift_counted WHERE result_id = ?"
    period = counted_period = database.fetch_value(query, supersedes)
    provenance = result.typed_provenance
    scanner = " ".join(filter(None, (provenance.slide_format, provenance.scanner))) or "unknown"
    if result.status != "failed" and not result.is_excluded:
        period = _get_or_create_period(database, scanner, provenance.bundle_digest or "")
    if period != counted_period:
        database.execute("UPDATE drift_periods SET slides = slides + 1 WHERE id = ?", period)
        for measure, value in drift_measures.compute_readings(result).items():
            _append_reading(database, period, scanner, measure, value)
    database.execute("INSERT INTO drift_counted VALUES (?, ?)", result_id, period)


def _get_or_create_period(database: Database, scanner: str, bundle: str) -> int:
    query = "SELECT id FROM drift_periods WHERE scanner = ? AND bundle = ? AND ended IS NULL"
    if period := database.fetch_value(query, scanner, bundle):
        return period
    restart_period(database, scanner)
    return database.insert_row("drift_periods", scanner=scanner, bundle=bundle, started=time.time())


def _append_reading(
    database: Database, period: int, scanner: str, measure: DriftMeasure, value: float
) -> None:
    query = "SELECT alarm_since, readings FROM drift_measures WHERE period = ? AND measure = ?"
    alarm_since, stored = database.fetch_row(query, period, measure.name) or (None, b"")
    values = np.append(np.frombuffer(stored, _STORAGE_DTYPE), value)
    baseline, later = values[:PERIOD_SLIDE_COUNT], values[PERIOD_SLIDE_COUNT:][-max(WINDOW_SIZES) :]
    usual = recent = window = None
    if len(later) >= min(WINDOW_SIZES):
        deviations = abs(drift_measures.compute_deviations(measure.kind, baseline, later)[:, -1])
        window = WINDOW_SIZES[deviations.argmax()]
        centre = np.mean if measure.kind == "rate" else np.median
        usual, recent = float(centre(baseline)), float(centre(later[-window:]))
        if alarm_since is None and deviations.max() >= 1:
            alarm_since = time.time()
            log.warning("Drift on %s: %s is %.3g, from %.3g", scanner, measure.name, recent, usual)
        elif alarm_since is not None and deviations.max() < drift_measures.ALARM_CLEAR_RATIO:
            alarm_since = None
            log.info("Drift on %s has ended: %s is back to its usual value", scanner, measure.name)
    encoded = np.concatenate([baseline, later], dtype=_STORAGE_DTYPE).tobytes()
    query = "INSERT OR REPLACE INTO drift_measures VALUES (?, ?, ?, ?, ?, ?, ?)"
    database.execute(query, period, measure.name, alarm_since, usual, recent, window, encoded)
