"""Ops on strings, which are arrays of bytes objects. They are run, but never folded."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from graphwright.ir import Array, Computed, Op, Unsupported
from graphwright.ir.traits import STEP
from graphwright.ops import indices, regex
from graphwright.ops.families import Indexing, KeepsShape
from graphwright.ops.registry import derive, register
from graphwright.ops.sparse import from_rows


def texts(items: Iterable[Any], shape: Sequence[int] = (-1,)) -> Array:
    """Make an array of bytes objects."""
    return np.array(list(items), object).reshape(shape)


def as_bytes(given: Any) -> Array:
    """Convert a caller's strings to an array of objects, with each `str` in UTF-8."""
    array = np.asarray(given, object)
    return texts((x.encode() if isinstance(x, str) else x for x in array.flat), array.shape)


def encoded(op: Op, attr: str) -> bytes:
    """Read a string attribute as bytes."""
    return str(op.attr(attr)).encode(errors="surrogateescape")


def _by_case(op: Op, text: bytes) -> Any:
    change = operator.methodcaller(op.name.removeprefix("String").lower())
    return change(text.decode()).encode() if op.attr("encoding") else change(text)


def _spelled(op: Op, item: Any) -> bytes:
    if isinstance(item, bool | bytes):
        return item if isinstance(item, bytes) else str(item).lower().encode()
    kind = "e" if op.attr("scientific") else "g" if op.attr("shortest") else "f"
    width, precision = op.attr("width"), op.attr("precision")
    form = f"%{op.attr('fill')}{width if width >= 0 else ''}{f'.{precision}' * (precision >= 0)}"
    return str((form + ("d" if isinstance(item, int) else kind)) % item).encode()


_PER_ELEMENT: dict[str, Callable[[Op, Any], Any]] = {
    "StringLower": _by_case,
    "StringUpper": _by_case,
    "StringStrip": lambda _, text: text.strip(),
    "StringLength": lambda op, text: len(text if op.attr("unit") == "BYTE" else text.decode()),
    "StringToNumber": lambda op, text: (float if op.output_dtypes[0].is_float else int)(text),
    "AsString": _spelled,
}


@register(*_PER_ELEMENT.keys() - {"AsString"})
class PerElement(KeepsShape):
    """An op that converts each element on its own, from or to a string."""

    def run(self, x: Array) -> Computed:
        return texts((_PER_ELEMENT[self.name](self, item) for item in x.ravel().tolist()), x.shape)


derive(PerElement, "AsString", conditioning=STEP, reads_bits=True)


@register("RegexReplace", "StaticRegexReplace", "RegexFullMatch", "StaticRegexFullMatch")
class Regex(KeepsShape):
    """The pattern and the rewrite are operands, or attributes."""

    def run(self, x: Array, *given: Array) -> Computed:
        stated = (encoded(self, k) for k in ("pattern", "rewrite") if self.attr(k) is not None)
        pattern, *rewrite = [indices.scalar(y).item() for y in given] or list(stated)
        compiled, is_global = regex.compiled(pattern), self.attr("replace_global")
        if not rewrite:
            return texts((regex.matches(compiled, text) for text in x.flat), x.shape)
        return texts(
            (regex.replaced(compiled, rewrite[0], is_global, text) for text in x.flat), x.shape
        )


@register()
class StringJoin(Op):
    def run(self, *parts: Array) -> Computed:
        each = np.broadcast_arrays(*parts)
        rows = zip(*(part.flat for part in each), strict=True)
        return texts(map(encoded(self, "separator").join, rows), each[0].shape)


@register()
class ReduceJoin(Op):
    def run(self, x: Array, listed: Array) -> Computed:
        axes = [axis % x.ndim for axis in listed.ravel().tolist()]
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        moved = x.transpose(*kept, *axes[::-1])  # The first axis listed is joined first.
        rows = (moved[(*index, ...)].flat for index in np.ndindex(moved.shape[: len(kept)]))
        ones = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        shape = ones if self.attr("keep_dims") else moved.shape[: len(kept)]
        return texts(map(encoded(self, "separator").join, rows), shape)


@register()
class UnsortedSegmentJoin(Indexing):
    def run(self, x: Array, ids: Array, count: Array) -> Computed:
        indices.require_within(ids, int(count))
        shape = int(count), *x.shape[ids.ndim :]
        groups = (np.moveaxis(x[ids == segment], 0, -1) for segment in range(shape[0]))
        rows = (group[index] for group in groups for index in np.ndindex(shape[1:]))
        return texts(map(encoded(self, "separator").join, rows), shape)


@register("StringSplit", "StringSplitV2")
class StringSplit(Op):
    has_dynamic_size = True

    def run(self, x: Array, separator: Array) -> Computed:
        return from_rows([self._split(text, separator.item()) for text in indices.vector(x)])  # type: ignore[arg-type]

    def _split(self, text: bytes, separator: bytes) -> list[bytes]:
        if self.name == "StringSplitV2":
            most = self.attr("maxsplit")
            parts = text.split(separator or None, most) if most else [text]
            # After the last split, TensorFlow keeps the rest even if nothing is left.
            return [*parts, b""] if not separator and len(parts) == most else parts
        if not separator or not text:
            return [text[i : i + 1] for i in range(len(text))]
        parts = re.split(b"[" + re.escape(separator) + b"]", text)
        return [part for part in parts if part or not self.attr("skip_empty")]


@register()
class StringNGrams(Op):
    def run(self, tokens: Array, splits: Array) -> Computed:
        rows = [self._grams(tokens[a:b].tolist()) for a, b in itertools.pairwise(splits.tolist())]
        return [texts(itertools.chain(*rows)), np.cumsum([0, *map(len, rows)])]

    def _grams(self, tokens: list[bytes]) -> list[bytes]:
        stated, grams = self.attr("pad_width"), list[bytes]()

        def of_width(width: int) -> list[bytes]:
            pads = width - 1 if stated < 0 else min(stated, width - 1)
            row = [encoded(self, "left_pad")] * pads + tokens + [encoded(self, "right_pad")] * pads
            starts = range(len(row) - width + 1)
            return [encoded(self, "separator").join(row[i : i + width]) for i in starts]

        for width in self.attr("ngram_widths"):
            grams += of_width(width)
        if tokens and not grams and self.attr("preserve_short_sequences"):
            if stated < 0:
                raise Unsupported("short sequences need a stated padding")
            return of_width(len(tokens) + 2 * stated)
        return grams
