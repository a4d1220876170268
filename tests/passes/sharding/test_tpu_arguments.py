"""Each argument of `graphwright.tpu` builds what it builds in `tf.compat.v1.tpu`."""

import inspect
from collections import namedtuple

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.tpu.tpu_embedding_configuration_pb2 import TPUEmbeddingConfiguration
from tensorflow.python.tpu import tpu_feed

import graphwright
from graphwright import tpu
from tests.passes.sharding.test_tpu import CLUSTER, A, B, W, form, graph_of, placeholder, run
from tests.support.graphs import STRICT, Optimized, v1
from tests.support.networks import assert_near

MARKS = {"_tpu_input_identity", "_tpu_output_identity"}
STATISTIC = "_has_manual_control_dependencies"  # TensorFlow only counts the nodes that have it.


def wiring(graph_def, *fetches, stop=()):
    """Each fetch as a tree of ops, attributes and devices. Only names and plain Identities go."""
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(v1.GraphDef.FromString(graph_def.SerializeToString()), name="")

    def tree(op, port=0):
        node = op.node_def
        if op.type == "Identity" and MARKS.isdisjoint(node.attr):
            return tree(op.inputs[0].op, op.inputs[0].value_index)
        attrs = {key: str(value) for key, value in node.attr.items()}
        if op.type == "Const":
            attrs["value"] = tf.make_ndarray(node.attr["value"].tensor).tolist()
        attrs |= {CLUSTER: CLUSTER in node.attr, "_class": None}
        attrs.pop(STATISTIC, None)
        operands = [] if op.type in stop else [tree(x.op, x.value_index) for x in op.inputs]
        name = op.name if op.type == "Placeholder" else None
        return op.type, port, name, op.device, attrs, operands

    metadata = [op for op in graph.get_operations() if op.type == "TPUReplicateMetadata"]
    return [tree(op) for op in (*map(graph.get_operation_by_name, fetches), *metadata)]


def model(x, y):
    return tf.add(tf.matmul(x, W, name="product"), y, "sum")


def source(rows=4):
    return graph_of(lambda: model(placeholder("x", rows), placeholder("y", rows)))


def named(results):
    return [tf.identity(x, f"out{i}") for i, x in enumerate(tf.nest.flatten(results))]


def assignment(replicas, cores):
    places = np.array([[x, y, 0, c] for x in (0, 1) for y in (0, 1) for c in (0, 1)])
    topology = tf.tpu.experimental.Topology(mesh_shape=[2, 2, 1, 2], device_coordinates=[places])
    chosen = places[::-1][: replicas * cores].reshape(replicas, cores, 4)
    return tf.tpu.experimental.DeviceAssignment(topology, chosen)


def test_the_parameters_are_tensorflows():
    names = {name for name in dir(v1.tpu) if name[0] != "_"} - {"experimental"}
    assert names <= set(tpu.__all__)
    assert {x.name: x for x in tpu.PaddingSpec} == {x.name: x for x in v1.tpu.PaddingSpec}
    for name in names - {"PaddingSpec"}:
        stock, ours = (inspect.signature(getattr(api, name)).parameters for api in (v1.tpu, tpu))
        wanted = [key for key in stock if key not in ("computation", "args", "kwargs")]
        assert set(wanted) <= set(ours), name
        for key in wanted:
            assert stock[key].default in (
                inspect.Parameter.empty,
                ours[key].default,
                "weighted_mean",
            )


