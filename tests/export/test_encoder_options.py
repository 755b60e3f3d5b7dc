"""Tile and transform options, ONNX encoders, large graphs, and heads from other tools' features."""

import subprocess
import sys
from dataclasses import replace

import h5py
import msgspec
import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper, parser

from stainline import StainlineError
from stainline.benchmarks.baselines.reference import ReferencePipeline
from stainline.engine.bundle.feature_space import EncoderOptions, FeatureSpace
from stainline.engine.bundle.loader import Bundle
from stainline.engine.bundle.recipe import RECIPES, InputTransform
from stainline.engine.features.feature_file import read_features
from stainline.engine.inference.encoder import compute_relative_error
from stainline.engine.inference.runners import OpenVinoRunner
from stainline.engine.scoring.in_process import InProcessScorer
from stainline.export import external_spaces, large_graphs
from stainline.export.onnx_encoder import OnnxEncoder
from stainline.export.recipe_options import RecipeOptions, resolve_recipe
from stainline.models.encoders.definitions import ENCODER_DEFINITIONS
from stainline.models.encoders.networks import create_defined_network
from stainline.models.heads.attmil import AttMIL
from stainline.models.heads.ensemble import Ensemble
from stainline.models.heads.task import PredictionTask

NORMALISATION = EncoderOptions(mean=(0.7, 0.5, 0.6), std=(0.2, 0.3, 0.1))
NORMALISATION_ARGUMENTS = ["--mean", *NORMALISATION.mean, "--std", *NORMALISATION.std]


def write_token_graph(path, *, batch_axis="n", side_px=64):
    """Write a graph whose 19 tokens are 3 copies of their maximum, then 4 x 4 patches."""
    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 13]>
        encoder (float[{batch_axis}, 3, {side_px}, {side_px}] tiles) => (float[n, 19, 8] tokens)
        <int64[3] shape = {{0, 8, 16}}> {{
            maps = Conv<strides = [16, 16]>(tiles, weight, bias)
            flat = Reshape(maps, shape)
            patches = Transpose<perm = [0, 2, 1]>(flat)
            prefix = ReduceMax<axes = [1]>(patches)
            tokens = Concat<axis = 1>(prefix, prefix, prefix, patches)
        }}""")
    rng = np.random.default_rng(0)
    for name, shape in (("weight", (8, 3, 16, 16)), ("bias", (8,))):
        values = rng.normal(0, 0.05, shape).astype("f")
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    onnx.save(model, path)
    return path


def test_an_onnx_encoder_is_normalised_and_pooled(tmp_path):
    path = write_token_graph(tmp_path / "model.onnx")
    encoder = OnnxEncoder(path, msgspec.structs.replace(NORMALISATION, pooling="cls+mean"))
    tiles = np.random.default_rng(1).integers(256, size=(3, 64, 64, 3), dtype=np.uint8)
    images = ((tiles / 255 - NORMALISATION.mean) / NORMALISATION.std).transpose(0, 3, 1, 2)
    [tokens] = OpenVinoRunner(path, "fp32", thread_count=1)(images.astype("f", order="C"))
    expected = np.hstack([tokens[:, 0], tokens[:, 3:].mean(axis=1)])
    [actual] = OpenVinoRunner(encoder.graph.SerializeToString(), "fp32", thread_count=1)(tiles)
    assert compute_relative_error(actual, expected) < 1e-4
    variants = ({"pooling": "cls"}, {"pooling": "mean"}, {"pooling": "cls", "std": (1.0, 1.0, 1.0)})
    digests = {
        OnnxEncoder(path, msgspec.structs.replace(NORMALISATION, **v)).digest for v in variants
    }
    assert len(digests) == len(variants)


@pytest.mark.parametrize(
    ("graph_options", "options", "cause"),
    [
        ({}, EncoderOptions(pooling="cls"), "give --mean and --std"),
        ({}, NORMALISATION, r"outputs \(19, 8\) for each tile"),
        ({"batch_axis": 1}, NORMALISATION, "dynamic batch size"),
        ({"side_px": "side"}, NORMALISATION, "--input-px is None"),
    ],
)
def test_an_unusable_onnx_encoder_is_refused(tmp_path, graph_options, options, cause):
    with pytest.raises(StainlineError, match=cause):
        OnnxEncoder(write_token_graph(tmp_path / "model.onnx", **graph_options), options)


def test_an_onnx_encoder_exports_without_torch(tmp_path):
    script = (
        "import sys; sys.modules.update(torch=None, timm=None); "
        "from stainline.cli import main; main()"
    )
    options = ["--encoder", write_token_graph(tmp_path / "model.onnx"), "--pooling", "mean"]
    options += [*NORMALISATION_ARGUMENTS, "--stain", "none", "--tile-px", 128, "-o", tmp_path / "b"]
    subprocess.run([sys.executable, "-c", script, "export", *map(str, options)], check=True)
    manifest = Bundle.from_directory(tmp_path / "b").manifest
    assert (manifest.space.width, manifest.encoder.input_px) == (8, 64)
    assert manifest.encoder.precisions["fp16"].parity.passed


def test_an_onnx_encoder_exports_although_one_precision_cannot(tmp_path, run_cli):
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["": 19]>
        encoder (float[n, 3, 64, 64] images) => (float[n, 3, 1, 1] features) {
            gain = Constant<value_float = 2.0>()
            scaled = Mul(images, gain)
            features = GlobalAveragePool(scaled)
        }""")
    onnx.save(model, tmp_path / "model.onnx")
    options = ["--encoder", tmp_path / "model.onnx", *NORMALISATION_ARGUMENTS, "--stain", "none"]
    assert "Cannot convert model.onnx to fp16" in run_cli("export", *options, "-o", tmp_path / "b")
    assert "fp16" not in Bundle.from_directory(tmp_path / "b").manifest.encoder.precisions


