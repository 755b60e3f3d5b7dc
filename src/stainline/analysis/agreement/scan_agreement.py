"""The `agreement` command: reliability statistics for several scans of the same slides."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np

from stainline.analysis.agreement.scans import MatchedScans, TilePairs, load_scans
from stainline.analysis.datasets.reader import ScoreQuery
from stainline.analysis.datasets.rows import ScoreRow, build_scoring_notes, get_bundle_paths
from stainline.analysis.datasets.sample import ExcludedRow
from stainline.analysis.stats import reliability
from stainline.analysis.stats.intervals import Interval
from stainline.analysis.stats.significance import compute_correlation
from stainline.engine.bundle.calibration import get_lineage
from stainline.engine.bundle.loader import find_bundle
from stainline.engine.common.arrays import Floats, Mask
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import normalise_key

FORMAT = 1

_MIN_SLIDE_COUNT = 3


@dataclass(frozen=True)
class ScanPair:
    first: str
    second: str
    pearson: Interval
    p: float
    bland_altman: reliability.BlandAltman
    kappa: Interval | None
    discordant: int | None


@dataclass(frozen=True)
class DiscordantSlide:
    slide: str
    score: dict[str, float]
    ruled_out: dict[str, bool]


@dataclass(frozen=True)
class TileAgreement:
    """The agreement of a later scan's tile scores with the first scan's."""

    scan: str
    slide: str
    """Empty for the pooled tiles of all slides."""
    matched: float
    tiles: int
    pearson: float
    bias: float


@dataclass(frozen=True)
class Agreement:
    n: int
    score: str
    scans: list[str]
    icc: reliability.Icc | None
    fleiss_kappa: float
    pairs: list[ScanPair]
    discordant: list[DiscordantSlide]
    tiles: list[TileAgreement]
    left_out: list[ExcludedRow]
    notes: list[str]
    format: int = FORMAT


def compute_agreement(
    paths: Sequence[Path],
    query: ScoreQuery,
    *,
    scan_names: Sequence[str],
    thresholds: Sequence[float],
    tile_bundle: Path | None,
    sample_size: int,
    seed: int,
) -> tuple[Agreement, Floats, list[TilePairs]]:
    """Return the result, the (slides, scans) scores, and the tile scores of `tile_bundle`."""
    query = replace(query, optional_columns=_list_call_columns(query.score))
    min_slide_count = 1 if tile_bundle else _MIN_SLIDE_COUNT
    scans = load_scans(paths, scan_names, query, min_slide_count=min_slide_count)
    scores = np.array([[row.score for row in rows] for rows in scans.slides.values()])
    calls, names = _compute_rule_out_mask(scans, scores, query, thresholds), scans.names
    index_pairs = combinations(range(len(names)), 2) if len(scores) > 1 else ()
    discordant = [
        DiscordantSlide(
            slide, *(dict(zip(names, array[i].tolist(), strict=True)) for array in (scores, calls))
        )
        for i, slide in enumerate(scans.slides)
        if calls is not None and calls[i].any() != calls[i].all()
    ]
    groups = list(scans.slides.values())
    notes = [*_generate_bundle_notes(groups), *build_scoring_notes(groups, "slides")]
    if calls is None:
        notes.append("Kappa needs calls, and a table has none; give --threshold.")
    elif calls.any() == calls.all():
        notes.append("Every call is the same, so kappa is not defined.")
    if len(scores) < 30:
        notes.append(
            "With fewer than 30 slides the figures are imprecise, above all kappa's interval."
        )
    tile_pairs: list[TilePairs] = []
    if tile_bundle:
        from stainline.analysis.agreement.tile_agreement import compare_tiles

        tile_pairs += compare_tiles(scans, tile_bundle, query.score, sample_size, seed)
    result = Agreement(
        *(len(scores), query.score, names),
        icc=reliability.compute_icc(scores) if len(scores) > 1 else None,
        fleiss_kappa=math.nan if calls is None else reliability.compute_fleiss_kappa(calls),
        pairs=[_compare_scan_pair(names, scores, calls, i, j) for i, j in index_pairs],
        discordant=discordant,
        tiles=list(_summarise_tile_pairs(tile_pairs)),
        left_out=scans.exclusions,
        notes=notes,
    )
    return result, scores, tile_pairs


def _list_call_columns(score_column: str) -> list[str]:
    """Return `<target>_call` for each prefix of `score_column` that may be the target's name."""
    parts = score_column.split("_")
    return [f"{'_'.join(parts[:end])}_call" for end in range(len(parts) - 1, 0, -1)]


def _generate_bundle_notes(groups: list[list[ScoreRow]]) -> Iterator[str]:
    """Calibrations of one model give the same scores, so they count as one bundle."""
    paths = get_bundle_paths(row for rows in groups for row in rows)
    bundles = ((digest, find_bundle(path, digest)) for digest, path in paths.items())
    if len(paths) > 1 and len({get_lineage(b)[0] if b else digest for digest, b in bundles}) > 1:
        yield (
            f"Different bundles made these scores: {', '.join(map(str, paths.values()))}. Unless "
            "they are calibrations of one model, the figures compare models as well as scans."
        )


def _compute_rule_out_mask(
    scans: MatchedScans, scores: Floats, query: ScoreQuery, thresholds: Sequence[float]
) -> Mask | None:
    if len(thresholds) not in (0, 1, len(scans.names)):
        raise StainlineError(f"give --threshold once, or once for each of {', '.join(scans.names)}")
    if thresholds:
        return scores < np.array(thresholds)
    calls = [
        [_parse_rule_out(row, query.optional_columns) for row in rows]
        for rows in scans.slides.values()
    ]
    return None if any(None in row for row in calls) else np.array(calls)


def _parse_rule_out(row: ScoreRow, columns: Sequence[str]) -> bool | None:
    if not (column := next((name for name in columns if name in row.cells), None)):
        return None
    call = row.cells[column]
    if normalise_key(call) != "undetermined" and not normalise_key(call).endswith("-ai"):
        raise StainlineError(
            f"{row.location}: {column} is {call[:60]!r}, which is not a call; correct it, or give "
            "--threshold"
        )
    return normalise_key(call) != "undetermined"


def _summarise_tile_pairs(tile_pairs: Sequence[TilePairs]) -> Iterator[TileAgreement]:
    for scan in dict.fromkeys(pairs.scan for pairs in tile_pairs):
        scan_pairs = [pairs for pairs in tile_pairs if pairs.scan == scan]
        for slide, group in [("", scan_pairs), *((pairs.slide, [pairs]) for pairs in scan_pairs)]:
            first, second = np.concatenate([pairs.scores for pairs in group]).T
            fraction = float(np.mean([pairs.matched_fraction for pairs in group]))
            pearson, bias = compute_correlation(first, second)[0], float((first - second).mean())
            yield TileAgreement(scan, slide, fraction, len(first), pearson.value, bias)


def _compare_scan_pair(
    names: Sequence[str], scores: Floats, calls: Mask | None, i: int, j: int
) -> ScanPair:
    return ScanPair(
        *(names[i], names[j]),
        *compute_correlation(scores[:, i], scores[:, j])[:2],
        bland_altman=reliability.compute_bland_altman(scores[:, i], scores[:, j]),
        kappa=None if calls is None else reliability.compute_cohen_kappa(calls[:, i], calls[:, j]),
        discordant=None if calls is None else int((calls[:, i] != calls[:, j]).sum()),
    )