@pytest.mark.parametrize("spmd", [True, False])
@pytest.mark.parametrize("cores", [1, 2])
def test_options_cores_and_assignments(spmd, cores):
    def computation(x, y):
        weights = tf.constant(W)
        with tf.device(v1.tpu.core(cores - 1)):
            product = v1.tpu.outside_compilation(tf.matmul, x, weights)
            return product, tf.add(product, y)

    options = {
        "device_assignment": assignment(2, cores),
        "xla_options": tf.tpu.XLAOptions(spmd, use_shardy_partitioner=spmd),
        "name": "step",
    }

    def feeds():
        return [[placeholder(f"replica_{i}/{name}") for name in "xy"] for i in (0, 1)]

    stock = graph_of(lambda: named(v1.tpu.replicate(computation, feeds(), **options)))
    marked = tpu.core(source(), ["product", "sum", "y"], num=cores - 1)
    marked = tpu.outside_compilation(marked, "product")
    ours = tpu.replicate(marked, ["product", "sum"], 2, **options)
    fetches = [name.removesuffix(":0") for each in ours.fetches for name in each]
    assert wiring(ours.graph, *fetches) == wiring(stock, "out0", "out1", "out2", "out3")
    assert {n.attr[CLUSTER].s for n in ours.graph.node if CLUSTER in n.attr} == {b"step"}


def test_a_taken_name_gets_a_number():
    nodes = tpu.rewrite(source(), ["sum"], name="product").node
    assert {n.attr[CLUSTER].s for n in nodes if CLUSTER in n.attr} == {b"product_1"}


def test_inputs_for_each_replica():
    def rows():
        a, b = placeholder("a"), placeholder("b")
        return [[a, tf.negative(b, "minus")], [b, a]]

    stock = graph_of(lambda: named(v1.tpu.replicate(model, rows())))
    graph = graph_of(lambda: (model(placeholder("x"), placeholder("y")), rows()))
    ours = tpu.replicate(graph, ["sum"], inputs=[["a", "minus"], ["b", "a"]])
    assert wiring(ours.graph, "replica_0/sum", "replica_1/sum") == wiring(stock, "out0", "out1")
    assert ours.feeds == [["a:0", "minus:0"], ["b:0", "a:0"]]


@pytest.mark.parametrize(
    ("function", "count"), [("shard", 2), ("batch_parallel", 2), ("rewrite", 0)]
)
@pytest.mark.parametrize("has_queue", [False, True])
def test_sharding_with_scalars_and_a_queue(function, count, has_queue):
    def computation(x, y):
        return model(x, y), tf.reduce_sum(y, [0, 1], name="total")

    def options():
        queue = tpu_feed.InfeedQueue(tuple_types=[tf.float32], tuple_shapes=[[4, 3]])
        return {"infeed_queue": queue if has_queue else None} | ({"num_shards": 2} if count else {})

    def build():
        inputs = [placeholder(name) for name in ("x" if has_queue else "xy")]
        return named(getattr(v1.tpu, function)(computation, inputs, **options()))

    graph = graph_of(lambda: computation(placeholder("x"), placeholder("y")))
    ours = getattr(tpu, function)(graph, ["sum", "total"], **options())
    assert wiring(ours, "sum", "total") == wiring(graph_of(build), "out0", "out1")
    assert form(ours) == form(graph_of(build))
    if count and not has_queue:
        assert_near(run(ours, {"x": A, "y": B}, ["total"])[0], [B.reshape(2, 6).sum(1)])


TYPES = [tf.float32] * 2
QUEUES = {
    "rows": lambda: tpu_feed.InfeedQueue(2, TYPES, [[8, 3]] * 2, name="batches"),
    "columns": lambda: tpu_feed.InfeedQueue(2, TYPES, [[8, 3], [4, 6]], [0, 1]),
    "partitions": lambda: tpu_feed.InfeedQueue(2, TYPES, [[4, 3]] * 2, number_of_partitions=2),
    "tiled": lambda: tiled([[2, 1], None]),
    "one core": lambda: tiled([[1, 1], [2, 1]]),
}


def tiled(dims):
    queue = tpu_feed._PartitionedInfeedQueue(2, assignment(2, 2), 0, dims, TYPES)
    queue.set_tuple_shapes([[8, 3]] * 2)
    return queue


