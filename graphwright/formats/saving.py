"""Writes a model in the format that its name asks for, and checks an output before the work."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from graphwright.formats import checkpoints, folders, loading, warmup, wire
from graphwright.formats.graph_def import explaining_damage
from graphwright.formats.loading import MESSAGES, SAVED_MODEL_FILES
from graphwright.formats.model import Kind, Model
from graphwright.support import limits, output, paths, schema, text
from graphwright.support.errors import InputError, OptimizationError, concerning
from graphwright.support.paths import Claims, Name

_KERAS_SUFFIXES = (".keras", ".h5")
_TEXT_SUFFIXES = (".pbtxt", ".prototxt", ".txtpb", ".textproto")


def sources(model: Model, others: Mapping[str, Path]) -> list[tuple[str, Path]]:
    """Lists all that a run reads, by role: the model, its checkpoint and `others`."""
    own = [("the input", path) for path in (model.folder, model.path) if path is not None]
    own += [("the checkpoint", file) for file in checkpoints.files_apart(model)]
    return [*own, *others.items()]


def claims_of(model: Model, others: Mapping[str, Path]) -> Claims:
    """Claims all that a run reads, so that no output may overlap it."""
    return Claims(sources(model, others))


def is_onnx(name: Name) -> bool:
    """Whether a name is that of an ONNX file."""
    with paths.explaining(name):
        return Path(name).suffix.lower() == ".onnx" and _kind_named(name) is None


def claim_model(claims: Claims, model: Model, name: Name, is_final: bool = True) -> Kind:
    """Checks that writing a model there loses nothing, and returns the kind that the name means.

    Unless the model `is_final`, it may yet lose what only a folder could hold.
    """
    claims.require_apart(name, "the output")
    with paths.explaining(name):
        kind = _kind_named(name) or model.kind
    if model.export and Path(name).suffix.lower() in _KERAS_SUFFIXES:
        raise InputError(f"{name}: the result is no Keras file; name a folder or a .pb file")
    is_file = kind is not Kind.SAVED_MODEL
    if is_file and model.kind is Kind.SAVED_MODEL and Path(name).name in SAVED_MODEL_FILES:
        raise InputError(f"{name}: to write a SavedModel, name its folder and not the file in it")
    if is_file and is_final:
        _check_fits_one_file(model, name)
    check_replaceable(name, kind)
    output.check_writable(name)
    output.recover(name)  # Now, as the work may fail.
    return kind


def claim_output(claims: Claims, model: Model, name: Name, is_final: bool) -> Kind | None:
    """The same for a name that may also be that of an ONNX file, which has no kind."""
    if is_onnx(name):
        claim_file(claims, name, "the output")
        return None
    return claim_model(claims, model, name, is_final)


def claim_file(claims: Claims, name: Name, role: str) -> None:
    """Raises if writing a file that is not a model would fail, or overwrite something."""
    claims.require_apart(name, role)
    check_replaceable(name, Kind.GRAPH_DEF)
    output.check_writable(name)


def check_replaceable(name: Name, kind: Kind | None = None) -> None:
    """Raises if what is there must stay. Without a `kind`, the name gives it."""
    with paths.explaining(name):
        if (kind or _kind_named(name)) is Kind.SAVED_MODEL:
            folders.check_replaceable(name)
        else:
            output.check(name, is_folder=False)
            folders.check_not_in_model(name)


def _kind_named(name: Name) -> Kind | None:
    path = Path(name)
    suffix = path.suffix.lower()
    if not suffix or paths.names_folder(name) or path.is_dir():
        return Kind.SAVED_MODEL
    if suffix in (".pb", *_TEXT_SUFFIXES):
        return Kind.META_GRAPH if path.stem.endswith(".meta") else Kind.GRAPH_DEF
    return Kind.META_GRAPH if suffix == ".meta" else None


def _check_fits_one_file(model: Model, name: Name) -> None:
    if len(model.parts) > 1:
        raise InputError(f"{name}: the model has {len(model.parts)} graphs, so it needs a folder")
    if model.kept_keys is not None:
        graph, has_assets = model.parts[0].graph, model.parts[0].header.asset_file_def
        is_large = wire.size(graph) > limits.MAX_MESSAGE_BYTES
        if model.kept_keys or is_large or (model.folder and has_assets):
            raise InputError(
                f"{name}: the frozen model needs a checkpoint or assets, and so a folder"
            )
    elif model.stamps:
        raise InputError(
            f"{name}: the model has variables or assets, so it needs a folder, or --freeze"
        )


def anchored(model: Model) -> Model:
    """Resolves the model's paths, so that a later change of directory or link does not matter."""
    folder, path, files = model.folder, model.path, checkpoints.files_apart(model)
    files = [file.parent.resolve() / file.name for file in files]
    still_needed = {file: loading.stamp(file) for file in files if model.kept_keys}
    return replace(
        model,
        folder=folder and folder.resolve(),
        path=path and path.parent.resolve() / path.name,
        checkpoint=files[0].with_suffix("") if files else None,
        stamps={**model.stamps, **still_needed},
    )


def warnings(model: Model) -> list[str]:
    """Lists what is wrong with the other files of a SavedModel's folder, given this graph."""
    found = []
    if missing := checkpoints.missing_file(model):
        found.append(
            f"the model has variables, but {missing} is missing, so the result has no values for "
            "them either"
        )
    if model.folder and (selection := warmup.select(model.folder / warmup.FILE, model)):
        found.append(selection.describe(model.folder / warmup.FILE))
    return found


def encoded(model: Model, kind: Kind) -> wire.Chunks:
    """Encodes a model, and refuses one past protobuf's size limit."""
    for file in model.mapped:
        file.check()
    chunks = model.encode(kind)
    if (size := wire.size(chunks)) > limits.MAX_MESSAGE_BYTES:
        raise OptimizationError(f"the result has {size:,} bytes, past protobuf's limit of 2 GiB")
    return chunks


def save(model: Model, name: Name, kind: Kind, warn: Callable[[str], None]) -> None:
    """Writes to an output that `claim_model` has accepted."""
    chunks = encoded(model, kind)
    if kind is Kind.SAVED_MODEL:
        folders.write(model, chunks, name, warn)
        return
    if Path(name).suffix.lower() in _TEXT_SUFFIXES:
        chunks = [_as_text(chunks, kind, f"{name}: {model.origin} cannot be written as text")]
    with output.file(name) as staged, staged.open("wb") as stream:
        stream.writelines(chunks)


def _as_text(chunks: wire.Chunks, kind: Kind, refusal: str) -> bytes:
    with concerning(refusal), explaining_damage():
        message = MESSAGES[kind].FromString(b"".join(chunks))
    if schema.discard_unknown_fields(message):
        raise InputError(
            f"{refusal}: it has fields that graphwright has no name for, perhaps from a newer "
            "TensorFlow, and they would be lost. Write a binary file instead"
        )
    return text.render(message).encode()
