"""Scoring on a GPU from file to result, compared with the CPU path."""

import json
import shutil

import numpy as np
import pytest
import tifffile

from stainline import StainlineError
from stainline.benchmarks.gpu_steps import select_backend_name
from stainline.benchmarks.runner import BenchmarkConfig
from stainline.benchmarks.synthetic.slides import write_slide
from stainline.engine.gpu.decoders import NvImageCodecDecoder
from stainline.engine.gpu.tensorrt import TensorRtBackend
from stainline.engine.gpu.tile_batch import GpuTileBatch
from stainline.engine.scoring import execution_plan
from stainline.engine.scoring.in_process import InProcessScorer


def assert_results_match(actual, expected):
    assert actual.ok, actual.reason
    assert np.array_equal(actual.features.layout.origins_px, expected.features.layout.origins_px)
    gpu_values, cpu_values = (result.features.values.astype(float) for result in (actual, expected))
    assert (
        np.linalg.norm(gpu_values - cpu_values, axis=1) / np.linalg.norm(cpu_values, axis=1)
    ).max() < 0.01
    assert actual.probabilities == pytest.approx(expected.probabilities, abs=0.01)
    if expected.features.tile_metrics:
        for name in ("eosin", "sharpness"):
            gpu_values, cpu_values = (
                result.features.tile_metrics.values[name] for result in (actual, expected)
            )
            assert np.allclose(gpu_values, cpu_values, atol=0.01)


@pytest.mark.parametrize("decoder", ["auto", "cpu", "nvimgcodec"])
def test_scores_match_the_cpu(
    tmp_path, decoder_libraries, create_gpu_scorer, scorer, slide, scene, decoder
):
    slide_40x = write_slide(tmp_path / "40x.svs", scene, mpp=0.2495, grid_size=(2, 2))
    with create_gpu_scorer(decoder=decoder) as gpu_scorer:
        for path in (slide, slide_40x):
            result = gpu_scorer.score(path)
            assert_results_match(result, scorer.score(path))
            assert result.typed_provenance.device.startswith("cuda:0 (")
            assert result.typed_provenance.decoder == f"{decoder.replace('auto', 'cuda')}-jpeg"


def test_a_flat_background_is_whitened_as_on_the_cpu(
    tmp_path, write_tiff, create_gpu_scorer, scorer, scene
):
    pixels = np.pad(scene[:400, :700], [(112, 0), (101, 223), (0, 0)])
    path = write_tiff(tmp_path / "a.svs", pixels)
    with create_gpu_scorer(decoder="cuda") as gpu_scorer:
        result = gpu_scorer.score(path)
    assert (result.typed_provenance.decoder, result.tiles) == ("cuda-jpeg", 1)
    assert_results_match(result, scorer.score(path))


def test_builtin_decoder_can_be_selected_by_name(
    tmp_path, emulated_host, run_cli_in_process, bundle, slide
):
    options = ["--decoder", "cuda", "--precision", "fp32", "--no-qc", "--tumour-confirmed"]
    run_cli_in_process("score", bundle, slide, *options, "-o", tmp_path / "out")
    [result_file] = (tmp_path / "out").rglob("result.json")
    assert json.loads(result_file.read_text())["result"]["provenance"]["decoder"] == "cuda-jpeg"


def test_qc_metrics_match_the_cpu(create_gpu_scorer, scorer, slide):
    with create_gpu_scorer() as gpu_scorer:
        actual, expected = (
            s.extract(slide).features.tile_metrics.values for s in (gpu_scorer, scorer)
        )
    for name in ("eosin", "sharpness"):
        assert expected[name].any()
        assert actual[name] == pytest.approx(expected[name], abs=0.01)


def test_triage_with_several_samples_matches_the_cpu(monkeypatch, create_gpu_scorer, scorer, slide):
    monkeypatch.setattr(
        "stainline.engine.scoring.early_stopping.get_sample_sizes", lambda _: [1, 3]
    )
    with create_gpu_scorer(triage=True) as gpu_scorer:
        assert_results_match(gpu_scorer.score(slide), scorer.score(slide))


def test_fp16_matches_the_cpu(create_gpu_scorer, scorer, slide):
    with create_gpu_scorer(precision="fp16") as gpu_scorer:
        assert_results_match(gpu_scorer.score(slide), scorer.score(slide))


