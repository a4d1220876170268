"""A SavedModel's folder: which files make up the model, and how a new model joins the others."""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from graphwright.formats import (
    bundle,
    checkpoints,
    fingerprint,
    loading,
    records,
    startup,
    warmup,
    wire,
)
from graphwright.formats.loading import DATA_FOLDERS, SAVED_MODEL_FILES
from graphwright.formats.model import Kind, Model
from graphwright.support import output, paths, staging
from graphwright.support.errors import InputError
from graphwright.support.paths import Name

OUTDATED_BY_FREEZING = ("variables", "keras_metadata.pb")

_GRAPH_FILES = (*SAVED_MODEL_FILES, "saved_model.cpb")
_NOT_COPIED = (*_GRAPH_FILES, fingerprint.FILE)
_KEYS = (*map(Path, reversed(_GRAPH_FILES)), bundle.index_file(checkpoints.IN_SAVED_MODEL))
"""The graph that loaders prefer leaves last, so that no other is ever loaded in its stead."""
_FIXED_FILES = frozenset(
    map(Path, (*_NOT_COPIED, "keras_metadata.pb", "debug/saved_model_debug_info.pb"))
)
_CHECKPOINT_FILE = re.compile(r"variables(\.index|(\.data)?-\d{5,}-of-\d{5,})?")
_SHARED_FOLDERS = ("debug", warmup.FILE.parts[0])
"""These may hold both the model's files and others."""

ENTRIES = frozenset((*(file.parts[0] for file in _FIXED_FILES), *DATA_FOLDERS, *_SHARED_FOLDERS))
"""The names at the top of a folder under which a model's files lie."""


def check_replaceable(name: Name) -> None:
    """Raises `InputError` unless a SavedModel may be written to this folder."""
    path = Path(name)
    if path.is_file():
        raise InputError(f"{name}: it is a file, but a SavedModel needs a folder")
    output.check(name, is_folder=True)
    # Another run may move the folder from one of these states to the next between two looks.
    states = (staging.is_switching, _has_graph, output.is_vacant) * 3
    if not any(is_in(path) for is_in in states):
        raise InputError(f"{name}: the folder is not empty and is not a SavedModel to replace")


def check_not_in_model(name: Name) -> None:
    """Raises `InputError` if writing this one file would damage a SavedModel."""
    with paths.explaining(name):
        path = Path(name)
        for file in path.parent.resolve() / path.name, path.resolve():
            for folder in file.parents:
                relative = file.relative_to(folder)
                if relative.parts[0] in ENTRIES and _is_part_of(folder, relative):
                    raise InputError(f"{name}: writing there would damage the SavedModel {folder}")


def _has_graph(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _GRAPH_FILES)


def _is_part_of(folder: Path, file: Path) -> bool:
    if not (staging.is_switching(folder) or _has_graph(folder)):
        return False
    for name in SAVED_MODEL_FILES:
        with contextlib.suppress(InputError):
            if loading.load(folder / name).kind is not Kind.SAVED_MODEL:
                return False  # A plain graph, for all its name.
    return file in _model_files(folder)


def _model_files(folder: Path) -> set[Path]:
    """Lists the files that TensorFlow writes and loads, relative to the folder, there or not."""
    found = set(_FIXED_FILES)
    for file in folder.glob("variables/*"):
        if _CHECKPOINT_FILE.fullmatch(file.name) and not file.is_dir():
            found.add(file.relative_to(folder))
    if any(folder.glob("assets/*")):
        with contextlib.suppress(InputError):  # If the graph is damaged, its assets stay.
            for part in loading.load(folder).parts:
                named = (startup.asset_path(folder, each) for each in startup.assets(part.header))
                found.update(file.relative_to(folder) for file in named if file.is_file())
    return found


