"""Calls, branches and loops, and the ops that only pass a value on, check it or show it."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from graphwright.executors import printing
from graphwright.executors.numpy.interpreter import DEAD
from graphwright.executors.numpy.kernels.table import define, kernel, stateful_kernel
from graphwright.executors.numpy.state import KernelContext, Suspendable
from graphwright.ir import Array, Op
from graphwright.ops import indices, names_of
from graphwright.ops.control_flow import Call, Conditional, If, Switch, While
from graphwright.ops.sources import SWAP_IN, SWAP_OUT


def _truth(x: Array) -> bool:
    """A tensor that is not a scalar is true unless it is empty."""
    return bool(x.size if x.ndim else x.item())


@stateful_kernel(*names_of(Call))
def _call(context: KernelContext, operands: list[Any]) -> Suspendable:
    return (yield from context.callee(*context.node.op.callees)(operands))


@stateful_kernel(*names_of(Conditional))
def _branch(context: KernelContext, operands: list[Any]) -> Suspendable:
    op = context.node.op
    assert isinstance(op, Conditional)
    selector = operands.pop(0)
    chosen = op.chosen(_truth(selector) if isinstance(op, If) else int(indices.scalar(selector)))
    return (yield from context.callee(chosen)(operands))


@stateful_kernel(*names_of(While))
def _loop(context: KernelContext, operands: list[Any]) -> Suspendable:
    cond, body = map(context.callee, context.node.op.callees)
    while _truth((yield from cond(operands.copy()))[0]):
        operands = yield from body(operands)
    return operands


@kernel(*names_of(Switch))
def _switch(op: Op, x: Any, index: Array) -> list[Any]:
    outputs, chosen = [DEAD] * len(op.output_dtypes), int(indices.scalar(index))
    outputs[chosen if 0 <= chosen < len(outputs) else -1] = x
    return outputs


@kernel("Merge", "RefMerge")
def _merge(_: Op, *inputs: Any) -> list[Any]:
    return next([x, np.array(i, np.int32)] for i, x in enumerate(inputs) if x is not DEAD)


@kernel("Enter", "Exit", "NextIteration", "RefEnter", "RefExit", "RefNextIteration", "LoopCond")
@kernel("PlaceholderWithDefault", "RefIdentity", "GuaranteeConst", "DeepCopy", "_Retval")
@kernel("NoOp", "ControlTrigger", "DisableCopyOnRead", "TensorArrayCloseV3", "StackCloseV2")
@kernel(SWAP_OUT, SWAP_IN)
def _forward(op: Op, x: Any = None) -> Any:
    return x if op.output_dtypes else None


@kernel("FakeParam")
def fake_parameter(op: Op) -> Any:
    """Fills a result of one branch that only the other branch's gradient reads."""
    return np.zeros([size or 0 for size in op.attr("shape").dims or ()])


define(DeviceIndex=lambda op: [*op.attr("device_names"), "CPU"].index("CPU"))


@kernel("Assert")
def _assertion(op: Op, condition: Array, *data: Array) -> None:
    if not indices.lenient_scalar(condition):
        shown = " ".join(printing.summary(x, op.attr("summarize")) for x in data)
        raise ValueError(f"assertion failed: {shown}")


@kernel("CheckNumerics", "CheckNumericsV2")
def _check_numerics(op: Op, x: Array) -> Array:
    if not np.isfinite(x).all():
        raise ValueError(f"{op.attr('message')}: it has {'NaN' if np.isnan(x).any() else 'Inf'}")
    return x


@stateful_kernel("Print", "PrintV2")
def _show(context: KernelContext, *operands: Array) -> list[Any]:
    printing.show(context.node.op, next(context.own(itertools.count)), *operands)
    return list(operands[: len(context.node.outputs)])


@kernel("StringFormat")
def _format_tensors(op: Op, *tensors: Array) -> bytes:
    first, *texts = op.attr("template").split(op.attr("placeholder"))
    pairs = zip(tensors, texts, strict=True)
    parts = (printing.outline(x, op.attr("summarize")) + text for x, text in pairs)
    return "".join([first, *parts]).encode(errors="surrogateescape")
