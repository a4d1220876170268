"""From a RewriterConfig to the passes that will run. docs/config.md describes each field."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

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
_MLIR = (RewriterConfig.EXPERIMENTAL_MLIR, RewriterConfig.EXPERIMENTAL_BOTH)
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
    Builtin("layout", "layout_optimizer", None),
    Builtin("remap", "remapping", None),
    Builtin("loop", "loop_optimization", loops.run, first_round_only=True),
    Builtin("dependency", "dependency_optimization", dependencies.run),
    Builtin("memory", "memory_optimization", None),
    Builtin("autoparallel", "auto_parallel", None),
    Builtin("scoped_allocator", "scoped_allocator_optimization", None),
)
_BY_NAME = {builtin.name: builtin for builtin in BUILTINS}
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
    warnings = _settings_without_effect(config)
    steps = _steps(config, warnings)
    if config.disable_meta_optimizer:
        steps = []
        if config.optimizers or config.custom_optimizers:
            warnings.append("disable_meta_optimizer is set, so the listed optimizers do not run")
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
        listed = [(name, dict(entries).get(name, {})) for name in config.optimizers]
        wanted = listed + [e for e in entries if e[0] in _BY_NAME or e[0] not in config.optimizers]
        steps = []
        if (
            config.constant_folding == RewriterConfig.AGGRESSIVE
            and "constfold" in config.optimizers
        ):
            warnings.append("as in TensorFlow, a constfold listed in optimizers is not AGGRESSIVE")
    else:
        wanted = entries
        steps = [_builtin_step(b, config) for b in BUILTINS if b.run and _is_on(b, config)]
    for name, parameters in wanted:
        builtin = _BY_NAME.get(name)
        if builtin is None:
            _check_custom(name)
            steps.append(Step(name, parameters=parameters))
        elif builtin.run is None:
            warnings.append(f"the {name} pass is not built yet, so listing it has no effect")
        else:
            steps.append(_builtin_step(builtin, config, listed=True))
            if parameters:
                warnings.append(f"the {name} pass takes no parameter_map")
    if config.use_plugin_optimizers != RewriterConfig.OFF:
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
    return toggle != RewriterConfig.OFF and toggle not in _MLIR


def _check_custom(name: str) -> None:
    if name in custom.names():
        return
    by_field = {builtin.toggle: builtin.name for builtin in BUILTINS} | {"model_pruner": "pruning"}
    known = [*_BY_NAME, *custom.names()]
    hint = suggestion(by_field.get(name, name), known) or " See `graphwright passes --all`."
    raise InputError(f"the config names an unknown pass, {name!r}.{hint}")


def _settings_without_effect(config: RewriterConfig) -> list[str]:
    missing = {b.toggle for b in BUILTINS if b.run is None}.union(_OTHER_MISSING_FIELDS)
    toggles = {b.toggle for b in BUILTINS}
    warnings = []
    for descriptor, value in config.ListFields():
        name, enum = descriptor.name, descriptor.enum_type
        setting = enum.values_by_number[value].name if enum else ""
        if setting in ("OFF", "NO_MEM_OPT") or (name == "auto_parallel" and not value.enable):
            if name in toggles - missing and config.optimizers:
                warnings.append(f"{name} is OFF, but the optimizers list alone decides what runs")
        elif name in missing:
            warnings.append(f"{name} has no effect: its pass is not built yet")
        elif setting.startswith("EXPERIMENTAL"):
            warnings.append(f"{name} is {setting}: there is no MLIR here, so the pass is off")
        elif name == "disable_tfg_optimizer":
            warnings.append(f"{name} has no effect: there is no MLIR here")
        elif name == "debug_stripper" and setting == "AGGRESSIVE":
            warnings.append(f"{name} is AGGRESSIVE, but as in TensorFlow only ON enables it")
        elif name == _CSE and config.arithmetic_optimization == RewriterConfig.OFF:
            warnings.append(f"{name} has no effect while arithmetic_optimization is OFF")
        elif name.endswith("verifier_config") and value.verification_timeout_in_ms:
            warnings.append(f"{name}.verification_timeout_in_ms has no effect")
    return warnings
