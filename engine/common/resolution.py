"""The range of resolutions that a scan can have, and the choice among a file's values."""

Mpp = tuple[float, float]
MppSources = dict[str, Mpp]
"""Each resolution that a file states, by the name of its source, in order of precedence."""

MPP_TOLERANCE = 0.02
PLAUSIBLE_MPP_RANGE = (0.08, 10.0)
"""In microns per pixel, from a 100x oil objective to a 1x overview."""


def is_plausible_mpp(mpp: float) -> bool:
    return PLAUSIBLE_MPP_RANGE[0] <= mpp <= PLAUSIBLE_MPP_RANGE[1]


def select_mpp(sources: MppSources) -> Mpp | None:
    """Return the first plausible value in `sources`, or else the first."""
    plausible = (mpp for mpp in sources.values() if all(map(is_plausible_mpp, mpp)))
    return next(plausible, next(iter(sources.values()), None))


def describe_mpp_conflict(sources: MppSources) -> str:
    """Name each plausible value if any two differ by more than `MPP_TOLERANCE`; else return ""."""
    plausible = {name: mpp for name, mpp in sources.items() if all(map(is_plausible_mpp, mpp))}
    if all(
        max(axis) / min(axis) - 1 <= MPP_TOLERANCE for axis in zip(*plausible.values(), strict=True)
    ):
        return ""
    return ", ".join(f"{x:.4g} x {y:.4g} um/px from {name}" for name, (x, y) in plausible.items())
