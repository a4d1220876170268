"""A model's files on their way between a client and a scratch folder, in chunks."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from graphwright import limits
from graphwright.errors import InputError, OptimizationError
from graphwright.formats.loading import SAVED_MODEL_FILES
from graphwright.options import Options
from graphwright.protos.service_pb2 import Chunk

CHUNK_BYTES = 2**20
MAX_FILES = 10_000
UNNAMED = "the input"
"""What messages call a model that came as bytes."""
NO_CHECKPOINTS = "a checkpoint cannot be sent to a server. Run this without --server."

_MAX_PATH_LENGTH = 1024
_GRAPH_NAMES = ("", *SAVED_MODEL_FILES)
_LEFT_BEHIND = (*_GRAPH_NAMES, "fingerprint.pb")


class TooLargeError(OptimizationError):
    """The request passes one of the server's limits."""


@dataclass(frozen=True)
class Upload:
    graph: Path
    is_folder: bool
    others: dict[str, Path]
    """Variables and assets, by their names in the upload."""
    size: int

    def inputs(self, options: Options) -> dict[str, Path]:
        """The files that the result depends on."""
        name = SAVED_MODEL_FILES[0] if self.is_folder else ""
        return {name: self.graph} | (self.others if remakes_folder(options) else {})


def remakes_folder(options: Options) -> bool:
    """Whether the work reads a SavedModel's other files, and gives the result files of its own."""
    return options.freeze


def receive(chunks: Iterable[Chunk], scratch: Path, most_bytes: float) -> Upload:
    """Files are stored under numbers, so the sender's names do not touch the file system."""
    files: dict[str, Path] = {}
    size = 0
    for name, pieces in itertools.groupby(chunks, lambda chunk: chunk.path):
        _check_name(name, files)
        files[name] = scratch / str(len(files))
        with files[name].open("xb") as stream:
            for data in (piece.data for piece in pieces):
                if (size := size + len(data)) > most_bytes:
                    raise TooLargeError(f"the upload passes the limit of {most_bytes:,} bytes")
                stream.write(data)
                if name in _GRAPH_NAMES and stream.tell() > limits.MAX_MESSAGE_BYTES:
                    raise InputError(f"{UNNAMED}: it is past protobuf's limit of 2 GiB")
    if not files:
        raise InputError(f"{UNNAMED}: it is empty")
    graph = next((name for name in _GRAPH_NAMES if name in files), None)
    if graph is None:
        raise InputError(f"{UNNAMED}: the folder has no saved_model.pb.")
    others = {name: path for name, path in files.items() if name not in _LEFT_BEHIND}
    return Upload(files[graph], bool(graph), others, size)


def _check_name(name: str, earlier: dict[str, Path]) -> None:
    if earlier and (not name or "" in earlier):
        raise InputError("an upload is one file without a path, or a folder of files with paths")
    if name in earlier:
        raise InputError(f"the chunks of {name!r} do not follow each other")
    if len(earlier) >= MAX_FILES:
        raise TooLargeError(f"the upload passes the limit of {MAX_FILES:,} files")
    escapes = {"", ".", ".."} & set(name.split("/")) or {"\\", "\0"} & set(name) or name[1:2] == ":"
    if name and (escapes or len(name) > _MAX_PATH_LENGTH):
        raise InputError(f"{name[:200]!r} is not a plain path within the model's folder")


def lay_out(upload: Upload) -> Path:
    """Moves the files to a folder beside them, under the names that `receive` has checked."""
    folder = upload.graph.with_name("model")
    for name, path in {SAVED_MODEL_FILES[0]: upload.graph, **upload.others}.items():
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.rename(folder / name)
        except OSError as error:
            raise InputError(f"{name[:200]!r} cannot be a file's name: {error.strerror}") from None
    return folder


def other_files(folder: Path) -> dict[str, Path]:
    """A SavedModel's variables and assets, by the names that they travel under."""
    found = {path.relative_to(folder).as_posix(): path for path in _walk(folder, ())}
    return {name: path for name, path in found.items() if name not in _LEFT_BEHIND}


def _walk(path: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if path.is_file():
        yield path
        return
    if not path.is_dir():
        raise InputError(f"{path}: it is a broken link, or neither a file nor a folder")
    real = path.resolve()
    if any(folder.is_relative_to(real) for folder in above):
        raise InputError(f"{path}: it links to a folder that holds it")
    for entry in sorted(path.iterdir()):
        yield from _walk(entry, (*above, real))


def send(files: Mapping[str, Path]) -> Iterator[Chunk]:
    for name, path in files.items():
        with path.open("rb") as stream:
            yield Chunk(path=name, data=stream.read(CHUNK_BYTES))  # An empty file, too, has one.
            while data := stream.read(CHUNK_BYTES):
                yield Chunk(path=name, data=data)
