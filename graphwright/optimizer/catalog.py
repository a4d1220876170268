"""The built-in passes, in their default order, and what switches each on."""

from __future__ import annotations

import enum
import importlib
from collections.abc import Callable
from typing import NamedTuple

from graphwright.config.options import Options
from graphwright.config.target import Feature, Target
from graphwright.ir.op import WRITES
from graphwright.protos.rewriter_config_pb2 import RewriterConfig
from graphwright.rewrite import Context

OFF = (RewriterConfig.OFF, RewriterConfig.EXPERIMENTAL_MLIR, RewriterConfig.EXPERIMENTAL_BOTH)
CSE = "common_subgraph_elimination"


class When(enum.Enum):
    """In which rounds a pass runs."""

    EACH_ROUND = enum.auto()
    FIRST_ROUND = enum.auto()
    LAST = enum.auto()
    """Once, after the rounds: it needs a tidy graph, or makes one that is harder to simplify."""


EACH_ROUND, FIRST_ROUND, LAST = When


def _unless_off(toggle: int, _: Options) -> bool:
    return toggle not in OFF


def _only_on(toggle: int, _: Options) -> bool:
    return toggle == RewriterConfig.ON


def _if_asked(toggle: int, _: Options) -> bool:
    return toggle in (RewriterConfig.ON, RewriterConfig.AGGRESSIVE)


def _with_arithmetic(toggle: int, options: Options) -> bool:
    return toggle not in OFF and options.config.arithmetic_optimization != RewriterConfig.OFF


def _with_remapping(_: int, options: Options) -> bool:
    return options.config.remapping not in OFF


def _with_fused_kernels(toggle: int, options: Options) -> bool:
    return toggle not in OFF and Target.of(options).has(Feature.FUSED_KERNELS)


def _bfloat16_by_old_name(toggle: int, options: Options) -> bool:
    by_new_name = _if_asked(options.config.auto_mixed_precision_onednn_bfloat16, options)
    return _if_asked(toggle, options) and not by_new_name


def _has_functions(context: Context) -> object:
    return context.workspace.module.functions


def _has_effects(context: Context) -> object:
    nodes = context.graph.nodes.values()
    return _has_functions(context) or any(node.op.effect >= WRITES for node in nodes)


class Builtin(NamedTuple):
    """A built-in pass."""

    name: str
    """As `optimizers` takes it. Grappler's name, where it has one."""
    toggle: str
    """The field of RewriterConfig that switches it. Empty if an option does."""
    entry: str
    """`module` or `module:function` within graphwright.passes; the function is `run` by default."""
    when: When = EACH_ROUND
    enabled: Callable[[int, Options], bool] = _unless_off
    has_work: Callable[[Context], object] = bool
    """A quick test of the graph. Importing a pass takes longer than most small graphs do."""
    prunes: bool = False
    """It removes dead code, as freezing needs after a binding."""
    reads_shapes: bool = False
    """AGGRESSIVE makes it believe declared shapes."""
    leaves_duplicates: bool = False
    """It runs last, but duplicates are to be merged once more."""
    always: bool = False
    """It was asked for by an option, so `min_graph_nodes` does not hold it back."""

    @property
    def module(self) -> str:
        """The module or package within graphwright.passes."""
        return self.entry.partition(":")[0]

    def is_on(self, options: Options) -> bool:
        """Whether it runs when the config does not list the passes."""
        return self.enabled(getattr(options.config, self.toggle, 0), options)

    def load(self) -> Callable[[Context], None]:
        """Import the function that runs the pass."""
        module = importlib.import_module(f"graphwright.passes.{self.module}")
        run: Callable[[Context], None] = getattr(module, self.entry.partition(":")[2] or "run")
        return run


_MIXED = "auto_mixed_precision"
_BFLOAT16 = f"{_MIXED}_onednn_bfloat16"
_MOTION = "conditional_code_motion"

