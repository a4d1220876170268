"""A worker's task, and the file that holds its result, in scratch and in the cache alike."""

from __future__ import annotations

import itertools
import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

from graphwright import onnx
from graphwright.config.options import Options
from graphwright.formats import (
    bundle,
    checkpoints,
    fingerprint,
    loading,
    records,
    saving,
    warmup,
    wire,
)
from graphwright.formats.model import Kind, Model
from graphwright.optimizer import meta
from graphwright.protos.service_pb2 import Chunk, Outcome
from graphwright.service import messages, transfer
from graphwright.service.transfer import CHUNK_BYTES, UNNAMED, ChunkSizes, Upload
from graphwright.support import mapping, pool
from graphwright.support.errors import InputError

_FORMAT = b"graphwright result 2\n"
_FIRST_FORMAT = b"graphwright result 1\n"
"""It has the sizes of the outcome and of one name, those two, and then that file."""
_HEADER = struct.Struct(f"<{len(_FORMAT)}sI")
"""The format, and a checksum of all that follows."""
_SIZES = struct.Struct("<QQ")
"""Of the name and the content of each part. The outcome comes first, and then the files."""


class WorkItem(NamedTuple):
    """A request as a worker gets it: all that its result depends on."""

    upload: Upload
    options: Options
    omit_costs: bool
    graph_only: bool = False
    """The client makes a frozen model's checkpoint."""


def produce(work_item: WorkItem, target: Path) -> None:
    """Optimizes an upload, and writes the result file to `target`."""
    upload, options, omit_costs, graph_only = work_item
    is_packaged = not graph_only
    model = loading.load_scratch(upload.graph)
    if upload.is_folder and model.kind is not Kind.SAVED_MODEL:
        raise InputError(f"{UNNAMED}: it is a {model.kind.value}; give the file, not its folder")
    if options.freeze and upload.is_folder:
        model = replace(model, folder=upload.laid_out())
    try:
        optimized = meta.optimize(model, options, pool.report_step, is_packaged=is_packaged)
        exported = _exported(optimized, options, model) if is_packaged else None
    except InputError as error:  # The sender knows nothing of the scratch folder.
        raise InputError(str(error).replace(f"{model.folder}{os.sep}", "")) from None
    if (requests := upload.warmup_requests) and (fit := warmup.select(requests, optimized.model)):
        requests.write_bytes(records.encode(fit.kept))
        optimized.report.warnings.append(fit.describe(warmup.FILE))
    if omit_costs:
        optimized.report.cost_before = optimized.report.cost_after = None
        optimized.report.request = None
    outcome = Outcome(report=messages.report_to_proto(optimized.report))
    outcome.kept_keys.extend(map(os.fsencode, optimized.model.kept_keys or ()))
    try:
        servable = replace(optimized, model=optimized.for_file, forms=None).servable()
        if model.kind is not Kind.SAVED_MODEL:
            outcome.serving_header = servable.parts[0].header.SerializeToString(deterministic=True)
    except InputError as error:
        outcome.not_servable = str(error)
    _write(target, outcome, {"": exported} if exported else _files(optimized, work_item))


def _exported(optimized: meta.Optimized, options: Options, original: Model) -> wire.Chunks | None:
    """Encodes the result in ONNX, if that is the target."""
    if not options.is_for_onnx:
        return None
    onnx.require()
    from graphwright.onnx.export import export

    return list(export(optimized, options, original, hides_folder=True).chunks())


def _files(optimized: meta.Optimized, work_item: WorkItem) -> dict[str, wire.Chunks]:
    """Encodes the files of the result that are not those of the upload."""
    upload, model = work_item.upload, optimized.model
    name = loading.SAVED_MODEL_FILES[0] if upload.is_folder else ""
    if work_item.graph_only:
        return {name: model.encode(model.kind)}
    if not upload.is_folder:
        return {name: saving.encoded(optimized.for_file, model.kind)}
    (folder := upload.graph.with_name("optimized")).mkdir()
    with (folder / name).open("xb") as stream:
        stream.writelines(saving.encoded(model, model.kind))
    checkpoints.write_frozen(model, folder)
    paths = {name: folder / name, **transfer.checkpoint_in(folder)}
    files = {key: _contents(path) for key, path in paths.items()}
    files[fingerprint.FILE] = [fingerprint.of_graph(folder / name)]
    if work_item.options.freeze:  # Otherwise the variables are no part of a cached result.
        index = bundle.index_file(folder / checkpoints.IN_SAVED_MODEL)
        files[fingerprint.FILE].append(fingerprint.of_checkpoint(index))
    return files


def _contents(path: Path) -> wire.Chunks:
    with path.open("rb") as stream:
        return [mapping.mapped(stream)] if stream.read(1) else []


def _write(path: Path, outcome: Outcome, files: dict[str, wire.Chunks]) -> None:
    head: wire.Chunks = [outcome.SerializeToString()]
    with path.open("xb") as stream:
        stream.write(bytes(_HEADER.size))
        for name, chunks in [("", head), *files.items()]:
            stream.writelines([_SIZES.pack(len(name.encode()), wire.size(chunks)), name.encode()])
            stream.writelines(mapping.in_pieces(chunks))


def write_checksum(path: Path) -> None:
    """Fills in a result file's header, so that `is_intact` can detect a later change."""
    with path.open("r+b") as stream:
        expected = _header_of(stream, _FORMAT)
        stream.seek(0)
        stream.write(expected)


def is_intact(stream: BinaryIO) -> bool:
    """Tells whether a result file has a known format and matches its checksum."""
    header = stream.read(_HEADER.size)
    stated = _FIRST_FORMAT if header.startswith(_FIRST_FORMAT) else _FORMAT
    return header == _header_of(stream, stated) and stream.tell() > _HEADER.size


def _header_of(stream: BinaryIO, stated: bytes) -> bytes:
    stream.seek(_HEADER.size)
    checksum = 0
    while data := stream.read(CHUNK_BYTES):
        checksum = zlib.crc32(data, checksum)
    return _HEADER.pack(stated, checksum)


def _parts(stream: BinaryIO) -> Iterator[tuple[str, int]]:
    """Yields the name and the size of each part, with the stream at its content."""
    end = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    if stream.read(_HEADER.size).startswith(_FIRST_FORMAT):
        size, length = _SIZES.unpack(stream.read(_SIZES.size))
        following = stream.tell() + size
        yield "", size
        stream.seek(following)
        yield stream.read(length).decode(), end - stream.tell()
        return
    while head := stream.read(_SIZES.size):
        length, size = _SIZES.unpack(head)
        name, following = stream.read(length).decode(), stream.tell() + size
        yield name, size
        stream.seek(following)


def read_outcome(stream: BinaryIO) -> Outcome:
    """Returns the outcome."""
    _, size = next(_parts(stream))
    return Outcome.FromString(stream.read(size))


def read_files(stream: BinaryIO, sizes: ChunkSizes) -> Iterator[Chunk]:
    """Yields the chunks of the files."""
    for name, left in itertools.islice(_parts(stream), 1, None):
        yield Chunk(path=name, data=(data := sizes.read(stream, left)))
        while data and (left := left - len(data)):
            yield Chunk(path=name, data=(data := sizes.read(stream, left)))
