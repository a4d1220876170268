"""Inputs that each replica takes from its core's infeed queue, in place of feeds."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphwright.formats import wire
from graphwright.ir import DType, Op, ShapeAttr, Value, dtypes
from graphwright.support.errors import InputError
from graphwright.tpu import options
from graphwright.tpu.editing import GraphEditor

_Sizes = tuple[int, ...]
_TYPES = (
    *(dtypes.FLOAT32, dtypes.BFLOAT16, dtypes.COMPLEX64, dtypes.BOOL),
    *(dtypes.INT8, dtypes.UINT8, dtypes.INT32, dtypes.UINT32, dtypes.INT64),
)
# The kinds of XLA's OpSharding message, as encoded in its first field, and its other fields.
_ONE_CORE, _TUPLE, _TILED = b"\x08\x01", b"\x08\x02", b"\x08\x03"
_TILES, _CORES, _ELEMENTS = 3, 4, 5


class InfeedQueue(NamedTuple):
    """What TensorFlow's `InfeedQueue` says of its elements. Shapes are of all shards together."""

    tuple_types: Sequence[Any]
    tuple_shapes: Sequence[Any]
    shard_dimensions: Sequence[int] | None = None


class Infeed:
    """A queue, as one of `count` replicas sees it."""

    def __init__(self, queue: Any, count: int) -> None:
        if not all(hasattr(queue, field) for field in InfeedQueue._fields):
            raise options.wrong_kind("infeed_queue", "an InfeedQueue", queue)
        types, shapes = queue.tuple_types, queue.tuple_shapes
        axes = queue.shard_dimensions or [0] * len(types or ())
        if not types or not shapes or not len(types) == len(shapes) == len(axes):
            raise InputError("the infeed queue must state the type and the shape of each element")
        self._queue, self._count = queue, count
        self.types = tuple(map(_dtype, types))
        self._wholes = [_sizes(shape) for shape in shapes]
        self._axes = [getattr(axis, "value", axis) or 0 for axis in axes]
        # TensorFlow's queues have no public names for these.
        self.name: str = getattr(queue, "_name", "InfeedQueue")
        self._partitions: int = getattr(queue, "_number_of_partitions", 1)
        self._tilings: Sequence[Any] | None = getattr(queue, "_input_partition_dims", None)

    def dequeue(self, editor: GraphEditor, placeholders: Sequence[Value], are_whole: bool) -> Op:
        """Make the op that stands for the placeholders: each a shard, or `are_whole`, maybe all."""
        shapes, tilings = [], []
        elements = zip(placeholders, self.types, self._wholes, self._axes, strict=True)
        for value, dtype, whole, axis in elements:
            shape = list(whole)
            if self._count > 1 or self._partitions > 1:
                if not -len(whole) <= axis < len(whole) or whole[axis] % self._count:
                    raise InputError(
                        f"the infeed queue cannot split {shape} {self._count} ways on axis {axis}"
                    )
                shape[axis] = whole[axis] // self._count * self._partitions
                tilings.append([1] * len(whole))
                tilings[-1][axis] = self._partitions
            dims = editor.declared_dims(value)
            if value.dtype is not dtype or not (
                _fits(shape, dims) or (are_whole and _fits(whole, dims))
            ):
                declared = f"{value.dtype}{'' if dims is None else list(dims)}"
                raise InputError(
                    f"{value.node.name!r} is {declared}, "
                    f"but the infeed queue gives each replica {dtype}{shape}"
                )
            shapes.append(ShapeAttr(tuple(shape)))
        attrs: dict[str, Any] = {"dtypes": self.types, "shapes": tuple(shapes)}
        if self._tilings or self._partitions > 1:
            attrs["_XlaSharding"] = _tuple_sharding(self._tilings or tilings)
        return editor.ops.get("InfeedDequeueTuple", attrs)

    def freeze(self) -> None:
        """Tell a queue of TensorFlow's how many shards its enqueue ops must make."""
        if hasattr(self._queue, "set_number_of_shards"):
            try:
                self._queue.set_number_of_shards(self._count)
                self._queue.freeze()
            except ValueError as error:
                raise InputError(f"the infeed queue does not fit: {error}") from None


def _dtype(given: Any) -> DType:
    code = getattr(given, "as_datatype_enum", None)
    try:
        found = dtypes.from_code(code) if code else dtypes.from_numpy(np.dtype(given))
    except (KeyError, TypeError):
        found = dtypes.UNKNOWN
    if found not in _TYPES:
        raise InputError(f"an infeed queue cannot hold {given!r}, only {_TYPES}")
    return found


def _sizes(shape: Any) -> _Sizes:
    if (dims := options.dims(shape)) is None or None in dims:
        raise InputError(f"an infeed queue needs shapes that are fully known, not {shape}")
    return tuple(size or 0 for size in dims)


def _fits(shape: Sequence[int], dims: options.Dims | None) -> bool:
    return dims is None or (
        len(dims) == len(shape) and all(d in (None, n) for d, n in zip(dims, shape, strict=True))
    )


def _tuple_sharding(tilings: Iterable[Sequence[int] | None]) -> str:
    """Encode how the elements lie on the cores of a replica. None is a copy on each."""
    elements = (wire.delimited(_ELEMENTS, b"" if x is None else _sharding(x)) for x in tilings)
    return (_TUPLE + b"".join(elements)).decode(errors="surrogateescape")


def _sharding(tiles: Sequence[int]) -> bytes:
    def packed(field: int, numbers: Iterable[int]) -> bytes:
        return wire.delimited(field, b"".join(map(wire.varint, numbers)))

    cores = math.prod(tiles)
    head = _ONE_CORE + packed(_TILES, [1]) if cores == 1 else _TILED + packed(_TILES, tiles)
    return head + packed(_CORES, range(cores))
