from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright import Check, OptimizationError
from graphwright.passes import arithmetic
from graphwright.rewrite import EXACT, RuleSet, rule
from tests.support.graphs import feed, noise, v1
from tests.support.networks import Images, built
from tests.support.structure import not_inlined


def verdict(build, config=None, check=True, **options):
    network = built(build)
    fetches = [*network.fetches, *network.init]
    return graphwright.optimize(
        network.graph_def, config, fetches=fetches, verify=check, **options
    ).verdict


def network():
    return Images(False).residual_network()


@pytest.fixture
def wrong_rule(monkeypatch):
    @rule("Tanh(x)", EXACT)
    def tanh_is_nearly_linear(b, x):
        return x

    rules = RuleSet(SimpleNamespace(wrong=tanh_is_nearly_linear))
    rules.rules[:0] = arithmetic.RULES.rules
    monkeypatch.setattr(arithmetic, "RULES", rules)


@pytest.mark.parametrize("executor", [None, "numpy", "xla"])
def test_a_right_optimization_passes_and_says_where_it_ran(executor):
    found = verdict(network, check=Check(executor=executor))
    assert (found.passed, found.executor, found.tolerance) == (True, executor or "tensorflow", 1e-4)
    assert found.lines()[0].startswith(f"Verification passed on the {found.executor} executor")


@pytest.mark.parametrize(
    ("config", "options", "tolerance"),
    [
        ({}, {"exact": True}, 0),
        ({"arithmetic_optimization": "AGGRESSIVE"}, {}, 1e-3),
        ({"auto_mixed_precision": "ON"}, {}, 2e-2),
        ({"auto_mixed_precision_mkl": "ON"}, {}, 1e-1),
    ],
)
def test_the_tolerance_follows_the_class_and_the_precision(config, options, tolerance):
    found = verdict(network, config, **options)
    assert (found.passed, found.tolerance) == (True, tolerance)


def test_what_only_a_gpu_runs_in_tensorflow_is_run_on_numpy():
    found = verdict(network, hardware="p100", target="gpu")
    assert (found.passed, found.executor) == (True, "numpy")


@pytest.mark.parametrize(
    ("around", "place"), [(lambda f: f, "bend$"), (not_inlined, "bend in function __inference")]
)
def test_a_wrong_rule_is_caught_and_named(wrong_rule, around, place):
    def build():
        return tf.identity(around(lambda x: tf.tanh(x, "bend"))(network()) * 1.0)

    culprit = f"first change in the arithmetic pass, rule tanh_is_nearly_linear, at node {place}"
    with pytest.raises(OptimizationError, match=culprit):
        verdict(build)
    assert verdict(build, disabled_rules=["tanh_is_nearly_linear"]).passed


def _training():
    table, w = (v1.Variable(tf.random.normal([50, 4])), v1.Variable(noise(0, 4, 7)))
    ids, labels = (v1.placeholder(tf.int64, [None], name) for name in ("ids", "labels"))
    logits = tf.gather(table, ids) @ w
    loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    with tf.control_dependencies([v1.train.MomentumOptimizer(1e-3, 0.9).minimize(loss)]):
        return tf.identity(loss)


def test_a_training_step_gets_valid_indices_and_one_random_start():
    found = verdict(_training)
    assert {"out0:0", "variable Variable", "variable Variable_1/Momentum"} <= found.errors.keys()
    assert (
        list(found.uncompared) == ["the first value of variable Variable"] and not found.mismatches
    )


@graphwright.register_pass("double_the_rate")
class DoubleTheRate(graphwright.CustomPass):
    def optimize(self, graph, context):
        for node in graph.node:
            if node.name == "Momentum/learning_rate":
                node.attr["value"].tensor.float_val[0] = 2e-3


def test_a_wrong_update_is_caught_although_the_fetches_agree():
    config = {"optimizers": ["double_the_rate"]}
    with pytest.raises(
        OptimizationError, match=r"variable Variable.* at node Momentum/learning_rate"
    ):
        verdict(_training, config)


