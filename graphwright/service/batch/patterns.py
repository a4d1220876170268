"""Input globs, and the output patterns that name a result after its input."""

from __future__ import annotations

import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from graphwright.support.errors import InputError, suggestion

_WILDCARD = re.compile(r"[*?\[]")
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
"""A doubled brace stands for one."""


@dataclass(frozen=True)
class Glob:
    """An input pattern with wildcards."""

    root: Path
    """The folders before the first wildcard."""
    parts: tuple[str, ...]

    @classmethod
    def parse(cls, folder: Path, pattern: str) -> Glob | None:
        """Parses a pattern. None for a plain path, such as an existing file named `a[1].pb`."""
        if not _WILDCARD.search(pattern) or os.path.lexists(folder / pattern):
            return None
        parts = PurePath(pattern).parts
        fixed = list(itertools.takewhile(lambda part: not _WILDCARD.search(part), parts))
        return cls(folder.joinpath(*fixed), parts[len(fixed) :])

    def found(self) -> list[PurePath]:
        """Lists the matches, relative to the root."""
        names = glob.glob("/".join(self.parts), root_dir=self.root, recursive=True)  # noqa: PTH207
        return sorted(set(map(PurePath, names)))

    def would_find(self, relative: PurePath) -> bool:
        """Tells whether a path would match if it existed."""
        return _matches(relative.parts, self.parts)


def _matches(names: Sequence[str], parts: Sequence[str]) -> bool:
    if not parts:
        return not names
    if parts[0] == "**" and _matches(names, parts[1:]):
        return True
    if not names or (names[0].startswith(".") and not parts[0].startswith(".")):
        return False
    rest = parts if parts[0] == "**" else parts[1:]
    return fnmatch.fnmatch(names[0], parts[0]) and _matches(names[1:], rest)


def fill(pattern: str, match: PurePath, role: str) -> str:
    """Fills in an output or checkpoint pattern for one input, relative to its glob's root."""
    values = {"name": match.name, "stem": match.stem, "dir": str(match.parent), "path": str(match)}
    choices = ", ".join(f"{{{name}}}" for name in values)
    for name in (found[1] for found in _PLACEHOLDER.finditer(pattern)):
        if name is not None and name not in values:
            hint = suggestion(name, values) or f" Choose from {choices}."
            raise InputError(f"the {role} has the unknown placeholder {{{name}}}.{hint}")
    if "*" in pattern:
        raise InputError(f"the {role} cannot hold '*'. Name it after the input with {choices}.")
    return _PLACEHOLDER.sub(
        lambda placeholder: values[placeholder[1]] if placeholder[1] else placeholder[0][0], pattern
    )
