"""Hidden folders in which outputs are staged, and the journal that can undo a replacement.

A run holds the lock in its staging folder for as long as it lives, so any other run can tell a
live one from a leftover. A staging folder is named after its output, and only runs that write the
same output look into it.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import random
import re
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from graphwright.support import disk

_NAME = re.compile(r"\.graphwright-[0-9a-f]{12}-[0-9a-f]{12}\.tmp")
_LOCK, _JOURNAL = "lock", "journal"
_LONGEST_WAIT_SECONDS = 60


class Move(NamedTuple):
    """A rename to a name that is free."""

    source: Path
    target: Path


def is_staging(name: str) -> bool:
    """Whether an entry of a folder belongs to a run that writes there, or once did."""
    return _NAME.fullmatch(name) is not None


def is_switching(folder: Path) -> bool:
    """Whether a run has begun to replace the files in a folder, and has not finished."""
    return any(map(_has_journal, _stagings(folder, "")))


@contextlib.contextmanager
def opened(folder: Path, name: str) -> Iterator[Path]:
    """Yields a private staging folder in `folder`, for its entry `name`, or for itself if empty."""
    while True:
        staging = folder / f"{_prefix(name)}{os.urandom(6).hex()}.tmp"
        staging.mkdir(mode=0o700)
        with contextlib.ExitStack() as stack:
            try:
                is_ours = stack.enter_context(_owning(staging, is_new=True))
            except FileNotFoundError:  # Until it is locked, another run takes it for a leftover.
                continue
            if is_ours and (staging / _LOCK).exists():
                yield staging
                return


def recover(folder: Path, name: str) -> None:
    """Undoes and removes what dead runs left of such staging folders, as far as it may."""
    for staging in _stagings(folder, name):
        with contextlib.suppress(OSError), _owning(staging, is_new=False):
            pass


@contextlib.contextmanager
def _owning(staging: Path, is_new: bool) -> Iterator[bool]:
    """Locks a staging folder, and rolls back and removes it at the end, as recovery does too."""
    with contextlib.ExitStack() as stack:
        try:
            is_locked = stack.enter_context(disk.locked(staging / _LOCK))
        except OSError:
            with contextlib.suppress(OSError):
                staging.rmdir()
            raise
        is_ours = is_new if is_locked is None else is_locked  # Without locks, any run may be alive.
        try:
            yield is_ours
        finally:
            if is_ours:
                _roll_back(staging)
                if sys.platform == "win32":  # It removes no open file.
                    stack.close()
                shutil.rmtree(staging, ignore_errors=True)


def await_exclusive_access(staging: Path) -> None:
    """Waits until no other run is switching the folder. An empty journal then holds them off."""
    folder, journal = staging.parent, staging / _JOURNAL
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while True:
        recover(folder, "")
        journal.touch()
        others = [each for each in _stagings(folder, "") if each != staging and _has_journal(each)]
        if not others:
            return
        journal.unlink()
        if time.monotonic() > deadline:
            raise TimeoutError(f"another run is replacing it, from {others[0].name}")
        time.sleep(random.uniform(0.01, 0.1))


def switch(staging: Path, moves: Sequence[Move], barriers: int) -> None:
    """Makes all moves or, once the staging folder is closed or recovered, none.

    The last move commits. It and the first `barriers` moves reach the disk in their order, and
    apart from the rest.
    """
    folder, journal = staging.parent, staging / _JOURNAL
    listed = [[os.fspath(path.relative_to(folder)) for path in move] for move in moves]
    journal.write_text(json.dumps({"replaces": _stamp(moves[-1].target), "moves": listed}))
    for path in journal, staging, folder:
        disk.sync(path)
    for step in *([move] for move in moves[:barriers]), moves[barriers:-1], moves[-1:]:
        for source, target in step:
            source.rename(target)
        for parent in {path.parent for move in step for path in move}:
            disk.sync(parent)


def _roll_back(staging: Path) -> None:
    folder, journal = staging.parent, staging / _JOURNAL
    if not _has_journal(staging):
        return
    moves, replaced = _read(journal, folder)
    # Any other file there was committed, or is of a model that someone has saved since.
    if moves and _stamp(moves[-1].target) in (None, replaced):
        for source, target in reversed(moves):
            if os.path.lexists(target) and not os.path.lexists(source):
                source.parent.mkdir(parents=True, exist_ok=True)
                target.rename(source)
                disk.sync(source.parent)
                disk.sync(target.parent)
    elif moves:
        disk.sync(folder)
    journal.unlink()
    disk.sync(staging)


def _read(journal: Path, folder: Path) -> tuple[list[Move], object]:
    try:
        content = json.loads(journal.read_bytes())
        moves = [Move(folder / source, folder / target) for source, target in content["moves"]]
        replaced = content["replaces"]
    except (ValueError, TypeError, KeyError):  # Nothing moves before it is whole.
        return [], None
    # The folder may have come from anywhere, journal and all.
    parents = {os.path.realpath(path.parent) for move in moves for path in move}
    is_confined = all(Path(parent).is_relative_to(folder) for parent in parents)
    return moves if is_confined else [], replaced


def _stamp(path: Path) -> list[int] | None:
    try:
        status = path.lstat()
    except FileNotFoundError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def _has_journal(staging: Path) -> bool:
    try:
        return _stamp(staging / _JOURNAL) is not None
    except PermissionError:
        raise PermissionError(f"{staging.name} in it belongs to another user's run") from None


def _stagings(folder: Path, name: str) -> list[Path]:
    prefix = _prefix(name)
    try:
        with os.scandir(folder) as entries:
            named = (each for each in entries if each.name.startswith(prefix))
            folders = (each for each in named if each.is_dir(follow_symlinks=False))
            return [Path(each) for each in folders if is_staging(each.name)]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def _prefix(name: str) -> str:
    return f".graphwright-{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}-"
