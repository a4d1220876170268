"""Arrays in .npz files, keyed by the names of tensors."""

from __future__ import annotations

import contextlib
import io
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from graphwright.ir import Array
from graphwright.support import output
from graphwright.support.errors import InputError


def read(path: Path) -> dict[str, Array]:
    """Reads an .npz file. Pickled objects are refused, as they could run code."""
    with _reading(path), np.load(path, allow_pickle=False) as archive:
        return {name: np.asarray(archive[name]) for name in archive.files}


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with path.open("rb") as stream:
            if not zipfile.is_zipfile(stream):
                raise InputError(f"{path}: it is not an .npz file; write one with numpy.savez")
        yield
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def files_in(source: Path) -> list[Path]:
    """Lists the file itself, or a folder's .npz files."""
    if not source.is_dir():
        return [source]
    found = (path for path in source.iterdir() if not path.name.startswith("."))
    if files := sorted(path for path in found if path.suffix.lower() == ".npz"):
        return files
    raise InputError(f"{source}: the folder has no .npz file")


class Stream:
    """An array of an .npz file, which is read a few rows at a time."""

    def __init__(self, member: IO[bytes]) -> None:
        is_old = np.lib.format.read_magic(member) == (1, 0)
        read_header = (
            np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
        )
        self.shape, is_by_column, self.dtype = read_header(member)
        if self.dtype.hasobject:
            raise ValueError("it holds pickled objects, which could run code")
        self._member = member
        if is_by_column:  # Its rows lie scattered.
            whole = np.frombuffer(member.read(), self.dtype).reshape(self.shape, order="F")
            self._member = io.BytesIO(whole.tobytes())

    def take(self, count: int) -> Array:
        """Reads the next rows. A scalar is one row."""
        shape = (count, *self.shape[1:])
        data = self._member.read(math.prod(shape) * self.dtype.itemsize)
        return np.frombuffer(data, self.dtype).reshape(shape)


@contextlib.contextmanager
def streams(path: Path) -> Iterator[Mapping[str, Callable[[], Stream]]]:
    """Opens an .npz file, and yields a function for each name that opens its array."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = (name for name in archive.namelist() if name.endswith(".npy"))
        yield {k.removesuffix(".npy"): lambda k=k: Stream(archive.open(k)) for k in members}


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes an .npz file, in which bfloat16 becomes float32 and objects become byte strings."""
    for name, array in arrays.items():
        if array.dtype == object and any(text.endswith(b"\0") for text in array.flat):
            raise InputError(f"{path}: an .npz file would drop the zero bytes that end {name!r}")
    # numpy.savez would take a tensor that is called `file` for its own argument.
    with output.file(path) as staged, zipfile.ZipFile(staged, "w") as archive:
        for name, array in arrays.items():
            stored = {"object": "S", "bfloat16": "float32"}.get(array.dtype.name)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(stored or array.dtype), allow_pickle=False)
