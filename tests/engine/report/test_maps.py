"""Heatmaps, GeoJSON and Grad-CAM are aligned with the slide's pixels."""

import json
import shutil
from contextlib import closing

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image

from stainline.benchmarks.synthetic.formats.tiffs import write_leica
from stainline.engine.bundle.loader import Bundle
from stainline.engine.bundle.recipe import RECIPES
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.provenance import Provenance
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.common.worker_process import IsolatedDecoder
from stainline.engine.inputs.discovery import find_single_source
from stainline.engine.report.details import read_details, select_top_tiles
from stainline.engine.report.geometry import TileGeometry, Viewport
from stainline.engine.report.gradcam import GradCam, render_overlay
from stainline.engine.report.layers import DIVERGING_PALETTE, SEQUENTIAL_PALETTE, build_score_scale
from stainline.engine.results.decision import Rule
from stainline.export.synthetic import GLASS_LEVEL
from stainline.models.encoders.pretrained import load_encoder
from stainline.models.heads.ensemble import load_heads

MARKER = np.array([[3700, 2150], [4500, 2950]])
"""Its top left and bottom right on the scan, x then y."""


@pytest.fixture(scope="module")
def marked_scan(scene):
    pixels = np.full((3100, 4650, 3), GLASS_LEVEL, np.uint8)
    pixels[:1100, :1100] = scene[:1100, :1100]
    pixels[slice(*MARKER[:, 1]), slice(*MARKER[:, 0])] = scene[-800:, -800:]
    return pixels


def spans_marker(low, high, tile_px):
    """Whether the box contains the marker's centre, and is within `tile_px` of its outline."""
    centre = MARKER.mean(axis=0)
    return (
        (low < centre).all() and (high > centre).all() and abs([low, high] - MARKER).max() < tile_px
    )


