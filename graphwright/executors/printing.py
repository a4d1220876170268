"""Formats and prints tensors as TensorFlow's debugging ops do."""

from __future__ import annotations

import sys
from typing import Any

from graphwright.ir import Array, Op
from graphwright.ops import indices


def _shown(item: Any, quote: str = "") -> str:
    if isinstance(item, bytes):
        return f"{quote}{item.decode(errors='backslashreplace')}{quote}"
    return f"{item:g}" if isinstance(item, float | bool) else str(item)


def summary(x: Array, limit: int) -> str:
    """Format the first elements, as Assert and Print do."""
    items = x.flat[: x.size if limit < 0 else limit].tolist()
    return f"[{' '.join(map(_shown, items))}{'...' if len(items) < x.size else ''}]"


def outline(x: Array, edge: int, depth: int = 0) -> str:
    """Format the first and the last elements along each axis, as StringFormat does."""
    if not x.ndim:
        return _shown(x.item(), '"' if depth else "")
    is_long = edge >= 0 and len(x) > 2 * edge
    chosen = [*range(edge), None, *range(len(x) - edge, len(x))] if is_long else range(len(x))
    parts = ("..." if i is None else outline(x[i, ...], edge, depth + 1) for i in chosen)
    gap = " " if x.ndim == 1 else "\n" * (x.ndim - 1) + " " * (depth + 1)
    return f"[{gap.join(parts)}]"


def show(op: Op, earlier_runs: int, *operands: Array) -> None:
    """Run a Print or PrintV2 node."""
    if op.name == "PrintV2":
        if (stream := op.attr("output_stream")).startswith("file://"):
            raise ValueError("this executor writes no files")
        output = sys.stdout if stream == "stdout" else sys.stderr
        print(_shown(indices.scalar(operands[0]).item()), end=op.attr("end"), file=output)
    elif not 0 <= op.attr("first_n") <= earlier_runs:
        shown = "".join(summary(x, op.attr("summarize")) for x in operands[1:])
        print(op.attr("message") + shown, file=sys.stderr)
