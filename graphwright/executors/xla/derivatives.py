"""Gives a function another derivative than JAX would find, or none."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from graphwright.executors.xla.arrays import is_inexact
from graphwright.executors.xla.values import Operand, Traced
from graphwright.support.errors import RunError

Function = Callable[..., Traced]


def constant(x: Operand) -> Operand:
    """Stop the gradient through an operand."""
    return jax.lax.stop_gradient(x) if isinstance(x, jax.Array) else x


def with_partials(function: Function, *partials: Function) -> Function:
    """Give an element-wise function a partial derivative for each operand.

    Each takes the operand's tangent, the result and all operands, and is linear in the first.
    """
    custom = jax.custom_jvp(lambda *operands: function(*operands))

    def jvp(operands: Sequence[Traced], tangents: Sequence[Any]) -> Any:
        y, pairs = custom(*operands), zip(partials, tangents, strict=True)
        terms = (f(t, y, *operands) for f, t in pairs if not isinstance(t, SymbolicZero))
        return y, jnp.broadcast_to(functools.reduce(operator.add, terms), y.shape).astype(y.dtype)

    custom.defjvp(jvp, symbolic_zeros=True)
    return lambda *operands: (custom if is_inexact(operands[0]) else function)(*operands)


def straight_through(y: Operand, x: Operand) -> Traced:
    """Return the value of `y` with the derivative of `x`: the straight-through estimator."""
    return with_partials(lambda y, _: y, _unchanged, _unchanged)(constant(y), x)


def assigned(old: Operand, new: Operand) -> Operand:
    """In TensorFlow, the gradient of a read goes to the variable, and not to what was assigned."""
    if not (is_inexact(new) and any(isinstance(x, jax.core.Tracer) for x in (old, new))):
        return new
    return (
        straight_through(new, old)
        if np.shape(old) == new.shape and old is not None
        else constant(new)
    )


def _unchanged(tangent: Traced, *_: Traced) -> Traced:
    return tangent


def times_unless_zero(slope: Traced, tangent: Traced) -> Traced:
    """Multiply, but give 0 for a tangent or cotangent of 0 even if the slope is not finite."""
    return _times_p.bind(jnp.broadcast_to(slope, tangent.shape), tangent)


def _times(slope: Traced, tangent: Traced) -> Traced:
    return jnp.where(tangent == 0, 0, slope * tangent)


def _batch_times(pair: Sequence[Traced], axes: Sequence[Any]) -> tuple[Traced, int]:
    aligned = jax.vmap(lambda *both: both, tuple(axes))(*pair)
    return _times_p.bind(*aligned), 0


# A primitive, because JAX cannot transpose a test of the tangent.
_times_p = core.Primitive("times_unless_zero")
_times_p.def_impl(_times)
_times_p.def_abstract_eval(lambda slope, tangent: tangent)
mlir.register_lowering(_times_p, mlir.lower_fun(_times, multiple_results=False))
batching.primitive_batchers[_times_p] = _batch_times
ad.defjvp(_times_p, lambda d, _, tangent: d * tangent, lambda d, slope, _: _times_p.bind(slope, d))
ad.primitive_transposes[_times_p] = lambda arriving, slope, _: [
    None,
    None if type(arriving) is ad.Zero else _times_p.bind(slope, arriving),
]


def without_derivative(
    reason: str, results: Sequence[Operand], operands: Sequence[Operand]
) -> list[Operand]:
    """Make the results raise a `RunError` if their derivative by the operands is needed."""

    guarded = jax.custom_jvp(lambda results, _: results)

    def jvp(primals: Any, tangents: Any) -> Any:
        moving = (t for t in tangents[1] if not isinstance(t, SymbolicZero))
        terms = (_refuse_p.bind(t, reason=reason).real.sum().astype(np.float32) for t in moving)
        poison = functools.reduce(operator.add, terms)
        poisoned = [jnp.broadcast_to(poison, y.shape).astype(y.dtype) for y in primals[0]]
        return guarded(*primals), poisoned

    guarded.defjvp(jvp, symbolic_zeros=True)
    inputs = [x for x in operands if isinstance(x, jax.core.Tracer) and is_inexact(x)]
    if not inputs:
        return list(results)
    return replacing_floats(results, lambda floats: guarded(floats, inputs))


def replacing_floats(
    results: Sequence[Operand], replace: Callable[[list[Traced]], Sequence[Traced]]
) -> list[Operand]:
    """Stop the inexact results' own gradients, and pass them through `replace`."""
    replaced = iter(replace([constant(jnp.asarray(y)) for y in results if is_inexact(y)]))
    return [next(replaced) if is_inexact(y) else y for y in results]


# Raising in a JVP rule would also refuse derivatives that nothing uses, such as those inside a
# custom gradient. JAX drops an unused tangent before it evaluates or transposes it.
_refuse_p = core.Primitive("refuse_derivative")


def _refuse(*_: Any, reason: str) -> NoReturn:
    raise RunError(reason)


_refuse_p.def_impl(_refuse)
_refuse_p.def_abstract_eval(lambda aval, reason: aval)
mlir.register_lowering(_refuse_p, _refuse)
batching.defvectorized(_refuse_p)
ad.deflinear2(_refuse_p, _refuse)
