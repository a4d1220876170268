"""The replicated form, beside what `tf.compat.v1.tpu` builds. No TPU runs here."""

from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright import tpu
from tests.support import shell
from tests.support.graphs import STRICT, Optimized, noise, v1
from tests.support.networks import assert_near, built
from tests.support.replicas import after_update, batch, lowered

W, A, B = noise(0, 3, 3), noise(1, 4, 3), noise(2, 4, 3)
CLUSTER = "_tpu_replicate"


def graph_of(build):
    with tf.Graph().as_default() as graph:
        build()
        v1.global_variables_initializer()
    return graph.as_graph_def()


def placeholder(name="x", rows=4):
    return v1.placeholder(tf.float32, [rows, 3], name)


def layer(x, weights=None):
    return tf.tanh(
        tf.matmul(x, tf.Variable(W) if weights is None else weights, name="product"), name="y"
    )


def theirs(computation, rows=4, **options):
    """With the outputs out0 and out1, for the feeds a and b."""

    def build():
        weights = tf.Variable(W)
        results = v1.tpu.replicate(
            lambda x: computation(x, weights), [[placeholder(n, rows)] for n in "ab"], **options
        )
        return [tf.identity(each[0], f"out{i}") for i, each in enumerate(results)]

    return graph_of(build)


def run(graph_def, feeds, fetches, count=1, initializers=("init",)):
    with graphwright.Runtime("xla").load(graph_def, initializers=initializers) as session:
        results = [session.run(feeds, fetches) for _ in range(count)][-1]
        return [np.asarray(x) for x in results if x is not None], session.variables()


def form(graph_def):
    """What TensorFlow's TPU compiler goes by, after checking the rules of a cluster."""
    graph_def = v1.GraphDef.FromString(graph_def.SerializeToString())
    with tf.Graph().as_default():
        tf.import_graph_def(graph_def)
    nodes = {node.name: node for node in graph_def.node}
    (metadata,) = (node for node in nodes.values() if node.op == "TPUReplicateMetadata")
    inside = {name for name, node in nodes.items() if CLUSTER in node.attr}
    assert {nodes[name].attr[CLUSTER].s for name in inside} == {metadata.attr[CLUSTER].s}
    assert nodes[metadata.input[0][1:]].attr["_pivot_for_cluster"].s == metadata.attr[CLUSTER].s
    for name, node in nodes.items():
        sources = [nodes[text.partition(":")[0]] for text in node.input if text[0] != "^"]
        if name not in inside:
            assert all((s.name in inside) == (node.op == "TPUReplicatedOutput") for s in sources)
        elif node is not metadata and node.op != "NoOp":
            assert any(text.lstrip("^").partition(":")[0] in inside for text in node.input)
    ends = [n for n in nodes.values() if "_tpu_output_identity" in n.attr]
    return {
        "replicas": metadata.attr["num_replicas"].i,
        "spmd": metadata.attr["use_spmd_for_xla_partitioning"].b,
        "inside": Counter(
            nodes[n].op for n in inside if nodes[n].op not in ("NoOp", "Identity", "Const")
        ),
        "border": Counter(n.op for n in nodes.values() if n.op.startswith("TPU")),
        "ends": [node.device for node in ends],
        "outside_compilation": [
            n.op for n in nodes.values() if "_xla_outside_compilation" in n.attr
        ],
        "cores": {n.op: n.device for n in nodes.values() if "CORE" in n.device and n not in ends},
    }


def test_replicate_builds_what_tensorflow_builds():
    def computation(x, weights):
        with tf.device(v1.tpu.core(0)):
            product = x @ weights
        return v1.tpu.cross_replica_sum(v1.tpu.outside_compilation(tf.tanh, product))

    source = tpu.core(graph_of(lambda: layer(placeholder())), ["product"], 0)
    source = tpu.cross_replica_sum(tpu.outside_compilation(source, ["y"]), ["y"])
    ours, stock = tpu.replicate(source, ["y"], 2), theirs(computation)
    want, got = form(stock), form(ours.graph)
    want["cores"].pop("ReadVariableOp", None)
    assert got == want
    expected = [np.tanh(A @ W) + np.tanh(B @ W)] * 2
    assert_near(run(stock, {"a": A, "b": B}, ["out0", "out1"])[0], expected)
    feeds = {ours.feeds[0][0]: A, ours.feeds[1][0]: B}
    assert_near(run(ours.graph, feeds, [each[0] for each in ours.fetches])[0], expected)


