"""Ops that measure, make, cut and rearrange tensors."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from graphwright.executors.xla import sizes
from graphwright.executors.xla.arrays import as_traced, ints, is_stated
from graphwright.executors.xla.derivatives import constant
from graphwright.executors.xla.table import Site, lowers, rows, share
from graphwright.executors.xla.values import Ints, NeedsValueError, Operand, Traced
from graphwright.ir import Array, shapes

share("Squeeze", "DiagPart", "SpaceToDepth", "DepthToSpace")
share("ExpandDims", "Transpose", "ConjugateTranspose", "ReverseV2", static=[1])
rows(
    as_traced,
    Pack=lambda at, *parts: jnp.stack(parts, at["axis"]),
    OnesLike=lambda _, x: jnp.full(x.shape, as_traced(np.ones((), x.dtype))),
    Diag=lambda _, x: jnp.diag(x.ravel()).reshape(x.shape * 2),
)
rows(
    as_traced,
    ints,
    BroadcastTo=lambda _, x, shape: jnp.broadcast_to(x, shape),
    Tile=lambda _, x, multiples: jnp.tile(x, multiples),
)
rows(
    ints,
    as_traced,
    Fill=lambda _, shape, value: jnp.full(shape, value),
    Split=lambda at, axis, x: jnp.split(x, at["num_split"], *axis),
)
rows(as_traced, as_traced, ints, Roll=lambda _, x, by, axes: jnp.roll(x, tuple(by.ravel()), axes))


@lowers("Shape", "ShapeN", "Size", "Rank")
def measure(at: Site, *operands: Operand) -> list[Operand]:
    """These stay known at trace time."""
    of_shape: Any = {"Size": math.prod, "Rank": len}.get(at.op.name, tuple)
    return [sizes.tensor(of_shape(getattr(x, "shape", ())), at.dtype()) for x in operands]


@lowers("Reshape")
def _reshape(at: Site, x: Traced, shape: Array) -> Traced:
    if sizes.are_symbolic((*x.shape, *shape.flat)):
        return x.reshape(ints(shape))
    return at.op.run(x, shape)


@lowers("StridedSlice")
def _strided_slice(at: Site, x: Traced, begin: Operand, end: Operand, strides: Ints) -> Traced:
    return x[subscript(at, x.shape, begin, end, strides)]


@lowers("EnsureShape")
def _ensure_shape(at: Site, x: Operand) -> Operand:
    shapes.merge_shapes(at["shape"].dims, x.shape)
    return x


@lowers("Unpack")
def _unpack(at: Site, x: Traced) -> Any:
    shapes.merge(x.shape[at["axis"]], at["num"])
    return jnp.unstack(x, axis=at["axis"])


@lowers("Concat", "ConcatV2")
def _concat(at: Site, *operands: Operand) -> Traced:
    parts = list(operands)
    (axis,) = ints(parts.pop(0 if at.op.name == "Concat" else -1))
    return jnp.concatenate(parts, axis)


@lowers("SplitV")
def _split_unevenly(_: Site, x: Traced, lengths: Ints, axis: int) -> Any:
    rest = x.shape[axis] - sum(lengths) - 1
    return lax.split(x, [rest if size == -1 else size for size in lengths], axis % x.ndim)


@lowers("Slice")
def _slice_box(at: Site, x: Traced, begin: Operand, size: Ints) -> Traced:
    if is_stated(begin) or -1 in size:
        ends = [n if k == -1 else b + k for b, k, n in zip(ints(begin), size, x.shape, strict=True)]
        return lax.slice(x, ints(begin), ends)
    at.require(
        (begin >= 0) & (begin <= sizes.tensor(list(map(operator.sub, x.shape, size)), begin.dtype)),
        "the slice is too large",
    )
    return lax.dynamic_slice(x, list(begin), size)


@lowers("XlaDynamicSlice")
def _dynamic_slice(_: Site, x: Traced, begin: Traced, size: Ints) -> Traced:
    return lax.dynamic_slice(x, list(begin), size, allow_negative_indices=False)


@lowers("XlaDynamicUpdateSlice")
def _dynamic_update(_: Site, x: Traced, update: Traced, begin: Traced) -> Traced:
    return lax.dynamic_update_slice(x, update, list(begin), allow_negative_indices=False)


def subscript(at: Site, shape: Ints, begin: Operand, end: Operand, strides: Ints) -> Any:
    """Decode a strided slice. A position may be traced, as in `x[i]`, but no bound of a span."""
    if is_stated(begin) and is_stated(end):
        index = at.op.index(ints(begin), ints(end), strides)
        if not sizes.are_symbolic((*shape, *ints(begin), *ints(end))):
            np.broadcast_to(False, shape)[index]  # Raises where JAX would clamp a position.
        return index
    zeros = (0,) * len(strides)
    parts = list(at.op.index(*(ints(x) if is_stated(x) else zeros for x in (begin, end)), strides))
    for position, part in enumerate(parts):
        if isinstance(part, slice):
            pairs = zip((part.start, part.stop), (begin, end), strict=True)
            if any(bound is not None and not is_stated(x) for bound, x in pairs):
                raise NeedsValueError(begin, end)
        elif isinstance(part, int):
            parts[position] = index = begin[position]
            before = sum(other is not None for other in parts[:position])
            after = sum(other is not None for other in parts[position:])
            size = shape[-after if any(other is ... for other in parts[:position]) else before]
            at.require((index >= -size) & (index < size), f"an index is outside size {size}")
    return tuple(parts)


@lowers("StridedSliceGrad")
def _strided_slice_gradient(
    at: Site, shape: Ints, begin: Operand, end: Operand, strides: Ints, dy: Traced
) -> Traced:
    return jnp.zeros(shape, dy.dtype).at[subscript(at, shape, begin, end, strides)].set(dy)


@lowers("Pad", "PadV2", "MirrorPad")
def _pad(at: Site, x: Traced, pads: Array, filler: Traced = 0) -> Traced:
    if not x.ndim:
        return x
    if at.op.name == "MirrorPad":
        if (pads > np.array(x.shape, object)[:, None] - (at["mode"] == "REFLECT")).any() and x.size:
            raise ValueError("the padding is wider than what it mirrors")
        return jnp.pad(x, pads, at["mode"].lower())
    return jnp.pad(x, pads, constant_values=constant(filler))


@lowers("OneHot")
def _one_hot(at: Site, where: Traced, depth: int, on: Traced, off: Traced) -> Traced:
    hot = jnp.where(where[..., None] == jnp.arange(depth), constant(on), constant(off))
    return jnp.moveaxis(hot, -1, at["axis"])


@lowers("InvertPermutation")
def _invert_permutation(at: Site, order: Traced) -> Traced:
    at.require(jnp.sort(order) == jnp.arange(order.size), "it is not a permutation")
    return jnp.argsort(order).astype(order.dtype)


@lowers("ReverseSequence")
def _reverse_sequence(at: Site, x: Traced, lengths: Traced) -> Traced:
    axes = at["batch_dim"], at["seq_dim"]
    batch = jnp.moveaxis(x, axes, (0, 1))
    steps = jnp.arange(x.shape[axes[1]])
    at.require((lengths >= 0) & (lengths <= steps.size), f"a length is not in [0, {steps.size}]")
    ends = lengths[:, None]
    order = jnp.where(steps < ends, ends - 1 - steps, steps)
    return jnp.moveaxis(batch[jnp.arange(batch.shape[0])[:, None], order], (0, 1), axes)


@lowers("MatrixBandPart")
def _band(_: Site, x: Traced, below: Traced, above: Traced) -> Traced:
    offsets = jnp.arange(x.shape[-1]) - jnp.arange(x.shape[-2])[:, None]
    inside = ((below < 0) | (-offsets <= below)) & ((above < 0) | (offsets <= above))
    return jnp.where(inside, x, jnp.zeros_like(x))


@lowers("SpaceToBatchND")
def _space_to_batch(_: Site, x: Traced, blocks: Ints, pads: Array) -> Traced:
    count, rest = len(blocks), x.shape[len(blocks) + 1 :]
    x = jnp.pad(x, [(0, 0), *pads.tolist(), *[(0, 0)] * len(rest)])
    counts = [size // block for size, block in zip(x.shape[1:], blocks, strict=False)]
    tiles = x.reshape(
        x.shape[0], *itertools.chain(*zip(counts, blocks, strict=True)), math.prod(rest)
    )
    moved = tiles.transpose(*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2))
    return moved.reshape(x.shape[0] * math.prod(blocks), *counts, *rest)


@lowers("BatchToSpaceND")
def _batch_to_space(_: Site, x: Traced, blocks: Ints, crops: Array) -> Traced:
    count, batch = len(blocks), x.shape[0] // math.prod(blocks)
    counts, rest = x.shape[1 : count + 1], x.shape[count + 1 :]
    tiles = x.reshape(*blocks, batch, *counts, math.prod(rest))
    pairs = itertools.chain(*((count + 1 + axis, axis) for axis in range(count)))
    whole = tiles.transpose(count, *pairs, -1).reshape(
        batch, *map(operator.mul, counts, blocks), *rest
    )
    before, after = zip((0, 0), *crops.tolist(), *[(0, 0)] * len(rest), strict=True)
    return lax.slice(whole, before, list(map(operator.sub, whole.shape, after)))
