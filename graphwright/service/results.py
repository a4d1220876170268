"""A worker's task, and the file that holds its result, in scratch and in the cache alike."""

from __future__ import annotations

import os
import struct
import zlib
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

from graphwright.config.options import Options
from graphwright.formats import loading, records, saving, warmup, wire
from graphwright.formats.model import Kind
from graphwright.optimizer import meta
from graphwright.protos.service_pb2 import Outcome
from graphwright.service import messages
from graphwright.service.transfer import CHUNK_BYTES, UNNAMED, Upload
from graphwright.support import pool
from graphwright.support.errors import InputError

_FORMAT = b"graphwright result 1\n"
_HEADER = struct.Struct(f"<{len(_FORMAT)}sI")
"""The format, and a checksum of all that follows."""
_SIZES = struct.Struct("<QQ")
"""Of the outcome, and of the graph's file name. The graph comes last."""


class WorkItem(NamedTuple):
    """A request as a worker gets it: all that its result depends on."""

    upload: Upload
    options: Options
    omit_costs: bool


def produce(work_item: WorkItem, target: Path) -> None:
    """Optimizes an upload, and writes the result file to `target`."""
    upload, options, omit_costs = work_item
    model = loading.load_scratch(upload.graph)
    if upload.is_folder and model.kind is not Kind.SAVED_MODEL:
        raise InputError(f"{UNNAMED}: it is a {model.kind.value}; give the file, not its folder")
    if options.freeze and upload.is_folder:
        model = replace(model, folder=upload.laid_out())
    try:
        optimized = meta.optimize(model, options, pool.report_step)
    except InputError as error:  # The sender knows nothing of the scratch folder.
        raise InputError(str(error).replace(f"{model.folder}{os.sep}", "")) from None
    if (requests := upload.warmup_requests) and (fit := warmup.select(requests, optimized.model)):
        requests.write_bytes(records.encode(fit.kept))
        optimized.report.warnings.append(fit.describe(warmup.FILE))
    if omit_costs:
        optimized.report.cost_before = optimized.report.cost_after = None
    outcome = Outcome(report=messages.report_to_proto(optimized.report))
    outcome.kept_keys.extend(map(os.fsencode, optimized.model.kept_keys or ()))
    try:
        servable = optimized.servable()
        if model.kind is not Kind.SAVED_MODEL:
            outcome.serving_header = servable.parts[0].header.SerializeToString(deterministic=True)
    except InputError as error:
        outcome.not_servable = str(error)
    name = loading.SAVED_MODEL_FILES[0] if upload.is_folder else ""
    _write(target, outcome, name, saving.encoded(optimized.model, model.kind))


def _write(path: Path, outcome: Outcome, name: str, graph: wire.Chunks) -> None:
    heads = outcome.SerializeToString(), name.encode()
    with path.open("xb") as stream:
        stream.writelines([bytes(_HEADER.size), _SIZES.pack(*map(len, heads)), *heads, *graph])


def write_checksum(path: Path) -> None:
    """Fills in a result file's header, so that `is_intact` can detect a later change."""
    with path.open("r+b") as stream:
        expected = _header_of(stream)
        stream.seek(0)
        stream.write(expected)


def is_intact(stream: BinaryIO) -> bool:
    """Tells whether a result file has this format and matches its checksum."""
    return stream.read(_HEADER.size) == _header_of(stream) and stream.tell() > _HEADER.size


def _header_of(stream: BinaryIO) -> bytes:
    stream.seek(_HEADER.size)
    checksum = 0
    while data := stream.read(CHUNK_BYTES):
        checksum = zlib.crc32(data, checksum)
    return _HEADER.pack(_FORMAT, checksum)


def read_outcome(stream: BinaryIO) -> tuple[Outcome, str]:
    """Returns the outcome and the graph's file name, and leaves the stream at the graph."""
    stream.seek(_HEADER.size)
    outcome, name = map(stream.read, _SIZES.unpack(stream.read(_SIZES.size)))
    return Outcome.FromString(outcome), name.decode()
