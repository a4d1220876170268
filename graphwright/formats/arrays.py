"""Arrays in .npz files, keyed by the names of tensors."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from graphwright.ir import Array
from graphwright.support import output
from graphwright.support.errors import InputError


def read(path: Path) -> dict[str, Array]:
    """Reads an .npz file. Pickled objects are refused, as they could run code."""
    try:
        with path.open("rb") as stream:
            if not zipfile.is_zipfile(stream):
                raise InputError(f"{path}: it is not an .npz file; write one with numpy.savez")
        with np.load(path, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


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
