"""The table of encoders, strict loading, pooling and the input transform."""

import json
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from timm.layers import SwiGLUPacked

from stainline import StainlineError
from stainline.engine.bundle.feature_space import EncoderOptions
from stainline.engine.bundle.recipe import RECIPES, InputTransform
from stainline.engine.inference.encoder import compute_relative_error
from stainline.engine.inference.runners import OpenVinoRunner
from stainline.engine.preprocessing.preprocessor import TilePreprocessor
from stainline.export.graphs import export_encoder_graph
from stainline.models.encoders import networks
from stainline.models.encoders.definitions import ENCODER_DEFINITIONS, find_definition
from stainline.models.encoders.pretrained import TileEncoder, load_encoder

UNIT_RANGE = EncoderOptions(mean=(0.0, 0.0, 0.0), std=(1.0, 1.0, 1.0))

# The published parameter count in millions, the feature width, and the register count.
TIMM_VITS = {
    "uni": (303.4, 1024, 0),
    "uni2-h": (681.4, 1536, 8),
    "virchow": (631.2, 2560, 0),
    "virchow2": (631.2, 2560, 4),
    "h-optimus-0": (1135, 1536, 4),
    "h-optimus-1": (1135, 1536, 4),
    "h0-mini": (85.7, 768, 4),
    "gigapath": (1135, 1536, 0),
    "kaiko-vits16": (21.7, 384, 0),
    "kaiko-vits8": (21.7, 384, 0),
    "kaiko-vitb16": (85.8, 768, 0),
    "kaiko-vitb8": (85.8, 768, 0),
    "lunit-vits16": (21.7, 384, 0),
    "lunit-vits8": (21.7, 384, 0),
    "dinov2-small-reg4": (22.06, 384, 4),
}


@pytest.fixture
def tile(scene):
    return scene[:512, :512].copy()


def shrink_definition(monkeypatch, name, **arguments):
    definition = ENCODER_DEFINITIONS[name]
    definition = replace(definition, arguments={**definition.arguments, **arguments})
    monkeypatch.setitem(ENCODER_DEFINITIONS, name, definition)
    return definition


def randomise_weights(network):
    """Layer scales start near zero, and biases at zero, which would hide a fault."""
    torch.manual_seed(0)
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return network.eval().requires_grad_(False)


def encode_tile(encoder, tile):
    """Preprocess `tile` as the engine does with the encoder's own transform, and encode it."""
    transform = InputTransform.from_crop_fraction(
        encoder.input_px, encoder.crop_fraction, encoder.interpolation
    )
    recipe = RECIPES["msintuit"].replace_input_transform(transform, encoder.input_px)
    pixels = TilePreprocessor(recipe, encoder.input_px).process_image(tile, is_jpeg=True)
    return encoder.encode_tiles(pixels[None])


def transform_with_timm(tile, definition):
    transform = timm.data.create_transform(
        definition.input_px,
        mean=definition.normalisation[0],
        std=definition.normalisation[1],
        crop_pct=definition.crop_fraction,
        interpolation=definition.interpolation,
    )
    return transform(Image.fromarray(tile))[None]


@pytest.mark.parametrize("name", TIMM_VITS)
def test_a_timm_vit_has_its_published_size_and_pooling(tmp_path, monkeypatch, tile, name):
    parameter_count_m, width, register_count = TIMM_VITS[name]
    with torch.device("meta"):
        full_network = networks.create_defined_network(find_definition(name))
    actual_count_m = sum(weight.numel() for weight in full_network.parameters()) / 1e6
    assert actual_count_m == pytest.approx(parameter_count_m, rel=2e-3)
    has_swiglu = isinstance(full_network.blocks[0].mlp, SwiGLUPacked.func)
    assert has_swiglu == name.startswith(("uni2", "virchow", "h-", "h0", "giga"))
    assert not has_swiglu or isinstance(full_network.blocks[0].mlp.act, torch.nn.SiLU)

    definition = shrink_definition(monkeypatch, name, embed_dim=24, depth=1, num_heads=2)
    assert definition.width == full_network.num_features
    network = randomise_weights(networks.create_defined_network(definition))
    torch.save(network.state_dict(), tmp_path / "weights.bin")
    network.set_input_size((224, 224))
    tokens = network.forward_features(transform_with_timm(tile, definition))
    expected = torch.cat([tokens[:, 0], tokens[:, 1 + register_count :].mean(1)], 1)
    encoder = load_encoder(definition.source, tmp_path / "weights.bin")
    assert (encoder.name, encoder.licence) == (name, definition.licence)
    expected = expected[:, : 24 * width // definition.width].numpy()
    assert compute_relative_error(encode_tile(encoder, tile), expected) < 1e-4


@pytest.mark.parametrize(
    ("name", "model_type", "settings"),
    [
        ("phikon", "vit", {"patch_size": 16, "intermediate_size": 48}),
        ("phikon-v2", "dinov2", {"patch_size": 16}),
        ("midnight-12k", "dinov2", {"image_size": 518, "use_swiglu_ffn": True}),
        ("hibou-b", "dinov2_with_registers", {"patch_size": 14, "use_swiglu_ffn": True}),
    ],
)
def test_a_transformers_vit_loads_strictly(tmp_path, tile, name, model_type, settings):
    size = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, **size, **settings)
    model = randomise_weights(transformers.AutoModel.from_config(config))
    model.save_pretrained(tmp_path)
    path, pooling = tmp_path / "model.safetensors", EncoderOptions(pooling="cls+mean")
    tokens = model(transform_with_timm(tile, find_definition(name))).last_hidden_state
    expected = torch.cat([tokens[:, 0], tokens[:, 5 if name == "hibou-b" else 1 :].mean(1)], 1)
    actual = encode_tile(load_encoder(name, path, pooling), tile)
    assert compute_relative_error(actual, expected.numpy()) < 1e-4
    assert load_encoder(name, path).width == (48 if name == "midnight-12k" else 24)
    state = {key: tensor.clone() for key, tensor in load_file(path).items()}
    incomplete = {key: tensor for key, tensor in state.items() if key != "layernorm.bias"}
    for weights in (incomplete, state | {"extra": torch.zeros(1)}):
        save_file(weights, path)
        with pytest.raises(StainlineError, match="does not hold the weights"):
            load_encoder(name, path)