def test_auto_parallel_builds_that_form_too():
    network = built(lambda: tf.reduce_sum(layer(batch("x", 3, static=True)), 0))
    stock = theirs(lambda x, w: v1.tpu.cross_replica_sum(tf.reduce_sum(layer(x, w), 0)))
    assert form(lowered(network, 2, "tpu").graph_def) == form(stock)


@pytest.mark.parametrize("maximum", [[8, 3], [None, 3]])
@pytest.mark.parametrize("spec", ["auto", "power_of_two"])
@pytest.mark.parametrize("padder", [True, False])
def test_inputs_of_different_sizes_are_padded(maximum, spec, padder):
    def computation(x, _):
        return [v1.tpu.cross_replica_sum(tf.reduce_mean(x, 0)) + x]

    options = {"enable_xla_dynamic_padder": padder, "use_spmd_for_xla_partitioning": False}
    stock = theirs(
        computation,
        None,
        maximum_shapes=[tf.TensorShape(maximum)],
        padding_spec=v1.tpu.PaddingSpec[spec.upper()],
        xla_options=tf.tpu.XLAOptions(**options),
    )
    source = graph_of(
        lambda: tf.add(tf.reduce_mean(x := placeholder(rows=None), 0, name="mean"), x, "y")
    )
    ours = tpu.replicate(
        tpu.cross_replica_sum(source, ["mean"]),
        ["y"],
        2,
        maximum_shapes={"x": maximum},
        padding_spec=spec,
        xla_options=tpu.XlaOptions(**options),
    )
    a, b = np.concatenate([A, B])[:5], B[:3]
    got = run(ours.graph, {"replica_0/x": a, "replica_1/x": b}, ["replica_0/y", "replica_1/y"])[0]
    assert_near(got, run(stock, {"a": a, "b": b}, ["out0", "out1"])[0])
    assert form(ours.graph)["inside"] == form(stock)["inside"]
    assert not form(ours.graph)["spmd"]
    if padder:
        assert_near(got, [a.mean(0) + b.mean(0) + x for x in (a, b)])


def test_groups():
    source = tpu.cross_replica_sum(
        graph_of(lambda: tf.abs(placeholder(), "y")), ["y"], [[0, 2], [1, 3]]
    )
    got = run(tpu.batch_parallel(source, ["y"], 4), {"x": A}, ["y"])[0]
    assert_near(got, [np.tile(abs(A[:2]) + abs(A[2:]), (2, 1))])
    with pytest.raises(graphwright.InputError, match="must list each of 2 replicas once"):
        tpu.batch_parallel(source, ["y"], 2)


def test_all_to_all_and_permute_in_a_loop():
    def computation(x, _):
        def body(i, y):
            y = tf.raw_ops.AllToAll(
                input=y,
                group_assignment=[[0, 1]],
                concat_dimension=0,
                split_dimension=0,
                split_count=2,
            )
            return i + 1, tf.raw_ops.CollectivePermute(input=y, source_target_pairs=[[0, 1]])

        return tf.while_loop(lambda i, _: i < 1, body, (0, x))[1]

    got = run(theirs(computation), {"a": A, "b": B}, ["out0", "out1"])[0]
    np.testing.assert_array_equal(got, [np.zeros_like(A), np.concatenate([A[:2], B[:2]])])


def test_shard_and_rewrite_keep_the_names():
    def build():
        x = v1.placeholder(tf.float32, [3, 4], "x")
        return layer(tf.transpose(x)), tf.reduce_sum(x, name="total")

    source, want = graph_of(build), np.tanh(A @ W)
    sharded = tpu.shard(
        source, ["y", "total"], 2, input_shard_axes=[1], outputs_from_all_shards=[True, False]
    )
    assert_near(run(sharded, {"x": A.T}, ["y", "total"])[0], [want, A[:2].sum()])
    wide = tpu.shard(source, ["y"], 2, input_shard_axes=[1], output_shard_axes=[1])
    assert_near(run(wide, {"x": A.T}, ["y"])[0], [np.concatenate([want[:2], want[2:]], 1)])
    alone = tpu.shutdown_system(tpu.initialize_system(tpu.rewrite(source, ["y"])))
    assert form(alone)["replicas"] == 1
    fetches = ["y", "ShutdownDistributedTPU"]
    assert_near(
        run(alone, {"x": A.T}, fetches, initializers=["^ConfigureDistributedTPU", "init"])[0],
        [want],
    )
    stock = graph_of(lambda: (v1.tpu.initialize_system(), v1.tpu.shutdown_system()))
    system = [
        {(n.name, n.op, n.device) for n in g.node if "Distributed" in n.op} for g in (alone, stock)
    ]
    assert system[0] == system[1]