def test_indices_cover_their_table_also_inside_a_saved_model(tmp_path):
    def saved(name, last):
        model = tf.Module()
        model.rows = tf.Variable(np.float32([*range(19), last]))
        lookup = tf.function(lambda i: tf.gather(model.rows, i), autograph=False)
        model.call = tf.function(lambda i: lookup(i), [tf.TensorSpec([None, 64], tf.int32)])
        tf.saved_model.save(model, str(tmp_path / name), model.call)
        return tmp_path / name

    first = saved("a", 19)
    assert graphwright.verify(first, first).passed
    assert "19.0 became 0.0" in str(graphwright.verify(first, saved("b", 0)).mismatches)


def _with_custom_op():
    graph = built(lambda: [tf.sin(x := feed("x", [1, 2])), tf.cos(x)])
    next(node for node in graph.graph_def.node if node.op == "Sin").op = "Mystery"
    return graph


def test_a_custom_op_is_said_and_is_no_pass():
    graph = _with_custom_op()
    result = graphwright.optimize(graph.graph_def, fetches=graph.fetches, verify=True)
    assert (result.verdict.passed, list(result.verdict.errors)) == (False, ["out1:0"])
    assert (
        result.report.warnings[1] == "Not compared: out0:0: the tensorflow executor lacks Mystery"
    )
    assert "passed" not in str(result.report.warnings + result.report.notes)


@pytest.mark.parametrize(
    ("build", "why"),
    [
        (lambda x: x + tf.random.normal([2]), "which has no seed"),
        (lambda x: tf.random.normal([]) > 9, "which has no seed"),
        (lambda x: tf.sqrt(-tf.abs(x) - 1), "all NaN"),
        (lambda x: tf.debugging.check_numerics(x / 0.0, ""), "give --inputs"),
    ],
)
def test_what_cannot_be_compared_is_said(build, why):
    found = verdict(lambda: build(feed("x", [1, 2])))
    assert not found.passed and why in found.uncompared["out0:0"]


def test_seeded_random_numbers_are_compared():
    assert verdict(lambda: feed("x", [1, 2]) + tf.random.normal([2], seed=1)).passed


def test_files_are_not_written_unless_allowed(tmp_path):
    def build():
        with tf.control_dependencies([tf.io.write_file(str(tmp_path / "made"), "text")]):
            return feed("x", [1, 2]) + 1

    assert "WriteFile" in verdict(build).uncompared["out0:0"]
    assert not list(tmp_path.iterdir())
    assert verdict(build, check=Check(allow_side_effects=True)).passed
    assert (tmp_path / "made").exists()


def test_the_users_inputs_are_the_ones_that_count():
    first, second = (
        built(lambda b=b: tf.minimum(feed("x", [1]), b)).graph_def for b in (99.0, 50.0)
    )
    assert graphwright.verify(first, second).passed
    assert graphwright.verify(first, second, Check(inputs={"x": [70]})).mismatches


def test_both_sides_of_a_flag_are_tried():
    def build(factor):
        x = feed("x", [1, 2])
        return tf.cond(feed("training", False, bool), lambda: x * factor, lambda: x)

    assert graphwright.verify(built(build, 2.0).graph_def, built(build, 3.0).graph_def).mismatches


def test_exact_sees_the_sign_of_a_zero():
    first, second = (built(lambda z=z: tf.abs(feed("x", [1])) * z).graph_def for z in (0.0, -0.0))
    assert graphwright.verify(first, second).passed
    assert "sign" in graphwright.verify(first, second, exact=True).mismatches["out0"]


def test_rounding_that_the_graph_magnifies_is_no_mismatch():
    def build(grouped):
        x = feed("x", noise(0, 64))
        return tf.sin(x * (1.1 * 3e6) if grouped else x * 1.1 * 3e6)

    found = graphwright.verify(built(build, False).graph_def, built(build, True).graph_def)
    assert not found.mismatches and "changes it as much" in found.uncompared["out0"]