@pytest.mark.parametrize("file", ["cmu-1-small-region.svs", "tcga-cr-7395-01a-01-ts1.svs"])
def test_real_slides_match_the_cpu(decoder_libraries, create_gpu_scorer, bundle, shared_data, file):
    if file.startswith("tcga"):
        pytest.importorskip("imagecodecs", reason="JPEG 2000 needs imagecodecs")
    path = shared_data / "slides" / file
    with (
        create_gpu_scorer(mpp=0.499, decoder="nvimgcodec") as gpu_scorer,
        InProcessScorer(bundle, device="cpu", precision="fp32", mpp=0.499, qc=False) as cpu,
    ):
        assert_results_match(gpu_scorer.score(path), cpu.score(path))


def test_other_formats_are_preprocessed_on_the_cpu(
    tmp_path, create_gpu_scorer, scorer, cohort, scene, write_tiff
):
    deflated = write_tiff(tmp_path / "a.tif", scene, aperio=False, compression="zlib")
    with create_gpu_scorer() as gpu_scorer:
        for path, decoder in ((deflated, "direct-adobe_deflate"), (cohort / "tiles/s0", "pillow")):
            assert_results_match(result := gpu_scorer.score(path), scorer.score(path))
            assert result.typed_provenance.decoder == decoder


@pytest.mark.parametrize("decoder", ["auto", "nvimgcodec"])
def test_blank_and_damaged_slides_get_no_call_and_do_not_affect_the_next(
    tmp_path, decoder_libraries, create_gpu_scorer, scorer, slide, decoder
):
    glass = write_slide(
        tmp_path / "glass.svs", np.full((480, 480, 3), 200, np.uint8), mpp=0.499, grid_size=(1, 1)
    )
    with tifffile.TiffFile(slide) as tiff:
        end = tiff.pages.first.dataoffsets[24] + tiff.pages.first.databytecounts[24]
    data = slide.read_bytes()
    (tmp_path / "zeroed.svs").write_bytes(data[: end - 2000] + bytes(2000) + data[end:])
    with create_gpu_scorer(decoder=decoder) as gpu_scorer:
        assert gpu_scorer.score(glass).status == "not-assessable"
        assert "is damaged" in gpu_scorer.score(tmp_path / "zeroed.svs").reason
        assert_results_match(gpu_scorer.score(slide), scorer.score(slide))


def test_a_rejected_tile_is_decoded_on_the_cpu(tmp_path, create_gpu_scorer, scorer, slide):
    with tifffile.TiffFile(slide) as tiff:
        start = tiff.pages.first.dataoffsets[36]
    data = bytearray(slide.read_bytes())
    data[data.index(b"\xff\xdb", start) + 5] += 3  # The tile's own quantisation table differs.
    (path := tmp_path / "a.svs").write_bytes(data)
    with create_gpu_scorer() as gpu_scorer:
        assert_results_match(result := gpu_scorer.extract(path), scorer.extract(path))
    assert result.typed_provenance.decoder == "cpu-jpeg and cuda-jpeg"


def test_decoder_failure_after_selection_falls_back_and_is_recorded(
    emulated_host, decoder_libraries, bundle, scorer, slide, monkeypatch
):
    decode, calls = NvImageCodecDecoder.__call__, []

    def fail_after_first_call(self, stored, indices):
        calls.append(indices)
        if len(calls) > 1:
            raise RuntimeError("out of memory")
        return decode(self, stored, indices)

    monkeypatch.setattr(NvImageCodecDecoder, "__call__", fail_after_first_call)
    with InProcessScorer(bundle, decoder="nvimgcodec", precision="fp32", qc=False) as gpu_scorer:
        assert_results_match(result := gpu_scorer.score(slide), scorer.score(slide))
    assert result.typed_provenance.decoder == "cpu-jpeg (nvimgcodec failed: out of memory)"


def test_gpus_share_batches_that_fit_their_memory(
    tmp_path, emulated_host, run_cli_in_process, read_rows, bundle, scorer, scene
):
    emulated_host.gpu_count, emulated_host.free_bytes = 2, 100 << 20
    path = write_slide(tmp_path / "in/a.svs", scene, mpp=0.499, grid_size=(2, 13))
    shutil.copy(path, tmp_path / "in/b.svs")
    options = ["--device", "cuda", "--precision", "fp32", "--no-qc", "--tumour-confirmed"]
    output = run_cli_in_process("score", bundle, path.parent, *options, "-o", tmp_path / "out")
    assert "cuda:0 (emulated on the CPU), cuda:1" in output
    # The first two launches are the start-up checks.
    batches = [launch for launch in emulated_host.launches if launch[0] == "normalise_stains"][2:]
    assert {device for _, device, _, _ in batches} == {0, 1}
    assert len({stream for _, _, stream, _ in batches}) == 6
    assert {tiles for *_, tiles in batches} == {2, 3}
    expected = scorer.score(path)
    rows = read_rows(tmp_path / "out/slides.csv")
    assert len(rows) == 2
    for name, row in rows.items():
        assert float(row["isMSIH_MSIH"]) == pytest.approx(
            expected.probabilities["isMSIH_MSIH"], abs=1e-3
        )
        tiles = read_rows(tmp_path / "out/details" / name / "tiles.csv").values()
        assert [float(t["isMSIH_score"]) for t in tiles] == pytest.approx(
            expected.tile_scores["isMSIH"].probability, abs=1e-3
        )


