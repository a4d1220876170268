"""Ops between strings and their characters."""

from __future__ import annotations

import codecs
import itertools
import re
from collections.abc import Iterator

import numpy as np

from graphwright.ir import Array, Computed, Op, Unsupported
from graphwright.ops.ragged import require_splits
from graphwright.ops.registry import register
from graphwright.ops.strings import texts

_ENCODINGS = ("utf-8", "utf-16-be", "utf-16-le", "utf-32-be", "utf-32-le", "iso8859-1", "ascii")
"""Those that Python reads as ICU does."""
_LAST_CONTROL = 0x1F


def _characters(text: bytes, encoding: str) -> Iterator[tuple[int | None, int]]:
    """Give each character's code, or None for bytes that are invalid, and where it starts."""
    at = 0
    while at < len(text):
        try:
            valid, skipped = text[at:].decode(encoding), 0
        except UnicodeDecodeError as error:
            valid, skipped = text[at : at + error.start].decode(encoding), error.end - error.start
        for character in valid:
            yield ord(character), at
            at += len(character.encode(encoding))
        if skipped:
            yield None, at
            at += skipped


class _Coding(Op):
    def substitute(self) -> list[int]:
        """Give what stands for an invalid character."""
        if self.attr("errors") == "strict":
            raise ValueError("a character is not valid")
        return [self.attr("replacement_char")] if self.attr("errors") == "replace" else []


@register("UnicodeDecode", "UnicodeDecodeWithOffsets")
class UnicodeDecode(_Coding):
    has_dynamic_size = True

    def run(self, x: Array) -> Computed:
        if (encoding := codecs.lookup(self.attr("input_encoding")).name) not in _ENCODINGS:
            raise Unsupported(f"the encoding {encoding} is not known")
        least = _LAST_CONTROL + 1 if self.attr("replace_control_characters") else 0
        rows = [
            [
                (kept, at)
                for code, at in _characters(text, encoding)
                for kept in (self.substitute() if code is None or code < least else [code])
            ]
            for text in x.flat
        ]
        columns = np.array(list(itertools.chain(*rows)), int).reshape(-1, 2).T
        return [np.cumsum([0, *map(len, rows)]), *columns][: len(self.output_dtypes)]


@register()
class UnicodeEncode(_Coding):
    def run(self, codes: Array, splits: Array) -> Computed:
        require_splits(splits, len(codes))
        rows = (codes[a:b].tolist() for a, b in itertools.pairwise(splits))
        return texts(
            "".join(map(self._character, row)).encode(self.attr("output_encoding")) for row in rows
        )

    def _character(self, code: int) -> str:
        is_scalar = 0 <= code < 0xD800 or 0xE000 <= code < 0x110000
        return chr(code) if is_scalar else "".join(map(chr, self.substitute()))


@register()
class Substr(Op):
    def run(self, *operands: Array) -> Computed:
        each = np.broadcast_arrays(*operands)
        return texts(map(self._part, *(x.ravel().tolist() for x in each)), each[0].shape)

    def _part(self, text: bytes, start: int, length: int) -> bytes:
        is_bytes = self.attr("unit") == "BYTE"
        units = re.findall(b"." if is_bytes else b".[\x80-\xbf]*", text, re.DOTALL)
        if abs(start) > len(units):
            raise IndexError(f"position {start} is outside {text!r}")
        return b"".join(units[start:][: None if length < 0 and is_bytes else max(length, 0)])