@pytest.mark.parametrize("bounds", [(0, 0), (3000, 7000)], ids=["aperio", "leica"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_outputs_are_aligned_at_the_far_corner(
    tmp_path, run_cli, run_cli_in_process, bundle, marked_scan, write_tiff, recipe, bounds
):
    shutil.copytree(bundle, tmp_path / "bundle")
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["space"]["recipe"] = msgspec.to_builtins(RECIPES[recipe])
    (tmp_path / "bundle/manifest.json").write_text(json.dumps(manifest))
    if any(bounds):
        slide = write_leica(tmp_path / "a.scn", marked_scan, 0.499, offset_px=bounds)
    else:
        slide = write_tiff(tmp_path / "a.svs", marked_scan, mpp=0.499)
    run_cli_in_process(
        "score", tmp_path / "bundle", slide, "--no-qc", "--precision", "fp32", "-o", tmp_path
    )
    run_cli("report", tmp_path)
    stem, tile_px = tmp_path / "report" / slide.name, RECIPES[recipe].tile_um / 0.499

    def get_far_box(positions):
        selected = positions[(positions > (2500, 1500)).all(axis=1)]
        return selected.min(axis=0), selected.max(axis=0)

    features = json.loads(stem.with_name(f"{slide.name}.geojson").read_text())["features"]
    tiles = [f for f in features if f["properties"]["objectType"] == "tile"]
    rings = np.array([f["geometry"]["coordinates"][0] for f in tiles])
    assert (rings[:, 0] == rings[:, -1]).all()
    assert spans_marker(*get_far_box(rings.reshape(-1, 2)), tile_px)
    for kind in ("attention", "score"):
        image = Image.open(f"{stem}.isMSIH-{kind}.png")
        origin, step = (
            np.array(json.loads(f"[{image.text[k]}]")) for k in ("origin_px", "pixel_px")
        )
        heatmap = np.array(image.convert("RGBA"))

        def get_scan_positions(mask, origin=origin, step=step):
            return (np.argwhere(mask)[:, ::-1] + 0.5) * step + origin - bounds

        assert (
            abs(
                np.array(get_far_box(get_scan_positions(heatmap[..., 3])))
                - get_far_box(rings.reshape(-1, 2))
            ).max()
            < step[0]
        )
        values = [f["properties"]["measurements"][f"isMSIH_{kind}"] for f in tiles]
        x, y = ((rings[:, :4].mean(axis=1) + bounds - origin) // step).astype(int).T
        colours = heatmap[y, x, :3]
        if kind == "attention":
            extremes = colours[[np.argmin(values), np.argmax(values)]]
            assert (extremes == SEQUENTIAL_PALETTE[[0, -1]]).all()
        else:
            rule = read_details(tmp_path / "details" / slide.name).result.rules["isMSIH"]
            indices = build_score_scale(rule).compute_palette_indices(values)
            assert (colours == DIVERGING_PALETTE[indices]).all()
    thumbnail = np.array(Image.open(f"{stem}.slide.jpg"))
    assert thumbnail.shape[:2] == heatmap.shape[:2]
    tissue_box = np.array(get_far_box(get_scan_positions(thumbnail[..., 1] < 190)))
    assert abs(tissue_box - MARKER).max() < 60, "the thumbnail is aligned with the heatmap"


@pytest.mark.parametrize("tile_um", [112, 256, 448])
def test_an_unrecorded_tile_size_comes_from_the_spacing(tile_um):
    block = np.argwhere(np.ones((4, 3))) * tile_um
    positions = np.vstack([block, block + np.array([9 * tile_um + 17, 5])])
    table = {"x_um": positions[:, 0], "y_um": positions[:, 1]}
    geometry = TileGeometry.from_table(table, Provenance())
    assert geometry.is_inferred and geometry.tile_size.tolist() == [tile_um, tile_um]
    viewport = Viewport.from_positions(geometry, positions)
    image = viewport.paint_tiles(table, 1 + np.arange(len(positions)), 0)
    assert np.bincount(image.ravel())[1:].tolist() == [viewport.side_px**2] * len(positions)
    length_px, label = viewport.compute_scale_bar()
    assert length_px / viewport.side_px * tile_um == pytest.approx(1000 * float(label.split()[0]))


def test_the_score_scale_is_white_at_the_threshold():
    indices = build_score_scale(Rule("MSIH", 0.2, "site", "site")).compute_palette_indices(
        np.array([0.1, 0.2, 0.3])
    )
    red, _, blue = DIVERGING_PALETTE[indices].astype(int).T
    assert np.sign(red - blue).tolist() == [-1, 0, 1]


def test_top_tiles_are_ranked_by_attention_times_score_within_the_bag():
    tiles = {"t_attention": np.array([0.6, 0.3, 0.1, 0]), "t_score": np.array([0.1, 0.8, 0.9, 1])}
    actual = [(top.label, top.row) for top in select_top_tiles(tiles, "t")]
    assert actual == [("1", 1), ("2", 2), ("3", 0), ("A", 0), ("B", 1), ("C", 2)]


@pytest.fixture
def pool():
    with closing(ThreadPool(1, backlog=2)) as thread_pool:
        yield thread_pool


def test_grad_cam_matches_autograd(
    tmp_path, run_cli_in_process, bundle, slide, scorer, tiny_encoder, pool
):
    run_cli_in_process("score", bundle, slide, "--no-qc", "--precision", "fp32", "-o", tmp_path)
    details, source = read_details(tmp_path / "details/one.svs"), find_single_source(slide)
    grad_cam = GradCam(Bundle.from_directory(bundle), pool)
    with closing(IsolatedDecoder()) as decoder:
        top_tiles = grad_cam.load_input_tiles(decoder, source, details)
    tiles = dict(sorted(top_tiles.items())[1:3])
    scored_tiles = scorer.pipeline.extract_pixels(source, None)[0]
    assert np.array_equal([*top_tiles.values()], scored_tiles[[*top_tiles]])

    [target] = scorer.info.manifest.targets
    encoder = load_encoder(tiny_encoder[1], tiny_encoder[3])
    folds = load_heads(bundle / target.weights, target.model)
    for row, tile in tiles.items():
        images = (torch.from_numpy(tile[None]).permute(0, 3, 1, 2) - encoder.offset) * encoder.scale
        maps = encoder.network.forward_features(images).requires_grad_()
        feature = encoder.network.forward_head(maps)
        # In float32, the gradient of a saturated softmax has a rounding error of several percent.
        by_fold = [fold(feature, [1]).double().softmax(dim=1) for fold in folds]
        score = torch.cat(by_fold).mean(dim=0)[target.classes.index(target.positive)]
        assert score.item() == pytest.approx(details.tiles["isMSIH_score"][row], abs=2e-3)
        score.backward()
        expected = (maps.grad.mean(dim=(2, 3), keepdim=True) * maps).sum(dim=1)[0].detach().numpy()
        assert (
            abs(grad_cam.compute_gradients(tile, "isMSIH") - expected).max()
            < 0.03 * abs(expected).max()
        )


def test_grad_cam_is_drawn_where_the_gradient_is_positive():
    gradients = np.zeros((7, 7))
    gradients[1, 5], gradients[5, 1] = 1, -9
    colourful = (
        np.ptp(render_overlay(np.full((224, 224, 3), 128, np.uint8), gradients), axis=2) > 10
    )
    assert np.argwhere(colourful).mean(axis=0) / len(colourful) * 7 == pytest.approx(
        [1.5, 5.5], 0.05
    )


def test_grad_cam_refuses_an_encoder_that_does_not_end_in_a_mean(tmp_path, bundle, pool):
    import onnx

    model = onnx.load(bundle / "encoder-fp32.onnx")
    model.graph.node[-1].output[0] = "pooled"
    model.graph.node.append(onnx.helper.make_node("Tanh", ["pooled"], ["features"]))
    onnx.save(model, tmp_path / "encoder-fp32.onnx")
    original = Bundle.from_directory(bundle)
    with pytest.raises(StainlineError, match="does not end in the mean of a feature map"):
        GradCam(Bundle(tmp_path, original.manifest, "", original.known_answers), pool)
