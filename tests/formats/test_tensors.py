import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

import graphwright
from graphwright.formats import tensors
from graphwright.ir import Tensor, dtypes
from tests.support.graphs import noise, v1
from tests.support.kernels import assert_same_bits

READABLE = [dtype for dtype in dtypes.BY_NAME.values() if dtype.numpy is not None]


def sample(dtype, shape):
    numbers = np.arange(np.prod(shape, dtype=int)).reshape(shape) - 1
    if dtype is dtypes.STRING:
        return np.array([b"\xff%d" % n for n in numbers.flat], object).reshape(shape)
    return np.asarray(numbers * (1 + 2j if dtype.is_complex else 1)).astype(dtype.numpy)


def in_tensorflow(encoded, dtype):
    value = tf.io.parse_tensor(encoded, tf.as_dtype(dtype.code)).numpy()
    return np.asarray(value, dtype.numpy)


@pytest.mark.parametrize("dtype", READABLE, ids=str)
@pytest.mark.parametrize("shape", [(), (1,), (0, 3), (2, 3)], ids=str)
def test_tensors_mean_the_same_to_tensorflow_both_ways(dtype, shape):
    array = sample(dtype, shape)
    theirs = tf.make_tensor_proto(array, tf.as_dtype(dtype.code)).SerializeToString()
    assert_same_bits(tensors.decode(theirs).array, array)
    ours = b"".join(tensors.encode(Tensor.of(array, dtype)))
    assert_same_bits(in_tensorflow(ours, dtype), array)


@pytest.mark.parametrize("values", [[], [-0.0], [1.0, 2.0]])
def test_a_short_list_of_values_is_padded_as_tensorflow_pads_it(values):
    proto = TensorProto(dtype=1, tensor_shape={"dim": [{"size": 5}]}, float_val=values)
    encoded = proto.SerializeToString()
    assert_same_bits(tensors.decode(encoded).array, in_tensorflow(encoded, dtypes.FLOAT32))


def test_a_uniform_tensor_is_stored_as_one_element():
    tensor = Tensor.of(np.broadcast_to(np.float32(-0.0), (1, 100, 100)))
    encoded = b"".join(tensors.encode(tensor))
    assert len(encoded) < 40
    assert_same_bits(in_tensorflow(encoded, dtypes.FLOAT32), tensor.array)


def test_equality_is_by_bits_to_the_last_element():
    assert Tensor.of(np.float32(0.0)) != Tensor.of(np.float32(-0.0))
    assert Tensor.of(np.float32("nan")) == Tensor.of(np.float32("nan"))
    assert Tensor.of(np.int32(1)) != Tensor.of(np.uint32(1))
    long = noise(0, 5000)
    assert Tensor.of(long) == Tensor.of(long.copy())
    assert Tensor.of(long) != Tensor.of(np.append(long[:-1], np.float32(9)))


def test_optimizing_and_saving_never_copies_an_unchanged_weight(tmp_path):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 2000])
        tf.nn.relu(x @ tf.identity(noise(0, 2000, 2000)), name="y")
    data = graph.as_graph_def().SerializeToString()
    graphwright.optimize(data)  # Loads the op table.
    tracemalloc.start()
    graphwright.optimize(data).save(tmp_path / "out.pb")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(data) / 10 < (tmp_path / "out.pb").stat().st_size
