"""Leaves a function that cannot become a graph to TensorFlow's eager mode, and its gradient too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf

from graphwright.executors.xla.arrays import is_inexact, is_known
from graphwright.executors.xla.values import Traced


def call(
    function: Callable[..., list[Any]], arrays: Sequence[Traced], why: Exception
) -> list[Traced]:
    """Call a function of tensors. Under `jit` or `vmap`, raise the error `why` it is eager."""

    def forward(*arrays: Traced) -> list[Traced]:
        if not all(map(is_known, arrays)):
            raise why
        return [
            jnp.asarray(y.numpy()) for y in function(*(tf.constant(np.asarray(x)) for x in arrays))
        ]

    def backward(arrays: Sequence[Traced], arriving: Sequence[Traced]) -> tuple[Any, ...]:
        moves, arrives = (list(map(is_inexact, each)) for each in (arrays, arriving))

        def pullback(*tensors: Any) -> list[Any]:
            xs, dys = tensors[: len(moves)], tensors[len(moves) :]
            with tf.GradientTape() as tape:
                tape.watch(sources := list(compress(xs, moves)))
                ys = list(compress(function(*xs), arrives))
            # TensorFlow's complex gradients are the conjugates of JAX's.
            dys = tuple(tf.math.conj(tf.cast(dy, y.dtype)) for dy, y in zip(dys, ys, strict=True))
            dxs = tape.gradient(ys, sources, dys, unconnected_gradients="zero")
            return [tf.math.conj(tf.convert_to_tensor(dx)) for dx in dxs]

        found = iter(call(pullback, [*arrays, *compress(arriving, arrives)], why))
        return tuple(next(found) if flag else None for flag in moves)

    run = jax.custom_vjp(forward)
    run.defvjp(lambda *arrays: (run(*arrays), arrays), backward)
    return list(run(*arrays))
