"""Gathering, scattering and segments. An index out of range fails the run's check."""

from __future__ import annotations

import functools
from collections.abc import Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphwright.executors.xla import callbacks
from graphwright.executors.xla.arrays import ints, is_float, is_inexact, is_known, known
from graphwright.executors.xla.derivatives import constant, straight_through
from graphwright.executors.xla.table import NO_ROW, Site, lowers
from graphwright.executors.xla.values import Ints, Operand, Traced
from graphwright.ir import Node, Op, Value
from graphwright.ops import counting, names_of, segments
from graphwright.ops.collectives import Communication
from graphwright.ops.families import ADD, DIV, MAX, MIN, MUL, SUB, UPDATE, Combiner
from graphwright.ops.sources import Const
from graphwright.ops.state import SparseOptimizerUpdate, VariableScatter

_METHODS = {UPDATE: "set", ADD: "add", SUB: "subtract", MUL: "multiply", DIV: "divide"}
_METHODS |= {MIN: "min", MAX: "max"}


def combined(x: Traced, where: Any, how: Combiner, updates: Traced) -> Traced:
    """Scatter updates into an array, dropping those that are out of range."""
    return getattr(x.at[where], _METHODS[how])(updates, mode="drop") if x.size else x


def picked(x: Traced, where: tuple[Traced, ...]) -> Traced:
    """Gather the slices at these coordinates, with zeros for those out of range."""
    if x.size:
        return x.at[where].get(mode="fill", fill_value=0)
    return jnp.zeros((*(where[0].shape if where else ()), *x.shape[len(where) :]), x.dtype)


@lowers("Gather", "GatherV2")
def gathered(at: Site, x: Traced, where: Operand, axis: int = 0) -> Traced:
    """Gather along an axis, with the op's batch dimensions."""
    batch_dims = at["batch_dims"] or 0
    batch_dims, axis = batch_dims + where.ndim * (batch_dims < 0), axis % x.ndim
    if not x.size:
        shape = (*x.shape[:axis], *where.shape[batch_dims:], *x.shape[axis + 1 :])
        at.require(np.array(0 in shape), "an index is not in [0, 0)")
        return jnp.zeros(shape, x.dtype)
    take = functools.partial(jnp.take, axis=axis - batch_dims, mode="fill", fill_value=0)
    for _ in range(batch_dims):
        take = jax.vmap(take)
    return take(x, at.within(where, x.shape[axis]))


def coordinates(at: Site, where: Operand, shape: Ints) -> tuple[Traced, ...]:
    """Split N-d indices into one checked array for each axis."""
    return tuple(at.within(where[..., axis], shape[axis]) for axis in range(where.shape[-1]))


@lowers("GatherNd")
def gather_slices(at: Site, x: Traced, where: Operand) -> Traced:
    """Gather the slices whose coordinates are along the last axis of `where`."""
    found = picked(x, coordinates(at, where, x.shape))
    return jnp.broadcast_to(found, where.shape[:-1] + x.shape[where.shape[-1] :])


@lowers(*(f"TensorScatter{how.value}" for how in (UPDATE, ADD, SUB, MIN, MAX)))
def scatter_into(at: Site, x: Traced, where: Operand, updates: Traced) -> Traced:
    """Combine updates into slices of an array, in the way of the op."""
    how = at.op.combiner
    where = where.reshape(-1, 1) if where.ndim < 2 else where
    places = coordinates(at, where, x.shape)
    if how is DIV and not is_inexact(x):
        return _divided(at, x, places[0], updates)
    return _overwritten(x, places, updates) if how is UPDATE else combined(x, places, how, updates)


def _divided(at: Site, x: Traced, rows: Traced, divisors: Traced) -> Traced:
    """Divide integers one row at a time, as JAX's scatter would give floats."""
    at.require(divisors != 0, "integer division by zero")
    divisors = jnp.broadcast_to(divisors, rows.shape + x.shape[1:]).reshape(rows.size, *x.shape[1:])

    def step(x: Traced, item: tuple[Traced, Traced]) -> Any:
        return combined(x, item[0], UPDATE, lax.div(picked(x, item[:1]), item[1])), None

    return lax.scan(step, x, (rows.ravel(), divisors))[0]


def _overwritten(x: Traced, where: Any, updates: Traced) -> Traced:
    """Each update gets the gradient of its position, even if a later one replaces it."""
    y = combined(constant(x), where, UPDATE, constant(updates))
    if not is_inexact(x):
        return y
    cleared = jnp.where(combined(jnp.zeros_like(x, bool), where, UPDATE, True), 0, x)
    return straight_through(y, combined(cleared, where, ADD, updates))


