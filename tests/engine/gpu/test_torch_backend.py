"""The benchmarks' fused ResNet blocks: on cuDNN with a GPU, else on equivalent CPU functions."""

import timm
import torch
from torch.nn import functional

from stainline.benchmarks.baselines import torch_cuda
from stainline.engine.inference.encoder import compute_relative_error
from stainline.models.encoders.pretrained import TileEncoder


def test_fused_bottlenecks_match_the_unfused_network(monkeypatch, scene):
    def convolve_relu(maps, weight, bias, *geometry):
        return functional.conv2d(maps, weight, bias, *geometry).relu()

    def convolve_add_relu(maps, weight, residual, alpha, bias, *geometry):
        return (functional.conv2d(maps, weight, bias, *geometry) + alpha * residual).relu()

    torch.manual_seed(0)
    network = timm.create_model("resnet26", num_classes=0, zero_init_last=False)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.normal_(module.bias, std=0.1)
    encoder = TileEncoder("resnet26", network, digest=None, licence="").eval()
    tiles = torch.from_numpy(scene[None, :224, :224].copy())
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    if device.type == "cpu":
        monkeypatch.setattr(torch, "cudnn_convolution_relu", convolve_relu)
        monkeypatch.setattr(torch, "cudnn_convolution_add_relu", convolve_add_relu)

    folded = torch_cuda._fold_batch_norms(encoder)
    torch_cuda._fuse_bottlenecks(folded)
    assert sum(isinstance(m, torch_cuda._FusedBottleneck) for m in folded.modules()) == 8
    with torch.no_grad():
        maps = ((tiles.permute(0, 3, 1, 2) - folded.offset) * folded.scale).to(device, dtype)
        actual = folded.network.to(device, dtype, memory_format=torch.channels_last)(maps)
        assert compute_relative_error(actual.float().cpu().numpy(), encoder(tiles).numpy()) < 0.005
