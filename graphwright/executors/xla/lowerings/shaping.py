"""Ops that measure, make, cut and rearrange tensors."""

from __future__ import annotations

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from graphwright.executors.xla.derivatives import constant
from graphwright.executors.xla.table import Site, lowers, share
from graphwright.executors.xla.values import (
    Ints,
    NeedsValueError,
    Operand,
    Traced,
    as_traced,
    ints,
    is_known,
)
from graphwright.ir import Array, shapes

share("Squeeze", "DiagPart", "SpaceToDepth", "DepthToSpace")
share("Reshape", "ExpandDims", "Transpose", "ConjugateTranspose", "ReverseV2", static=[1])
share("BatchToSpaceND", static=[1, 2])


@lowers("Shape", "ShapeN", "Size", "Rank")
def measure(at: Site, *operands: Operand) -> list[Array]:
    """These stay known at trace time."""
    of: Any = {"Size": math.prod, "Rank": len}.get(at.op.name, tuple)
    return [np.array(of(getattr(x, "shape", ())), at.op.output_dtypes[0].numpy) for x in operands]


@lowers("EnsureShape")
def ensure_shape(at: Site, x: Operand) -> Operand:
    shapes.merge_shapes(at["shape"].dims, x.shape)
    return x


@lowers("Pack")
def pack(at: Site, *parts: Traced) -> Traced:
    return jnp.stack(parts, at["axis"])


@lowers("Unpack")
def unpack(at: Site, x: Traced) -> Any:
    shapes.merge(x.shape[at["axis"]], at["num"])
    return jnp.unstack(x, axis=at["axis"])


@lowers("Concat", "ConcatV2")
def concat(at: Site, *operands: Operand) -> Traced:
    parts = list(operands)
    (axis,) = ints(parts.pop(0 if at.op.name == "Concat" else -1))
    return jnp.concatenate(parts, axis)


@lowers("Split")
def split(at: Site, axis: int, x: Traced) -> Any:
    return jnp.split(x, at["num_split"], axis)


@lowers("SplitV")
def split_unevenly(_: Site, x: Traced, sizes: Ints, axis: int) -> Any:
    rest = x.shape[axis] - sum(sizes) - 1
    return lax.split(x, [rest if size == -1 else size for size in sizes], axis % x.ndim)


@lowers("Slice")
def slice_box(at: Site, x: Traced, begin: Operand, size: Ints) -> Traced:
    if is_known(begin) or -1 in size:
        ends = [n if k == -1 else b + k for b, k, n in zip(ints(begin), size, x.shape, strict=True)]
        return lax.slice(x, ints(begin), ends)
    at.require(
        (begin >= 0) & (begin + np.array(size) <= np.array(x.shape)), "the slice is too large"
    )
    return lax.dynamic_slice(x, list(begin), size)


def subscript(at: Site, shape: Ints, begin: Operand, end: Operand, strides: Ints) -> Any:
    """Decode a strided slice. A position may be traced, as in `x[i]`, but no bound of a span."""
    if is_known(begin) and is_known(end):
        index = at.op.index(ints(begin), ints(end), strides)
        np.broadcast_to(False, shape)[index]  # Raises where JAX would clamp a position.
        return index
    zeros = (0,) * len(strides)
    parts = list(at.op.index(*(ints(x) if is_known(x) else zeros for x in (begin, end)), strides))
    for position, part in enumerate(parts):
        if isinstance(part, slice):
            pairs = zip((part.start, part.stop), (begin, end), strict=True)
            if any(bound is not None and not is_known(x) for bound, x in pairs):
                raise NeedsValueError(begin, end)
        elif isinstance(part, int):
            parts[position] = index = begin[position]
            before = sum(other is not None for other in parts[:position])
            after = sum(other is not None for other in parts[position:])
            size = shape[-after if any(other is ... for other in parts[:position]) else before]
            at.require((index >= -size) & (index < size), f"an index is outside size {size}")
    return tuple(parts)


@lowers("StridedSlice")
def strided_slice(at: Site, x: Traced, begin: Operand, end: Operand, strides: Ints) -> Traced:
    return x[subscript(at, x.shape, begin, end, strides)]


@lowers("StridedSliceGrad")
def strided_slice_gradient(
    at: Site, shape: Ints, begin: Operand, end: Operand, strides: Ints, dy: Traced
) -> Traced:
    return jnp.zeros(shape, dy.dtype).at[subscript(at, shape, begin, end, strides)].set(dy)