def test_dinov2_matches_the_processor_and_model_of_transformers(model_hub, tile):
    name = "facebook/dinov2-small"
    inputs = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")(
        Image.fromarray(tile), return_tensors="pt"
    )
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(name)(**inputs).pooler_output.numpy()
    assert compute_relative_error(encode_tile(load_encoder(name), tile), expected) < 1e-4


def test_ctranspath_loads_the_authors_layout_and_exports(tmp_path, monkeypatch, tile):
    name = "ctranspath"
    with torch.device("meta"):
        full_network = networks.create_defined_network(find_definition(name))
    assert round(sum(weight.numel() for weight in full_network.parameters()), -5) == 27_500_000
    size = {"embed_dim": 16, "depths": (2, 1, 1, 1), "num_heads": (1, 1, 1, 1)}
    definition = shrink_definition(monkeypatch, name, **size)
    network = randomise_weights(networks.create_defined_network(definition))
    state = network.state_dict()
    assert {f"patch_embed.proj.{i}.weight" for i in (0, 1, 3, 4, 6)} < state.keys()
    # The authors' Swin downsamples at the end of a stage, and stores its index tables.
    for i in (1, 2, 3):
        old_prefix, new_prefix = f"layers.{i}.downsample", f"layers.{i - 1}.downsample"
        state = {key.replace(old_prefix, new_prefix): tensor for key, tensor in state.items()}
    state["layers.0.blocks.1.attn_mask"] = torch.zeros(64, 49, 49)
    torch.save({"model": state}, tmp_path / "weights.pth")
    encoder = load_encoder(name, tmp_path / "weights.pth")
    expected = network.forward_features(transform_with_timm(tile, definition)).mean(dim=(1, 2))
    assert compute_relative_error(encode_tile(encoder, tile), expected.numpy()) < 1e-4
    assert (encoder.name, encoder.licence) == (f"{name}-custom", "not stated")
    graph = export_encoder_graph(encoder).SerializeToString()
    tiles = tile[None, :224, :224].copy()
    [actual] = OpenVinoRunner(graph, "fp32", thread_count=1)(tiles)
    assert compute_relative_error(actual, encoder.encode_tiles(tiles)) < 1e-4


