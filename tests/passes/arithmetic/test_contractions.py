from typing import ClassVar

import numpy as np
import tensorflow as tf

from graphwright.rewrite import ROUNDING
from tests.support.graphs import noise
from tests.support.rules import (
    Declines,
    Fires,
    RuleTests,
    batch,
    elsewhere,
    floats,
    given,
)


def swapped(x):
    return tf.linalg.matrix_transpose(x)


def third_version(x, y):
    return tf.raw_ops.BatchMatMulV3(x=x, y=y, Tout=tf.float32)


def complex_matrices(name):
    return given(name, noise(1, 2, 2, 2) + 1j * noise(2, 2, 2, 2), np.complex64)


class TestContractions(RuleTests):
    fires: ClassVar = [
        Fires(
            "transpose_into_matmul",
            lambda: swapped(floats("x", 3, 3)) @ floats("y", 3, 3),
            "MatMul(x, y)",
            ROUNDING,
        ),
        Fires(
            "transpose_into_matmul",
            lambda: tf.matmul(batch("x", 0, 2, 3), swapped(floats("y", 1, 3, 4)), adjoint_b=True),
            "BatchMatMulV2(x, y)",
            ROUNDING,
        ),
        Fires(
            "transpose_into_matmul",
            lambda: (
                swapped(given("x", [[1, 2]], np.int32)) @ swapped(given("y", [[3], [4]], np.int32))
            ),
            "MatMul(x, y)",
        ),
        Fires(
            "transpose_into_matmul",
            lambda: third_version(swapped(floats("x", 2, 3, 3)), floats("y", 2, 3, 3)),
            "BatchMatMulV3(x, y)",
            ROUNDING,
        ),
    ]
    declines: ClassVar = [
        Declines(
            "transpose_into_matmul",
            "the batch moves",
            lambda: tf.transpose(floats("x", 2, 2, 2)) @ floats("y", 2, 2, 2),
        ),
        Declines(
            "transpose_into_matmul",
            "an adjoint conjugates",
            lambda: swapped(complex_matrices("x")) @ complex_matrices("y"),
        ),
        Declines(
            "transpose_into_matmul",
            "another device",
            lambda: elsewhere(lambda: swapped(floats("x", 2, 2))) @ floats("y", 2, 2),
        ),
    ]
