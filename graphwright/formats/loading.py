"""Loads a model, detecting its format by content, and explains a file that is not one."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphwright.formats import keras_variables, sorted_table, wire
from graphwright.formats.graph_def import explaining_damage
from graphwright.formats.model import Kind, Model
from graphwright.protos.graph_pb2 import GraphDef
from graphwright.protos.saved_model_pb2 import MetaGraphDef, SavedModel
from graphwright.support import limits, staging, text
from graphwright.support.errors import InputError, concerning

MESSAGES: dict[Kind, Any] = {
    Kind.GRAPH_DEF: GraphDef,
    Kind.META_GRAPH: MetaGraphDef,
    Kind.SAVED_MODEL: SavedModel,
}
SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
DATA_FOLDERS = ("variables", "assets")

_NOT_A_MODEL = "it is not a GraphDef, MetaGraphDef or SavedModel"
_CHECKPOINT = "it is part of a checkpoint, which holds no graph; give the .meta file or SavedModel"
_ZIP, _HDF5, _GZIP = b"PK\x03\x04", b"\x89HDF", b"\x1f\x8b"
_OTHER_TEXT_FORMATS = {
    r"\s*model_checkpoint_path": _CHECKPOINT,
    r"\s*[{\[]": f"{_NOT_A_MODEL}, but JSON",
    r"\s*\Z": "it is empty",
}
_TEXT_START = re.compile(rb"(\x1b\[[\d;]*m)?(node|library|versions|meta_\w+|saved_model_\w+) ?[{:]")
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_ONNX_START = re.compile(rb"\x08[\x03-\x1f]")
"""The version of its IR."""
_OP_NAME = re.compile(rb"[A-Za-z_][\w>./<-]*")


def load(source: Any) -> Model:
    """Loads a model from a path, bytes, or a protobuf message of ours or of TensorFlow's.

    A Keras file, a Keras model or a function of TensorFlow's is exported first.
    """
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        return (_may_be_keras(path) and _load_exported(path)) or _load_path(path)
    if isinstance(source, bytes | bytearray | memoryview):
        return _decode(bytes(source), "the input")
    name = getattr(getattr(source, "DESCRIPTOR", None), "name", type(source).__name__)
    if name in (kind.value for kind in Kind) and hasattr(source, "SerializeToString"):
        return _decode(source.SerializeToString(deterministic=True), f"the {name}", Kind(name))
    if model := _load_exported(source):
        return model
    raise InputError(
        "expected a path, bytes, GraphDef, MetaGraphDef or SavedModel, a Keras model or a "
        f"tf.function: got {name}"
    )


def load_scratch(path: Path) -> Model:
    """Loads a file as bytes, by mapping it into memory. The file must never change."""
    with path.open("rb") as stream:
        data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if stream.read(1) else b""
    return _decode(memoryview(data), "the input")


def _may_be_keras(path: Path) -> bool:
    """A pipe is left unread, and whatever is wrong with a path is for `_load_path` to say."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_dir():
            return not any((path / name).exists() for name in SAVED_MODEL_FILES)
        if path.is_file() and path.name not in SAVED_MODEL_FILES:
            with path.open("rb") as stream:
                return stream.read(len(_ZIP)) == _ZIP
    return False


def _load_exported(source: Any) -> Model | None:
    from graphwright.formats import exporting

    path = source if isinstance(source, Path) else None
    origin = str(path or f"the {type(source).__name__}")
    with concerning(origin):
        export = exporting.export(source)
    if export is None:
        return None
    return replace(_load_path(export.folder), origin=origin, path=path, export=export)


def _load_path(path: Path) -> Model:
    try:
        file = _saved_model_file(path) if path.is_dir() else path
        if not file.exists() and Path(f"{file}.index").exists():
            raise InputError(f"{file}: {_CHECKPOINT}")
        if (size := file.stat().st_size) > limits.MAX_MESSAGE_BYTES:
            raise InputError(f"{file}: it has {size:,} bytes, past protobuf's limit of 2 GiB")
        if re.search(r"\.data-\d{5}-of-\d{5}$", file.name):
            raise InputError(f"{file}: {_CHECKPOINT}")
        stamps = _stamps(file.parent) if file.name in SAVED_MODEL_FILES else {}
        with file.open("rb") as stream:
            data = stream.read() if size else stream.read(limits.MAX_TEXT_BYTES)
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{str(path)!r}: {error}") from None
    model = _decode(data, str(file))
    if file != path and model.kind is not Kind.SAVED_MODEL:
        raise InputError(f"{file}: it is a {model.kind.value}; give the file, not its folder")
    if model.kind is Kind.SAVED_MODEL and file.name in SAVED_MODEL_FILES:
        return replace(model, path=file, folder=file.parent, stamps=stamps)
    return replace(model, path=file)


