import numpy as np
import pytest

from graphwright.ir import dtypes
from graphwright.ops.elementwise import Gradient, Unary
from graphwright.ops.registry import CLASSES
from tests.support.kernels import build, check_op
from tests.support.operands import NUMBERS, allowed, array, check_edges, edge_values, sample


def cases(family):
    names = [name for name, cls in CLASSES.items() if issubclass(cls, family)]
    return [(name, dtype) for name in names for dtype in allowed(name, NUMBERS)]


@pytest.mark.parametrize(("name", "dtype"), cases(Unary))
def test_function_matches_tensorflow(name, dtype):
    accepted = dtypes.BY_NAME[dtype] in CLASSES[name].accepts
    to_real = name in ("Real", "Imag", "ComplexAbs", "Angle")
    attrs = {"Tout": dtypes.FLOAT64} if to_real and dtype == "c128" else {}
    for shape in [(), (0, 2), (2, 3), (67,)]:
        x = sample(shape, dtype, low=0.1 if name == "Round" else -1.4, high=1.4)
        assert check_op(name, x, may_decline=True, **attrs) == accepted
    share = check_edges(name, edge_values(dtype), 1, **attrs)
    assert share > 0.2 if accepted else share == 0


@pytest.mark.parametrize(("name", "dtype"), cases(Gradient))
def test_gradient_matches_tensorflow(name, dtype):
    accepted = dtypes.BY_NAME[dtype] in CLASSES[name].accepts
    for shape in [(), (0, 2), (2, 3), (67,)]:
        operands = sample(shape, dtype), sample(shape, dtype, seed=1)
        assert check_op(name, *operands, may_decline=True) == accepted
    assert not check_op(name, sample((2, 3), dtype), sample((3,), dtype))
    share = check_edges(name, edge_values(dtype), 2)
    assert share > 0.1 if accepted else share == 0


@pytest.mark.parametrize(
    ("name", "operand", "result"),
    [("Sqrt", 64, 8), ("Rsqrt", 16, 0.25), ("Exp", 0, 1), ("Log", 1, 0), ("Reciprocal", 4, 0.25)],
)
def test_inexact_kernels_give_representable_results_exactly(name, operand, result):
    op, operands = build(name, [array(operand)], {})
    assert not op.exact
    assert op.compute(*operands) == result


def test_exactness_depends_on_the_type():
    assert build("Square", [array(1)], {})[0].exact
    assert not build("Square", [np.complex64(1)], {})[0].exact


def test_parts_of_a_complex_number_keep_its_precision():
    assert not check_op("Real", sample((2,), "c128"), Tout=dtypes.FLOAT32)
