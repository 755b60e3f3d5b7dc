"""What a released version wrote must always open. Add a directory for a new format; change none."""

import json
from pathlib import Path

import msgspec
import pytest

from stainline import Scorer
from stainline.engine.bundle.calibration import CalibrationRecord as CalibrationRecord
from stainline.engine.bundle.feature_space import FeatureSpace
from stainline.engine.bundle.manifest import Manifest
from stainline.engine.bundle.recipe import RECIPES
from stainline.engine.inputs.discovery import find_single_source
from stainline.engine.results.result import ResultRecord
from stainline.engine.results.writers import DetailsStore
from stainline.models.heads.ensemble import RunRecord
from stainline.service.delivery.message import ResultMessage

STORED_TYPES = {
    "calibration": CalibrationRecord,
    "manifest": Manifest,
    "result": ResultRecord,
    "run": RunRecord,
    "webhook": ResultMessage,
}


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda p: p.name)
def stored_directory(request):
    return request.param


@pytest.fixture
def stored_result(stored_directory):
    return (
        DetailsStore(stored_directory / "scores")
        .load_record(find_single_source(stored_directory / "tiles"))
        .result
    )


def test_the_bundle_gives_the_stored_result_from_tiles_and_features(
    stored_directory, stored_result
):
    with Scorer(stored_directory / "bundle", precision="fp32", qc=False) as scorer:
        for path in (stored_directory / "tiles", stored_directory / "features/tiles.h5"):
            result = scorer.score(path)
            assert result.calls == stored_result.calls != {}
            assert result.probabilities == pytest.approx(stored_result.probabilities, abs=1e-4)


def test_the_training_run_exports(tmp_path, run_cli, stored_directory, stored_result):
    run_cli("export", "--heads", stored_directory / "run", "-o", tmp_path / "bundle")
    with Scorer(tmp_path / "bundle", qc=False) as scorer:
        actual = scorer.score(stored_directory / "features/tiles.h5").probabilities
    assert actual == pytest.approx(stored_result.probabilities, abs=1e-4)


@pytest.mark.parametrize(
    ("recipe_name", "expected_digest"),
    [
        ("standard", "677dfa4a9b542069db178648c8c6f0d494f9fe3836c5bbd890732acc188d1631"),
        ("niehues-2023", "c6a998c7c3034a24ea12ceacfb4ec49576a599c6cb23d772a7f57e156bfc6d2a"),
        ("msintuit", "885eeed0499a99e55c13472405cb17b6a030a70edbf24bc5a75a651b4f11767b"),
    ],
)
def test_the_feature_space_digest_is_stable(recipe_name, expected_digest):
    assert FeatureSpace("any", "abc", 2048, RECIPES[recipe_name]).digest == expected_digest


def test_no_stored_field_is_renamed_or_removed():
    """`stored_fields.json` lists each format's fields. Add a new field to it; remove none."""
    expected = json.loads(Path(__file__).with_name("stored_fields.json").read_text())
    for name, stored_type in STORED_TYPES.items():
        assert sorted(list_field_paths(msgspec.inspect.type_info(stored_type))) == expected[name]


def list_field_paths(type_info, prefix=""):
    for field in getattr(type_info, "fields", ()):
        yield prefix + field.encode_name
        if field.name not in ("features", "tile_scores"):  # Results are stored without arrays.
            yield from list_field_paths(field.type, f"{prefix}{field.encode_name}.")
    for attribute in ("item_type", "value_type"):
        if hasattr(type_info, attribute):
            yield from list_field_paths(getattr(type_info, attribute), prefix)
    for member in getattr(type_info, "types", ()):
        yield from list_field_paths(member, prefix)
