import numpy as np
import pytest

from graphwright import ops
from graphwright.ir import Symbolic, TensorType, dtypes
from graphwright.ops.elementwise import Binary
from graphwright.ops.registry import CLASSES
from tests.support.kernels import assert_same_bits, build, check_op
from tests.support.operands import NUMBERS, allowed, array, check_edges, edge_values, sample

NAMES = [name for name, cls in CLASSES.items() if issubclass(cls, Binary)]
CASES = [(name, dtype) for name in NAMES for dtype in allowed(name, [*NUMBERS, "bool"])]
SHAPES = [((), ()), ((67,), (67,)), ((67,), ()), ((), (67,)), ((3, 1), (2, 1, 4)), ((0, 2), (1,))]
N, M = Symbolic(1, (1,)), Symbolic(1, (2,))


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_matches_tensorflow(name, dtype):
    accepted = dtypes.BY_NAME[dtype] in CLASSES[name].accepts
    attrs = {"Tout": dtypes.COMPLEX128} if (name, dtype) == ("Complex", "f64") else {}
    low = 0.1 if name in ("Pow", "LeftShift", "RightShift") else -2
    for left, right in SHAPES:
        x, y = sample(left, dtype), sample(right, dtype, seed=1, low=low)
        assert check_op(name, x, y, may_decline=True, **attrs) == accepted
    share = check_edges(name, edge_values(dtype), 2, **attrs)
    assert share > 0.05 if accepted else share == 0


@pytest.mark.parametrize("name", [name for name in NAMES if CLASSES[name].commutative] + ["Add"])
def test_commutative_ops_keep_every_bit(name):
    for dtype in allowed(name, ["f32", "i32"]):
        x, y = np.meshgrid(edge_values(dtype), edge_values(dtype))
        op, _ = build(name, [x, y], {})
        assert op.commutative
        with np.errstate(all="ignore"):
            assert_same_bits(op.compute(x, y), op.compute(y, x))


@pytest.mark.parametrize("name", ["Add", "Equal", "NotEqual"])
def test_strings(name):
    words = np.array([b"", b"a", b"a\0"], object)
    assert check_op(name, words, words[:, None])
    assert check_op(name, words[2:].reshape(()), words[2:].reshape(()))
    assert build(name, [words, words], {})[0].commutative == (name != "Add")


@pytest.mark.parametrize(
    ("name", "x", "y"),
    [
        *[(name, [4, 5], [1, 0]) for name in ("Div", "FloorDiv", "TruncateDiv", "FloorMod", "Mod")],
        ("Pow", [2, 2], [1, -1]),
        ("AddV2", [1, 2], [1, 2, 3]),
        ("Equal", [1, 2], [1, 2, 3]),
        ("Mul", np.ones((2, 1) * 3), np.ones((1, 2) * 3)),
    ],
)
def test_what_tensorflow_rejects_is_not_computed(name, x, y):
    assert not check_op(name, array(x, "i32"), array(y, "i32"))


@pytest.mark.parametrize(
    ("name", "x", "y", "dtype"),
    [
        ("Maximum", 0.0, -0.0, "f32"),
        ("Minimum", -0.0, 0.0, "f64"),
        ("FloorDiv", -1e-30, 1e10, "f32"),
        ("LeftShift", 1, 32, "i32"),
        ("RightShift", 1, -1, "i8"),
    ],
)
def test_platform_dependent_results_are_declined(name, x, y, dtype):
    assert not check_op(name, array(x, dtype), array(y, dtype), may_decline=True)


@pytest.mark.parametrize("name", ["Equal", "NotEqual"])
@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 3), (4,), (2, 2)])
def test_tolerated_shape_mismatch(name, shape):
    operands, attrs = [sample((2, 3)), sample(shape)], {"incompatible_shape_error": False}
    assert check_op(name, *operands, **attrs)
    assert not build(name, operands, attrs)[0].elementwise


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("count", [1, 2, 3, 9])
def test_add_n(dtype, count):
    assert check_op("AddN", [sample((2, 19), dtype, seed, low=0) for seed in range(count)])


def test_add_n_does_not_broadcast():
    assert not check_op("AddN", [sample((2, 3)), sample((3,))])


def test_small_powers_are_exact():
    op, operands = build("Pow", [array([2, 10, 4]), array([3, 2, 0.5])], {})
    assert op.compute(*operands).tolist() == [8, 100, 2]


TWICE = Symbolic(2, (1,), may_wrap=True)


@pytest.mark.parametrize(
    ("name", "xs", "ys", "expected"),
    [
        ("Mul", (N, 3, None, N), (2,), (TWICE, 6, None, TWICE)),
        ("Mul", (N, TWICE), (1,), (N, TWICE)),
        ("Mul", (N, N, None, 2**16), (M, -1, 0, 2**15), (Symbolic(1, (1, 2), True), None, 0, None)),
        ("AddV2", (N, N, N, 2**31 - 1), (0, N, 1, 1), (N, TWICE, None, None)),
        ("Add", (1,), (2, N), (3, None)),
        ("Sub", (N, N, 0, None, 2), (N, 0, N, None, 5), (0, N, None, None, -3)),
        ("Sub", (N, Symbolic(3, (1,))), (Symbolic(2, (1,)),), (None, N)),
        ("FloorDiv", (Symbolic(6, (1,)), N, 7, -6), (3,), (Symbolic(2, (1,)), None, 2, -2)),
        ("Div", (N, 4, -7), (N, 0, 2), (None, None, None)),
        ("FloorMod", (Symbolic(6, (1,)), N, -7, 1), (3, 3, 3, 0), (0, None, 2, None)),
        *((name, (TWICE,), (2,), (None,)) for name in ("FloorDiv", "Div", "FloorMod")),
        ("Maximum", (TWICE,), (0,), (None,)),
        ("Maximum", (N, -1, N, 2, None), (0, N, 1, 3, 0), (N, N, None, 3, None)),
    ],
)
def test_sizes_are_followed(name, xs, ys, expected):
    x, y = (TensorType(dtypes.INT32, (len(items),), items) for items in (xs, ys))
    assert ops.make(name, {"T": dtypes.INT32}).infer(x, y).items == expected
