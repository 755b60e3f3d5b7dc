"""The paper's published heads, and their download."""

import dataclasses
import functools
import http.server
import json
import os
import threading

import h5py
import msgspec
import numpy as np
import pytest
import timm
import torch

from stainline import StainlineError
from stainline.engine.bundle.feature_space import NIEHUES_SPACE
from stainline.engine.bundle.loader import Bundle
from stainline.engine.common.storage import compute_sha256
from stainline.engine.scoring.in_process import InProcessScorer
from stainline.export import exporter
from stainline.models.encoders import definitions
from stainline.models.importers import ensembles, folds, published
from stainline.models.importers.marugoto import read_marugoto_head
from stainline.models.qc.kather100k import Kather100kNet

RETCCL = "marugoto-extract-v0.3.0_xiyuewang-retcll-931956f3"


@pytest.fixture(scope="module")
def heads(shared_data):
    return shared_data / "published-heads/Wang+attMIL"


@pytest.fixture(scope="module")
def published_scorer(tmp_path_factory, run_cli, heads):
    path = tmp_path_factory.mktemp("published") / "bundle"
    run_cli("export", "--heads", heads, "-o", path)
    with InProcessScorer(path, qc=False) as scorer:
        yield scorer


def write_marugoto_features(path, feats, **attributes):
    with h5py.File(path, "w") as file:
        file["feats"], file["augmented"] = feats.astype(np.float16), np.zeros(len(feats), bool)
        file.attrs.update(attributes)
    return path


def generate_golden_bag(formula, n, seed, **_):
    r = np.random.RandomState(seed)
    if formula == "uneven":
        return 1.5 * r.rand(n, 2048) ** 8 * r.rand(n, 1) ** 8
    return 0.3 * r.rand(n, 2048) ** 4 * r.rand(1, 2048) ** 2 * (0.5 + r.rand(n, 1))


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_probabilities_match_published_reference(tmp_path, published_scorer, heads, backend):
    expected, checked = json.loads((heads.parent / "expected.json").read_text()), 0
    with InProcessScorer(published_scorer.bundle.path, backend=backend, qc=False) as scorer:
        for bag, recipe in expected["bags"].items():
            result = scorer.score(
                write_marugoto_features(
                    tmp_path / "a.h5", generate_golden_bag(**recipe), extractor=RETCCL
                )
            )
            for target in scorer.bundle.manifest.targets:
                folds = [
                    expected["heads"][f"Wang+attMIL/{target.name}/export-{i}.pkl"]
                    for i in range(target.folds)
                ]
                expected_values = [
                    c["probabilities"] for fold in folds for c in fold["cases"] if c["bag"] == bag
                ]
                actual = torch.tensor(result.bags[target.name].logits, dtype=torch.float64).softmax(
                    dim=1
                )
                assert np.abs(actual.numpy() - expected_values).max() < 1e-5
                assert [result.probabilities[c] for c in target.columns] == pytest.approx(
                    np.mean(expected_values, axis=0), abs=1e-5
                )
                checked += len(expected_values)
    assert checked == 30


def test_published_thresholds(published_scorer):
    actual = [
        (t.name, t.positive, t.threshold, t.rule_out)
        for t in published_scorer.bundle.manifest.targets
    ]
    assert actual == [("BRAF", "MUT", 0.5, "WT-AI"), ("isMSIH", "MSIH", 0.21, "MSS-AI")]


def test_unknown_heads_never_rule_out(heads, monkeypatch):
    monkeypatch.setattr(published, "_WEIGHT_DIGESTS", set())
    assert ensembles.load_ensembles([heads / "BRAF"])[0].task.threshold is None
    with pytest.raises(StainlineError, match="not one of the paper's"):
        ensembles.load_ensembles([heads], published="niehues-2023")


@pytest.mark.parametrize(
    ("scale", "attributes"),
    [
        (1, {}),
        (1, {"extractor": "marugoto-extract-v0.3.0_imagenet"}),
        (1, {"extractor": "STAMP-extract-001_xiyuewang-retcll-931956f3"}),
        (1, {"extractor": "retccl", "stamp_version": "2.1.0"}),
        (0, {"extractor": RETCCL}),
    ],
)
def test_other_or_blank_features_get_no_call(tmp_path, published_scorer, scale, attributes):
    result = published_scorer.score(
        write_marugoto_features(
            tmp_path / "a.h5", scale * generate_golden_bag("standard", 7, 2), **attributes
        )
    )
    assert (result.ok, result.calls, result.probabilities) == (False, {}, {})


def test_heads_alone_cannot_score_a_slide(published_scorer, slide):
    assert "has no encoder" in published_scorer.score(slide).reason


@pytest.fixture
def small_resnet(monkeypatch):
    """Shrink the ResNets but keep their output widths, and return seeded ResNet-50 weights."""
    size = {"layers": (1, 1, 1, 1), "channels": (16, 16, 16, 512)}
    create_model = functools.partial(timm.create_model, **size)
    monkeypatch.setattr(timm, "create_model", create_model)
    torch.manual_seed(0)
    return create_model("resnet50", num_classes=0).state_dict()


