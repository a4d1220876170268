"""TensorFlow computes the same from random graphs before and after they are optimized."""

import dataclasses
import functools
from collections import Counter

import pytest

import graphwright
from graphwright.passes import arithmetic, constant_folding, shapes
from tests.differential.cases import Setting, generate, generate_network
from tests.differential.judge import judge

SEEDS, NETWORK_SEEDS = range(110), range(40)


@functools.cache
def verdict(seed):
    return judge(generate(seed))


@pytest.mark.parametrize("seed", SEEDS)
def test_results_do_not_change(seed):
    assert not verdict(seed).failures, "\n".join(verdict(seed).failures)


@functools.cache
def network_verdict(seed):
    return judge(generate_network(seed))


@pytest.mark.parametrize("seed", NETWORK_SEEDS)
def test_networks_do_not_change(seed):
    assert network_verdict(seed).steps >= 3
    assert not network_verdict(seed).failures, "\n".join(network_verdict(seed).failures)


def test_tensorflow_accepts_nearly_all_runs():
    offered = len(SEEDS) * len(generate(0).runs)
    assert sum(verdict(seed).steps for seed in SEEDS) > 0.95 * offered


def test_most_rules_fire():
    verdicts = *map(verdict, SEEDS), *map(network_verdict, NETWORK_SEEDS)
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
