"""The product as installed: lean, offline and interruptible."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from itertools import product
from pathlib import Path

import pytest

from stainline.benchmarks.synthetic.formats.catalogue import SLIDE_WRITERS
from stainline.export.synthetic import generate_tissue

ROOT = Path(__file__).parents[1]
STAINLINE = [sys.executable, "-m", "stainline"]
UV = [sys.executable, "-m", "uv"]
PYPROJECT = ROOT / "pyproject.toml"
PROJECT = tomllib.loads(PYPROJECT.read_text())["project"]
OLDEST_PYTHON = PROJECT["requires-python"].removeprefix(">=")
DEFAULT_PYTHON = (ROOT / ".python-version").read_text().strip()
EXTRAS = list(PROJECT["optional-dependencies"])
GPU_EXTRAS = ["gpu", "tensorrt", "tensorrt-rtx", "cucim"]
CPU_ONLY_EXTRAS = ["onnxruntime", "dev"]
LARGEST_SETS = [
    [extra for extra in EXTRAS if extra not in excluded]
    for excluded in (GPU_EXTRAS, CPU_ONLY_EXTRAS)
]
# If a set resolves, so does each of its subsets, so the oldest Python needs only the largest sets.
RESOLUTION_CASES = [
    *(([extra], DEFAULT_PYTHON) for extra in EXTRAS),
    *product([[], ["train", "gpu"], *LARGEST_SETS], [OLDEST_PYTHON, DEFAULT_PYTHON]),
]
SOURCE_ONLY = ["antlr4-python3-runtime", "tensorrt-cu13", "tensorrt-cu13-libs"]
"""These publish no wheel, and need no compiler."""


def run_command(*command, exit_code=0, **options):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert result.returncode == exit_code, result.stderr
    return result.stdout + result.stderr


def list_imported_modules(*arguments):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}  # The worker inherits it.
    lines = run_command(*STAINLINE, *arguments, env=environment).splitlines()
    return {line.split("|")[-1].strip().split(".")[0] for line in lines}


def test_help_imports_nothing_heavy():
    modules = list_imported_modules("bench", "throughput", "--help")
    assert "click" in modules
    assert not modules & {"numpy", "rich", "torch", "msgspec"}


def test_scoring_imports_neither_torch_nor_telemetry(tmp_path, bundle, slide):
    modules = list_imported_modules("score", "--no-qc", bundle, slide, "-o", tmp_path)
    assert "openvino" in modules
    assert not modules & {"torch", "timm", "onnx", "openvino_telemetry", "sklearn", "matplotlib"}


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_scoring_opens_no_network_connection(tmp_path, find_program, bundle, slide, backend):
    # Both runtimes disable telemetry if these are set, which would hide a fault.
    environment = {k: v for k, v in os.environ.items() if k not in ("CI", "ORT_DISABLE_TELEMETRY")}
    environment |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / ".cache")}

    def count_socket_attempts(*command, exit_code=0):
        """Each attempt is logged and made to fail, so nothing leaves even if this test does."""
        strace = [find_program("strace"), "-f", "--seccomp-bpf", "-o", tmp_path / "log"]
        strace += ["-e", "trace=socket", "-e", "inject=socket:error=EACCES"]
        run_command(*strace, *command, env=environment, exit_code=exit_code)
        return (tmp_path / "log").read_text().count("AF_INET")

    control = [sys.executable, "-c", "import socket; socket.socket()"]
    assert count_socket_attempts(*control, exit_code=1) == 1
    score = [*STAINLINE, "score", "--no-qc", bundle, slide, "--backend", backend]
    assert count_socket_attempts(*score, "-o", tmp_path / "out") == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log", "out"], "no telemetry id"


def test_doctor_checks_a_bundle(tmp_path, run_cli, bundle):
    assert "known answers match; isMSIH" in run_cli("doctor", bundle)
    assert "Fix:" in run_cli("doctor", tmp_path, exit_code=1)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository with the working tree's files, committed or not."""
    path = tmp_path_factory.mktemp("repository")
    listing = run_command(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT
    )
    for name in listing.split("\0")[:-1]:
        if (ROOT / name).exists():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, path / name, follow_symlinks=False)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run_command("git", *author, *arguments, cwd=path)
    return path


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, repository):
    """Built from the sdist."""
    directory = tmp_path_factory.mktemp("dist")
    run_command(*UV, "build", repository, "--python", sys.executable, "--out-dir", directory)
    [path] = directory.glob("*.whl")
    return path


def test_an_install_from_git_has_the_files_of_the_wheel(tmp_path, repository, wheel):
    options = ["--python", sys.executable, "--no-deps", "--target", tmp_path]
    run_command(*UV, "pip", "install", *options, f"git+{repository.as_uri()}")
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if not name.endswith(("/", "/RECORD"))]
        assert "stainline/engine/scoring/scorer.py" in names
        for name in names:
            assert (tmp_path / name).read_bytes() == archive.read(name), name


