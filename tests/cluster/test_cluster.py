"""Batches on two real Ray nodes in a private network namespace, and in shards."""

import json
import os
import shutil
import signal
import socket
import sys

import pytest

from stainline import StainlineError, __version__
from stainline.benchmarks.cluster import _build_rows
from stainline.benchmarks.local_ray import RAY_ADDRESS, open_local_cluster
from stainline.benchmarks.synthetic.slides import write_slide
from stainline.cluster.actor import ScorerActor, get_node_settings
from stainline.cluster.allocation import allocate_workers
from stainline.engine.inputs.discovery import find_single_source
from stainline.engine.results.reader import read_result_record
from stainline.engine.results.writers import DetailsStore
from stainline.engine.scoring.config import DEFAULT_CONFIG
from stainline.engine.scoring.job import Job

REUSED = "from an earlier run"
OPTIONS = ["--device", "cpu", "--precision", "fp32"]

FAULTS = """
import os, signal, sys, time
from pathlib import Path

DIRECTORY, NODE = Path(__file__).parent, os.environ["NODE"]

def take_fault(fault):
    try:
        (DIRECTORY / f"{fault}-{NODE}").unlink()
    except FileNotFoundError:
        return False
    return True

def on_event(event, arguments):
    if event == "import" and arguments[0] == "stainline.engine.scoring.job" and take_fault("older"):
        sys.modules["stainline.cluster.actor"].__version__ = "0.0.1"
    if event != "open" or not str(arguments[0]).endswith(".svs"):
        return
    if "stainline.cluster.actor" not in sys.modules:  # Count the hash's open, not the decoder's.
        return
    name = Path(arguments[0]).stem
    with (DIRECTORY / "opened").open("a") as file:
        print(name, file=file)
    if take_fault("node"):
        os.killpg(os.getpgid(int(os.environ["RAY_RAYLET_PID"])), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    if name == "poison":
        os.kill(os.getpid(), signal.SIGKILL)
    if name == "endless":
        time.sleep(1000)

sys.addaudithook(on_event)
"""


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    """A file such as `node-1` in this directory triggers that fault on that node, once."""
    directory = tmp_path_factory.mktemp("faults")
    (directory / "sitecustomize.py").write_text(FAULTS)
    return directory


@pytest.fixture(scope="module")
def start_on_ray(faults, find_program):
    """Start a command on the cluster. Only the nodes load `FAULTS`."""
    find_program("unshare")
    environment = {
        "PYTHONPATH": os.pathsep.join([str(faults), *sys.path]),
        "RAY_health_check_initial_delay_ms": "0",
        "RAY_health_check_period_ms": "300",
    }
    with open_local_cluster() as cluster:
        for node in "01":
            cluster.add_node(1, NODE=node, **environment)
        yield lambda *arguments: cluster.start_python(
            "-m", "stainline", *arguments, "--ray", RAY_ADDRESS
        )


def wait_for_output(process, exit_code=0):
    output, _ = process.communicate(timeout=240)
    assert process.returncode == exit_code, output
    return output


@pytest.fixture(scope="module")
def batch(tmp_path_factory, run_cli_in_process, bundle, scene):
    """A bundle, six slides of increasing size, their table, and their local scoring output."""
    directory = tmp_path_factory.mktemp("batch")
    path = shutil.copytree(bundle, directory / "bundle") / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["targets"][0]["classes"].reverse()  # Puts `scene` below the threshold.
    path.write_text(json.dumps(manifest))
    for size in range(1, 7):
        write_slide(directory / "in" / f"s{size}.svs", scene, mpp=0.499, grid_size=(size, 2))
    lines = [f"p{size // 2},s{size}\n" for size in range(1, 7)] + ["p3,absent\n"]
    (directory / "table.csv").write_text("PATIENT,FILENAME\n" + "".join(lines))
    run_cli_in_process(*build_command(directory), "-o", directory / "local")
    return directory