def test_another_encoder_is_refused(tmp_path, run_cli, heads, small_resnet):
    torch.save(small_resnet, tmp_path / "best_ckpt.pth")
    for encoder in (
        ["--encoder", "resnet50"],
        ["--encoder", "retccl"],
        ["--published", "niehues-2023"],
    ):
        options = [*encoder, "--weights", tmp_path / "best_ckpt.pth", "--heads", heads]
        assert "another encoder" in run_cli("export", *options, "-o", tmp_path / "b", exit_code=1)


@pytest.fixture(scope="module")
def combined_scorer(tmp_path_factory, run_cli, heads):
    """The image-only and the multi-input heads in one bundle."""
    path = tmp_path_factory.mktemp("combined") / "bundle"
    run_cli("export", "--heads", heads.parent, "-o", path)
    with InProcessScorer(path, qc=False) as scorer:
        yield scorer


def test_multi_input_probabilities_match_published_reference(tmp_path, combined_scorer, heads):
    expected, errors = json.loads((heads.parent / "expected.json").read_text()), []
    for bag, recipe in expected["bags"].items():
        path = write_marugoto_features(
            tmp_path / "a.h5", generate_golden_bag(**recipe), extractor=RETCCL
        )
        for name, values in expected["clinical_rows"].items():
            result = combined_scorer.score(path, clinical=values)
            if name == "unknown_spelling":
                assert (result.status, result.calls, result.probabilities) == ("failed", {}, {})
                assert "ORGAN must be colon or rectum, and is 'sigmoid'" in result.reason
                continue
            for fold, logits in zip((0, 2), result.bags["isMSIH+clinical"].logits, strict=True):
                cases = expected["heads"][f"Wang+attMIL+tabular/isMSIH/export-{fold}.pkl"]["cases"]
                [case] = [c for c in cases if (c["bag"], c["clinical"]) == (bag, name)]
                actual = torch.tensor(logits, dtype=torch.float64).softmax(dim=0).numpy()
                errors.append(np.abs(actual - case["probabilities"]).max())
    assert len(errors) == 50
    assert max(errors) < 1e-5


def test_multi_input_heads_accept_aliases_and_reject_unknown_values(
    tmp_path, combined_scorer, published_scorer
):
    path = write_marugoto_features(
        tmp_path / "a.h5", generate_golden_bag("standard", 7, 2), extractor=RETCCL
    )
    values = {"LEFT_RIGHT": "right", "GENDER": "female", "ORGAN": "colon", "AGE": 66}
    expected_values = combined_scorer.score(path, clinical=values)
    assert expected_values.calls["isMSIH+clinical"] == "Undetermined"
    assert (
        published_scorer.score(path).probabilities.items() < expected_values.probabilities.items()
    )
    for same in ({"GENDER": "F"}, {"GENDER": " Female"}, {"LEFT_RIGHT": "R"}, {"AGE": "66,0"}):
        assert (
            combined_scorer.score(path, clinical=values | same).probabilities
            == expected_values.probabilities
        )
    unknown = [("ORGAN", "AppendiNA"), ("GENDER", "NA"), ("GENDER", "left"), ("AGE", "old")]
    for name, value in [*unknown, ("AGE", 24_000), ("AGE", float("nan"))]:
        result = combined_scorer.score(path, clinical=values | {name: value})
        assert (result.status, result.calls) == ("failed", {})
        assert result.reason.startswith(f"{name} must be")
    assert "none is given for LEFT_RIGHT" in combined_scorer.score(path).reason


def test_multi_input_heads_are_downloaded_and_recognised(tmp_path, monkeypatch, mirror, heads):
    multi_input_heads = heads.with_name("Wang+attMIL+tabular")
    (mirror / "tabular").symlink_to(multi_input_heads)
    pins = {
        str(file.relative_to(multi_input_heads)): compute_sha256(file)
        for file in multi_input_heads.rglob("*.pkl")
    }
    [known] = ensembles.load_ensembles([multi_input_heads], published="niehues-2023")
    monkeypatch.setattr(published, "MULTI_INPUT_URL", published.HEADS_URL[:-6] + "tabular/")
    monkeypatch.setattr(published, "MULTI_INPUT_SHA256", pins)
    [fetched] = ensembles.load_ensembles(
        published.fetch_heads("niehues-2023", tmp_path, multi_input=True)
    )
    assert fetched.task == known.task
    assert (len(fetched.heads), fetched.task.threshold) == (2, None)


@pytest.mark.parametrize("zipped", [True, False])
def test_no_code_in_a_pickle_runs(tmp_path, zipped):
    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    torch.save(MkdirPayload(), tmp_path / "export.pkl", _use_new_zipfile_serialization=zipped)
    with pytest.raises(StainlineError, match="not a marugoto"):
        read_marugoto_head(tmp_path / "export.pkl")
    assert not (tmp_path / "executed").exists()
    torch.load(tmp_path / "export.pkl", weights_only=False)
    assert (tmp_path / "executed").exists()


