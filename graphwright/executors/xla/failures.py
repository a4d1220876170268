"""Reports a failed check from a function that JAX may be transforming, compiling or exporting."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import batching, mlir

from graphwright.executors.xla.arrays import is_inexact, is_known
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

    def poisoned(y: Operand) -> Operand:
        if is_inexact(y):  # A product, so that the gradient is NaN too.
            return y * jnp.where(is_unheard, np.nan, 1).astype(y.dtype)
        return y if y.dtype == object else jnp.where(is_unheard, jnp.zeros_like(y), y)

    if is_known(number):
        report(number)
        return results
    # JAX cannot serialize the effect. The results keep the check alive without it.
    is_effect = is_ordered or not jax.tree.leaves(results)
    fail = functools.partial(jax.debug.callback, report, ordered=is_ordered)
    is_unheard = _check_p.bind(number, fail=fail, is_effect=is_effect)
    checked: Results = jax.tree.map(poisoned, results)
    return checked


def _check(numbers: Traced, fail: Callable[[Traced], None], is_effect: bool) -> Traced:
    number = numbers.max(initial=0)
    jax.lax.cond(number != 0, fail, lambda _: None, number)
    return jnp.zeros_like(numbers, bool)


def _type(numbers: Any, fail: Callable[[Traced], None], is_effect: bool) -> Any:
    effects = jax.make_jaxpr(fail)(np.int32(0)).effects if is_effect else frozenset()
    return numbers.update(dtype=np.dtype(bool)), effects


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