def test_a_large_graph_keeps_its_weights_in_a_verified_file(tmp_path, monkeypatch, run_cli):
    monkeypatch.setattr(large_graphs, "MAX_EMBEDDED_VALUES", 1000)
    options = ["--encoder", write_token_graph(tmp_path / "model.onnx"), "--pooling", "cls"]
    options += [*NORMALISATION_ARGUMENTS, "--stain", "none", "-o", tmp_path / "b"]
    for _ in range(2):  # The second export replaces the first.
        run_cli("export", *options)
    graphs = Bundle.from_directory(tmp_path / "b").manifest.encoder.precisions
    assert graphs["fp32"].parity.feature_error < 1e-5 < graphs["fp16"].parity.feature_error < 0.01
    fp16_data, fp32_data = sorted((tmp_path / "b").glob("*.data"))
    assert fp32_data.stat().st_size == 2 * fp16_data.stat().st_size == 4 * 8 * 3 * 16 * 16
    fp32_data.write_bytes(bytes(fp32_data.stat().st_size))
    with pytest.raises(StainlineError, match="wrong hash"):
        Bundle.from_directory(tmp_path / "b")


@pytest.mark.parametrize(
    "options",
    [
        RecipeOptions(resize_px=256),
        RecipeOptions(interpolation="bicubic"),
        RecipeOptions(tile_um=128),
        RecipeOptions(tile_px=224),
    ],
)
def test_each_recipe_option_gives_another_feature_space(options):
    default = FeatureSpace("any", "abc", 8, RECIPES["standard"])
    recipe = resolve_recipe(default.recipe, options, 224)
    with pytest.raises(StainlineError, match="another encoder or recipe"):
        default.require_compatible(FeatureSpace("any", "abc", 8, recipe), needed_by="the heads")
    defaults = RecipeOptions(None, None, 256, 512, 224, "bilinear")
    assert (
        FeatureSpace("any", "abc", 8, resolve_recipe(recipe, defaults, 224)).digest
        == default.digest
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (RecipeOptions(resize_px=200), "--resize-px 224 or more"),
        (RecipeOptions(recipe="niehues-2023", tile_px=224), "fixed tile"),
    ],
)
def test_an_impossible_recipe_is_refused(options, cause):
    with pytest.raises(StainlineError, match=cause):
        resolve_recipe(RECIPES["standard"], options, 224)


def make_external_space(extractor, width, tile_um=256.0, tile_px=None):
    return FeatureSpace(extractor, extractor, width, None, tile_um, tile_px)


