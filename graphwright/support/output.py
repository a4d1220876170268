"""Writes each output atomically: it appears whole or not at all, and replaces only its own files.

A file or a new folder is staged beside its place and renamed. An existing folder stays, as it may
be a mount point and hold other things. Its key files, without which nothing loads, leave first and
arrive last, and the journal of `staging` undoes a switch that was cut short.
"""

from __future__ import annotations

import contextlib
import filecmp
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from graphwright.support import disk, paths, staging
from graphwright.support.errors import InputError, OptimizationError
from graphwright.support.paths import Name
from graphwright.support.staging import Move


def check(name: Name, is_folder: bool) -> None:
    """Raises `InputError` if a file, or a folder, could not be written there."""
    path = Path(name)
    with paths.explaining(name):
        target = path.resolve()
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{name}: it is neither a file nor a folder")
        if not is_folder and (paths.names_folder(name) or target.is_dir()):
            raise InputError(f"{name}: it names a folder, but a file is to be written")
        if is_folder and target.is_file():
            raise InputError(f"{name}: it is a file, but a folder is to be written")
        home = target if target.is_dir() else next(p for p in target.parents if p.exists())
        if not home.is_dir():
            raise InputError(f"{name}: {home} is a file, not a folder")


def check_writable(name: Name) -> None:
    """Raises `InputError` if this user may not write there."""
    with paths.explaining(name):
        target = Path(name).resolve()
        home = next(path for path in (target, *target.parents) if path.is_dir())
    if not os.access(home, os.W_OK | os.X_OK):
        raise InputError(f"{name}: the folder {home} is not writable")


def is_vacant(folder: Path) -> bool:
    """Whether it is absent, or holds no more than a fresh volume or checkout may."""
    names = (entry.name for entry in folder.iterdir()) if folder.is_dir() else ()
    return all(name.startswith(".") or name == "lost+found" for name in names)


def recover(name: Name) -> None:
    """Finishes or undoes what killed runs began at an output, and clears what they left."""
    with _explaining_failure(name):
        target = Path(name).resolve()
        staging.recover(target.parent, target.name)
        staging.recover(target, "")


@contextlib.contextmanager
def file(name: Name) -> Iterator[Path]:
    """Yields a staging path to write a file to, which replaces `name` if the block succeeds."""
    check(name, is_folder=False)
    recover(name)
    with _explaining_failure(name):
        target = Path(name).resolve()
        _make_folder(target.parent)
        with staging.opened(target.parent, target.name) as stage:
            yield (staged := stage / "new")
            disk.sync(staged, target if target.exists() else None)
            staged.replace(target)
            disk.sync(target.parent)


@contextlib.contextmanager
def folder(
    name: Name,
    keys: Sequence[Path],
    reconcile: Callable[[Path, Path], Collection[Path]],
    warn: Callable[[str], None],
) -> Iterator[Path]:
    """Yields an empty staging folder, whose files move to `name` if the block succeeds.

    If `name` exists, `reconcile(existing, staged)` lists the old files to remove, and may edit the
    staged ones. Any other file that is in the way gets a new name, and `warn` is told. `keys` leave
    in their order and arrive in reverse; one of them must lie at the top of the staged folder.
    These paths are relative to the folder.
    """
    check(name, is_folder=True)
    recover(name)
    with _explaining_failure(name), contextlib.ExitStack() as stack:
        target = Path(name).resolve()
        _make_folder(target.parent)
        home = (target, "") if target.is_dir() else (target.parent, target.name)
        stage = stack.enter_context(staging.opened(*home))
        (staged := stage / "new").mkdir()
        yield staged
        if stage.parent != target:
            if _renamed(staged, target):
                return
            stage = stack.enter_context(staging.opened(target, ""))
            staged = staged.rename(stage / "new")
        _sync_tree(staged)  # The slow part, before other runs have to wait.
        staging.await_exclusive_access(stage)
        plan = _Replacement(target, staged, stage / "old", reconcile(target, staged))
        plan.apply(keys)
        for source, kept in plan.set_aside:
            shown = Path(name) / source.relative_to(target)
            warn(f"{shown} was in the way, and is now {kept.name}")


