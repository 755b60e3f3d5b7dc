"""Encoders, precisions and the parity gate."""

import argparse
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch

from stainline import StainlineError
from stainline.engine.bundle.loader import Bundle
from stainline.engine.bundle.recipe import RECIPES
from stainline.engine.common.storage import compute_sha256
from stainline.engine.common.timing import StageTimer
from stainline.engine.common.worker_process import Monitor
from stainline.engine.inference.runners import CpuRuntime
from stainline.engine.inputs.discovery import find_single_source
from stainline.engine.preprocessing.preprocessor import TilePreprocessor
from stainline.engine.scoring.in_process import InProcessScorer
from stainline.export import samples
from stainline.export.quantisation import half_precision, rounding
from stainline.models.encoders.networks import create_network
from stainline.models.encoders.pretrained import load_encoder


@pytest.fixture
def edit_bundle(tmp_path, bundle):
    """Return a function that copies the bundle and edits its manifest and known answers."""

    def edit(change):
        path = shutil.copytree(bundle, tmp_path / "bundle", dirs_exist_ok=True)
        manifest = json.loads((path / "manifest.json").read_text())
        answers = dict(np.load(path / "known-answers.npz"))
        change(manifest, answers)
        np.savez(path / "known-answers.npz", **answers)
        manifest["files"]["known-answers.npz"] = compute_sha256(path / "known-answers.npz")
        (path / "manifest.json").write_text(json.dumps(manifest))
        return path

    return edit


def read_parities(path):
    graphs = Bundle.from_directory(path).manifest.encoder.precisions
    return {name: graph.parity for name, graph in graphs.items()}


def test_each_precision_has_its_measured_parity(bundle):
    measured = read_parities(bundle)
    assert list(measured) == ["fp32", "bf16", "fp16", "int8"]
    assert measured["fp32"].feature_error < 1e-5 < measured["fp16"].feature_error
    assert measured["fp16"].feature_error < measured["int8"].feature_error < 0.03
    assert (measured["bf16"] is not None) == ("bf16" in CpuRuntime.from_backend().fast_precisions)


def test_a_bundle_contains_no_input_name_or_local_path(bundle, cohort):
    for file in bundle.iterdir():
        data = file.read_bytes()
        assert not any(text in data for text in (b"site-packages", bytes(cohort), b"one.svs")), file


@pytest.mark.parametrize("measure", ["feature_error", "probability_error"])
def test_auto_selects_only_a_precision_that_passed_the_gate(
    edit_bundle, slide, monkeypatch, measure
):
    def set_errors(error):
        def change(manifest, _):
            for name, graph in manifest["encoder"]["precisions"].items():
                if name != "fp32" and graph["parity"]:
                    graph["parity"] |= {"feature_error": 0, "probability_error": 0, measure: error}

        return edit_bundle(change)

    # On a CPU whose only fast precision is fp32, the first two assertions could not fail.
    monkeypatch.setattr(CpuRuntime, "fast_precisions", ["int8", "fp32"])
    with InProcessScorer(set_errors(0.0099)) as scorer:
        assert scorer.encoder.precision == "int8"
    with InProcessScorer(set_errors(0.0101)) as scorer:
        assert scorer.encoder.precision == "fp32"
    with InProcessScorer(set_errors(0.0101), precision="int8", qc=False) as scorer:
        result = scorer.score(slide)
    assert (result.status, result.precision) == ("scored", "int8")
    assert "failed the parity gate" in result.reason


@pytest.mark.parametrize("key", ["features", "logits_0"])
def test_a_known_answer_mismatch_prevents_scoring(edit_bundle, key):
    path = edit_bundle(lambda _, answers: answers.update({key: answers[key] * 1.1}))
    with pytest.raises(StainlineError, match="known answers"):
        InProcessScorer(path)


def test_error_feedback_has_less_error_than_rounding_to_nearest():
    rng = np.random.default_rng(0)
    inputs = (rng.random((2000, 20)) @ rng.random((20, 300))).astype("f")
    weights = rng.normal(size=(300, 8)).astype("f")
    nearest = half_precision._round_to_bfloat16
    rounded = rounding._round_with_feedback(weights, inputs[:1000], nearest)
    assert np.array_equal(rounded, nearest(rounded))
    feedback_error, nearest_error = (
        np.abs(inputs[1000:] @ (w - weights)).mean() for w in (rounded, nearest(weights))
    )
    assert feedback_error < nearest_error / 3


