"""Tables of cases for rewrite rules. A test module subclasses `RuleTests` and fills two tables."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
import pytest
import tensorflow as tf

from graphwright.rewrite import EXACT, ROUNDING, UNSAFE
from tests.support.firing import assert_settled, recorded
from tests.support.graphs import check, feed, noise, switch_merge, v1

raw = tf.raw_ops

EDGES = [np.nan, np.inf, -np.inf, -0.0, 0.0, 1.0, -2.5, 41.0, 3e38, 1e-30, -7.0]
"""More than a vector register holds, so that kernels take both of their paths."""

_TOGGLES = ("constant_folding", "arithmetic_optimization", "shape_optimization")
_ALLOWING = {
    EXACT: {"exact": True},
    ROUNDING: {"bits": False},
    UNSAFE: {"bits": False, "config": dict.fromkeys(_TOGGLES, "AGGRESSIVE")},
}


def given(name, value, dtype=np.float32, shape="static"):
    """A placeholder outside any branch or loop."""
    with tf.control_dependencies(None):
        return feed(name, value, dtype, shape)


def edges(name="x", dtype=np.float32, shape="static"):
    with np.errstate(over="ignore"):
        return given(name, np.roll(EDGES, ord(name[0])), dtype, shape)


def floats(name, *dims, dtype=np.float32, shape="static"):
    return given(name, noise(ord(name[0]), *dims), dtype, shape)


def batch(name, *dims):
    """The first size is not known until the graph runs."""
    return floats(name, *dims, shape=(None, *dims[1:]))


def activation(*dims):
    """Rows of a trained table. Unlike a feed, they cannot be round numbers."""
    ids = np.arange(np.prod(dims[:-1])).reshape(dims[:-1]) % 12
    return tf.gather(noise(0, 12, dims[-1]), given("x", ids, np.int32, (None, *dims[1:-1])))


def looked_up(width):
    """The expression of an `activation`."""
    return f"GatherV2(const[12, {width}], x, 0)"


def ints(name="x", dtype=np.int32, shape="static"):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.max, 0, 1, 7], dtype)
    return given(name, np.roll(values, ord(name[0])), dtype, shape)


def and_inner(inner, outer):
    """`outer(inner)`, where the inner value has a second reader."""
    return outer(inner), inner


def elsewhere(build):
    with tf.device("/cpu:1"):
        return build()


class Fires(NamedTuple):
    rule: str
    build: Callable
    result: str
    """The outputs' expressions, joined by semicolons."""
    numerics: int = EXACT
    """The lowest class that allows the rewrite."""


class Declines(NamedTuple):
    rule: str
    why: str
    build: Callable
    numerics: int = ROUNDING
    """The class that is allowed, without the rule firing."""


def optimized(build, numerics, **options):
    return check(build, **_ALLOWING[numerics], **options)


def results(after):
    """The outputs' expressions. An output that was folded holds its constant itself."""
    nodes = [node for name, node in sorted(after.nodes.items()) if name.startswith("out")]
    named = [node.name if node.op == "Const" else node.input[0] for node in nodes]
    return "; ".join(map(after.expression, named))


def _flat(build):
    return tf.nest.flatten(build())


def _in_both_branches(build):
    """A dead branch that came alive would win the Merge, or make it fail."""

    def built():
        zeros = [tf.zeros([], x.dtype) for x in _flat(build)]
        with switch_merge():
            flags = [given("flag", flag, bool) for flag in (True, False)]
            return [v1.cond(f, lambda: _flat(build), lambda: zeros, strict=True) for f in flags]

    return built


def _in_loop(build):
    def built():
        zeros = [tf.zeros([], x.dtype) for x in _flat(build)]
        rounds = given("rounds", 2, np.int32)
        with switch_merge():
            return v1.while_loop(
                lambda i, *_: i < rounds,
                lambda i, *_: [i + 1, *_flat(build)],
                [0, *zeros],
                [tf.TensorShape([]), *[tf.TensorShape(None)] * len(zeros)],
            )

    return built


class RuleTests:
    """Subclasses list their cases. In each, TensorFlow compares the graph before and after."""

    fires: ClassVar[list[Fires]]
    declines: ClassVar[list[Declines]]
    options: ClassVar[dict] = {}

    def pytest_generate_tests(self, metafunc):
        if "firing" in metafunc.fixturenames:
            metafunc.parametrize("firing", self.fires, ids=lambda case: case.rule)
        elif "typical" in metafunc.fixturenames:
            first = {case.rule: case for case in reversed(self.fires)}
            metafunc.parametrize("typical", first.values(), ids=list(first))
        elif "near_miss" in metafunc.fixturenames:
            metafunc.parametrize("near_miss", self.declines, ids=lambda c: f"{c.rule}: {c.why}")

    def test_fires_in_its_class_and_no_stricter_one(self, firing):
        with recorded() as runs:
            after = optimized(firing.build, firing.numerics, **self.options)
        assert_settled(*runs[0])
        assert results(after) == firing.result
        assert firing.rule in after.rules
        if firing.numerics != EXACT:
            assert (
                firing.rule
                not in optimized(firing.build, firing.numerics - 1, **self.options).rules
            )

    def test_declines(self, near_miss):
        assert (
            near_miss.rule
            not in optimized(near_miss.build, near_miss.numerics, **self.options).rules
        )

    @pytest.mark.parametrize("setting", [_in_both_branches, _in_loop])
    def test_keeps_results_in_control_flow(self, typical, setting):
        after = optimized(setting(typical.build), typical.numerics, **self.options)
        assert typical.rule in after.rules

    def test_keeps_inner_nodes_that_are_fetched(self, typical):
        with tf.Graph().as_default() as graph:
            typical.build()
        tensors = (op.outputs[0] for op in graph.get_operations())
        names = [x.name for x in tensors if x.dtype != tf.variant]
        optimized(typical.build, typical.numerics, fetches=names, **self.options)
