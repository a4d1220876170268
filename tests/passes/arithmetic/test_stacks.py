from typing import ClassVar

import tensorflow as tf

from tests.support.rules import (
    Declines,
    Fires,
    RuleTests,
    floats,
)


def stack(axis=0, shape="static"):
    return tf.stack([floats(name, 2, 3, shape=shape) for name in "xyz"], axis)


def restacked(x, length=-1):
    handle = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=[2])
    return tf.raw_ops.TensorListStack(
        input_handle=handle, element_shape=[2], element_dtype=x.dtype, num_elements=length
    )


class TestStacks(RuleTests):
    fires: ClassVar = [
        Fires("index_into_stack", lambda: stack()[1], "y"),
        Fires("index_into_stack", lambda: stack(shape=None)[-1], "z"),
        Fires("index_into_stack", lambda: stack(1)[:, 0, ...], "x"),
        Fires("index_into_stack", lambda: stack(-1)[..., 1], "y"),
        Fires("index_into_stack", lambda: stack(1)[:, 2:], "ExpandDims(z, 1)"),
        Fires("index_into_stack", lambda: stack()[1:0:-1], "ExpandDims(y, 0)"),
        Fires(
            "slice_of_stack", lambda: tf.slice(stack(1), [0, 2, 0], [2, 1, -1]), "ExpandDims(z, 1)"
        ),
        Fires(
            "slice_of_stack", lambda: tf.slice(stack(-1), [0, 0, 2], [-1] * 3), "ExpandDims(z, 2)"
        ),
        Fires("stack_of_unstacked", lambda: restacked(floats("x", 3, 2)), "x"),
    ]
    declines: ClassVar = [
        Declines(
            "stack_of_unstacked",
            "an unknown length",
            lambda: restacked(floats("x", 3, 2, shape=[None, 2]), 3),
        ),
        Declines("index_into_stack", "another axis", lambda: stack(1)[1]),
        Declines("index_into_stack", "a second index", lambda: stack()[1, 1]),
        Declines("index_into_stack", "a reversed axis", lambda: stack()[1, ::-1]),
        Declines("index_into_stack", "two parts", lambda: stack()[1:]),
        Declines("index_into_stack", "no part", lambda: stack()[3:]),
        Declines("index_into_stack", "a new axis before", lambda: stack(1)[None, 1]),
        Declines("index_into_stack", "a new axis and an ellipsis", lambda: stack(1)[..., 1, None]),
        Declines("index_into_stack", "the last of unknown axes", lambda: stack(-1, None)[1]),
        Declines("index_into_stack", "an ellipsis of unknown axes", lambda: stack(1, None)[..., 1]),
        Declines("slice_of_stack", "two parts", lambda: tf.slice(stack(), [1, 0, 0], [2, 2, 3])),
        Declines(
            "slice_of_stack", "less than a part", lambda: tf.slice(stack(), [1, 1, 0], [1, 1, 3])
        ),
        Declines(
            "slice_of_stack",
            "a batch may be larger",
            lambda: tf.slice(stack(0, [None, 3]), [1, 0, 0], [1, 1, 3]),
        ),
    ]
