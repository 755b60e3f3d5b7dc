"""Prometheus metrics. Counts come from the database, so a restart does not reset them."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from prometheus_client import PROCESS_COLLECTOR, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily

from stainline import __version__
from stainline.service import drift, views
from stainline.service.core import Service
from stainline.service.database import Database
from stainline.service.delivery.backlog import MessageState, list_backlogs

_OLDEST_JOB_QUERY = "SELECT min(since) FROM slides WHERE state IN ('queued', 'scoring')"


@dataclass(frozen=True)
class ServiceCollector:
    service: Service
    database: Database

    def collect(self) -> Iterator[Metric]:
        database, info = self.database, self.service.scorer.info
        yield from PROCESS_COLLECTOR.collect()
        labels = {"version": __version__, "bundle": info.digest, "backend": info.backend}
        yield InfoMetricFamily("stainline", "Version, bundle and back end.", labels)
        counts = {(state,): n for state, n in views.count_slides_by_state(database).items()}
        yield _build_gauge("slides", "Slides by state.", counts, "state")
        result_count = database.fetch_value("SELECT max(id) FROM results") or 0
        yield CounterMetricFamily("stainline_results", "All stored results.", result_count)
        open_count = database.fetch_value("SELECT count(*) FROM open_cases")
        yield GaugeMetricFamily("stainline_open_cases", "Cases that are open.", open_count)
        oldest_time = database.fetch_value(_OLDEST_JOB_QUERY)
        age_s = time.time() - oldest_time if oldest_time else 0
        yield GaugeMetricFamily("stainline_queue_oldest_seconds", "Longest queue time.", age_s)
        is_ready = not self.service.get_readiness_errors()
        yield GaugeMetricFamily("stainline_ready", "1 if /ready gives 200.", is_ready)

        backlogs = list_backlogs(database)
        backlog = {(b.channel, s): getattr(b, s) for b in backlogs for s in get_args(MessageState)}
        yield _build_gauge("undelivered", "Undelivered messages.", backlog, "channel", "state")
        ages = {(each.channel,): each.oldest_s for each in backlogs}
        yield _build_gauge("undelivered_oldest_seconds", "Age of the oldest.", ages, "channel")

        periods = drift.list_periods(database)
        alarm_counts = Counter(alarm.scanner for alarm in drift.list_alarms(database))
        alarms = {(each.scanner,): alarm_counts[each.scanner] for each in periods}
        yield _build_gauge("drift_alarms", "Measures that have drifted.", alarms, "scanner")
        remaining = {(each.scanner,): each.remaining_warmup_count for each in periods}
        help_text = "Slides until an alarm is possible."
        yield _build_gauge("drift_slides_until_watched", help_text, remaining, "scanner")


def _build_gauge(name: str, help_text: str, values: Mapping[Any, float], *labels: str) -> Metric:
    family = GaugeMetricFamily(f"stainline_{name}", help_text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
