"""Calls, branches and loops, and the ops that only pass a value on."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphwright.executors.numpy.interpreter import DEAD
from graphwright.executors.numpy.kernels.table import kernel, stateful_kernel
from graphwright.executors.numpy.state import KernelContext, Suspendable
from graphwright.ir import Array, Op
from graphwright.ops import indices
from graphwright.ops.control_flow import Call, Conditional, If
from graphwright.ops.sources import SWAP_IN, SWAP_OUT


def _truth(x: Array) -> bool:
    """A tensor that is not a scalar is true unless it is empty."""
    return bool(x.size if x.ndim else x.item())


@stateful_kernel("PartitionedCall", "StatefulPartitionedCall")
def call(context: KernelContext, operands: list[Any]) -> Suspendable:
    op = context.node.op
    assert isinstance(op, Call)
    return (yield from context.callee(op.callee)(operands))


@stateful_kernel("If", "StatelessIf", "Case", "StatelessCase")
def branch(context: KernelContext, operands: list[Any]) -> Suspendable:
    op = context.node.op
    assert isinstance(op, Conditional)
    selector = operands.pop(0)
    chosen = op.chosen(_truth(selector) if isinstance(op, If) else int(indices.scalar(selector)))
    return (yield from context.callee(chosen)(operands))


@stateful_kernel("While", "StatelessWhile")
def loop(context: KernelContext, operands: list[Any]) -> Suspendable:
    cond, body = (
        context.callee(context.node.op.attr("cond")),
        context.callee(context.node.op.attr("body")),
    )
    while _truth((yield from cond(operands.copy()))[0]):
        operands = yield from body(operands)
    return operands


@kernel("Switch", "RefSwitch")
def switch(_: Op, x: Any, predicate: Array) -> list[Any]:
    return [DEAD, x] if indices.scalar(predicate) else [x, DEAD]


@kernel("_SwitchN")
def switch_among_many(op: Op, x: Any, index: Array) -> list[Any]:
    outputs, chosen = [DEAD] * len(op.output_dtypes), int(indices.scalar(index))
    outputs[chosen if 0 <= chosen < len(outputs) else -1] = x
    return outputs


@kernel("Merge", "RefMerge")
def merge(_: Op, *inputs: Any) -> list[Any]:
    return next([x, np.array(i, np.int32)] for i, x in enumerate(inputs) if x is not DEAD)


@kernel("Enter", "Exit", "NextIteration", "RefEnter", "RefExit", "RefNextIteration", "LoopCond")
@kernel("PlaceholderWithDefault", "RefIdentity", "GuaranteeConst", "DeepCopy", "_Retval")
@kernel(SWAP_OUT, SWAP_IN)
def forward(op: Op, x: Any) -> Any:
    return x if op.output_dtypes else None


@kernel("NoOp", "ControlTrigger")
def nothing(_: Op) -> None:
    pass


@kernel("FakeParam")
def fake_parameter(op: Op) -> Any:
    """Fills a result of one branch that only the other branch's gradient reads."""
    return np.zeros([size or 0 for size in op.attr("shape").dims or ()])


@kernel("DeviceIndex")
def device_index(op: Op) -> int:
    return [*op.attr("device_names"), "CPU"].index("CPU")
