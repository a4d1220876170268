"""Gathering, scattering and segments. An index out of range reads zero and writes nothing."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from graphwright.executors.xla.table import Site, lowers
from graphwright.executors.xla.values import Ints, Operand, Traced, ints, is_float, known
from graphwright.ops.segments import SPARSE, segment_divisors

_METHODS = {"Update": "set", "Add": "add", "Sum": "add", "Mean": "add", "Sub": "subtract"}
_METHODS |= {"Mul": "multiply", "Prod": "multiply", "Div": "divide", "Min": "min", "Max": "max"}


def combined(x: Traced, where: Any, how: str, updates: Traced) -> Traced:
    return getattr(x.at[where], _METHODS[how])(updates, mode="drop")


def gathered(at: Site, x: Traced, where: Traced, axis: int) -> Traced:
    batch_dims = at["batch_dims"] or 0
    batch_dims, axis = batch_dims + where.ndim * (batch_dims < 0), axis % x.ndim
    take = functools.partial(jnp.take, axis=max(axis - batch_dims, 0), mode="fill", fill_value=0)
    for _ in range(batch_dims):
        take = jax.vmap(take)
    return take(x, at.within(where, x.shape[max(axis, batch_dims)]))


def coordinates(at: Site, where: Traced, shape: Ints) -> tuple[Traced, ...]:
    return tuple(at.within(where[..., axis], shape[axis]) for axis in range(where.shape[-1]))


@lowers("Gather", "GatherV2")
def gather(at: Site, x: Traced, where: Traced, axis: int = 0) -> Traced:
    return gathered(at, x, where, axis)


@lowers("GatherNd")
def gather_slices(at: Site, x: Traced, where: Traced) -> Traced:
    found = x.at[coordinates(at, where, x.shape)].get(mode="fill", fill_value=0)
    return jnp.broadcast_to(found, where.shape[:-1] + x.shape[where.shape[-1] :])


@lowers(*(f"TensorScatter{how}" for how in ("Update", "Add", "Sub", "Min", "Max")))
def scatter_into(at: Site, x: Traced, where: Traced, updates: Traced) -> Traced:
    how = at.op.name.partition("Scatter")[2].removeprefix("Nd") or "Add"
    where = where.reshape(-1, 1) if where.ndim < 2 else where
    return combined(x, coordinates(at, where, x.shape), how, updates)


@lowers("ScatterNd")
def scatter(at: Site, where: Traced, updates: Traced, shape: Ints) -> Traced:
    return scatter_into(at, jnp.zeros(shape, updates.dtype), where, updates)


@lowers("SparseToDense")
def densify(at: Site, where: Traced, shape: Ints, values: Traced, filler: Traced) -> Traced:
    places = coordinates(at, where.reshape(-1, len(shape)), shape)
    return combined(jnp.full(shape, filler), places, "Update", values)


@lowers("DynamicStitch", "ParallelDynamicStitch")
def stitch(at: Site, *operands: Operand) -> Traced:
    places, parts = list(map(known, operands[: at["N"]])), operands[at["N"] :]
    size = max(int(where.max(initial=-1)) for where in places) + 1
    result = jnp.zeros((size, *parts[0].shape[places[0].ndim :]), at.dtype())
    for where, part in zip(places, parts, strict=True):
        result = result.at[where].set(part)
    return result


@lowers("TopKV2")
def top_k(at: Site, x: Traced, k: int) -> list[Traced]:
    values, places = lax.top_k(x, k)
    return [values, places.astype(at.dtype(1))]


def _reduced(at: Site, x: Traced, ids: Traced, count: int, how: str) -> Traced:
    """Rows with a negative id are dropped."""
    at.require(ids < count, f"an id is not below {count}")
    extremes = jnp.finfo(x.dtype) if is_float(x) else jnp.iinfo(x.dtype) if how[0] == "M" else None
    start = getattr(extremes, {"Max": "min", "Min": "max"}.get(how, ""), int(how == "Prod"))
    blank = jnp.full((count, *x.shape[ids.ndim :]), start, x.dtype)
    return combined(blank, jnp.where(ids < 0, count, ids), how, x)


@lowers(*(f"UnsortedSegment{how}" for how in ("Sum", "Prod", "Max", "Min")))
def unsorted_segments(at: Site, x: Traced, ids: Traced, count: int) -> Traced:
    return _reduced(at, x, ids, count, at.op.name.removeprefix("UnsortedSegment"))


@lowers("SegmentSum", "SegmentMean", "SegmentMax", "SegmentMin")
def sorted_segments(at: Site, x: Traced, ids: Operand) -> Traced:
    count = max(ints(ids), default=-1) + 1
    sizes = jnp.bincount(jnp.asarray(ids), length=count)
    total = _reduced(at, x, ids, count, at.op.name.removeprefix("Segment"))
    if at.op.name == "SegmentMean":
        total = (total / segment_divisors(at.op.name, sizes, x.ndim)).astype(x.dtype)
    return jnp.where(sizes.reshape(-1, *[1] * (x.ndim - 1)) > 0, total, 0)


@lowers(*SPARSE, *(f"{name}WithNumSegments" for name in SPARSE))
def sparse_segments(at: Site, x: Traced, rows: Traced, ids: Operand, count: int = -1) -> Traced:
    count = max(ints(ids), default=-1) + 1 if count < 0 else count
    total = _reduced(at, gathered(at, x, rows, 0), ids, count, "Sum")
    divisors = segment_divisors(at.op.name, jnp.bincount(jnp.asarray(ids), length=count), x.ndim)
    return (total / divisors).astype(x.dtype)


@lowers(*(f"{name}Grad" for name in SPARSE))
def sparse_segments_gradient(at: Site, dy: Traced, rows: Traced, ids: Traced, count: int) -> Traced:
    shares = dy / segment_divisors(at.op.name, jnp.bincount(ids, length=len(dy)), dy.ndim)
    return _reduced(at, shares[ids].astype(dy.dtype), rows, count, "Sum")
