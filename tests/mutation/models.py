"""Small models that TensorFlow builds and writes, for mutating."""

import keras
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tests.support.frozen import export, train, weights
from tests.support.graphs import noise, v1

layers = keras.layers


def _convolutional():
    image = keras.Input((8, 8, 3))
    x = layers.Conv2D(4, 3, strides=2)(layers.ZeroPadding2D()(image))
    x = layers.ReLU(6.0)(layers.BatchNormalization()(x))
    y = layers.DepthwiseConv2D(3, padding="same", dilation_rate=2, activation="swish")(x)
    x = layers.Concatenate()([layers.Conv2D(2, 1, activation="relu")(x + y) for _ in range(2)])
    x = layers.MaxPool2D()(layers.Conv2DTranspose(2, 2, 2)(layers.AveragePooling2D(2)(x)))
    return keras.Model(image, layers.Dense(3, "softmax")(layers.GlobalAveragePooling2D()(x)))


def _attention():
    tokens = keras.Input((3,), dtype="int32")
    x = layers.Embedding(5, 4)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2)(x, x))
    return keras.Model(tokens, layers.Flatten()(layers.Dense(4, "gelu")(x)))


def _lstm():
    return keras.Sequential([keras.Input((3, 2)), layers.LSTM(2), layers.Dense(1)])


def _dense():
    return keras.Sequential([keras.Input((4,)), layers.Dense(4, "relu"), layers.Dense(2)])


def _frozen(network):
    spec = tf.TensorSpec(network.inputs[0].shape, network.inputs[0].dtype)
    traced = tf.function(network, autograph=False).get_concrete_function(spec)
    return convert_variables_to_constants_v2(traced, lower_control_flow=False).graph.as_graph_def()


def _constant(*shape):
    return tf.constant(noise(sum(shape), *shape))


def _channels_first():
    x = tf.transpose(v1.placeholder(tf.float32, [2, 6, 6, 3]), [0, 3, 1, 2])
    x = tf.nn.conv2d(x, _constant(3, 3, 3, 4), 1, [[0, 0], [0, 0], [1, 1], [1, 1]], "NCHW")
    x = tf.nn.bias_add(x, _constant(4), "NCHW")
    statistics = [tf.constant([1.0, 2, 3, 4]) for _ in range(4)]
    x = v1.nn.fused_batch_norm(x, *statistics, data_format="NCHW", is_training=False)[0]
    x = tf.nn.max_pool2d(tf.nn.leaky_relu(x), 2, 2, "SAME", "NCHW")
    x = tf.concat(tf.split(tf.pad(x, [[0, 0], [0, 0], [1, 0], [1, 0]]), 2, 1)[::-1], 1)
    x = tf.transpose(tf.nn.depth_to_space(x[:, :, 1:], 2, "NCHW"), [0, 2, 3, 1])
    x = tf.nn.conv2d(v1.image.resize_bilinear(x, [4, 4]), _constant(1, 1, 1, 2), 1, "VALID")
    tf.squeeze(tf.reduce_mean(tf.nn.avg_pool2d(x, 2, 2, "VALID"), [1, 2], keepdims=True), [1, 2])


def _arrays():
    x = v1.placeholder(tf.float32, [None, 2, 4])
    rows = tf.reshape(x, [tf.shape(x)[0] * 2, 4])
    heads = [tf.nn.bias_add(rows @ _constant(4, n), _constant(n)) for n in (2, 3)]
    tf.argmax(tf.concat([tf.tanh(head) for head in heads], 1), 1)
    y = tf.stack([tf.exp(part) for part in tf.unstack(x, axis=1)], 1)
    y = tf.matmul(tf.transpose(y, [0, 2, 1]), tf.add_n([x, x * 2, tf.zeros_like(x)]))
    y = tf.where(y > 0, y, tf.fill(tf.shape(y), 1.0))[..., None, ::2]
    tf.cast(tf.cast(tf.tile(tf.expand_dims(y, 0), [1] * 5), tf.float64), tf.float32)
    table = tf.cumsum(tf.one_hot(tf.range(3), 4), 1) + tf.stack([_constant(4)] * 3)
    table = tf.einsum("ab,cb->ac", table, tf.reverse(table[:2], [0]))
    tf.nn.top_k(tf.gather(table, v1.placeholder(tf.int32, [2])), 1)
    tf.nn.fractional_max_pool(_constant(1, 4, 4, 1), [1, 2, 2, 1])


