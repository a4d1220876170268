"""TFLite, OpenVINO and tf2onnx take the portable result of each model that they take as it is."""

from typing import NamedTuple

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import tf2onnx
import tf_keras
from ai_edge_litert.interpreter import Interpreter
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tf2onnx import tf_loader

import graphwright
from tests.support.engines import on_openvino
from tests.support.graphs import noise, session, v1

layers = keras.layers
TOKENS, WIDTH, HEADS = 300, 16, 2
IMAGES = noise(0, 2, 12, 12, 3)
IDS = np.int32([[3, 41, 7, 19, 2], [8, 1, 33, 0, 0]])


def convolutional(x):
    y = layers.Conv2D(8, 3, 2)(layers.ZeroPadding2D(1)(layers.Rescaling(0.5, -1)(x)))
    y = layers.ReLU()(layers.BatchNormalization()(y))
    y += layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same", dilation_rate=2)(y))
    y = layers.Concatenate()([layers.Conv2D(4, 1, activation="relu")(y) for _ in range(2)])
    y = layers.Conv2D(16, 1)(layers.ReLU()(layers.BatchNormalization()(y)))
    y = layers.Flatten()(layers.AveragePooling2D(2)(y))
    return layers.Dense(64, "softmax")(layers.Dropout(0.5)(y))


def separable(x):
    y = layers.Activation("silu")(layers.BatchNormalization()(layers.SeparableConv2D(8, 3)(x)))
    y = layers.DepthwiseConv2D(3, 2)(layers.ZeroPadding2D(((0, 1), (0, 1)))(y))
    y = layers.ReLU(6)(layers.BatchNormalization()(y))
    pooled = layers.GlobalAveragePooling2D(keepdims=True)(y)
    y = layers.Conv2D(8, 1, activation="hard_silu")(
        y * layers.Conv2D(8, 1, activation="sigmoid")(pooled)
    )
    return layers.Dense(512)(layers.GlobalAveragePooling2D()(y))


