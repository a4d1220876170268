"""TensorFlow computes the same from random graphs before and after they are optimized."""

import dataclasses
import functools
from collections import Counter

import pytest
import tensorflow as tf

import graphwright
from graphwright.analysis.sensitivity import Sensitivity
from graphwright.passes import arithmetic, constant_folding, shapes
from tests.differential.cases import FAMILIES, Case, Setting, generate
from tests.differential.judge import judge

SEEDS = {"general": range(110), "networks": range(40), "hazards": range(60)}
CASES = [(family, seed) for family, seeds in SEEDS.items() for seed in seeds]


@functools.cache
def verdict(family, seed):
    return judge(FAMILIES[family](seed))


@pytest.mark.parametrize(("family", "seed"), CASES)
def test_results_do_not_change(family, seed):
    assert not verdict(family, seed).failures, "\n".join(verdict(family, seed).failures)


@pytest.mark.parametrize("family", SEEDS)
def test_tensorflow_accepts_nearly_all_runs(family):
    offered = len(SEEDS[family]) * len(generate(0).runs)
    assert sum(verdict(family, seed).steps for seed in SEEDS[family]) > 0.9 * offered


def test_most_rules_fire():
    verdicts = [verdict(*case) for case in CASES]
    fired = set(sum((each.rules for each in verdicts), Counter()))
    rules = {r.name for each in (arithmetic, constant_folding, shapes) for r in each.RULES.rules}
    assert len(rules & fired) > 0.8 * len(rules), sorted(rules - fired)
    assert fired >= {
        "call_chosen_branch",
        "drop_implied_control_edge",
        "hoist_invariant",
        "inline_call",
        "merge_duplicate",
        "move_channels_first",
        "move_channels_last",
        "recompute",
        "remove_dead_branch",
        "remove_identity",
        "skip_loop",
        "specialize_call",
        "swap",
        "use_float16",
    }


@pytest.mark.parametrize("seed", range(6))
def test_a_seed_always_gives_the_same_graph(seed):
    def ops(case):
        return [(node.name, node.op) for node in case.graph_def.node]

    assert ops(generate(seed)) == ops(generate(seed))


@graphwright.register_pass("swap_subtraction")
class SwapSubtraction(graphwright.CustomPass):
    def optimize(self, graph, context):
        for node in graph.node:
            if node.op == "Sub":
                node.input[0], node.input[1] = node.input[1], node.input[0]


@graphwright.register_pass("negate_by_subtracting")
class NegateBySubtracting(graphwright.CustomPass):
    """-x becomes 0 - x, which is wrong only in the sign of a zero."""

    def optimize(self, graph, context):
        for node in [node for node in graph.node if node.op == "Neg"]:
            dtype = node.attr["T"].type
            zero = graph.node.add(name=f"{node.name}/zero", op="ZerosLike", input=node.input[:1])
            zero.attr["T"].type = dtype
            node.op = "Sub"
            node.input.insert(0, zero.name)


@graphwright.register_pass("forget_updates")
class ForgetUpdates(graphwright.CustomPass):
    def optimize(self, graph, context):
        for node in graph.node:
            if node.op == "AssignAddVariableOp":
                node.op = "AssignVariableOp"


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("swap_subtraction", True),
        ("swap_subtraction", False),
        ("negate_by_subtracting", True),
        ("forget_updates", True),
    ],
)
def test_a_wrong_pass_is_caught(name, exact):
    settings = [Setting({"optimizers": [name], "meta_optimizer_iterations": "ONE"}, False)]
    cases = (dataclasses.replace(generate(seed), settings=settings) for seed in range(500))
    failures = (text for case in cases if case.exact == exact for text in judge(case).failures)
    assert "differs in run" in next(failures)


def test_a_rounding_rule_without_the_sensitivity_analysis_is_caught(monkeypatch):
    monkeypatch.setattr(Sensitivity, "is_sensitive", lambda *_: False)
    failures = (text for seed in range(200) for text in judge(FAMILIES["hazards"](seed)).failures)
    assert "differs in run" in next(failures)


@graphwright.register_pass("crash")
class Crash(graphwright.CustomPass):
    def optimize(self, graph, context):
        raise RuntimeError("crashed")


def test_a_crash_counts_even_in_a_graph_whose_results_vary():
    with tf.Graph().as_default() as graph:
        tf.identity(tf.random.uniform([9]), name="y")
    settings = [Setting({}, False), Setting({"optimizers": ["crash"]}, False)]
    (failure,) = judge(
        Case(0, True, graph.as_graph_def(), [], ["y:0"], [], [], [{}], settings)
    ).failures
    assert "crashed" in failure
