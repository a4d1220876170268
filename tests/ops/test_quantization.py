import numpy as np
import pytest

from tests.support.kernels import check_op
from tests.support.operands import array, sample

RANGES = [(-6.0, 6.0), (-0.37, 1.93), (0.0, 6.0), (0.5, 2.1), (-3.3, -0.2), (-1e-3, 2e-3)]


def near_ties(low, high, num_bits, narrow_range):
    """Each half step and its neighbours, where the order of operations decides the result."""
    steps = 2**num_bits - 1 - narrow_range
    halves = array(np.arange(-2 * steps, 2 * steps) * (high - low) / steps / 2)
    halves = halves[halves != 0]
    around = [np.nextafter(halves, np.float32(end)) for end in (-np.inf, np.inf)]
    return np.concatenate([halves, *around, array([0.0, -0.0, np.inf, -np.inf])])


@pytest.mark.parametrize(("low", "high"), RANGES)
@pytest.mark.parametrize("num_bits", [2, 8, 13])
@pytest.mark.parametrize("narrow_range", [False, True])
def test_every_bit_matches(low, high, num_bits, narrow_range):
    attrs = {"num_bits": num_bits, "narrow_range": narrow_range}
    x = near_ties(low, high, **attrs)
    assert check_op("FakeQuantWithMinMaxArgs", x, min=low, max=high, **attrs)
    assert check_op("FakeQuantWithMinMaxVars", x, array(low), array(high), **attrs)
    columns, bounds = np.tile(x[:, None], 3), (array([low, 0, -1]), array([high, 0, 1]))
    assert check_op("FakeQuantWithMinMaxVarsPerChannel", columns, *bounds, **attrs)


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3, 4)])
@pytest.mark.parametrize("high", [0, 1])
def test_shapes_and_unset_ranges(shape, high):
    assert check_op("FakeQuantWithMinMaxVars", sample(shape), array(-high), array(high))


def test_declines():
    x, name = sample((2, 3)), "FakeQuantWithMinMaxVars"
    assert not check_op("FakeQuantWithMinMaxArgs", x, min=0.0, max=0.0)
    assert not check_op("FakeQuantWithMinMaxArgs", x, num_bits=17)
    assert not check_op(name, x, array(1), array(1), may_decline=True)
    assert not check_op(name, array([np.nan]), array(0), array(1), may_decline=True)
    assert not check_op(name, x, array([0]), array([1]))
    assert not check_op(f"{name}PerChannel", x, array([0]), array([1]))
