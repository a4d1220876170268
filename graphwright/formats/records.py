"""The TFRecord format: payloads one after another, each with its length and checksums."""

from __future__ import annotations

import struct
from collections.abc import Iterable

import google_crc32c

from graphwright.formats import sorted_table

_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")


def encode(payloads: Iterable[bytes]) -> bytes:
    """Encodes a file of these records."""
    return b"".join(
        _with_checksum(_LENGTH.pack(len(each))) + _with_checksum(each) for each in payloads
    )


def decode(data: bytes) -> list[bytes] | None:
    """Decodes a file's records; None if it is damaged, or of another format."""
    payloads, at = [], 0
    while at + _LENGTH.size <= len(data):
        start = at + _LENGTH.size + _CHECKSUM.size
        payloads.append(data[start : start + _LENGTH.unpack_from(data, at)[0]])
        if not data.startswith(record := encode(payloads[-1:]), at):
            return None
        at += len(record)
    return payloads if at == len(data) else None


def _with_checksum(data: bytes) -> bytes:
    return data + _CHECKSUM.pack(sorted_table.masked(google_crc32c.value(data)))
