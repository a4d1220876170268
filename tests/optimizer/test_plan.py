"""A RewriterConfig means what it means in TensorFlow, and what has no effect is said."""

import pytest

from graphwright import InputError
from graphwright.config.options import Options
from graphwright.config.rewriter_config import read_config
from graphwright.optimizer.plan import make_plan
from graphwright.protos.rewriter_config_pb2 import RewriterConfig
from tests.support.plain import SAMPLE, const, node, ops, optimize, parse, placeholder

CSE = "common_subgraph_elimination"
ROUNDS = [
    "pruning",
    "implementation_selector",
    "function",
    "unfuse",
    CSE,
    "constfold",
    "shape",
    "arithmetic",
    "layout",
    "loop",
    "dependency",
]
LAST = ["conditional_code_motion", "memory"]
DEFAULTS = [*ROUNDS, *LAST]


def plan(config):
    return make_plan(Options(read_config(config).rewriter))


def names(config):
    return [step.name for step in plan(config).steps]


def test_the_defaults():
    default = plan(None)
    assert names(None) == DEFAULTS
    assert (default.rounds, default.min_nodes, default.warnings) == (2, 4, [])
    assert not (default.trusts_shapes or default.verify_passes or default.verify_rounds)


@pytest.mark.parametrize(
    ("config", "dropped"),
    [
        ("disable_model_pruning: true", ["pruning"]),
        ("function_optimization: OFF", ["function"]),
        (f"{CSE}: OFF", [CSE]),
        ("constant_folding: OFF", ["constfold"]),
        ("constant_folding: EXPERIMENTAL_BOTH", ["constfold"]),
        ("shape_optimization: OFF", ["shape"]),
        ("arithmetic_optimization: OFF", [CSE, "arithmetic"]),
        ("loop_optimization: OFF", ["loop"]),
        ("dependency_optimization: OFF", ["dependency"]),
        ("layout_optimizer: OFF", ["layout"]),
        ("implementation_selector: OFF", ["implementation_selector"]),
        ("experimental_conditional_code_motion: OFF", ["conditional_code_motion"]),
        ("memory_optimization: NO_MEM_OPT", ["memory"]),
        ("remapping: OFF", ["unfuse"]),
        ("debug_stripper: AGGRESSIVE", []),
        ("disable_meta_optimizer: true", DEFAULTS),
    ],
)
def test_toggles(config, dropped):
    assert names(config) == [name for name in DEFAULTS if name not in dropped]


def test_the_debug_stripper_takes_its_place_when_on():
    assert names("debug_stripper: ON") == [*DEFAULTS[:5], "debug_stripper", *DEFAULTS[5:]]


def test_optimizers_replaces_the_list_whatever_the_toggles_say():
    listed = ["dependency", "constfold", "dependency"]
    assert names({"optimizers": listed, "constant_folding": "OFF"}) == listed
    assert not plan({"optimizers": listed, "constant_folding": "AGGRESSIVE"}).trusts_shapes
    assert names({"custom_optimizers": [{"name": "shape"}]}) == [*ROUNDS, "shape", *LAST]


@pytest.mark.parametrize(
    ("wrong", "right"),
    [("constant_folding", "constfold"), ("model_pruner", "pruning"), ("remapper", "remap")],
)
def test_an_unknown_pass_is_an_error_with_a_suggestion(wrong, right):
    with pytest.raises(InputError, match=f"unknown pass, '{wrong}'. Did you mean '{right}'"):
        plan({"optimizers": [wrong]})


