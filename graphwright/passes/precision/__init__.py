"""Mixed precision: matrix products and convolutions in 16 bits, with the fewest casts.

`eligibility` says which nodes may change, `choice` which will, and `retyping` edits the graph.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from graphwright.analysis.calibration import Choice
from graphwright.config import hardware
from graphwright.ir import DType, Node, Op, dtypes
from graphwright.ir.traits import ALLOW
from graphwright.ops.tables.kernels import TENSOR_CORES_SINCE
from graphwright.passes.precision import arguments, choice, emulation, retyping, widening
from graphwright.passes.precision.eligibility import Eligibility, Narrowing
from graphwright.rewrite import LOSSY, Context, Rule, declare, edits

USE_FLOAT16 = declare(
    "use_float16", LOSSY, "Products, convolutions and the ops around them compute in float16."
)
USE_BFLOAT16 = declare(
    "use_bfloat16", LOSSY, "Products, convolutions and the ops around them compute in bfloat16."
)
EMULATE_FLOAT16 = declare(
    "emulate_float16", LOSSY, "The ops that would use float16 round as if they did."
)
_BACKWARD_SCOPE = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape)/")
_NEEDS_LOSS_SCALING = (
    "the graph takes gradients in float16, where small ones become zero. Unless it scales its loss "
    "already, add loss scaling or use bfloat16"
)


def to_float16(context: Context) -> None:
    """Convert the graph to mixed precision with float16."""
    _convert(context, dtypes.FLOAT16, USE_FLOAT16)


def to_bfloat16(context: Context) -> None:
    """Convert the graph to mixed precision with bfloat16."""
    _convert(context, dtypes.BFLOAT16, USE_BFLOAT16)


def emulate_float16(context: Context) -> None:
    """Keep float32 ops, but round the values around those that would use float16."""
    if context.allows(EMULATE_FLOAT16):
        narrowing = Narrowing(context.workspace, dtypes.FLOAT16, emulated=True)
        if chosen := choice.choose(Eligibility(context, narrowing)):
            _warn_of_small_gradients(context)
            _note_choices(context, narrowing, chosen)
            emulation.round_around(context, narrowing, chosen)
            context.record(EMULATE_FLOAT16, *chosen)


def to_float32(context: Context) -> None:
    """Convert all 16-bit arithmetic of the module to float32."""
    if context.function is None and context.allows(widening.USE_FLOAT32):
        widening.widen_module(context)


def _convert(context: Context, dtype: DType, rule: Rule) -> None:
    if not context.allows(rule) or not _suits_the_device(context, dtype):
        return
    narrowing = Narrowing(context.workspace, dtype)
    if context.allows(arguments.PASS_WEIGHTS_IN_16_BITS):
        arguments.narrow(context, narrowing)
    chosen = choice.choose(Eligibility(context, narrowing))
    if not chosen:
        return
    if dtype is dtypes.FLOAT16:
        _warn_of_small_gradients(context)
    _note_choices(context, narrowing, chosen)
    changes: dict[Node, Op] = {edits.detach_name(context, node): op for node, op in chosen.items()}
    retyping.retype(context, changes)
    retyping.drop_no_op_casts(context, changes)
    context.record(rule, *changes)


def _note_choices(context: Context, narrowing: Narrowing, chosen: Iterable[Node]) -> None:
    if calibration := context.workspace.calibration:
        layers = (node for node in chosen if narrowing.class_of(node) is ALLOW)
        calibration.made.update(Choice.of(node, narrowing.dtype) for node in layers)


def _suits_the_device(context: Context, dtype: DType) -> bool:
    device = context.target.hardware
    name = "float16" if dtype is dtypes.FLOAT16 else "bfloat16"
    if device.kind == "tpu" and dtype is dtypes.FLOAT16:
        reason = "a TPU computes in bfloat16; use auto_mixed_precision_onednn_bfloat16"
    elif device.kind == "gpu" and hardware.capability(device) < TENSOR_CORES_SINCE[dtype]:
        needed = ".".join(map(str, TENSOR_CORES_SINCE[dtype]))
        reason = f"it needs compute capability {needed}, and {device.name} has less"
    else:
        return True
    context.workspace.warn(f"nothing was converted to {name}: {reason}")
    return False


def _warn_of_small_gradients(context: Context) -> None:
    nodes = context.graph.nodes.values()
    if any(node.op.is_backward or _BACKWARD_SCOPE.search(node.name) for node in nodes):
        context.workspace.warn(_NEEDS_LOSS_SCALING)
