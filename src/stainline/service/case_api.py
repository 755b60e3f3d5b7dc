"""The API's routes for cases, the actions on them, and the audit trail."""

import time
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query
from pydantic import BaseModel, Field

from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.common.resolution import PLAUSIBLE_MPP_RANGE
from stainline.engine.report.case_view import CaseGroup
from stainline.service import audit, views
from stainline.service.auth import describe_client
from stainline.service.case_rows import CaseRow, load_cases, query_cases
from stainline.service.case_views import describe_case
from stainline.service.core import Service
from stainline.service.file_signatures import SlideFiles
from stainline.service.parameters import LimitQuery, OffsetQuery, RowId, SearchQuery, require_found
from stainline.service.slide_rows import SlideRow, load_slide, load_slides, set_state

Actor = Annotated[str, Depends(describe_client)]


class Case(BaseModel):
    id: int
    name: str = Field(description="The accession, or the name of a slide that has none.")
    group: CaseGroup
    calls: dict[str, str] = Field(description="By target. Empty in the group `no-result`.")
    cause: str
    action: str
    needs_action: bool = Field(description="False once it is acknowledged.")
    acknowledged: datetime | None
    revision: str = Field(description="It changes with anything that ends an acknowledgement.")
    slide_ids: list[int]


class Acknowledgement(BaseModel, extra="forbid"):
    revision: str = Field(description="The `revision` of the case as the user saw it.")


class Retry(BaseModel, extra="forbid"):
    result_id: int = Field(description="The slide's `result_id` as the user saw it.")
    mpp: float | None = Field(
        None,
        ge=PLAUSIBLE_MPP_RANGE[0],
        le=PLAUSIBLE_MPP_RANGE[1],
        description="Microns per pixel, for a slide whose file has no usable resolution.",
    )


def add_case_routes(router: APIRouter, service: Service) -> None:
    @router.get("/cases")
    def list_cases(
        group: CaseGroup,
        needs_action: bool = False,
        search: SearchQuery = "",
        limit: LimitQuery = 100,
        offset: OffsetQuery = 0,
    ) -> list[Case]:
        """List a group's cases in the worklist's order, or only those that need action."""
        with service.connect() as database, database.begin_snapshot():
            rows = query_cases(
                database,
                group,
                search=search,
                needs_action=needs_action,
                limit=limit,
                offset=offset,
            )
        return list(map(_build_case, rows))

    @router.post("/cases/{case_id}/acknowledge", status_code=204)
    def acknowledge_case(case_id: RowId, body: Acknowledgement, actor: Actor) -> None:
        """Record that a user has dealt with a case. It changes no call, and sends nothing."""
        with service.connect() as database, database.begin_transaction():
            [case] = require_found(load_cases(database, "id = ?", case_id))
            if case.revision != body.revision:
                raise HTTPException(409, "the case has changed; check it again")
            if case.acknowledged:
                return
            if not case.needs_action:
                raise HTTPException(409, "the case needs no action")
            database.update_row("cases", case_id, acknowledged=time.time(), needs_action=False)
            view = describe_case(case.slides)
            slide = next(slide for slide in case.slides if slide.result_id)
            detail = f"{view.group.label}. {view.guidance.cause}"
            audit.record_event(database, "acknowledgement", slide, detail, actor=actor)

    @router.post("/slides/{slide_id}/retry", status_code=202)
    def retry_slide(slide_id: RowId, body: Retry, actor: Actor) -> views.Slide:
        """Queue a finished slide again, with `mpp` if its file has no usable resolution."""
        with service.connect() as database:
            [slide] = require_found(load_slides(database, "id = ?", slide_id))
            _require_unchanged_files(slide)
            with database.begin_transaction():
                slide = load_slide(database, slide_id)
                if slide.is_pending or slide.result_id != body.result_id:
                    raise HTTPException(409, "the slide has changed; check it again")
                if body.mpp is None:
                    audit.record_event(database, "retry", slide, actor=actor)
                elif accepts_resolution(slide):
                    database.update_row("slides", slide_id, mpp=body.mpp)
                    detail = f"{body.mpp:g} microns per pixel"
                    audit.record_event(database, "resolution", slide, detail, actor=actor)
                else:
                    raise HTTPException(409, "the slide's resolution is not missing")
                set_state(database, slide_id, "queued")
                service.tracker.register_change(database, slide_id)
            service.notify_workers()
            return views.build_slide_view(load_slide(database, slide_id))

    @router.get("/audit")
    def list_events(
        after: Annotated[int, Query(ge=0, lt=2**63, description="The last event id read.")] = 0,
        limit: LimitQuery = 100,
    ) -> list[audit.Event]:
        """List the audit trail, oldest first."""
        with service.connect() as database:
            return audit.load_events(database, "id > ? ORDER BY id LIMIT ?", after, limit)


def accepts_resolution(slide: SlideRow) -> bool:
    """A resolution that a user gave can be corrected. One that the file states cannot."""
    result = slide.current_result
    return bool(result and (slide.mpp or ReasonCode.MISSING_RESOLUTION in result.reason_codes))


def _require_unchanged_files(slide: SlideRow) -> None:
    try:
        files = SlideFiles.from_path(slide.path)
    except OSError as error:
        detail = f"its file cannot be reached ({error.strerror}); put the file back first"
        raise HTTPException(409, detail) from error
    if files.combined_signature != slide.signature:
        detail = "its file has changed; wait for the new result, or submit the file's path"
        raise HTTPException(409, detail)


def _build_case(row: CaseRow) -> Case:
    view = describe_case(row.slides)
    return Case(
        id=row.id,
        name=view.name,
        group=view.group,
        calls={target.name: target.call for target in view.targets if target.call},
        cause=view.guidance.cause,
        action=view.guidance.action,
        needs_action=row.needs_action,
        acknowledged=datetime.fromtimestamp(row.acknowledged, UTC) if row.acknowledged else None,
        revision=row.revision,
        slide_ids=[slide.id for slide in row.slides],
    )
