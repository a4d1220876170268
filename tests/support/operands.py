"""Operands for the arithmetic ops' tests, and a sweep over the values that kernels get wrong."""

import itertools

import ml_dtypes
import numpy as np

from graphwright.ir import Unsupported, dtypes
from graphwright.ops.signatures import signature
from tests.support.kernels import assert_close, assert_same_bits, build, in_tensorflow

FLOATS = ["f16", "bf16", "f32", "f64"]
INTEGERS = ["i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"]
COMPLEXES = ["c64", "c128"]
NUMBERS = FLOATS + INTEGERS + COMPLEXES

_SHORTER_THAN_A_VECTOR = 3


def array(values, dtype="f32"):
    return np.asarray(values).astype(dtypes.BY_NAME[dtype].numpy)


def sample(shape, dtype="f32", seed=0, low=-2.0, high=2.0):
    """Ordinary values. Integers are never zero."""
    random, kind = np.random.default_rng(seed), dtypes.BY_NAME[dtype].kind
    values = random.uniform(low, high, shape)
    if kind == "bool":
        return np.asarray(values > (low + high) / 2)
    if kind == "complex":
        values = values + 1j * random.uniform(low, high, shape)
    elif kind != "float":
        values = np.ceil(np.abs(values) * 3) * (np.sign(values) if kind == "int" else 1)
    return array(values, dtype)


def allowed(name, candidates):
    """The types that an op's signature takes, whether or not there is a kernel for them."""
    definition = signature(name)
    if "T" not in definition.attr_kinds:
        return ["bool"]
    types = definition.allowed.get("T")
    return [dtype for dtype in candidates if not types or dtypes.BY_NAME[dtype] in types]


def edge_values(dtype):
    found = dtypes.BY_NAME[dtype]
    if found.kind == "bool":
        return np.array([False, True])
    if found.is_integer:
        low, high = np.iinfo(found.numpy).min, np.iinfo(found.numpy).max
        values = {0, 1, 2, 7, high - 1, high, low, low + 1} | ({-1, -3} if low else set())
        return np.array(sorted(values), found.numpy)
    if found.is_complex:
        parts = [0.0, -0.0, 1.5, -2.0, 1e30, np.inf, np.nan]
        return array([complex(*pair) for pair in itertools.product(parts, parts[1::2])], dtype)
    limits = ml_dtypes.finfo(found.numpy)
    sizes = [0.0, float(limits.tiny) * 4, 0.375, 0.5, 1, 2.5, 6, 100, float(limits.max), np.inf]
    return array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)


def _has_denormal(x):
    found = dtypes.from_numpy(x.dtype)
    if found.is_complex:
        return _has_denormal(x.real) or _has_denormal(x.imag)
    return found.is_float and ((x != 0) & (abs(x) < ml_dtypes.finfo(x.dtype).tiny)).any()


def _computed(op, operands):
    """Our result, or None where the folder would leave the op alone."""
    try:
        with np.errstate(all="ignore"):
            result = np.asarray(op.compute(*operands))
            return None if _has_denormal(result) else result
    except (Unsupported, ValueError, ArithmeticError):
        return None


def check_edges(name, values, arity, **attrs):
    """Compare an element-wise op on each combination of values that our kernel takes.

    They run as one long vector and in short pieces, which TensorFlow handles with different code.
    Returns the share of combinations that was compared.
    """
    grid = [axis.ravel() for axis in np.meshgrid(*[values] * arity)]
    op, _ = build(name, grid, attrs)
    size = len(grid[0])
    taken = [i for i in range(size) if _computed(op, [x[i : i + 1] for x in grid]) is not None]
    step = _SHORTER_THAN_A_VECTOR
    pieces = [taken[i : i + step] for i in range(0, len(taken), step)]
    is_float = dtypes.from_numpy(values.dtype).is_float
    for chosen in filter(None, [taken * 17, *(pieces if is_float else [])]):
        operands = [x[chosen] for x in grid]
        want = in_tensorflow(name, operands, attrs)
        assert want is not None, "TensorFlow rejects these operands, but the kernel took them"
        try:
            (assert_same_bits if op.exact else assert_close)(_computed(op, operands), want[0])
        except AssertionError as error:
            error.add_note(f"operands: {[x[: len(taken)] for x in operands]}")
            raise
    return len(taken) / size
