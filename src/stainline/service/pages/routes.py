"""The routes of the pages, which are not part of the API."""

from fastapi import APIRouter
from fastapi.responses import HTMLResponse, Response

from stainline.service.case_rows import load_cases
from stainline.service.core import Service
from stainline.service.pages.rendering import NavigationQuery, compile_templates, read_static_file
from stainline.service.pages.result_pages import ResultPages
from stainline.service.pages.worklist import render_case_page, render_worklist
from stainline.service.parameters import RowId, require_found


def create_page_router(service: Service, result_pages: ResultPages) -> APIRouter:
    compile_templates()
    router = APIRouter(include_in_schema=False, default_response_class=HTMLResponse)

    @router.get("/")
    def get_worklist(navigation: NavigationQuery) -> str:
        with service.connect() as database, database.begin_snapshot():
            return render_worklist(service, database, navigation)

    @router.get("/cases/{case_id}")
    def get_case_page(case_id: RowId, navigation: NavigationQuery) -> str:
        with service.connect() as database, database.begin_snapshot():
            [row] = require_found(load_cases(database, "id = ?", case_id))
            return render_case_page(service, database, row, navigation)

    @router.get("/idiomorph.min.js")
    def get_script() -> Response:
        return Response(read_static_file("idiomorph.min.js"), media_type="text/javascript")

    router.get("/results/{result_id}")(result_pages.get_slide_page)
    router.get("/results/{result_id}/notice")(result_pages.get_notice)
    router.get("/results/{result_id}/viewer/{path:path}")(result_pages.get_viewer_resource)
    return router
