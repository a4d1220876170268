"""Reports a failed check from a function that JAX may be transforming, compiling or exporting."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import batching, mlir

from graphwright.executors.xla.arrays import abstract, is_inexact, is_known
from graphwright.executors.xla.values import Operand, Traced

if TYPE_CHECKING:
    from graphwright.executors.xla.tracing import TraceContext

Results = TypeVar("Results")


def unless_failed(context: TraceContext, number: Operand, results: Results) -> Results:
    """Raise the error of the check with this number, if not 0. Under `jit`, when it runs.

    What `jax.export` makes cannot call the host, so there the results become NaN, or else 0.
    """
    is_ordered = context.options.orders_effects

    def report(number: Operand) -> None:
        if number:
            raise context.failure(int(number))

    def check(number: Traced) -> None:
        fail = functools.partial(jax.debug.callback, report, ordered=is_ordered)
        jax.lax.cond(number != 0, fail, lambda _: None, number)

    def poisoned(y: Operand) -> Operand:
        if is_inexact(y):  # A product, so that the gradient is NaN too.
            return y * jnp.where(is_unheard, np.nan, 1).astype(y.dtype)
        return y if y.dtype == object else jnp.where(is_unheard, jnp.zeros_like(y), y)

    if is_known(number):
        report(number)
        return results
    # JAX cannot serialize the effect. The results keep the check alive without it.
    is_effect = is_ordered or not jax.tree.leaves(results)
    jaxpr = jax.make_jaxpr(check)(abstract(np.int32(0)))
    is_unheard = _check_p.bind(number, jaxpr=jaxpr, is_effect=is_effect)
    checked: Results = jax.tree.map(poisoned, results)
    return checked


def _check(numbers: Traced, jaxpr: core.ClosedJaxpr, is_effect: bool) -> Traced:
    core.jaxpr_as_fun(jaxpr)(numbers.max(initial=0))
    return jnp.zeros_like(numbers, bool)


def _type(numbers: Any, jaxpr: core.ClosedJaxpr, is_effect: bool) -> Any:
    return numbers.update(dtype=np.dtype(bool)), jaxpr.effects if is_effect else frozenset()


def _lower(context: Any, numbers: Any, **parameters: Any) -> Any:
    is_exported = context.module_context.lowering_parameters.for_export
    check = (lambda x: x != 0) if is_exported else functools.partial(_check, **parameters)
    return mlir.lower_fun(check, multiple_results=False)(context, numbers)


# A primitive, because only its lowering learns whether the program is exported.
_check_p = core.Primitive("check")
_check_p.def_impl(_check)
_check_p.def_effectful_abstract_eval(_type)
mlir.register_lowering(_check_p, _lower)
batching.defvectorized(_check_p)
