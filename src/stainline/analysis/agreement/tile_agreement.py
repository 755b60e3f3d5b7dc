"""Scores of the same tissue in two scans, by tile. Only worker processes decode the slides."""

import logging
from collections.abc import Iterator
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from stainline.analysis.agreement.scan_decoder import CENTRE_KNOT, Scan, match_tiles, write_tiles
from stainline.analysis.agreement.scans import MatchedScans, TilePairs
from stainline.analysis.datasets.rows import ScoreRow
from stainline.engine.bundle.calibration import get_score_column
from stainline.engine.bundle.recipe import Recipe
from stainline.engine.common.arrays import Floats
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import compute_content_digest
from stainline.engine.common.tables import normalise_key
from stainline.engine.common.worker_process import IsolatedDecoder
from stainline.engine.inputs.discovery import resolve_source
from stainline.engine.scoring.scorer import Scorer

log = logging.getLogger(__name__)


def compare_tiles(
    scans: MatchedScans, bundle: Path, column: str, sample_size: int, seed: int
) -> Iterator[TilePairs]:
    """Compare each later scan with the first, on a random sample of the first scan's tiles."""
    if not find_spec("itk"):  # The CLI names the missing extra only for an error in this process.
        raise ModuleNotFoundError("No module named 'itk'", name="itk")
    with Scorer(bundle, qc=False) as scorer, closing(IsolatedDecoder()) as decoder:
        scorer.info.require_encoder()
        manifest, rng = scorer.info.manifest, np.random.default_rng(seed)
        targets = {
            normalise_key(get_score_column(t)): t for t in manifest.targets if not t.clinical
        }
        if not (target := targets.get(normalise_key(column))):
            raise StainlineError(f"{column} is not the positive class of {bundle}'s image heads")
        assert manifest.space.recipe
        for slide, rows in scans.slides.items():
            first, *others = (_locate_scan(row, manifest.space.recipe) for row in rows)
            for scan_name, second in zip(scans.names[1:], others, strict=True):
                log.info("Registering %s: %s", slide, scan_name)
                try:
                    knots = decoder.call(match_tiles, first, second)
                except StainlineError as error:
                    raise StainlineError(
                        f"cannot register {second.source.path} with {first.source.path}: {error}"
                    ) from error
                indices = np.sort(rng.permutation(len(knots[0]))[:sample_size])
                scores = [
                    _score_tiles(scorer, decoder, target.name, scan, scan_knots[indices])
                    for scan, scan_knots in zip((first, second), knots, strict=True)
                ]
                centres = np.hstack([k[indices, CENTRE_KNOT, CENTRE_KNOT] for k in knots])
                fraction = len(knots[0]) / len(first.origins_px)
                yield TilePairs(slide, scan_name, fraction, centres, np.column_stack(scores))


def _locate_scan(row: ScoreRow, recipe: Recipe) -> Scan:
    slide = row.stored_slide
    if not (slide and (path := slide.provenance.input_path) and (mpp := slide.provenance.mpp)):
        raise StainlineError(
            f"{row.table.path.parent} does not record a slide file for {row.slide or row.name}; "
            "--tiles needs the output directory of `score`, run on the slide files"
        )
    source = resolve_source(path)
    if source.error or compute_content_digest(source.files) != slide.content_digest:
        raise StainlineError(f"{source.path} was moved or changed after scoring; score it again")
    tiles = slide.read_tile_columns(["x_px", "y_px"])
    origins_px = np.column_stack([tiles["x_px"], tiles["y_px"]]).astype(int)
    return Scan(source.make_absolute(), mpp, recipe, origins_px)


def _score_tiles(
    scorer: Scorer, decoder: IsolatedDecoder, target_name: str, scan: Scan, knots_px: Floats
) -> Floats:
    failure = f"cannot score the registered tiles of {scan.source.path}"
    with TemporaryDirectory() as directory:
        try:
            decoder.call(write_tiles, scan, knots_px, Path(directory), scorer.info.workers)
        except StainlineError as error:
            raise StainlineError(f"{failure}: {error}") from error
        result = scorer.score(directory)
    if target_name not in result.tile_scores or result.tiles != len(knots_px):
        cause = result.reason or f"only {result.tiles} of {len(knots_px)} are usable"
        raise StainlineError(f"{failure}: {cause}")
    return result.tile_scores[target_name].probability