@pytest.fixture
def mirror(tmp_path, heads, monkeypatch, small_resnet):
    """A loopback server with the heads and a stand-in for RetCCL, and the pins set to them."""
    root = tmp_path / "mirror"
    root.mkdir()
    (root / "heads").symlink_to(heads)
    torch.save(small_resnet, root / "retccl.pth")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url, digest = f"http://127.0.0.1:{server.server_port}", compute_sha256(root / "retccl.pth")
    pins = {str(file.relative_to(heads)): compute_sha256(file) for file in heads.rglob("*-0.pkl")}
    monkeypatch.setattr(published, "HEADS_URL", f"{url}/heads/")
    monkeypatch.setattr(published, "HEAD_SHA256", pins)
    monkeypatch.setattr(published, "RETCCL_URL", f"{url}/retccl.pth")
    torch.save(Kather100kNet().state_dict(), root / "tumour.pth")
    monkeypatch.setattr(published, "TUMOUR_CLASSIFIER_URL", f"{url}/tumour.pth")
    monkeypatch.setattr(published, "RETCCL_SHA256", digest)
    monkeypatch.setitem(
        definitions.ENCODER_DEFINITIONS,
        "retccl",
        dataclasses.replace(definitions.ENCODER_DEFINITIONS["retccl"], sha256=digest),
    )
    monkeypatch.setattr(
        folds, "NIEHUES_SPACE", msgspec.structs.replace(NIEHUES_SPACE, encoder_digest=digest)
    )
    yield root
    server.shutdown()
    server.server_close()


def test_published_export_scores_a_real_slide(tmp_path, run_cli, read_rows, mirror, shared_data):
    assert "non-commercial" in run_cli(
        "export", "--published", "niehues-2023", "-o", tmp_path / "b"
    )
    manifest = Bundle.from_directory(tmp_path / "b").manifest
    assert manifest.space.recipe.name == "niehues-2023"
    assert manifest.qc["tumour"].pixels.sha256 == compute_sha256(mirror / "tumour.pth")
    card = (tmp_path / "b/MODEL_CARD.md").read_text()
    for expected in ("TIAToolbox", "CC BY 4.0", compute_sha256(mirror / "tumour.pth")):
        assert expected in card
    options = ["--no-qc", "--tumour-confirmed", "-o", tmp_path / "out"]
    run_cli("score", tmp_path / "b", shared_data / "slides/cmu-1-small-region.svs", *options)
    [row] = read_rows(tmp_path / "out/slides.csv").values()
    assert row["tiles"] == "5"
    assert row["isMSIH_call"] == ("MSS-AI" if float(row["isMSIH_MSIH"]) < 0.21 else "Undetermined")
    assert row["BRAF_call"] == ("WT-AI" if float(row["BRAF_MUT"]) < 0.5 else "Undetermined")


def test_a_wrong_or_missing_download_is_fatal(tmp_path, run_cli, mirror):
    command = ["export", "--published", "niehues-2023", "-o", tmp_path / "b"]
    (mirror / "retccl.pth").write_bytes(b"something else")
    assert "wrong hash" in run_cli(*command, exit_code=1)
    (mirror / "retccl.pth").unlink()
    assert "give it with --weights" in run_cli(*command, exit_code=1)
    assert not (tmp_path / "b").exists()


def test_only_offline_export_omits_tumour_classifier(
    tmp_path, run_cli, mirror, heads, monkeypatch, published_scorer
):
    exported_qc_models = []

    def record_qc_models(*_arguments, qc, **_options):
        exported_qc_models.append(qc)
        return published_scorer.bundle.manifest

    monkeypatch.setattr(exporter, "write_bundle", record_qc_models)
    command = ["export", "--published", "niehues-2023", "-o", tmp_path / "b"]
    offline = [*command, "--weights", mirror / "retccl.pth", "--heads", heads]
    (mirror / "tumour.pth").rename(tmp_path / "local.pth")
    assert "give it with --qc" in run_cli(*command, exit_code=1)
    assert run_cli(*offline).count("rule-outs will need --tumour-confirmed") == 1
    assert "--tumour-confirmed" not in run_cli(*offline, "--qc", tmp_path / "local.pth")
    digests = [[model.pixels.sha256 for model in models] for models in exported_qc_models]
    assert digests == [[], [compute_sha256(tmp_path / "local.pth")]]
    (mirror / "tumour.pth").write_text("<html>Sign in</html>")
    assert "tumour.pth is unusable" in run_cli(*command, exit_code=1)


def test_pinned_hashes_match_original_files(heads):
    originals = json.loads((heads.parent / "expected.json").read_text())["original_sha256"]
    kinds = {
        "Wang+attMIL": published.HEAD_SHA256,
        "Wang+attMIL+tabular": published.MULTI_INPUT_SHA256,
    }
    assert {f"{k}/{name}": pin for k in kinds for name, pin in kinds[k].items()} == originals
