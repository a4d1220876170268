"""Non-maximum suppression. Both sides keep scores above a threshold, and the first of a tie."""

from __future__ import annotations

import numpy as np

from graphwright.ir import Unsupported
from graphwright.ir.dtypes import FLOAT32, INT32
from graphwright.onnx import windows
from graphwright.onnx.arrays import (
    cast,
    full,
    moveaxis,
    reshape,
    size,
    squeeze,
    unsqueeze,
    vector,
)
from graphwright.onnx.table import Site, lowers
from graphwright.onnx.values import Traced, constant, emit, known
from graphwright.onnx.windows import length
from graphwright.ops import names_of
from graphwright.ops.boxes import NonMaxSuppression

_LOWEST = np.finfo(np.float32).min


def _suppressed(boxes: Traced, scores: Traced, most: Traced, *limits: Traced) -> Traced:
    """Give a row of batch, class and box for each box that stays."""
    thresholds = (reshape(cast(x, FLOAT32), [1]) for x in limits)
    boxes, scores = cast(boxes, FLOAT32), cast(scores, FLOAT32)
    return emit.NonMaxSuppression(boxes, scores, vector(most), *thresholds)


@lowers(*names_of(NonMaxSuppression))
def _select(at: Site, boxes: Traced, scores: Traced, most: Traced, *given: Traced) -> list[Traced]:
    overlap = given[0] if given else constant(at["iou_threshold"], FLOAT32)
    least = given[1] if given[1:] else constant(_LOWEST)
    if any(known(sigma) != 0 for sigma in given[2:]):
        raise Unsupported("ONNX has no soft suppression")
    rows = _suppressed(unsqueeze(boxes, 0), unsqueeze(scores, 0, 1), most, overlap, least)
    chosen = emit.Gather(rows, 2, axis=1)
    results, count = [cast(chosen, INT32)], size(chosen, 0)
    results += [emit.Gather(scores, chosen)] if given[2:] else []
    if at["pad_to_max_output_size"]:
        results = [emit.Pad(y, vector(0, vector(most) - count)) for y in results]
    return [*results, cast(squeeze(count, 0), INT32)][: len(at.types)]


@lowers("CombinedNonMaxSuppression")
def _select_in_batches(
    at: Site, boxes: Traced, scores: Traced, per_class: Traced, total: Traced, *limits: Traced
) -> list[Traced]:
    batch, count, classes = (length(scores, axis) for axis in range(3))
    scores, boxes = moveaxis(scores, 2, 1), moveaxis(boxes, 2, 1)
    if is_shared := boxes.shape[1] == 1:
        rows = _suppressed(squeeze(boxes, 1), scores, per_class, *limits)
    else:  # Each class of each image is an entry of the batch.
        boxes = emit.Expand(boxes, vector(1, classes, 1, 1))
        apart = reshape(boxes, [batch * classes, count, 4])
        rows = _suppressed(apart, reshape(scores, [batch * classes, 1, count]), per_class, *limits)
    strides = vector(classes * count if is_shared else count, count, 1)
    places = emit.ReduceSum(rows * strides, axes=[1], keepdims=0)
    kept = emit.Gather(reshape(scores, [-1]), places)
    nothing = full(vector(batch * classes * count), -np.inf, FLOAT32)
    ranked = reshape(emit.ScatterElements(nothing, places, kept), [batch, classes * count])

    most = vector(total)
    if at["pad_per_class"]:
        most = emit.Min(most, vector(per_class) * classes)
    best, order = emit.several("TopK", 2, windows.padded(ranked, [(0, most)], -np.inf, 1), most)
    is_valid, order = best > -np.inf, emit.Min(order, vector(classes * count) - 1)
    boxes = reshape(boxes, [batch, count if is_shared else classes * count, 4])
    sources = unsqueeze(emit.Mod(order, count) if is_shared else order, 2)
    chosen = emit.GatherND(boxes, sources, batch_dims=1)
    return [
        emit.Where(
            unsqueeze(is_valid, 2), emit.Clip(chosen, 0, 1) if at["clip_boxes"] else chosen, 0
        ),
        emit.Where(is_valid, best, 0),
        emit.Where(is_valid, cast(order / count, FLOAT32), 0),
        emit.ReduceSum(cast(is_valid, INT32), axes=[1], keepdims=0),
    ]