def test_heads_are_refused_with_another_recipe_or_encoder(tmp_path, run_cli, tiny_encoder, cohort):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "other.pth")
    for options in (
        ["--stain", "none"],
        ["--recipe", "msintuit"],
        ["--weights", tmp_path / "other.pth"],
    ):
        arguments = [*tiny_encoder, "--heads", cohort / "run", *options, "-o", tmp_path / "b"]
        output = run_cli("export", *arguments, exit_code=1)
        assert "another encoder or recipe" in output
    assert not (tmp_path / "b").exists()


@pytest.mark.usefixtures("crashing_decoder")
def test_a_decoder_crash_during_calibration_is_an_error(
    tmp_path, monkeypatch, run_cli, tiny_encoder, slide
):
    monkeypatch.chdir(tmp_path)
    for name in ("good.svs", "crash.svs"):
        shutil.copy(slide, name)
    calibration = ["--calibration", "good.svs", "--calibration", "crash.svs"]
    output = run_cli("export", *tiny_encoder, *calibration, "-o", "bundle", exit_code=1)
    assert "cannot calibrate on crash.svs: the decoder crashed (Segmentation fault)" in output
    assert not list(tmp_path.glob("*bundle*"))


def test_calibration_reads_each_tile_once_and_sends_heartbeats(slide):
    stages = []
    monitor = Monitor(StageTimer(stages.append), lambda *_: None)
    options = {"recipe": RECIPES["standard"], "input_px": 160, "tile_count": 4, "mpp": None}
    tiles = samples._read_sample(monitor, find_single_source(slide), **options)
    assert np.unique(tiles, axis=0).shape == (4, 160, 160, 3)
    assert stages.count("decode") >= 4


def test_calibration_returns_the_workers_tiles_or_its_error(tmp_path, slide, write_tiff):
    preprocessor = TilePreprocessor(RECIPES["standard"], 160)
    [tiles] = samples.read_tile_samples([slide], preprocessor, mpp=None)
    assert tiles.shape == (6, 160, 160, 3)
    glass = write_tiff(tmp_path / "glass.svs", np.full((1024, 1024, 3), 244, np.uint8))
    with pytest.raises(StainlineError, match=r"cannot calibrate on .*glass\.svs: .*no tissue"):
        samples.read_tile_samples([glass], preprocessor, mpp=None)


def test_the_calibration_worker_does_not_import_torch():
    script = f"import sys, {samples.__name__}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("name", "architecture"), [("retccl", "resnet50"), ("ciga", "resnet18")])
def test_the_papers_checkpoint_layouts_load_strictly(tmp_path, name, architecture):
    network = timm.create_model(architecture, num_classes=0, zero_init_last=False).eval()

    def save_checkpoint(weights):
        if name == "ciga":  # A Lightning checkpoint, with objects and a projection head.
            state = {f"model.resnet.{key}": value for key, value in weights.items()}
            state["model.resnet.fc.1.weight"] = torch.zeros(3)
            weights = {"state_dict": state, "hparams": argparse.Namespace(rate=1)}
        torch.save(weights, tmp_path / "weights", _use_new_zipfile_serialization=name != "ciga")
        return tmp_path / "weights"

    encoder = load_encoder(name, save_checkpoint(network.state_dict()))
    tiles = torch.randint(256, (1, 224, 224, 3), dtype=torch.uint8)
    images = (tiles / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    assert torch.allclose(encoder(tiles), network(images.permute(0, 3, 1, 2)), rtol=1e-3, atol=1e-3)
    assert encoder.name == f"{name}-custom", "only the published checkpoint gets the published name"
    incomplete = {k: v for k, v in network.state_dict().items() if k != "layer1.0.bn1.running_var"}
    for weights in (incomplete, network.state_dict() | {"extra": torch.zeros(1)}):
        with pytest.raises(StainlineError, match="does not hold the weights"):
            load_encoder(name, save_checkpoint(weights))
    with pytest.raises(StainlineError, match="needs --weights"):
        load_encoder(name)


def test_a_hub_vit_exports_with_its_own_normalisation(
    tmp_path, monkeypatch, run_cli, model_hub, slide
):
    def create_shallow_network(*arguments, **options):
        """The 12 blocks have the same operators, and each adds to the export's time."""
        network = create_network(*arguments, **options)
        network.blocks = network.blocks[:2]
        return network

    monkeypatch.setattr("stainline.models.encoders.networks.create_network", create_shallow_network)
    name = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    assert load_encoder(name).mean == (0.5, 0.5, 0.5)
    run_cli("export", "--encoder", name, "-o", tmp_path / "vit")
    assert read_parities(tmp_path / "vit")["fp16"].passed
    run_cli("bench", "parity", tmp_path / "vit", slide, "-o", tmp_path)
    assert (
        json.loads((tmp_path / "parity.json").read_text())["rows"][0]["mean_feature_error"] < 1e-3
    )
