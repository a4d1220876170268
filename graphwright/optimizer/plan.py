"""From a RewriterConfig to the passes that will run. docs/config.md describes each field."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graphwright.errors import InputError, suggestion
from graphwright.optimizer import custom
from graphwright.passes import (
    arithmetic,
    common_subgraphs,
    constant_folding,
    debug_stripper,
    dependencies,
    functions,
    loops,
    pruning,
    shapes,
)
from graphwright.protos.graph_pb2 import AttrValue
from graphwright.protos.rewriter_config_pb2 import RewriterConfig, VerifierConfig
from graphwright.rewrite import Context

_DEFAULT_MIN_NODES = 4
_OFF = (RewriterConfig.OFF, RewriterConfig.EXPERIMENTAL_MLIR, RewriterConfig.EXPERIMENTAL_BOTH)
_CSE = "common_subgraph_elimination"


class Builtin(NamedTuple):
    name: str
    """As Grappler accepts it in `optimizers`."""
    toggle: str
    run: Callable[[Context], None] | None
    """None for a pass of Grappler's that graphwright does not have."""
    first_round_only: bool = False


BUILTINS = (
    Builtin("pruning", "disable_model_pruning", pruning.run),
    Builtin("function", "function_optimization", functions.run),
    Builtin(_CSE, _CSE, common_subgraphs.run),
    Builtin("debug_stripper", "debug_stripper", debug_stripper.run),
    Builtin("constfold", "constant_folding", constant_folding.run),
    Builtin("shape", "shape_optimization", shapes.run),
    Builtin("auto_mixed_precision", "auto_mixed_precision", None),
    Builtin("auto_mixed_precision_onednn_bfloat16", "auto_mixed_precision_onednn_bfloat16", None),
    Builtin("auto_mixed_precision_mkl", "auto_mixed_precision_mkl", None),
    Builtin("auto_mixed_precision_cpu", "auto_mixed_precision_cpu", None),
    Builtin("pin_to_host", "pin_to_host_optimization", None),
    Builtin("arithmetic", "arithmetic_optimization", arithmetic.run),
    Builtin("layout", "layout_optimizer", None, first_round_only=True),
    Builtin("remap", "remapping", None),
    Builtin("loop", "loop_optimization", loops.run, first_round_only=True),
    Builtin("dependency", "dependency_optimization", dependencies.run),
    Builtin("memory", "memory_optimization", None, first_round_only=True),
    Builtin("autoparallel", "auto_parallel", None),
    Builtin("scoped_allocator", "scoped_allocator_optimization", None),
)
_BY_NAME = {builtin.name: builtin for builtin in BUILTINS}
_BY_TOGGLE = {builtin.toggle: builtin for builtin in BUILTINS}
_OTHER_MISSING_FIELDS = (
    "cpu_layout_conversion",
    "experimental_conditional_code_motion",
    "implementation_selector",
    "memory_optimizer_target_node_name_scope",
    "scoped_allocator_opts",
)


@dataclass(frozen=True, eq=False)
class Step:
    name: str
    run: Callable[[Context], None] | None = None
    """None for a custom pass."""
    aggressive: bool = False
    first_round_only: bool = False
    parameters: Mapping[str, AttrValue] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    steps: list[Step]
    rounds: int
    min_nodes: int
    verify_passes: bool
    verify_rounds: bool
    warnings: list[str]
    """Settings that have no effect."""

    @property
    def trusts_shapes(self) -> bool:
        return any(
            s.aggressive for s in self.steps if s.name in ("constfold", "shape", "arithmetic")
        )


def make_plan(config: RewriterConfig) -> Plan:
    warnings: list[str] = []
    steps = _steps(config, warnings)
    settings = {descriptor.name: _spelled(descriptor, v) for descriptor, v in config.ListFields()}
    if settings.pop("disable_meta_optimizer", None):
        steps, warnings = (
            [],
            [f"{n} has no effect: disable_meta_optimizer is set" for n in settings],
        )
    else:
        running = {step.name for step in steps}
        remarks = (_remark(name, setting, config, running) for name, setting in settings.items())
        warnings += filter(None, remarks)
    inter, post = config.inter_optimizer_verifier_config, config.post_optimization_verifier_config
    return Plan(
        steps=steps,
        rounds=1 if config.meta_optimizer_iterations == RewriterConfig.ONE else 2,
        min_nodes=config.min_graph_nodes or _DEFAULT_MIN_NODES,
        verify_passes=inter.structure_verifier == VerifierConfig.ON,
        verify_rounds=post.structure_verifier == VerifierConfig.ON,
        warnings=list(dict.fromkeys(warnings)),
    )


