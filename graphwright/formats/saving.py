"""Writes a model so that it appears whole or not at all, and never over its own input."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from graphwright import limits
from graphwright.errors import InputError, OptimizationError
from graphwright.formats import text, wire
from graphwright.formats.loading import MESSAGES, SAVED_MODEL_FILES
from graphwright.formats.model import Kind, Model

_TEXT_SUFFIXES = (".pbtxt", ".prototxt", ".txtpb", ".textproto")
_NOT_COPIED = (*SAVED_MODEL_FILES, "fingerprint.pb")
"""The fingerprint is a hash of the old graph. TensorFlow loads a model without one."""


def output_kind(model: Model, path: Path) -> Kind:
    """What a path's name asks for. Raises if writing there would lose or overwrite something."""
    if path.suffix in (".pb", *_TEXT_SUFFIXES) and not path.is_dir():
        kind = Kind.META_GRAPH if path.stem.endswith(".meta") else Kind.GRAPH_DEF
    elif path.suffix == ".meta" and not path.is_dir():
        kind = Kind.META_GRAPH
    else:
        kind = model.kind if path.suffix and not path.is_dir() else Kind.SAVED_MODEL
    check_not_input(model, path)
    if kind is Kind.SAVED_MODEL:
        _check_replaceable(path)
    elif len(model.parts) > 1:
        raise InputError(f"{path}: the model has {len(model.parts)} graphs, so it needs a folder")
    elif model.folder and any(any(model.folder.glob(f"{d}/*")) for d in ("variables", "assets")):
        raise InputError(f"{path}: the model has variables or assets, so it needs a folder")
    return kind


def check_not_input(model: Model, path: Path) -> None:
    source = model.folder or model.path
    if source is not None:
        mine, theirs = path.resolve(), source.resolve()
        if mine.is_relative_to(theirs) or theirs.is_relative_to(mine):
            raise InputError(f"{path}: writing there would change the input, {source}")


def _check_replaceable(path: Path) -> None:
    if path.is_file():
        raise InputError(f"{path}: it is a file, but a SavedModel needs a folder")
    is_model = any((path / name).is_file() for name in SAVED_MODEL_FILES)
    if path.is_dir() and not is_model and any(path.iterdir()):
        raise InputError(f"{path}: the folder is not empty and is not a SavedModel to replace")


def encoded(model: Model, kind: Kind) -> wire.Chunks:
    chunks = model.encode(kind)
    if (size := wire.size(chunks)) > limits.MAX_MESSAGE_BYTES:
        raise OptimizationError(f"the result has {size:,} bytes, past protobuf's limit of 2 GiB")
    return chunks


def save(model: Model, path: Path, kind: Kind) -> None:
    chunks = encoded(model, kind)
    if kind is not Kind.SAVED_MODEL and path.suffix in _TEXT_SUFFIXES:
        chunks = [text.render(MESSAGES[kind].FromString(b"".join(chunks))).encode()]
    with staged(path) as draft:
        if kind is not Kind.SAVED_MODEL:
            _write(draft, chunks)
            return
        draft.mkdir()
        if model.folder is not None:
            _copy_contents(model.folder, draft, _NOT_COPIED)
        (draft / "variables").mkdir(exist_ok=True)
        _write(draft / SAVED_MODEL_FILES[0], chunks)


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A scratch path that takes the place of `path` if the block succeeds."""
    try:
        target = path.resolve()
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise InputError(f"{path}: it is neither a file nor a folder")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".graphwright-", dir=target.parent) as scratch:
            draft, old = Path(scratch, "new"), Path(scratch, "old")
            yield draft
            try:
                if draft.is_dir() and target.is_dir():
                    target.rename(old)
                draft.replace(target)
            finally:
                if old.exists() and not target.exists():
                    old.rename(target)
    except OSError as error:
        raise OptimizationError(f"cannot write {path}: {error}") from None


def _write(path: Path, chunks: wire.Chunks) -> None:
    with path.open("wb") as stream:
        stream.writelines(chunks)


def _copy_contents(source: Path, target: Path, skip: tuple[str, ...] = ()) -> None:
    """Links are followed and permissions are not copied, so the result stands on its own."""
    for entry in source.iterdir():
        if entry.name in skip:
            continue
        if entry.is_dir():
            (target / entry.name).mkdir()
            _copy_contents(entry, target / entry.name)
        else:
            shutil.copyfile(entry, target / entry.name)