def build_command(batch, *extra_inputs):
    options = ["--slide-table", batch / "table.csv", "--no-qc", "--tumour-confirmed", *OPTIONS]
    return ["score", batch / "bundle", batch / "in", *extra_inputs, *options]


@pytest.fixture
def read_tables(read_rows):
    def read_outputs(directory):
        slides, patients = (
            [{**row, "seconds": "", "scored_at": ""} for row in read_rows(path).values()]
            for path in (directory / "slides.csv", directory / "patients.csv")
        )
        tiles = {
            path.parent.name: path.read_text() for path in directory.glob("details/*/tiles.csv")
        }
        return slides, patients, tiles

    return read_outputs


def assert_case_calls_are_stored(output_directory):
    """Every slide is below the threshold, but the case of s6 has a missing slide."""
    for size in range(1, 7):
        result = read_result_record(output_directory / f"details/s{size}.svs/result.json").result
        assert result.probabilities["isMSIH_MSIH"] < result.rules["isMSIH"].threshold
        assert result.patient_id == f"p{size // 2}"
        assert result.calls == {"isMSIH": "Undetermined" if size == 6 else "MSS-AI"}
        assert ("case-slide-missing" in result.reason_codes) == (size == 6)


def test_a_stopped_run_loses_nothing(
    tmp_path, run_cli_in_process, start_on_ray, bundle, batch, slide
):
    """A Ray run resumes a local run, and a local run resumes the Ray run."""
    first, second = batch / "in/s1.svs", batch / "in/s2.svs"
    options = [*OPTIONS, "-o", tmp_path / "out"]
    run_cli_in_process("extract", bundle, first, *options)
    endless = shutil.copy(slide, tmp_path / "endless.svs")
    process = start_on_ray("extract", bundle, first, second, endless, *options)
    lines = (line for line in process.stdout if ".svs: extracted" in line)
    assert [REUSED in line for line in sorted([next(lines), next(lines)])] == [True, False]
    process.send_signal(signal.SIGTERM)
    assert "stopped. Finished inputs are kept" in wait_for_output(process, 1)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["s1.h5", "s2.h5"]
    assert run_cli_in_process("extract", bundle, first, second, *options).count(REUSED) == 2


def test_a_node_with_another_version_stops_the_run(tmp_path, start_on_ray, faults, batch):
    (faults / "older-1").touch()
    output = wait_for_output(start_on_ray(*build_command(batch), "-o", tmp_path / "out"), 1)
    assert "(node1): it has Stainline 0.0.1" in output
    assert not (tmp_path / "out").exists()


def test_a_dead_node_and_killed_workers_change_no_row(
    tmp_path, run_cli_in_process, start_on_ray, faults, batch, read_tables
):
    """This must be the last test to use the cluster, because it leaves only one node.

    The poison is the smallest input, so it runs on node 0, whose worker must restart for the retry.
    """
    (faults / "node-1").touch()
    (faults / "opened").write_text("")
    (poison := tmp_path / "poison.svs").write_text("x")
    output = wait_for_output(start_on_ray(*build_command(batch, poison), "-o", tmp_path / "out"), 3)
    assert "Running on Ray: 2 x cpu with 1 workers" in output
    assert "(node1) has died" in output and "(node0) has died" in output
    opened = (faults / "opened").read_text().split()
    assert opened[0] in ("s6", "s5", "s4", "s3"), "the largest inputs start first"
    assert opened.count("poison") <= 2, "a lost job is retried only once"
    slides, *rest = read_tables(tmp_path / "out")
    lost = slides.pop()
    assert (lost["status"], lost["reason_codes"]) == ("failed", "node-lost")
    assert "also when this input was tried alone" in lost["reason"]
    assert_case_calls_are_stored(tmp_path / "out")
    assert (slides, *rest) == read_tables(batch / "local")
    assert run_cli_in_process(*build_command(batch), "-o", tmp_path / "out").count(REUSED) == 6