def _control_flow():
    x, flag = v1.placeholder(tf.float32, [2, 2]), v1.placeholder_with_default(False, [])
    w = _constant(2, 2)

    def step(i, y, seen):
        return i + 1, tf.tanh(y @ (w * x)), seen.write(i, y)

    _, y, seen = tf.while_loop(lambda i, *_: i < 3, step, (0, x, tf.TensorArray(tf.float32, 3)))
    with tf.control_dependencies([tf.debugging.Assert(flag, [x], summarize=1)]):
        y = tf.cond(flag, lambda: tf.exp(y), lambda: tf.exp(-y))
    tf.cond(tf.constant(True), lambda: y + seen.stack(), lambda: y)


def _switch_and_merge():
    v1.disable_control_flow_v2()
    try:
        _control_flow()
    finally:
        v1.enable_control_flow_v2()


def _training_step(use_resource):
    x = v1.placeholder(tf.float32, [None, 4, 4, 1], "x")
    filters, w = (
        v1.get_variable(name, initializer=noise(0, *shape), use_resource=use_resource)
        for name, shape in (("filters", (2, 2, 1, 2)), ("w", (8, 2)))
    )
    x = tf.nn.max_pool2d(tf.nn.relu(tf.nn.conv2d(x, filters, 1, "SAME")), 2, 2, "VALID")
    loss = tf.reduce_mean(tf.square(tf.reshape(x, [-1, 8]) @ w))
    v1.train.GradientDescentOptimizer(0.1).minimize(loss)


def _calls(folder):
    w, count = weights(0, 4, 4), tf.Variable(0)
    layer = tf.function(lambda x: tf.nn.relu(x @ w), autograph=False)

    def serve(x):
        index = tf.identity(count.assign_add(1))
        x = tf.switch_case(index, [lambda: layer(x), lambda: -x])
        return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, layer(y)), (0, x))[1]

    export(folder, serve, w, count)


def _tables(folder):
    entries = tf.lookup.KeyValueTensorInitializer(["a", "b"], tf.constant([0, 1], tf.int64))
    table, w = tf.lookup.StaticHashTable(entries, 2), weights(0, 3, 2)
    specs = [tf.TensorSpec([None], tf.string, name="x")]
    export(folder, lambda x: tf.gather(w, table.lookup(tf.strings.lower(x))), table, w, specs=specs)


def build(folder):
    """Writes the models into the folder, and returns their paths."""
    keras.utils.set_random_seed(0)
    graphs = {network: _frozen(network()) for network in (_convolutional, _attention, _lstm)}
    for add_nodes in (_channels_first, _arrays, _control_flow, _switch_and_merge):
        with tf.Graph().as_default() as graph:
            add_nodes()
        graphs[add_nodes] = graph.as_graph_def()
    paths = [folder / f"{source.__name__[1:]}.pb" for source in graphs]
    for path, graph_def in zip(paths, graphs.values(), strict=True):
        path.write_bytes(graph_def.SerializeToString())
    paths.append(train(folder / "resource_training", lambda: _training_step(True)))
    paths.append(train(folder / "reference_training", lambda: _training_step(False)))
    dense = _dense()
    export(folder / "dense", lambda x: dense(x), *(each.value for each in dense.weights))
    _calls(folder / "calls")
    _tables(folder / "tables")
    return [*paths, folder / "dense", folder / "calls", folder / "tables"]
