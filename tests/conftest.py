"""Generated slides and a tiny bundle, so that most tests need neither network nor shared data."""

import csv
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from hypothesis import settings
from PIL import Image

from stainline.benchmarks.synthetic.slides import write_slide
from stainline.cli import main
from stainline.engine.scoring.in_process import InProcessScorer
from stainline.export.synthetic import generate_tissue

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

DECODER_FAULTS = """
import ctypes, os, resource, sys, time

def inject_fault(event, arguments):
    name = str(arguments[0]).rpartition("/")[2] if event == "open" else ""
    has_preprocessor = "stainline.engine.preprocessing.preprocessor" in sys.modules
    if name in ("crash.svs", "crash.jpg") or (name == "grad-cam.svs" and has_preprocessor):
        with open(f"{__file__}.pids", "a") as file:
            print(os.getpid(), file=file)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    if name == "hang.svs":
        time.sleep(1000)
    if name == "frozen.svs":
        ctypes.PyDLL(None).sleep(1000)  # With the GIL held.

sys.addaudithook(inject_fault)
"""


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI allows no skips: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def shared_data():
    path = Path(__file__).parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip("needs the real slides, tiles and heads in ../shared/data")
    return path


@pytest.fixture(scope="session")
def model_hub():
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "config.json")
    except Exception as error:  # noqa: BLE001
        pytest.skip(f"needs models from huggingface.co: {error}")


@pytest.fixture(scope="session")
def find_program():
    return lambda name: shutil.which(name) or pytest.skip(f"needs the program {name}")


@pytest.fixture(scope="module")
def browser(find_program):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = find_program("chromium")
    for argument in ("headless", "no-sandbox", "disable-dev-shm-usage", "window-size=1280,900"):
        options.add_argument(f"--{argument}")
    # A name under .test is this machine. No other resolves, so Chromium reaches no other host.
    rules = "MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    options.add_argument(f"--host-resolver-rules={rules}")
    options.add_argument("--no-proxy-server")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(find_program("chromedriver"))) as driver:
        yield driver


def invoke_cli(arguments, exit_code, **options):
    result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False, **options)
    assert result.exit_code == exit_code, result.output
    return result.output


@pytest.fixture(scope="session")
def run_cli():
    """Run a command as a user does, with the worker process and QC, and return its output."""
    return lambda *arguments, exit_code=0: invoke_cli(arguments, exit_code)


@pytest.fixture(scope="session")
def run_cli_in_process():
    """Like `run_cli`, but score in this process, which saves a second and sees monkeypatches.

    It is for preparing another test's input. A test of scoring itself uses `run_cli`.
    """

    def run(*arguments, exit_code=0):
        with mock.patch("stainline.engine.scoring.scorer.Scorer", InProcessScorer):
            return invoke_cli(arguments, exit_code)

    return run


@pytest.fixture
def crashing_decoder(tmp_path_factory, monkeypatch):
    """Make every new worker process crash or hang on the file names in `DECODER_FAULTS`.

    Return a function that reads the ids of the processes that have crashed.
    """
    directory = tmp_path_factory.mktemp("hook")
    (directory / "sitecustomize.py").write_text(DECODER_FAULTS)
    monkeypatch.syspath_prepend(directory)
    return lambda: (directory / "sitecustomize.py.pids").read_text().split()


@pytest.fixture(scope="session")
def read_rows():
    """Read a table that we wrote, keyed by its first column."""

    def read(path):
        with path.open(newline="", encoding="utf-8") as file:
            return {next(iter(row.values())): row for row in csv.DictReader(file)}

    return read


@pytest.fixture(scope="session")
def read_golden_image(shared_data):
    return lambda name: np.array(Image.open(shared_data / "macenko" / name).convert("RGB"))


@pytest.fixture(scope="session")
def scene():
    return generate_tissue(1, side_px=1600)


@pytest.fixture(scope="session")
def write_tiff():
    """A one-level tiled TIFF; with Aperio's metadata unless `aperio` is false."""

    def write(path, pixels, *, mpp=0.5, aperio=True, **options):
        options = {"tile": (256, 256), "compression": "jpeg", "photometric": "rgb"} | options
        if aperio:
            options["description"] = "Aperio test" + (f"|MPP = {mpp}" if mpp else "")
        else:
            options |= {"resolution": 1e4 / np.broadcast_to(mpp, 2), "resolutionunit": "centimeter"}
        path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, pixels, metadata=None, **options)
        return path

    return write


@pytest.fixture(scope="session")
def slide(tmp_path_factory, scene):
    """Three levels; 3 x 2 tiles of tissue inside a margin of glass."""
    return write_slide(
        tmp_path_factory.mktemp("slide") / "one.svs", scene, mpp=0.499, grid_size=(3, 2)
    )


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """Options for a small ResNet with seeded weights, which takes 160 px tiles."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    network = timm.create_model("test_resnet", zero_init_last=False)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.normal_(module.bias, std=0.1)
    path = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    save_file(network.state_dict(), path)
    config = {
        "architecture": "test_resnet",
        "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3},
    }
    path.with_name("config.json").write_text(json.dumps(config))
    return ["--encoder", "test_resnet", "--weights", path]


@pytest.fixture(scope="session")
def cohort(tmp_path_factory, run_cli, tiny_encoder):
    """40 patients' tile directories and tables, their features, and a run trained on those."""
    root = tmp_path_factory.mktemp("cohort")
    slides, labels = ["PATIENT,FILENAME"], ["PATIENT,isMSIH"]
    for seed in range(40):
        pixels = generate_tissue(seed, side_px=512, lymphocyte_density=seed % 2)
        (root / "tiles" / f"s{seed}").mkdir(parents=True)
        for index, tile in enumerate((pixels[:256, :256], pixels[256:, 256:])):
            Image.fromarray(tile).save(root / "tiles" / f"s{seed}" / f"{index}.jpg")
        slides.append(f"p{seed},s{seed}")
        labels.append(f"p{seed},{'MSIH' if seed % 2 else 'nonMSIH'}")
    (root / "slide.csv").write_text("\n".join(slides))
    (root / "clini.csv").write_text("\n".join(labels))
    run_cli("export", *tiny_encoder, "-o", root / "encoder")
    run_cli("extract", root / "encoder", root / "tiles", "--device=cpu", "-o", root / "features")
    tables = ["--clini-table", root / "clini.csv", "--slide-table", root / "slide.csv"]
    target = ["--target", "isMSIH", "--positive", "MSIH"]
    run_cli("train", root / "features", *tables, *target, "-o", root / "run")
    return root


@pytest.fixture(scope="session")
def bundle(cohort, run_cli, tiny_encoder, slide):
    """The tiny encoder at every precision, with the cohort's heads."""
    options = ["--heads", cohort / "run", "--calibration", slide]
    run_cli("export", *tiny_encoder, *options, "-o", cohort / "bundle")
    return cohort / "bundle"


@pytest.fixture(scope="session")
def scorer(bundle):
    """An in-process scorer for inputs that are too small for QC."""
    with InProcessScorer(
        bundle, device="cpu", precision="fp32", qc=False, tumour_confirmed=True
    ) as scorer:
        yield scorer
