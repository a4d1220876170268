"""Ops that check values or show them."""

from __future__ import annotations

import itertools

import jax.numpy as jnp

from graphwright.executors import printing
from graphwright.executors.xla import callbacks
from graphwright.executors.xla.arrays import is_static
from graphwright.executors.xla.table import Site, lowers
from graphwright.executors.xla.values import Operand, Traced


@lowers("Assert")
def assertion(at: Site, condition: Operand, *data: Operand) -> None:
    """The message has the data that is known at trace time."""
    if at.trace.context.options.keeps_effects:
        items = (item for x in data if is_static(x) for item in x.flat[: at["summarize"]].tolist())
        words = (x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in items)
        at.trace.check(at.node, condition, f"assertion failed: {' '.join(words)}")


@lowers("CheckNumerics", "CheckNumericsV2")
def _check_numerics(at: Site, x: Traced) -> Traced:
    if at.trace.context.options.keeps_effects:
        at.trace.check(at.node, jnp.isfinite(x), f"{at['message']}: it has NaN or Inf")
    return x


@lowers("Print", "PrintV2")
def _show(at: Site, *operands: Operand) -> list[Operand]:
    op, runs = at.op, itertools.count()
    if at.trace.context.options.keeps_effects and not at.trace.is_replay:
        callbacks.observe(at, lambda *values: printing.show(op, next(runs), *values), operands)
    return list(operands[: len(op.output_dtypes)])