class Transformer(layers.Layer):
    """Two causal blocks as Hugging Face writes them, of which only the last position is read."""

    def __init__(self):
        super().__init__()
        self.tokens, self.places = layers.Embedding(TOKENS, WIDTH), layers.Embedding(9, WIDTH)
        self.kernels = [self.add_weight((WIDTH, WIDTH)) for _ in range(12)]
        self.vectors = [self.add_weight((WIDTH,)) for _ in range(18)]

    def call(self, ids):
        kernels, vectors, (batch, length) = (
            iter(self.kernels),
            iter(self.vectors),
            tf.unstack(tf.shape(ids)),
        )

        def dense(x):
            return tf.nn.bias_add(tf.tensordot(x, next(kernels), 1), next(vectors))

        def heads(x):
            return tf.transpose(tf.reshape(x, [batch, -1, HEADS, WIDTH // HEADS]), [0, 2, 1, 3])

        x = self.tokens(ids) + self.places(tf.range(length))
        padding = (1 - tf.reshape(tf.cast(ids > 0, tf.float32), [batch, 1, 1, length])) * -1e4
        for is_approximate in False, True:
            causal = tf.cast(tf.range(length)[:, None] >= tf.range(length), tf.float32)
            q, k, v = (heads(dense(x)) for _ in range(3))
            scores = tf.matmul(q, k, transpose_b=True) / 3 * causal - 1e4 * (1 - causal) + padding
            mixed = tf.transpose(tf.nn.softmax(scores) @ v, [0, 2, 1, 3])
            x += dense(tf.reshape(mixed, [batch, -1, WIDTH]))
            mean, variance = tf.nn.moments(x, [2], keepdims=True)
            x = tf.nn.batch_normalization(x, mean, variance, next(vectors), next(vectors), 1e-5)
            y = dense(x)
            y = tf.nn.gelu(y, True) if is_approximate else y * 0.5 * (1 + tf.math.erf(y / 2**0.5))
            x += dense(y)
            x = next(vectors) * x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-6)
        return tf.matmul(x, self.tokens.embeddings, transpose_b=True)[:, -1]

    def build(self, _):
        self.tokens.build(())
        self.places.build(())

    def compute_output_shape(self, shape):
        return shape[0], TOKENS


def attention(ids):
    x = layers.Embedding(TOKENS, WIDTH)(ids)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(HEADS, 4)(x, x))
    return layers.Dense(3)(layers.Dense(WIDTH, "relu")(x)[:, 0])


def recurrent(x):
    return layers.Dense(3)(layers.GRU(4)(layers.LSTM(32, return_sequences=True)(x)))


def embeddings(ids):
    fields = [layers.Embedding(TOKENS, 4)(ids[:, column]) for column in range(3)]
    fields.append(layers.GlobalAveragePooling1D()(layers.Embedding(TOKENS, WIDTH)(ids)))
    y = layers.Dense(8, "relu")(layers.BatchNormalization()(layers.Concatenate()(fields)))
    return layers.Dense(1, "sigmoid")(y)


MODELS = {
    "convolutional": (convolutional, IMAGES, [None, 12, 12, 3]),
    "separable": (separable, IMAGES, [None, 12, 12, 3]),
    "transformer": (lambda ids: Transformer()(ids), IDS, [None, None]),
    "attention": (attention, IDS, [None, None]),
    "recurrent": (recurrent, noise(0, 2, 5, 3), [2, 5, 3]),
    "embeddings": (embeddings, IDS, [None, 5]),
}


class Case(NamedTuple):
    x: np.ndarray
    want: np.ndarray
    files: dict


@pytest.fixture(scope="module", params=MODELS)
def case(request, tmp_path_factory):
    (build, x, shape), folder = MODELS[request.param], tmp_path_factory.mktemp(request.param)
    inputs = keras.Input(batch_shape=shape, dtype=x.dtype.name)
    model = keras.Model(inputs, build(inputs))
    for seed, weight in enumerate(model.weights):
        weight.assign(noise(seed, *weight.shape) / 4 + ("variance" in weight.name))
    spec = tf.TensorSpec(shape, x.dtype, "x")
    root = tf.Module()
    root.held = [weight.value for weight in tf.nest.flatten(model.variables)]
    root.serve = tf.function(lambda x: {"y": model(x)}, [spec], autograph=False)
    tf.saved_model.save(root, str(folder / "original"), root.serve)
    frozen = convert_variables_to_constants_v2(root.serve.get_concrete_function(), False)
    (folder / "original.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())
    names = {"x": "x", "y": "Identity"}
    for name, (source, options) in {
        "default": ("original", {}),
        "frozen": ("original", {"freeze": True, "constant_budget": 0}),
        "default.pb": ("original.pb", {"fetches": ["Identity"]}),
        "frozen.pb": ("original", {"freeze": True, "renames": names}),
    }.items():
        result = graphwright.optimize(
            folder / source, {"fail_on_optimizer_errors": True}, **options
        )
        result.save(folder / name)
    assert list(folder.glob("frozen/variables/*.data-*"))
    return Case(x, np.asarray(model(x)), {path.name: path for path in folder.iterdir()})


def on_tflite(path, x):
    if path.is_dir():
        converter = tf.lite.TFLiteConverter.from_saved_model(str(path))
    else:
        converter = v1.lite.TFLiteConverter.from_frozen_graph(
            str(path), ["x"], ["Identity"], {"x": x.shape}
        )
    interpreter = Interpreter(model_content=converter.convert())
    ((given,), (result,)) = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.resize_tensor_input(given["index"], x.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(given["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(result["index"])


def through_tf2onnx(path, x):
    if path.is_dir():
        graph, inputs, outputs = tf_loader.from_saved_model(str(path), None, None)
    else:
        graph, inputs, outputs = tf_loader.from_graphdef(str(path), ["x:0"], ["Identity:0"])
    model, _ = tf2onnx.convert.from_graph_def(graph, input_names=inputs, output_names=outputs)
    running = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return running.run(None, {inputs[0]: x})[0]


@pytest.mark.parametrize("form", ["default", "frozen", "default.pb", "frozen.pb"])
@pytest.mark.parametrize("converted", [on_tflite, on_openvino, through_tf2onnx])
def test_the_result_converts_and_computes_the_same(case, converted, form):
    """If one fails, try it on `original` or `original.pb`, which all converters took so far."""
    got = converted(case.files[form], case.x)
    np.testing.assert_allclose(got, case.want, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("converted", [on_tflite, on_openvino, through_tf2onnx])
def test_stored_weights_convert_without_an_object_graph_too(converted, tmp_path):
    x, w = noise(0, 2, 64), noise(1, 64, 64)
    with tf.Graph().as_default() as graph, session(graph) as running:
        given = v1.placeholder(tf.float32, [None, 64], "x")
        y = tf.tanh(given @ (v1.Variable(w) / 8))
        running.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(running, str(tmp_path / "original"), {"x": given}, {"y": y})
    graphwright.optimize(tmp_path / "original", freeze=True, constant_budget=0).save(
        tmp_path / "out"
    )
    assert list(tmp_path.glob("out/variables/*.data-*"))
    np.testing.assert_allclose(converted(tmp_path / "out", x), np.tanh(x @ w / 8), atol=1e-5)


def test_a_loop_of_keras_2_keeps_its_unread_limit_in_place(tmp_path):
    """tf2onnx would take the next loop variable for it, and run no step."""
    x, inputs = noise(0, 2, 5, 3), tf_keras.Input(batch_shape=(2, 5, 3))
    model = tf_keras.Model(inputs, tf_keras.layers.LSTM(4)(inputs))
    result = graphwright.optimize(model, freeze=True)
    result.save(tmp_path / "out")
    assert any("hoist_projection" in each.rules for each in result.report.passes)
    np.testing.assert_allclose(through_tf2onnx(tmp_path / "out", x), model(x), atol=1e-5)
