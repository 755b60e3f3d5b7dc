"""The tumour classifier on pixels, from a checkpoint in TIAToolbox's layout to a call.

The checkpoint is ImageNet's ResNet-18 with a last layer fitted on CRC-VAL-HE-7K, not TIAToolbox's.
"""

import os

import cv2
import h5py
import numpy as np
import pytest
import timm
import torch
from msgspec.structs import replace
from PIL import Image
from sklearn.linear_model import LogisticRegression

from stainline import StainlineError
from stainline.benchmarks.synthetic.slides import write_slide
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.qc.tumour_sampler import PixelClassifier
from stainline.engine.scoring.in_process import InProcessScorer
from stainline.engine.slides.tiles import read_tile_image
from stainline.models.qc.kather100k import Kather100kNet, load_kather100k
from stainline.models.qc.tumour import build_mosaic

CLASSES = ["BACK", "NORM", "DEB", "TUM", "ADI", "MUC", "MUS", "STR", "LYM"]
MODULE_INDICES = {"conv1": 0, "bn1": 1, "layer1": 4, "layer2": 5, "layer3": 6, "layer4": 7}


@pytest.fixture(scope="module")
def textures(shared_data):
    directory, rng = shared_data / "tiles/crc_val_he_7k", np.random.default_rng(0)
    groups = {"tumour": ["TUM"], "other": ["NORM", "MUS", "STR", "LYM"]}
    return {
        group: build_mosaic([p for n in names for p in sorted(directory.glob(f"{n}/*"))], 1920, rng)
        for group, names in groups.items()
    }


@pytest.fixture(scope="module")
def reference(model_hub, shared_data):
    """timm's network, which takes RGB / 255, with the fitted last layer."""
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=9).eval()
    paths = sorted(shared_data.glob("tiles/crc_val_he_7k/*/*"))
    images = [read_tile_image(path)[0] for path in paths]
    images += [np.roll(image, (90, 130), (0, 1)) for image in images]
    with torch.no_grad():
        maps = [network.forward_features(convert_to_input(image[None])) for image in images]
        labels = 2 * [CLASSES.index(path.parent.name) for path in paths]
        fit = LogisticRegression(max_iter=500).fit(torch.cat(maps).mean((2, 3)), labels)
        network.fc.weight[0], network.fc.bias[0] = 0, -100  # There are no BACK images.
        network.fc.weight[1:], network.fc.bias[1:] = map(torch.tensor, (fit.coef_, fit.intercept_))
    return network.requires_grad_(False)


def convert_to_input(tiles):
    return torch.from_numpy(tiles).permute(0, 3, 1, 2) / 255


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, reference):
    weights = {}
    for name, tensor in reference.state_dict().items():
        module, _, rest = name.partition(".")
        prefix = "classifier" if module == "fc" else f"feat_extract.{MODULE_INDICES[module]}"
        weights[f"{prefix}.{rest}"] = tensor
    path = tmp_path_factory.mktemp("classifier") / "resnet18-kather100k.pth"
    torch.save(weights, path)
    return path


@pytest.fixture(scope="module")
def pixel_bundle(run_cli, cohort, tiny_encoder, checkpoint):
    path = checkpoint.parent / "bundle"
    run_cli("export", *tiny_encoder, "--heads", cohort / "run", "--qc", checkpoint, "-o", path)
    return path


@pytest.fixture(scope="module")
def slides(tmp_path_factory, textures):
    """14 x 14 tiles each, which is 12.8 mm2."""
    directory = tmp_path_factory.mktemp("slides")
    return {
        name: write_slide(directory / f"{name}.svs", texture, mpp=0.5, grid_size=(14, 14))
        for name, texture in textures.items()
    }


def open_scorer(bundle, **options):
    """Every score is under its threshold, so that tumour evidence alone decides the call."""
    scorer = InProcessScorer(bundle, precision="fp32", **options)
    rules = scorer._classifier.rules
    rules["isMSIH"] = replace(rules["isMSIH"], threshold=1.01)
    return scorer


@pytest.fixture(scope="module")
def qc_scorer(pixel_bundle):
    with open_scorer(pixel_bundle) as scorer:
        yield scorer


@pytest.fixture(scope="module")
def no_qc_scorer(pixel_bundle):
    with open_scorer(pixel_bundle, qc=False) as scorer:
        yield scorer


def test_the_graph_gives_pytorchs_probability_of_tumour(qc_scorer, reference, textures):
    tiles = np.stack([texture[100:324, 50:274] for texture in textures.values()])
    expected = reference(convert_to_input(tiles)).double().softmax(dim=1)[:, 3].logit()
    [logits] = qc_scorer._classifier.qc_evaluator.pixel_classifier.runner(tiles)
    assert logits == pytest.approx(expected.numpy(), abs=2e-3)


def test_only_tumour_is_ruled_out_and_a_sample_suffices(qc_scorer, slides):
    tumour, other = qc_scorer.score(slides["tumour"]), qc_scorer.score(slides["other"])
    assert tumour.calls == {"isMSIH": "MSS-AI"}, tumour.reason
    assert (other.calls, other.reason_codes) == ({}, (ReasonCode.QC_TUMOUR,))
    assert "too little tumour: about" in other.reason
    for result in (tumour, other):
        estimate = result.features.tumour_estimate
        assert estimate.population_count == 4 * result.tiles
        assert estimate.classified_count < estimate.population_count / 10