@lowers("Pad", "PadV2", "MirrorPad")
def pad(at: Site, x: Traced, pads: Array, filler: Traced = 0) -> Traced:
    if not x.ndim:
        return x
    if at.op.name == "MirrorPad":
        if (pads > np.array(x.shape)[:, None] - (at["mode"] == "REFLECT")).any() and x.size:
            raise ValueError("the padding is wider than what it mirrors")
        return jnp.pad(x, pads, at["mode"].lower())
    return jnp.pad(x, pads, constant_values=constant(filler))


@lowers("Fill")
def fill(_: Site, shape: Ints, value: Traced) -> Traced:
    return jnp.full(shape, value)


@lowers("OnesLike")
def ones_like(_: Site, x: Traced) -> Traced:
    return jnp.full(x.shape, as_traced(np.ones((), x.dtype)))


@lowers("BroadcastTo")
def broadcast_to(_: Site, x: Traced, shape: Ints) -> Traced:
    return jnp.broadcast_to(x, shape)


@lowers("Tile")
def tile(_: Site, x: Traced, multiples: Ints) -> Traced:
    return jnp.tile(x, multiples)


@lowers("OneHot")
def one_hot(at: Site, where: Traced, depth: int, on: Traced, off: Traced) -> Traced:
    return jnp.moveaxis(
        jnp.where(where[..., None] == jnp.arange(depth), constant(on), constant(off)),
        -1,
        at["axis"],
    )


@lowers("Roll")
def roll(_: Site, x: Traced, shifts: Traced, axes: Ints) -> Traced:
    return jnp.roll(x, tuple(shifts.ravel()), axes)


@lowers("InvertPermutation")
def invert_permutation(at: Site, order: Traced) -> Traced:
    at.require(jnp.sort(order) == jnp.arange(len(order)), "it is not a permutation")
    return jnp.argsort(order).astype(order.dtype)


@lowers("ReverseSequence")
def reverse_sequence(at: Site, x: Traced, lengths: Traced) -> Traced:
    axes = at["batch_dim"], at["seq_dim"]
    rows = jnp.moveaxis(x, axes, (0, 1))
    steps = jnp.arange(x.shape[axes[1]])
    at.require((lengths >= 0) & (lengths <= len(steps)), f"a length is not in [0, {len(steps)}]")
    ends = lengths[:, None]
    order = jnp.where(steps < ends, ends - 1 - steps, steps)
    return jnp.moveaxis(rows[jnp.arange(len(rows))[:, None], order], (0, 1), axes)


@lowers("MatrixBandPart")
def band(_: Site, x: Traced, below: Traced, above: Traced) -> Traced:
    offsets = jnp.arange(x.shape[-1]) - jnp.arange(x.shape[-2])[:, None]
    return jnp.where(
        ((below < 0) | (-offsets <= below)) & ((above < 0) | (offsets <= above)),
        x,
        jnp.zeros_like(x),
    )


@lowers("Diag")
def diagonal_tensor(_: Site, x: Traced) -> Traced:
    return jnp.diag(x.ravel()).reshape(x.shape * 2)


@lowers("MatrixDiagV3")
def matrix_diagonals(
    at: Site, x: Traced, k: Array, rows: Array, columns: Array, filler: Traced
) -> Traced:
    """The op's own kernel shows where each element goes."""
    places = np.arange(x.size, dtype=np.float64).reshape(x.shape)
    where = np.asarray(at.op.compute(places, k, rows, columns, np.array(-1.0)), np.int32)
    return jnp.append(x.ravel(), constant(filler))[where]


@lowers("SpaceToBatchND")
def space_to_batch(_: Site, x: Traced, blocks: Ints, pads: Array) -> Traced:
    count, rest = len(blocks), x.shape[len(blocks) + 1 :]
    x = jnp.pad(x, [(0, 0), *pads.tolist(), *[(0, 0)] * len(rest)])
    sizes = [size // block for size, block in zip(x.shape[1:], blocks, strict=False)]
    tiles = x.reshape(len(x), *itertools.chain(*zip(sizes, blocks, strict=True)), math.prod(rest))
    moved = tiles.transpose(*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2))
    return moved.reshape(len(x) * math.prod(blocks), *sizes, *rest)
