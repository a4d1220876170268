"""The activations that are rows of a table are swept in test_unary."""

import numpy as np
import pytest

from tests.support.kernels import check_op
from tests.support.operands import FLOATS, array, check_edges, edge_values, sample


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("alpha", [0.2, 0.0, -0.5, 1.5])
def test_leaky_relu(dtype, alpha):
    x, dy = sample((3, 23), dtype), sample((3, 23), dtype, seed=1)
    assert check_op("LeakyRelu", x, alpha=alpha)
    assert check_op("LeakyReluGrad", dy, x, alpha=alpha)
    assert not check_op("LeakyReluGrad", dy, x[0], alpha=alpha)
    assert check_edges("LeakyRelu", edge_values(dtype), 1, alpha=alpha) > 0.5
    assert check_edges("LeakyReluGrad", edge_values(dtype), 2, alpha=alpha) > 0.5


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax(name, dtype):
    for shape in [(5,), (3, 1), (2, 3, 9), (0, 4), (4, 0)]:
        assert check_op(name, sample(shape, dtype))
    assert check_op(name, array([[1000, -1000, 992]], dtype))
    assert not check_op(name, sample((), dtype))
    assert not check_op(name, array([np.inf, 0], dtype), may_decline=True)
    assert check_op(name, sample((2, 1000), dtype), may_decline=True) == (dtype in ("f32", "f64"))


@pytest.mark.parametrize("dtype", FLOATS)
def test_cross_entropy(dtype):
    name, logits = "SoftmaxCrossEntropyWithLogits", sample((4, 5), dtype)
    assert check_op(name, logits, sample((4, 5), dtype, seed=1, low=0, high=0.4))
    for shape in [(1, 5), (5,), (4, 3)]:
        assert not check_op(name, logits, sample(shape, dtype), may_decline=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("label_type", ["i32", "i64"])
def test_sparse_cross_entropy(dtype, label_type):
    name, logits = "SparseSoftmaxCrossEntropyWithLogits", sample((3, 5), dtype)
    assert check_op(name, logits, array([4, 0, 2], label_type))
    assert check_op(name, logits[:0], array([], label_type))
    for labels in ([5, 0, 0], [-1, 0, 0], [0, 0]):
        assert not check_op(name, logits, array(labels, label_type))
