"""The models: five convolutional, two transformers, an LSTM, a recommender, two training steps."""

import keras
import tensorflow as tf
import tf_keras

from benchmarks.cases import FOLDER, NAMES, Case
from benchmarks.freezing import freeze, freeze_keras, normal, reseed, tokens

v1 = tf.compat.v1
L = keras.layers


def application(factory, size: int = 224):
    def build(path):
        model = factory(weights=None, input_shape=(size, size, 3), classifier_activation=None)
        return freeze_keras(path, model, [normal(1, size, size, 3)])

    return build


def keras_encoder(path, width: int = 256, layers: int = 4):
    ids = keras.Input((128,), dtype="int32")
    x = L.Embedding(8000, width)(ids)
    for _ in range(layers):
        x = L.LayerNormalization()(x + L.MultiHeadAttention(4, width // 4, dropout=0.1)(x, x))
        x = L.LayerNormalization()(x + L.Dense(width)(L.Dense(4 * width, activation="gelu")(x)))
    model = keras.Model(ids, L.Dense(8)(L.GlobalAveragePooling1D()(x)))
    return freeze_keras(path, model, [tokens(1, 128, below=8000)])


def decoder(ids, weight, width: int, layers: int, length: int):
    """A GPT-style stack written with plain ops; `weight(array)` makes each parameter."""

    def dense(x, out):
        kernel = weight(normal(x.shape[-1], out, scale=x.shape[-1] ** -0.5))
        return tf.tensordot(x, kernel, 1) + weight(normal(out, scale=0.1))

    def norm(x):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        scaled = (x - mean) * tf.math.rsqrt(variance + 1e-5)
        return scaled * weight(1 + normal(width, scale=0.1)) + weight(normal(width, scale=0.1))

    def heads(x):
        return tf.transpose(tf.reshape(x, [tf.shape(x)[0], length, 4, width // 4]), [0, 2, 1, 3])

    x = tf.gather(weight(normal(2000, width)), ids) + weight(normal(length, width))
    for _ in range(layers):
        h = norm(x)
        q, k, v = (heads(dense(h, width)) for _ in range(3))
        scores = tf.matmul(q, tf.transpose(k, [0, 1, 3, 2])) / tf.sqrt(float(width // 4))
        mask = tf.linalg.band_part(tf.ones([length, length]), -1, 0)
        mixed = tf.matmul(tf.nn.softmax(scores * mask - 1e4 * (1 - mask)), v)
        x += dense(tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, length, width]), width)
        h = dense(norm(x), 4 * width)
        x += dense(0.5 * h * (1 + tf.tanh(0.7978846 * (h + 0.044715 * tf.pow(h, 3.0)))), width)
    return dense(norm(x), 2000)


def plain_decoder(path):
    return freeze(
        path, lambda ids: decoder(ids, tf.constant, 256, 6, 64), [tokens(1, 64, below=2000)]
    )


def decoder_training(layers: int):
    def build(path):
        with tf.Graph().as_default() as graph:
            ids = v1.placeholder(tf.int32, [None, 32], "ids")
            logits = decoder(ids, tf.Variable, 64, layers, 32)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(ids, logits))
            with tf.control_dependencies([v1.train.MomentumOptimizer(0.01, 0.9).minimize(loss)]):
                tf.identity(loss, "loss")
            v1.global_variables_initializer()
        return Case.save(path, graph.as_graph_def(), ["ids:0"], ["loss:0", "init"])

    return build


def lstm(path):
    ids = keras.Input((80,), dtype="int32")
    x = L.LSTM(128)(L.LSTM(128, return_sequences=True)(L.Embedding(8000, 128)(ids)))
    return freeze_keras(path, keras.Model(ids, L.Dense(8)(x)), [tokens(1, 80, below=8000)])


def recommender(path):
    ids, numbers = keras.Input((60,), dtype="int32"), keras.Input((13,))
    parts = [L.Embedding(1000, 16)(ids[:, column]) for column in range(60)]
    x = base = L.Concatenate()([*parts, L.Dense(16, activation="relu")(numbers)])
    for _ in range(2):
        x = base * L.Dense(x.shape[-1])(L.Dense(32, use_bias=False)(x)) + x
    for width in (256, 128):
        x = L.Dropout(0.1)(L.Dense(width, activation="relu")(x))
    model = keras.Model([ids, numbers], L.Dense(4)(x))
    return freeze_keras(path, model, [tokens(16, 60, below=1000), normal(16, 13)])


MODELS = {
    "resnet50": application(keras.applications.ResNet50),
    "mobilenet_v2": application(keras.applications.MobileNetV2),
    "efficientnet_b0": application(keras.applications.EfficientNetB0),
    "densenet121_keras2": application(tf_keras.applications.DenseNet121),
    "inception_v3_keras2": application(tf_keras.applications.InceptionV3),
    "keras_encoder": keras_encoder,
    "plain_decoder": plain_decoder,
    "lstm": lstm,
    "recommender": recommender,
    "training_4_layers": decoder_training(4),
    "training_40_layers": decoder_training(40),
}
assert tuple(MODELS) == NAMES


def case(name):
    """The model, built on first use."""
    path = FOLDER / f"{name}.pb"
    reseed()
    return Case.load(path) or MODELS[name](path)


def saved_model(name):
    """The folder of one of the Keras models, not frozen."""
    folder = FOLDER / "saved" / name
    if not (folder / "saved_model.pb").exists():
        reseed()
        MODELS[name](folder)
    return folder
