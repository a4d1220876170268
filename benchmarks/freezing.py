"""Turns Keras models and TensorFlow functions into cases, with seeded weights."""

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from benchmarks.cases import Case

RNG = np.random.default_rng(0)


def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
    return (RNG.standard_normal(shape) * scale).astype(np.float32)


def tokens(*shape: int, below: int) -> np.ndarray:
    return RNG.integers(0, below, shape).astype(np.int32)


def look_trained(model, inputs):
    """Fresh biases are 0 and fresh norms are the identity, which would make folding trivial."""
    for weight in model.weights:
        name = getattr(weight, "path", weight.name).rsplit("/", 1)[-1].split(":")[0]
        if name in ("bias", "beta"):
            weight.assign(normal(*weight.shape, scale=0.1))
        elif name == "gamma":
            weight.assign(1 + normal(*weight.shape, scale=0.1))
    norms = [layer for layer in model._flatten_layers() if hasattr(layer, "moving_mean")]
    for layer in norms:
        layer.momentum = 0.0
    if norms:
        batch = [np.concatenate([x, x[:, ::-1] * 0.5, -x, x[:, ::-1] * 2]) for x in inputs]
        model(batch if len(batch) > 1 else batch[0], training=True)
    for layer in norms:
        layer.moving_variance.assign(layer.moving_variance * 2 + 0.1)


def freeze(path, function, inputs: list[np.ndarray]):
    """Freeze with an unknown batch size, as a serving export has."""
    specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype, f"x{i}") for i, x in enumerate(inputs)]
    concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    frozen = convert_variables_to_constants_v2(concrete, lower_control_flow=False)
    feeds, fetches = ([tensor.name for tensor in side] for side in (frozen.inputs, frozen.outputs))
    return Case.save(path, frozen.graph.as_graph_def(), feeds, fetches)


def freeze_keras(path, model, inputs: list[np.ndarray]):
    """A path without a suffix gets the SavedModel, as Keras exports it."""
    look_trained(model, inputs)
    if not path.suffix:
        return model.export(
            str(path), **({"verbose": False} if isinstance(model, keras.Model) else {})
        )
    return freeze(
        path, lambda *xs: model(list(xs) if len(xs) > 1 else xs[0], training=False), inputs
    )


def reseed():
    keras.utils.set_random_seed(0)
    RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state
