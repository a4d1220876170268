"""Which operands encode a ragged tensor, a sparse one, or the features of a tf.Example."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from graphwright.ir import Argument, Array, DType, Op

EXAMPLE_PARSERS = ("ParseExample", "ParseExampleV2", "ParseSingleExample")


class ExampleFeature(NamedTuple):
    """One feature that an op reads from a tf.Example."""

    key: bytes
    dtype: DType
    shape: tuple[int | None, ...]
    """Of one example's values. A list of any length has `(None,)`."""
    output: int
    """The op's output that holds the values."""
    kind: str
    """How the op lays them out: "dense", "sparse" or "ragged"."""


def _positions(op: Op, arguments: tuple[Argument, ...], *endings: str) -> list[int]:
    assert op.signature is not None
    attrs = {**op.signature.defaults, **op.attrs}
    names = [argument.name for argument in arguments for _ in range(argument.count(attrs))]
    return [position for position, name in enumerate(names) if name.endswith(endings)]


def _operands(op: Op, *endings: str) -> list[int]:
    return _positions(op, op.signature.inputs, *endings) if op.signature else []


def _partitions(op: Op, kind: str) -> list[int]:
    kinds = op.attr("row_partition_types") or ()
    pairs = zip(_operands(op, "row_partition_tensors"), kinds, strict=False)
    return [position for position, each in pairs if each == kind]


def row_splits(op: Op) -> list[int]:
    """List the operands that say where each row of a ragged tensor starts."""
    return _operands(op, "splits") + _partitions(op, "ROW_SPLITS") if "Ragged" in op.name else []


def row_ids(op: Op) -> list[int]:
    """List the operands that give, in ascending order, the row of each value."""
    if "Ragged" in op.name:
        return _operands(op, "value_rowids") + _partitions(op, "VALUE_ROWIDS")
    return (
        _operands(op, "segment_ids") if "Segment" in op.name and "Unsorted" not in op.name else []
    )


def sparse_tensors(op: Op) -> list[tuple[int, int]]:
    """List the operands that hold each sparse tensor's coordinates, and its dense shape."""
    if "Sparse" not in op.name:
        return []
    return list(zip(_operands(op, "indices"), _operands(op, "shape", "shapes"), strict=False))


def example_features(op: Op, constant: Callable[[int], Array | None]) -> list[ExampleFeature]:
    """List the features that an op parses, if any. `constant` gives an operand's value."""
    if op.name not in EXAMPLE_PARSERS or op.signature is None:
        return []
    features = []
    for kind in "dense", "sparse", "ragged":
        keys = [key.encode(errors="surrogateescape") for key in op.attr(f"{kind}_keys") or ()]
        for value in map(constant, _operands(op, f"{kind}_keys")):
            if value is None:
                return []
            keys += value.ravel().tolist()
        outputs = _positions(op, op.signature.outputs, f"{kind}_values")
        dense = [shape.dims or () for shape in op.attr("dense_shapes")]
        shapes = dense if kind == "dense" else [(None,)] * len(outputs)
        for key, shape, output in zip(keys, shapes, outputs, strict=False):
            features.append(ExampleFeature(key, op.output_dtypes[output], shape, output, kind))
    return features
