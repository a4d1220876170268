"""Writes a model so that it appears whole or not at all, and never over its own input."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from graphwright import limits
from graphwright.errors import InputError, OptimizationError, concerning
from graphwright.formats import checkpoints, text, wire
from graphwright.formats.bundle import Bundle
from graphwright.formats.graph_def import explaining_damage
from graphwright.formats.loading import MESSAGES, SAVED_MODEL_FILES
from graphwright.formats.model import Kind, Model

_TEXT_SUFFIXES = (".pbtxt", ".prototxt", ".txtpb", ".textproto")
_NOT_COPIED = (*SAVED_MODEL_FILES, "fingerprint.pb")
"""The fingerprint is a hash of the old graph. TensorFlow loads a model without one."""
OUTDATED_BY_FREEZING = ("variables", "keras_metadata.pb")


def output_kind(model: Model, path: Path, is_final: bool = True) -> Kind:
    """What a path's name asks for. Raises if writing there would lose or overwrite something.

    Unless the model `is_final`, it may yet lose what only a folder could hold.
    """
    with explaining_path(path):
        kind = _kind_named(path) or model.kind
        check_not_input(model, path)
        if kind is Kind.SAVED_MODEL:
            _check_replaceable(path)
        elif model.kind is Kind.SAVED_MODEL and path.name in SAVED_MODEL_FILES:
            raise InputError(
                f"{path}: to write a SavedModel, name its folder and not the file in it"
            )
        elif is_final:
            _check_fits_one_file(model, path)
    return kind


def _kind_named(path: Path) -> Kind | None:
    suffix = path.suffix.lower()
    if not suffix or path.is_dir():
        return Kind.SAVED_MODEL
    if suffix in (".pb", *_TEXT_SUFFIXES):
        return Kind.META_GRAPH if path.stem.endswith(".meta") else Kind.GRAPH_DEF
    return Kind.META_GRAPH if suffix == ".meta" else None


@contextlib.contextmanager
def explaining_path(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:  # The last is a loop of links.
        raise InputError(f"{path}: {getattr(error, 'strerror', error)}") from None


def _check_fits_one_file(model: Model, path: Path) -> None:
    if len(model.parts) > 1:
        raise InputError(f"{path}: the model has {len(model.parts)} graphs, so it needs a folder")
    if model.kept_keys is not None:
        if model.kept_keys or (model.folder and model.parts[0].header.asset_file_def):
            raise InputError(
                f"{path}: the frozen model needs a checkpoint or assets, and so a folder"
            )
    elif model.folder and any(any(model.folder.glob(f"{d}/*")) for d in ("variables", "assets")):
        raise InputError(
            f"{path}: the model has variables or assets, so it needs a folder, or --freeze"
        )


def check_not_input(model: Model, path: Path) -> None:
    for source in model.folder, model.path:  # The file may be a link out of its folder.
        if source is not None and overlap(path, source):
            raise InputError(f"{path}: writing there would change the input, {source}")
    for file in checkpoints.files_apart(model):
        if overlap(path, file):
            raise InputError(f"{path}: writing there would change the checkpoint, {file}")


def overlap(first: Path, second: Path) -> bool:
    """Whether they are the same, or one lies within the other."""
    with explaining_path(first):
        first, second = first.resolve(), second.resolve()
    return first.is_relative_to(second) or second.is_relative_to(first)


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
    if kind is not Kind.SAVED_MODEL and path.suffix.lower() in _TEXT_SUFFIXES:
        chunks = [_as_text(chunks, kind, f"{path}: {model.origin} cannot be written as text")]
    with staged(path) as draft:
        if kind is not Kind.SAVED_MODEL:
            _write(draft, chunks)
            return
        draft.mkdir()
        if model.folder is not None:
            left = _NOT_COPIED if model.kept_keys is None else (*_NOT_COPIED, *OUTDATED_BY_FREEZING)
            _copy_contents(model.folder, draft, left)
        (draft / "variables").mkdir(exist_ok=True)
        if model.kept_keys and (prefix := checkpoints.prefix_of(model)):
            Bundle(prefix).copy(model.kept_keys, draft / checkpoints.IN_SAVED_MODEL)
        _write(draft / SAVED_MODEL_FILES[0], chunks)


def _as_text(chunks: wire.Chunks, kind: Kind, refusal: str) -> bytes:
    with concerning(refusal), explaining_damage():
        message = MESSAGES[kind].FromString(b"".join(chunks))
    size = len(message.SerializeToString())
    message.DiscardUnknownFields()
    if len(message.SerializeToString()) != size:
        raise InputError(
            f"{refusal}: it has fields that graphwright has no name for, perhaps from a newer "
            "TensorFlow, and they would be lost. Write a binary file instead"
        )
    return text.render(message).encode()


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A scratch path that takes the place of `path` if the block succeeds."""
    try:
        with explaining_path(path):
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


def _copy_contents(
    source: Path, target: Path, left: tuple[str, ...], above: tuple[Path, ...] = ()
) -> None:
    """Links are followed and permissions are not copied, so the result stands on its own."""
    real = source.resolve()
    if any(folder.is_relative_to(real) for folder in (*above, target)):
        raise InputError(f"{source}: it links to a folder that holds the input or the output")
    for entry in source.iterdir():
        if entry.name in left:
            continue
        if entry.is_dir():
            (target / entry.name).mkdir()
            _copy_contents(entry, target / entry.name, (), (*above, real))
        elif entry.is_file():
            shutil.copyfile(entry, target / entry.name)
        else:
            raise InputError(f"{entry}: it is a broken link, or neither a file nor a folder")
