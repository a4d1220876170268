import itertools

import numpy as np
import pytest

from graphwright import ops
from graphwright.ir import Symbolic, TensorType, dtypes
from tests.support.kernels import check_op
from tests.support.operands import COMPLEXES, FLOATS, array, sample

TYPES = [*FLOATS, *COMPLEXES, "i32", "i64"]
FLIPS = list(itertools.product([False, True], repeat=2))


def flipped(x, flip):
    return x.swapaxes(-1, -2) if flip else x


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("flip_a", "flip_b"), FLIPS)
def test_matmul(dtype, flip_a, flip_b):
    for rows, inner, columns in [(2, 3, 4), (1, 5, 1), (9, 67, 17), (2, 0, 3), (0, 2, 3)]:
        a = flipped(sample((rows, inner), dtype), flip_a)
        b = flipped(sample((inner, columns), dtype, seed=1), flip_b)
        assert check_op("MatMul", a, b, transpose_a=flip_a, transpose_b=flip_b)


def test_matmul_edge_values():
    assert check_op("MatMul", array([[2**31 - 1, 5]], "i32"), array([[3], [7]], "i32"))
    assert check_op("MatMul", array([[np.inf, 1], [np.nan, 1]]), array([[0, 1], [1, 1]]))
    assert not check_op("MatMul", sample((2, 3)), sample((2, 3)))
    assert not check_op("MatMul", sample((3,)), sample((3, 2)))
    assert not check_op("MatMul", sample((2, 2), "u16"), sample((2, 2), "u16"))


def test_matmul_keeps_a_symbolic_batch_and_knows_its_rank():
    op, batch = ops.make("MatMul", {"T": dtypes.FLOAT32}), Symbolic(1, (1,))
    weights = TensorType(dtypes.FLOAT32, (3, 4))
    assert op.infer(TensorType(dtypes.FLOAT32, (batch, None)), weights).shape == (batch, 4)
    assert op.infer(TensorType(dtypes.FLOAT32), weights).shape == (None, 4)


@pytest.mark.parametrize("name", ["BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"])
@pytest.mark.parametrize("dtype", ["bf16", "f32", "c64", "i32"])
@pytest.mark.parametrize(("adj_x", "adj_y"), FLIPS)
def test_batch_matmul(name, dtype, adj_x, adj_y):
    attrs = {"adj_x": adj_x, "adj_y": adj_y}
    if name == "BatchMatMulV3":
        attrs["Tout"] = dtypes.BY_NAME[dtype]
    for left, right in [((), ()), ((2, 3), (2, 3)), ((0,), (0,)), ((2, 1), (3,)), ((2,), ())]:
        x = flipped(sample((*left, 2, 3), dtype), adj_x)
        y = flipped(sample((*right, 3, 4), dtype, seed=1), adj_y)
        assert check_op(name, x, y, **attrs) == (left == right or name != "BatchMatMul")


def test_mixed_types_have_a_shape_but_no_kernel():
    x = sample((2, 2), "i8")
    assert not check_op("BatchMatMulV3", x, x, Tout=dtypes.INT32, may_decline=True)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("equation", "operands", "computed"),
    [
        ("ab,bc->ac", [(2, 3), (3, 4)], True),
        ("abc,cde->abde", [(2, 3, 4), (4, 2, 3)], True),
        ("aecd,abcd->acbe", [(2, 3, 2, 4), (2, 5, 2, 4)], True),
        ("...ab,...bc->...ac", [(2, 1, 2, 3), (4, 3, 2)], True),
        ("a...b,b->...a", [(2, 3, 4), (4,)], True),
        ("aA,->Aa", [(2, 3), ()], True),
        ("ii->i", [(3, 3)], True),
        ("ij->", [(2, 3)], True),
        ("ab,bc->ac", [(2, 0), (0, 4)], True),
        ("i->ii", [(3,)], False),
        ("ab,bc->ac", [(2, 1), (3, 4)], False),
        ("ab,bc", [(2, 3), (3, 4)], False),
        ("...a->a", [(2, 3)], False),
    ],
)
def test_einsum(dtype, equation, operands, computed):
    arrays = [sample(shape, dtype, seed) for seed, shape in enumerate(operands)]
    assert check_op("Einsum", arrays, equation=equation, may_decline=True) == computed
