"""Wagner, STAMP, CLAM and ONNX heads, with synthetic weights in their files' layouts."""

import dataclasses
import functools
import http.server
import os
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import h5py
import msgspec
import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from packaging.version import Version

from stainline import StainlineError
from stainline.engine.common.storage import compute_sha256
from stainline.engine.inference.heads import merge_bags
from stainline.engine.inference.transformer import TransformerEnsemble
from stainline.engine.scoring.in_process import InProcessScorer
from stainline.engine.scoring.triage import check_triage_support
from stainline.export import exporter
from stainline.models.encoders import definitions, networks
from stainline.models.heads.ensemble import save_heads
from stainline.models.importers import published
from stainline.models.importers.ensembles import load_ensembles
from stainline.models.importers.labels import HeadLabels

MSI_LABELS = HeadLabels("isMSIH", ("MSS", "MSIH"))
MSI_OPTIONS = ["--target=isMSIH", "--class=MSS", "--class=MSIH"]
GOLDEN_BAGS = np.random.RandomState(1).rand(64, 768), np.random.RandomState(2).randn(500, 768)
GOLDEN_LOGITS = {  # From each project's own model code, with the weights of `generate_weights`.
    "wagner": [[2.009194, 0], [-0.850136, 0]],
    "stamp": [[2.209145, -1.694648], [0.615490, -3.611018]],
    "clam-sb": [[-0.706623, -0.568414], [0.267259, -0.640912]],
    "clam-mb": [[-0.171767, -1.315042], [-0.422207, -0.653287]],
}


def generate_weights(layers, prefix="", **tensors):
    """`layers` has the weight shape of each layer with a bias; `tensors` has any other shape."""
    shapes = {f"{name}.weight": shape for name, shape in layers.items()} | tensors
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    rng, weights = np.random.RandomState(0), {}
    for name, shape in sorted(shapes.items()):
        values = 0.05 * rng.randn(*shape) + (name.endswith("weight") and len(shape) == 1)
        weights[prefix + name] = torch.tensor(values, dtype=torch.float32)
    return weights


def expand_layers(shapes):
    return {f"transformer.layers.{i}.{k}": shape for i in (0, 1) for k, shape in shapes.items()}


@functools.cache
def make_wagner_checkpoint():
    layers = dict.fromkeys(["0.fn.to_out.0", "1.fn.net.0", "1.fn.net.3"], (512, 512))
    layers = expand_layers(layers | {"0.norm": (512,), "1.norm": (512,)})
    layers |= {"projection.0": (512, 768), "norm": (512,), "mlp_head.0": (512,)}
    tensors = expand_layers({"0.fn.to_qkv.weight": (1536, 512)}) | {"cls_token": (1, 1, 512)}
    weights = generate_weights(layers | {"mlp_head.1": (1, 512)}, "model.", **tensors)
    return weights | {"criterion.pos_weight": torch.ones(1)}


def make_stamp_checkpoint(prefix="model.", width=512, **settings):
    layers = dict.fromkeys(["0.mhsa.out_proj", "1.1", "1.4"], (width, width))
    layers = expand_layers(layers | {"0.norm": (width,), "1.0": (width,)})
    layers |= {"project_features.0": (width, 768), "transformer.norm": (width,)}
    tensors = {"0.mhsa.in_proj_weight": (3 * width, width), "0.mhsa.in_proj_bias": (3 * width,)}
    tensors = expand_layers(tensors) | {"class_token": (width,)}
    defaults = {
        "categories": np.array(["MSS", "MSIH"]),
        "ground_truth_label": "isMSIH",
        "n_heads": 8,
        "use_alibi": False,
        "stamp_version": Version("2.5.0"),
        "feature_dir": Path("features"),
        "train_patients": ["patient-0042"],
    }
    weights = generate_weights(layers | {"mlp_head.0": (2, width)}, prefix, **tensors)
    return {"state_dict": weights, "hyper_parameters": defaults | settings}


def make_clam_checkpoint(branch_count):
    layers = {f"attention_net.3.attention_{name}.0": (256, 512) for name in "ab"}
    layers |= {"attention_net.0": (512, 768), "attention_net.3.attention_c": (branch_count, 256)}
    layers |= {f"instance_classifiers.{index}": (2, 512) for index in (0, 1)}
    per_class = {f"classifiers.{index}": (1, 512) for index in (0, 1)}
    return generate_weights(layers | (per_class if branch_count > 1 else {"classifiers": (2, 512)}))


CHECKPOINT_FACTORIES = {
    "wagner": make_wagner_checkpoint,
    "stamp": make_stamp_checkpoint,
    "clam-sb": functools.partial(make_clam_checkpoint, 1),
    "clam-mb": functools.partial(make_clam_checkpoint, 2),
}


