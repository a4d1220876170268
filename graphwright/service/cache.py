"""Results on disk, named after everything that they depend on. The least recently used go first."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import os
import shutil
import threading
import uuid
from pathlib import Path
from typing import BinaryIO

from graphwright.errors import InputError
from graphwright.optimizer import custom
from graphwright.service import results
from graphwright.settings.messages import options_to_proto
from graphwright.version import VERSION

_HEX = "[0-9a-f]"


class Cache:
    """Entries appear by renaming, and are checked when read. So a crash or a power cut can lose
    an entry, but never turn it into a wrong answer."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        self._software = _software()
        self._lock = threading.Lock()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            for draft in folder.glob(f"{_HEX * 32}.draft"):
                draft.unlink()
            (probe := self._draft()).touch()
            probe.unlink()
            found = [(path.stat(), path.stem) for path in folder.glob(f"{_HEX * 64}.result")]
        except OSError as error:
            raise InputError(f"{folder}: cannot hold the cache: {error.strerror}") from None
        found.sort(key=lambda entry: entry[0].st_mtime_ns)
        self._sizes = {key: status.st_size for status, key in found}
        """From the least recently used to the most."""
        self.size = sum(self._sizes.values())
        self._make_room(0)

    def key(self, order: results.Order) -> str:
        # With the defaults spelled out, requests that mean the same have the same key.
        settings = options_to_proto(order.options).SerializeToString(deterministic=True)
        upload = order.upload
        parts: list[object] = [self._software, settings, upload.is_folder, order.omit_costs]
        read = {"": upload.graph} | (upload.checkpoint if order.options.freeze else {})
        for name, path in sorted(read.items()):
            with path.open("rb") as stream:
                parts += name, hashlib.file_digest(stream, "sha256").digest()
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def open(self, key: str) -> BinaryIO | None:
        """The stream stays readable even if the entry is evicted."""
        with self._lock:
            if key not in self._sizes:
                return None
            self._sizes[key] = self._sizes.pop(key)
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            stream = cleanup.enter_context(self._path(key).open("rb"))
            if results.is_intact(stream):
                os.utime(self._path(key))  # The order of use outlives the process.
                cleanup.pop_all()
                return stream
        with self._lock:
            self._remove(key)
        return None

    def put(self, key: str, result: Path) -> None:
        size, draft = result.stat().st_size, self._draft()
        if size > self._most_bytes:
            return
        results.seal(result)
        try:
            try:
                draft.hardlink_to(result)
            except OSError:
                shutil.copyfile(result, draft)
            with self._lock:
                self._remove(key)
                self._make_room(size)
                draft.replace(self._path(key))
                self._sizes[key] = size
                self.size += size
        finally:
            draft.unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        while self.size + size > self._most_bytes:
            self._remove(next(iter(self._sizes)))

    def _remove(self, key: str) -> None:
        self.size -= self._sizes.pop(key, 0)
        with contextlib.suppress(OSError):
            self._path(key).unlink()

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.result"

    def _draft(self) -> Path:
        return self._folder / f"{uuid.uuid4().hex}.draft"


def _software() -> list[str]:
    """The versions of all that decides a result: NumPy computes the folded constants."""
    passes = [
        f"{group} {entry.name} {entry.value} {entry.dist and entry.dist.version}"
        for group in (custom.PASSES_GROUP, custom.PLUGINS_GROUP)
        for entry in importlib.metadata.entry_points(group=group)
    ]
    return [VERSION, importlib.metadata.version("numpy"), *sorted(passes)]
