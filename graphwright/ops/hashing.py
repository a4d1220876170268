"""The hash functions of TensorFlow's features, beyond FarmHash, and the crossing of features."""

from __future__ import annotations

import functools
import itertools
import struct
from typing import Any

import numpy as np
from farmhash import Fingerprint64

from graphwright.ir import Array, Computed, ShapeError
from graphwright.ops import indices
from graphwright.ops.families import Indexing, KeepsShape
from graphwright.ops.registry import register
from graphwright.ops.sparse import from_rows
from graphwright.ops.strings import texts

_MASK = 2**64 - 1
_MULTIPLIER = 0xC6A4A7935BD1E995
_MURMUR_SEED = 0xDECAFCAFFE
_SIP_STATE = struct.unpack(">4Q", b"somepseudorandomlygeneratedbytes")


def _words(text: bytes) -> tuple[tuple[int, ...], int]:
    """Read the whole words of eight bytes, and the rest."""
    count = len(text) // 8
    return struct.unpack_from(f"<{count}Q", text), int.from_bytes(text[8 * count :], "little")


def _times(x: int) -> int:
    return x * _MULTIPLIER & _MASK


def _mixed(x: int) -> int:
    return x ^ x >> 47


def _absorbed(state: int, word: int) -> int:
    return _times(state ^ _times(_mixed(_times(word))))


def _murmur(text: bytes) -> int:
    """MurmurHash64A."""
    words, rest = _words(text)
    state = functools.reduce(_absorbed, words, _MURMUR_SEED ^ _times(len(text)))
    return _mixed(_times(_mixed(_times(state ^ rest) if len(text) % 8 else state)))


def _joined(first: int, second: int) -> int:
    """Combine two fingerprints."""
    return _mixed(_times(_mixed(_absorbed(first ^ _MULTIPLIER, second))))


def _sip(key: tuple[int, ...], text: bytes) -> int:
    """SipHash-2-4."""
    v: list[int] = [word ^ key[i % 2] & _MASK for i, word in enumerate(_SIP_STATE)]

    def turn(rounds: int) -> None:
        for a, b, bits in ((0, 1, 13), (2, 3, 16), (0, 3, 21), (2, 1, 17)) * rounds:
            v[a] = v[a] + v[b] & _MASK
            v[b] = (v[b] << bits & _MASK | v[b] >> 64 - bits) ^ v[a]
            if b == 1:
                v[a] = v[a] << 32 & _MASK | v[a] >> 32

    words, rest = _words(text)
    for word in *words, rest | len(text) % 256 << 56:
        v[3] ^= word
        turn(2)
        v[0] ^= word
    v[2] ^= 0xFF
    turn(4)
    return v[0] ^ v[1] ^ v[2] ^ v[3]


@register("StringToHashBucket", "StringToHashBucketFast", "StringToHashBucketStrong")
class HashBucket(KeepsShape):
    def check_attributes(self) -> None:
        if (key := self.attr("key")) is not None and len(key) != 2:
            raise ShapeError("the key must have two elements")

    def run(self, x: Array) -> Computed:
        plain = Fingerprint64 if self.name.endswith("Fast") else _murmur
        function = functools.partial(_sip, key) if (key := self.attr("key")) else plain
        return texts((function(text) % self.attr("num_buckets") for text in x.flat), x.shape)


@register("SparseCross", "SparseCrossV2")
class SparseCross(Indexing):
    """For each row, every combination of one value from each feature: joined, or hashed."""

    def run(self, *operands: Array) -> Computed:
        count, rest = self.attr("N"), list(operands)
        separator = rest.pop().item() if self.name == "SparseCrossV2" else b"_X_"
        where, values, sizes = (rest[k * count : (k + 1) * count] for k in range(3))
        features = [*map(_by_row, where, values, sizes), *(x.tolist() for x in rest[3 * count :])]
        rows = (itertools.product(*row) for row in zip(*features, strict=True))
        return from_rows([[self._crossed(x, separator) for x in row] for row in rows])

    def _crossed(self, items: tuple[Any, ...], separator: bytes) -> Any:
        if not self.attr("hashed_output"):
            return separator.join(x if isinstance(x, bytes) else b"%d" % x for x in items)
        prints = (Fingerprint64(x) if isinstance(x, bytes) else x & _MASK for x in items)
        total = functools.reduce(_joined, prints, self.attr("hash_key") & _MASK)
        return total % (self.attr("num_buckets") or 2**63 - 1)


def _by_row(where: Array, values: Array, shape: Array) -> list[list[Any]]:
    indices.require_within(where[:, 0], int(shape[0]))
    bounds = np.searchsorted(where[:, 0], np.arange(shape[0] + 1))
    return [values[a:b].tolist() for a, b in itertools.pairwise(bounds)]