def write(model: Model, graph: wire.Chunks, name: Name, warn: Callable[[str], None]) -> None:
    """Writes a SavedModel with this encoded graph, and the other files of the model's folder."""
    warnings: list[str] = []

    def reconcile(existing: Path, staged: Path) -> set[Path]:
        old = _model_files(existing)
        for file in _spare_others(existing, staged):
            warnings.append(f"{Path(name) / file} stays, although the input has another")
        if _warmup_is_a_copy(model, existing):
            old.add(warmup.FILE)
        elif not (staged / warmup.FILE).exists() and (cut := _fit_warmup(model, existing, staged)):
            warnings.append(cut.describe(Path(name) / warmup.FILE))
        return old

    with output.folder(name, _KEYS, reconcile, warnings.append) as staged:
        if model.folder is not None:
            left = _NOT_COPIED if model.kept_keys is None else (*_NOT_COPIED, *OUTDATED_BY_FREEZING)
            _copy_contents(model.folder, staged, left)
            _fit_warmup(model, staged, staged)
        (staged / "variables").mkdir(exist_ok=True)
        checkpoints.write_frozen(model, staged)
        loading.check_unchanged(model)
        with (staged / SAVED_MODEL_FILES[0]).open("wb") as stream:
            stream.writelines(graph)
        of_variables = fingerprint.of_checkpoint(
            bundle.index_file(staged / checkpoints.IN_SAVED_MODEL)
        )
        (staged / fingerprint.FILE).write_bytes(
            fingerprint.of_graph(staged / SAVED_MODEL_FILES[0]) + of_variables
        )
    for warning in warnings:
        warn(warning)


def _fit_warmup(model: Model, source: Path, staged: Path) -> warmup.UsableRequests | None:
    """Stages only the warm-up requests that the model can answer, if those are not all."""
    if selection := warmup.select(source / warmup.FILE, model):
        (staged / warmup.FILE).parent.mkdir(exist_ok=True)
        (staged / warmup.FILE).write_bytes(records.encode(selection.kept))
    return selection


def _warmup_is_a_copy(model: Model, existing: Path) -> bool:
    """Whether the input has each of the folder's warm-up requests, so that none can be lost."""
    if model.folder is None or (existing / warmup.FILE.parent).is_symlink():
        return False
    old, new = (warmup.read(folder / warmup.FILE) for folder in (existing, model.folder))
    return old is not None and new is not None and set(old) <= set(new)


def _spare_others(existing: Path, staged: Path, within: Path = Path()) -> Iterator[Path]:
    """Drops what the input only brought along, if its name is taken. Yields those that differ."""
    for entry in sorted((staged / within).iterdir()):
        relative = within / entry.name
        place = existing / relative
        is_needed = relative in (*_FIXED_FILES, warmup.FILE) or str(relative) in DATA_FOLDERS
        if is_needed or not (place.exists() or place.is_symlink()):
            continue
        if str(relative) in _SHARED_FOLDERS and entry.is_dir():
            if not place.is_symlink():  # A link is not written through: the whole folder arrives.
                yield from _spare_others(existing, staged, relative)
            continue
        if not _is_in(entry, place):
            yield relative
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _is_in(new: Path, place: Path) -> bool:
    if new.is_dir():
        return all(output.have_same_bytes(new / f, place / f) for f in output.files_in(new))
    return output.have_same_bytes(new, place)


def _copy_contents(
    source: Path, target: Path, left: tuple[str, ...], above: tuple[Path, ...] = ()
) -> None:
    """Copies a folder, following links and leaving permissions, so the copy stands on its own."""
    with paths.explaining(source):
        real, entries = source.resolve(), list(source.iterdir())
    if any(folder.is_relative_to(real) for folder in (*above, target)):
        raise InputError(f"{source}: it links to a folder that holds the input or the output")
    for entry in entries:
        if entry.name in left or staging.is_staging(entry.name):
            continue
        if entry.is_dir():
            (target / entry.name).mkdir()
            _copy_contents(entry, target / entry.name, (), (*above, real))
        elif entry.is_file():
            with paths.explaining(entry):  # Or the output would get the blame.
                entry.open("rb").close()
            shutil.copyfile(entry, target / entry.name)
        else:
            raise InputError(f"{entry}: it is a broken link, or neither a file nor a folder")
