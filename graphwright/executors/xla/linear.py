"""A linear map with a stated transpose. Unlike `jax.custom_vjp`, it keeps forward mode."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from graphwright.executors.xla.values import Traced

Arrays = list[Traced]


class Linear(NamedTuple):
    """A linear map and its transpose, as functions of a list of residuals and one of tangents."""

    forward: Callable[[Arrays, Arrays], Arrays]
    backward: Callable[[Arrays, Arrays], Arrays]
    residuals: int
    results: int
    """They have the types of the first tangents."""

    def __call__(self, *arrays: Traced) -> Arrays:
        """Apply it to the residuals and the tangents."""
        return list(_linear_p.bind(*arrays, linear=self))


def _apply(*arrays: Traced, linear: Linear) -> Arrays:
    return linear.forward(list(arrays[: linear.residuals]), list(arrays[linear.residuals :]))


def _jvp(primals: Sequence[Traced], tangents: Sequence[Any], linear: Linear) -> Any:
    function = functools.partial(_apply, linear=linear)
    return jax.jvp(function, list(primals), list(map(ad.instantiate_zeros, tangents)))


def _transpose(cotangents: Sequence[Any], *operands: Any, linear: Linear) -> list[Any]:
    residuals, tangents = operands[: linear.residuals], operands[linear.residuals :]
    found = linear.backward(list(residuals), list(map(ad.instantiate_zeros, cotangents)))
    pairs = zip(tangents, found, strict=True)
    return [None] * len(residuals) + [dx if ad.is_undefined_primal(x) else None for x, dx in pairs]


def _batch(arrays: Sequence[Traced], axes: Sequence[Any], linear: Linear) -> Any:
    count = linear.residuals
    tangents = jax.vmap(lambda *xs: xs[count:], tuple(axes))(*arrays)
    forward, backward = (jax.vmap(f, (list(axes[:count]), 0)) for f in linear[:2])
    batched = linear._replace(forward=forward, backward=backward)
    return _linear_p.bind(*arrays[:count], *tangents, linear=batched), [0] * linear.results


_linear_p = core.Primitive("linear_map")
_linear_p.multiple_results = True
_linear_p.def_impl(_apply)
_linear_p.def_abstract_eval(lambda *xs, linear: xs[linear.residuals :][: linear.results])
mlir.register_lowering(_linear_p, mlir.lower_fun(_apply, multiple_results=True))
batching.primitive_batchers[_linear_p] = _batch
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
