"""Forms that TensorFlow's CPU kernels run faster, although they may take more nodes."""

from __future__ import annotations

from graphwright.ir import Value, dtypes
from graphwright.rewrite import EXACT, ROUNDING, Builder, Feature, Replacement, algebra, rule

_MANY_CLASSES = 128
_MAX_PARTS = 64


@algebra("SparseSoftmaxCrossEntropyWithLogits(logits, labels)", ROUNDING, needs=Feature.CPU_KERNELS)
def cross_entropy_by_softmax(b: Builder, logits: Value, labels: Value) -> Replacement:
    """Sparse cross-entropy over many classes is computed with LogSoftmax.

    Its kernel takes one element at a time. A bad label fails in the lookups instead.
    """
    if logits.dtype is not dtypes.FLOAT32:
        return None
    count = (logits.type.shape or (None,))[-1]
    if logits.type.rank != 2 or not isinstance(count, int) or not _MANY_CLASSES <= count < 2**20:
        return None
    logs = b.LogSoftmax(logits)
    checked = b.GatherV2(b.indices(range(count)), labels, b.indices(0))
    chosen = b.OneHot(checked, b.indices(count), b.const(1), b.const(0))
    return [b.Neg(b.GatherV2(logs, labels, b.indices(1), batch_dims=1)), b.Sub(b.Exp(logs), chosen)]


@rule("ConcatV2(inner := ConcatV2(*parts, first), *others, axis)", EXACT, needs=Feature.CPU_KERNELS)
def concat_from_parts(
    b: Builder, inner: Value, parts: list[Value], first: Value, others: list[Value], axis: Value
) -> Replacement:
    """A concat that extends another is made from the parts, as in a dense block.

    The inner result's other reader may then overwrite it in place.
    """
    readers = [user for user in inner.users if user is not b.root]
    is_alike = first.type.ints is not None and first.type.ints == axis.type.ints
    if not is_alike or inner.node.role or len(parts) > _MAX_PARTS:
        return None
    is_helped = len(readers) == 1 and readers[0].op.may_overwrite_operand and inner not in others
    return b.ConcatV2([*parts, *others], axis) if is_helped else None
