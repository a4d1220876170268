"""Arithmetic on the symbolic sizes of `jax.export`. An op that only moves them needs no rule."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphwright.executors.xla.sizes import RULES
from graphwright.ir import Array, Op, Unsupported


def _require_integers(op: Op) -> None:
    if op.input_dtypes[0].is_inexact:
        raise Unsupported("floats round")


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(op: Op, *operands: Array) -> Any:
        _require_integers(op)
        return np.frompyfunc(function, len(operands), 1)(*operands)

    return rule


def _reduction(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def rule(op: Op, x: Array, axes: Array) -> Any:
        _require_integers(op)
        combine = np.frompyfunc(function, 2, 1)
        return combine.reduce(x, axes.item(), keepdims=op.attr("keep_dims"))

    return rule


def _differ(a: Any, b: Any) -> bool:
    """JAX's `!=` is true of sizes that only may differ, but its `<` raises an error for them."""
    return bool(a < b or a > b)


def _cast(op: Op, x: Array) -> Array:
    if op.output_dtypes[0].numpy not in (np.int32, np.int64, np.float32, np.float64):
        raise Unsupported("a size may not fit")
    return x


def _range(op: Op, *bounds: Array) -> Any:
    if any(isinstance(x.item(), float) and x.item() % 1 for x in bounds):
        raise Unsupported("its length depends on rounding")
    start, limit, step = (int(x) if isinstance(x := each.item(), float) else x for each in bounds)
    return jnp.arange(start, limit, step, op.output_dtypes[0].numpy)


def _summed_axes(op: Op, *shapes: Array) -> list[Any]:
    """A symbolic size is never stretched: JAX refuses to broadcast it."""
    rank = len(jnp.broadcast_shapes(*map(tuple, shapes)))
    padded = ((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes)
    return [[axis for axis, size in enumerate(shape) if size == 1] for shape in padded]


def _offsets(_: Op, axis: Array, *shapes: Array) -> list[Any]:
    is_joined = np.arange(len(shapes[0])) == axis.item() % len(shapes[0])
    return list(itertools.accumulate((x * is_joined for x in shapes[:-1]), initial=0 * shapes[0]))


def _stitch(op: Op, *operands: Array) -> Any:
    count = op.attr("N")
    places, items = (
        np.concatenate([x.ravel() for x in xs]) for xs in (operands[:count], operands[count:])
    )
    latest = dict(zip(places, items, strict=True))
    return np.array([latest.get(place, 0) for place in range(max(places) + 1)], object)


def _define(kind: Callable[..., Any], **functions: Callable[..., Any]) -> None:
    RULES.update({name: kind(function) for name, function in functions.items()})


# fmt: off
_define(
    _each, Add=operator.add, AddV2=operator.add, Sub=operator.sub, Mul=operator.mul,
    Neg=operator.neg, FloorDiv=operator.floordiv, FloorMod=operator.mod, Maximum=jax.core.max_dim,
    Minimum=jax.core.min_dim, Less=operator.lt, LessEqual=operator.le, Greater=operator.gt,
    GreaterEqual=operator.ge, NotEqual=_differ, Equal=lambda a, b: not _differ(a, b),
    SelectV2=lambda holds, a, b: a if holds else b,
)
# fmt: on
_define(_reduction, Sum=operator.add, Prod=operator.mul, Max=jax.core.max_dim, Min=jax.core.min_dim)
RULES.update(
    Cast=_cast,
    Range=_range,
    BroadcastArgs=lambda _, a, b: np.array(jnp.broadcast_shapes(tuple(a), tuple(b)), object),
    BroadcastGradientArgs=_summed_axes,
    ConcatOffset=_offsets,
    DynamicStitch=_stitch,
)
