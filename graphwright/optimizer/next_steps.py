"""Chooses what else to ask for: the options that would gain most on a model, and do change it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphwright.analysis.calls import CallGraph
from graphwright.analysis.reachability import ancestors
from graphwright.config import hardware
from graphwright.config.options import Options
from graphwright.config.target import Target
from graphwright.formats import graph_def, references, startup
from graphwright.formats.model import Kind
from graphwright.ir import Node, Op, Role, Taint, Tensor, TensorType, dtypes
from graphwright.ir.sizes import nbytes
from graphwright.ops import OpTable
from graphwright.ops.control_flow import Functional, Routing
from graphwright.ops.families import Contraction, Layer
from graphwright.ops.fused import FusedProduct
from graphwright.ops.sources import Const, FunctionBoundary, Placeholder
from graphwright.ops.state import Variable
from graphwright.ops.tables import onnx
from graphwright.ops.tables.kernels import TENSOR_CORES_SINCE, kind_of
from graphwright.optimizer import costing, function_order, preparation
from graphwright.optimizer.interface import Interface
from graphwright.optimizer.outcome import NextStep
from graphwright.optimizer.plan import make_plan
from graphwright.protos.rewriter_config_pb2 import RewriterConfig
from graphwright.protos.saved_model_pb2 import MetaGraphDef
from graphwright.rewrite import Context, Workspace, constant
from graphwright.rewrite.observing import HaltError, Observer
from graphwright.rewrite.rules import REGISTERED
from graphwright.support.phrases import scaled

_MOST_STEPS = 2
_FEWEST_WEIGHT_BYTES = 2**20
"""In a smaller model, the conversions to and from fewer bits take what they save."""
_FLOAT16, _BFLOAT16 = "auto_mixed_precision", "auto_mixed_precision_onednn_bfloat16"
_ONNX_TYPES = {
    *(dtypes.FLOAT32, dtypes.FLOAT16, dtypes.COMPLEX64, dtypes.RESOURCE, dtypes.VARIANT),
    *(dtypes.BOOL, dtypes.UINT8, dtypes.INT32, dtypes.INT64),
}
_PASSES_FOR_A_DEVICE = ("remap", "loop", "arithmetic", "remap")
"""Fusion is the likeliest and the quickest to try, though it may need the others first."""


class Adviser:
    """Looks at a finished run. It reads the result, and edits only copies."""

    def __init__(
        self, workspace: Workspace, interface: Interface, header: MetaGraphDef, kind: Kind
    ) -> None:
        self._workspace, self._interface, self._header = workspace, interface, header
        self._options, self._kind = workspace.options, kind
        self._signatures = startup.signatures(header)
        self._needed = served(workspace, interface, header)
        calls = CallGraph(workspace.module)
        self._nodes = calls.with_inner_nodes(list(self._needed), companions=False)

    def best(self) -> list[NextStep]:
        """List the first few. Those that keep the results come before those that do not."""
        options = self._options
        is_training = any(node.op.is_backward for node in self._nodes)
        if is_training or options.replicas > 1 or not make_plan(options).steps:
            return []
        steps = self._freeze, self._target, self._onnx, self._int8, self._half
        return list(itertools.islice(filter(None, (step() for step in steps)), _MOST_STEPS))

    @functools.cached_property
    def _variables(self) -> dict[Node, int]:
        """The bytes of each variable that a request needs."""
        ops = {node: node.op for node in self._needed}
        variables = {node: op for node, op in ops.items() if isinstance(op, Variable)}
        return {n: nbytes(TensorType(op.dtype, op.shape.dims)) for n, op in variables.items()}

    def _freeze(self) -> NextStep | None:
        if self._options.freeze or not self._variables or not self._interface.requested:
            return None
        size = sum(self._variables[node] for node in only_read(self._workspace, self._needed))
        if 2 * size <= sum(self._variables.values()):
            return None
        flags = "--freeze" + " --checkpoint PREFIX" * (self._kind is not Kind.SAVED_MODEL)
        gain = f"makes constants of {scaled(size, 'B')} of variables, which most rules need"
        return NextStep(flags, f"{gain}; the result cannot be trained")

    def _target(self) -> NextStep | None:
        options, workspace = self._options, self._workspace
        if options.target != "portable" or not workspace.is_frozen:
            return None
        device = options.device.kind
        if device == "tpu" or not self._gains_from(replace(options, target=device)):
            return None
        gain = f"adds fused kernels and forms for a {device.upper()}; only TensorFlow runs them"
        return NextStep(f"--target {device}", gain)

    def _gains_from(self, options: Options) -> bool:
        """Whether a rule that needs this target fires on a copy of the result."""
        plan = make_plan(options)
        planned = {step.name: step.builtin for step in plan.steps}
        builtins = [each for name in _PASSES_FOR_A_DEVICE if (each := planned.get(name))]
        fuses = "remap" in planned and not Target.of(options).compiles_layers
        module = graph_def.reread(self._workspace.module, ops := OpTable())
        watch = _UntilDeviceRule(self._workspace.target)
        workspace = replace(self._workspace, module=module, ops=ops, options=options)
        workspace.uses_device_kernels, workspace.observers = fuses, [watch]

        def contexts() -> Iterator[Context]:
            yield preparation.prepare_main(workspace, self._interface)
            for function, arguments in function_order.callers_first(workspace, ()):
                yield preparation.prepare_function(workspace, function, arguments)

        with contextlib.suppress(HaltError):
            for context in contexts():
                if len(context.graph.nodes) >= plan.min_nodes:
                    for builtin in builtins:
                        builtin.load()(context)
        for graph in module.graphs():
            graph.dispose()
        return watch.has_fired

    @functools.cached_property
    def _weight_bytes(self) -> int:
        """The size of the float32 weights of products and convolutions, or else of variables."""
        layers = [node for node in self._nodes if _is_float_layer(node, self._workspace.target)]
        weights = {tensor for node in layers if (tensor := constant(node.inputs[1]))}
        in_variables = sum(self._variables.values()) if layers else 0
        return sum(tensor.stored_bytes for tensor in weights) + in_variables

    def _onnx(self) -> NextStep | None:
        options, ops = self._options, {node.op for node in self._nodes}
        if options.target not in ("portable", "cpu") or options.xla != "off" or options.exact:
            return None
        if options.onednn or not any(isinstance(op, Contraction) for op in ops):
            return None
        inputs = (n.op.attr("shape") for n in self._needed if isinstance(n.op, Placeholder))
        if not all(map(_is_surely_in_onnx, ops)) or not all(shape.dims for shape in inputs):
            return None
        if self._variables and not (self._kind is Kind.SAVED_MODEL and self._signatures):
            return None
        key = costing.signature_of(self._header, replace(options, fetches=()))
        flags = "--target onnx " * (options.target != "portable") + "-o MODEL.onnx"
        flags += f" --signature {key}" * (len(self._signatures) > 1)
        return NextStep(flags, "runs without TensorFlow, and usually faster, on ONNX Runtime")

    @property
    def _may_lose_precision(self) -> bool:
        options, names = self._options, [step.name for step in make_plan(self._options).steps]
        has_lost = options.quantize != "off" or any(name.startswith(_FLOAT16) for name in names)
        is_fixed = options.exact or options.to_float32 or options.config.optimizers
        return not (has_lost or is_fixed) and self._weight_bytes >= _FEWEST_WEIGHT_BYTES

    def _int8(self) -> NextStep | None:
        options = self._options
        if not (self._may_lose_precision and self._workspace.is_frozen) or options.xla != "off":
            return None
        if options.device.kind != "cpu" or "quantize_layer" in options.disabled_rules:
            return None
        if self._variables:  # Samples cannot tell the ranges of a model that has state.
            return None
        layers = (n for n in self._needed if _is_float_layer(n, self._workspace.target))
        weights = {x for node in layers if (x := _weights_for_int8(node))}
        loops = (n for n in self._needed if isinstance(n.op, Functional | Routing))
        in_loops = {x for node in loops for x in map(constant, node.inputs) if x}
        size, staying = (sum(x.stored_bytes for x in each) for each in (weights, in_loops))
        if size < max(_FEWEST_WEIGHT_BYTES, staying):
            return None
        kernels = "" if options.is_for_onnx or options.onednn else "--target cpu --onednn "
        gain = f"takes up to {scaled(size, 'B')} of weights to 8 bits, as an error budget allows"
        return NextStep(f"{kernels}--quantize int8 --calibration SAMPLES.npz", gain)

    def _half(self) -> NextStep | None:
        options, device = self._options, self._options.device
        if not self._may_lose_precision or options.target in ("portable", "onnx"):
            return None
        if (
            device.kind == "gpu"
            and hardware.capability(device) < TENSOR_CORES_SINCE[dtypes.FLOAT16]
        ):
            return None
        toggle, name = (_FLOAT16, "float16") if device.kind == "gpu" else (_BFLOAT16, "bfloat16")
        if getattr(options.config, toggle) != RewriterConfig.DEFAULT:
            return None
        where = ", which is faster on a CPU with BF16 or AMX" * (device.kind == "cpu")
        return NextStep(f"--set {toggle}=ON", f"computes in {name}{where}; results change a little")


def served(workspace: Workspace, interface: Interface, header: MetaGraphDef) -> set[Node]:
    """Find the nodes of the main graph that requests need: not those that only load or save."""
    outputs = (x for each in startup.signatures(header).values() for x in each.outputs.values())
    tensors = [name for info in outputs for name, _ in references.tensors(info)]
    names = map(references.node_name, [*tensors, *workspace.options.fetches] or interface.fetches)
    nodes = workspace.module.main.nodes
    return ancestors(nodes[name] for name in names if name in nodes)


def only_read(workspace: Workspace, needed: set[Node]) -> list[Node]:
    """List the variables among these nodes that none of them writes."""
    from graphwright.passes.surgery.handles import HandleTracker

    tracker = HandleTracker(workspace.module)
    variables = (node for node in needed if isinstance(node.op, Variable))
    return [node for node in variables if not tracker.follow(node.outputs[0], needed).escape]


def _is_surely_in_onnx(op: Op) -> bool:
    """Most refusals of an op that has a form are for strings, float64 or a seed."""
    if isinstance(op, Const | FunctionBoundary | Functional) or op.name == "Assert":
        return True
    types = {dtype.base for dtype in (*op.input_dtypes, *op.output_dtypes)}
    has_form = op.name in onnx.lowered() or isinstance(op, Routing | Placeholder)
    return has_form and not op.is_random and types <= _ONNX_TYPES


def _weights_for_int8(layer: Node) -> Tensor | None:
    """The pass also tests the weights' values, which would take a reading of them all."""
    op, weights = layer.op, constant(layer.inputs[1])
    is_plain = isinstance(op, Layer | FusedProduct) and not op.is_channels_first
    is_outside_loops = not layer.taints & Taint.FLOW
    return weights if weights and is_plain and is_outside_loops and len(weights.shape) < 5 else None


def _is_float_layer(node: Node, target: Target) -> bool:
    is_free = not node.role & Role.OPAQUE and target.includes(kind_of(node.device))
    is_layer = isinstance(node.op, Contraction) and len(node.inputs) > 1
    return is_layer and node.op.attr("T") is dtypes.FLOAT32 and is_free


class _UntilDeviceRule(Observer):
    """Ends a trial at the first rule that the present target lacks something for."""

    def __init__(self, present: Target) -> None:
        self._present, self.has_fired = present, False

    def rewritten(self, context: Context, rule: str, nodes: Sequence[Node]) -> None:
        if any(each.name == rule and not self._present.has(each.needs) for each in REGISTERED):
            self.has_fired = True
            raise HaltError
