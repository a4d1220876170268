import pytest

from graphwright.ir import Effect, dtypes
from tests.support.kernels import build, check_op
from tests.support.operands import array, sample


def check_random(name, *inputs, **attrs):
    assert not check_op(name, *inputs, **attrs)
    assert build(name, inputs, attrs)[0].effect is Effect.WRITES


@pytest.mark.parametrize("shape", [[], [0], [2, 3]])
@pytest.mark.parametrize("index_type", ["i32", "i64"])
def test_samples_have_the_stated_shape_and_stay_effectful(shape, index_type):
    sizes = array(shape, index_type)
    for name in ("RandomUniform", "RandomStandardNormal", "TruncatedNormal"):
        check_random(name, sizes, dtype=dtypes.FLOAT16)
    check_random("RandomUniformInt", sizes, array(0, "i64"), array(9, "i64"))


def test_shuffle_keeps_the_shape_but_not_the_items():
    check_random("RandomShuffle", sample((20,), "i32"))
