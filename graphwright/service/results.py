"""A worker's task, and the file that holds its result, in scratch and in the cache alike."""

from __future__ import annotations

import json
import shutil
import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from graphwright import api
from graphwright.errors import GraphwrightError, InputError
from graphwright.formats import loading, saving, serving, wire
from graphwright.formats.model import Kind, Model
from graphwright.options import Options
from graphwright.protos.service_pb2 import Chunk, Outcome
from graphwright.service import messages, pool, transfer
from graphwright.service.transfer import CHUNK_BYTES, UNNAMED, Upload

_FORMAT = b"graphwright result 2\n"
_SEAL = struct.Struct(f"<{len(_FORMAT)}sI")
"""The format, and a checksum of all that follows."""
_SIZES = struct.Struct("<QQ")
"""Of the outcome, and of the list of files with their sizes. The files' contents come last."""


def produce(upload: Upload, options: Options, target: Path) -> None:
    model = loading.load(upload.graph.read_bytes())
    if upload.is_folder and model.kind is not Kind.SAVED_MODEL:
        raise InputError(f"{UNNAMED}: it is a {model.kind.value}; give the file, not its folder")
    if upload.is_folder and transfer.remakes_folder(options):
        result, others = _remake_folder(model, upload, options)
    else:
        result, others = api.optimize_model(model, options, pool.report_step), {}
    optimized = result._optimized
    outcome = Outcome(report=messages.report_to_proto(result.report))
    try:
        servable = serving.as_saved_model(optimized.model, optimized.endpoints)
        if model.kind is not Kind.SAVED_MODEL:
            outcome.serving_header = servable.parts[0].header.SerializeToString(deterministic=True)
    except InputError as error:
        outcome.not_servable = str(error)
    name = loading.SAVED_MODEL_FILES[0] if upload.is_folder else ""
    _write(target, outcome, name, saving.encoded(optimized.model, model.kind), others)


def _remake_folder(
    model: Model, upload: Upload, options: Options
) -> tuple[api.Result, dict[str, Path]]:
    """The result, and the files that it has beside its graph."""
    folder = transfer.lay_out(upload)
    model = replace(model, folder=folder, path=folder / loading.SAVED_MODEL_FILES[0])
    try:
        result = api.optimize_model(model, options, pool.report_step)
        result.save(output := folder.with_name("output"))
    except GraphwrightError as error:
        raise type(error)(str(error).replace(str(folder), UNNAMED)) from None
    return result, transfer.other_files(output)


def _write(
    path: Path, outcome: Outcome, name: str, graph: wire.Chunks, others: dict[str, Path]
) -> None:
    sizes = {name: wire.size(graph)} | {key: file.stat().st_size for key, file in others.items()}
    heads = outcome.SerializeToString(), json.dumps(sizes).encode()
    with path.open("xb") as stream:
        stream.writelines([bytes(_SEAL.size), _SIZES.pack(*map(len, heads)), *heads, *graph])
        for file in others.values():
            with file.open("rb") as content:
                shutil.copyfileobj(content, stream)


def seal(path: Path) -> None:
    """From now on, `is_intact` can tell whether the file has changed."""
    with path.open("r+b") as stream:
        expected = _seal_of(stream)
        stream.seek(0)
        stream.write(expected)


def is_intact(stream: BinaryIO) -> bool:
    return stream.read(_SEAL.size) == _seal_of(stream) and stream.tell() > _SEAL.size


def _seal_of(stream: BinaryIO) -> bytes:
    stream.seek(_SEAL.size)
    checksum = 0
    while data := stream.read(CHUNK_BYTES):
        checksum = zlib.crc32(data, checksum)
    return _SEAL.pack(_FORMAT, checksum)


def read(stream: BinaryIO) -> tuple[Outcome, Iterator[Chunk]]:
    stream.seek(_SEAL.size)
    outcome, sizes = map(stream.read, _SIZES.unpack(stream.read(_SIZES.size)))
    chunks = (
        Chunk(path=name, data=stream.read(min(CHUNK_BYTES, size - start)))
        for name, size in json.loads(sizes).items()
        for start in range(0, size or 1, CHUNK_BYTES)
    )
    return Outcome.FromString(outcome), chunks