@pytest.mark.parametrize("kind", QUEUES)
def test_infeed_queues(kind):
    make = QUEUES[kind]
    stock = graph_of(lambda: named(v1.tpu.replicate(model, [[], []], make())))
    ours = tpu.replicate(source(), ["sum"], 2, infeed_queue=make())
    assert wiring(ours.graph, "replica_0/sum", "replica_1/sum") == wiring(stock, "out0", "out1")
    assert form(ours.graph) == form(stock)
    assert ours.feeds == [[], []]
    names = [{n.name for n in g.node if "Infeed" in n.op} for g in (ours.graph, stock)]
    assert names[0] == names[1]
    assert "Placeholder" not in {node.op for node in ours.graph.node}


def test_which_placeholders_are_dequeued():
    def operands(**choice):
        queue = tpu.InfeedQueue([np.float32], [[8, 3]])
        ours = tpu.replicate(source(), ["sum"], 2, infeed_queue=queue, **choice)
        return ours.feeds[0], [n.op for n in ours.graph.node if "InfeedQueue/dequeue" in n.input]

    assert operands() == operands(inputs=["x"]) == (["replica_0/x:0"], ["AddV2"])
    assert operands(infeed_inputs="x") == operands(inputs="y") == (["replica_0/y:0"], ["MatMul"])


def test_the_queue_then_enqueues_for_each_replica_and_all_survives_optimizing():
    queue = tpu_feed.InfeedQueue(2, TYPES, [[4, 3]] * 2)
    ours = tpu.batch_parallel(source(), ["sum"], 2, infeed_queue=queue)
    with tf.Graph().as_default():
        enqueues = queue.split_inputs_and_generate_enqueue_ops([tf.constant(A), tf.constant(B)])
    (dequeue,) = (node for node in ours.node if node.op == "InfeedDequeueTuple")
    assert [str(op.node_def.attr["shapes"]) for op in enqueues] == [str(dequeue.attr["shapes"])] * 2
    optimized = Optimized(graphwright.optimize(ours, STRICT, fetches=["sum"], target="tpu"))
    assert wiring(optimized.graph_def, "sum") == wiring(ours, "sum")


def test_enqueue_ops_that_read_the_placeholders_stay():
    queue = tpu_feed.InfeedQueue(2)
    queue.set_number_of_shards(2)

    def build():
        inputs = placeholder("x"), placeholder("y")
        return model(*inputs), queue.split_inputs_and_generate_enqueue_ops(inputs)

    graph = graph_of(build)
    ours, enqueues = tpu.shard(graph, ["sum"], 2, infeed_queue=queue), "InfeedQueue/enqueue/1"
    assert wiring(ours, enqueues)[0] == wiring(graph, enqueues)[0]
    assert [CLUSTER in node.attr for node in ours.node if node.op == "MatMul"] == [True]


@pytest.mark.parametrize("padder", [True, False])
def test_padding_with_tensorflows_objects(padder):
    def feeds():
        return [
            [placeholder(f"replica_{i}/x", None), placeholder(f"replica_{i}/y", 1)] for i in "01"
        ]

    options = {
        "maximum_shapes": [tf.TensorShape([None, 3]), None],
        "padding_spec": v1.tpu.PaddingSpec.POWER_OF_TWO,
        "xla_options": tf.tpu.XLAOptions(enable_xla_dynamic_padder=padder),
    }
    stock = graph_of(lambda: named(v1.tpu.replicate(model, feeds(), **options)))
    graph = graph_of(lambda: model(placeholder("x", None), placeholder("y", 1)))
    ours = tpu.replicate(graph, ["sum"], 2, **options).graph
    stop = ["TPUReplicatedInput"]  # The host computes the paddings with other ops.
    assert wiring(ours, "replica_1/sum", stop=stop) == wiring(stock, "out1", stop=stop)
    moved = [{n.op for n in g.node if "_post_device_rewrite" in n.attr} for g in (ours, stock)]
    assert moved == [{"Shape", "Pad"}, {"Shape", "Pad", "Const"}]  # That is the static shape of y.
    values = {
        "replica_0/x": A[:3],
        "replica_1/x": B[:1],
        "replica_0/y": A[:1],
        "replica_1/y": B[:1],
    }
    got = run(ours, values, ["replica_0/sum", "replica_1/sum"])[0]
    assert [len(x) for x in got] == ([3, 1] if padder else [4, 4])
    assert_near(got, run(stock, values, ["out0", "out1"])[0])


