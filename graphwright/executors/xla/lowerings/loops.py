"""While. With a known number of iterations it is a scan, which JAX can differentiate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from graphwright.executors.xla import staging, trip_counts
from graphwright.executors.xla.lowerings.branches import truth
from graphwright.executors.xla.lowerings.lists import TensorList
from graphwright.executors.xla.table import Site, lowers
from graphwright.executors.xla.tracing import Trace
from graphwright.executors.xla.values import Composite, NeedsValueError, Operand, Traced, is_known

_MAX_UNROLLED = 128
_ITERATIONS_BETWEEN_POLLS = 4096


@lowers("While", "StatelessWhile")
def loop(at: Site, *operands: Operand) -> list[Operand]:
    trace, values = at.trace, list(operands)
    leaves = staging.leaves(Composite((*values, *trace.state.values())))
    if any(isinstance(x, jax.core.Tracer) for x in leaves):
        counted = trip_counts.count(trace.context.schedules, at.op, values)
        try:
            return (
                _scanned(at, values, counted)
                if counted
                else _repeated(at, values, _test(at, trace, values))
            )
        except NeedsValueError:  # Its shapes may change from one iteration to the next.
            if counted is None or counted.iterations > _MAX_UNROLLED:
                raise
    while is_known(goes_on := _test(at, trace, values)):
        if not goes_on:
            return values
        values = trace.call(at.op, at["body"], values)
    return _repeated(at, values, goes_on)


def _test(at: Site, trace: Trace, values: Sequence[Operand]) -> Operand:
    return truth(trace.call(at.op, at["cond"], values)[0])


def _fixed_point(iterate: Callable[[Composite], Composite], start: Composite) -> Operand:
    """The template that the values before and after every iteration fit."""
    template = start
    while not staging.alike(
        template, wider := staging.joined(template, staging.probe(iterate, template))
    ):
        template = wider
    return template


def _finished(trace: Trace, parts: Sequence[Operand], count: int) -> list[Operand]:
    trace.state = dict(zip(trace.state, parts[count : count + len(trace.state)], strict=True))
    return list(parts[:count])


def _scanned(at: Site, values: list[Operand], counted: trip_counts.TripCount) -> list[Operand]:
    trace, count = at.trace, len(values)
    if not counted.iterations:
        return values
    roomy = (
        x.with_capacity(x.capacity + counted.iterations)
        if isinstance(x, TensorList) and x.grows
        else x
        for x in values
    )

    def iterate(carry: Composite) -> Composite:
        inner = trace.fork(carry.parts[count:], np.True_)
        return Composite(
            (*inner.call(at.op, at["body"], carry.parts[:count]), *inner.state.values())
        )

    start = Composite((*roomy, *trace.state.values()))
    template = _fixed_point(iterate, start)

    def step(arrays: list[Traced], _: None) -> Any:
        return staging.carried(template, iterate(staging.filled(template, arrays))), None

    arrays, _ = jax.lax.scan(step, staging.carried(template, start), length=counted.iterations)
    results = _finished(trace, staging.filled(template, arrays).parts, count)
    return [counted.final.get(position, x) for position, x in enumerate(results)]


def _repeated(at: Site, values: list[Operand], goes_on: Operand) -> list[Operand]:
    trace, count, is_cancelled = at.trace, len(values), at.trace.context.options.is_cancelled

    def iterate(carry: Composite) -> Composite:
        inner = trace.fork(carry.parts[count:-1], carry.parts[-1])
        following = inner.call(at.op, at["body"], carry.parts[:count])
        again = _test(at, inner, following) & inner.is_active()
        return Composite((*following, *inner.state.values(), jnp.asarray(again)))

    start = Composite((*values, *trace.state.values(), jnp.asarray(goes_on & trace.is_active())))
    template = _fixed_point(iterate, start)

    def is_wanted(number: Traced) -> Any:
        """XLA cannot be interrupted, so a loop that may never end asks now and then."""
        if is_cancelled is None:
            return True
        answer = jax.ShapeDtypeStruct((), bool)
        is_due = number % _ITERATIONS_BETWEEN_POLLS == 0
        return jax.lax.cond(
            is_due, lambda: io_callback(lambda: not is_cancelled(), answer), lambda: True
        )

    def step(carry: tuple[Traced, Traced, list[Traced]]) -> Any:
        number, arrays = carry[1] + 1, carry[2]
        return (
            is_wanted(number),
            number,
            staging.carried(template, iterate(staging.filled(template, arrays))),
        )

    first = True, np.int32(0), staging.carried(template, start)
    *_, arrays = jax.lax.while_loop(lambda carry: carry[0] & carry[2][-1], step, first)
    return _finished(trace, staging.filled(template, arrays).parts, count)
