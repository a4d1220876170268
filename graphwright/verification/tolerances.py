"""How far two results may be apart, and how far they are."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from graphwright.ir import Array, DType, Module, dtypes
from graphwright.optimizer.plan import make_plan
from graphwright.options import Options

_ROUNDING = {
    dtypes.BFLOAT16: 1e-1,
    dtypes.FLOAT16: 2e-2,
    dtypes.FLOAT32: 1e-4,
    dtypes.FLOAT64: 1e-9,
}
"""For each precision, from the narrowest."""
_LAST_BIT = {
    dtypes.BFLOAT16: 2**-7,
    dtypes.FLOAT16: 2**-10,
    dtypes.FLOAT32: 2**-23,
    dtypes.FLOAT64: 2**-52,
}
_REAL_PARTS = {dtypes.COMPLEX64: dtypes.FLOAT32, dtypes.COMPLEX128: dtypes.FLOAT64}
_UNSAFE_FACTOR = 10


def narrowest_float(modules: Iterable[Module]) -> DType:
    ops = {
        node.op for module in modules for graph in module.graphs() for node in graph.nodes.values()
    }
    used = {_REAL_PARTS.get(dtype, dtype) for op in ops for dtype in op.output_dtypes}
    return next((dtype for dtype in _ROUNDING if dtype in used), dtypes.FLOAT64)


def last_bit(precision: DType) -> float:
    return _LAST_BIT[precision]


def tolerance(original: Module, other: Module, options: Options) -> float:
    precision = narrowest_float([original, other])
    if options.store_weights == "int8":  # It keeps as many bits of a weight.
        precision = dtypes.BFLOAT16
    changes_types = options.to_float32 or precision is not narrowest_float([original])
    if options.exact and not changes_types and not _sums_in_any_order(original):
        return 0
    is_unsafe = not options.exact and any(step.aggressive for step in make_plan(options).steps)
    return max(_ROUNDING[precision], min(_ROUNDING[precision] * _UNSAFE_FACTOR, 1e-3) * is_unsafe)


def _sums_in_any_order(module: Module) -> bool:
    """TensorFlow's AddN starts from whichever operand it may overwrite."""
    nodes = (node for graph in module.graphs() for node in graph.nodes.values())
    return any(
        n.op.name == "AddN" and len(n.inputs) > 2 and n.outputs[0].dtype.is_float for n in nodes
    )


def is_inexact(x: Array) -> bool:
    return x.dtype.kind in "fc" or x.dtype.name == "bfloat16"


def widened(x: Array) -> Array:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def largest(x: Array) -> float:
    sizes = np.abs(widened(x))
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))


def distance(want: Array, got: Array, scale: float | None = None) -> float:
    """The largest difference, relative to `scale` or to the largest value. Infinite if results
    differ in kind, or where there is nothing to round."""
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        return math.inf
    if not is_inexact(want):
        return 0 if np.array_equal(want, got) else math.inf
    want, got = widened(want), widened(got)
    finite = np.isfinite(want)
    if (
        not np.array_equal(want[~finite], got[~finite], equal_nan=True)
        or not np.isfinite(got[finite]).all()
    ):
        return math.inf
    difference = largest(want[finite] - got[finite])
    scale = largest(want) if scale is None else scale
    return difference and (difference / scale if scale else math.inf)


def zeros_differ(want: Array, got: Array) -> bool:
    if not is_inexact(want) or want.dtype.kind == "c":
        return False
    return bool(((np.signbit(widened(want)) != np.signbit(widened(got))) & (want == 0)).any())


def description(want: Array, got: Array, error: float, allowed: float) -> str:
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        return f"{want.dtype}{list(want.shape)} became {got.dtype}{list(got.shape)}"
    if not error:
        return "a zero changed its sign"
    if is_inexact(want):
        with np.errstate(invalid="ignore"):
            gaps = np.nan_to_num(np.abs(widened(want) - widened(got)), nan=np.inf)
        gaps = np.where((want == got) | (np.isnan(widened(want)) & np.isnan(widened(got))), 0, gaps)
    else:
        gaps = np.asarray(want != got)
    at = np.unravel_index(np.argmax(gaps), gaps.shape)
    place = f" at {list(map(int, at))}" if at else ""
    size = (
        f"; that is {error:.1e} of its scale, and {allowed:.0e} is allowed"
        if error < math.inf
        else ""
    )
    return f"{want[at]} became {got[at]}{place}{size}"