def check_unchanged(model: Model) -> None:
    """Raises if variables or assets that go with the graph have changed since it was read."""
    for file, then in model.stamps.items():
        is_frozen = file.parts[0] == "variables" and model.kept_keys == ()
        path = (model.folder or Path()) / file
        if not is_frozen and stamp(path) != then:
            raise InputError(f"{path}: it has changed since the model was read; optimize it again")


def stamp(path: Path) -> tuple[int, int] | None:
    """Returns a file's size and modification time, or None if it is not a file."""
    status = path.stat() if path.is_file() else None
    return None if status is None else (status.st_size, status.st_mtime_ns)


def _stamps(folder: Path) -> dict[Path, tuple[int, int] | None]:
    files = (file for name in DATA_FOLDERS for file in (folder / name).rglob("*"))
    return {file.relative_to(folder): stamp(file) for file in files}


def _saved_model_file(folder: Path) -> Path:
    for name in SAVED_MODEL_FILES:
        if (folder / name).is_file():
            return folder / name
    hint = ""
    if staging.is_switching(folder):
        hint = " A run is replacing the model, or was killed then; write to the folder again."
    elif inner := sorted(folder.glob("*/saved_model.pb*")):
        hint = f" Did you mean {inner[-1].parent}?"
    elif any(folder.glob("*.index")):
        hint = " It holds a checkpoint, which has no graph; give its .meta file."
    raise InputError(f"{folder}: the folder has no saved_model.pb.{hint}")


def _decode(data: bytes | memoryview, origin: str, kind: Kind | None = None) -> Model:
    if kind is None and (content := text.decode(data)) is not None:
        kind = _kind_of_text(content, origin)
        data = text.parse(content, MESSAGES[kind](), origin).SerializeToString(deterministic=True)
    with concerning(origin), explaining_damage():
        view = memoryview(data)
        model = Model.decode(kind or _kind_of_binary(view), view, origin)
        model = model.with_parts([keras_variables.mended(part) for part in model.parts])
    if not model.parts or not all(wire.size(part.graph) for part in model.parts):
        raise InputError(f"{origin}: it holds no graph")
    return model


def _kind_of_text(content: str, origin: str) -> Kind:
    text.check_not_failed_download(content, origin, "a model")
    for pattern, reason in _OTHER_TEXT_FORMATS.items():
        if re.match(pattern, content):
            raise InputError(f"{origin}: {reason}")
    for name in text.first_fields(content):
        for kind, message in MESSAGES.items():
            if name in message.DESCRIPTOR.fields_by_name:
                return kind
    return Kind.GRAPH_DEF


def _kind_of_binary(data: memoryview) -> Kind:
    if not data:
        raise InputError("it is empty")
    if data[:4] in (_ZIP, _HDF5):
        from graphwright.formats import exporting

        raise InputError(exporting.refusal_of(data))
    if data[:2] == _GZIP:
        raise InputError("it is compressed with gzip; unpack it first")
    if data[-8:] == sorted_table.MAGIC:
        raise InputError(_CHECKPOINT)
    if bytes(data[4:8]) == b"TFL3":
        raise InputError("it is a TensorFlow Lite model; give the model it was converted from")
    if _ONNX_START.match(data) and _OP_NAME.fullmatch(_first(_first(_first(data, 7), 1), 4)):
        raise InputError(
            "it is an ONNX model; give the TensorFlow model. "
            "Only verify and bench take an ONNX file, as their second"
        )
    if _TEXT_START.match(data) and (stray := _CONTROL_BYTE.search(data)):
        line = bytes(data[: stray.start()]).count(b"\n") + 1
        raise InputError(f"line {line}: the text holds the control character {stray[0]!r}")
    # Each container nests the next in its field 2, and a GraphDef has nodes in its field 1.
    for kind in Kind:
        op = _first(_first(data, 1), 2)
        if _OP_NAME.fullmatch(op):
            return kind
        data = _first(data, 2)
    raise InputError(f"{_NOT_A_MODEL}, or it is truncated before its first node")


def _first(data: memoryview, number: int) -> memoryview:
    """Finds the first payload of a field, or as much of it as is there; empty if there is none."""
    at = 0
    try:
        while at < len(data):
            tag, at = wire.read_varint(data, at)
            if tag < 8 or tag & 7 not in (wire.VARINT, wire.DELIMITED):
                break
            value, at = wire.read_varint(data, at)
            if tag & 7 == wire.DELIMITED:
                if tag >> 3 == number:
                    return data[at : at + value]
                at += value
    except wire.WireError:
        pass
    return data[:0]
