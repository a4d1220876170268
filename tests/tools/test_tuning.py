"""Tuning. Which choice wins depends on the machine, so no test says which."""

import time

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright.tools.tuning import timing
from tests.support import shell
from tests.support.graphs import noise, v1
from tests.support.networks import assert_near, built
from tests.support.replicas import after_update, batch, ids


def network():
    x = tf.gather(noise(0, 9, 64), ids("i", 9))
    wide, narrow = (tf.nn.relu(x @ noise(n, 64, n) + noise(1, n)) for n in (448, 64))
    return tf.reduce_sum(tf.exp(-wide), 1) + tf.reduce_max(narrow, 1)


def test_each_choice_is_tried_and_the_arguments_reproduce_the_winner():
    original = built(network)
    tuned = graphwright.tune(
        original.graph_def, seconds=8, fetches=original.fetches, target="cpu", trust_shapes=True
    )
    assert [attempt.choice for attempt in tuned.attempts][:1] == ["XLA for the whole graph"]
    assert tuned.attempts[0].speedup > 0
    assert tuned.speedup >= 1
    assert tuned.result.verdict.passed
    assert (
        graphwright.optimize(original.graph_def, **tuned.arguments).serialize()
        == tuned.result.serialize()
    )


def test_the_command_writes_a_job_that_writes_the_same_bytes(tmp_path):
    source, output = tmp_path / "in[1].pb", tmp_path / "{out}.pb"
    original = built(lambda: after_update(tf.tanh(batch("x", 4) @ tf.Variable(noise(0, 4, 4)))))
    source.write_bytes(original.graph_def.SerializeToString())
    done = shell.graphwright(
        "tune", source, "-o", output, "--fetch", "out0", "--fetch", "init", "--seconds", "0.001"
    )
    assert (done.status, done.err) == (0, "")
    assert "no time was left" in done.out
    tuned = output.read_bytes()
    output.unlink()
    assert shell.graphwright("batch", f"{output}.job.pbtxt").status == 0
    assert output.read_bytes() == tuned


def test_a_graph_that_must_not_run_is_not_tuned():
    original = built(lambda: v1.py_func(np.sin, [batch("x", 2)], tf.float32))
    with pytest.raises(graphwright.RunError, match="--allow-side-effects"):
        graphwright.tune(original.graph_def, fetches=original.fetches)


def test_only_a_clear_win_counts(monkeypatch):
    """The steps move a clock of their own, so nothing here is timed."""
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def taking(*seconds):
        turns = iter(seconds * 99)
        return lambda: clock.__setitem__(0, clock[0] + next(turns))

    assert timing.race(taking(3), taking(2), 0) == (1.5, True, 3, 2)
    assert not timing.race(taking(3), taking(2.99), 0).is_won
    assert not timing.race(taking(3), taking(2, 4), 0).is_won


@pytest.mark.parametrize("scope", ["graph", "regions"])
def test_tensorflow_compiles_what_is_marked_but_still_checks_indices(scope):
    original = built(network)
    optimized = original.optimized(target="cpu", xla=scope)
    marked = {node.op for node in optimized.graph_def.node if node.attr["_XlaCompile"].b}
    assert ("Exp" in marked, "MatMul" in marked, "GatherV2" in marked) == (
        True,
        scope == "graph",
        False,
    )
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(original.optimized(target="cpu", xla=scope).graph_def, name="")
        trace, options = v1.RunMetadata(), v1.RunOptions(output_partition_graphs=True)
        assert_near(
            session.run(original.fetches, original.feeds, options, trace), original.run()[:1]
        )
        assert "_XlaRun" in {node.op for node in trace.partition_graphs[0].node}
        with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
            session.run(original.fetches, {"i:0": [9]})