def test_an_install_outside_the_checkout_scores_without_torch(
    tmp_path, monkeypatch, read_rows, bundle, slide, scorer, wheel
):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # It could supply what the install lacks.
    monkeypatch.chdir(tmp_path)
    python, stainline = (tmp_path / "venv/bin" / name for name in ("python", "stainline"))
    run_command(sys.executable, "-m", "venv", "--without-pip", "venv")
    run_command(*UV, "pip", "install", "--python", python, wheel)
    [package] = tmp_path.glob("venv/lib/*/site-packages/stainline")
    assert str(package) in run_command(python, "-c", "import stainline; print(stainline.__file__)")
    for name in ("engine/gpu/kernels/0_common.cu", "engine/common/cufile.json"):
        assert (package / name).is_file()
    assert not {"torch", "onnxruntime", "engine"} & {path.name for path in package.parent.iterdir()}

    czi = SLIDE_WRITERS["jpegxr.czi"](tmp_path / "scan.czi", generate_tissue(0, side_px=1100), 0.5)
    run_command(
        stainline, "score", "--no-qc", bundle, slide, czi, "--precision", "fp32", "-o", "results"
    )
    table = read_rows(tmp_path / "results/slides.csv")
    for path in (slide, czi):
        expected = scorer.score(path).probabilities["isMSIH_MSIH"]
        assert float(table[path.name]["isMSIH_MSIH"]) == pytest.approx(expected, abs=1e-4)
    run_command(stainline, "report", "results")
    assert ".[train]" in run_command(stainline, "export", "--encoder", "x", "-o", "x", exit_code=1)


def test_a_real_slide_is_scored_by_the_command(tmp_path, read_rows, bundle, shared_data):
    """It is skin, and too small for QC, so it keeps its probabilities and gets no call."""
    slide = shared_data / "slides/cmu-1-small-region.svs"
    run_command(*STAINLINE, "score", bundle, slide, "-o", tmp_path, exit_code=3)
    [row] = read_rows(tmp_path / "slides.csv").values()
    assert (row["reason_codes"], row["isMSIH_call"]) == ("qc-tissue", "")
    assert 0 <= float(row["isMSIH_MSIH"]) <= 1


def resolve_extras(extras, python_version, platform="x86_64-manylinux_2_35"):
    """The packages that an install would have. Reads metadata only, and requires wheels."""
    options = ["--python-version", python_version, "--python-platform", platform]
    options += ["--only-binary", ":all:", *(f"--no-binary={name}" for name in SOURCE_ONLY)]
    options += [f"--extra={name}" for name in extras]
    output = run_command(*UV, "pip", "compile", "--python", sys.executable, PYPROJECT, *options)
    return set(re.findall(r"^([\w.-]+)==", output, re.MULTILINE))


@pytest.mark.parametrize(("extras", "python_version"), RESOLUTION_CASES, ids=str)
def test_extras_resolve_with_at_most_one_onnxruntime_build(extras, python_version):
    packages = resolve_extras(extras, python_version)
    assert "stainline" not in packages, "an extra's reference to this project went to the index"
    assert ("onnxruntime-gpu" in packages) == bool(set(extras) & set(GPU_EXTRAS))
    assert ("onnxruntime" in packages) == bool(set(extras) & set(CPU_ONLY_EXTRAS))
    assert ("torch" in packages) == bool(set(extras) & {"train", "peers", "dev"})


def test_the_base_package_resolves_for_jetpack():
    assert "czifile" in resolve_extras([], "3.12", "aarch64-manylinux_2_39")


def test_the_documented_extras_are_the_declared_ones():
    text = "".join(path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    documented = set(",".join(re.findall(r'"\.\[([\w,-]+)\]"', text)).split(","))
    assert documented == set(EXTRAS) - {"dev"}


@pytest.mark.parametrize("python", [None, "other-python"])
def test_make_uses_the_hosts_python_only_for_the_gpu_check(makefile_directory, python):
    (makefile_directory / ".python-version").write_text("3.99\n")
    make = ["make", "-C", makefile_directory, *([f"PYTHON={python}"] if python else [])]
    [error] = [
        line
        for line in run_command(*make, "demo", exit_code=2).splitlines()
        if "directory" not in line
    ]
    assert f"{python or 'python3.99'} was not found. Install Python 3.99" in error
    assert f" {python or 'python3'} -m stainline bench gpu" in run_command(
        *make, "--dry-run", "gpu-check"
    )


def test_make_replaces_only_a_venv_from_another_python(makefile_directory):
    bin_directory = makefile_directory / ".venv/bin"
    bin_directory.mkdir(parents=True)
    (bin_directory / "python").write_text("#!/bin/sh\necho '(3, 11) /usr'\n")
    (bin_directory / "python").chmod(0o755)
    stamp = makefile_directory / ".venv/dev"
    for is_stale in (True, False):
        stamp.touch()
        output = run_command(
            "make", "-C", makefile_directory, f"PYTHON={sys.executable}", ".venv/bin/uv"
        )
        assert ("Creating .venv" in output) == is_stale
        assert stamp.exists() != is_stale
        assert sys.version in run_command(
            bin_directory / "python", "-c", "import sys; print(sys.version)"
        )


@pytest.fixture
def makefile_directory(tmp_path, monkeypatch):
    for variable in ("PYTHON", "MAKEFLAGS"):  # From a `make test` that started this run.
        monkeypatch.delenv(variable, raising=False)
    for name in ("Makefile", "pyproject.toml", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def test_a_timeout_ends_a_test_that_hangs_in_native_code(tmp_path, pytestconfig):
    assert (
        0
        < float(pytestconfig.getini("timeout"))
        < float(pytestconfig.getini("faulthandler_timeout"))
    )
    # Locking a mutex twice deadlocks. PyDLL keeps the GIL, and no signal interrupts the call.
    (tmp_path / "test_hang.py").write_text(
        "import ctypes\n"
        "def test_hang():\n"
        "    mutex = ctypes.create_string_buffer(64)\n"
        "    for _ in range(2):\n"
        "        ctypes.PyDLL(None).pthread_mutex_lock(mutex)\n"
    )
    options = ["-c", PYPROJECT, "-o", "timeout=1", "-o", "faulthandler_timeout=2"]
    command = [sys.executable, "-m", "pytest", *options, tmp_path / "test_hang.py"]
    assert "Timeout (0:00:02)" in run_command(*command, exit_code=1, timeout=60)
