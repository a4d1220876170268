"""Writes the graph after each pass that changed it."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from graphwright.formats import graph_def, records, wire
from graphwright.ir import Graph, Module
from graphwright.rewrite.context import Context, Workspace
from graphwright.rewrite.observing import Observer
from graphwright.support import output, paths, staging
from graphwright.support.errors import InputError
from graphwright.support.paths import Claims, Name

_FIRST = Path("00_input.pb")
_FOR_TENSORBOARD = "tensorboard"
_EVENT_FILE = "events.out.tfevents.0.graphwright"
_FILE_VERSION, _GRAPH_DEF = 3, 4
"""Field numbers of TensorBoard's Event message."""
_LONGEST_NAME = 100


def claim(claims: Claims, name: Name) -> None:
    """Raises if a dump could not be written to this folder, or would overwrite something."""
    claims.require_apart(name, "the dump")
    with paths.explaining(name):
        folder = Path(name)
        is_dump = (folder / _FIRST).is_file() and (folder / _FOR_TENSORBOARD).is_dir()
        is_free = not folder.is_file() and output.is_vacant(folder)
        if not (is_dump or is_free or staging.is_switching(folder)):
            raise InputError(f"{name}: it is neither an empty folder nor an earlier dump")
    output.check(name, is_folder=True)
    output.check_writable(name)


@contextlib.contextmanager
def dumping(folder: Path, warn: Callable[[str], None]) -> Iterator[Observer]:
    """Yields an observer that replaces the dump. If the run fails, what it dumped stays."""
    failure = None
    with output.folder(folder, [_FIRST], lambda old, _: _dumped_files(old), warn) as staged:
        try:
            yield _Dumper(staged)
        except Exception as error:
            if not (staged / _FIRST).exists() or isinstance(error, OSError):
                raise
            failure = error
    if failure is not None:
        raise failure


def _dumped_files(folder: Path) -> list[Path]:
    """Lists an old dump's files. An event file tells a dumped graph from a user's own."""
    found = [_FIRST]
    for file in output.files_in(folder / _FOR_TENSORBOARD):
        if file.name == _EVENT_FILE:
            found += [_FOR_TENSORBOARD / file, Path(f"{file.parent}.pb")]
    return found


class _Dumper(Observer):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written = Counter[Path]()
        self._functions: dict[Graph, Path] = {}

    def graph_read(self, module: Module) -> None:
        self._write(self._folder, "input", module)

    def pass_starts(self, context: Context, name: str) -> None:
        if context.function and context.graph not in self._functions:
            label = f"{len(self._functions):03}_{_plain(context.function.name)}"
            self._functions[context.graph] = self._folder / "functions" / label

    def pass_ends(self, context: Context, name: str) -> None:
        if context.fired and context.function:
            self._write(self._functions[context.graph], name, graph_def.of_body(context.graph))
        elif context.fired:
            self._write(self._folder, name, context.workspace.module)

    def graph_done(self, workspace: Workspace) -> None:
        self._write(self._folder, "output", workspace.module)

    def _write(self, folder: Path, name: str, module: Module) -> None:
        stem = f"{self._written[folder]:02}_{_plain(name)}"
        self._written[folder] += 1
        run = self._folder / _FOR_TENSORBOARD / folder.relative_to(self._folder) / stem
        for each in folder, run:
            each.mkdir(parents=True, exist_ok=True)
        with (folder / f"{stem}.pb").open("wb") as stream:
            stream.writelines(graph_def.write(module))
        graph = wire.framed(_GRAPH_DEF, graph_def.write(module, without_weights=True))
        events = wire.delimited(_FILE_VERSION, b"brain.Event:2"), b"".join(graph)
        (run / _EVENT_FILE).write_bytes(records.encode(events))


def _plain(name: str) -> str:
    """Makes a name safe as a file name: a model must not choose where a file goes."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:_LONGEST_NAME]
