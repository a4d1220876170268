"""Reads and writes tf.Example, a message that maps keys to lists of bytes, floats or integers."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from graphwright.formats import wire
from graphwright.ir import Array, DType, dtypes

_LISTS = {dtypes.STRING: 1, dtypes.FLOAT32: 2, dtypes.INT64: 3}
"""The field of a Feature that holds each type."""


def _payloads(data: bytes, number: int = 1) -> list[bytes]:
    return [data[at:stop] for field, _, _, at, stop in wire.fields(data) if field == number]


def features(example: bytes) -> dict[bytes, bytes]:
    """Find an example's encoded features. Of two with one key, the last counts."""
    try:
        entries = _payloads(b"".join(_payloads(example)))
        return {b"".join(_payloads(entry)): b"".join(_payloads(entry, 2)) for entry in entries}
    except wire.WireError as error:
        raise ValueError(f"a string is no tf.Example: {error}") from None


def values(encoded: Mapping[bytes, bytes], key: bytes, dtype: DType) -> Array | None:
    """Decode one feature. Give None if it is missing, or has no list at all."""
    if not (feature := encoded.get(key)):
        return None
    if not (lists := _payloads(feature, _LISTS[dtype])):
        raise ValueError(f"the feature {key.decode(errors='replace')!r} does not hold {dtype}")
    items = _payloads(b"".join(lists))
    if dtype is dtypes.STRING:
        return np.array(items, object)
    packed = b"".join(items)  # Numbers that are not packed have the same payloads.
    if dtype is dtypes.FLOAT32:
        return np.frombuffer(packed, "<f4")
    numbers, at = [], 0
    while at < len(packed):
        number, at = wire.read_varint(packed, at)
        numbers.append(number % 2**64)
    return np.array(numbers, np.uint64).view(np.int64)


def example(lists: Mapping[bytes, Array]) -> bytes:
    """Encode an example with these features."""
    entries = (wire.delimited(1, key) + wire.delimited(2, _feature(x)) for key, x in lists.items())
    return wire.delimited(1, b"".join(wire.delimited(1, entry) for entry in entries))


def _feature(x: Array) -> bytes:
    dtype = dtypes.from_numpy(x.dtype)
    if dtype is dtypes.STRING:
        items = x.tolist()
    elif dtype is dtypes.FLOAT32:
        items = [x.astype("<f4").tobytes()]
    else:
        items = [b"".join(map(wire.varint, x.astype(np.uint64).tolist()))]
    return wire.delimited(_LISTS[dtype], b"".join(wire.delimited(1, item) for item in items))