def test_a_feature_file_carries_the_evidence(tmp_path, run_cli, pixel_bundle, qc_scorer, slides):
    run_cli("extract", pixel_bundle, *slides.values(), "--precision", "fp32", "-o", tmp_path)
    assert qc_scorer.score(tmp_path / "tumour.h5").calls == {"isMSIH": "MSS-AI"}
    assert qc_scorer.score(tmp_path / "other.h5").reason_codes == (ReasonCode.QC_TUMOUR,)
    with h5py.File(tmp_path / "tumour.h5", "r+") as file:
        file["feats"] = file.pop("feats")[:150]
    assert ReasonCode.NO_TUMOUR_EVIDENCE in qc_scorer.score(tmp_path / "tumour.h5").reason_codes


def test_triage_has_the_evidence_and_classifies_no_tile_twice(
    tmp_path, pixel_bundle, textures, slides
):
    large = write_slide(tmp_path / "large.svs", textures["tumour"], mpp=0.5, grid_size=(30, 30))
    with open_scorer(pixel_bundle, triage=True) as scorer:
        evaluator, batch_sizes = scorer._classifier.qc_evaluator, []
        classifier = evaluator.pixel_classifier
        evaluator.pixel_classifier = PixelClassifier(
            classifier.spec,
            lambda tiles: batch_sizes.append(len(tiles)) or classifier.runner(tiles),
            classifier.false_positive_rate,
        )
        result = scorer.score(large)
        assert ReasonCode.TRIAGE_ESTIMATE in result.reason_codes and result.tumour_detected
        assert sum(batch_sizes) == result.features.tumour_estimate.classified_count
        other = scorer.score(slides["other"])
        assert (other.reason_codes, other.tiles) == ((ReasonCode.QC_TUMOUR,), 196)


@pytest.mark.parametrize("mpp", [0.25, 0.5])
def test_without_qc_a_small_slide_must_be_mostly_tumour(tmp_path, no_qc_scorer, textures, mpp):
    for name, expected in (("tumour", "MSS-AI"), ("other", "Undetermined")):
        texture = cv2.resize(textures[name][:1024, :1024], None, fx=0.5 / mpp, fy=0.5 / mpp)
        path = write_slide(tmp_path / f"{name}.svs", texture, mpp=mpp, grid_size=(2, 2))
        assert no_qc_scorer.score(path).calls == {"isMSIH": expected}


def test_real_skin_gets_no_rule_out(no_qc_scorer, shared_data):
    result = no_qc_scorer.score(shared_data / "slides/cmu-1-small-region.svs")
    assert result.features.tumour_estimate.classified_count
    assert ReasonCode.NO_TUMOUR_EVIDENCE in result.reason_codes


@pytest.mark.parametrize(("side_px", "expected"), [(512, "MSS-AI"), (224, "Undetermined")])
def test_tile_images_give_evidence_if_fine_enough(
    tmp_path, no_qc_scorer, textures, side_px, expected
):
    for index in range(3):
        image = Image.fromarray(textures["tumour"][:512, 512 * index :][:, :512])
        image.resize((side_px, side_px)).save(tmp_path / f"{index}.png")
    result = no_qc_scorer.score(tmp_path)
    assert result.calls == {"isMSIH": expected}
    assert (result.features.tumour_estimate is None) == (side_px == 224)


def test_a_coarse_scan_gives_no_evidence(tmp_path, no_qc_scorer, textures):
    texture = cv2.resize(textures["tumour"], None, fx=0.5, fy=0.5)
    result = no_qc_scorer.score(
        write_slide(tmp_path / "10x.svs", texture, mpp=1.0, grid_size=(2, 2))
    )
    assert ReasonCode.NO_TUMOUR_EVIDENCE in result.reason_codes


def test_tumour_only_is_refused(pixel_bundle):
    with pytest.raises(StainlineError, match="--tumour-only needs the class of every tile"):
        InProcessScorer(pixel_bundle, tumour_only=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"classifier.bias": None}, "lacks the tensor classifier.bias"),
        ({"classifier.bias": torch.zeros(2)}, r"has the shape \(2,\)"),
        ({"classifier.bias": torch.full((9,), torch.nan)}, "non-finite"),
        ({"fc.bias": torch.zeros(9)}, "unexpected key fc.bias"),
    ],
)
def test_another_layout_is_refused(tmp_path, change, message):
    torch.save(Kather100kNet().state_dict() | change, tmp_path / "other.pth")
    with pytest.raises(StainlineError, match=f"other.pth is not .*{message}"):
        load_kather100k(tmp_path / "other.pth")


def test_no_code_in_a_checkpoint_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    torch.save(Kather100kNet().state_dict() | {"extra": Payload()}, tmp_path / "a.pth")
    with pytest.raises(StainlineError, match="unexpected key extra"):
        load_kather100k(tmp_path / "a.pth")
    assert not (tmp_path / "executed").exists()
