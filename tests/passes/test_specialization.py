import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.python.client import pywrap_tf_session as c_api
from tensorflow.python.framework import c_api_util

import graphwright
from tests.support.graphs import STRICT, Optimized, check, feed, noise, session, v1
from tests.support.structure import (
    INIT,
    body_ops,
    flag,
    mark,
    nodes_of,
    not_inlined,
    variable,
    vector,
)

CALLS = ("PartitionedCall", "StatefulPartitionedCall")


@pytest.mark.fires("specialize_call")
def test_constants_move_in_and_unread_results_go():
    function = not_inlined(lambda x, k: (tf.cos(x), x * (k + 1)))
    result = check(lambda: function(vector(), tf.constant(2.0))[1])
    (call,) = nodes_of(result, *CALLS)
    assert call.input == ["x"]
    assert sorted(set(body_ops(result, call)) - {"Identity"}) == ["Const", "Mul"]
    assert len(result.functions) == 1


def test_calls_with_the_same_constants_share_a_copy():
    function = not_inlined(lambda x, k: x * k)

    def build():
        return [function(vector(f"x{i}", i), tf.constant(k)) for i, k in enumerate([2.0, 3.0, 2.0])]

    result = check(build)
    assert result.rules["specialize_call"] == 3
    assert len(result.functions) == 2


def test_call_with_effects_keeps_its_results():
    def build():
        v = variable()
        function = not_inlined(lambda k: (v.assign_add(k).read_value(), k + 1))
        with tf.control_dependencies([function(tf.constant(2.0))[1]]):
            return v.read_value()

    (call,) = nodes_of(check(build, init=INIT), *CALLS)
    assert (len(call.attr["Tin"].list.type), len(call.attr["Tout"].list.type)) == (1, 2)


@pytest.mark.parametrize("taken", [True, False])
def test_constant_of_a_branch_still_decides_whether_the_call_runs(taken):
    def build():
        no, yes = tf.raw_ops.Switch(data=vector(), pred=flag(taken))
        with tf.control_dependencies([tf.identity(yes)]):
            k = tf.constant(2.0)
        return tf.raw_ops.Merge(inputs=[not_inlined(lambda k: tf.fill([3], k))(k), no])

    assert check(build).rules["specialize_call"] == 1


def test_large_constant_stays_outside():
    result = check(lambda: not_inlined(tf.multiply)(feed("x", 2.0), tf.constant(noise(1, 1000))))
    assert not result.rules["specialize_call"]


@pytest.mark.declines("specialize_call")
def test_call_marked_nospecialize_stays_as_it_is():
    def build():
        called = not_inlined(tf.multiply)(vector(), tf.constant(2.0))
        mark(called.op, _nospecialize=True)
        return called

    assert not check(build).rules["specialize_call"]


def _padded(x):
    return tf.zeros(tf.shape(x)) + tf.cast(tf.size(x), tf.float32)


@pytest.mark.parametrize(("sizes", "folds"), [((3, 3), True), ((3, 4), False)])
def test_body_is_optimized_for_what_all_its_calls_agree_on(sizes, folds):
    def build():
        function = not_inlined(_padded).get_concrete_function(tf.TensorSpec([None]))
        return [function(feed(f"x{i}", noise(i, size))) for i, size in enumerate(sizes)]

    result = check(build)
    assert bool(result.function_ops["Size"]) != folds


def test_growing_loop_variable_is_not_taken_for_its_first_shape():
    def build():
        def body(i, grown, steady):
            return i + 1, tf.concat([grown, _padded(grown)], 0), steady + _padded(steady)

        loose = tf.TensorShape([None])
        start = [0, vector(), vector("y", 1)]
        invariants = [tf.TensorShape([]), loose, loose]
        return tf.while_loop(lambda i, *_: i < 3, body, start, shape_invariants=invariants)

    assert check(build).function_ops["Size"] == 1


def _type(name="T", value="type: DT_FLOAT"):
    return f'attr {{ key: "{name}" value {{ {value} }} }}'


GENERIC = _type(value='placeholder: "T"')
SIGNATURE = """input_arg { name: "x" type_attr: "T" } output_arg { name: "y" type_attr: "T" }
    attr { name: "T" type: "type" }"""


def _library(square_attrs=""):
    return f"""library {{
      function {{
        signature {{ name: "Twice" {SIGNATURE} }}
        node_def {{ name: "once" op: "Squared" input: "x" {GENERIC} }}
        node_def {{ name: "again" op: "Squared" input: "once:y:0" {GENERIC} }}
        ret {{ key: "y" value: "again:y:0" }}
      }}
      function {{
        signature {{ name: "Squared" {SIGNATURE} }}
        node_def {{ name: "product" op: "Mul" input: ["x", "x"] {GENERIC} }}
        ret {{ key: "y" value: "product:z:0" }}
        {square_attrs}
      }}
    }}"""


