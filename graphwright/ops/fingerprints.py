"""FarmHash's Fingerprint64, by which TensorFlow puts strings in buckets."""

from __future__ import annotations

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_WORD = 2**64 - 1


def _rotated(x: int, bits: int) -> int:
    x &= _WORD
    return (x >> bits | x << 64 - bits) & _WORD


def _shifted(x: int) -> int:
    return (x & _WORD) ^ (x & _WORD) >> 47


def _mixed(u: int, v: int, factor: int) -> int:
    return _shifted((v ^ _shifted((u ^ v) * factor)) * factor) * factor & _WORD


def _word(text: bytes, start: int, size: int = 8) -> int:
    start += len(text) if start < 0 else 0
    return int.from_bytes(text[start : start + size], "little")


def fingerprint64(text: bytes) -> int:
    """Hash a string as FarmHash's Fingerprint64 does."""
    size, factor = len(text), _K2 + 2 * len(text)
    if size > 64:
        return _of_long(text)
    if size > 16:
        return _of_medium(text, factor)
    if size >= 8:
        first, last = _word(text, 0) + _K2, _word(text, -8)
        u, v = _rotated(last, 37) * factor + first, (_rotated(first, 25) + last) * factor
        return _mixed(u, v, factor)
    if size >= 4:
        return _mixed(size + 8 * _word(text, 0, 4), _word(text, -4, 4), factor)
    if not text:
        return _K2
    start, end = text[0] + 256 * text[size // 2], size + 4 * text[-1]
    return _shifted(start * _K2 ^ end * _K0) * _K2 & _WORD


def _of_medium(text: bytes, factor: int) -> int:
    def stirred(a: int, b: int, c: int, d: int, salt: int) -> tuple[int, int]:
        total = _rotated(a + b, 43) + _rotated(c, 30) + d
        return total, _mixed(total, a + _rotated(b + salt, 18) + c, factor)

    first = _word(text, 0) * (_K1 if len(text) <= 32 else _K2)
    y, z = stirred(first, _word(text, 8), _word(text, -8) * factor, _word(text, -16) * _K2, _K2)
    if len(text) <= 32:
        return z
    tail = (y + _word(text, -32)) * factor, (z + _word(text, -24)) * factor
    return stirred(_word(text, 16) * factor, _word(text, 24), *tail, first)[1]


def _of_long(text: bytes) -> int:
    def weak(block: bytes, a: int, b: int) -> tuple[int, int]:
        first, second, third, fourth = (_word(block, start) for start in range(0, 32, 8))
        start = a + first
        middle = start + second + third
        return middle + fourth, _rotated(b + start + fourth, 21) + _rotated(middle, 44) + start

    y = 81 * _K1 + 113
    x, z, v, w = 81 * _K2 + _word(text, 0), _shifted(y * _K2 + 113) * _K2, (0, 0), (0, 0)
    whole = (len(text) - 1) // 64
    factor, weight = _K1, 1
    for index in range(whole + 1):
        block = text[64 * index : 64 * index + 64]
        if index == whole:
            block, factor, weight = text[-64:], _K1 + 2 * (z & 0xFF), 9
            v = v[0] + w[0] + (len(text) - 1) % 64, v[1]
            w = w[0] + (len(text) - 1) % 64 + v[0], w[1]
        x = _rotated(x + y + v[0] + _word(block, 8), 37) * factor ^ w[1] * weight
        y = _rotated(y + v[1] + _word(block, 48), 42) * factor + v[0] * weight + _word(block, 40)
        z = _rotated(z + w[0], 33) * factor
        v = weak(block, v[1] * factor & _WORD, x + w[0])
        w = weak(block[32:], z + w[1] & _WORD, y + _word(block, 16))
        x, z = z, x
    left, right = (_mixed(a, b, factor) for a, b in zip(v, w, strict=True))
    return _mixed(left + _shifted(y) * _K0 + z, right + x, factor)
