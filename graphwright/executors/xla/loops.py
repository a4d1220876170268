"""A while loop that has derivatives of any order, in reverse mode too, unlike JAX's own.

XLA's memory is static, so an unknown number of iterations cannot be taped. The backward pass holds
a stack of checkpoints instead, and bisects the way from the last one to the iteration that it
needs. That replays n iterations in n steps if they fit the stack, and else in O(n log n).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import partial_eval

from graphwright.executors.xla.arrays import is_inexact
from graphwright.executors.xla.linear import Arrays, Linear
from graphwright.executors.xla.values import Traced

Carry = TypeVar("Carry")

_CHECKPOINTS = 32
"""Enough to bisect any count that an int32 holds."""


def while_loop(
    test: Callable[[Carry], Traced],
    body: Callable[[Carry], Carry],
    start: Carry,
    replay: Callable[[Carry], Carry] | None = None,
) -> Carry:
    """Loop over a pytree. If the body has effects, `replay` computes the same without them."""
    leaves, structure = jax.tree.flatten(start)
    carry = [*leaves, test(start)]

    def staged(function: Callable[[Carry], Carry]) -> core.ClosedJaxpr:
        def step(*arrays: Traced) -> Arrays:
            following = function(structure.unflatten(arrays[:-1]))
            return [*jax.tree.leaves(following), test(following)]

        return jax.make_jaxpr(step)(*carry)

    first = staged(body)
    again = staged(replay) if first.effects and replay else first
    # JAX keeps the rules below, which must not hold on to the tracers among the constants.
    body_jaxpr, replay_jaxpr = first.jaxpr, again.jaxpr

    def run(consts: Arrays, _: Arrays, carry: Arrays) -> Any:
        def step(state: tuple[Traced, Arrays]) -> Any:
            return state[0] + 1, jax.core.eval_jaxpr(body_jaxpr, consts, *state[1])

        count = jnp.zeros_like(carry[-1], np.int32)
        return jax.lax.while_loop(lambda state: state[1][-1], step, (count, carry))

    def jvp(primals: Any, tangents: Any) -> Any:
        count, results = custom(*primals)
        (_, consts, carry), (_, dconsts, dcarry) = primals, tangents
        moves = tuple(not isinstance(t, SymbolicZero) for t in dconsts)
        pairs = ((x, t) for x, t in zip(carry, dcarry, strict=True) if is_inexact(x))
        floats = [jnp.zeros_like(x) if isinstance(t, SymbolicZero) else t for x, t in pairs]
        derivative, residuals = _Derivative(replay_jaxpr, moves), [count, *consts, *carry]
        linear = Linear(derivative.forward, derivative.backward, len(residuals), len(floats))
        slopes = iter(linear(*residuals, *floats, *compress(dconsts, moves)))
        found = [next(slopes) if is_inexact(y) else _no_tangent(y) for y in results]
        return (count, results), (_no_tangent(count), found)

    custom = jax.custom_jvp(run)
    custom.defjvp(jvp, symbolic_zeros=True)
    _, results = (run if again.effects else custom)(list(first.consts), list(again.consts), carry)
    final: Carry = structure.unflatten(results[:-1])
    return final


def _no_tangent(x: Traced) -> SymbolicZero:
    return SymbolicZero(jax.typeof(x).to_tangent_aval())


def _replaced(arrays: Sequence[Traced], where: Iterable[bool], others: Iterable[Traced]) -> Arrays:
    supply = iter(others)
    return [next(supply) if flag else x for x, flag in zip(arrays, where, strict=True)]


class _Derivative(NamedTuple):
    """The derivative of a loop's floats by their first values, and by the constants that move.

    Its residuals are the number of iterations, the body's constants and the first carry.
    """

    body: core.Jaxpr
    moves: tuple[bool, ...]

    def _split(self, residuals: Arrays) -> tuple[Traced, Arrays, Arrays]:
        return residuals[0], residuals[1 : 1 + len(self.moves)], residuals[1 + len(self.moves) :]

    def _at(self, consts: Arrays, carry: Arrays) -> tuple[Callable[..., Any], Arrays, Arrays]:
        """Give one iteration as a function of the floats and the moving constants, and those."""
        are_floats = list(map(is_inexact, carry))

        def step(floats: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
            given = _replaced(carry, are_floats, floats)
            results = jax.core.eval_jaxpr(self.body, _replaced(consts, self.moves, moving), *given)
            return list(compress(results, are_floats)), results

        return step, list(compress(carry, are_floats)), list(compress(consts, self.moves))

    def forward(self, residuals: Arrays, tangents: Arrays) -> Arrays:
        """Push tangents through the loop."""
        (_, consts, start), count = self._split(residuals), len(tangents) - sum(self.moves)

        def push(state: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
            step, *at = self._at(consts, state[0])
            _, slopes, carry = jax.jvp(step, at, [state[1], tangents[count:]], has_aux=True)
            return carry, slopes

        return while_loop(lambda state: state[0][-1], push, (start, tangents[:count]))[1]

    def backward(self, residuals: Arrays, arriving: Arrays) -> Arrays:
        """Pull cotangents back through the loop, from its last iteration to its first."""
        count, consts, start = self._split(residuals)

        def pull(carry: Arrays, cotangents: Arrays) -> Any:
            step, *at = self._at(consts, carry)
            return jax.vjp(step, *at, has_aux=True)[1](cotangents)

        pullback = jax.make_jaxpr(pull)(start, arriving)
        kept = self._needed(pullback.jaxpr)

        def advance(state: tuple[Traced, Arrays]) -> tuple[Traced, Arrays]:
            carry = jax.core.eval_jaxpr(self.body, consts, *_replaced(start, kept, state[1]))
            return state[0] - 1, list(compress(carry, kept))

        def undo(state: Any) -> Any:
            remaining, stack, cotangents, totals = state
            stack = _Checkpoints.reaching(stack, remaining - 1, advance)
            carry = _replaced(start, kept, stack.top)
            found = core.jaxpr_as_fun(pullback)(*carry, *cotangents)
            totals = list(map(jnp.add, totals, found[len(cotangents) :]))
            popped = stack._replace(depth=stack.depth - 1)
            return remaining - 1, popped, found[: len(cotangents)], totals

        stack = _Checkpoints.of(jnp.zeros_like(count), list(compress(start, kept)))
        totals = list(map(jnp.zeros_like, compress(consts, self.moves)))
        *_, cotangents, totals = while_loop(
            lambda state: state[0] > 0, undo, (count, stack, arriving, totals)
        )
        return [*cotangents, *totals]

    def _needed(self, pullback: core.Jaxpr) -> list[bool]:
        """Find the part of the carry that the pullback depends on. A list of outputs is not."""
        size = len(self.body.invars)
        needed: list[bool] = partial_eval.dce_jaxpr(pullback, [True] * len(pullback.outvars))[1][
            :size
        ]
        while True:
            wider = list(map(max, needed, partial_eval.dce_jaxpr(self.body, needed)[1]))
            if wider == needed:
                return needed
            needed = wider


class _Checkpoints(NamedTuple):
    """A stack of carries, each with the number of iterations that lie before it."""

    depth: Traced
    positions: Traced
    carries: Arrays

    @classmethod
    def of(cls, zero: Traced, carry: Arrays) -> _Checkpoints:
        stacked = [jnp.broadcast_to(x, (_CHECKPOINTS, *x.shape)) for x in (zero, *carry)]
        return cls(zero, stacked[0], stacked[1:])

    @property
    def top(self) -> Arrays:
        return [x[self.depth] for x in self.carries]

    def reaching(self, target: Traced, advance: Callable[[Any], Any]) -> _Checkpoints:
        """Push carries until that of this iteration is on top."""

        def push(stack: _Checkpoints) -> _Checkpoints:
            position, depth = stack.positions[stack.depth], stack.depth + 1
            distance = target - position
            stride = jnp.where(distance <= _CHECKPOINTS - depth, 1, distance - distance // 2)
            _, carry = while_loop(lambda state: state[0] > 0, advance, (stride, stack.top))
            carries = [xs.at[depth].set(x) for xs, x in zip(stack.carries, carry, strict=True)]
            return _Checkpoints(depth, stack.positions.at[depth].set(position + stride), carries)

        return while_loop(lambda stack: stack.positions[stack.depth] < target, push, self)