@pytest.mark.parametrize(
    ("config", "warning"),
    [
        ("remapping: ON", "remapping fuses nothing unless --target is cpu or gpu"),
        ("auto_parallel { num_replicas: 2 }", "auto_parallel has no effect"),
        ("loop_optimization: EXPERIMENTAL_MLIR", "there is no MLIR here, so the pass is off"),
        ("debug_stripper: AGGRESSIVE", "only ON enables it"),
        (f"{CSE}: ON arithmetic_optimization: OFF", "while arithmetic_optimization is OFF"),
        ("optimizers: 'shape' debug_stripper: ON", "optimizers does not list debug_stripper"),
        ("optimizers: 'pruning' disable_model_pruning: true", "runs anyway"),
        ("optimizers: 'constfold' constant_folding: AGGRESSIVE", "a listed constfold pass never"),
        ("optimizers: 'shape' disable_meta_optimizer: true", "disable_meta_optimizer is set"),
        ("inter_optimizer_verifier_config { verification_timeout_in_ms: 5 }", "in_ms has no"),
        ("custom_optimizers { name: 'shape' parameter_map { key: 'k' } }", "no parameter_map"),
        (
            "constant_folding: OFF experimental_disable_folding_quantization_emulation: true",
            "the constfold pass does not run",
        ),
    ],
)
def test_a_setting_without_effect_is_said(config, warning):
    [said] = plan(config).warnings
    assert warning in said


def test_turning_off_what_does_not_run_needs_no_warning():
    config = "remapping: OFF memory_optimization: NO_MEM_OPT auto_parallel {} debug_stripper: OFF"
    assert plan(config).warnings == []


UNUSUAL_VALUES = {
    "auto_parallel": {"enable": True, "num_replicas": 2},
    "custom_optimizers": [{"name": "shape"}],
    "inter_optimizer_verifier_config": {"structure_verifier": "ON"},
    "memory_optimization": "NO_MEM_OPT",
    "meta_optimizer_iterations": "ONE",
    "min_graph_nodes": 9,
    "optimizers": ["shape"],
    "post_optimization_verifier_config": {"structure_verifier": "ON"},
    "scoped_allocator_opts": {"enable_op": ["Abs"]},
}
READ_WHILE_RUNNING = {
    "experimental_disable_compressed_tensor_optimization",
    "experimental_disable_folding_quantization_emulation",
    "cpu_layout_conversion",
    "fail_on_optimizer_errors",
    "memory_optimizer_target_node_name_scope",
    "meta_optimizer_timeout_ms",
    "use_plugin_optimizers",
}
"""Each has a test of its effect, below, in test_custom_passes.py or with its pass."""


@pytest.mark.parametrize(
    "name", sorted(set(RewriterConfig.DESCRIPTOR.fields_by_name) - READ_WHILE_RUNNING)
)
def test_every_field_changes_the_plan_or_warns(name):
    def outline(planned):
        return {**vars(planned), "steps": [vars(step) for step in planned.steps]}

    is_toggle = RewriterConfig.DESCRIPTOR.fields_by_name[name].enum_type is not None
    changed = plan({name: UNUSUAL_VALUES.get(name, "AGGRESSIVE" if is_toggle else True)})
    assert outline(changed) != outline(plan(None))
    assert all(name in warning for warning in changed.warnings)


@pytest.mark.parametrize(
    ("field", "made"),
    [
        ("experimental_disable_compressed_tensor_optimization", node("y", "Fill", "dims", "c")),
        (
            "experimental_disable_folding_quantization_emulation",
            node("y", "FakeQuantWithMinMaxArgs", "c", more=""),
        ),
    ],
)
def test_the_experimental_fields_stop_folding(field, made):
    graph = placeholder("x") + const("dims", [4], [1], "INT32") + const("c", 1.5) + made
    assert ops(optimize(graph)[0])["y"] == "Const"
    assert ops(optimize(graph, {field: True})[0])["y"] != "Const"


@pytest.mark.parametrize(("minimum", "nodes"), [(8, 7), (7, 4), (-1, 4)])
def test_min_graph_nodes(minimum, nodes):
    config = {"min_graph_nodes": minimum, "meta_optimizer_iterations": "ONE"}
    after, report = optimize(SAMPLE, config)
    assert len(after.node) == nodes
    assert any("min_graph_nodes (8)" in note for note in report.notes) == (nodes == 7)


def test_a_disabled_optimizer_returns_the_graph_as_it_was():
    assert optimize(SAMPLE, "disable_meta_optimizer: true")[0] == parse(SAMPLE)
