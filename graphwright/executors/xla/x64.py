"""Computes with 64-bit types for a caller whose JAX has none (`jax_enable_x64` is off).

Turning them on while a function is traced is not enough: JAX batches, differentiates and lowers it
later, and would narrow it then. So the function becomes one primitive with narrow operands and
results, and each of that primitive's rules turns 64-bit types on again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

from graphwright.executors.xla.derivatives import constant
from graphwright.executors.xla.sizes import are_symbolic
from graphwright.executors.xla.values import Operand, Traced

_NARROW = {
    np.dtype(long): np.dtype(short)
    for long, short in (("i8", "i4"), ("u8", "u4"), ("f8", "f4"), ("c16", "c8"))
}

_call_p = core.Primitive("wide_call")
_call_p.multiple_results = True


def is_64_bit(dtype: np.dtype[Any] | None) -> bool:
    """Whether JAX narrows this type by default."""
    return dtype in _NARROW


def narrowed(x: Operand) -> Operand:
    """Convert an array to the type that JAX uses for it by default."""
    return x.astype(_NARROW[x.dtype]) if is_64_bit(x.dtype) else x


def as_words(x: Traced) -> Traced:
    """View the bits of a 64-bit array as uint32, along a new last axis. Others stay as they are."""
    if not (is_64_bit(x.dtype) and are_symbolic(x.shape)):
        return x[..., None].view(np.uint32) if is_64_bit(x.dtype) else x
    # XLA cannot refine the symbolic sizes of a bitcast to another width.
    parts = [part.view(np.uint64) for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]
    return jnp.stack([half for part in parts for half in (part, part >> 32)], -1).astype(np.uint32)


def from_words(words: Traced, dtype: np.dtype[Any]) -> Traced:
    """Undo `as_words`."""
    if not (is_64_bit(dtype) and are_symbolic(words.shape)):
        return words.view(dtype)[..., 0] if is_64_bit(dtype) else words
    halves = jnp.unstack(words.astype(np.uint64), axis=-1)
    parts = [low | high << 32 for low, high in zip(halves[::2], halves[1::2], strict=True)]
    if dtype.kind == "c":
        return jax.lax.complex(*(part.view(np.float64) for part in parts))
    return parts[0].view(dtype)


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of pytrees with 64-bit types on. The traced results must be narrow."""
    given, traced = _Split.of(arguments)
    returned: list[_Split] = []

    def flat(*arrays: Traced) -> list[Traced]:
        rest, results = _Split.of(function(*given.joined(arrays)))
        returned.append(rest)
        return results

    with jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(flat)(*traced)
    return returned[0].joined(_call_p.bind(*traced, jaxpr=jaxpr))


class _Split(NamedTuple):
    """A pytree without its tracers."""

    structure: Any
    leaves: list[Operand]

    @classmethod
    def of(cls, tree: Any) -> tuple[_Split, list[Traced]]:
        leaves, structure = jax.tree.flatten(tree)
        others = [None if isinstance(x, jax.core.Tracer) else x for x in leaves]
        return cls(structure, others), [x for x in leaves if isinstance(x, jax.core.Tracer)]

    def joined(self, tracers: Iterable[Traced]) -> Any:
        return self.structure.unflatten(_filled(self.leaves, tracers))


