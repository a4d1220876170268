"""Keras models, and SavedModels whose signature is their training step."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

CLASSES, WORDS = 10, 500


def convolutional(size=32, width=32):
    x = images = keras.Input((size, size, 3))
    for factor in 1, 2:
        for _ in range(2):
            x = layers.Conv2D(width * factor, 3, padding="same", use_bias=False)(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        x = layers.MaxPool2D()(x)
    x = layers.Dropout(0.2)(layers.GlobalAveragePooling2D()(x))
    return keras.Model(images, layers.Dense(CLASSES)(x)), keras.optimizers.SGD(0.05, 0.9)


def transformer(length=64, width=128, depth=2):
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(WORDS, width, mask_zero=length is None)(tokens)
    for _ in range(depth):
        attended = layers.MultiHeadAttention(4, width // 4)(x, x)
        x = layers.LayerNormalization()(layers.add([x, layers.Dropout(0.1)(attended)]))
        expanded = layers.Dense(4 * width, "gelu")(x)
        x = layers.LayerNormalization()(layers.add([x, layers.Dense(width)(expanded)]))
    logits = layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x))
    return keras.Model(tokens, logits), keras.optimizers.AdamW(1e-3, global_clipnorm=1.0)


def recurrent(length=48, width=192):
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(WORDS, width // 2, mask_zero=length is None)(tokens)
    x = layers.GRU(width)(layers.LSTM(width, return_sequences=True)(x))
    return keras.Model(tokens, layers.Dense(CLASSES)(x)), keras.optimizers.Adam(1e-3)


def compiled(build, metrics=("accuracy",)):
    keras.utils.set_random_seed(0)
    model, optimizer = build()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=list(metrics), jit_compile=False)
    optimizer.build(model.trainable_variables)
    return model


def specs(model):
    (x,) = model.inputs
    return [tf.TensorSpec(x.shape, x.dtype, "x"), tf.TensorSpec([None], tf.int32, "y")]


def save(model, folder):
    """The default signature trains, and `predict` does not."""
    module = tf.Module()
    module.step = tf.function(lambda x, y: model.train_step((x, y)), input_signature=specs(model))
    module.predict = tf.function(lambda x: {"y": model(x)}, input_signature=specs(model)[:1])
    module.step.get_concrete_function()  # This builds the metrics.
    variables = model.variables + model.optimizer.variables + model.metrics_variables
    module.state = [getattr(variable, "value", variable) for variable in variables]
    signatures = {"serving_default": module.step, "predict": module.predict}
    tf.saved_model.save(module, str(folder), signatures)
    return folder


def batch(spec, rows, seed=0):
    draw, shape = np.random.default_rng(seed), [rows, *(n or 4 + seed for n in spec.shape[1:])]
    x = draw.integers(0, WORDS, shape) if spec.dtype.is_integer else draw.normal(size=shape)
    if spec.shape[1] is None:
        x[::2, -2:] = 0  # Padding, which is masked.
    labels = draw.integers(0, CLASSES, rows, np.int32)
    return {"x": x.astype(spec.dtype.as_numpy_dtype), "y": labels}
