"""Keeps a full or closed standard output or error from ending a command halfway."""

from __future__ import annotations

import errno
import io
import os
import sys
from typing import Any, TextIO


class _Lossy(io.RawIOBase):
    """Passes bytes on until the first error, and drops the rest."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        self.error: OSError | None = None

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._raw.fileno())

    def isatty(self) -> bool:
        return bool(self._raw.isatty())

    def write(self, data: Any) -> int:
        if self.error is None:
            try:
                if (count := self._raw.write(data)) is not None:
                    return int(count)
                self.error = OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
            except OSError as error:
                self.error = error
        return len(data)


def guard() -> None:
    """Makes printing never raise: not for a failed write, nor for a name's encoding."""
    # A file that got the number of a closed stream would get what libraries print, too.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if sys.stdout is sys.__stdout__:
        sys.stdout = _guarded(sys.stdout, 1)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _guarded(sys.stderr, 2)


def _guarded(stream: Any, descriptor: int) -> TextIO:
    if stream is None:
        return os.fdopen(descriptor, "w", errors="backslashreplace", closefd=False)
    return io.TextIOWrapper(
        io.BufferedWriter(_Lossy(getattr(stream.buffer, "raw", stream.buffer))),
        stream.encoding,
        "backslashreplace",
        line_buffering=stream.line_buffering or stream.write_through,
    )


def output_error() -> OSError | None:
    """Flushes standard output, and says why some of it was lost, if any was."""
    sys.stdout.flush()
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    return raw.error if isinstance(raw, _Lossy) else None
