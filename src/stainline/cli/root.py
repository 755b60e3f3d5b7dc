"""The command group, and how errors become exit codes."""

import logging
import signal
import sys
from typing import Any

import click

from stainline import __version__
from stainline.cli import build, doctor, export, report, score, serve, site, statistics
from stainline.cli.bench import cluster, commands
from stainline.cli.bench.drift import bench_drift
from stainline.cli.terminal import escape_control_characters
from stainline.engine.common.errors import StainlineError

_EXTRA_BY_MODULE = {
    **dict.fromkeys(["ml_dtypes", "onnx", "onnxscript", "lightly"], "train"),
    **dict.fromkeys(["timm", "torch", "torchvision", "transformers"], "train"),
    **dict.fromkeys(["anyio", "fastapi", "hl7", "prometheus_client", "uvicorn"], "serve"),
    **dict.fromkeys(["hl7apy", "psutil"], "dev"),
    **dict.fromkeys(["lazyslide", "wsinfer", "zarr"], "peers"),
    "itk": "registration",
}


class _ErrorHandlingGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (StainlineError, OSError) as error:
            raise click.ClickException(escape_control_characters(str(error))) from error
        except ModuleNotFoundError as error:
            if not (extra := _EXTRA_BY_MODULE.get(str(error.name).split(".")[0])):
                raise
            raise click.ClickException(
                f"`stainline {ctx.invoked_subcommand}` needs the {extra} extra ({error.name} is "
                f'missing). In the checkout, run: pip install ".[{extra}]"'
            ) from error


class _StderrHandler(logging.Handler):
    """Reads `sys.stderr` for each record, so that messages appear above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        line = self.format(record) if self.formatter else prefix + record.getMessage()
        print(escape_control_characters(line), file=sys.stderr)  # noqa: T201


@click.group(cls=_ErrorHandlingGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="stainline")
def main() -> None:
    """Colorectal cancer biomarkers from H&E whole-slide images. For research use only.

    Exit codes: 0 done, 1 fatal error, 2 wrong usage, 3 some inputs were not scored.
    """
    # SIGTERM raises KeyboardInterrupt, so that temporary files are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log = logging.getLogger("stainline")
    log.setLevel(logging.INFO)
    log.handlers, log.propagate = [_StderrHandler()], False


for module in (score, build, serve, report, export, statistics, site, doctor):
    for command in module.COMMANDS:
        main.add_command(command)
for command in (cluster.bench_cluster, bench_drift):
    commands.bench_group.add_command(command)
main.add_command(commands.bench_group)
