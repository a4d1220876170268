"""Non-maximum suppression. A box is two opposite corners: [y1, x1, y2, x2]."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from typing import Any

import numpy as np

from graphwright.ir import Array, Computed, Op, ShapeError
from graphwright.ops import indices
from graphwright.ops.numeric import namespace, widened
from graphwright.ops.registry import register

_Overlaps = Callable[[Any, Any], Array]
"""Takes the positions of one box and of several, and gives how much each of those overlaps it."""


def overlaps(box: Array, others: Array) -> Any:
    """Give the intersection over the union of a box with each of the others."""
    xp = namespace(box, others)
    (low, high), (lows, highs) = (
        (xp.minimum(x[..., :2], x[..., 2:]), xp.maximum(x[..., :2], x[..., 2:]))
        for x in map(widened, (box, others))
    )
    shared = xp.maximum(xp.minimum(high, highs) - xp.maximum(low, lows), 0).prod(-1)
    union = (high - low).prod(-1) + (highs - lows).prod(-1) - shared
    return xp.where(shared > 0, shared / union, 0).astype(box.dtype)


def _hard(overlap_of: _Overlaps, scores: Array, most: int, limit: Any, least: Any) -> Array:
    """Choose the best box, drop those that overlap it by more than the limit, and repeat."""
    left = np.argsort(-scores, kind="stable")
    left, chosen = left[scores[left] > least], list[int]()
    while len(left) and len(chosen) < most:
        chosen.append(left[0])
        left = left[1:][~(overlap_of(left[0], left[1:]) > limit)]
    return np.array(chosen, np.int32)


def _soft(overlap_of: _Overlaps, scores: Array, most: int, sigma: Any, least: Any) -> Array:
    """Overlaps lower the `scores` instead, each when its box comes to the front of the queue."""
    queue = [(-scores[box], box, 0) for box in np.flatnonzero(scores > least).tolist()]
    heapq.heapify(queue)
    chosen = list[int]()
    while queue and len(chosen) < most:
        negated, box, compared = heapq.heappop(queue)
        overlap = overlap_of(box, chosen[compared:][::-1])
        steps = np.cumprod([scores[box], *np.exp(-0.5 / sigma * overlap * overlap)])
        scores[box] = steps[-1]
        if scores[box] == -negated:
            chosen.append(box)
        elif (steps > least).all():
            heapq.heappush(queue, (-scores[box], box, len(chosen)))
    return np.array(chosen, np.int32)


def _among(boxes: Array) -> _Overlaps:
    return lambda box, others: overlaps(boxes[box], boxes[others])


def _require_fraction(limit: Any) -> None:
    if not 0 <= limit <= 1:
        raise ValueError("iou_threshold is not in [0, 1]")


def _padded(x: Array, count: int) -> Array:
    return np.pad(x, [(0, count - len(x))] + [(0, 0)] * (x.ndim - 1))


@register("NonMaxSuppression", *(f"NonMaxSuppressionV{version}" for version in range(2, 6)))
class NonMaxSuppression(Op):
    has_dynamic_size = True

    def check_operands(self, boxes: Array, scores: Array, most: int) -> None:
        """Raise unless there is one score for each box, and `most` is a size."""
        indices.as_size(most)
        if scores.ndim != 1 or boxes.shape != (*scores.shape, 4):
            raise ShapeError("each box needs four coordinates and a score")

    def outputs(self, chosen: Array, scores: Array, count: Array) -> list[Array]:
        """Pick the results that this version gives."""
        return ([chosen], [chosen, count], [chosen, scores, count])[len(self.output_dtypes) - 1]

    def run(
        self,
        boxes: Array,
        scores: Array,
        most: Array,
        limit: Any = None,
        least: Any = -np.inf,
        sigma: Any = 0,
    ) -> Computed:
        self.check_operands(boxes, scores, int(most))
        _require_fraction(limit := self.attr("iou_threshold") if limit is None else limit)
        if not sigma >= 0:
            raise ValueError("soft_nms_sigma is negative")
        if sigma:
            chosen = _soft(_among(boxes), scores := scores.copy(), int(most), sigma, least)
        else:
            chosen = _hard(_among(boxes), scores, int(most), limit, least)
        size = int(most) if self.attr("pad_to_max_output_size") else len(chosen)
        count = np.array(len(chosen), np.int32)
        return self.outputs(_padded(chosen, size), _padded(scores[chosen], size), count)


@register()
class NonMaxSuppressionWithOverlaps(Op):
    has_dynamic_size = True

    def run(self, table: Array, scores: Array, most: Array, limit: Array, least: Array) -> Computed:
        if scores.ndim != 1 or table.shape != scores.shape * 2:
            raise ShapeError("each pair of boxes needs an overlap")
        indices.as_size(int(most))
        return _hard(lambda box, others: table[others, box], scores, int(most), limit, least)


@register()
class CombinedNonMaxSuppression(Op):
    """Suppresses within each class of each image, and keeps the best of all classes."""

    def size(self, boxes: Array, scores: Array, per_class: int, total: int) -> int:
        """Check the operands, and give the number of boxes to which each image is padded."""
        if scores.ndim != 3 or boxes.shape not in ((*scores.shape, 4), (*scores.shape[:2], 1, 4)):
            raise ShapeError("each score needs a box, which all classes may share")
        if min(per_class, total) < 1:
            raise ValueError("the number of boxes to choose must be positive")
        return min(total, per_class * scores.shape[2]) if self.attr("pad_per_class") else total

    def run(
        self, boxes: Array, scores: Array, most: Array, total: Array, limit: Array, least: Array
    ) -> Computed:
        size = self.size(boxes, scores, int(most), int(total))
        _require_fraction(limit)
        boxes = np.broadcast_to(boxes, (*scores.shape, 4))
        table, counts = np.zeros((len(boxes), size, 6), np.float32), np.zeros(len(boxes), np.int32)
        for image, (corners, own) in enumerate(zip(boxes, scores, strict=True)):
            found = [
                (*corners[box, kind], own[box, kind], kind)
                for kind in range(own.shape[1])
                for box in _hard(_among(corners[:, kind]), own[:, kind], int(most), limit, least)
            ]
            best = sorted(found, key=lambda row: -row[4])[:size]
            table[image, : len(best)], counts[image] = np.reshape(best, (-1, 6)), len(best)
        corners = table[..., :4].clip(0, 1) if self.attr("clip_boxes") else table[..., :4]
        return [corners, table[..., 4], table[..., 5], counts]
