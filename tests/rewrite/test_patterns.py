"""The pattern language."""

import numpy as np
import pytest
import tensorflow as tf

from graphwright.formats import graph_def
from graphwright.ir import Role, Tensor
from graphwright.ops import OpTable
from graphwright.ops.reductions import Reduction
from graphwright.rewrite.patterns import Pattern, one_of
from tests.support.graphs import v1

raw = tf.raw_ops


def root_of(build):
    with tf.Graph().as_default() as graph:
        name = build(*(v1.placeholder(tf.float32, [2, 2], each) for each in "ab")).op.name
    data = memoryview(graph.as_graph_def().SerializeToString())
    return graph_def.read(data, OpTable()).main.nodes[name]


def shown(captured):
    if isinstance(captured, list):
        return list(map(shown, captured))
    if isinstance(captured, Tensor):
        return captured.array.tolist()
    return captured.node.name if hasattr(captured, "node") else captured


def twice(x):
    return x - x


MAYBE = "maybe(outer := Relu(once(Sub(x, _))))"
CASES = [
    ("Sub(x, y)", lambda a, b: a - b, [{"x": "a", "y": "b"}]),
    ("Sub(x, x)", lambda a, b: a - b, []),
    ("Mul(x, y)", lambda a, b: a * b, [{"x": "a", "y": "b"}, {"x": "b", "y": "a"}]),
    ("Mul(x, x)", lambda a, b: a * a, [{"x": "a"}]),
    ("Add(x, const(c))", lambda a, b: raw.Add(x=2.0, y=a), [{"x": "a", "c": 2}]),
    ("Add(x, const(c))", lambda a, b: a + 2, [{"x": "a", "c": 2}]),
    ("Sub(Mul(x, _), x)", lambda a, b: a * b - b, [{"x": "b"}]),
    ("Sub(once(Neg(_)), _)", lambda a, b: twice(-a), []),
    ("AddN(x, *rest)", lambda a, b: tf.add_n([a, b, b]), [{"x": "a", "rest": ["b", "b"]}]),
    ("_(*_, last)", lambda a, b: tf.add_n([a, a, b]), [{"last": "b"}]),
    ("Neg(x) | Sub(0, x)", lambda a, b: 0 - a, [{"x": "a"}]),
    ("Neg(x) | Sub(0, x)", lambda a, b: 1 - a, []),
    ("Sub(0, x)", lambda a, b: np.zeros(2, np.float32) - a, []),
    ("Sum(x, _, keep_dims=True)", lambda a, b: tf.reduce_sum(a, 0, True), [{"x": "a"}]),
    ("Sum(x, _, keep_dims=True)", lambda a, b: tf.reduce_sum(a, 0), []),
    ("LeakyRelu(x, alpha=0.25 | 0.5)", lambda a, b: tf.nn.leaky_relu(a, 0.5), [{"x": "a"}]),
    (
        "Sum(Max(_, _, keep_dims=keeps), _, keep_dims=keeps)",
        lambda a, b: tf.reduce_sum(tf.reduce_max(a, 0), 0),
        [{"keeps": False}],
    ),
    (
        "Sum(Max(_, _, keep_dims=keeps), _, keep_dims=keeps)",
        lambda a, b: tf.reduce_sum(tf.reduce_max(a, 0), 0, True),
        [],
    ),
    (MAYBE, lambda a, b: tf.nn.relu(a - b), [{"outer": "Relu", "x": "a"}]),
    (MAYBE, lambda a, b: a - b, [{"outer": None, "x": "a"}]),
    (MAYBE, lambda a, b: tf.tanh(a - b), []),
    (f"{one_of(Reduction)}(x, _)", lambda a, b: tf.reduce_prod(a), [{"x": "a"}]),
    (
        "product(c, Erf(y), x)",
        lambda a, b: (-a / 4) * (tf.math.erf(b) * 2),
        [{"c": -0.5, "x": "a", "y": "b"}],
    ),
    ("product(c, x, x, x)", lambda a, b: tf.square(a) * a, [{"c": 1, "x": "a"}]),
    ("product(c, x, x)", lambda a, b: tf.square(a) * a, []),
    ("Neg(product(c, x))", lambda a, b: -a, [{"c": 1, "x": "a"}]),
]


@pytest.mark.parametrize(("text", "build", "expected"), CASES, ids=[case[0] for case in CASES])
def test_matches(text, build, expected):
    pattern, root = Pattern(text), root_of(build)
    found = [{name: shown(x) for name, x in each.items()} for each in pattern.matches(root)]
    assert found == expected
    producers = [value.node.op.name for value in root.inputs]
    assert pattern.admits(root.op.name, root.op.commutative, producers) or not expected


@pytest.mark.parametrize("role", [Role.PINNED, Role.FED])
def test_no_pattern_looks_through_an_opaque_node(role):
    root = root_of(lambda a, b: tf.abs(-a))
    assert Pattern("Abs(Neg(x))").matches(root)
    root.inputs[0].node.role = role
    assert not Pattern("Abs(Neg(x))").matches(root)


@pytest.mark.parametrize("text", ["Neg(x.y)", "maybe(x)"])
def test_other_python_is_refused(text):
    with pytest.raises(SyntaxError):
        Pattern(text).matches(root_of(lambda a, b: -a))