@pytest.mark.parametrize(
    ("extractor", "width", "expected"),
    [
        ("ctranspath", 768, ("ctranspath", None, 224)),
        ("xiyuewang-ctranspath-7c998680-0a1b2c3d", 768, ("ctranspath", None, 224)),
        ("trident-ctranspath-256px-10x", 768, ("chief-ctranspath", None, 256)),
        ("virchow2", 1280, ("virchow2", "cls", 224)),
        ("trident-virchow2-224px-20x", 2560, ("virchow2", "cls+mean", 224)),
        ("trident-midnight12k-224px-20x", 1536, ("midnight-12k", "cls", 224)),
        ("h_optimus_0-0a1b2c3d", 1536, ("h-optimus-0", "cls", 224)),
    ],
)
def test_the_tool_and_the_width_identify_the_encoder(extractor, width, expected):
    space = make_external_space(extractor, width)
    name = external_spaces.find_external_definition(space).name
    pooling = external_spaces.infer_encoder_options(space).pooling
    assert (name, pooling, external_spaces.infer_recipe(space).tile_px) == expected


def test_only_the_same_encoder_and_tiles_join_an_external_space():
    external = make_external_space("gigapath", 1536, 128.0, 256)
    recipe = msgspec.structs.replace(
        RECIPES["standard"],
        **{"stain": "none", "tile_um": 128.0, "tile_px": 256},
        input_transform=InputTransform(256, "bicubic"),
    )
    space = FeatureSpace("gigapath", "abc", 1536, recipe)
    joined = external_spaces.join_external_space(space, external)
    joined.require_compatible(external, needed_by="the heads")
    for other in (
        make_external_space("gigapath", 1536, 128.0, 224),
        make_external_space("gigapath", 1536, 256.0, 256),
        make_external_space("uni2", 1536, 128.0, 256),
    ):
        with pytest.raises(StainlineError, match="another encoder"):
            joined.require_compatible(other, needed_by="the heads")
    for change in (
        {"encoder": "h-optimus-0"},
        {"encoder_options": EncoderOptions(pooling="mean")},
        {"encoder_options": NORMALISATION},
        {"recipe": msgspec.structs.replace(recipe, stain="macenko")},
    ):
        with pytest.raises(StainlineError, match="That is --encoder gigapath"):
            external_spaces.join_external_space(msgspec.structs.replace(space, **change), external)
    for extractor in ("STAMP-extract-1.0_ctranspath", "trident-hibou_l-224px-20x", ""):
        with pytest.raises(StainlineError, match="not an extractor"):
            external_spaces.join_external_space(space, make_external_space(extractor, 1536))


def test_heads_from_stamp_features_score_slides_and_those_features(
    tmp_path, monkeypatch, run_cli, slide
):
    size = {"img_size": 224, "patch_size": 16, "embed_dim": 24, "depth": 1, "num_heads": 2}
    definition = replace(ENCODER_DEFINITIONS["gigapath"], width=24, arguments=size)
    monkeypatch.setitem(ENCODER_DEFINITIONS, "gigapath", definition)
    torch.manual_seed(0)
    network = create_defined_network(definition)
    network.blocks[0].ls1.gamma.data.fill_(1)
    torch.save(network.state_dict(), weights := tmp_path / "weights.bin")
    with h5py.File(tmp_path / "stamp.h5", "w") as file:
        file["feats"] = np.random.default_rng(0).random((9, 24), "f")
        file.attrs.update(extractor="gigapath", stamp_version="2.5.0", unit="um")
        file.attrs.update(tile_size_um=256.0, tile_size_px=224)
    external = read_features(tmp_path / "stamp.h5").space
    task = PredictionTask("isMSIH", ("MSIH", "nonMSIH"), "MSIH", external, 0.9, "training")
    ensemble = Ensemble(task, [AttMIL(24, 2).eval().requires_grad_(False)])
    monkeypatch.setattr("stainline.export.exporter.load_ensembles", lambda *_, **__: [ensemble])
    options = ["--encoder", "gigapath", "--weights", weights, "--heads", tmp_path]
    output = run_cli("export", *options, "-o", tmp_path / "b")
    assert "never rules out, since its threshold was set on another tool's features" in output

    expected = ReferencePipeline(Bundle.from_directory(tmp_path / "b"), weights).score_slide(
        slide, None
    )
    with InProcessScorer(tmp_path / "b", device="cpu", precision="fp32", qc=False) as scorer:
        result = scorer.score(slide)
        assert scorer.score(tmp_path / "stamp.h5").status == "scored"
    assert result.probabilities == pytest.approx(expected.probabilities, abs=1e-4)
    assert compute_relative_error(result.features.values.astype("f"), expected.features) < 1e-3