def _steps(config: RewriterConfig, warnings: list[str]) -> list[Step]:
    entries = [(entry.name, dict(entry.parameter_map)) for entry in config.custom_optimizers]
    if config.optimizers:
        listed = [(name, dict(entries[::-1]).get(name, {})) for name in config.optimizers]
        wanted = listed + [e for e in entries if e[0] in _BY_NAME or e[0] not in config.optimizers]
        steps = []
    else:
        wanted = entries
        steps = [_builtin_step(b, config) for b in BUILTINS if b.run and _is_on(b, config)]
    for name, parameters in wanted:
        builtin = _BY_NAME.get(name)
        if builtin is None:
            _check_custom(name)
            steps.append(Step(name, parameters=parameters))
        elif name in custom.names():
            raise InputError(f"{name!r} names both a built-in pass and a custom one")
        elif builtin.run is None:
            warnings.append(f"the {name} pass is not built yet, so listing it has no effect")
        else:
            steps.append(_builtin_step(builtin, config, listed=True))
            if parameters:
                warnings.append(f"the {name} pass takes no parameter_map")
    if config.use_plugin_optimizers not in _OFF:
        named = {step.name for step in steps}
        steps += [Step(name) for name in custom.plugin_names() if name not in named]
    return steps


def _builtin_step(builtin: Builtin, config: RewriterConfig, listed: bool = False) -> Step:
    aggressive = getattr(config, builtin.toggle) == RewriterConfig.AGGRESSIVE
    if listed and builtin.name == "constfold":
        aggressive = False
    return Step(builtin.name, builtin.run, aggressive, builtin.first_round_only)


def _is_on(builtin: Builtin, config: RewriterConfig) -> bool:
    toggle = getattr(config, builtin.toggle)
    if builtin.name == "pruning":
        return not toggle
    if builtin.name == "debug_stripper":
        return bool(toggle == RewriterConfig.ON)
    if builtin.name == _CSE and config.arithmetic_optimization == RewriterConfig.OFF:
        return False
    return toggle not in _OFF


def _check_custom(name: str) -> None:
    if name in custom.names():
        return
    by_field = {builtin.toggle: builtin.name for builtin in BUILTINS} | {"model_pruner": "pruning"}
    known = [*_BY_NAME, *custom.names()]
    hint = suggestion(by_field.get(name, name), known) or " See `graphwright passes --all`."
    raise InputError(f"the config names an unknown pass, {name!r}.{hint}")


def _spelled(descriptor: Any, value: Any) -> str:
    """An enum's name. Any other field counts as ON, unless what it says is that a pass is off."""
    if descriptor.enum_type is not None:
        return str(descriptor.enum_type.values_by_number[value].name).replace("NO_MEM_OPT", "OFF")
    if descriptor.name == "auto_parallel":
        return "ON" if value.enable or value.num_replicas else "OFF"
    return "OFF" if descriptor.name == "disable_model_pruning" else "ON"


def _remark(name: str, setting: str, config: RewriterConfig, running: set[str]) -> str | None:
    """Why a field that is set does not do what it says, if so."""
    builtin = _BY_TOGGLE.get(name)
    if name in _OTHER_MISSING_FIELDS or (builtin and builtin.run is None):
        return None if setting == "OFF" else f"{name} has no effect: its pass is not built yet"
    is_mlir = setting.startswith("EXPERIMENTAL")
    if is_mlir and not (builtin and builtin.name in running):
        return f"{name} is {setting}: there is no MLIR here, so the pass is off"
    if builtin is not None:
        return _toggle_remark(builtin, "OFF" if is_mlir else setting, config, running)
    if name == "disable_tfg_optimizer":
        return f"{name} has no effect: there is no MLIR here"
    if name.startswith("experimental_disable_") and "constfold" not in running:
        return f"{name} has no effect: the constfold pass does not run"
    if name.endswith("verifier_config") and getattr(config, name).verification_timeout_in_ms:
        return f"{name}.verification_timeout_in_ms has no effect"
    return None


def _toggle_remark(
    builtin: Builtin, setting: str, config: RewriterConfig, running: set[str]
) -> str | None:
    name, runs = builtin.toggle, builtin.name in running
    if setting == "OFF":
        return f"{name} has no effect: a listed {builtin.name} pass runs anyway" if runs else None
    if runs:
        if (builtin.name, setting) == ("constfold", "AGGRESSIVE") and config.optimizers:
            return f"{name} is {setting}, but as in TensorFlow a listed constfold pass never is"
        return None
    if config.optimizers:
        return f"{name} has no effect: optimizers does not list {builtin.name}"
    if builtin.name == _CSE:
        return f"{name} has no effect while arithmetic_optimization is OFF"
    return f"{name} is {setting}, but as in TensorFlow only ON enables it"
