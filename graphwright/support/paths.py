"""Tells whether paths overlap, by whatever links and names they are reached."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

from graphwright.support.errors import InputError

Name: TypeAlias = str | os.PathLike[str]
"""A path as the user wrote it. A `Path` would forget a trailing slash."""

_Identity: TypeAlias = tuple[int, int] | Path


def names_folder(name: Name) -> bool:
    """Whether the spelling alone, such as `out.v2/`, says that it is a folder."""
    return os.path.basename(name) in ("", ".", "..")  # noqa: PTH119


@contextlib.contextmanager
def explaining(name: Name) -> Iterator[None]:
    """Turns the system's refusal of a path into an `InputError`."""
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:  # The last is a loop of links.
        raise InputError(f"{name}: {getattr(error, 'strerror', error)}") from None


class Overlap(NamedTuple):
    """How an output meets a path in use, in words that make a sentence: "contains the config"."""

    relation: str
    owner: str
    path: Path
    is_read: bool


class Claims:
    """The paths that a run reads and writes, indexed so that finding an overlap is quick."""

    def __init__(self, inputs: Iterable[tuple[str, Path]] = ()) -> None:
        self._read, self._written = _Index(is_read=True), _Index(is_read=False)
        for owner, path in inputs:
            self.add_input(path, owner)

    def add_input(self, path: Path, owner: str) -> None:
        """Claims a file, or a folder with all that its links lead to."""
        real = Path(os.path.realpath(path))  # A loop of links is for its reader to report.
        self._read.add(real, owner, path)
        for inner in _reached(real, through_links=True):
            self._read.add(inner, owner, path)

    def add_output(self, path: Path, owner: str) -> Overlap | None:
        """Claims a path to write, unless it overlaps an input or another output."""
        real = path.resolve()
        if overlap := self._read.find(real) or self._written.find(real):
            return overlap
        # Nothing is written through a link in a folder, so what lies behind it may stay unvisited.
        for inner in _reached(real, through_links=False):
            if overlap := self._read.find(inner):
                return overlap._replace(relation="holds a link to")
        self._written.add(real, owner, path)
        return None

    def require_apart(self, name: Name, owner: str) -> None:
        """Claims a path to write, and raises `InputError` if it overlaps another."""
        if not os.fspath(name):
            raise InputError(f"the name of {owner} is empty")
        with explaining(name):
            overlap = self.add_output(Path(name), owner)
        if overlap and overlap.is_read:
            raise InputError(f"{name}: writing there would change {overlap.owner}, {overlap.path}")
        if overlap:
            raise InputError(f"{name}: {owner} must lie apart from {overlap.owner}")


class _Index:
    """Resolved paths, and the folders above them."""

    def __init__(self, is_read: bool) -> None:
        self._is_read = is_read
        self._at: dict[_Identity, tuple[str, Path]] = {}
        self._below: dict[_Identity, tuple[str, Path]] = {}

    def add(self, real: Path, owner: str, given: Path) -> None:
        self._at.setdefault(_identity(real), (owner, given))
        for folder in real.parents:
            if folder in self._below:
                break
            self._below[folder] = owner, given
            self._below.setdefault(_identity(folder), (owner, given))

    def find(self, real: Path) -> Overlap | None:
        identity = _identity(real)
        if identity in self._at:
            return Overlap("is also", *self._at[identity], self._is_read)
        if identity in self._below:
            return Overlap("contains", *self._below[identity], self._is_read)
        for above in map(_identity, real.parents):
            if above in self._at:
                return Overlap("lies inside", *self._at[above], self._is_read)
        return None


def _identity(real: Path) -> _Identity:
    """Identifies a file by inode, which sees through hard links, bind mounts and case folding."""
    try:
        status = real.stat()
    except OSError:
        return real
    return (status.st_dev, status.st_ino) if status.st_ino else real


def _reached(top: Path, through_links: bool) -> Iterator[Path]:
    """Yields what in a folder may have another name: folders, links' targets and hard links."""
    pending, seen = [top], {top}
    while pending:
        try:
            with os.scandir(pending.pop()) as listing:
                entries = list(listing)
        except OSError:  # It is a file, or whoever needs its content will say what is wrong.
            continue
        for entry in entries:
            with contextlib.suppress(OSError):
                is_link = entry.is_symlink()
                real = Path(os.path.realpath(entry) if is_link else entry)
                if is_link or entry.is_dir() or real.stat().st_nlink > 1:
                    yield real
                # A link to a folder above would lead through the whole disk.
                is_new = real not in seen and not top.is_relative_to(real)
                if is_new and entry.is_dir(follow_symlinks=through_links):
                    seen.add(real)
                    pending.append(real)
