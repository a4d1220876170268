"""From a RewriterConfig to the passes that will run. docs/config.md describes each field."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from graphwright.config.options import Options
from graphwright.ops import signatures
from graphwright.optimizer import custom, rule_index
from graphwright.optimizer.catalog import BUILTINS, BY_NAME, BY_TOGGLE, OFF, Builtin, When
from graphwright.optimizer.remarks import remarks
from graphwright.protos.graph_pb2 import AttrValue
from graphwright.protos.rewriter_config_pb2 import RewriterConfig, VerifierConfig
from graphwright.support.errors import InputError, suggestion

_DEFAULT_MIN_NODES = 4


@dataclass(frozen=True, eq=False)
class Step:
    """One pass of a plan."""

    name: str
    builtin: Builtin | None = None
    """None for a custom pass."""
    aggressive: bool = False
    when: When = When.EACH_ROUND
    parameters: Mapping[str, AttrValue] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """The passes that will run, in order, and how often."""

    steps: list[Step]
    rounds: int
    min_nodes: int
    verify_passes: bool
    verify_rounds: bool
    warnings: list[str]
    """Settings that have no effect."""

    @property
    def trusts_shapes(self) -> bool:
        """Whether some pass believes declared shapes. Lowering makes the graph check them."""
        builtins = [step.builtin for step in self.steps if step.aggressive and step.builtin]
        is_lowered = any(step.name == "autoparallel" for step in self.steps)
        return is_lowered or any(builtin.reads_shapes for builtin in builtins)

    def runs_of(self, step: Step) -> int:
        """In how many rounds a step runs."""
        return self.rounds if step.when is When.EACH_ROUND else 1


def make_plan(options: Options) -> Plan:
    """Choose the passes, and check the options that name ops, passes and rules."""
    config, warnings = options.config, list[str]()
    for name in options.precision_classes:
        if signatures.signature(name) is None:
            hint = suggestion(name, signatures.names())
            raise InputError(f"cannot give a precision class to the unknown op {name!r}.{hint}")
    steps = _steps(options, warnings)
    if config.disable_meta_optimizer:
        steps, warnings = [], []
    if options.disabled_rules:
        warnings += rule_index.check_disabled(options.disabled_rules)
    warnings += remarks(options, {step.name for step in steps})
    inter, post = config.inter_optimizer_verifier_config, config.post_optimization_verifier_config
    return Plan(
        steps=sorted(steps, key=lambda step: step.when is When.LAST),
        rounds=1 if config.meta_optimizer_iterations == RewriterConfig.ONE else 2,
        min_nodes=config.min_graph_nodes or _DEFAULT_MIN_NODES,
        verify_passes=inter.structure_verifier == VerifierConfig.ON,
        verify_rounds=post.structure_verifier == VerifierConfig.ON,
        warnings=list(dict.fromkeys(warnings)),
    )


def _steps(options: Options, warnings: list[str]) -> list[Step]:
    config = options.config
    entries = [(entry.name, dict(entry.parameter_map)) for entry in config.custom_optimizers]
    if config.optimizers:
        first_entry, names = dict(entries[::-1]), set(config.optimizers)
        listed = [(name, first_entry.get(name, {})) for name in config.optimizers]
        wanted = listed + [e for e in entries if e[0] in BY_NAME or e[0] not in names]
        steps = []
    else:
        wanted = entries
        steps = [_default_step(b, config) for b in BUILTINS if b.is_on(options)]
    for name, parameters in wanted:
        builtin = BY_NAME.get(name)
        if builtin is None:
            _check_custom(name)
            steps.append(Step(name, parameters=parameters))
        elif name in custom.names():
            raise InputError(f"{name!r} names both a built-in pass and a custom one")
        else:
            steps.append(_listed_step(builtin, config))
            if parameters:
                warnings.append(f"the {name} pass takes no parameter_map")
    if config.use_plugin_optimizers not in OFF:
        named = {step.name for step in steps}
        steps += [Step(name) for name in custom.plugin_names() if name not in named]
    return steps


def _is_aggressive(builtin: Builtin, config: RewriterConfig) -> bool:
    # The memory pass's field has an enum of its own, in which that number means HEURISTICS.
    toggle = None if builtin.name == "memory" else getattr(config, builtin.toggle, None)
    return toggle == RewriterConfig.AGGRESSIVE


def _default_step(builtin: Builtin, config: RewriterConfig) -> Step:
    return Step(builtin.name, builtin, _is_aggressive(builtin, config), builtin.when)


def _listed_step(builtin: Builtin, config: RewriterConfig) -> Step:
    """It runs at its place in the list, so a pass that runs once does so in the first round."""
    aggressive = _is_aggressive(builtin, config) and builtin.name != "constfold"
    when = When.FIRST_ROUND if builtin.when is When.LAST else builtin.when
    return Step(builtin.name, builtin, aggressive, when)


def _check_custom(name: str) -> None:
    if name in custom.names():
        return
    by_field = {toggle: b.name for toggle, b in BY_TOGGLE.items()} | {"model_pruner": "pruning"}
    known = [*BY_NAME, *custom.names()]
    hint = suggestion(by_field.get(name, name), known) or " See `graphwright passes --all`."
    raise InputError(f"the config names an unknown pass, {name!r}.{hint}")
