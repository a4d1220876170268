"""Has TensorFlow run a case before and after optimizing, and compares the results."""

import traceback
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

import graphwright
from tests.differential.sketch import FLOATS
from tests.support.graphs import STRICT, Optimized, session, v1
from tests.support.kernels import assert_same_bits

# Values are of order 1. A wrong rewrite is off by about that much, and rounding by 1e-6.
_TOLERANCE = 2e-3


@dataclass
class Verdict:
    steps: int = 0
    """How many of the case's runs TensorFlow accepts, and so were compared."""
    rules: Counter = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)


def _steadied(graph_def):
    """A copy in which TensorFlow itself adds no differences."""
    copy = v1.GraphDef()
    copy.CopyFrom(graph_def)
    bodies = [(function.node_def, ":y:0") for function in copy.library.function]
    for nodes, port in ((copy.node, ""), *bodies):
        for node in list(nodes):
            if node.op.endswith("PartitionedCall"):
                _turn_off_grappler(node)
            elif node.op == "AddN" and node.attr["T"].type in FLOATS:
                _fix_summation_order(node, nodes, port)
    return copy


def _turn_off_grappler(call):
    """A call carries a config of its own, under which TensorFlow would optimize its body."""
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    call.attr["config_proto"].s = config.SerializeToString()


def _fix_summation_order(total, nodes, port):
    """AddN starts from the first operand whose buffer it can reuse, so give it a fresh one."""
    for suffix in ("negated", "restored"):
        copy = nodes.add(name=f"{total.name}/{suffix}", op="Neg", input=total.input[:1])
        copy.attr["T"].type = total.attr["T"].type
        total.input[0] = copy.name + port


def results(case, graph_def):
    """Yields, for each run, the fetched values and then those of the variables, by name."""
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(_steadied(graph_def), name="")
    with session(graph) as running:
        running.run(case.initializers)
        for feeds in case.runs:
            fetched, _ = running.run([{name: name for name in case.fetches}, case.targets], feeds)
            yield fetched | running.run({name: name for name in case.final_reads})


def expected_results(case):
    """Up to the first run that TensorFlow rejects, such as a Reshape to -1 of no elements."""
    accepted = []
    try:
        for values in results(case, case.graph_def):
            accepted.append(values)
    except tf.errors.InvalidArgumentError:
        pass
    return accepted


def optimize(case, config, trust_shapes):
    result = graphwright.optimize(
        case.graph_def,
        STRICT | config,
        fetches=[*case.fetches, *case.targets, *case.final_reads, *case.initializers],
        feeds=list(case.runs[0]),
        trust_shapes=trust_shapes,
        exact=case.exact,
    )
    return Optimized(result)


def _compare(case, expected, graph_def):
    for step, (wanted, found) in enumerate(zip(expected, results(case, graph_def), strict=False)):
        for name in wanted:
            got, want = np.asarray(found[name]), np.asarray(wanted[name])
            try:
                if case.exact or want.dtype.kind != "f":
                    assert_same_bits(got, want)
                else:
                    assert (got.dtype, got.shape) == (want.dtype, want.shape)
                    np.testing.assert_allclose(got, want, _TOLERANCE, _TOLERANCE)
            except AssertionError as error:
                raise AssertionError(f"{name} differs in run {step}: {error}") from None


def judge(case):
    expected = expected_results(case)
    verdict = Verdict(steps=len(expected))
    for config, trust_shapes in case.settings if expected else ():
        rules = Counter()
        try:
            optimized = optimize(case, config, trust_shapes)
            rules = optimized.rules
            _compare(case, expected, optimized.graph_def)
        except Exception as error:
            cause = "".join(traceback.format_exception_only(error))[:700]
            verdict.failures.append(
                f"seed {case.seed}: exact={case.exact}, {trust_shapes=}, {config=}\n"
                f"rules: {', '.join(sorted(rules))}\n{cause}"
            )
        verdict.rules += rules
    return verdict
