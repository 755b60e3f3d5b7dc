"""Checks that a batch loses no result of an earlier run in its output directory."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import compute_content_digest
from stainline.engine.common.tables import normalise_cell, read_table
from stainline.engine.scoring.job import Job

_OVERWRITE_HINT = "choose another -o, or give --overwrite"


def read_earlier_statuses(table: Path) -> dict[str, str]:
    """Return the status of each row of `table`, if it exists, by `normalise_cell` of its slide."""
    try:
        rows = read_table(table, ["slide", "status"]) if table.stat().st_size else []
    except (StainlineError, FileNotFoundError):
        if table.exists():  # Otherwise there was none, or another shard has just removed it.
            raise
        return {}
    return {normalise_cell(row["slide"]): row["status"] for row in rows}


def require_usable_input(
    jobs: Sequence[Job], statuses: dict[str, str], output_directory: Path
) -> None:
    """Raise if no input is usable, as after a mistyped path, and there are results to lose."""
    if jobs and not any(job.source.files for job in jobs):
        records = filter(None, (job.store.load_record(job.source) for job in jobs))
        if {*statuses.values(), *(record.result.status for record in records)} - {"failed"}:
            raise StainlineError(
                f"no usable input ({jobs[0].source.path}: {jobs[0].source.error}); "
                f"the results in {output_directory} are left as they were"
            )


def require_earlier_rows(table: Path, statuses: dict[str, str], names: Iterable[str]) -> None:
    """Raise if `table` has a result, other than a failure, for a slide that is not in `names`."""
    kept = set(map(normalise_cell, names))
    if lost := [name for name in statuses if name not in kept and statuses[name] != "failed"]:
        raise StainlineError(
            f"{table} would lose {len(lost)} of its {len(statuses)} rows, such as {lost[0]}, whose "
            f"slides are not among the inputs; give those inputs too, {_OVERWRITE_HINT}"
        )


def require_same_slides(jobs: Sequence[Job]) -> None:
    """Raise if a job would replace the result of another slide of its name that still exists."""
    for job in jobs:
        source = job.source
        if job.method == "extract" and source.kind == "features":  # It fails, and writes nothing.
            continue
        try:
            if not (source.files and (record := job.store.load_record(source))):
                continue
            stored = record.result.typed_provenance
            path, digest = stored.input_path, stored.content_digest
            is_other = path and digest and path.exists() and not path.samefile(source.path)
            is_other = is_other and compute_content_digest(source.files) != digest
        except (StainlineError, OSError):  # The job reports it.
            continue
        if is_other:
            raise StainlineError(
                f"{job.store.get_output_path(source)} has the result of {path}, and {source.path} "
                f"is another slide with that name; rename it, {_OVERWRITE_HINT}"
            )