def test_a_padding_spec_without_shapes_is_reported():
    with pytest.warns(UserWarning, match="without maximum_shapes"):
        tpu.replicate(source(), ["sum"], 2, padding_spec=tpu.PaddingSpec.POWER_OF_TWO)


EMBEDDING = TPUEmbeddingConfiguration(
    batch_size_per_tensor_core=200, table_descriptor=[{"name": "words", "vocabulary_size": 1000}]
)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"job": "worker", "embedding_config": EMBEDDING},
        {"compilation_failure_closes_chips": False, "tpu_cancellation_closes_chips": False},
        {"tpu_cancellation_closes_chips": True},
    ],
)
def test_starting_and_stopping(options):
    def nodes(graph_def):
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(v1.GraphDef.FromString(graph_def.SerializeToString()), name="")
        found = {node.name: node for node in graph.as_graph_def().node if node.name != "init"}
        for node in found.values():
            node.attr.pop(STATISTIC, None)
        return found

    job = options.get("job")
    stock = graph_of(lambda: (v1.tpu.initialize_system(**options), v1.tpu.shutdown_system(job)))
    ours = tpu.shutdown_system(tpu.initialize_system(**options), job=job)
    assert nodes(ours) == nodes(stock)
    assert nodes(tpu.initialize_system(ours, **options)) == nodes(stock)


def test_a_named_sum_over_groups():
    def computation(x, y):
        return v1.tpu.cross_replica_sum(model(x, y), [[1], [0]], name="over")

    stock = graph_of(lambda: named(v1.tpu.shard(computation, [placeholder(n) for n in "xy"], 2)))
    marked = tpu.cross_replica_sum(source(), x="sum", group_assignment=[[1], [0]], name="over")
    assert [node.name for node in marked.node if node.op == "CrossReplicaSum"] == ["over"]
    assert wiring(tpu.shard(marked, ["sum"], 2), "sum") == wiring(stock, "out0")
    assert tpu.cross_replica_sum(source(), tensors="sum") == tpu.cross_replica_sum(source(), "sum")


@pytest.mark.parametrize("reduction", [v1.losses.Reduction.MEAN, v1.losses.Reduction.SUM])
@pytest.mark.parametrize("groups", [None, [[0, 3], [1, 2]]])
def test_the_optimizer_trains_as_tensorflows_does(reduction, groups):
    def step(x, weights, wrap):
        loss = tf.reduce_sum(tf.tanh(x @ weights))
        optimizer = wrap(v1.train.GradientDescentOptimizer(0.1))
        return optimizer.minimize(loss, name="train", colocate_gradients_with_ops=True)

    def build():
        def wrap(opt):
            return v1.tpu.CrossShardOptimizer(opt, reduction, group_assignment=groups)

        weights = tf.Variable(W)
        steps = v1.tpu.shard(lambda x: step(x, weights, wrap), [placeholder(rows=None)], 4)
        tf.group(steps, name="all")

    graph = graph_of(lambda: step(placeholder(rows=None), tf.Variable(W), lambda opt: opt))
    marked = tpu.CrossShardOptimizer(graph, reduction, groups, opt="train/*", name="across")
    ours, stock = tpu.batch_parallel(marked, ["train"], 4), graph_of(build)
    assert form(ours)["inside"]["CrossReplicaSum"] == form(stock)["inside"]["CrossReplicaSum"] == 1
    assert all(n.name.startswith("across/") for n in marked.node if n.op == "CrossReplicaSum")
    got, want = (run(g, {"x": A}, [name])[1] for g, name in ((ours, "train"), (stock, "all")))
    assert_near([got["Variable"]], [want["Variable"]])


def test_a_placeholder_keeps_its_default():
    graph = graph_of(lambda: model(placeholder(), v1.placeholder_with_default(B, [4, 3], "y")))
    ours = tpu.replicate(graph, ["sum"])
    assert_near(run(ours.graph, {"replica_0/x": A}, ours.fetches[0])[0], [A @ W + B])


