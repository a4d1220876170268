"""Fake quantization. The gradient passes through the rounding, and stops outside the range."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from graphwright.executors.xla import derivatives
from graphwright.executors.xla.arrays import opaque
from graphwright.executors.xla.table import Site, lowers
from graphwright.executors.xla.values import Traced
from graphwright.ops import quantization


def _rounded(x: Traced) -> Traced:
    """Force rounding to float32. Behind a mere barrier, a product would still fuse into a sum."""
    return opaque(jnp.minimum(x, np.finfo(np.float32).max))


def _levels(at: Site, bounds: tuple[Traced, ...]) -> quantization.Levels:
    low, high = at.op.bounds(*bounds)
    at.require((low < high) | ((low == 0) & (high == 0)), "the range is empty")
    return quantization.Levels.of(at.op, low, high, _rounded if bounds else np.asarray)


@lowers(*quantization.FORWARD)
def _fake_quantize(at: Site, x: Traced, *bounds: Traced) -> Traced:
    levels = _levels(at, tuple(map(derivatives.constant, bounds)))
    y = levels.nearest(derivatives.constant(x), at.op.by_division, _rounded)
    low, high = bounds or (0, 0)
    below, above = levels.outside(x)
    return derivatives.straight_through(y, jnp.where(below, low, jnp.where(above, high, x)))


@lowers(*(f"{name}Gradient" for name in quantization.FORWARD))
def _fake_quantize_gradient(at: Site, dy: Traced, x: Traced, *bounds: Traced) -> list[Traced]:
    results: list[Traced] = at.op.shared_out(dy, x, _levels(at, bounds))
    return results