@pytest.mark.parametrize(("reduction", "rate"), [("mean", 0.1), ("sum", 0.05)])
def test_the_cross_shard_optimizer_trains_as_one_device_does(reduction, rate):
    def step(rate):
        loss = tf.reduce_mean(tf.square(layer(placeholder(rows=None))))
        return v1.train.MomentumOptimizer(rate, 0.9).minimize(loss, name="train")

    source = tpu.cross_shard_optimizer(graph_of(lambda: step(rate)), reduction)
    got = run(tpu.batch_parallel(source, ["train"], 2), {"x": A}, ["train"], 3)[1]
    want = run(graph_of(lambda: step(0.1)), {"x": A}, ["train"], 3)[1]
    assert_near([got["Variable"]], [want["Variable"]])


def test_bfloat16_scope():
    def build():
        with tf.name_scope("narrow"):
            y = layer(placeholder())
        return tf.exp(y, "z")

    narrowed = tpu.bfloat16_scope(graph_of(build), "narrow")
    types = {n.op: n.attr["T"].type for n in narrowed.node if n.op in ("MatMul", "Tanh", "Exp")}
    assert types == {
        "MatMul": tf.bfloat16.as_datatype_enum,
        "Tanh": tf.bfloat16.as_datatype_enum,
        "Exp": 1,
    }
    (got,), variables = run(tpu.rewrite(narrowed, ["z"]), {"narrow/x": A}, ["z"])
    assert 1e-5 < np.abs(got - np.exp(np.tanh(A @ W))).max() < 3e-2
    assert variables["narrow/Variable"].dtype == np.float32


def test_optimizing_leaves_clusters_whole():
    def computation(x, weights):
        update = weights.assign_add(tf.ones([3, 3]) * 2, read_value=False)
        with tf.control_dependencies([update]):
            return v1.tpu.cross_replica_sum(tf.identity(x * 1 + 0) @ weights), update

    stock = theirs(computation)
    result = graphwright.optimize(
        stock, STRICT, fetches=["out0", "out1", "init"], target="tpu", trust_shapes=True
    )
    optimized, want = Optimized(result), form(stock)
    del want["border"]["TPUCompilationResult"]
    assert form(optimized.graph_def) == want
    assert result.report.nodes_after < result.report.nodes_before
    got, expected = (
        run(g, {"a": A, "b": B}, ["out0", "out1"], 2)[0] for g in (optimized.graph_def, stock)
    )
    assert_near(got, expected)
    assert_near(got, [(A + B) @ (W + 4)] * 2)


def test_the_form_lowers_to_stablehlo_for_a_tpu(tmp_path):
    network = built(lambda: after_update(layer(batch("x", 3))))
    (tmp_path / "in.pb").write_bytes(
        lowered(network, 8, "tpu", buckets=True).graph_def.SerializeToString()
    )
    names = "--fetch", "out0", "--init", "init", "--shape", "x=16,3"
    done = shell.graphwright(
        "lower", tmp_path / "in.pb", "-o", tmp_path / "out.mlir", "--platform", "tpu", *names
    )
    assert done.status == 0, done.err
    text = (tmp_path / "out.mlir").read_text()
    assert "num_partitions = 8" in text
    assert text.count("stablehlo.all_reduce") == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: tpu.replicate(g, ["z"], 2), "'z'"),
        (lambda g: tpu.replicate(g, ["y"], 0), "at least 1"),
        (lambda g: tpu.replicate(g, ["y"], 2, inputs=["product"]), "must be a placeholder"),
        (lambda g: tpu.replicate(g, ["y"], 2, maximum_shapes={"x": [2, 3]}), "does not fit"),
        (lambda g: tpu.rewrite(tpu.rewrite(g, ["y"]), ["y"]), "in a TPU cluster already"),
        (lambda g: tpu.shard(g, ["y"], 2, input_shard_axes=[0, 1]), "must have 1 entries"),
        (lambda g: tpu.cross_shard_optimizer(g), "no optimizer op"),
        (lambda g: tpu.core(g, ["nothing"], 1), "cannot place 'nothing'"),
    ],
)
def test_bad_requests(call, message):
    with pytest.raises(graphwright.InputError, match=message):
        call(graph_of(lambda: layer(placeholder())))