def test_encoder_splits_input_larger_than_its_batch_size(create_gpu_scorer, scorer):
    tiles = np.random.default_rng(0).integers(0, 256, (140, 160, 160, 3), np.uint8)
    with create_gpu_scorer() as gpu_scorer:
        [shared] = gpu_scorer.pipeline.encoders
        stream, encoder = shared.instances[0]
        with shared.gpu.use_stream(stream):
            assert encoder.measure_error(tiles, scorer.encoder(tiles)) < 1e-3


@pytest.mark.parametrize(("free_gib", "stream_count", "batch_size"), [(15, 1, 64), (78, 2, 256)])
def test_stream_count_and_encoder_batch_follow_free_memory(
    emulated_host, bundle, monkeypatch, free_gib, stream_count, batch_size
):
    bind, bindings = TensorRtBackend.bind_buffers, set()

    def record_binding(self, gpu, graph, precision, tiles, features):
        bindings.add((gpu.stream, len(tiles)))
        return bind(self, gpu, graph, precision, tiles, features)

    emulated_host.free_bytes = free_gib << 30
    monkeypatch.setattr(TensorRtBackend, "bind_buffers", record_binding)
    InProcessScorer(bundle, device="cuda", precision="fp32").close()
    assert [size for _, size in bindings] == [batch_size] * stream_count


@pytest.mark.parametrize("is_restart", [False, True])
def test_cucim_joins_the_automatic_choice_until_a_worker_is_lost(emulated_host, bundle, is_restart):
    with InProcessScorer(bundle, device="cuda", is_restart=is_restart) as gpu_scorer:
        assert ("cucim" in gpu_scorer.pipeline.selector.candidates) != is_restart


def test_auto_records_why_it_did_not_use_the_gpu(tmp_path, emulated_host, bundle, monkeypatch):
    monkeypatch.setattr(execution_plan, "_NVIDIA_DRIVER_PATH", tmp_path)
    emulated_host.gpu_count = 0
    with InProcessScorer(bundle) as automatic, InProcessScorer(bundle, device="cpu") as explicit:
        assert automatic.info.device == "cpu" and "finds 0 GPUs" in automatic.info.gpu_error
        assert not explicit.info.gpu_error


def test_incorrect_kernels_fail_at_start_up(emulated_host, bundle, monkeypatch):
    monkeypatch.setattr(GpuTileBatch, "normalise_stains", lambda self: None)
    with pytest.raises(StainlineError, match="do not give the CPU's pixels"):
        InProcessScorer(bundle, device="cuda")


def test_unsatisfiable_options_are_rejected(
    tmp_path, emulated_host, run_cli_in_process, bundle, slide
):
    def get_error_output(*options):
        return run_cli_in_process("score", bundle, slide, *options, "-o", tmp_path, exit_code=1)

    assert "no cuda:1" in get_error_output("--device", "cuda:1")
    assert "conflict" in get_error_output("--device", "cuda", "--precision", "bf16")
    assert "conflict" in get_error_output("--device", "cpu", "--backend", "tensorrt")
    assert "not int8" in get_error_output(
        "--device", "cuda", "--backend", "onnxruntime", "--precision", "int8"
    )


@pytest.mark.parametrize(("recipe", "grid_size"), [("niehues-2023", (3, 1)), ("msintuit", (4, 3))])
def test_other_recipes_match_the_cpu(
    tmp_path, run_cli, gpu, decoder_libraries, tiny_encoder, scene, recipe, grid_size
):
    path = write_slide(tmp_path / "a.svs", scene, mpp=0.499, grid_size=grid_size)
    run_cli("export", *tiny_encoder, "--recipe", recipe, "-o", tmp_path / "bundle")
    config = BenchmarkConfig(tmp_path / "bundle", tiny_encoder[-1], {"precision": "fp32"})
    with (
        config.create_scorer(device="cuda:0", backend=select_backend_name()) as gpu_scorer,
        config.create_scorer(device="cpu") as cpu,
    ):
        assert_results_match(gpu_scorer.extract(path), cpu.extract(path))
