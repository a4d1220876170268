"""Ops that check values or show them."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from graphwright.executors import printing
from graphwright.executors.numpy.kernels.table import kernel, stateful_kernel
from graphwright.executors.numpy.state import KernelContext
from graphwright.ir import Array, Op
from graphwright.ops import indices


@kernel("Assert")
def _assertion(op: Op, condition: Array, *data: Array) -> None:
    if not indices.lenient_scalar(condition):
        shown = " ".join(printing.summary(x, op.attr("summarize")) for x in data)
        raise ValueError(f"assertion failed: {shown}")


@kernel("CheckNumerics", "CheckNumericsV2")
def _check_numerics(op: Op, x: Array) -> Array:
    if not np.isfinite(x).all():
        raise ValueError(f"{op.attr('message')}: it has {'NaN' if np.isnan(x).any() else 'Inf'}")
    return x


@stateful_kernel("Print", "PrintV2")
def _show(context: KernelContext, *operands: Array) -> list[Any]:
    printing.show(context.node.op, next(context.own(itertools.count)), *operands)
    return list(operands[: len(context.node.outputs)])


@kernel("StringFormat")
def _format_tensors(op: Op, *tensors: Array) -> bytes:
    first, *texts = op.attr("template").split(op.attr("placeholder"))
    pairs = zip(tensors, texts, strict=True)
    parts = (printing.outline(x, op.attr("summarize")) + text for x, text in pairs)
    return "".join([first, *parts]).encode(errors="surrogateescape")