def _run(graph_def, fetches, feeds):
    """Python's importer refuses polymorphic functions, which TensorFlow's own accepts."""
    graph, options = tf.Graph(), c_api_util.ScopedTFImportGraphDefOptions()
    with graph._c_graph.get() as c_graph, c_api_util.tf_buffer(graph_def.SerializeToString()) as b:
        imported = c_api.TF_GraphImportGraphDefWithResults(c_graph, b, options.options)
    c_api.TF_DeleteImportGraphDefResults(imported)
    graph._add_new_tf_operations(compute_devices=False)
    with session(graph) as running:
        return running.run(fetches, feeds)


def _check_text(text, feeds):
    before = text_format.Parse(text + " versions { producer: 1000 }", v1.GraphDef())
    fetches = [f"{node.name}:0" for node in before.node if node.name.startswith("out")]
    result = Optimized(graphwright.optimize(before, STRICT, fetches=fetches))
    np.testing.assert_equal(_run(result.graph_def, fetches, feeds), _run(before, fetches, feeds))
    return result


INT = _type(value="type: DT_INT32")
POLYMORPHIC_CALLS = f"""
    node {{ name: "x" op: "Placeholder" {_type("dtype")} }}
    node {{ name: "n" op: "Placeholder" {_type("dtype", "type: DT_INT32")} }}
    node {{ name: "out0" op: "Twice" input: "x" {_type()} }}
    node {{ name: "out1" op: "PartitionedCall" input: "n"
            {_type("Tin", "list { type: DT_INT32 }")} {_type("Tout", "list { type: DT_INT32 }")}
            {_type("f", f'func {{ name: "Twice" {INT} }}')} }}"""
FEEDS = {"x:0": 1.5, "n:0": 3}


@pytest.mark.fires("bind_function_attributes")
def test_polymorphic_functions_are_bound_and_inlined():
    result = _check_text(POLYMORPHIC_CALLS + _library(), FEEDS)
    assert result.ops["Mul"] + result.ops["Square"] == 4
    assert not result.functions


def test_polymorphic_function_marked_nospecialize_stays():
    result = _check_text(POLYMORPHIC_CALLS + _library(_type("_nospecialize", "b: true")), FEEDS)
    assert (result.ops + result.function_ops)["Squared"] == 4


@pytest.mark.parametrize("polymorphic", [False, True])
def test_recursive_function_stays_a_call(polymorphic):
    concrete = 'input_arg { name: "x" type: DT_INT32 } output_arg { name: "y" type: DT_INT32 }'
    signature, bound, own = (SIGNATURE, INT, GENERIC) if polymorphic else (concrete, "", INT)
    passed = GENERIC if polymorphic else ""
    types = "list { type: DT_INT32 }"

    def scalar(name, value):
        tensor = _type("value", f"tensor {{ dtype: DT_INT32 int_val: {value} }}")
        return f'{{ name: "{name}" op: "Const" {_type("dtype", "type: DT_INT32")} {tensor} }}'

    text = f"""
    node {scalar("three", 3)}
    node {{ name: "out" op: "Count" input: "three" {bound} }}
    library {{
      function {{
        signature {{ name: "Count" {signature} }}
        node_def {{ name: "choice" op: "If" input: ["x", "x"] {_type("Tcond", "type: DT_INT32")}
          {_type("Tin", types)} {_type("Tout", types)}
          {_type("then_branch", f'func {{ name: "Down" {passed} }}')}
          {_type("else_branch", f'func {{ name: "Stop" {passed} }}')} }}
        ret {{ key: "y" value: "choice:output:0" }}
      }}
      function {{
        signature {{ name: "Down" {signature} }}
        node_def {scalar("one", 1)}
        node_def {{ name: "less" op: "Sub" input: ["x", "one:output:0"] {own} }}
        node_def {{ name: "rest" op: "Count" input: "less:z:0" {passed} }}
        node_def {{ name: "sum" op: "AddV2" input: ["x", "rest:y:0"] {own} }}
        ret {{ key: "y" value: "sum:z:0" }}
      }}
      function {{ signature {{ name: "Stop" {signature} }} ret {{ key: "y" value: "x" }} }}
    }}"""
    assert _check_text(text, {}).nodes["out"].op == "Count"
