"""Calls, branches and loops, and the ops that only pass a value on.

A loop with a known number of iterations is a scan, whose backward pass needs no replay.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from graphwright.analysis.traversal import closure
from graphwright.executors.xla import derivatives, loops, sizes, staging
from graphwright.executors.xla.arrays import abstract, is_known, is_staging, is_static
from graphwright.executors.xla.schedule import Schedules, TraceSchedule
from graphwright.executors.xla.scopes import Predicated
from graphwright.executors.xla.stacked_lists import StackedList
from graphwright.executors.xla.table import Site, lowers, rows
from graphwright.executors.xla.tracing import Trace, all_of
from graphwright.executors.xla.values import NeedsValueError, Operand, Traced
from graphwright.ir import Array, Effect, Unsupported, Value
from graphwright.ops.control_flow import If, While
from graphwright.ops.sources import SWAP_IN, SWAP_OUT

_MAX_UNROLLED = 128
_ITERATIONS_BETWEEN_POLLS = 4096
_MAX_ITERATIONS = 20_000
_MAX_TAPE_BYTES = 2**31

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


def _truth(x: Operand) -> Operand:
    """Convert a predicate to a bool. A tensor that is not a scalar is true unless it is empty."""
    return np.array(x.size > 0) if x.ndim else x.astype(bool)


@lowers("If", "StatelessIf", "Case", "StatelessCase")
def _branch(at: Site, selector: Operand, *operands: Operand) -> list[Operand]:
    trace, functions, is_if = at.trace, at.op.callees, isinstance(at.op, If)
    selector = _truth(selector) if is_if else selector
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
    own = [{key: p for key, p in each.items() if key not in common} for _, _, each in live]
    alive = [all_of(condition.values()) for condition in own]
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


class _TripCount(NamedTuple):
    iterations: int
    final: dict[int, Array]
    """The counters after the loop, by position."""


class _Slice:
    """The backward slice of some results of a function."""

    def __init__(self, schedule: TraceSchedule, wanted: Iterable[int]) -> None:
        self._schedule, self._wanted = schedule, list(wanted)
        results = (schedule.results[position] for position in self._wanted)
        values = set(closure(results, lambda value: value.node.inputs))
        self.arguments = {i for i, value in enumerate(schedule.parameters) if value in values}
        needed = {value.node for value in values.difference(schedule.parameters)}
        self._nodes = [node for node in schedule.order if node in needed]

    def run(self, arguments: Mapping[int, Array]) -> dict[int, Array]:
        values: dict[Value, Array] = {self._schedule.parameters[i]: x for i, x in arguments.items()}
        for node in self._nodes:
            op, operands = node.op, (values[value] for value in node.inputs)
            results = [op.attr("value").array] if op.name == "Const" else op.outputs_for(*operands)
            values.update(zip(node.outputs, results, strict=True))
        return {position: values[self._schedule.results[position]] for position in self._wanted}


def _trip_count(schedules: Schedules, op: While, operands: Sequence[Operand]) -> _TripCount | None:
    """Find a loop's trip count, unless it depends on traced values or is too large."""
    cond, body = schedules.of_call(op, op.cond), schedules.of_call(op, op.body)
    if any(node.op.effect is Effect.WRITES for node in cond.order):
        return None
    test = _Slice(cond, [0])
    counters = set(test.arguments)
    while not (advance := _Slice(body, counters)).arguments <= counters:
        counters |= advance.arguments
    values = {position: operands[position] for position in counters}
    if not all(map(is_static, values.values())):
        return None
    try:
        for iterations in range(_MAX_ITERATIONS):
            if not test.run(values)[0].item():
                return _TripCount(iterations, values)
            values = advance.run(values)
    except (Unsupported, ValueError, IndexError, ArithmeticError):
        pass
    return None


@lowers("While", "StatelessWhile")
def _loop(at: Site, *operands: Operand) -> list[Operand]:
    trace, values = at.trace, list(operands)
    leaves = staging.leaves((values, trace.state))
    if any(isinstance(x, jax.core.Tracer) for x in leaves):
        counted = _trip_count(trace.context.schedules, at.op, values)
        try:
            if counted:
                return _scanned(at, values, counted)
            if is_staging():
                return _repeated(at, values, _test(at, trace, values))
        except NeedsValueError:  # Its shapes may change from one iteration to the next.
            if counted is None or counted.iterations > _MAX_UNROLLED:
                raise
    while is_known(goes_on := _test(at, trace, values)):
        if not goes_on:
            return values
        values = trace.call(at.op, at["body"], values)
    return _repeated(at, values, goes_on)


