from typing import ClassVar

import tensorflow as tf

from tests.support.rules import EDGES, Declines, Fires, RuleTests, given

JOIN = "join_slice_gradients"


def summed(*spans):
    """Each span is a start, a stop and a step on the second axis of a [1, size] tensor."""
    size, terms = max(stop for _, stop, _ in spans), []
    for name, (start, stop, step) in zip("xyz", spans, strict=False):
        gradient = given(name, [EDGES])
        bounds = {"begin": [0, start], "end": [1, stop], "strides": [1, step]}
        terms.append(tf.raw_ops.StridedSliceGrad(shape=[1, size], dy=gradient, **bounds))
    return tf.add_n(terms)


class TestSliceGradients(RuleTests):
    fires: ClassVar = [
        Fires(JOIN, lambda: summed((11, 22, 1), (0, 11, 1)), "AddV2(ConcatV2(y, x, 1), 0.0)"),
    ]
    declines: ClassVar = [
        Declines(JOIN, "a gap", lambda: summed((0, 11, 1), (12, 23, 1))),
        Declines(JOIN, "an overlap", lambda: summed((0, 11, 1), (10, 21, 1))),
        Declines(JOIN, "not from the start", lambda: summed((1, 12, 1), (12, 23, 1))),
        Declines(JOIN, "interleaved", lambda: summed((0, 22, 2), (1, 22, 2))),
    ]
