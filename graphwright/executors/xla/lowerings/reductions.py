"""Reductions, scans, softmax and the losses built on it."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import lax

from graphwright.executors.xla.arrays import is_float
from graphwright.executors.xla.derivatives import constant, straight_through
from graphwright.executors.xla.table import Site, define, lowers, share
from graphwright.executors.xla.values import Ints, Traced

define(Softmax=jax.nn.softmax, LogSoftmax=jax.nn.log_softmax, L2Loss=lambda x: (x * x).sum() / 2)
share("AccumulateNV2")


@lowers("Sum", "Prod", "Mean", "Max", "Min", "All", "Any")
def _reduce(at: Site, x: Traced, listed: Ints) -> Traced:
    name, keep = at.op.name.lower(), at["keep_dims"]
    if not all(-x.ndim <= axis < x.ndim for axis in listed) and x.ndim:
        raise ValueError(f"the axes {list(listed)} do not fit rank {x.ndim}")
    axes = tuple({axis % x.ndim for axis in listed}) if x.ndim else ()
    count = math.prod(x.shape[axis] for axis in axes)
    if name == "mean" and jnp.issubdtype(x.dtype, jnp.integer):
        total = x.sum(axes, keepdims=keep)
        return lax.div(total, jnp.asarray(max(count, 1), total.dtype)).astype(x.dtype)
    if name in ("max", "min") and not count:
        low, high = (-jnp.inf, jnp.inf) if is_float(x) else (jnp.iinfo(x).min, jnp.iinfo(x).max)
        return getattr(x, name)(axes, keepdims=keep, initial=low if name == "max" else high)
    return getattr(x, name)(axes, keepdims=keep).astype(x.dtype)


@lowers("ArgMax", "ArgMin")
def _place_of_extreme(at: Site, x: Traced, axis: int) -> Traced:
    x = at.op.comparable(x) if is_float(x) else x
    return getattr(x, at.op.name.lower())(axis).astype(at.dtype())


@lowers("Cumsum", "Cumprod")
def _scan(at: Site, x: Traced, axis: int) -> Traced:
    axis, is_sum = axis % x.ndim, at.op.name == "Cumsum"
    if at["exclusive"]:
        shift = (-1, 1, 0) if at["reverse"] else (1, -1, 0)
        pads = [shift if other == axis and x.size else (0, 0, 0) for other in range(x.ndim)]
        x = lax.pad(x, jnp.asarray(not is_sum, x.dtype), pads)
    return (lax.cumsum if is_sum else lax.cumprod)(x, axis, at["reverse"])


@lowers("SoftmaxCrossEntropyWithLogits")
def cross_entropy(_: Site, logits: Traced, labels: Traced) -> list[Traced]:
    """The gradient is the second output, even if the labels do not add up to 1."""
    logits, labels = jnp.broadcast_arrays(logits, labels)
    logs = jax.nn.log_softmax(logits)
    slope = jnp.exp(logs) - labels
    weighted = constant(labels) * logits + labels * constant(logs)
    linear = jax.nn.logsumexp(logits, 1) - weighted.sum(1)
    return [straight_through((labels * -logs).sum(1), linear), slope]


@lowers("SparseSoftmaxCrossEntropyWithLogits")
def _sparse_cross_entropy(at: Site, logits: Traced, labels: Traced) -> list[Traced]:
    chosen = at.within(labels, logits.shape[1])[:, None] == jnp.arange(logits.shape[1])
    logs = jax.nn.log_softmax(logits)
    return [jnp.where(chosen, -logs, 0).sum(1), jnp.exp(logs) - chosen]
