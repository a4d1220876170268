"""What a pass works with: the `Workspace` of a module, and the `Context` of one of its graphs."""

from __future__ import annotations

import functools
import math
import time
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphwright.analysis import compilation
from graphwright.analysis.calibration import Calibration
from graphwright.analysis.cost import Usage
from graphwright.analysis.effects import FunctionEffects
from graphwright.analysis.inference import Inference
from graphwright.analysis.origins import Origins
from graphwright.analysis.sensitivity import Sensitivity
from graphwright.config.options import Options
from graphwright.config.target import Target
from graphwright.ir import Function, Graph, Module, Node, Op, Role
from graphwright.ops import OpTable
from graphwright.protos.object_graph_pb2 import SavedObjectGraph
from graphwright.rewrite.observing import HaltError, Observer
from graphwright.rewrite.rules import EXACT, LOSSY, ROUNDING, UNSAFE, Numerics, Rule

_PINNING_ATTRS = ("_kernel", "_tpu_replicate", "_xla_compile_id", "_XlaSharding")


@dataclass(eq=False)
class Workspace:
    """A module, its analyses, and what its result is for. All graphs of the module share it."""

    module: Module
    ops: OpTable
    options: Options
    keep_gradients: bool = True
    """Whether someone may still differentiate the result."""
    is_frozen: bool = False
    """Whether it has no variables to train."""
    reloadable: bool = False
    """Whether Python will rebuild the functions, as `tf.saved_model.load` does."""
    objects: SavedObjectGraph | None = None
    """The object graph that Python will load. Only lowering to replicas may edit it."""
    uses_device_kernels: bool = False
    """Whether the result may hold fused and block ops."""
    max_weight_uses: int = 1
    """Most uses that a weight may have and still be folded into. Each signature may have a copy of
    its layer, and CSE is expected to merge the folded weights again."""
    usage: Usage = field(default_factory=lambda: Usage([], {}))
    calibration: Calibration | None = None
    deadline: float = math.inf
    observers: Sequence[Observer] = ()
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Both are for the report."""

    def __post_init__(self) -> None:
        self.target = Target.of(self.options)
        self.effects = FunctionEffects(self.module)
        self.inference = Inference(self.module)
        self.compiled_functions: set[str] = set()
        """Those that XLA compiles for some caller."""
        self.off_target_functions: set[str] = set()
        """Those that some caller runs on another kind of device than the target."""
        self.new_functions: list[Function] = []
        """Those that passes have added, and that have yet to be optimized."""
        self.weight_errors: dict[str, float] = {}
        """By how much `LOSSY` rules have changed each weight, relative to its norm."""
        self.replica_shares: list[float] = []
        """Each replica's share of a step's FLOPs on one device, once the graph is lowered."""
        self.cache: dict[Hashable, Any] = {}
        """What passes keep from one graph to the next, each under a key of its own."""
        self._call_sites: Counter[str] | None = None

    def call_sites(self) -> Counter[str]:
        """How many nodes refer to each function. Counted once; inlining keeps it current."""
        if self._call_sites is None:
            self._call_sites = Counter(name for op in self.module.ops() for name in op.functions)
        return self._call_sites

    @functools.cached_property
    def sensitivity(self) -> Sensitivity:
        """The analysis of where last bits matter."""
        return Sensitivity(self.module)

    @property
    def is_final(self) -> bool:
        """Whether gradients are given up, as they are for a frozen graph with device kernels."""
        return self.is_frozen and self.uses_device_kernels

    @property
    def awaits_quantization(self) -> bool:
        """Whether this is the run before calibration, which holds that rule back."""
        return "quantize_layer" in self.options.disabled_rules

    def warn(self, text: str) -> None:
        """Add a warning to the report, once."""
        if text not in self.warnings:
            self.warnings.append(text)

    def op_like(self, op: Op, /, **changes: Any) -> Op:
        """The same op with some attributes changed. None removes one."""
        attrs = {key: value for key, value in {**op.attrs, **changes}.items() if value is not None}
        return self.effects.annotate(self.ops.with_attrs(op, attrs))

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
        """Put a function into the module's library."""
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
    """How often each rule of the running pass has been applied."""
    skipped: dict[str, str] = field(default_factory=dict)
    cache: dict[Hashable, Any] = field(default_factory=dict)
    """What passes keep between rounds, each under a key of its own."""

    @property
    def target(self) -> Target:
        """What the result is for."""
        return self.workspace.target

    @property
    def origins(self) -> Origins:
        """The analysis of which values of this graph come from trained layers."""
        return self.workspace.sensitivity.origins(self.graph)

    @property
    def numerics(self) -> Numerics:
        """The loosest class that the running pass may apply unasked."""
        return EXACT if self.workspace.options.exact else UNSAFE if self.aggressive else ROUNDING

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
        """End the run here if its time is up. The graph must be consistent."""
        if time.monotonic() > self.workspace.deadline:
            raise HaltError

    def is_enabled(self, rule: Rule) -> bool:
        """Whether the user leaves this rule on, and the target has what it needs."""
        workspace = self.workspace
        is_disabled = rule.name in workspace.options.disabled_rules
        return not is_disabled and workspace.target.has(rule.needs)

    def allows(self, rule: Rule, rounded: Collection[Node] | None = None) -> bool:
        """Whether a declared rule may be applied now.

        A rule that rounds must name the nodes whose float results it would change.
        """
        assert rounded is not None or rule.numerics is not ROUNDING, rule.name
        numerics = rule.floats if rounded else rule.numerics
        if not self.is_enabled(rule) or self.numerics < numerics < LOSSY:
            return False
        return numerics is not ROUNDING or self.may_round(*rounded or ())

    def may_round(self, *nodes: Node) -> bool:
        """Whether the last bits of these nodes' results may change."""
        if self.numerics is EXACT:
            return False
        return not any(self.workspace.sensitivity.is_sensitive(self.graph, node) for node in nodes)

    def record(self, rule: Rule, *nodes: Node) -> None:
        """Count a rewrite of these nodes. The graph must be consistent, as the run may end here."""
        self.fired[rule.name] += len(nodes) or 1
        for observer in self.workspace.observers:
            observer.rewritten(self, rule.name, nodes)

    def skip(self, node: Node, reason: str) -> None:
        """Have the report say that the running pass could not handle this node."""
        self.skipped[f"{node.name}@{self.function.name}" if self.function else node.name] = reason
