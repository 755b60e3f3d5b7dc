"""Select the nominal focal plane of a Z-stack."""

from collections.abc import Iterable


def select_nominal_plane(offsets: Iterable[float]) -> float:
    """Return the offset nearest to 0 if there are offsets on both sides of it, or else the median.

    Offsets of one sign are measured from the first plane or the glass, not from the focus.
    """
    ordered = sorted(set(offsets))
    central = ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1]
    return min(ordered if ordered[0] < 0 < ordered[-1] else central, key=abs)


def describe_plane(offsets: Iterable[float], selected: float | None = None) -> str:
    """Return the note for a result, or "" for one plane. `selected` defaults to the nominal one."""
    ordered = sorted(set(offsets))
    if len(ordered) < 2:
        return ""
    number = ordered.index(select_nominal_plane(ordered) if selected is None else selected) + 1
    return f"the file is a Z-stack, read at its nominal focal plane ({number} of {len(ordered)})"
