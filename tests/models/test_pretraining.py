"""Encoder pretraining, and the choice of feature block."""

import json
import shutil
import sys

import pytest
import torch

from stainline.engine.bundle.loader import Bundle
from stainline.models.encoders.pretrained import load_encoder
from stainline.models.encoders.trained import read_encoder

SMALL = ["--encoder", "test_resnet", "--input-px", 48, "--stain", "none", "--batch", 16]


@pytest.fixture(scope="module")
def tiles(shared_data):
    return shared_data / "tiles/crc_val_he_7k"


@pytest.fixture(scope="module")
def supervised(tmp_path_factory, run_cli, tiles):
    out = tmp_path_factory.mktemp("pretrained") / "encoder"
    run_cli("pretrain", tiles, "--method", "supervised", *SMALL, "--epochs", 30, "-o", out)
    return out


def test_tissue_classes_are_learnt(supervised):
    report = json.loads((supervised / "pretrain.json").read_text())
    assert (len(report["classes"]), report["tiles"], report["held_out"]) == (8, 58, 14)
    assert report["after"] >= 0.5 > report["before"]


def test_moco_learns_and_opens_no_connection(tmp_path, run_cli, shared_data):
    for directory in sorted((shared_data / "tcga-msi/tiles").iterdir())[::3]:
        shutil.copytree(directory, tmp_path / "tiles" / directory.name)
    events, is_recording = [], [True]
    sys.addaudithook(lambda e, _: is_recording and e.startswith("socket.") and events.append(e))
    options = ["--method", "moco", *SMALL, "--epochs", 5, "--precision", "fp32"]
    run_cli("pretrain", tmp_path / "tiles", *options, "-o", tmp_path / "e")
    is_recording.clear()
    report = json.loads((tmp_path / "e/pretrain.json").read_text())
    assert report["after"] > report["before"] + 0.05
    assert not {"socket.connect", "socket.getaddrinfo", "socket.sendto"} & {*events}
    assert read_encoder(tmp_path / "e/encoder.safetensors")[0].name == "moco-test_resnet"


def test_export_uses_penultimate_block_and_training_recipe(tmp_path, run_cli, supervised, slide):
    run_cli("export", "--encoder", supervised, "--block", "penultimate", "-o", tmp_path / "b")
    space = Bundle.from_directory(tmp_path / "b").manifest.space
    last, _ = read_encoder(supervised / "encoder.safetensors")
    assert (space.recipe.stain, space.encoder) == ("none", "supervised-test_resnet@penultimate")
    assert space.encoder_digest != last.digest
    run_cli("bench", "parity", tmp_path / "b", slide, "--precision", "fp32", "-o", tmp_path)


def test_the_penultimate_block_of_a_resnet_is_its_third_stage(tiny_encoder):
    encoder, outputs = load_encoder(*tiny_encoder[1::2]), []
    tiles = torch.randint(256, (2, 160, 160, 3), dtype=torch.uint8)
    actual = encoder.select_block("penultimate")(tiles)
    encoder.network.layer3.register_forward_hook(lambda *hooked: outputs.append(hooked[2]))
    encoder(tiles)
    assert torch.allclose(actual, outputs[0].mean(dim=(2, 3)))


def test_heads_are_refused_with_another_block(tmp_path, run_cli, tiny_encoder, cohort):
    options = [*tiny_encoder, "--block", "penultimate", "--heads", cohort / "run"]
    assert "another encoder" in run_cli("export", *options, "-o", tmp_path / "b", exit_code=1)


def test_pretrain_rejects_unusable_tile_directories(tmp_path, run_cli, tiles):
    def get_error_output(directory, method):
        return run_cli(
            "pretrain", directory, "--method", method, *SMALL, "-o", tmp_path / "e", exit_code=1
        )

    assert "for each tissue class" in get_error_output(tiles / "TUM", "supervised")
    assert "has 10 tiles" in get_error_output(tiles / "TUM", "moco")
    assert "holds no tile" in get_error_output(tmp_path, "moco")
    for name in ("TUM", "not done"):
        shutil.copytree(tiles / "TUM", tmp_path / "classes" / name)
    assert "no tissue class: not done" in get_error_output(tmp_path / "classes", "supervised")
