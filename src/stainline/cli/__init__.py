"""The `stainline` command. Commands defer their imports, so that `--help` is fast."""

from stainline.cli.root import main

__all__ = ["main"]
