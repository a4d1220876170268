"""Users' passes, and through them the driver: rounds, failures, verifiers and the timeout."""

import os
import time

import pytest

import graphwright
from graphwright import CustomPass, InputError, OptimizationError
from graphwright.optimizer import custom
from graphwright.protos.graph_pb2 import GraphDef
from tests.support.plain import SAMPLE, command, ops, optimize, parse


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    monkeypatch.setattr(custom, "_registered", {})


def register(name, function):
    @graphwright.register_pass(name)
    class Pass(CustomPass):
        def optimize(self, graph, context):
            return function(graph, context, self.parameters)

    return {"custom_optimizers": [{"name": name}]}


def set_activation(graph, _, parameters):
    graph.node[-1].op = parameters["op"].s.decode()


@pytest.mark.fires("rewrite_graph")
def test_a_pass_gets_its_parameters_and_runs_after_the_built_in_ones():
    register("activation", set_activation)
    config = (
        "custom_optimizers { name: 'activation' parameter_map { key: 'op' value { s: 'Elu' } } }"
    )
    after, report = optimize(SAMPLE, config)
    assert ops(after) == {"x": "Placeholder", "five": "Const", "scaled": "Mul", "logits": "Elu"}
    changes = {entry.name: entry.changes for entry in report.passes}
    assert list(changes).index("activation") == list(changes).index("dependency") + 1
    assert changes["activation"] == 1

    _, report = optimize(SAMPLE, f"{config} optimizers: ['activation', 'constfold']")
    assert [(entry.name, entry.error) for entry in report.passes] == [
        ("activation", None),
        ("constfold", None),
    ]


def test_a_pass_is_told_what_must_stay_and_may_return_a_new_graph():
    seen = []

    def replace(graph, context, _):
        seen.append(context)
        return parse(SAMPLE.replace("Relu", "Tanh"))

    after, _ = optimize(SAMPLE, register("replace", replace), target="cpu")
    assert ops(after)["logits"] == "Tanh"
    assert seen[0] == graphwright.PassContext(frozenset({"x", "logits"}), frozenset({"x"}), "cpu")


@pytest.mark.parametrize(("setting", "rounds"), [("DEFAULT_NUM_ITERS", 2), ("ONE", 1), ("TWO", 2)])
def test_iterations(setting, rounds):
    def mark(graph, *_):
        graph.node[-1].attr["_visits"].i += 1

    after, _ = optimize(SAMPLE, {**register("mark", mark), "meta_optimizer_iterations": setting})
    assert after.node[-1].attr["_visits"].i == rounds


def raises_halfway(graph, *_):
    graph.node[-1].op = "Tanh"
    raise KeyError("oops")


def fails_in_round_two(graph, *_):
    assert graph.node[-1].op != "Tanh", "seen twice"
    graph.node[-1].op = "Tanh"


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (raises_halfway, "KeyError: 'oops'"),
        (fails_in_round_two, "seen twice"),
        (lambda graph, *_: GraphDef(node=graph.node[:-1]), "removed 'logits', which must stay"),
        (lambda graph, *_: graph.node[-1].input.append("^absent"), "no node 'absent'"),
    ],
)
def test_a_failing_pass_is_undone_and_reported(function, cause):
    config = register("faulty", function)
    after, report = optimize(SAMPLE, config)
    assert after == optimize(SAMPLE)[0]
    [faulty] = [entry for entry in report.passes if entry.name == "faulty"]
    assert cause in faulty.error
    assert faulty.changes == 0
    [warning] = report.warnings
    assert warning.startswith("the faulty pass failed") and warning.endswith("were undone")
    with pytest.raises(OptimizationError, match=cause):
        optimize(SAMPLE, {**config, "fail_on_optimizer_errors": True})


@pytest.mark.parametrize(
    ("field", "moment"),
    [
        ("inter_optimizer_verifier_config", "the mistype pass"),
        ("post_optimization_verifier_config", "round 1"),
    ],
)
def test_verifiers_stop_the_run(field, moment):
    def mistype(graph, *_):
        graph.node[-1].attr["T"].type = 2

    config = register("mistype", mistype)
    optimize(SAMPLE, config)
    with pytest.raises(OptimizationError, match=f"after {moment}: node 'logits' .* needs f64"):
        optimize(SAMPLE, {**config, field: {"structure_verifier": "ON"}})


def test_the_timeout_keeps_the_work_done_so_far():
    register("slow", lambda *_: time.sleep(1.1))
    config = {"optimizers": ["pruning", "slow", "constfold"], "meta_optimizer_timeout_ms": 1000}
    after, report = optimize(SAMPLE, config)
    assert "copy" not in ops(after) and ops(after)["five"] == "AddV2"
    assert report.timed_out
    assert "meta_optimizer_timeout_ms (1000) ran out" in report.warnings[0]


def test_the_timeout_is_an_error_on_request_and_absent_unless_positive():
    register("slow", lambda *_: time.sleep(0.01))
    config = {"optimizers": ["slow", "constfold"], "fail_on_optimizer_errors": True}
    with pytest.raises(OptimizationError, match="ran out"):
        optimize(SAMPLE, {**config, "meta_optimizer_timeout_ms": 1})
    assert not optimize(SAMPLE, {**config, "meta_optimizer_timeout_ms": -1})[1].timed_out


def test_only_subclasses_with_names_of_their_own_are_passes():
    with pytest.raises(InputError, match="not a subclass"):
        graphwright.register_pass("plain")(dict)
    with pytest.raises(InputError, match="both a built-in pass and a custom one"):
        optimize(SAMPLE, register("shape", set_activation))


PACKAGE = """
import graphwright

class Soften(graphwright.CustomPass):
    def optimize(self, graph, context):
        graph.node[-1].op = "Softplus"

class Place(graphwright.CustomPass):
    def optimize(self, graph, context):
        graph.node[-1].device = "/device:ACME:0"
"""
ENTRY_POINTS = """
[graphwright.passes]
soften = acme:Soften
broken = acme_missing:Pass
[graphwright.plugins]
place = acme:Place
"""


def test_installed_passes_run_when_named_and_plugins_unless_turned_off(tmp_path):
    (tmp_path / "acme.py").write_text(PACKAGE)
    (record := tmp_path / "acme-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(ENTRY_POINTS)
    (tmp_path / "in.pbtxt").write_text(SAMPLE)

    def run(*settings):
        arguments = ["optimize", "in.pbtxt", "-o", "out.pbtxt", *(f"--set={s}" for s in settings)]
        done = command(*arguments, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path)})
        assert done.returncode == 0, done.stderr
        last = parse((tmp_path / "out.pbtxt").read_text()).node[-1]
        return last.op, last.device, "No module named 'acme_missing'" in done.stderr

    assert run() == ("Relu", "/device:ACME:0", False)
    assert run("optimizers=broken,soften", "use_plugin_optimizers=OFF") == ("Softplus", "", True)