def save_checkpoint(path, checkpoint, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(checkpoint, path, **options)
    return path


def write_feature_file(path, values):
    with h5py.File(path, "w") as file:
        file["feats"], file.attrs["extractor"] = values.astype(np.float16), "synthetic"
    return path


@pytest.mark.parametrize("name", GOLDEN_LOGITS)
def test_logits_match_the_authors_code(tmp_path, name):
    path = save_checkpoint(tmp_path / "head.pt", CHECKPOINT_FACTORIES[name]())
    [ensemble] = load_ensembles([path], MSI_LABELS)
    actual = [ensemble.compute_logits(bag)[0] for bag in GOLDEN_BAGS]
    assert np.allclose(actual, GOLDEN_LOGITS[name], atol=2e-5, rtol=0)
    assert (ensemble.task.positive, ensemble.task.threshold) == ("MSIH", None)
    assert ensemble.task.classes.index("MSIH") == (0 if name == "wagner" else 1)
    if ensemble.task.model == "transformer":
        save_heads(tmp_path / "heads.safetensors", ensemble.heads)
        engine = TransformerEnsemble(tmp_path / "heads.safetensors")
        actual = [engine.compute_bag_outputs(bag, map)[0][0] for bag in GOLDEN_BAGS]
        assert np.allclose(actual, GOLDEN_LOGITS[name], atol=2e-5, rtol=0)


def test_clam_branches_merge_exactly_and_never_rule_out(tmp_path, run_cli):
    weights = {name.replace("net.3", "net.2"): v for name, v in make_clam_checkpoint(2).items()}
    for fold in (0, 1):  # In the oldest layout and file format.
        path = tmp_path / f"clam/s_{fold}_checkpoint.pt"
        save_checkpoint(path, weights, _use_new_zipfile_serialization=False)
    (tmp_path / "clam/split_0_results.pkl").write_bytes(b"not a head")
    features = write_feature_file(tmp_path / "a.h5", GOLDEN_BAGS[0])
    options = [*MSI_OPTIONS, "--trained-on", features, "-o", tmp_path / "bundle"]
    assert "2 clam-mb heads; never" in run_cli("export", "--heads", tmp_path / "clam", *options)
    with InProcessScorer(tmp_path / "bundle", qc=False, tumour_confirmed=True) as scorer:
        [head], result = scorer.heads, scorer.score(features)
        bags = [head(part, scorer.pool)[0] for part in np.split(GOLDEN_BAGS[1], [3, 200])]
    assert np.allclose(merge_bags(bags).logits, GOLDEN_LOGITS["clam-mb"][1], atol=2e-5, rtol=0)
    assert result.calls == {"isMSIH": "Undetermined"}
    assert "no-threshold" in result.reason_codes
    assert result.tile_scores["isMSIH"].attention.sum() == pytest.approx(1)
    assert "clam-mb heads of isMSIH" in check_triage_support([head.target])


def test_stamp_folds_import_without_their_code_or_patients(tmp_path, run_cli):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    category_forms = [
        ["MSS", "MSIH"],
        np.array(["MSS", "MSIH"], object),
        [*np.array(["MSS", "MSIH"])],
    ]
    for fold, categories in enumerate(category_forms):
        checkpoint = make_stamp_checkpoint("vision_transformer.", 16, categories=categories)
        save_checkpoint(tmp_path / f"run/split-{fold}/model.ckpt", checkpoint | {"x": Payload()})
    features = write_feature_file(tmp_path / "a.h5", GOLDEN_BAGS[0])
    command = ["export", "--heads", tmp_path / "run", "-o", tmp_path / "bundle"]
    assert "do not record which encoder" in run_cli(*command, exit_code=1)
    assert "isMSIH: 3 transformer heads; never" in run_cli(*command, "--trained-on", features)
    assert not (tmp_path / "executed").exists()
    assert all(b"patient-0042" not in file.read_bytes() for file in tmp_path.glob("bundle/*"))


@pytest.mark.parametrize(
    ("settings", "labels", "message"),
    [
        ({"use_alibi": True}, HeadLabels(), "its use_alibi is True"),
        ({"model_name": "trans_mil"}, HeadLabels(), "its model_name is trans_mil"),
        ({"task": "survival"}, HeadLabels(), "its task is survival"),
        ({"n_heads": 3}, HeadLabels(), "not a supported STAMP"),
        ({"categories": ["a", "b", "c"]}, HeadLabels(), "3 categories and 2 outputs"),
        ({"categories": ["a", "b"]}, HeadLabels(), "give --positive .* one of a, b"),
        ({}, HeadLabels(classes=("MSIH", "MSS")), "omit --class"),
    ],
)
def test_unsupported_stamp_checkpoints_are_refused(tmp_path, settings, labels, message):
    path = save_checkpoint(tmp_path / "model.ckpt", make_stamp_checkpoint(width=16, **settings))
    with pytest.raises(StainlineError, match=message):
        load_ensembles([path], labels)


def test_an_unknown_weight_or_missing_label_is_refused(tmp_path):
    path = save_checkpoint(tmp_path / "clam.pt", make_clam_checkpoint(1))
    with pytest.raises(StainlineError, match="give --target, and --class"):
        load_ensembles([path])
    features = write_feature_file(tmp_path / "a.h5", np.ones((2, 8)))
    with pytest.raises(StainlineError, match=r"takes 768 features .* has 8"):
        load_ensembles([path], HeadLabels("isMSIH", ("MSS", "MSIH"), trained_on=features))
    save_checkpoint(path, make_clam_checkpoint(1) | {"extra.weight": torch.ones(1)})
    with pytest.raises(StainlineError, match=r"Unexpected key.*extra\.weight"):
        load_ensembles([path], MSI_LABELS)


def test_wagner_heads_are_downloaded_and_identified_by_hash(tmp_path, monkeypatch):
    (tmp_path / "blob").write_text("hello\n")  # The expected value is from `git hash-object`.
    assert published.compute_git_hash(tmp_path / "blob").startswith("ce013625030ba8dba906f756")
    path = save_checkpoint(tmp_path / "host/KRAS_CRC_model.pth", make_wagner_checkpoint())
    with pytest.raises(StainlineError, match="not one of the paper's"):
        load_ensembles([path], published="wagner-2023")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=path.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(published, "WAGNER_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(published, "WAGNER_GIT_HASHES", {path.name: "0" * 40})
        with pytest.raises(StainlineError, match="wrong hash"):
            published.fetch_heads("wagner-2023", tmp_path, multi_input=False)
        published.WAGNER_GIT_HASHES[path.name] = published.compute_git_hash(path)
        [download] = published.fetch_heads("wagner-2023", tmp_path, multi_input=False)
        server.shutdown()
    [ensemble] = load_ensembles([download.rename(tmp_path / "a.pth")], published="wagner-2023")
    task = ensemble.task
    assert (task.target, task.classes, task.threshold) == ("KRAS", ("MUT", "WT"), None)
    assert (task.space.encoder, task.space.recipe.stain) == ("ctranspath", "none")


def write_graph(path, signature, body):
    constants = "float[3,2] w = {1, 0, 0, 2, -1, 1}, float[3,1] v = {1, -2, 0.5}"
    constants += ", int64[1] axis0 = {0}, int64[1] axis1 = {1}"
    text = f'<ir_version: 9, opset_import: ["" : 19]> head {signature} <{constants}> {{{body}}}'
    onnx.save(onnx.parser.parse_model(text), path)
    return path


MEAN_GRAPH = "mean = ReduceMean(x, axis0) logits = MatMul(mean, w)"
TILE_SIGNATURE = "(float[n,3] x) => (float[n,1] attention, float[n,1,2] logits)"
TILE_LOGITS = "rows = MatMul(x, w) logits = Unsqueeze(rows, axis1)"
TILES = np.array([[1.0, 0.0, 0.5], [0.0, 0.25, 1.0], [2.0, 1.0, 0.0]])
W, V = np.array([[1, 0], [0, 2], [-1, 1]]), np.array([1, -2, 0.5])


@pytest.mark.parametrize(
    ("signature", "body", "expected_margin"),
    [
        ("(float[n,3] x) => (float[1,2] logits)", MEAN_GRAPH, TILES.mean(axis=0) @ W @ [-1, 1]),
        (
            "(float[1,n,3] x) => (float[1,1] y)",
            "peak = ReduceMax<keepdims=0>(x, axis1) y = MatMul(peak, v)",
            TILES.max(axis=0) @ V,
        ),
        (
            TILE_SIGNATURE,
            f"attention = MatMul(x, v) {TILE_LOGITS}",
            np.average(TILES @ W @ [-1, 1], weights=np.exp(TILES @ V)),
        ),
    ],
)
def test_onnx_heads_score_features(tmp_path, run_cli, signature, body, expected_margin):
    features = write_feature_file(tmp_path / "a.h5", TILES)
    head = write_graph(tmp_path / "head.onnx", signature, body)
    run_cli("export", "--heads", head, *MSI_OPTIONS, "--trained-on", features, "-o", tmp_path / "b")
    for backend in ("openvino", "onnxruntime"):
        with InProcessScorer(tmp_path / "b", backend=backend, qc=False) as scorer:
            result = scorer.score(features, tumour_confirmed=True)
        probability = 1 / (1 + np.exp(-expected_margin))
        assert result.probabilities["isMSIH_MSIH"] == pytest.approx(probability, abs=1e-6)
        assert result.calls == {"isMSIH": "Undetermined"}


@pytest.mark.parametrize(
    ("signature", "body", "message"),
    [
        ("(float[4,3] x) => (float[1,2] logits)", MEAN_GRAPH, "dynamic tile count"),
        ("(float[n,3] x) => (float[1,2] y)", f"{MEAN_GRAPH} y = Softmax(logits)", "probabilities"),
        ("(float[n,3] x) => (float[1,2] y)", f"{MEAN_GRAPH} y = Sigmoid(logits)", "probabilities"),
        ("(float[n,3] x) => (float[n,2] y)", "y = MatMul(x, w)", "must be the bag's logits"),
        (
            "(float[n,3] x) => (float[1,2] logits, float[n,1] y)",
            f"{MEAN_GRAPH} y = MatMul(x, v)",
            "non-negative attention",
        ),
        (
            TILE_SIGNATURE,
            f"scores = MatMul(x, v) attention = Softmax<axis=0>(scores) {TILE_LOGITS}",
            "depends on the other tiles",
        ),
    ],
)
def test_unusable_onnx_heads_are_refused(tmp_path, signature, body, message):
    with pytest.raises(StainlineError, match=f"head.onnx is not a usable .*{message}"):
        load_ensembles([write_graph(tmp_path / "head.onnx", signature, body)], MSI_LABELS)


def test_an_onnx_head_exports_without_torch(tmp_path):
    head = write_graph(tmp_path / "head.onnx", "(float[n,3] x) => (float[1,2] logits)", MEAN_GRAPH)
    program = "import sys; sys.modules.update(torch=None, timm=None); "
    program += "from stainline.cli import main; main()"
    options = [*MSI_OPTIONS, "--trained-on", write_feature_file(tmp_path / "a.h5", TILES)]
    command = [sys.executable, "-c", program, "export", "--heads", head, *options]
    subprocess.run([*command, "-o", tmp_path / "bundle"], check=True)
    assert (tmp_path / "bundle/heads-0.onnx").read_bytes() == head.read_bytes()


def test_checkpoints_join_ctranspath_without_stain_normalisation(tmp_path, run_cli, monkeypatch):
    original = definitions.ENCODER_DEFINITIONS["ctranspath"]
    definition = dataclasses.replace(original, arguments={"depths": (1, 1, 1, 1)})
    state = networks.create_defined_network(definition).state_dict()
    for index in (1, 2, 3):  # The authors' Swin downsamples at the end of a stage.
        prefixes = f"layers.{index}.downsample", f"layers.{index - 1}.downsample"
        state = {key.replace(*prefixes): tensor for key, tensor in state.items()}
    weights = save_checkpoint(tmp_path / "ctranspath.pth", {"model": state})
    head = save_checkpoint(tmp_path / "head.pth", make_wagner_checkpoint())
    digest = compute_sha256(weights)
    definition = dataclasses.replace(definition, sha256=digest)
    monkeypatch.setitem(definitions.ENCODER_DEFINITIONS, "ctranspath", definition)
    monkeypatch.setitem(
        published.WAGNER_GIT_HASHES, "MSI_high_CRC_model.pth", published.compute_git_hash(head)
    )
    monkeypatch.setattr(published, "fetch_tumour_classifier", mock.Mock(return_value=[]))
    write_bundle = mock.Mock(side_effect=StainlineError("reached write_bundle"))
    monkeypatch.setattr(exporter, "write_bundle", write_bundle)
    command = ["export", "--weights", weights, "-o", tmp_path / "bundle", "--heads"]
    assert "another encoder" in run_cli(*command, head, "--published=wagner-2023", exit_code=1)
    space = msgspec.structs.replace(published.WAGNER_SPACE, encoder_digest=digest)
    monkeypatch.setattr(published, "WAGNER_SPACE", space)
    stamp = save_checkpoint(tmp_path / "model.ckpt", make_stamp_checkpoint(width=16))
    for options in ([head, "--published=wagner-2023"], [stamp, "--encoder=ctranspath"]):
        assert "reached write_bundle" in run_cli(*command, *options, exit_code=1)
        _, actual_space, _, [ensemble] = write_bundle.call_args.args
        assert (actual_space.digest, ensemble.task.target) == (space.digest, "isMSIH")