def test_conch_pools_with_its_query_and_ignores_the_other_towers(tmp_path, monkeypatch, tile):
    definition = shrink_definition(monkeypatch, "conch", embed_dim=24, depth=1, num_heads=2)
    network = randomise_weights(networks.create_defined_network(definition))
    state = {f"visual.{key}": tensor for key, tensor in network.state_dict().items()}
    unused_keys = ("visual.proj_contrast", "visual.ln_caption.bias", "text.cls_emb", "logit_scale")
    torch.save(state | dict.fromkeys(unused_keys, torch.zeros(1)), tmp_path / "weights.bin")
    pool, attention = network.attn_pool_contrast, network.attn_pool_contrast.attn
    tokens = pool.ln_k(network.trunk.forward_features(transform_with_timm(tile, definition)))[0]
    weights = attention.q_proj_weight, attention.k_proj_weight, attention.v_proj_weight
    projections = zip(weights, attention.in_proj_bias.chunk(3), strict=True)
    query, keys, values = (
        (inputs @ weight.T + bias).view(-1, 8, 64).transpose(0, 1)
        for inputs, (weight, bias) in zip(
            (pool.ln_q(pool.query), tokens, tokens), projections, strict=True
        )
    )
    pooled = ((query @ keys.mT / 8).softmax(-1) @ values).reshape(1, 512)
    expected = network.ln_contrast(attention.out_proj(pooled)).numpy()
    actual = encode_tile(load_encoder("conch", tmp_path / "weights.bin"), tile)
    assert compute_relative_error(actual, expected) < 1e-4


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    """Serve `tmp_path` as the hub's only repository. Return a function that writes a model."""
    monkeypatch.setattr(
        "timm.models._hub.hf_hub_download", lambda *_, **file: tmp_path / file["filename"]
    )
    monkeypatch.setattr("timm.models._hub.download_from_hf", lambda _, name, **__: tmp_path / name)

    def publish_model(architecture, *, omit_key=None, **arguments):
        network = randomise_weights(timm.create_model(architecture, **arguments))
        timm.models._hub.save_config_for_hf(network, tmp_path / "config.json", model_args=arguments)
        state = {key: tensor for key, tensor in network.state_dict().items() if key != omit_key}
        save_file(state, tmp_path / "model.safetensors")
        return network

    return publish_model


def test_a_hub_checkpoint_with_a_missing_key_is_refused(mock_hub):
    mock_hub("test_resnet", omit_key="layer1.0.conv1.weight")
    with pytest.raises(StainlineError, match=r"Missing key.*layer1\.0\.conv1\.weight"):
        load_encoder("lab/model")


def test_a_hub_model_has_the_transform_of_timm(tmp_path, mock_hub, tile):
    network = mock_hub("test_vit")
    config = timm.data.resolve_model_data_config(network)
    assert (config["crop_pct"], config["interpolation"]) == (0.95, "bicubic")
    network.reset_classifier(0)
    expected = network(timm.data.create_transform(**config)(Image.fromarray(tile))[None]).numpy()
    encoder = load_encoder("lab/model")
    assert compute_relative_error(encode_tile(encoder, tile), expected) < 1e-4
    local_encoder = load_encoder("test_vit", tmp_path / "model.safetensors")
    assert np.array_equal(encode_tile(local_encoder, tile), encode_tile(encoder, tile))
    assert local_encoder.digest == encoder.digest == TileEncoder("any", network, "").digest


def test_a_model_that_outputs_tokens_needs_a_pooling(mock_hub):
    mock_hub("test_vit", global_pool="", reg_tokens=2)
    with pytest.raises(StainlineError, match=r"outputs \(103, 64\) for each tile.*--pooling"):
        load_encoder("lab/model")
    encoders = [
        load_encoder("lab/model", options=EncoderOptions(pooling=pooling))
        for pooling in ("cls", "mean", "cls+mean")
    ]
    assert [encoder.width for encoder in encoders] == [64, 64, 128]
    assert len({encoder.digest for encoder in encoders}) == 3
    mock_hub("test_resnet")
    with pytest.raises(StainlineError, match="does not output tokens"):
        load_encoder("lab/model", options=EncoderOptions(pooling="mean"))


def test_own_weights_take_nothing_from_the_checkpoint_of_timm(tmp_path):
    torch.save(timm.create_model("test_vit").state_dict(), path := tmp_path / "own.pth")
    other_config = {"architecture": "resnet18", "pretrained_cfg": {"mean": [0] * 3, "std": [1] * 3}}
    (tmp_path / "config.json").write_text(json.dumps(other_config))
    for options in (EncoderOptions(), EncoderOptions(mean=UNIT_RANGE.mean)):
        with pytest.raises(StainlineError, match="give --mean and --std"):
            load_encoder("test_vit", path, options)
    encoder = load_encoder("test_vit", path, UNIT_RANGE)
    assert (encoder.mean, encoder.std) == (UNIT_RANGE.mean, UNIT_RANGE.std)
    assert (encoder.licence, encoder.crop_fraction) == ("not stated", 1)
    assert encoder.digest != load_encoder("test_vit", path, assume_normalisation=True).digest


def test_licence_and_gating_are_shown(tmp_path, monkeypatch, run_cli):
    lines = {line.split()[0]: line for line in run_cli("export", "--list-encoders").splitlines()}
    assert lines.keys() == ENCODER_DEFINITIONS.keys()
    assert "gated" in lines["uni"] and "CC BY-NC-ND" in lines["uni"]

    def refuse_download(*_):
        raise OSError("403 Client Error")

    monkeypatch.setattr(networks, "hf_hub_download", refuse_download)
    output = run_cli("export", "--encoder", "MahmoodLab/UNI", "-o", tmp_path / "b", exit_code=1)
    assert "CC BY-NC-ND" in output and "gated: request access" in output
