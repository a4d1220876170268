"""Guesses types that are likely rather than certain. They serve estimates, never rewrites."""

from __future__ import annotations

import numpy as np

from graphwright.ir import Node, Op, Tensor, TensorType, Unsupported, dtypes
from graphwright.ir.shapes import MAX_ITEMS, all_ints
from graphwright.ir.sizes import Types, elements, is_sized
from graphwright.ops.sources import Placeholder
from graphwright.ops.state import Variable


def declared_types(node: Node) -> Types:
    """Return the type that a placeholder or a variable declares; nothing for other nodes."""
    op = node.op
    if not isinstance(op, Placeholder | Variable):
        return []
    declared = TensorType(op.dtype, op.attr("shape").dims)
    is_handle = op.name == "VarHandleOp"
    return [TensorType(dtypes.RESOURCE, (), held=declared) if is_handle else declared]


def with_sizes(known: TensorType, size: int = 1) -> TensorType:
    """Replace unknown sizes by a number, so that all that follows has known sizes too."""
    shape = known.shape and tuple(dim if type(dim) is int else size for dim in known.shape)
    return known._replace(shape=shape)


def with_items(op: Op, inputs: Types, outputs: Types) -> Types:
    """Evaluate the shape arithmetic that inference leaves to constant folding."""
    if not inputs or not op.has_kernel or any(known.ints is None for known in inputs):
        return outputs
    if all(known.ints is not None for known in outputs):
        return outputs
    is_small = all(is_sized(t) and elements(t) <= MAX_ITEMS for t in outputs)
    if not is_small and not op.bounded:
        return outputs
    try:
        arrays = [np.array(t.ints, t.dtype.numpy).reshape(all_ints(t.shape) or ()) for t in inputs]
        with np.errstate(all="ignore"):
            listed = op.outputs_for(*arrays)
        return [Tensor.of(x, known.dtype).type for x, known in zip(listed, outputs, strict=True)]
    except (Unsupported, ValueError, TypeError, IndexError, ArithmeticError):
        return outputs
