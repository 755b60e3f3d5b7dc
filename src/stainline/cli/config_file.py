"""`--config FILE`: a TOML file whose values become the defaults of a command's options."""

import tomllib
from pathlib import Path

import click

from stainline.engine.common.errors import StainlineError


def apply_config_file(context: click.Context, _option: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise StainlineError(f"{path} is not valid TOML: {error}") from error
    options = {
        flag.removeprefix("--"): option
        for option in context.command.params
        if isinstance(option, click.Option) and option.name != "config"
        for flag in (*option.opts, *option.secondary_opts)
    }
    defaults: dict[str, object] = {}
    for key, value in values.items():
        name = key.replace("_", "-")
        try:
            if not (option := options.get(name)):
                raise click.BadParameter(f"`stainline {context.info_name}` has no option --{name}")
            if option.name in defaults:
                raise click.BadParameter("another key sets the same option")
            default = _convert_value(option, value, path.parent)
            option.type_cast_value(context, default)
        except click.BadParameter as error:
            raise click.UsageError(f"{path}, key {key!r}: {error.message}") from error
        is_negated = f"--{name}" in option.secondary_opts
        defaults[str(option.name)] = not default if is_negated else default
    context.default_map = defaults


def _convert_value(option: click.Option, value: object, directory: Path) -> object:
    """Return `value` as it would be typed, with any path relative to `directory`."""
    if option.is_flag:
        if not isinstance(value, bool):
            raise click.BadParameter(f"use true or false, not {value!r}")
        return value
    if option.multiple and isinstance(value, dict):
        value = [f"{left}={right}" for left, right in value.items()]
    items = value if option.multiple and isinstance(value, list) else [value]
    if any(type(item) not in (str, int, float) for item in items):
        raise click.BadParameter(f"use a string or a number, not {value!r}")
    texts = [str(item) for item in items]
    if isinstance(option.type, click.Path):
        texts = [str(directory / Path(text).expanduser()) for text in texts]
    return texts if option.multiple else texts[0]
