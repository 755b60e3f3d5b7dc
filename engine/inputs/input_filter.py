"""The globs of `--include` and `--exclude`."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePath

from stainline.engine.common.columns import normalise_key


@dataclass(frozen=True)
class InputFilter:
    """A glob matches an input's name or, if it contains `/`, the end of its path, in any case."""

    include: tuple[str, ...] = ()
    """Empty means every input."""
    exclude: tuple[str, ...] = ()

    def is_accepted(self, name: str, path: PurePath) -> bool:
        included = not self.include or _has_matching_pattern(self.include, name, path)
        return included and not self.is_excluded(name, path)

    def is_excluded(self, name: str, path: PurePath) -> bool:
        return _has_matching_pattern(self.exclude, name, path)


ACCEPT_ALL = InputFilter()


def _has_matching_pattern(patterns: Iterable[str], name: str, path: PurePath) -> bool:
    rooted_path = f"/{normalise_key(path.as_posix())}"
    return any(
        fnmatchcase(rooted_path, f"*/{pattern}")
        if "/" in pattern
        else fnmatchcase(normalise_key(name), pattern)
        for pattern in map(normalise_key, patterns)
    )
