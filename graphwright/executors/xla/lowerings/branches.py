"""Calls and branches, and the ops that only pass a value on."""

from __future__ import annotations

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

from graphwright.executors.xla import derivatives, staging
from graphwright.executors.xla.arrays import is_known
from graphwright.executors.xla.table import Site, lowers, rows
from graphwright.executors.xla.tracing import Predicated, all_of
from graphwright.executors.xla.values import Operand, Traced
from graphwright.ops.control_flow import If
from graphwright.ops.sources import SWAP_IN, SWAP_OUT

rows(
    StopGradient=lambda _, x: [staging.mapped(derivatives.constant, x)],
    FakeParam=lambda _: [None],  # It takes the shape that the other branch gives.
    # The default, as implementations for one device use ops that XLA lacks.
    DeviceIndex=lambda at: np.array(len(at["device_names"]), np.int32),
    PartitionedCall=lambda at, *operands: at.trace.call(at.op, at.op.callee, operands),
    StatefulPartitionedCall=lambda at, *operands: at.trace.call(at.op, at.op.callee, operands),
)


@lowers("Identity", "IdentityN", "RefIdentity", "Snapshot", "DeepCopy", "GuaranteeConst")
@lowers("PlaceholderWithDefault", "NoOp", "_Retval", SWAP_OUT, SWAP_IN)
def _forward(_: Site, *operands: Operand) -> list[Operand]:
    return list(operands)


@lowers("PreventGradient")
def _prevent_gradient(at: Site, x: Traced) -> Traced:
    reason = at.trace.describe(at.node, f"it has no gradient. {at['message']}")
    return derivatives.without_derivative(reason, [x], [x])


def truth(x: Operand) -> Operand:
    """Convert a predicate to a bool. A tensor that is not a scalar is true unless it is empty."""
    return np.array(x.size > 0) if x.ndim else x.astype(bool)


@lowers("If", "StatelessIf", "Case", "StatelessCase")
def _branch(at: Site, selector: Operand, *operands: Operand) -> list[Operand]:
    trace, functions, is_if = at.trace, at.op.callees, isinstance(at.op, If)
    selector = truth(selector) if is_if else selector
    if is_known(selector):
        return trace.call(at.op, at.op.chosen(int(selector)), operands)
    last = len(functions) - 1
    index = jnp.where(selector, 0, 1) if is_if else jnp.where(selector < 0, last, selector)
    index = index.clip(max=last)
    given = operands, trace.state

    def taken(number: int, arguments: Operand) -> Operand:
        inner = trace.fork(arguments[1], index == number)
        return inner.call(at.op, functions[number], arguments[0]), inner.state

    each = [functools.partial(taken, number) for number in range(len(functions))]
    template = functools.reduce(staging.joined, (staging.eval_template(one, given) for one in each))
    staged = [lambda one=one: staging.carried(template, one(given)) for one in each]
    results, trace.state = staging.filled(template, jax.lax.switch(index, staged))
    return list(results)


@lowers("Switch", "RefSwitch")
def switch(at: Site, x: Operand, predicate: Operand) -> list[Predicated]:
    """Unless the predicate is known, both sides are computed, and a Merge selects."""
    outer = at.trace.condition
    if is_known(predicate):
        taken, dead = Predicated(x, outer), Predicated(None, None)
        return [dead, taken] if predicate else [taken, dead]
    sides = enumerate((~predicate, predicate))
    return [Predicated(x, {**outer, (id(predicate), side): holds}) for side, holds in sides]


@lowers("Merge", "RefMerge")
def _merge(_: Site, *inputs: Predicated) -> list[Predicated]:
    live = [(i, x.value, x.condition) for i, x in enumerate(inputs) if x.condition is not None]
    if not live:
        return [Predicated(None, None)] * 2
    (index, value, first), *others = live
    position: Operand = np.array(index, np.int32)
    common = {key: p for key, p in first.items() if all(key in other for _, _, other in others)}
    own = [
        {key: p for key, p in condition.items() if key not in common} for _, _, condition in live
    ]
    alive = [all_of(list(condition.values())) for condition in own]
    for (index, other, _condition), holds in zip(others, alive[1:], strict=True):
        template = staging.joined(value, other)
        pairs = zip(staging.carried(template, other), staging.carried(template, value), strict=True)
        value = staging.filled(template, (jnp.where(holds, *pair) for pair in pairs))
        position = jnp.where(holds, np.int32(index), position)
    keys = [next(iter(condition)) for condition in own if len(condition) == 1]
    if others and all(own) and not any((selector, 1 - side) in keys for selector, side in keys):
        either = functools.reduce(operator.or_, alive)
        common[id(either), 1] = either
    return [Predicated(value, common), Predicated(position, common)]
