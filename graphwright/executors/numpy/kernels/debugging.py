"""Ops that check values or show them."""

from __future__ import annotations

import itertools
import sys
from typing import Any

import numpy as np

from graphwright.executors.numpy.kernels.table import kernel, sited
from graphwright.executors.numpy.state import Site
from graphwright.ir import Array, Op
from graphwright.ops import indices


def _shown(item: Any, quote: str = "") -> str:
    if isinstance(item, bytes):
        return f"{quote}{item.decode(errors='backslashreplace')}{quote}"
    return (
        f"{item:g}" if isinstance(item, float) else str(int(item) if type(item) is bool else item)
    )


def _summary(x: Array, limit: int) -> str:
    """The first elements."""
    items = x.flat[: x.size if limit < 0 else limit].tolist()
    return f"[{' '.join(map(_shown, items))}{'...' if len(items) < x.size else ''}]"


def _outline(x: Array, edge: int, depth: int = 0) -> str:
    """The first and the last elements along each axis."""
    if not x.ndim:
        return _shown(x.item(), '"' if depth else "")
    is_long = edge >= 0 and len(x) > 2 * edge
    chosen = [*range(edge), None, *range(len(x) - edge, len(x))] if is_long else range(len(x))
    parts = ("..." if i is None else _outline(x[i, ...], edge, depth + 1) for i in chosen)
    gap = " " if x.ndim == 1 else "\n" * (x.ndim - 1) + " " * (depth + 1)
    return f"[{gap.join(parts)}]"


@kernel("Assert")
def assertion(op: Op, condition: Array, *data: Array) -> None:
    if not indices.lenient_scalar(condition):
        shown = " ".join(_summary(x, op.attr("summarize")) for x in data)
        raise ValueError(f"assertion failed: {shown}")


@kernel("CheckNumerics", "CheckNumericsV2")
def check_numerics(op: Op, x: Array) -> Array:
    if not np.isfinite(x).all():
        raise ValueError(f"{op.attr('message')}: it has {'NaN' if np.isnan(x).any() else 'Inf'}")
    return x


@sited("Print")
def print_and_forward(site: Site, x: Any, *data: Array) -> Any:
    if not 0 <= site.attr("first_n") <= next(site.own(itertools.count)):
        shown = "".join(_summary(item, site.attr("summarize")) for item in data)
        print(site.attr("message") + shown, file=sys.stderr)
    return x


@kernel("PrintV2")
def print_text(op: Op, text: Array) -> None:
    if (stream := op.attr("output_stream")).startswith("file://"):
        raise ValueError("this executor writes no files")
    output = sys.stdout if stream == "stdout" else sys.stderr
    print(_shown(indices.scalar(text).item()), end=op.attr("end"), file=output)


@kernel("StringFormat")
def format_tensors(op: Op, *tensors: Array) -> bytes:
    first, *texts = op.attr("template").split(op.attr("placeholder"))
    parts = (_outline(x, op.attr("summarize")) + t for x, t in zip(tensors, texts, strict=True))
    return "".join([first, *parts]).encode(errors="surrogateescape")