def files_in(top: Path) -> list[Path]:
    """Lists the files and links at any depth of a folder, relative to it. No link is followed."""
    if not _is_real_folder(top):
        return []
    found: list[Path] = []
    for entry in sorted(top.iterdir()):
        inner = files_in(entry) if _is_real_folder(entry) else [Path()]
        found += (entry.name / each for each in inner)
    return found


def have_same_bytes(first: Path, second: Path) -> bool:
    """Whether both are files, with one content."""
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


class _Replacement:
    """The renames that put the staged files into an existing folder."""

    def __init__(self, target: Path, staged: Path, trash: Path, old: Collection[Path]) -> None:
        self._target, self._staged, self._trash = target, staged, trash
        self._old = {self._first_link(each) for each in old if os.path.lexists(target / each)}
        self._arriving: list[Move] = []
        self.set_aside: list[Move] = []
        self._merge(staged, target)

    def _first_link(self, relative: Path) -> Path:
        """Finds the first link on a path. It is removed in place of what may be another model's."""
        above = (self._target / parent for parent in reversed(relative.parents[:-1]))
        return next(filter(Path.is_symlink, above), self._target / relative)

    def _merge(self, staged: Path, existing: Path) -> None:
        for new in sorted(staged.iterdir()):
            place = existing / new.name
            if new.is_dir() and _is_real_folder(place):
                self._merge(new, place)
                continue
            if os.path.lexists(place) and place not in self._old:
                if have_same_bytes(new, place):
                    continue
                self.set_aside.append(Move(place, self._free_name(place, new)))
            self._arriving.append(Move(new, place))

    def _free_name(self, place: Path, new: Path) -> Path:
        names = (f"{place.name}.~{number}~" for number in itertools.count(1))
        return next(
            place.with_name(name)
            for name in names
            if not any(os.path.lexists(path.with_name(name)) for path in (place, new))
        )

    def apply(self, keys: Sequence[Path]) -> None:
        ranks = {self._target / key: rank for rank, key in enumerate(keys)}
        old = sorted(self._old, key=lambda path: (ranks.get(path, len(ranks)), path))
        arriving = sorted(self._arriving, key=lambda move: -ranks.get(move.target, len(ranks)))
        for new, place in arriving:
            self._sync(new, place, old)
        self._trash.mkdir()
        leaving = [Move(path, self._trash / str(number)) for number, path in enumerate(old)]
        moves = [*leaving, *self.set_aside, *arriving]
        staging.switch(self._trash.parent, moves, barriers=len(ranks.keys() & self._old))
        emptied = {above for path in old for above in path.relative_to(self._target).parents[:-1]}
        for each in sorted(emptied, reverse=True):
            if not (self._staged / each).exists():
                with contextlib.suppress(OSError):  # It holds something else.
                    (self._target / each).rmdir()

    def _sync(self, new: Path, place: Path, old: Sequence[Path]) -> None:
        """Syncs a new file. One that replaces none gets the permissions of its old neighbours."""
        if new.is_dir():
            for inner in new.iterdir():
                self._sync(inner, place / inner.name, old)
            disk.sync(new, place if place.is_dir() else None)
        else:
            beside = (path for path in old if path.parent == place.parent)
            disk.sync(new, next(filter(Path.is_file, itertools.chain([place], beside, old)), None))


def _renamed(staged: Path, target: Path) -> bool:
    """Renames the staged folder, or returns False if a folder has appeared at the target."""
    _sync_tree(staged)
    if target.is_dir():
        return False
    try:
        staged.rename(target)
    except OSError:
        if target.is_dir():
            return False
        raise
    disk.sync(target.parent)
    return True


def _sync_tree(top: Path) -> None:
    for path in *top.rglob("*"), top:
        disk.sync(path)


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        disk.sync(path.parent)


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


@contextlib.contextmanager
def _explaining_failure(name: Name) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OptimizationError(f"cannot write {name}: {error.strerror or error}") from None
