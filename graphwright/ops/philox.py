"""TensorFlow's random generator, Philox 4x32-10, in 32-bit words that NumPy and JAX both have.

The same seeds give TensorFlow's CPU's numbers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphwright.ir import Array, DType, dtypes
from graphwright.ops.numeric import namespace

RESERVED_PER_ELEMENT = 256
"""A stateful op moves its counter on by this many blocks for each element that it gives."""

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_SCRAMBLING_KEY = 0x3EC8F720, 0x02461E29
_MANTISSA_BITS = {dtypes.FLOAT16: 10, dtypes.BFLOAT16: 7, dtypes.FLOAT32: 23}
_BLOCKS_PER_TRUNCATED_GROUP = 4
"""Too few of their numbers lie within two deviations about once in 10**14 groups."""


def words(numbers: Any) -> list[Any]:
    """Split each integer, extended to 64 bits, into its low and its high half."""
    is_wide = numbers.dtype.itemsize == 8
    halves = ((x, x >> 32 if is_wide else x >> 31) for x in numbers.reshape(-1, 1))
    return [half.astype(np.uint32) for pair in halves for half in pair]


def advanced(counter: Sequence[Any], steps: Sequence[Any]) -> list[Any]:
    """Add to a counter of several 32-bit words."""
    total, carry = [], np.uint32(0)
    for word, step in itertools.zip_longest(counter, steps, fillvalue=np.uint32(0)):
        partial = word + step
        total.append(partial + carry)
        carry = ((partial < word) | (total[-1] < partial)).astype(np.uint32)
    return total


def _product(x: Any, factor: int) -> tuple[Any, Any]:
    """The high and the low word."""
    if isinstance(x, np.ndarray):
        wide = x.astype(np.uint64) * np.uint64(factor)
        return (wide >> np.uint64(32)).astype(np.uint32), wide.astype(np.uint32)
    x_low, x_high, low, high = x & 0xFFFF, x >> 16, factor & 0xFFFF, factor >> 16
    first = x_high * low + (x_low * low >> 16)
    second = x_low * high + (first & 0xFFFF)
    return x_high * high + (first >> 16) + (second >> 16), x * np.uint32(factor)


class PhiloxStream(NamedTuple):
    """A key and a counter, from which Philox generates random words."""

    key: Sequence[Any]
    counter: Sequence[Any]

    @classmethod
    def scrambled(cls, seeds: Array) -> PhiloxStream:
        """Derive a stream from two integers, as the stateless ops do."""
        key = [np.array([word], np.uint32) for word in _SCRAMBLING_KEY]
        mixed = cls(key, words(seeds)).blocks(np.zeros(1, np.uint32)).reshape(4, 1)
        return cls([mixed[0], mixed[1]], [0 * mixed[0], 0 * mixed[0], mixed[2], mixed[3]])

    def blocks(self, offsets: Array) -> Any:
        """Generate four words for each offset from the counter."""
        xp = namespace(*self.key, *self.counter)
        (a, b, c, d), key = advanced(self.counter, [xp.asarray(offsets)]), self.key
        for _ in range(10):
            (high_a, low_a), (high_c, low_c) = map(_product, (a, c), _MULTIPLIERS)
            a, b, c, d = high_c ^ b ^ key[0], low_c, high_a ^ d ^ key[1], low_a
            key = [word + np.uint32(step) for word, step in zip(key, _KEY_STEPS, strict=True)]
        return xp.stack([a, b, c, d], -1)

    def _words(self, count: int) -> Any:
        xp = namespace(*self.key, *self.counter)
        return self.blocks(xp.arange(-(-count // 4), dtype=np.uint32)).ravel()

    def floats(self, count: int, dtype: DType, is_uniform: bool) -> Any:
        """Draw floats from 0 up to 1, or else from the standard normal distribution."""
        drawn = self._words(count * (2 if dtype is dtypes.FLOAT64 else 1))
        return (_fractions if is_uniform else _normals)(drawn, dtype)[:count].astype(dtype.numpy)

    def truncated_normal(self, count: int, dtype: DType) -> Any:
        """Draw within two deviations. Each group of results has its own stretch of the stream."""
        xp, group = namespace(*self.key, *self.counter), 2 if dtype is dtypes.FLOAT64 else 4
        blocks = _BLOCKS_PER_TRUNCATED_GROUP * (16 // group**2)
        stride = RESERVED_PER_ELEMENT * group // 4
        starts = xp.arange(-(-count // group), dtype=np.uint32) * stride
        offsets = (starts[:, None] + xp.arange(blocks, dtype=np.uint32)).ravel()
        drawn = _normals(self.blocks(offsets).ravel(), dtype).reshape(-1, blocks * group)
        places = xp.argsort((abs(drawn) >= 2) * drawn.shape[1] + xp.arange(drawn.shape[1]), 1)
        return xp.take_along_axis(drawn, places[:, :group], 1).ravel()[:count].astype(dtype.numpy)

    def integers(self, count: int, low: Array, high: Array) -> Any:
        """Draw integers from `low` up to `high`."""
        if low.dtype.itemsize == 4:
            drawn = self._words(count)
        else:
            pairs = self._words(2 * count).astype(np.uint64)
            drawn = pairs[::2] | pairs[1::2] << np.uint64(32)
        return low + (drawn[:count] % (high - low).astype(drawn.dtype)).astype(low.dtype)


def _fractions(drawn: Any, dtype: DType) -> Any:
    """From 0 up to 1, in float32 or float64. The lowest bits make the mantissa."""
    if dtype is dtypes.FLOAT64:
        high, low = (drawn[::2] & 0xFFFFF).astype(np.float64), drawn[1::2].astype(np.float64)
        return high * 2.0**-20 + low * 2.0**-52
    bits = _MANTISSA_BITS[dtype]
    return (drawn & 2**bits - 1).astype(np.float32) * np.float32(2.0**-bits)


def _normals(drawn: Any, dtype: DType) -> Any:
    """By the Box-Muller transform."""
    xp = namespace(drawn)
    fractions = _fractions(drawn, dtype if dtype is dtypes.FLOAT64 else dtypes.FLOAT32)
    radius = xp.sqrt(-2 * xp.log(xp.maximum(fractions[::2], 1e-7)))
    angle = 2 * math.pi * fractions[1::2]
    return xp.stack([radius * xp.sin(angle), radius * xp.cos(angle)], -1).ravel()
