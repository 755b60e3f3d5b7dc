"""Arguments and options that several commands share."""

import logging
import re
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from stainline.cli.config_file import apply_config_file
from stainline.engine.common.choices import DEVICE_PATTERN, BackendName, DecoderName, Precision

F = TypeVar("F", bound=Callable[..., Any])

ANY_PATH = click.Path(path_type=Path, readable=False)
"""Unchecked, because a bad input gets a row of its own and must not stop the others."""
EXISTING_PATH = click.Path(exists=True, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def combine_options[C](*decorators: Callable[[C], C]) -> Callable[[C], C]:
    """Return one decorator that applies `decorators` as if they were stacked in this order."""
    return lambda command: reduce(lambda inner, wrap: wrap(inner), reversed(decorators), command)


def _validate_device(_context: click.Context, _option: click.Parameter, value: str) -> str:
    if not re.fullmatch(DEVICE_PATTERN, value):
        raise click.BadParameter("use auto, cpu, cuda or cuda:N")
    return value


def add_output_option(help_text: str, **settings: Any) -> Callable[[F], F]:
    kind = click.Path(file_okay=False, path_type=Path)
    required = "default" not in settings
    return click.option(
        "-o",
        "--output",
        "output_directory",
        type=kind,
        required=required,
        help=help_text,
        show_default=True,
        **settings,
    )


def _apply_quiet(_context: click.Context, _option: click.Parameter, is_quiet: bool) -> None:
    if is_quiet:
        logging.getLogger("stainline").setLevel(logging.WARNING)


pipeline_options = combine_options(
    click.option(
        "-q",
        "--quiet",
        is_flag=True,
        expose_value=False,
        callback=_apply_quiet,
        help="Print only warnings and errors on stderr.",
    ),
    click.option(
        "--config",
        type=EXISTING_FILE,
        is_eager=True,
        expose_value=False,
        callback=apply_config_file,
        help="A TOML file of options, by their names. The command line overrides it.",
    ),
)
bundle_argument = click.argument("bundle", type=ANY_PATH)
mpp_option = click.option(
    "--mpp", type=float, help="Microns per pixel of slides whose file has no plausible value."
)

input_filter_options = combine_options(
    click.option(
        "--include",
        metavar="GLOB",
        multiple=True,
        help="Use only inputs whose name matches, such as '*_HE*'. May be repeated.",
    ),
    click.option(
        "--exclude",
        metavar="GLOB",
        multiple=True,
        help="Exclude inputs whose name matches, such as '*_IHC*'. They block no case's call.",
    ),
)

device_option = click.option(
    "--device",
    default="auto",
    metavar="auto|cpu|cuda[:N]",
    callback=_validate_device,
    help="auto is cuda if that works, else cpu. cuda is every GPU.",
)
precision_option = click.option(
    "--precision",
    type=click.Choice(["auto", *get_args(Precision)]),
    default="auto",
    help="The encoder's precision. auto is the fastest that passed the bundle's parity gate.",
)


def add_engine_options(*extra_backends: str) -> Callable[[F], F]:
    """Return the options that set the `ScoringConfig` fields of the same names."""
    return combine_options(
        device_option,
        precision_option,
        click.option(
            "--backend",
            type=click.Choice(["auto", *get_args(BackendName), *extra_backends]),
            default="auto",
            help="auto is OpenVINO on a CPU; on a GPU, TensorRT if installed.",
        ),
        click.option(
            "--decoder",
            type=click.Choice(["auto", *get_args(DecoderName)]),
            default="auto",
            help="The tile decoder on a GPU. auto is the fastest whose pixels match the CPU's.",
        ),
        mpp_option,
        click.option(
            "--workers", type=click.IntRange(1, 1024), help="CPU threads.  [default: all cores]"
        ),
    )
