"""Progress bars and per-input lines on stderr, and the lines of `--json` on stdout."""

import json
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from stainline.cli.terminal import escape_control_characters
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.results.cases import CaseResult
from stainline.engine.results.result import SlideResult, join_text
from stainline.engine.scoring.batch_runner import BatchObserver

log = logging.getLogger(__name__)


def _create_progress() -> Progress:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),
        disable=not (console.is_terminal and log.isEnabledFor(logging.INFO)),
    )


@contextmanager
def show_progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    with _create_progress() as bars:
        task = bars.add_task(label, total=total)
        yield lambda: bars.advance(task)


@contextmanager
def show_batch_progress(*, as_json: bool = False) -> Iterator[BatchObserver]:
    with _create_progress() as bars:
        yield (_JsonProgress if as_json else _BatchProgress)(bars)


class _BatchProgress(BatchObserver):
    def __init__(self, bars: Progress) -> None:
        self._progress, self._current_name = bars, ""
        self._input_task = bars.add_task("Inputs", total=None)
        self._tile_task = bars.add_task("", visible=False)

    def report_start(self, input_count: int) -> None:
        self._progress.update(self._input_task, total=input_count)

    def report_progress(self, name: str, done_count: int, tile_count: int) -> None:
        if name != self._current_name:  # Reset the time estimate for each new slide.
            self._current_name = name
            label = escape_control_characters(name)[:40]
            self._progress.reset(self._tile_task, description=label, total=tile_count, visible=True)
        self._progress.update(self._tile_task, completed=done_count)

    def report_result(self, result: SlideResult, *, reused: bool) -> None:
        parts: list[str] = [result.status]
        if result.ok:
            timing = ", from an earlier run" if reused else f" in {result.seconds:.2f} s"
            parts.append(f"{result.tiles} tiles{timing}")
        if ReasonCode.CASE_PENDING in result.reason_codes:  # `report_case` prints its calls.
            parts += result.notes
        else:
            parts += [*_format_calls(result.calls), result.reason]
        self._print_line(f"{result.slide}: {join_text(*parts)}")
        self._progress.advance(self._input_task)

    def report_case(self, patient_id: str, case: CaseResult) -> None:
        parts = _format_calls(case.calls) if case.status == "scored" else ["no call"]
        parts += ["discordant slides"] * (ReasonCode.DISCORDANT_SLIDES in case.reason_codes)
        self._print_line(f"Patient {patient_id}: {join_text(*parts)}")

    def _print_line(self, text: str) -> None:
        if log.isEnabledFor(logging.INFO):
            self._progress.console.print(escape_control_characters(text.replace("\n", r"\n")))


class _JsonProgress(_BatchProgress):
    def report_result(self, result: SlideResult, *, reused: bool) -> None:
        super().report_result(result, reused=reused)
        _print_slide_json(result, reused=reused)

    def report_conflict(self, result: SlideResult) -> None:
        _print_slide_json(result, reused=False)

    def report_case(self, patient_id: str, case: CaseResult) -> None:
        super().report_case(patient_id, case)
        names = [slide.slide for slide in case.slides]
        _print_json(case, type="case", patient=patient_id, slides=names)


def _print_slide_json(result: SlideResult, *, reused: bool) -> None:
    seconds = round(result.seconds, 3)
    _print_json(
        result, type="slide", slide=result.slide, tiles=result.tiles, seconds=seconds, reused=reused
    )


def _print_json(result: SlideResult | CaseResult, **fields: object) -> None:
    fields |= {
        "status": result.status,
        "reason": result.reason,
        "reason_codes": result.reason_codes,
        "probabilities": result.probabilities,
        "calls": result.calls if result.status == "scored" else {},
    }
    click.echo(json.dumps(fields), file=sys.stdout)


def _format_calls(calls: Mapping[str, str]) -> list[str]:
    return [f"{target} {call}" for target, call in calls.items()]
