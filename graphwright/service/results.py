"""A worker's task, and the file that holds its result, in scratch and in the cache alike."""

from __future__ import annotations

import struct
import zlib
from pathlib import Path
from typing import BinaryIO

from graphwright.errors import InputError
from graphwright.formats import loading, saving, serving, wire
from graphwright.formats.model import Kind
from graphwright.optimizer import meta
from graphwright.protos import options_pb2
from graphwright.protos.service_pb2 import Outcome
from graphwright.service import messages, pool
from graphwright.service.transfer import CHUNK_BYTES, UNNAMED
from graphwright.settings.messages import options_from_proto

_FORMAT = b"graphwright result 1\n"
_HEADER = struct.Struct(f"<{len(_FORMAT)}sIQ")
"""The format, a checksum of all that follows, and the size of the outcome. The model comes last."""


def produce(source: Path, is_folder: bool, encoded_options: bytes, target: Path) -> None:
    model = loading.load(source.read_bytes())
    if is_folder and model.kind is not Kind.SAVED_MODEL:
        raise InputError(f"{UNNAMED}: it is a {model.kind.value}; give the file, not its folder")
    options = options_from_proto(options_pb2.Options.FromString(encoded_options))
    optimized = meta.optimize(model, options, pool.report_step)
    outcome = Outcome(report=messages.report_to_proto(optimized.report))
    try:
        servable = serving.as_saved_model(optimized.model, optimized.endpoints)
        if model.kind is not Kind.SAVED_MODEL:
            outcome.serving_header = servable.parts[0].header.SerializeToString(deterministic=True)
    except InputError as error:
        outcome.not_servable = str(error)
    _write(target, outcome.SerializeToString(), saving.encoded(optimized.model, model.kind))


def _write(path: Path, outcome: bytes, model: wire.Chunks) -> None:
    checksum = zlib.crc32(outcome)
    for piece in model:
        checksum = zlib.crc32(piece, checksum)
    with path.open("xb") as stream:
        stream.writelines([_HEADER.pack(_FORMAT, checksum, len(outcome)), outcome, *model])


def is_intact(stream: BinaryIO) -> bool:
    header, checksum = stream.read(_HEADER.size), 0
    while data := stream.read(CHUNK_BYTES):
        checksum = zlib.crc32(data, checksum)
    if len(header) < _HEADER.size:
        return False
    name, expected, outcome_size = _HEADER.unpack(header)
    return bool((name, expected) == (_FORMAT, checksum) and outcome_size < stream.tell())


def read_outcome(stream: BinaryIO) -> Outcome:
    """Leaves the stream at the start of the model."""
    stream.seek(0)
    *_, size = _HEADER.unpack(stream.read(_HEADER.size))
    return Outcome.FromString(stream.read(size))
