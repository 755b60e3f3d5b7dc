"""A batch's pages and their index. Only unedited files of an earlier report are replaced."""

import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from stainline.engine.common.storage import write_bytes
from stainline.engine.report.batch import (
    INDEX_STEM,
    Batch,
    BatchSlide,
    build_page_url,
    generate_safe_stems,
    read_batch,
)
from stainline.engine.report.case_view import CaseGroup, CaseView
from stainline.engine.report.page import PageLinks, ReportRenderer
from stainline.engine.report.rendering import render_template
from stainline.engine.results.report_ledger import (
    commit_staged_files,
    find_own_files,
    lock_report_directories,
    require_overwritable,
)

INDEX_FILENAME = f"{INDEX_STEM}.html"

_STAGING_PATTERN = f".{'[a-z0-9_]' * 8}.part"
"""Matches the names that `TemporaryDirectory` generates."""


def write_reports(
    score_directory: Path,
    output_directory: Path,
    *,
    slides: Path | None = None,
    bundle: Path | None = None,
    grad_cam: bool = False,
) -> tuple[int, int]:
    """Return the number of slides, and of slides and patients without a valid stored result."""
    with (
        lock_report_directories(score_directory, output_directory),
        closing(ReportRenderer(slides=slides, bundle=bundle, grad_cam=grad_cam)) as renderer,
    ):
        batch = read_batch(score_directory, renderer.source_locator)
        for directory in output_directory.glob(_STAGING_PATTERN):  # Left by a killed run.
            shutil.rmtree(directory, ignore_errors=True)
        own_files = find_own_files(output_directory)
        require_overwritable(output_directory, [INDEX_FILENAME], own_files)
        with TemporaryDirectory(dir=output_directory, prefix=".", suffix=".part") as staging:
            for name, data in _generate_files(batch, renderer):
                write_bytes(Path(staging, name), data)
            commit_staged_files(Path(staging), output_directory, own_files)
    return len(batch.slides), batch.fault_count


def render_index(batch: Batch) -> str:
    cases = batch.cases.values()
    unassigned = [slide.view for slide in batch.slides.values() if not slide.case]
    slides = [*(slide for case in cases for slide in case.slides), *unassigned]
    groups = {group: [case for case in cases if case.group is group] for group in CaseGroup}
    return render_template(
        "index.html",
        batch=batch,
        groups=groups,
        counts={group: len(members) for group, members in groups.items()},
        urls={group: f"#{group}" for group in groups},
        state_counts=Counter(slide.state.name for slide in slides),
        rules={t: rule for s in batch.slides.values() for t, rule in s.result.rules.items()},
        unassigned=unassigned,
    )


def render_case_page(case: CaseView) -> str:
    links = PageLinks(index_url=build_page_url(INDEX_STEM))
    return render_template("case.html", case=case, links=links)


def build_slide_links(slide: BatchSlide, prefix: str = "") -> PageLinks:
    """`prefix` is the relative URL of the index's directory."""
    name, url = (slide.case.name, prefix + slide.case.url) if slide.case else ("", "")
    return PageLinks(index_url=prefix + build_page_url(INDEX_STEM), case_name=name, case_url=url)


def _generate_files(batch: Batch, renderer: ReportRenderer) -> Iterator[tuple[str, bytes]]:
    for stem, slide in batch.slides.items():
        files = renderer.render_report(
            slide.load_details(), links=build_slide_links(slide), context={"case": slide.case}
        )
        for suffix, data in files.items():
            yield f"{stem}.{next(generate_safe_stems(suffix))}", data
    for stem, case in batch.cases.items():
        yield f"{stem}.html", render_case_page(case).encode()
    yield INDEX_FILENAME, render_index(batch).encode()
