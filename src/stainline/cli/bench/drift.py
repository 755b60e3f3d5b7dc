"""The command `bench drift`."""

from pathlib import Path

import click

from stainline.cli import options


@click.command("drift")
@options.bundle_argument
@click.argument("tiles", type=options.EXISTING_PATH)
@click.option("--streams", type=click.IntRange(1), default=1000, help="Streams in each scenario.")
@click.option(
    "--slides", type=click.IntRange(200), default=10_000, help="Slides in an unchanged stream."
)
def bench_drift(bundle: Path, tiles: Path, streams: int, slides: int) -> None:
    """Measure the rate of false drift alarms, and the delay of true ones in slides.

    TILES contains a directory of H&E tile images for each slide.
    """
    import numpy as np

    from stainline.benchmarks.drift import simulate_drift

    for scenario in simulate_drift(bundle, tiles, stream_count=streams, slide_count=slides):
        delays = scenario.alarm_delays
        if scenario.is_perturbed:
            median, p95 = np.quantile(delays, [0.5, 0.95], method="higher")
            detail = f"half within {median:g}, 95% within {p95:g}"
        else:
            detail = f"{np.isfinite(delays).mean():.1%} within {slides}"
        rate = (delays <= 1000).mean()
        click.echo(
            f"{scenario.name}: an alarm in {rate:.1%} of streams within 1000 slides, {detail}"
        )