def _test(at: Site, trace: Trace, values: Sequence[Operand]) -> Operand:
    return _truth(trace.call(at.op, at["cond"], values)[0])


def _fixed_point(iterate: Callable[[Operand], Operand], start: Operand) -> Operand:
    """Find the template that the values before and after every iteration fit."""
    wider = staging.joined(start, staging.eval_template(iterate, start))
    return start if staging.alike(start, wider) else _fixed_point(iterate, wider)


def _with_room(values: list[Operand], iterations: int | None) -> list[Operand]:
    return [x.with_room(iterations) if isinstance(x, StackedList) else x for x in values]


def _scanned(at: Site, values: list[Operand], counted: _TripCount) -> list[Operand]:
    if not counted.iterations:
        return values

    def iterate(carry: Operand) -> Operand:
        inner = at.trace.fork(carry[1], np.True_)
        return inner.call(at.op, at["body"], carry[0]), inner.state

    start = _with_room(values, counted.iterations), at.trace.state
    template = _fixed_point(iterate, start)

    def step(arrays: list[Traced], _: None) -> Any:
        return staging.carried(template, iterate(staging.filled(template, arrays))), None

    arrays, _ = jax.lax.scan(step, staging.carried(template, start), length=counted.iterations)
    results, at.trace.state = staging.filled(template, arrays)
    return [counted.final.get(position, x) for position, x in enumerate(results)]


def _repeated(at: Site, values: list[Operand], goes_on: Operand) -> list[Operand]:
    trace, options = at.trace, at.trace.context.options
    start = given = _with_room(values, None), trace.state, jnp.asarray(goes_on & trace.is_active())
    weights = trace.weights

    def iterate(carry: Operand, is_replay: bool = False) -> Operand:
        inner = trace.fork(carry[1], carry[2])
        inner.weights, inner.is_replay = weights, is_replay or trace.is_replay
        following = inner.call(at.op, at["body"], carry[0])
        again = _test(at, inner, following) & inner.is_active()
        return following, inner.state, jnp.asarray(again)

    def step(arrays: list[Traced], is_replay: bool = False) -> list[Traced]:
        return staging.carried(template, iterate(staging.filled(template, arrays), is_replay))

    template = _fixed_point(iterate, start)
    if _tape_bytes(values, template[0]) > _MAX_TAPE_BYTES:  # The bound may be far too generous.
        unbounded = [replace(x, limit=-1) if _is_new_tape(x) else x for x in values]
        return _repeated(at, unbounded, goes_on)
    if options.gradients is None:
        arrays = _until_cancelled(options.is_cancelled, step, staging.carried(template, start))
    else:
        if axes := template[2].varying:
            # Shards stop at different times, so no sum over them may fall into the backward loop.
            start, weights = staging.varying_along(axes, (given, weights))
            template = staging.varying_along(axes, _fixed_point(iterate, start))
        replay = functools.partial(step, is_replay=True)
        arrays = loops.while_loop(
            operator.itemgetter(-1), step, staging.carried(template, start), replay
        )
    uncast = dict(zip(map(id, staging.leaves(start)), staging.leaves(given), strict=True))
    results, trace.state, _ = staging.mapped(
        lambda x: uncast.get(id(x), x), staging.filled(template, arrays)
    )
    return list(results)


def _is_new_tape(x: Operand) -> bool:
    return isinstance(x, StackedList) and x.limit not in (None, -1) and x.capacity == 0


def _tape_bytes(values: list[Operand], template: list[Operand]) -> int:
    tapes = staging.leaves(list(itertools.compress(template, map(_is_new_tape, values))))
    slots = (x for x in tapes if isinstance(x, staging.Slot) and not sizes.are_symbolic(x.shape))
    return sum(math.prod(slot.shape) * slot.dtype.itemsize for slot in slots)


def _until_cancelled(
    is_cancelled: Callable[[], bool] | None, step: Callable[..., list[Traced]], start: list[Traced]
) -> Any:
    """Loop while the last array holds. XLA cannot be interrupted, so it asks now and then."""

    def is_wanted(number: Traced) -> Any:
        if is_cancelled is None:
            return True
        ask = functools.partial(io_callback, lambda: not is_cancelled(), abstract(np.True_))
        return jax.lax.cond(number % _ITERATIONS_BETWEEN_POLLS == 0, ask, lambda: True)

    def counted(carry: tuple[Traced, Traced, list[Traced]]) -> Any:
        return is_wanted(carry[1] + 1), carry[1] + 1, step(carry[2])

    first = True, np.int32(0), start
    return jax.lax.while_loop(lambda carry: carry[0] & carry[2][-1], counted, first)[2]
