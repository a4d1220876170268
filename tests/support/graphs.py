"""Builds a graph with TensorFlow, optimizes it, and has TensorFlow compare the two."""

import contextlib
from collections import Counter

import numpy as np
import tensorflow as tf

import graphwright
from tests.support.kernels import assert_close, assert_same_bits

v1 = tf.compat.v1
_FEEDS = "test_feeds"

STRICT = {
    "fail_on_optimizer_errors": True,
    "min_graph_nodes": -1,
    "inter_optimizer_verifier_config": {"structure_verifier": "ON"},
}


def feed(name, value, dtype=np.float32, shape="static"):
    """A placeholder, together with the value that it will be fed."""
    value = np.asarray(value, dtype)
    tensor = v1.placeholder(value.dtype, value.shape if shape == "static" else shape, name=name)
    v1.add_to_collection(_FEEDS, (tensor.name, value))
    return tensor


def noise(seed, *shape):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


@contextlib.contextmanager
def switch_merge():
    """Build cond and while_loop from Switch and Merge nodes instead of functions."""
    v1.disable_control_flow_v2()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


def session(graph=None):
    """With TensorFlow's own optimizers off."""
    config = v1.ConfigProto(
        allow_soft_placement=True,
        intra_op_parallelism_threads=1,
        inter_op_parallelism_threads=1,
        operation_timeout_in_ms=60_000,
    )
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    return v1.Session(graph=graph, config=config)


def run(graph_def, fetches, feeds, init=()):
    """The fetched values of two steps: the second shows what state carried over."""
    with tf.Graph().as_default() as graph, session(graph) as running:
        tf.import_graph_def(graph_def, name="")
        running.run(list(init))
        return [np.array(value) for _ in range(2) for value in running.run(fetches, feeds)]


def upstream(nodes, name):
    """The names of all that a node waits for, among these NodeDefs."""
    inputs = {node.name: node.input for node in nodes}
    found, pending = set(), [name]
    for each in pending:
        sources = {text.lstrip("^").partition(":")[0] for text in inputs.get(each, ())}
        pending += sources - found
        found |= sources
    return found


class Optimized:
    """An optimized GraphDef, in the forms that tests make assertions about."""

    def __init__(self, result):
        self.report = result.report
        self.graph_def = v1.GraphDef.FromString(result.serialize())
        self.nodes = {node.name: node for node in self.graph_def.node}
        self.functions = {f.signature.name: f for f in self.graph_def.library.function}
        self.ops = Counter(node.op for node in self.graph_def.node)
        self.function_ops = Counter(n.op for f in self.functions.values() for n in f.node_def)
        self.rules = sum((Counter(entry.rules) for entry in self.report.passes), Counter())

    def expression(self, name):
        """Such as "Mul(x, 0.25, ^gate)". Small constants show their values, others their shape."""
        if name.startswith("^"):
            return name
        bare, colon, port = name.partition(":")
        node = self.nodes[bare]
        if node.op == "Const":
            value = tf.make_ndarray(node.attr["value"].tensor)
            return str(value.tolist()) if value.size <= 4 else f"const{list(value.shape)}"
        if not node.input and node.op != "NoOp":
            return bare
        return f"{node.op}({', '.join(map(self.expression, node.input))}){colon}{port}"

    @property
    def outputs(self):
        """The expression behind each of the built outputs."""
        names = sorted(name for name in self.nodes if name.startswith("out") and name[3:].isdigit())
        nodes = [self.nodes[name] for name in names]
        return [self.expression(n.input[0] if n.op == "Identity" else n.name) for n in nodes]


def check(build, config=None, *, bits=True, fetches=(), init=(), trust_shapes=True, **options):
    """`build` returns tensors, which are fetched through Identity nodes out0, out1, ...

    TensorFlow must give the same bits before and after, or with `bits=False`, close values.
    """
    with tf.Graph().as_default() as graph:
        built = tf.nest.flatten(build())
        names = [tf.identity(x, name=f"out{i}").name for i, x in enumerate(built)]
    names, feeds = [*names, *fetches], dict(graph.get_collection(_FEEDS))
    before = graph.as_graph_def()
    settings = {**STRICT, **(config or {})}
    result = graphwright.optimize(
        before, settings, fetches=[*names, *init], trust_shapes=trust_shapes, **options
    )
    after = Optimized(result)
    pairs = zip(
        run(after.graph_def, names, feeds, init), run(before, names, feeds, init), strict=True
    )
    for got, want in pairs:
        (assert_same_bits if bits else assert_close)(got, want)
    return after
