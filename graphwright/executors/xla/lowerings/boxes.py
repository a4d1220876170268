"""Non-maximum suppression. It compiles where its results are padded to a fixed size."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphwright.executors.xla import callbacks
from graphwright.executors.xla.arrays import ints, is_known, known
from graphwright.executors.xla.derivatives import constant
from graphwright.executors.xla.lowerings.indexing import picked
from graphwright.executors.xla.table import NO_ROW, Site, lowers
from graphwright.executors.xla.values import Operand, Traced
from graphwright.ops import names_of
from graphwright.ops.boxes import NonMaxSuppression, overlaps


@functools.partial(jax.jit, static_argnums=0)
def _chosen(most: int, limit: Traced, least: Traced, boxes: Traced, scores: Traced) -> Traced:
    """Give the positions of the boxes that stay, the best first, and then `NO_ROW`."""
    if not scores.size:
        return jnp.full(most, NO_ROW, np.int32)

    def step(is_left: Traced, _: None) -> Any:
        best = jnp.where(is_left, scores, -np.inf).argmax().astype(np.int32)
        stays = is_left & ~(overlaps(boxes[best], boxes) > limit)
        return stays.at[best].set(False), jnp.where(is_left[best], best, np.int32(NO_ROW))

    return lax.scan(step, scores > least, length=most)[1]


def _require_fraction(at: Site, limit: Operand) -> None:
    at.require((limit >= 0) & (limit <= 1), "iou_threshold is not in [0, 1]")


@lowers(*names_of(NonMaxSuppression))
def _suppress(at: Site, *operands: Operand) -> list[Operand]:
    is_hard = all(is_known(sigma) and known(sigma) == 0 for sigma in operands[5:])
    if not (at["pad_to_max_output_size"] and is_hard):
        return callbacks.on_host(at, operands)
    boxes, scores, limit, least = map(jnp.asarray, (*operands[:2], *operands[3:5]))
    at.op.check_operands(boxes, scores, most := ints(operands[2])[0])
    _require_fraction(at, limit)
    chosen = _chosen(most, *map(constant, (limit, least, boxes, scores)))
    is_valid = chosen != NO_ROW
    results = jnp.where(is_valid, chosen, 0), picked(scores, (chosen,)), is_valid.sum(dtype="i4")
    return list(at.op.outputs(*results))


@lowers("CombinedNonMaxSuppression")
def _suppress_by_class(
    at: Site, boxes: Traced, scores: Traced, most: int, total: int, limit: Traced, least: Traced
) -> list[Traced]:
    size, most = at.op.size(boxes, scores, most, total), min(most, scores.shape[1])
    _require_fraction(at, limit)
    choose = jax.vmap(functools.partial(_chosen, most, constant(limit), constant(least)), 1)

    def of_image(boxes: Traced, scores: Traced) -> list[Traced]:
        rows = jnp.append(choose(constant(boxes), constant(scores)), np.full(size, NO_ROW, "i4"))
        kinds = jnp.arange(len(rows)) // max(most, 1)
        best = jnp.argsort(jnp.where(rows == NO_ROW, np.inf, -picked(scores, (rows, kinds))))[:size]
        where, is_valid = (rows[best], kinds[best]), rows[best] != NO_ROW
        corners = picked(boxes, where).clip(0, 1) if at["clip_boxes"] else picked(boxes, where)
        classes = (where[1] * is_valid).astype(np.float32)
        return [corners, picked(scores, where), classes, is_valid.sum(dtype="i4")]

    return list(jax.vmap(of_image)(jnp.broadcast_to(boxes, (*scores.shape, 4)), scores))