def _filled(values: Sequence[Any], missing: Iterable[Any]) -> list[Any]:
    supply = iter(missing)
    return [next(supply) if x is None else x for x in values]


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["words", "rounded"], meta_fields=["dtype"]
)
@dataclass(frozen=True, eq=False)
class Wide:
    """A 64-bit array that the caller's JAX holds: a variable, or a residual of the forward pass."""

    words: Traced
    rounded: Traced
    """Carries its tangent."""
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, x: Operand) -> Any:
        """Wrap an array if JAX would narrow it."""
        return cls(as_words(constant(x)), narrowed(x), x.dtype) if is_64_bit(x.dtype) else x

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the array."""
        return tuple(self.rounded.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(from_words(np.array(self.words), self.dtype), dtype)


jax.export.register_pytree_node_serialization(
    Wide,
    serialized_name="graphwright.Wide",
    serialize_auxdata=lambda fields: fields[0].name.encode(),
    deserialize_auxdata=lambda name: (np.dtype(name.decode()),),
    from_children=lambda fields, arrays: Wide(arrays[0], arrays[1], *fields),
)


def exact(x: Any) -> Operand:
    """Undo `Wide.of`."""
    if not isinstance(x, Wide):
        return x
    dtype = x.dtype
    if dtype.kind in "iu":
        return from_words(x.words, dtype)
    joined = jax.custom_jvp(lambda words, _: from_words(words, dtype))
    joined.defjvp(lambda at, along: (joined(*at), along[1].astype(dtype)))
    return joined(x.words, x.rounded)


def _run(*arrays: Traced, jaxpr: core.ClosedJaxpr) -> Any:
    with jax.enable_x64(True):
        return core.jaxpr_as_fun(jaxpr)(*arrays)


def _lower(context: Any, *operands: Any, jaxpr: core.ClosedJaxpr) -> Any:
    with jax.enable_x64(True):
        wide = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))  # For symbolic sizes.
        context = context.replace(
            dim_var_values=[stablehlo.convert(wide, x) for x in context.dim_var_values]
        )
        return mlir.lower_fun(core.jaxpr_as_fun(jaxpr), multiple_results=True)(context, *operands)


def _batch(arrays: Sequence[Traced], axes: Sequence[Any], jaxpr: core.ClosedJaxpr) -> Any:
    results = call(jax.vmap(core.jaxpr_as_fun(jaxpr), tuple(axes)), *arrays)
    return results, [0] * len(results)


def _jvp(primals: Sequence[Traced], tangents: Sequence[Any], jaxpr: core.ClosedJaxpr) -> Any:
    """Differentiate in two calls, so that JAX can transpose the one that is linear."""
    moves = [type(tangent) is not ad.Zero for tangent in tangents]
    is_inexact = [jax.numpy.issubdtype(aval.dtype, np.inexact) for aval in jaxpr.out_avals]

    def forward(*arrays: Traced) -> Any:
        fixed = [None if flag else x for x, flag in zip(arrays, moves, strict=True)]

        def function(*moving: Traced) -> Any:
            results = core.jaxpr_as_fun(jaxpr)(*_filled(fixed, moving))
            return list(compress(results, is_inexact)), results

        _, linear, results = jax.linearize(function, *compress(arrays, moves), has_aux=True)
        return results, jax.tree.map(
            lambda x: Wide.of(x) if isinstance(x, jax.core.Tracer) else x, linear
        )

    def derivative(linear: Any, *moving: Traced) -> Any:
        return jax.tree.map(exact, linear, is_leaf=lambda x: type(x) is Wide)(*moving)

    results, linear = call(forward, *primals)
    slopes = call(derivative, linear, *compress(tangents, moves))
    zeros = (ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals)
    fixed = [None if flag else zero for zero, flag in zip(zeros, is_inexact, strict=True)]
    return results, _filled(fixed, slopes)


def _transpose(cotangents: Sequence[Any], *operands: Any, jaxpr: core.ClosedJaxpr) -> Any:
    arrives = [type(cotangent) is not ad.Zero for cotangent in cotangents]
    linear = list(filter(ad.is_undefined_primal, operands))

    def backward(fixed: Sequence[Traced], arriving: Sequence[Traced]) -> Any:
        def function(*tangents: Traced) -> list[Traced]:
            return list(compress(core.jaxpr_as_fun(jaxpr)(*_filled(fixed, tangents)), arrives))

        zeros = (ad.instantiate_zeros(ad.Zero(x.aval)) for x in linear)
        return jax.linear_transpose(function, *zeros)(arriving)

    fixed = [None if ad.is_undefined_primal(x) else x for x in operands]
    results = iter(call(backward, fixed, list(compress(cotangents, arrives))))
    return [next(results) if x is None else None for x in fixed]


_call_p.def_impl(_run)
_call_p.def_effectful_abstract_eval(lambda *_, jaxpr: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_call_p, _lower)
batching.primitive_batchers[_call_p] = _batch
ad.primitive_jvps[_call_p] = _jvp
ad.primitive_transposes[_call_p] = _transpose
