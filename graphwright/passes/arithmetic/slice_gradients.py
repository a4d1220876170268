"""The gradients of slices that cover a tensor, as those of a recurrent cell's gates do."""

from __future__ import annotations

from graphwright.ir import Value, shapes
from graphwright.ops.slicing import StridedSliceGrad
from graphwright.rewrite import EXACT, Builder, Replacement, rule


@rule("AddN(*terms)", EXACT)
def join_slice_gradients(b: Builder, terms: list[Value]) -> Replacement:
    """A sum of the gradients of adjoining slices  ->  their Concat + 0

    Each term is mostly zeros, which the sum adds to every element. That turns -0.0 into 0.0.
    """
    whole, bands = b.type.shape, list[tuple[int, range, Value]]()
    for term in terms:
        op, bounds = term.node.op, (value.type for value in term.node.inputs[1:4])
        if not (isinstance(op, StridedSliceGrad) and shapes.same(term.type.shape, whole)):
            return None
        if not (b.may_absorb(term) and (band := op.band(whole, *bounds))):
            return None
        bands.append((*band, term.node.inputs[4]))
    if len(bands) < 2 or whole is None:
        return None
    bands.sort(key=lambda band: band[1].start)
    axes, spans, parts = zip(*bands, strict=True)
    edges = [0, *(span.stop for span in spans)]
    if len(set(axes)) > 1 or [*(span.start for span in spans), whole[axes[0]]] != edges:
        return None
    return b.AddV2(b.ConcatV2(parts, b.indices(axes[0])), b.const(0))