@lowers("ScatterNd")
def _scatter(at: Site, where: Operand, updates: Traced, shape: Ints) -> Traced:
    return scatter_into(at, jnp.zeros(shape, updates.dtype), where, updates)


@lowers("SparseToDense")
def _densify(at: Site, where: Operand, shape: Ints, values: Traced, filler: Traced) -> Traced:
    places = coordinates(at, where.reshape(-1, len(shape)), shape)
    return combined(jnp.full(shape, filler), places, UPDATE, values)


@lowers("DynamicStitch", "ParallelDynamicStitch")
def _stitch(at: Site, *operands: Operand) -> Traced:
    places, parts = list(map(known, operands[: at["N"]])), operands[at["N"] :]
    if any((where < 0).any() for where in places):
        raise IndexError("an index is negative")
    size = max(int(where.max(initial=-1)) for where in places) + 1
    row, order = parts[0].shape[places[0].ndim :], np.concatenate([x.ravel() for x in places])
    rows = [part.reshape(where.size, *row) for where, part in zip(places, parts, strict=True)]
    latest = np.full(size, len(order))  # The last row for a position wins; zeros fill the gaps.
    latest[order] = np.arange(len(order))
    return jnp.concatenate([*rows, jnp.zeros((1, *row), at.dtype())])[latest]


@lowers("TopKV2")
def _top_k(at: Site, x: Traced, k: int) -> list[Traced]:
    places = lax.top_k(jnp.where(x == 0, 0, constant(x)), k)[1]  # XLA ranks -0 below 0.
    return [jnp.take_along_axis(x, places, -1) if k else x[..., :0], places.astype(at.dtype(1))]


def _pinned(size: Value) -> int | None:
    """`tf.math.bincount` clamps the size that the data asks for, and Keras gives equal bounds."""
    bounds = []
    for name in "Minimum", "Maximum":
        if size.node.op.name != name or not isinstance(bound := size.node.inputs[0].node.op, Const):
            return None
        bounds.append(bound.value.array.item())
        size = size.node.inputs[1]
    return bounds[0] if bounds[0] <= bounds[1] else None


@lowers("Bincount", "DenseBincount")
def _histogram(at: Site, x: Traced, bins: Operand, weights: Traced) -> Traced:
    size = _pinned(at.node.inputs[1]) or int(known(bins))
    at.require(x >= 0, counting.NEGATIVE)
    x, rows, batch = at.op.grouped(x)
    blank = jnp.zeros((*(batch or (1,)), size), weights.dtype)
    counts = combined(blank, (rows, x), ADD, at.op.amounts(x, weights))
    return (counts.clip(max=1) if at["binary_output"] else counts).reshape(*batch, size)


def _reduced(at: Site, x: Traced, ids: Traced, count: int, how: Combiner) -> Traced:
    """Rows with a negative id are dropped."""
    at.require(ids < count, f"an id is not below {count}")
    start: Any = how is MUL
    if how in (MAX, MIN):
        extremes = jnp.finfo(x.dtype) if is_float(x) else jnp.iinfo(x.dtype)
        start = extremes.min if how is MAX else extremes.max
    blank = jnp.full((count, *x.shape[ids.ndim :]), start, x.dtype)
    ids = jnp.where(ids < 0, count, ids)
    if how is MUL and is_inexact(x):
        return _products(blank, ids, x)
    if how in (MAX, MIN) and isinstance(at.op, segments.SortedSegments) and is_float(x):
        blank = blank * np.inf
    return combined(blank, ids, how, x)


def _products(ones: Traced, ids: Traced, x: Traced) -> Traced:
    """JAX cannot differentiate a scatter that multiplies."""
    fixed = constant(x)
    y, is_zero = combined(ones, ids, MUL, fixed), fixed == 0
    nonzero = jnp.where(is_zero, 1, fixed)
    zeros = combined(jnp.zeros_like(ones, np.int32), ids, ADD, is_zero.astype(np.int32))
    others = picked(combined(ones, ids, MUL, nonzero), (ids,)) / nonzero
    slopes = jnp.where(picked(zeros, (ids,)) > is_zero, 0, others)
    return straight_through(y, combined(jnp.zeros_like(ones), ids, ADD, slopes * x))


