import numpy as np
import pytest

from graphwright import ops
from graphwright.ir import Symbolic, TensorType, Unsupported, dtypes
from tests.support.kernels import build, check_op
from tests.support.operands import (
    FLOATS,
    INTEGERS,
    NUMBERS,
    allowed,
    array,
    edge_values,
    sample,
)

NAMES = ["Sum", "Mean", "Prod", "Max", "Min", "All", "Any"]
AXES = [
    ((), []),
    ((5,), 0),
    ((2, 3, 4), []),
    ((2, 3, 4), [-1]),
    ((2, 3, 4), [2, 0]),
    ((2, 1, 3), [1]),
    ((3, 67), [0]),
    ((0, 3), [1]),
]


def index(values):
    return array(values, "i32")


@pytest.mark.parametrize("keep_dims", [False, True])
@pytest.mark.parametrize(("name", "dtype"), [(n, t) for n in NAMES for t in allowed(n, NUMBERS)])
def test_matches_tensorflow(name, dtype, keep_dims):
    for shape, axes in AXES:
        assert check_op(name, sample(shape, dtype), index(axes), keep_dims=keep_dims)
    empty = sample((0, 3), dtype)
    computed = check_op(name, empty, array([0], "i64"), may_decline=True, keep_dims=keep_dims)
    assert computed == (name != "Mean")


@pytest.mark.parametrize("name", NAMES[:5])
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_edge_values(name, dtype):
    for value in edge_values(dtype):
        x = np.ones((2, 9), value.dtype)
        x[0, 3] = x[1, :] = value
        for axis in (0, 1):
            check_op(name, x, index(axis), may_decline=True)


@pytest.mark.parametrize("name", ["Sum", "Mean", "Prod", "Max"])
@pytest.mark.parametrize("dtype", ["f16", "f32", "f64", "i32"])
def test_long_vectors(name, dtype):
    x = sample((1000,), dtype, low=0.99, high=1.01)
    assert check_op(name, x, index(0), may_decline=True) == (dtype != "f16" or name == "Max")


@pytest.mark.parametrize("axes", [[2], [-3], [0, 0], [1, -1]])
def test_bad_axes(axes):
    assert not check_op("Sum", sample((2, 3)), index(axes))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Max", [1, np.nan]),
        ("Min", [0.0, -0.0]),
        ("ArgMax", [1, np.nan]),
        ("ArgMax", [-np.inf, -np.inf]),
        ("Mean", [3e38, 3e38]),
        ("Prod", [1e30, 1e30, 1e-30]),
        ("Cumprod", [1e-30, 1e-30, 1e30]),
    ],
)
def test_order_dependent_results_are_declined(name, values):
    assert not check_op(name, array(values), index(0), may_decline=True)


@pytest.mark.parametrize("name", ["Sum", "Max", "ArgMax"])
def test_uniform_operands_are_computed_unless_huge(name):
    assert check_op(name, np.broadcast_to(array(1.5), (4, 3)), index(0))
    op, operands = build(name, [np.broadcast_to(array(1.5), (2**40,)), index(0)], {})
    with pytest.raises(Unsupported):
        op.compute(*operands)


def test_only_integer_sums_are_exact():
    assert build("Sum", [index([1]), index(0)], {})[0].exact
    assert not build("Sum", [array([1]), index(0)], {})[0].exact


@pytest.mark.parametrize(
    ("shape", "items", "expected"),
    [
        ((3,), (Symbolic(1, (1,)), 2, 3), Symbolic(6, (1,), may_wrap=True)),
        ((2,), (None, 3), None),
        ((2,), (2**16, 2**16), None),
        ((0,), None, 1),
    ],
)
def test_product_of_sizes_is_followed(shape, items, expected):
    sizes, axis = TensorType(dtypes.INT32, shape, items), TensorType(dtypes.INT32, (1,), (0,))
    assert ops.make("Prod", {"T": dtypes.INT32}).infer(sizes, axis).items == (expected,)


@pytest.mark.parametrize("name", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, "bool"])
def test_first_extreme_is_found(name, dtype):
    x = np.tile(sample((3, 2, 9), dtype), (2, 1, 8))
    for axis in (0, 1, -1):
        assert check_op(name, x, index(axis))
    assert check_op(name, x[:0], array(1, "i64"), output_type=dtypes.INT32)
    assert not check_op(name, x[:0], index(0))
    assert not check_op(name, x, index(3))
    for value in edge_values(dtype):
        check_op(name, np.full(5, value), index(0), may_decline=True)


@pytest.mark.parametrize("name", ["Cumsum", "Cumprod"])
@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_scan(name, dtype, exclusive, reverse):
    for shape, axis in [((5,), 0), ((2, 3, 4), -2), ((0, 2), 0), ((0, 2), 1)]:
        assert check_op(
            name, sample(shape, dtype), index(axis), exclusive=exclusive, reverse=reverse
        )
    assert not check_op(name, sample((), dtype), index(0))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(), (0,), (3, 4)])
def test_l2_loss(dtype, shape):
    assert check_op("L2Loss", sample(shape, dtype))
