"""A bundle with seeded random weights, for a machine without network access."""

from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torch.optim.swa_utils import update_bn

from stainline.engine.bundle.feature_space import EncoderOptions
from stainline.engine.bundle.recipe import RECIPES
from stainline.engine.preprocessing.preprocessor import TilePreprocessor
from stainline.export.bundle_writer import write_bundle
from stainline.export.samples import generate_tile_samples
from stainline.models.encoders.pretrained import load_encoder
from stainline.models.heads.attmil import AttMIL
from stainline.models.heads.ensemble import Ensemble
from stainline.models.heads.task import PredictionTask


def write_seeded_bundle(output_directory: Path, weights_path: Path, architecture: str) -> None:
    """Fit BatchNorm to generated tiles, so that features and scores vary between tiles."""
    torch.manual_seed(0)
    network: Any = timm.create_model(architecture, num_classes=0)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d) and not module.weight.any():
            nn.init.constant_(module.weight, 0.2)  # timm starts each residual branch at zero.
    save_file(network.state_dict(), weights_path)
    options = EncoderOptions(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    encoder, recipe = load_encoder(architecture, weights_path, options), RECIPES["standard"]
    tiles = torch.from_numpy(
        np.concatenate(generate_tile_samples(TilePreprocessor(recipe, encoder.input_px)))
    )
    update_bn([tiles], encoder)
    save_file(encoder.network.state_dict(), weights_path)
    encoder = load_encoder(architecture, weights_path, options)
    features, heads = encoder(tiles), [AttMIL(encoder.width, 2) for _ in range(5)]
    for head in heads:
        update_bn([head.encoder(features).detach()], head.head)
    space = encoder.get_feature_space(recipe)
    task = PredictionTask("seeded", ("yes", "no"), "yes", space, None, "none")
    write_bundle(
        output_directory, space, encoder, [Ensemble(task, [head.eval() for head in heads])]
    )
