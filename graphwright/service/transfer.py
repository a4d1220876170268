"""A model's way into and out of a request's scratch folder, in chunks."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from graphwright import limits
from graphwright.errors import InputError, OptimizationError
from graphwright.formats.loading import SAVED_MODEL_FILES
from graphwright.protos.service_pb2 import Chunk

CHUNK_BYTES = 2**20
MAX_FILES = 10_000
UNNAMED = "the input"
"""What messages call a model that came as bytes."""

_MAX_PATH_LENGTH = 1024
_NOT_RETURNED = (*SAVED_MODEL_FILES, "fingerprint.pb")


class TooLargeError(OptimizationError):
    """The request passes one of the server's limits."""


@dataclass(frozen=True)
class Upload:
    graph: Path
    digest: bytes
    """Of the graph's file, the only one that the result depends on."""
    is_folder: bool
    others: dict[str, Path]
    """Variables and assets, by their names in the upload."""
    size: int


def receive(chunks: Iterable[Chunk], scratch: Path, most_bytes: int) -> Upload:
    """Files are stored under numbers, so no name from a request ever reaches the file system."""
    files: dict[str, Path] = {}
    digests, size = {}, 0
    for name, pieces in itertools.groupby(chunks, lambda chunk: chunk.path):
        _check_name(name, files)
        files[name], digest = scratch / str(len(files)), hashlib.sha256()
        is_graph = name in ("", *SAVED_MODEL_FILES)
        with files[name].open("xb") as stream:
            for data in (piece.data for piece in pieces):
                if (size := size + len(data)) > most_bytes:
                    raise TooLargeError(f"the upload passes the limit of {most_bytes:,} bytes")
                stream.write(data)
                if is_graph:
                    digest.update(data)
                    if stream.tell() > limits.MAX_MESSAGE_BYTES:
                        raise InputError(f"{UNNAMED}: it is past protobuf's limit of 2 GiB")
        digests[name] = digest.digest()
    if not files:
        raise InputError(f"{UNNAMED}: it is empty")
    graph = next((name for name in ("", *SAVED_MODEL_FILES) if name in files), None)
    if graph is None:
        raise InputError(f"{UNNAMED}: the folder has no saved_model.pb.")
    others = {name: path for name, path in files.items() if name not in ("", *_NOT_RETURNED)}
    return Upload(files[graph], digests[graph], bool(graph), others, size)


def _check_name(name: str, earlier: dict[str, Path]) -> None:
    """The names go back to the client, which may well use them as paths."""
    if earlier and (not name or "" in earlier):
        raise InputError("an upload is one file without a path, or a folder of files with paths")
    if name in earlier:
        raise InputError(f"the chunks of {name!r} do not follow each other")
    if len(earlier) >= MAX_FILES:
        raise TooLargeError(f"the upload passes the limit of {MAX_FILES:,} files")
    escapes = {"", ".", ".."} & set(name.split("/")) or {"\\", "\0"} & set(name) or name[1:2] == ":"
    if name and (escapes or len(name) > _MAX_PATH_LENGTH):
        raise InputError(f"{name[:200]!r} is not a plain path within the model's folder")


def send(upload: Upload, result: BinaryIO) -> Iterator[Chunk]:
    yield from _chunks(SAVED_MODEL_FILES[0] if upload.is_folder else "", result)
    for name, path in upload.others.items():
        with path.open("rb") as stream:
            yield from _chunks(name, stream)


def _chunks(name: str, stream: BinaryIO) -> Iterator[Chunk]:
    yield Chunk(path=name, data=stream.read(CHUNK_BYTES))  # An empty file, too, has one.
    while data := stream.read(CHUNK_BYTES):
        yield Chunk(path=name, data=data)
