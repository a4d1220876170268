"""Stateful random ops. Each node has a stream of its own, as in TensorFlow."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphwright.executors.numpy.kernels.table import stateful_kernel
from graphwright.executors.numpy.state import KernelContext
from graphwright.ir import Array
from graphwright.ops import random


def _start() -> list[Any]:
    entropy = np.random.default_rng().integers(2**32, size=(4, 1), dtype=np.uint32)
    return [np.zeros(2, np.uint32), list(entropy)]


@stateful_kernel(*random.STATEFUL)
def _sample(context: KernelContext, shape: Array, *bounds: Array) -> Array:
    op, held = context.node.op, context.own(_start)
    assert isinstance(op, random.Sample)
    if bounds and bounds[0] >= bounds[1] and shape.all():
        raise ValueError("the lower bound must be below the upper one")
    drawn, held[0] = op.draw_next(held[0], held[1], shape, *bounds)
    return drawn
