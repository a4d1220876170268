"""Writes the graph after each pass that changed it."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from graphwright.errors import InputError
from graphwright.formats import events, graph_def, saving
from graphwright.ir import Graph, Module
from graphwright.rewrite.context import Context, Workspace
from graphwright.rewrite.observing import Observer

_FIRST = "00_input"
_FOR_TENSORBOARD = "tensorboard"
_LONGEST_NAME = 100


@contextlib.contextmanager
def dumping(folder: Path) -> Iterator[Observer]:
    """An earlier dump is replaced. If the run fails, what was dumped until then stays."""
    with saving.explaining_path(folder):
        is_dump = (folder / f"{_FIRST}.pb").is_file() and (folder / _FOR_TENSORBOARD).is_dir()
        if folder.exists() and not is_dump and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder}: it is neither an empty folder nor an earlier dump")
    failure = None
    with saving.staged(folder) as draft:
        try:
            yield _Dumper(draft)
        except Exception as error:
            if not draft.exists() or isinstance(error, OSError):
                raise
            failure = error
    if failure is not None:
        raise failure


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
        (run / events.FILE_NAME).write_bytes(
            events.of_graph(graph_def.write(module, without_weights=True))
        )


def _plain(name: str) -> str:
    """A model's names must not choose where a file goes."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:_LONGEST_NAME]