# fmt: off
_QUANTIZE = Builtin("quantize", "", "quantization", LAST, lambda _, o: o.quantize != "off",
                    lambda context: not context.target.has(Feature.ONNX),
                    leaves_duplicates=True, always=True)
_COMPOSITES = Builtin("remap", "remapping", "onnx.composites")
BUILTINS = (
    Builtin("pruning", "disable_model_pruning", "pruning", EACH_ROUND, lambda off, _: not off,
            prunes=True),
    Builtin("implementation_selector", "implementation_selector", "implementations",
            has_work=_has_functions),
    Builtin("function", "function_optimization", "functions", has_work=_has_functions, prunes=True),
    Builtin("unfuse", "", "unfuse", FIRST_ROUND, _with_remapping),
    Builtin("to_float32", "", "precision:to_float32", FIRST_ROUND, lambda _, o: o.to_float32),
    Builtin(CSE, CSE, "common_subgraphs", EACH_ROUND, _with_arithmetic),
    Builtin("debug_stripper", "debug_stripper", "debug_stripper", EACH_ROUND, _only_on),
    Builtin("constfold", "constant_folding", "constant_folding", prunes=True, reads_shapes=True),
    Builtin("shape", "shape_optimization", "shapes", reads_shapes=True),
    Builtin("arithmetic", "arithmetic_optimization", "arithmetic", reads_shapes=True),
    Builtin("layout", "layout_optimizer", "layout", FIRST_ROUND),
    Builtin("loop", "loop_optimization", "loops", FIRST_ROUND, has_work=_has_effects, prunes=True),
    Builtin("dependency", "dependency_optimization", "dependencies", prunes=True),
    Builtin(_MOTION, f"experimental_{_MOTION}", "code_motion", LAST, has_work=_has_functions),
    _QUANTIZE,
    Builtin(_MIXED, _MIXED, "precision:to_float16", LAST, _if_asked),
    Builtin(_BFLOAT16, _BFLOAT16, "precision:to_bfloat16", LAST, _if_asked),
    Builtin(f"{_MIXED}_mkl", f"{_MIXED}_mkl", "precision:to_bfloat16", LAST, _bfloat16_by_old_name),
    Builtin(f"{_MIXED}_cpu", f"{_MIXED}_cpu", "precision:emulate_float16", LAST, _if_asked),
    Builtin("autoparallel", "auto_parallel", "auto_parallel", LAST, lambda _, o: o.replicas > 1,
            always=True),
    Builtin("scoped_allocator", "scoped_allocator_optimization", "all_reduce_fusion", LAST,
            _only_on),
    Builtin("pin_to_host", "pin_to_host_optimization", "pin_to_host", LAST, _only_on),
    Builtin("remap", "remapping", "remap", LAST, _with_fused_kernels, leaves_duplicates=True),
    Builtin("memory", "memory_optimization", "memory", LAST,
            lambda kind, _: kind != RewriterConfig.NO_MEM_OPT),
    Builtin("store_weights", "", "weight_compression", LAST,
            lambda _, o: o.store_weights != "unchanged",
            always=True),
    Builtin("xla", "", "jit", LAST, lambda _, o: o.xla != "off"),
)
ONNX_PASSES = (
    Builtin("loop", "loop_optimization", "onnx.recurrent", has_work=_has_effects),
    # Composites are known by the float layers around them.
    _COMPOSITES._replace(has_work=lambda context: context.workspace.options.quantize != "off"),
    _QUANTIZE._replace(has_work=bool),
    Builtin("layout", "layout_optimizer", "onnx.channels"),
    _COMPOSITES,
)
"""The back end runs each of these once, in this order, on the result of the others."""
# fmt: on
BY_NAME = {builtin.name: builtin for builtin in BUILTINS}
BY_TOGGLE = {builtin.toggle: builtin for builtin in BUILTINS if builtin.toggle}
