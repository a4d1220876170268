"""Puts outputs in place whole, and clears away the drafts of jobs that were killed.

A draft's folder is named after its output. So a run can tell its own leftovers from the drafts
of other programs that write to the same folder.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from graphwright.errors import GraphwrightError, InputError
from graphwright.formats import saving
from graphwright.formats.model import Kind, Model


def check_replaceable(output: Path) -> None:
    """Raises if no model could be written there, or if that would destroy something else."""
    saving.output_kind(Model(Kind.GRAPH_DEF, parts=[], origin=""), output)
    if output.exists() and not (output.is_file() or output.is_dir()):
        raise InputError(f"{output}: it is neither a file nor a folder")
    if blocker := next((folder for folder in output.parents if folder.is_file()), None):
        raise InputError(f"{output}: {blocker} is a file, not a folder")


@contextlib.contextmanager
def drafted(output: Path) -> Iterator[Path]:
    """A path that asks for the same format as `output`, and replaces it if the block succeeds."""
    target = output.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"{_mark(target)}-", dir=target.parent) as scratch:
        draft, old = Path(scratch, "new", output.name), Path(scratch, "old")
        (draft if target.is_dir() else draft.parent).mkdir(parents=True)
        try:
            yield draft
        except GraphwrightError as error:
            raise type(error)(str(error).replace(str(draft), str(output))) from None
        check_replaceable(output)
        try:
            if target.is_dir():
                target.rename(old)
            draft.replace(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


def sweep(outputs: Iterable[Path]) -> None:
    marks: dict[Path, set[str]] = defaultdict(set)
    for target in map(Path.resolve, outputs):
        marks[target.parent].add(_mark(target))
    for folder, ours in marks.items():
        with contextlib.suppress(OSError):
            for entry in folder.iterdir():
                if entry.name.rpartition("-")[0] in ours:
                    shutil.rmtree(entry, ignore_errors=True)


def _mark(target: Path) -> str:
    return f".graphwright-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}"
