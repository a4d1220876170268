"""The sorted table of keys and values, in LevelDB's layout, that indexes a checkpoint."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping

import google_crc32c

from graphwright.formats import wire

MAGIC = bytes.fromhex("57fb808b247547db")

_FOOTER_BYTES = 48
_BLOCK_BYTES = 256 * 1024
_PLAIN, _SNAPPY = 0, 1
_UINT32 = struct.Struct("<I")


def masked(crc: int) -> int:
    """Masks a checksum as files store it, so that data with embedded checksums is checked well."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read(data: bytes) -> dict[bytes, bytes]:
    """Decodes a table. Raises ValueError if it is damaged."""
    if len(data) < _FOOTER_BYTES or not data.endswith(MAGIC):
        raise ValueError("it does not end as an index does")
    footer = data[-_FOOTER_BYTES:]
    index = _block(data, footer[_varints(footer, 0, 2)[1] :])
    return dict(pair for _, handle in _pairs(index) for pair in _pairs(_block(data, handle)))


def _varints(data: bytes, at: int, count: int) -> tuple[list[int], int]:
    numbers = []
    for _ in range(count):
        number, at = wire.read_varint(data, at)
        numbers.append(number)
    return numbers, at


def _block(data: bytes, handle: bytes) -> bytes:
    (start, size), _ = _varints(handle, 0, 2)
    end = start + size + 1
    if end + 4 > len(data):
        raise ValueError("a block runs past its end")
    if masked(google_crc32c.value(data[start:end])) != _UINT32.unpack_from(data, end)[0]:
        raise ValueError(f"the block at byte {start} fails its checksum")
    content, compression = data[start : end - 1], data[end - 1]
    if compression not in (_PLAIN, _SNAPPY):
        raise ValueError(f"the block at byte {start} is compressed in an unknown way")
    return _inflate(content) if compression == _SNAPPY else content


def _pairs(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields a block's entries. Each key is stored as what it adds to a prefix of the last."""
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    at, key = 0, b""
    while at < end:
        (shared, added, size), at = _varints(block, at, 3)
        key = key[:shared] + block[at : at + added]
        at += added + size
        yield key, block[at - size : at]
    if at != end:
        raise ValueError("an entry runs past its block")


def _inflate(data: bytes) -> bytes:
    """Undo Snappy, with which early versions of TensorFlow compressed the index."""
    size, at = wire.read_varint(data, 0)
    out = bytearray()
    while at < len(data):
        tag, at = data[at], at + 1
        kind, length = tag & 3, (tag >> 2) + 1
        width = (max(length - 60, 0), 1, 2, 4)[kind]
        number, at = int.from_bytes(data[at : at + width], "little"), at + width
        if kind == 0:
            length = number + 1 if width else length
            out += data[at : at + length]
            at += length
            continue
        if kind == 1:
            length, number = (tag >> 2 & 7) + 4, tag >> 5 << 8 | number
        if not 0 < number <= len(out):
            raise ValueError("a compressed block refers to bytes before its start")
        start = len(out) - number
        out += (out[start : start + length] * (length // number + 1))[:length]
    if len(out) != size:
        raise ValueError("a compressed block has the wrong length")
    return bytes(out)


def write(entries: Mapping[bytes, bytes]) -> bytes:
    """Encodes a table, without compression."""
    out = bytearray()
    index: list[tuple[bytes, bytes]] = []
    pending: list[tuple[bytes, bytes]] = []
    size, keys = 0, sorted(entries)
    for key in keys:
        pending.append((key, entries[key]))
        size += len(key) + len(entries[key])
        if size >= _BLOCK_BYTES or key == keys[-1]:
            index.append((key, _append_block(out, pending)))
            pending, size = [], 0
    handles = _append_block(out, []) + _append_block(out, index)
    return bytes(out) + handles.ljust(_FOOTER_BYTES - len(MAGIC), b"\0") + MAGIC


def _append_block(out: bytearray, pairs: list[tuple[bytes, bytes]]) -> bytes:
    """Returns the block's handle. Keys are stored whole, so a search can start at any."""
    block, starts = bytearray(), []
    for key, value in pairs:
        starts.append(len(block))
        block += b"\0" + wire.varint(len(key)) + wire.varint(len(value)) + key + value
    starts = starts or [0]
    block += struct.pack(f"<{len(starts) + 1}I", *starts, len(starts))
    handle = wire.varint(len(out)) + wire.varint(len(block))
    block.append(_PLAIN)
    out += block + _UINT32.pack(masked(google_crc32c.value(bytes(block))))
    return handle
