"""The commands `report` and `view`."""

from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import click

from stainline.cli import options

add_slides_option = click.option(
    "--slides", type=options.EXISTING_PATH, help="The inputs' directory, if it has moved."
)
add_bundle_option = click.option(
    "--bundle", type=options.EXISTING_PATH, help="The bundle, if it has moved."
)


@click.command("report")
@click.argument("scores", type=options.EXISTING_PATH)
@options.add_output_option("Directory for the pages.  [default: SCORES/report]", default=None)
@add_slides_option
@add_bundle_option
@click.option("--grad-cam", is_flag=True, help="Add a Grad-CAM map below each top tile.")
def run_report(scores: Path, output_directory: Path | None, **settings: Any) -> None:
    """Write an index and a page for each case and slide in SCORES, the output of `score`.

    Each slide's heatmaps are also written as PNG, and its tiles as GeoJSON for QuPath.
    """
    from stainline.engine.report.batch_report import INDEX_FILENAME, write_reports

    output_directory = output_directory or scores / "report"
    page_count, invalid_count = write_reports(scores, output_directory, **settings)
    noun = "slide" if page_count == 1 else "slides"
    click.echo(
        f"Reported on {page_count} {noun}; open {output_directory / INDEX_FILENAME}", err=True
    )
    if invalid_count:
        raise click.exceptions.Exit(3)


@click.command("view")
@click.argument("results", type=options.EXISTING_PATH)
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="The port.  [default: a free one]"
)
@add_slides_option
@add_bundle_option
def run_view(results: Path, port: int, slides: Path | None, bundle: Path | None) -> None:
    """Browse the cases and slides in RESULTS, the output directory of `score`.

    The viewer pans and zooms each slide, with its heatmaps. Only this machine can connect.
    """
    from stainline.engine.report.batch_server import BatchSite, create_server
    from stainline.engine.report.source_locator import SourceLocator

    site = BatchSite(results, SourceLocator(slides, bundle))
    with closing(site), create_server(site, port) as server, suppress(KeyboardInterrupt):
        click.echo(f"Open http://127.0.0.1:{server.server_port}/ (Ctrl-C stops it)", err=True)
        server.serve_forever()


COMMANDS = (run_report, run_view)
