"""`build`, which prepares the TensorRT plans that `score` and `extract` load."""

from pathlib import Path

import click

from stainline.cli import options


@click.command("build")
@options.bundle_argument
@options.device_option
@options.precision_option
@click.option(
    "--backend",
    type=click.Choice(["tensorrt", "tensorrt-rtx"]),
    help="[default: tensorrt, or tensorrt-rtx with --for]",
)
@click.option(
    "--for",
    "targets",
    metavar="sm_NN",
    multiple=True,
    help="Build TensorRT-RTX plans for this compute capability, without a GPU. May be repeated.",
)
def run_build(
    bundle: Path, device: str, precision: str, backend: str | None, targets: tuple[str, ...]
) -> None:
    """Build the TensorRT plans of BUNDLE now, rather than at the first slide.

    Without --for, the plans are also run and checked on this machine's GPU.
    """
    if targets and (backend == "tensorrt" or device != "auto"):
        raise click.UsageError("--for uses no GPU, so it excludes --device and --backend tensorrt")
    from stainline.engine.bundle.loader import Bundle
    from stainline.engine.gpu.tensorrt import TensorRtRtxBackend, get_cache_directory
    from stainline.engine.scoring.scorer import Scorer

    if targets:
        TensorRtRtxBackend().build_plans(Bundle.from_directory(bundle), targets, precision)
        click.echo(f"Built for {', '.join(targets)}. The plans are in {get_cache_directory()}")
        return
    with Scorer(
        bundle, backend=backend or "tensorrt", device=device, precision=precision
    ) as scorer:
        click.echo(f"Ready on {scorer}. The plans are in {get_cache_directory()}")


COMMANDS = (run_build,)