@lowers(*names_of(segments.UnsortedSegments))
def _unsorted_segments(at: Site, x: Traced, ids: Operand, count: int) -> Traced:
    return _reduced(at, x, ids, count, at.op.combiner)


def _require_ascending(at: Site, ids: Operand) -> None:
    at.require(ids[:1] >= 0, "an id is negative")
    at.require(ids[1:] >= ids[:-1], "the ids do not ascend")


@lowers(*names_of(segments.SortedSegments))
def _sorted_segments(at: Site, x: Traced, ids: Operand) -> Traced:
    _require_ascending(at, ids)
    count = max(ints(ids), default=-1) + 1
    sizes = jnp.bincount(jnp.asarray(ids), length=count)
    total = _reduced(at, x, ids, count, at.op.combiner)
    if at.op.is_average:
        total = (total / segments.segment_divisors(at.op.name, sizes, x.ndim)).astype(x.dtype)
    return jnp.where(sizes.reshape(-1, *[1] * (x.ndim - 1)) > 0, total, 0)


@lowers(*names_of(segments.SparseSegments))
def _sparse_segments(at: Site, x: Traced, rows: Traced, ids: Operand, count: int = -1) -> Traced:
    _require_ascending(at, ids)
    count = max(ints(ids), default=-1) + 1 if count < 0 else count
    total = _reduced(at, gathered(at, x, rows), ids, count, ADD)
    sizes = jnp.bincount(jnp.asarray(ids), length=count)
    return (total / segments.segment_divisors(at.op.name, sizes, x.ndim)).astype(x.dtype)


@lowers(*names_of(segments.SparseSegmentsGradient))
def _sparse_segments_gradient(
    at: Site, dy: Traced, rows: Traced, ids: Traced, count: int
) -> Traced:
    ids, rows = at.within(ids, len(dy)), at.within(rows, count)
    shares = dy / segments.segment_divisors(at.op.name, jnp.bincount(ids, length=len(dy)), dy.ndim)
    return _reduced(at, picked(shares, (ids,)).astype(dy.dtype), rows, count, ADD)


@lowers("Unique")
def _unique(at: Site, x: Operand) -> list[Operand]:
    """Optimizers use Unique to sum a sparse gradient's repeated rows.

    The size of its result depends on the data, which XLA cannot compile. But if all that follows
    only updates variables, the result can be padded with rows that update nothing.
    """
    if is_known(x) or not _only_updates(at.node, at.trace.context.fetched):
        return callbacks.on_host(at, [x])
    rows, places = jnp.unique(x, return_inverse=True, size=x.size, fill_value=NO_ROW)
    return [rows, places.astype(at.dtype(1))]


def _only_updates(unique: Node, fetched: Container[Value]) -> bool:
    rows, places = unique.outputs
    parts = [places]  # A replica sums its own part of the gradient.
    parts += (user.outputs[0] for user in places.users if user.op.name == "Slice")
    padded = [rows]
    for value in padded:
        if value in fetched or not value.users:
            return False
        for user in value.users:
            if _ignores_padding(user.op):
                continue
            is_sum = user.op.name == "UnsortedSegmentSum"
            is_sum = is_sum and user.inputs[1] in parts and user.inputs[2] is value
            if not (is_sum or _passes_padding_on(user, value, rows)):
                return False
            padded += [output for output in user.outputs if output not in padded]
    readers = (user for part in parts for user in part.users if user.op.name != "Shape")
    are_sums = (user.outputs[0] in (*parts, *padded) for user in readers)
    return rows.dtype.kind == "int" and not any(x in fetched for x in parts) and all(are_sums)


def _ignores_padding(op: Op) -> bool:
    if isinstance(op, VariableScatter):
        return not op.is_nd and op.combiner in (ADD, SUB)
    return isinstance(op, SparseOptimizerUpdate)


def _passes_padding_on(user: Node, value: Value, rows: Value) -> bool:
    """Whether `user` keeps the padding harmless in the rows, their sums, or their count."""
    name = user.op.name
    if value is rows:
        return name == "Shape"
    if value.dtype.is_float:
        is_linear = name in ("Mul", "Neg", "Square", "Reshape", "Slice", "Shape", "Size")
        return is_linear or isinstance(user.op, Communication)
    is_bound = name in ("Reshape", "Slice") or isinstance(user.op, Communication)
    return user.inputs[0] is not value if is_bound else name in ("StridedSlice", "Mul", "FloorDiv")