def test_the_benchmark_compares_medians():
    runs = {"one process": [(10, 8), (12, 8), (90, 9)], "two Ray nodes": [(15, 10)]}
    local, on_ray = _build_rows("8 slides", runs)
    assert (local.command_s, local.command_overhead_percent) == (12, 0)
    assert (on_ray.command_overhead_percent, on_ray.scoring_overhead_percent) == (25, 25)


def test_a_node_refuses_a_job_with_other_settings_or_unshared_paths(
    tmp_path, bundle, slide, scorer
):
    node = ScorerActor(__version__, bundle, DEFAULT_CONFIG)
    job = Job("score", find_single_source(slide), DetailsStore(tmp_path))
    node._scorer, expected = scorer, get_node_settings(scorer.info)
    for change, message in (
        ({"precision": "bf16"}, "its precision is fp32, and this run's is bf16; .* --precision"),
        ({"device": "cuda"}, "its device is cpu"),
        ({"bundle": "abc"}, "its bundle is"),
    ):
        with pytest.raises(StainlineError, match=message):
            node.run_job(job, expected | change, [])
    with pytest.raises(StainlineError, match=r"cannot see .*unmounted"):
        node.run_job(job, expected, [slide, tmp_path / "unmounted"])
    assert not any(tmp_path.iterdir())
    assert node.run_job(job, expected, [slide]).result.status == "scored"


def test_workers_are_allocated_by_gpu_or_core_count():
    def make_node(name, alive=True, **resources):
        names = dict.fromkeys(["NodeID", "NodeName", "NodeManagerHostname"], name)
        return {**names, "Alive": alive, "Resources": resources}

    nodes = [make_node("head"), make_node("cpu", CPU=8.0), make_node("gpu", CPU=6.0, GPU=2.0)]
    nodes.append(make_node("dead", alive=False, CPU=4.0, GPU=1.0))

    def get_allocations(device, workers=None):
        return [
            (allocation.node_id, allocation.core_count, allocation.gpu_count)
            for allocation in allocate_workers(nodes, device, workers)
        ]

    assert get_allocations("auto") == get_allocations("cuda") == [("gpu", 3, 1)] * 2
    assert get_allocations("cpu") == get_allocations("cpu", 16) == [("cpu", 8, 0), ("gpu", 6, 0)]
    assert get_allocations("cpu", 4) == [("cpu", 4, 0), ("cpu", 4, 0), ("gpu", 6, 0)]
    with pytest.raises(StainlineError, match="use --device cuda"):
        get_allocations("cuda:1")
    with pytest.raises(StainlineError, match="offers a GPU"):
        allocate_workers(nodes[:2], "cuda", None)


def test_a_missing_cluster_or_ray_package_is_reported(
    tmp_path, run_cli, bundle, slide, monkeypatch
):
    command = ["score", bundle, slide, "-o", tmp_path / "out", "--ray"]
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening_socket.getsockname()[1]}"
        for argument in (address, "local", f"ray://{address}", ""):
            assert f"no Ray cluster answers at {argument} " in run_cli(
                *command, argument, exit_code=1
            )
        monkeypatch.setitem(sys.modules, "ray", None)
        assert ".[ray]" in run_cli(*command, address, exit_code=1)
    assert not (tmp_path / "out").exists()


def test_shards_and_a_last_run_give_the_same_tables(
    tmp_path, run_cli, run_cli_in_process, batch, read_tables
):
    command = [*build_command(batch), "-o", tmp_path]
    outputs = [run_cli_in_process(*command, "--shard", f"{part}/2") for part in (1, 2)]
    assert [text.count(": scored;") for text in outputs] == [3, 3]
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["details"]
    assert run_cli_in_process(*command).count(REUSED) == 6
    assert_case_calls_are_stored(tmp_path)
    assert read_tables(tmp_path) == read_tables(batch / "local")
    for invalid in ("0/4", "5/4", "1"):
        assert "from 1 to N" in run_cli(*command, "--shard", invalid, exit_code=2)
