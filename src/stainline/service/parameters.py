"""The parameter types and the lookup check that the routes share."""

from typing import Annotated

from fastapi import HTTPException, Path, Query

RowId = Annotated[int, Path(ge=1, lt=2**63)]
SearchQuery = Annotated[
    str, Query(max_length=300, description="Part of a name, in any letter case.")
]
LimitQuery = Annotated[int, Query(ge=1, le=1000)]
OffsetQuery = Annotated[int, Query(ge=0, lt=2**63)]


def require_found[T](value: T | None) -> T:
    if not value:
        raise HTTPException(404, "no resource has that id or name")
    return value