def embedding_step():
    rows = tf.gather(tf.Variable(W), v1.placeholder(tf.int32, [2]))
    v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(rows * tf.Variable(1.0)))


def called_step():
    weights = tf.Variable(W)

    @tf.function(autograph=False)
    def step():
        tf.raw_ops.ResourceApplyGradientDescent(var=weights.handle, alpha=0.1, delta=W)

    step()


def with_queue(graph, *queue, **options):
    return tpu.replicate(graph, ["sum"], 2, infeed_queue=tpu.InfeedQueue(*queue), **options)


def frozen_queue():
    queue = QUEUES["rows"]()
    queue.freeze()
    return queue


BAD = {
    "'y' is f32.4, 3., but .* f32.2, 3": lambda g: with_queue(g, ["float32"], [[4, 3]]),
    "but .* i32": lambda g: with_queue(g, ["int32"], [[8, 3]]),
    "cannot hold": lambda g: with_queue(g, [tf.float64], [[8, 3]]),
    "cannot split .7, 3. 2 ways": lambda g: with_queue(g, ["float32"], [[7, 3]]),
    "fully known": lambda g: with_queue(g, ["float32"], [[None, 3]]),
    "must state the type": lambda g: tpu.rewrite(g, "sum", infeed_queue=tpu_feed.InfeedQueue(1)),
    "has 3 elements": lambda g: with_queue(g, ["float32"] * 3, [[8, 3]] * 3),
    "has been frozen": lambda g: tpu.replicate(g, "sum", 2, infeed_queue=frozen_queue()),
    "cannot go with": lambda g: with_queue(g, ["float32"], [[8, 3]], maximum_shapes=[[4, 3]]),
    "twice": lambda g: with_queue(g, ["float32"], [[8, 3]], inputs="y", infeed_inputs="y"),
    "needs an infeed_queue": lambda g: tpu.rewrite(g, "sum", infeed_inputs="y"),
    "an InfeedQueue, not list": lambda g: tpu.rewrite(g, "sum", infeed_queue=[]),
    "XLA option 'new'": lambda g: tpu.rewrite(g, "sum", xla_options=namedtuple("O", "new")(1)),
    "padding spec '2'": lambda g: tpu.replicate(g, "sum", padding_spec=2),
    "for 2 replicas, not 1": lambda g: tpu.rewrite(g, "sum", device_assignment=assignment(2, 1)),
    "inputs are for 1 replicas": lambda g: tpu.replicate(g, "sum", 2, inputs=[["x", "y"]]),
    "must have 2 entries": lambda g: tpu.replicate(g, "sum", inputs=[["x"]]),
    "'x' of shape .4, 3. 3 ways": lambda g: tpu.shard(g, "sum", 3),
    "cannot join 'sum'": lambda g: tpu.shard(g, "sum", 2, output_shard_axes=[2]),
    "fit for a node": lambda g: tpu.rewrite(g, "sum", name="a b"),
    "job must be": lambda g: tpu.shutdown_system(g, job="/job:worker"),
    "a TPUEmbeddingConfiguration": lambda g: tpu.initialize_system(g, embedding_config=g),
    "other settings": lambda g: tpu.initialize_system(tpu.initialize_system(), None, None, False),
    "the same argument": lambda g: tpu.core(g, "sum", 0, number=0),
    "computes nothing": lambda g: tpu.core(g, "x", 0),
    "outside already": lambda g: tpu.outside_compilation(tpu.outside_compilation(g, "sum"), "s*"),
    "rows of one length": lambda g: tpu.cross_replica_sum(g, "sum", [[0.5]]),
    "inline it first": lambda g: tpu.cross_shard_optimizer(graph_of(called_step)),
    "sparse update": lambda g: tpu.cross_shard_optimizer(graph_of(embedding_step)),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments(message):
    with pytest.raises(graphwright.InputError, match=message):
        BAD[message](source())
