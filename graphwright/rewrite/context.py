"""What a pass works with."""

from __future__ import annotations

import functools
import math
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from graphwright.analysis import compilation
from graphwright.analysis.cost import Usage
from graphwright.analysis.effects import FunctionEffects
from graphwright.analysis.inference import Inference
from graphwright.analysis.origins import Origins
from graphwright.analysis.sensitivity import Sensitivity
from graphwright.ir import Function, Graph, Module, Node, Op, Role
from graphwright.ops import OpTable
from graphwright.options import Options
from graphwright.rewrite.observing import HaltError, Observer
from graphwright.rewrite.rules import EXACT, ROUNDING, UNSAFE, Numerics

_PINNING_ATTRS = ("_kernel", "_tpu_replicate", "_xla_compile_id", "_XlaSharding")


@dataclass(eq=False)
class Workspace:
    """Shared by all graphs of a module."""

    module: Module
    ops: OpTable
    options: Options
    effects: FunctionEffects
    inference: Inference
    keep_gradients: bool = True
    """Whether someone may still differentiate the result."""
    uses_device_kernels: bool = False
    """Whether the result may hold fused and block ops."""
    compiled_functions: set[str] = field(default_factory=set)
    """Those that XLA compiles for some caller."""
    off_target_functions: set[str] = field(default_factory=set)
    """Those that some caller runs on another kind of device than the target."""
    is_frozen: bool = False
    """Whether it has no variables to train."""
    reloadable: bool = False
    """Whether Python will rebuild the functions, as `tf.saved_model.load` does."""
    sharers: int = 1
    """How many readers may each rewrite a weight, in the hope that all come to the same one."""
    deadline: float = math.inf
    observer: Observer = field(default_factory=Observer)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Both are for the report."""
    weight_errors: dict[str, float] = field(default_factory=dict)
    """By how much storing has changed each weight, relative to its norm."""
    withheld: set[str] = field(default_factory=set)
    """The disabled rules that a pass has asked for."""
    folded_bytes: int = 0
    """By how much folding has grown the constants."""
    copied_bytes: int = 0
    """Roughly by how much copying function bodies has grown the module."""
    usage: Usage = field(default_factory=lambda: Usage([], {}))
    memory: dict[Any, Any] = field(default_factory=dict)
    """What passes keep from one graph to the next, each under a key of its own."""
    new_functions: list[Function] = field(default_factory=list)
    _call_sites: Counter[str] | None = None

    def call_sites(self) -> Counter[str]:
        """How many nodes refer to each function. Counted once; inlining keeps it current."""
        if self._call_sites is None:
            graphs = self.module.graphs()
            nodes = (node for graph in graphs for node in graph.nodes.values())
            self._call_sites = Counter(name for node in nodes for name in node.op.functions)
        return self._call_sites

    @functools.cached_property
    def sensitivity(self) -> Sensitivity:
        return Sensitivity(self.module)

    @property
    def is_final(self) -> bool:
        """Asking for a device's own kernels for a frozen graph gives up TensorFlow's gradients."""
        return self.is_frozen and self.uses_device_kernels

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def role_of(self, op: Op) -> int:
        """The role that a node's private attributes ask for."""
        attrs = op.attrs
        if attrs.get("_grappler_do_not_remove"):
            return Role.KEPT | Role.PINNED
        if "_swap_to_host" in attrs:  # It names operands by position.
            return Role.PINNED
        # Python gives every call a gradient name; only another name is a custom gradient.
        gradient = str(attrs.get("_gradient_op_type", "PartitionedCall"))
        if self.keep_gradients and not self.is_final and not gradient.startswith("PartitionedCall"):
            return Role.PINNED
        return Role.PINNED if any(attrs.get(key) for key in _PINNING_ATTRS) else 0

    def add_function(self, function: Function) -> None:
        self.module.functions[function.name] = function
        self.effects.add(function)
        self.new_functions.append(function)


@dataclass(eq=False)
class Context:
    """One graph being optimized: the main graph, or the body of `function`."""

    workspace: Workspace
    graph: Graph
    function: Function | None = None
    aggressive: bool = False
    """Whether the running pass's toggle is AGGRESSIVE."""
    fired: Counter[str] = field(default_factory=Counter)
    """How often each rewrite of the running pass has been applied."""
    skipped: dict[str, str] = field(default_factory=dict)
    memory: dict[Any, Any] = field(default_factory=dict)
    """What passes keep between rounds, each under a key of its own."""

    @property
    def may_be_differentiated(self) -> bool:
        """Whether each op needs a gradient that runs. Python reloads only the functions."""
        workspace = self.workspace
        if workspace.reloadable and self.function is None:
            return False
        return workspace.keep_gradients and not workspace.is_final

    def is_compiled(self, node: Node | None = None) -> bool:
        """Whether the model has XLA compile this graph, or else this node of it."""
        if self.function and self.function.name in self.workspace.compiled_functions:
            return True
        return node is not None and compilation.is_compiled(node)

    def check_time(self) -> None:
        if time.monotonic() > self.workspace.deadline:
            raise HaltError

    def allows(self, rule: str) -> bool:
        """Whether the options leave this rewrite on. The driver asks for its own rules."""
        options = self.workspace.options
        if rule in options.disabled_rules or rule in options.unportable_rules:
            self.workspace.withheld.add(rule)
            return False
        return True

    def allows_rounding(self, rule: str, nodes: Iterable[Node]) -> bool:
        """The same for a `ROUNDING` rewrite that changes these nodes' results."""
        return self.allows(rule) and self.may_round(*nodes)

    def may_round(self, *nodes: Node) -> bool:
        """Whether the last bits of these nodes' results may change."""
        if self.numerics is EXACT:
            return False
        return not any(self.workspace.sensitivity.is_sensitive(self.graph, node) for node in nodes)

    @property
    def origins(self) -> Origins:
        return self.workspace.sensitivity.origins(self.graph)

    @property
    def numerics(self) -> Numerics:
        """The loosest class that the running pass may apply."""
        return EXACT if self.workspace.options.exact else UNSAFE if self.aggressive else ROUNDING

    def record(self, rule: str, *nodes: Node) -> None:
        """Count a rewrite of these nodes. The graph must be whole, as the run may end here."""
        self.fired[rule] += len(nodes) or 1
        self.workspace.observer.rewritten(self, rule, nodes)

    def skip(self, node: Node, reason: str) -> None:
        """Have the report say that the running pass could not handle this node."""
        self.skipped[f"{node.name}@{self.function.name}" if self.function else node.name] = reason
